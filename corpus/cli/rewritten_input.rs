//! Inputs that a post-link optimiser has written.

use std::fs;

use anyhow::{Context, Result};
use relace_harness::process::{command, succeed};
use relace_harness::relace::{BEST_LAYOUT, FULL_JOB, WORST_LAYOUT, instrumenting};

use crate::support::{Case, PLAIN, at_desk, expect_refusal, listing, with_program};

/// Rewrites `case.input` with counters, from their profile, and in the worst layout.
fn goes_through_every_job(case: &Case) -> Result<()> {
    let counts = case.folder.join("counts");
    let counting = instrumenting(&counts);
    let data = format!("-data={}", counts.display());
    let counting: Vec<&str> = counting.iter().map(String::as_str).collect();
    for flags in [
        &counting[..],
        &[BEST_LAYOUT, &[&data]].concat(),
        WORST_LAYOUT,
    ] {
        let report = case.rewrite(&[flags, &["--verify"]].concat())?;
        assert!(
            report.moved.functions >= case.recipe.moved.len() as u64,
            "{flags:?}"
        );
    }
    Ok(())
}

#[test]
fn llvm_bolts_output_is_valid_input() -> Result<()> {
    for (build, flags) in [
        ("known_counts::gcc", &["-lite=0"][..]),
        ("known_counts::clang", &["-use-old-text"]),
        ("switches::gcc-pie", &["-lite=1", "-jump-tables=move"]),
    ] {
        with_program(build, &["llvm-bolt"], |case| {
            let data = case.data_flag(&case.profile()?)?;
            let mut bolt = command("llvm-bolt");
            bolt.arg(&case.input).arg("-o").arg(&case.output).arg(data);
            succeed(bolt.args(BEST_LAYOUT).args(flags))?;
            case.built
                .check_copy(&case.folder)
                .context("llvm-bolt broke the program")?;
            fs::rename(&case.output, &case.input)?;
            goes_through_every_job(case).context(build)
        })?;
    }
    Ok(())
}

#[test]
fn our_own_output_is_refused() -> Result<()> {
    with_program(PLAIN, &["strip"], |case| {
        for flags in [FULL_JOB, &["-instrument"]] {
            let first = case.input.with_extension("first");
            succeed(case.relace.command(&case.input, &first).args(flags))?;
            for _ in ["as written", "stripped"] {
                expect_refusal(
                    case.relace.command(&first, &case.output).args(flags),
                    "already",
                )?;
                succeed(command("strip").arg(&first))?;
            }
        }
        assert!(listing(&case.folder)?.is_empty());
        Ok(())
    })
}

#[test]
fn an_output_without_bolts_note_is_still_known_as_ours() -> Result<()> {
    at_desk(&["readelf"], |desk| {
        desk.run("relace app -o out -bolt-info=0")?;
        assert!(!desk.run("readelf -WS out")?.contains(".note.bolt_info"));
        expect_refusal(
            &mut desk.command("relace out -o again"),
            "already rewritten",
        )
    })
}
