//! `relace verify`, the two flags of a rewrite, and the map file.

use std::fs;

use anyhow::{Result, ensure};
use relace_harness::process::{expect_exit, succeed};
use relace_harness::relace::{FULL_JOB, WORST_LAYOUT};

use super::fixture::{Fixture, with_subject};

/// Runs `relace` in the fixture's folder, and returns all that it printed.
fn run(it: &Fixture, arguments: &str, status: i32) -> Result<String> {
    let mut relace = it.desk.command(&format!("relace {arguments}"));
    let output = expect_exit(&mut relace, status)?;
    Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
}

fn expect(it: &Fixture, arguments: &str, status: i32, words: &str) -> Result<()> {
    let printed = run(it, arguments, status)?;
    ensure!(printed.contains(words), "{arguments}: {printed}");
    Ok(())
}

#[test]
fn the_command_says_what_it_checked_and_found() -> Result<()> {
    with_subject(|it| {
        expect(
            it,
            "verify input output --address-map map",
            0,
            "matches its input in",
        )?;
        expect(it, "verify input output", 0, "Its code was not checked")?;
        let checked = it.damage().verify()?.checked;
        ensure!(
            checked.table_entries == 2 && checked.landing_pads > 0,
            "{checked:?}"
        );

        let place = it.after("at_constant")?;
        it.damage().add(place + 2, 1, 1)?.save()?;
        let line = format!("leaf at {place:#x}: the instruction");
        expect(it, "verify input damaged --address-map map", 1, &line)
    })
}

#[test]
fn the_flags_do_not_change_the_output() -> Result<()> {
    with_subject(|it| {
        for flags in [&[][..], &["--verify"]] {
            let mut rewrite = it.desk.command("relace input -o again");
            succeed(rewrite.args(FULL_JOB).args(flags))?;
            ensure!(fs::read(it.path("again"))? == it.output.bytes);
        }
        Ok(())
    })
}

#[test]
fn a_map_of_other_files_is_refused() -> Result<()> {
    with_subject(|it| {
        run(it, &format!("input -o worst {}", WORST_LAYOUT.join(" ")), 0)?;
        expect(
            it,
            "verify input worst --address-map map",
            1,
            "another output",
        )?;
        expect(
            it,
            "verify output input --address-map map",
            1,
            "another input",
        )?;
        expect(
            it,
            "verify input output --address-map input",
            1,
            "not an address map",
        )
    })
}

#[test]
fn a_damaged_map_is_refused() -> Result<()> {
    with_subject(|it| {
        let (good, path) = (fs::read(it.path("map"))?, it.path("bad"));
        let refusal = |bytes: &[u8]| -> Result<String> {
            fs::write(&path, bytes)?;
            let outcome = relace::verify(&it.path("input"), &it.path("output"), Some(&path));
            Ok(format!("{:#}", anyhow::Error::from(outcome.unwrap_err())))
        };
        for index in (0..60).chain(good.len() - 30..good.len()) {
            let mut flipped = good.clone();
            flipped[index] ^= 2;
            let cause = match index {
                0..8 => "not an address map",
                8..16 => "reads up to version",
                _ => "damaged",
            };
            ensure!(refusal(&flipped)?.contains(cause));
            ensure!(refusal(&good[..index])?.contains("cannot use the address map"));
        }
        Ok(())
    })
}

#[test]
fn a_map_that_cannot_be_saved_stops_the_rewrite() -> Result<()> {
    with_subject(|it| {
        expect(
            it,
            "input -o new --address-map none/map",
            1,
            "cannot write none/map",
        )?;
        expect(
            it,
            "input -o new --address-map input",
            1,
            "would overwrite the input",
        )?;
        expect(
            it,
            "input -o new --address-map new",
            1,
            "would overwrite the output",
        )?;
        ensure!(!it.path("new").exists() && fs::read(it.path("input"))? == it.input.bytes);
        Ok(())
    })
}
