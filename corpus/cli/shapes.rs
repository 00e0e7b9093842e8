//! Generated programs, and those too large for 32-bit distances.

use anyhow::Result;
use relace_harness::process::run_program;
use relace_harness::relace::WORST_LAYOUT;
use relace_harness::shapes::Shape;

use crate::support::{at_empty_desk, expect_refusal, listing};

#[test]
fn every_shape_runs_and_follows_its_seed() -> Result<()> {
    at_empty_desk(&[], |desk| {
        let (input, output) = (desk.path("app"), desk.path("new"));
        for shape in Shape::ALL {
            let mut printed = Vec::new();
            for seed in [2, 1, 1] {
                shape.build(300, seed, &input)?;
                printed.push(run_program(&input)?);
            }
            assert!(
                printed[0] != printed[1] && printed[1] == printed[2],
                "{shape:?}"
            );
            let flags = [WORST_LAYOUT, &["--verify"]].concat();
            let report = desk.relace.rewrite(&input, &output, &flags)?;
            assert!(report.pinned.is_empty(), "{shape:?}: {:?}", report.pinned);
            assert_eq!(run_program(&output)?, printed[2], "{shape:?}");
        }
        Ok(())
    })
}

#[test]
fn new_code_out_of_reach_is_refused() -> Result<()> {
    at_empty_desk(&[], |desk| {
        let link = |zeros: u64| {
            let text = format!(
                ".globl main; .type main, @function
                 main: lea first(%rip), %rax; .fill 30000, 2, 0xc0ff; mov $42, %eax; ret
                 .size main, . - main
                 .section .rodata; first: .zero 8
                 .section .lbss, \"aw\", @nobits; .zero {zeros}
                 .section .note.GNU-stack"
            );
            desk.write("far.s", text)?;
            desk.run("gcc far.s -o app")
        };
        // The new code would start out of reach, and then only end so.
        for zeros in [1 << 31, (1 << 31) - 100_000] {
            link(zeros)?;
            expect_refusal(&mut desk.command("relace app -o new"), "2 GiB")?;
            assert_eq!(listing(&desk.folder)?, ["app", "far.s", "tmp"]);
        }
        link((1 << 31) - 200_000)?;
        desk.run("relace app -o new --verify").map(drop)
    })
}
