//! `-use-old-text`. The corpus runs every program with it.

use std::fs;

use anyhow::{Context, Result};
use relace_harness::elf::Elf;
use relace_harness::process::{command, run_program, succeed};
use relace_harness::relace::{BEST_LAYOUT, OLD_TEXT, Report};

use crate::support::{PLAIN, messages, with_program};

#[test]
fn a_small_program_stays_small() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        let size = fs::metadata(&case.input)?.len();
        assert!((15_000..30_000).contains(&size), "{size}");
        for flags in [&["-lite=0"][..], &["-lite=0", OLD_TEXT]] {
            let report = case.rewrite(flags)?;
            assert_eq!(report.reused_bytes > 0, flags.contains(&OLD_TEXT));
            // New code lies as far from the old in the file as in memory, past 64 KiB of `.bss`.
            assert!(fs::metadata(&case.output)?.len() < 64_000 + (1 << 16));
        }
        Ok(())
    })
}

/// The functions that ran, in the order of their new addresses, and how far those spread.
fn hot_order(report: &Report) -> (Vec<u64>, u64) {
    let ran = report.functions.iter().filter(|it| it.count > 0);
    let mut moved: Vec<(u64, u64)> = ran
        .filter_map(|it| Some((it.output_address?, it.address)))
        .collect();
    moved.sort_unstable();
    let spread = moved[moved.len() - 1].0 - moved[0].0;
    (moved.into_iter().map(|it| it.1).collect(), spread)
}

#[test]
fn the_hot_code_stays_dense_and_ordered_and_the_file_hardly_grows() -> Result<()> {
    with_program("exceptions::gcc-static", &["strip"], |case| {
        let stripped_size = |path| -> Result<u64> {
            let copy = case.folder.join("stripped");
            succeed(command("strip").arg(path).arg("-o").arg(&copy))?;
            run_program(&copy)?;
            Ok(fs::metadata(copy)?.len())
        };
        let data = case.data_flag(&case.profile()?)?;
        let (order, spread) = hot_order(&case.rewrite(&[BEST_LAYOUT, &[&data]].concat())?);
        let (before, without) = (stripped_size(&case.input)?, stripped_size(&case.output)?);

        let report = case.rewrite(&[BEST_LAYOUT, &[&data, OLD_TEXT, "--verify"]].concat())?;
        let (new_order, new_spread) = hot_order(&report);
        assert_eq!(order, new_order);
        assert!(
            new_spread <= spread + spread / 16 + 2048,
            "{new_spread} {spread}"
        );
        let with = stripped_size(&case.output)?;
        assert!(
            with - before < (without - before) / 3,
            "{before} {with} {without}"
        );

        let (input, output) = (Elf::read(&case.input)?, Elf::read(&case.output)?);
        let text = &input.section(".text").context("no .text")?.file_range;
        let main = output.address("main")?;
        assert!(text.contains(&input.file_offset(main)?));
        let mut functions: Vec<_> = output.symbols.iter().filter(|it| it.is_function).collect();
        functions.retain(|it| !it.range.is_empty());
        for pair in functions.windows(2) {
            let are_aliases = pair[0].range.start == pair[1].range.start;
            assert!(
                are_aliases || pair[0].range.end <= pair[1].range.start,
                "{pair:x?}"
            );
        }
        Ok(())
    })
}

#[test]
fn only_the_functions_that_were_asked_for_move() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        let data = case.data_flag(&case.profile()?)?;
        let without = case.rewrite(&[&data])?.moved.functions;
        assert_eq!(
            case.rewrite(&[&data, "-lite=1", OLD_TEXT])?.moved.functions,
            without
        );
        let report = case.rewrite(&[&data, "-funcs=main", OLD_TEXT])?;
        assert_eq!(report.moved.functions, 1);
        Ok(())
    })
}

#[test]
fn a_file_with_no_room_is_still_rewritten() -> Result<()> {
    with_program(PLAIN, &["strip"], |case| {
        succeed(command("strip").arg(&case.input))?;
        let message = messages(case.command().args([OLD_TEXT, "--verify"]))?;
        assert!(message.contains("--emit-relocs"), "{message}");
        case.built.check_copy(&case.folder)
    })
}

#[test]
fn a_program_that_reads_its_unwind_tables_keeps_them() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        let source = case.folder.join("reader.c");
        let program = "extern const char __GNU_EH_FRAME_HDR[];
            int main(void) { return 41 + __GNU_EH_FRAME_HDR[0]; }";
        fs::write(&source, program)?;
        let mut gcc = command("gcc");
        gcc.args(["-Wl,--emit-relocs", "-o"])
            .args([&case.input, &source]);
        succeed(&mut gcc)?;
        let message = messages(case.command().args([OLD_TEXT, "--verify"]))?;
        assert!(message.contains("its own unwind tables"), "{message}");
        assert_eq!(command(&case.output).status()?.code(), Some(42));
        Ok(())
    })
}
