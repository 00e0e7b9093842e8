//! `-hugify`. The corpus runs it too, in processes that refuse it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use relace_harness::process::{SUCCESS, command, expect_exit, succeed, write_executable};

use crate::support::with_program;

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
