//! The new segments lie where profilers and older kernels need them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian as LE, elf};
use relace_harness::elf::Elf;

use super::{REWRITE, STRIPS, expect_42, survives};
use crate::support::{Desk, at_empty_desk};

const TOOLS: &[&str] = &["clang", "ld.lld", "eu-strip", "llvm-strip", "musl-gcc"];

fn build_with_zeros(desk: &Desk, size: u64, flags: &str) -> Result<()> {
    let main =
        "int main(int count, char **words) { return 42 + zeros[count] + zeros[SIZE - count]; }";
    desk.write("app.c", format!("char zeros[SIZE]; {main}"))?;
    desk.run(&format!(
        "clang -O1 -DSIZE={size} -Wl,-q {flags} app.c -o app"
    ))?;
    Ok(())
}

#[test]
fn all_code_has_one_distance_and_the_gap_takes_no_disk() -> Result<()> {
    at_empty_desk(TOOLS, |desk| {
        for flags in ["-fno-pie -no-pie", "-pie -fuse-ld=lld"] {
            build_with_zeros(desk, 40 << 20, flags)?;
            survives(desk, &[])?;
            assert!(fs::metadata(desk.path("new"))?.blocks() * 512 < 1 << 20);
            desk.run("relace app -o huge -lite=0 -hugify --verify")?;
            expect_42(desk, "huge")?;
            for name in ["new", "huge"] {
                let output = Elf::read(&desk.path(name))?;
                assert!(output.address("main")? > output.address("zeros")?);
                assert_eq!(output.code_distances().len(), 1, "{name} {flags}");
            }
        }
        Ok(())
    })
}

/// perf would take code at the offsets that `.bss` would have for its variables.
#[test]
fn new_code_lies_before_a_vast_bss_in_the_file() -> Result<()> {
    at_empty_desk(TOOLS, |desk| {
        build_with_zeros(desk, 900 << 20, "-pie")?;
        survives(desk, STRIPS)?;
        let output = Elf::read(&desk.path("new"))?;
        let data = output.section(".data").context("no .data")?;
        assert!(output.address("main")? > output.address("zeros")?);
        assert!(output.file_offset(output.address("main")?)? < data.file_range.start);
        assert!(output.bytes.len() < 100_000);
        Ok(())
    })
}

/// Linux before 6.7 maps what the file holds of an interpreter, and then clears what follows the
/// last segment, to the end of a page at least. It clears nothing else.
fn assert_fit_for_old_kernels(bytes: &[u8]) -> Result<()> {
    let file = ElfFile64::<LE>::parse(bytes)?;
    let mut loads = file.elf_program_headers().to_vec();
    loads.retain(|it| it.p_type(LE) == elf::PT_LOAD);
    let (last, others) = loads.split_last().context("no segment")?;
    assert!(others.iter().all(|it| it.p_filesz(LE) == it.p_memsz(LE)));
    assert_eq!(last.p_flags(LE), elf::PF_R);
    assert_eq!((last.p_vaddr(LE) + last.p_memsz(LE)) % 4096, 0);
    Ok(())
}

#[test]
fn a_dynamic_linker_leaves_nothing_for_the_kernel_to_clear() -> Result<()> {
    at_empty_desk(TOOLS, |desk| {
        desk.write(
            "app.c",
            "void *malloc(unsigned long); int main() { return malloc(9) ? 42 : 1; }",
        )?;
        for (compiler, original, flags) in [
            (
                "gcc",
                "/lib64/ld-linux-x86-64.so.2",
                "-instrument -instrumentation-file=counts",
            ),
            ("musl-gcc", "/lib/ld-musl-x86_64.so.1", REWRITE),
        ] {
            desk.run(&format!(
                "{compiler} app.c -o app -Wl,--dynamic-linker=./ld.so"
            ))?;
            desk.run(&format!("relace {original} -o new {flags}"))?;
            for edit in [&["true"], STRIPS].concat() {
                desk.shell(&format!("cp new ld.so && {edit} ld.so"))?;
                assert_fit_for_old_kernels(&fs::read(desk.path("ld.so"))?)?;
                expect_42(desk, "app").context(edit)?;
            }
        }
        Ok(())
    })
}
