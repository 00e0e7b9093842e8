//! gdb sees the same in the output as in the input.

use anyhow::{Context, Result};
use relace_harness::relace::WORST_LAYOUT;

use super::{CLANG, GCC, RELOCATIONS, SOURCE, rewrite, warnings, with_subject};
use crate::support::{Desk, messages};

/// With this argument the program runs long enough to reach the marked line.
const RUN: &str = "run long";
/// Prints the stack, with the arguments and locals of each frame.
const LOOK: [&str; 3] = ["echo LOOK\\n", "backtrace -full", "echo DONE\\n"];

pub(super) fn gdb(desk: &Desk, files: &str, commands: &[&str]) -> Result<String> {
    let mut gdb = desk.command(&format!(
        "gdb -nx -batch -iex 'set print address off' {files}"
    ));
    gdb.env_remove("DEBUGINFOD_URLS");
    gdb.args(commands.iter().flat_map(|command| ["-ex", command]));
    messages(&mut gdb)
}

fn stack(transcript: &str) -> Result<&str> {
    let rest = transcript
        .split_once("LOOK\n")
        .and_then(|it| it.1.split_once("DONE\n"));
    Ok(rest
        .with_context(|| format!("gdb printed\n{transcript}"))?
        .0)
}

/// `new` stops at the marked line in a cold fragment, and shows there what `app` shows.
fn compare(desk: &Desk) -> Result<()> {
    let line = SOURCE.lines().position(|line| line.ends_with("// BREAK"));
    let stop = format!(
        "break subject.cpp:{}",
        line.context("no line is marked")? + 1
    );
    let old = gdb(desk, "app", &[&[&stop, RUN], &LOOK[..]].concat())?;
    let old = stack(&old)?;
    for expected in [
        "overdraw (",
        "settle (",
        "month (",
        "main (",
        "penalty = 390",
        "round = 72",
    ] {
        assert!(old.contains(expected), "no {expected} in\n{old}");
    }
    let after = ["info symbol $pc", "generate-core-file core"];
    let live = gdb(desk, "new", &[&[&stop, RUN], &LOOK[..], &after].concat())?;
    assert_eq!(stack(&live)?, old);
    assert!(live.contains(" in section .text.cold"), "{live}");
    assert_eq!(stack(&gdb(desk, "new core", &LOOK)?)?, old);
    Ok(())
}

fn in_worst_layout(units: [&str; 2], link_flags: &str) -> Result<()> {
    with_subject(units, link_flags, &["gdb"], |desk| {
        rewrite(desk, WORST_LAYOUT)?;
        compare(desk)
    })
}

#[test]
fn gcc_whose_old_bodies_can_run() -> Result<()> {
    in_worst_layout(["g++ -O2 -gdwarf-4", GCC], "")
}

#[test]
fn clang() -> Result<()> {
    in_worst_layout(["clang++ -O2 -gdwarf-4", CLANG], RELOCATIONS)
}

#[test]
fn split_units() -> Result<()> {
    in_worst_layout(["g++ -O2 -gdwarf-4 -gsplit-dwarf"; 2], RELOCATIONS)?;
    in_worst_layout(
        [
            "g++ -O2 -g -gsplit-dwarf",
            "clang++ -O2 -gdwarf-4 -gsplit-dwarf",
        ],
        RELOCATIONS,
    )
}

#[test]
fn code_that_only_debug_frame_describes() -> Result<()> {
    let unit = "g++ -O2 -g -fno-exceptions -fno-asynchronous-unwind-tables";
    with_subject([unit; 2], RELOCATIONS, &["gdb"], |desk| {
        assert!(desk.run("readelf -S app")?.contains(".debug_frame"));
        rewrite(desk, WORST_LAYOUT)?.check()?;
        compare(desk)
    })
}

#[test]
fn optimize_keeps_debug_information() -> Result<()> {
    with_subject([GCC; 2], RELOCATIONS, &["gdb"], |desk| {
        desk.run("relace optimize app -o new -- sh -c '{}; true'")?;
        compare(desk)
    })
}

#[test]
fn a_stripped_file_finds_its_updated_debug_file() -> Result<()> {
    with_subject([GCC; 2], "", &["gdb", "objcopy", "dwz"], |desk| {
        desk.run("dwz app")?;
        desk.run("objcopy --only-keep-debug --compress-debug-sections app app.debug")?;
        desk.run("objcopy --strip-all --add-gnu-debuglink=app.debug app")?;
        let debug_file = desk.path("app.debug").display().to_string();
        let flags = [WORST_LAYOUT, &["--debug-file", &debug_file]].concat();
        let rewritten = rewrite(desk, &flags)?;
        assert_eq!(warnings(desk)?, [""; 0]);
        assert!(!desk.run("readelf -S new")?.contains(".debug_info"));
        assert!(rewritten.check()? > 150);
        relace_harness::soundness::check(&desk.path("app.debug"), &desk.path("new.debug"))?;
        compare(desk)?;

        // Installed under its build id, it is found without the link.
        let notes = desk.run("readelf -n new")?;
        let id = notes.lines().find_map(|line| line.split_once("Build ID: "));
        let (folder, name) = id.context("no build id")?.1.split_at(2);
        desk.run(&format!(
            "install -D new.debug store/.build-id/{folder}/{name}.debug"
        ))?;
        desk.run("rm new.debug")?;
        let found = gdb(
            desk,
            "-iex 'set debug-file-directory store' new",
            &["info line settle"],
        )?;
        assert!(found.contains("of \"subject.cpp\""), "{found}");
        Ok(())
    })
}
