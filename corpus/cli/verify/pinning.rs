//! What a rewrite does when its own output fails the proof. A link hook plays the faulty rewriter.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use relace::linker::{LinkError, LinkGraph, Names, Stage};
use relace::{Experiment, Fate, Link, Options, PinReason, Report};
use relace_harness::process::{corpus_command, run_program};

use super::fixture::{Fixture, with_subject};

/// Changes the constant in the new body of `leaf`, if it has one.
struct Miscompile;

impl Experiment for Miscompile {
    fn after(
        &self,
        link: Link,
        stage: Stage,
        graph: &mut LinkGraph<'_>,
        _: &dyn Fn(&LinkGraph<'_>) -> Names,
    ) -> Result<(), LinkError> {
        const LEAF: &[u8] = &[0x8d, 0x47, 3, 0x83, 0xc0, 4, 0xc3];
        let section = graph
            .find_section(".text")
            .filter(|_| (link, stage) == (Link::Code, Stage::Prune));
        for block in section.map_or(Vec::new(), |it| graph.section_blocks(it).to_vec()) {
            if graph.block_content(block) == Some(LEAF) {
                graph.set_content(block, &[&LEAF[..2], &[9], &LEAF[3..]].concat())?;
            }
        }
        Ok(())
    }
}

fn rewrite(it: &Fixture, adjust: impl FnOnce(&mut Options)) -> Result<Report> {
    let mut options = Options::default();
    options.experiment = Some(Arc::new(Miscompile));
    adjust(&mut options);
    Ok(relace::rewrite(
        &it.path("input"),
        &it.path("result"),
        &options,
        &|_| {},
    )?)
}

#[test]
fn a_unit_that_fails_is_pinned_and_named() -> Result<()> {
    with_subject(|it| {
        let report = rewrite(it, |options| options.list_functions = true)?;
        ensure!(run_program(&it.path("result"))? == run_program(&it.path("input"))?);
        let pinned = report
            .functions
            .iter()
            .filter(|it| it.fate == Fate::Pinned(PinReason::FailedProof));
        ensure!(Vec::from_iter(pinned.map(|it| &it.name)) == ["leaf"]);
        ensure!(report.moved.functions > 10);
        let [rejected] = &report.proof.context("no proof")?.rejected[..] else {
            anyhow::bail!("not one mismatch");
        };
        ensure!(
            rejected.starts_with("leaf at ") && rejected.ends_with("is 8d4703, but this is 8d4709")
        );
        ensure!(report.warnings.iter().any(|it| it.ends_with(rejected)));
        Ok(())
    })
}

#[test]
fn a_mismatch_can_be_an_error_or_go_unchecked() -> Result<()> {
    with_subject(|it| {
        let error = rewrite(it, |options| options.fail_on_mismatch = true).err();
        ensure!(error.is_some_and(|it| it.to_string().contains("fails verification: leaf")));
        ensure!(!it.path("result").exists());
        ensure!(
            rewrite(it, |options| options.verify = false)?
                .proof
                .is_none()
        );
        ensure!(corpus_command(&it.path("result")).output()?.status.code() == Some(1));
        Ok(())
    })
}

#[test]
fn the_summary_says_what_was_proved_and_assumed() -> Result<()> {
    with_subject(|it| {
        let summary = it.desk.run("relace input -o result -instrument")?;
        ensure!(
            summary.contains("proved    100.0% of the moved code"),
            "{summary}"
        );
        ensure!(summary.contains("assumed   in 1 place") && summary.contains("(start_up_routine)"));
        ensure!(
            !it.desk
                .run("relace input -o result --no-verify")?
                .contains("proved")
        );
        Ok(())
    })
}

#[test]
fn a_second_attempt_keeps_a_profile_that_came_through_a_pipe() -> Result<()> {
    with_subject(|it| {
        let (reader, mut writer) = std::io::pipe()?;
        writer.write_all(b"1 caller 1 1 leaf 0 0 7\n")?;
        drop(writer);
        let pipe = format!("/proc/self/fd/{}", reader.as_raw_fd());
        let report = rewrite(it, |options| options.profile = Some(pipe.into()))?;
        ensure!(report.pinned.contains_key(&PinReason::FailedProof));
        ensure!(report.profile.is_some_and(|it| it.used_count == 7));
        Ok(())
    })
}
