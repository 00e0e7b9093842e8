//! `-hot-text` and `-hugify`. The corpus runs the latter too, in processes that refuse it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use relace_harness::elf::Elf;
use relace_harness::process::{SUCCESS, command, expect_exit, succeed, write_executable};

use crate::support::{at_empty_desk, messages, with_program};

const HUGE_PAGE: u64 = 2 << 20;

/// Whether the program's code runs in a mapping that is meant for huge pages, or has them.
fn runs_on_huge_pages(program: &Path) -> Result<bool> {
    let printed = expect_exit(command(program).arg("describe"), SUCCESS)?.stdout;
    let mapping = String::from_utf8(printed)?;
    let value = |key: &str| {
        let line = mapping.lines().find_map(|line| line.strip_prefix(key));
        line.map(str::trim).context(mapping.clone())
    };
    let flags: Vec<&str> = value("VmFlags:")?.split(' ').collect();
    assert!(flags.contains(&"ex") && !flags.contains(&"wr"), "{mapping}");
    if flags.contains(&"hg") {
        for bound in mapping.split(['-', ' ']).take(2) {
            assert_eq!(u64::from_str_radix(bound, 16)? % HUGE_PAGE, 0, "{mapping}");
        }
    }
    Ok(flags.contains(&"hg") || value("FilePmdMapped:")? != "0 kB")
}

#[test]
fn the_code_gets_huge_pages_at_any_load_address() -> Result<()> {
    let policy = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    let is_possible = policy.is_ok_and(|policy| !policy.contains("[never]"));
    with_program("huge_pages::pie", &["strip"], |case| {
        case.rewrite(&["-lite=0"])?;
        assert!(!runs_on_huge_pages(&case.output)?);
        case.rewrite(&["-lite=0", "-hugify", "-use-old-text", "--verify"])?;
        assert_eq!(runs_on_huge_pages(&case.output)?, is_possible);
        succeed(command("strip").arg(&case.output))?;
        assert_eq!(runs_on_huge_pages(&case.output)?, is_possible);

        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/corpus/programs/huge_pages.c");
        let large = ["-O2", "-DLARGE=220000", source, "-o"];
        succeed(command("gcc").args(large).arg(&case.input))?;
        case.rewrite(&["-lite=0", "-hugify"])?;
        // Linux before 5.10 loads a file as if no segment asked for more than a page.
        let mut bytes = fs::read(&case.output)?;
        let count = usize::from(bytes[56]);
        for header in bytes[64..].chunks_mut(56).take(count) {
            if header[48..] == HUGE_PAGE.to_le_bytes() {
                header[48..].copy_from_slice(&4096u64.to_le_bytes());
            }
        }
        assert!(bytes != fs::read(&case.output)?);
        write_executable(&case.output, &bytes)?;
        assert_eq!(runs_on_huge_pages(&case.output)?, is_possible);
        Ok(())
    })
}

/// Prints nothing unless it has bounds. Then it prints where they lie, and whether `work` is within.
const OWN_ROUTINE: &str = r#"
    #include <stdio.h>
    #include <sys/mman.h>
    #define KEEP __attribute__((noipa))
    #if PLACEHOLDERS
    KEEP __attribute__((weak)) void __hot_start(void) {}
    KEEP __attribute__((weak)) void __hot_end(void) {}
    #else
    extern char __hot_start[] __attribute__((weak)), __hot_end[] __attribute__((weak));
    #endif
    void *volatile stored = __hot_end;
    KEEP void show(void *start, void *end) {
        int is_mapped = madvise(start, 2 << 20, MADV_NORMAL) == 0;
        printf("%lx %lx %lx %d\n", (long)start, (long)end, (long)stored, is_mapped);
    }
    KEEP int work(int value) { return value * 7; }
    KEEP void set_up(void) { show(__hot_start, __hot_end); }
    int main(int count, char **words) { set_up(); return work(count) - 7; }
"#;

#[test]
fn a_program_finds_its_hot_code_by_its_own_symbols() -> Result<()> {
    at_empty_desk(&["nm"], |desk| {
        desk.write("app.c", OWN_ROUTINE)?;
        desk.write("app.fdata", "0 [unknown] 0 1 work 0 0 9\n")?;
        let line = "relace app -o fast -data app.fdata -hot-text -use-old-text";
        for linking in ["-fno-pie -no-pie", "-fpie -pie", "-fpic -no-pie"] {
            for placeholders in [0, 1] {
                let build = format!("{linking} -DPLACEHOLDERS={placeholders}");
                desk.run(&format!("gcc -O2 -Wl,-q app.c -o app {build}"))?;
                desk.run(line)?;
                let printed = desk.run("./fast")?;
                let numbers = printed.split_whitespace();
                let numbers = numbers.map(|it| u64::from_str_radix(it, 16));
                let numbers = numbers.collect::<Result<Vec<_>, _>>()?;
                let output = Elf::read(&desk.path("fast"))?;
                let work = &output.symbol("work").context("no work")?.range;
                let (start, end) = (numbers[0], numbers[0] + work.end - work.start);
                assert_eq!(numbers, [start, end, end, 1], "{build}");
                assert!(start != 0 && work.start % HUGE_PAGE == 0, "{build}");
                assert!(linking == "-fpie -pie" || start == work.start, "{build}");
                let symbols = desk.run("nm fast")?;
                assert_eq!(symbols.matches("__hot_start").count(), 1, "{symbols}");
                assert!(symbols.contains(&format!("{:x} W __hot_start", work.start)));
            }
        }
        desk.run("gcc -O2 app.c -o app -DPLACEHOLDERS")?;
        assert!(messages(&mut desk.command(line))?.contains("keep their values"));
        Ok(())
    })
}
