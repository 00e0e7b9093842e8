//! The program headers grow whatever follows them, and nothing that the program addresses moves.

use anyhow::{Context, Result};
use relace_harness::elf::Elf;

use super::{REWRITE, STRIPS, expect_42, survives};
use crate::support::{Desk, at_empty_desk};

const TOOLS: &[&str] = &["clang", "ld.lld", "eu-strip", "llvm-strip", "patchelf"];

const CODE_FIRST: &str = "-Wl,-z,noseparate-code,-T,first.ld";

/// Writes GNU ld's script for a kind of file, changed to put code right after the headers, as
/// version 2.43 does for `--rosegment`.
fn write_script(desk: &Desk, kind: &str) -> Result<()> {
    let printed = desk.run(&format!("ld --verbose -z noseparate-code {kind}"))?;
    let script = printed.split("=".repeat(50).as_str()).nth(1);
    let code_first = "SIZEOF_HEADERS; .early : { *(.text .text.*) }";
    let script = script.context("ld printed no script")?;
    desk.write("first.ld", script.replace("SIZEOF_HEADERS;", code_first))
}

fn has_own_segment(desk: &Desk, file: &str) -> Result<bool> {
    let file = Elf::read(&desk.path(file))?;
    Ok(file.section(".relace.phdrs").is_some())
}

#[test]
fn a_program_whose_code_follows_its_headers() -> Result<()> {
    at_empty_desk(TOOLS, |desk| {
        desk.write("app.c", include_str!("own_headers.c"))?;
        for kind in ["-pie", "-no-pie"] {
            write_script(desk, kind)?;
            desk.run(&format!("gcc -O2 {kind} {CODE_FIRST} -Wl,-q app.c -o app"))?;
            survives(desk, STRIPS).context(kind)?;
            assert!(has_own_segment(desk, "new")?);
        }
        Ok(())
    })
}

#[test]
fn a_library_whose_code_follows_its_headers() -> Result<()> {
    at_empty_desk(TOOLS, |desk| {
        let library = "int backtrace(void **, int);
            int depth(void) { void *frames[8]; return backtrace(frames, 8); }";
        desk.write("library.c", library)?;
        desk.write(
            "app.c",
            "int depth(void); int main() { return depth() > 3 ? 42 : 1; }",
        )?;
        write_script(desk, "-shared")?;
        desk.shell(&format!(
            "gcc -O2 -shared -fPIC {CODE_FIRST} -Wl,-q library.c -o libdepth.so
             gcc app.c -o app -L. -ldepth -Wl,-rpath,$PWD"
        ))?;
        desk.run(&format!("relace libdepth.so -o new {REWRITE}"))?;
        assert!(has_own_segment(desk, "new")?);
        for edit in [&["true"], STRIPS].concat() {
            desk.shell(&format!("cp new libdepth.so && {edit} libdepth.so"))?;
            expect_42(desk, "app").context(edit)?;
        }
        Ok(())
    })
}

#[test]
fn small_files_and_those_that_do_not_load_their_headers() -> Result<()> {
    at_empty_desk(TOOLS, |desk| {
        let source = r#"
            #ifdef TABLE
            static const int statuses[] = {42, 1};
            #define STATUS *(const volatile int *)statuses
            #endif
            void _start(void) { __asm__ volatile("syscall" : : "a"(60), "D"(STATUS)); }"#;
        desk.write("app.c", source)?;
        desk.write(
            "late.ld",
            "SECTIONS { . = 0x500000; .text : { *(.text*) } }",
        )?;
        let patchelf = ["patchelf --set-rpath /nowhere"];
        for (flags, more_edits) in [
            ("-fuse-ld=lld -pie -DSTATUS=42", &patchelf[..]),
            ("-fuse-ld=lld -static-pie -DTABLE", &[]),
            (
                "-fuse-ld=lld -static -Wl,-T,late.ld -DSTATUS=42 -fno-asynchronous-unwind-tables",
                &[],
            ),
            ("-fuse-ld=bfd -static -Wl,-n -DTABLE", &[]),
        ] {
            desk.run(&format!(
                "clang -O1 -fPIC -nostdlib -Wl,-q,--build-id=none {flags} app.c -o app"
            ))?;
            survives(desk, &[STRIPS, more_edits].concat()).context(flags)?;
        }
        Ok(())
    })
}

/// Each input is stripped, and holds the address in another way.
#[test]
fn notes_and_tables_that_the_program_addresses_stay() -> Result<()> {
    at_empty_desk(&[], |desk| {
        let source = r#"
            extern const char place[];
            #ifdef STORED
            const char *volatile start = place;
            #else
            #define start place
            #endif
            int main(void) { return __builtin_memcmp(start + OFFSET, TEXT, 3) ? 1 : 42; }"#;
        desk.write("app.c", source)?;
        let note = ("ADDR(.note.gnu.build-id)", r#"-DOFFSET=12 '-DTEXT="GNU"'"#);
        let interpreter = ("ADDR(.interp)", r#"-DOFFSET=0 '-DTEXT="/li"'"#);
        let past_note = (
            "ADDR(.note.gnu.build-id) + SIZEOF(.note.gnu.build-id)",
            r#"-DOFFSET=-24 '-DTEXT="GNU"'"#,
        );
        for ((place, defines), flags) in [
            (note, "-pie"),
            (note, "-fno-pie -no-pie"),
            (note, "-fno-pie -no-pie -DSTORED"),
            (interpreter, "-pie -DSTORED"),
            (past_note, "-pie -DSTORED -Wl,-z,pack-relative-relocs"),
        ] {
            desk.write("place.ld", format!("place = {place};"))?;
            desk.run(&format!(
                "gcc -O2 -s -Wl,--build-id=sha1 {defines} {flags} app.c place.ld -o app"
            ))?;
            survives(desk, &["strip"]).with_context(|| format!("{place} {flags}"))?;
        }
        // Otherwise they make way, and the headers stay where tools like them best.
        desk.shell("echo 'int main() { return 42; }' | gcc -xc - -o app")?;
        survives(desk, &[])?;
        assert!(!has_own_segment(desk, "new")?);
        Ok(())
    })
}

/// Given free room after the headers, patchelf would move `.dynamic` there, where it is read-only.
#[test]
fn patchelf_finds_no_gap_in_a_fixed_address_program() -> Result<()> {
    at_empty_desk(TOOLS, |desk| {
        let names: String = (0..300).map(|it| format!("char v{it};")).collect();
        desk.write("app.c", names + "int main() { return 42; }")?;
        desk.write("place.ld", "place = ADDR(.interp);")?;
        // A large `.dynsym` makes way, or else a page is added.
        for flags in ["-rdynamic", "place.ld"] {
            desk.run(&format!(
                "clang -fuse-ld=lld -fno-pie -no-pie {flags} app.c -o app"
            ))?;
            let edits = [
                "patchelf --set-rpath /nowhere",
                "strip edited && patchelf --set-rpath /nowhere",
            ];
            survives(desk, &edits).context(flags)?;
        }
        Ok(())
    })
}
