//! Generated programs, and those too large for 32-bit distances.

use std::fs;

use anyhow::Result;
use relace_harness::process::{command, run_program, succeed};
use relace_harness::relace::WORST_LAYOUT;
use relace_harness::shapes::Shape;

use crate::case::{PLAIN, expect_refusal, listing, with_program};

#[test]
fn every_shape_runs_and_follows_its_seed() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        for shape in Shape::ALL {
            let mut printed = Vec::new();
            for seed in [2, 1, 1] {
                shape.build(300, seed, &case.input)?;
                printed.push(run_program(&case.input)?);
            }
            assert!(
                printed[0] != printed[1] && printed[1] == printed[2],
                "{shape:?}"
            );
            let flags = [WORST_LAYOUT, &["--verify"]].concat();
            let report = case.relace.rewrite(&case.input, &case.output, &flags)?;
            assert!(report.pinned.is_empty(), "{shape:?}: {:?}", report.pinned);
            assert_eq!(run_program(&case.output)?, printed[2], "{shape:?}");
        }
        Ok(())
    })
}

#[test]
fn new_code_out_of_reach_is_refused() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        let source = case.input.with_extension("s");
        let link = |zeros: u64| {
            let text = format!(
                ".globl main; .type main, @function
                 main: lea first(%rip), %rax; .fill 30000, 2, 0xc0ff; mov $42, %eax; ret
                 .size main, . - main
                 .section .rodata; first: .zero 8
                 .section .lbss, \"aw\", @nobits; .zero {zeros}
                 .section .note.GNU-stack"
            );
            fs::write(&source, text)?;
            succeed(command("gcc").arg("-o").args([&case.input, &source]))
        };
        // The new code would start out of reach, and then only end so.
        for zeros in [1 << 31, (1 << 31) - 100_000] {
            link(zeros)?;
            expect_refusal(&mut case.command(), "2 GiB")?;
            assert!(listing(&case.folder)?.is_empty());
        }
        link((1 << 31) - 200_000)?;
        succeed(case.command().arg("--verify"))?;
        Ok(())
    })
}
