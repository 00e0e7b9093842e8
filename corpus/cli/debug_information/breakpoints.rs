//! A breakpoint fires as often in the output as in the input, and updating changes no code.

use anyhow::{Context, Result};
use relace_harness::elf::Elf;
use relace_harness::relace::{BEST_LAYOUT, Report};

use super::debugger::gdb;
use crate::support::{Desk, at_empty_desk};

const SOURCE: &str = include_str!("stops.c");
const FUNCTIONS: [&str; 3] = ["interpret", "tiny", "leaf"];
const COPYING: &str = "--pass=inline,promote-calls,fold-functions,duplicate-tails,invert-loops";

fn places() -> Vec<String> {
    let lines = (1..)
        .zip(SOURCE.lines())
        .filter(|it| it.1.ends_with("// STOP"));
    let lines = lines.map(|(number, _)| format!("stops.c:{number}"));
    lines.chain(FUNCTIONS.map(String::from)).collect()
}

/// How often a run of `file` stops at each of `places`.
fn hits(desk: &Desk, file: &str, places: &[String]) -> Result<Vec<(String, u32)>> {
    let set = places
        .iter()
        .flat_map(|it| [format!("break {it}"), "ignore $bpnum 999".into()]);
    let show =
        (1..=places.len()).flat_map(|it| ["echo NEXT\\n".into(), format!("info breakpoints {it}")]);
    let commands = Vec::from_iter(set.chain(["run".into()]).chain(show));
    let transcript = gdb(
        desk,
        file,
        &Vec::from_iter(commands.iter().map(String::as_str)),
    )?;
    assert!(transcript.contains("exited normally"), "{transcript}");
    let count = |text: &str| {
        text.split_once("already hit ")?
            .1
            .split(' ')
            .next()?
            .parse()
            .ok()
    };
    let counts = transcript
        .split("NEXT\n")
        .skip(1)
        .map(|it| count(it).unwrap_or(0));
    Ok(places.iter().cloned().zip(counts).collect())
}

/// Runs `test` with the program `app`, its `counts`, and how often it stops at each place.
fn with_stops(flags: &str, test: impl FnOnce(&Desk, &[(String, u32)]) -> Result<()>) -> Result<()> {
    at_empty_desk(&["gdb", "llvm-symbolizer", "objcopy", "readelf"], |desk| {
        desk.write("stops.c", SOURCE)?;
        desk.run(&format!("gcc -O1 -g stops.c -o app {flags}"))?;
        desk.train("app")?;
        let expected = hits(desk, "app", &places())?;
        let counts = Vec::from_iter(expected.iter().map(|it| it.1));
        assert!(
            matches!(counts[..], [2, 3, 40, 1..40, 0, 1, 20, 1, 40, 40]),
            "{expected:?}"
        );
        test(desk, &expected)
    })
}

fn rewrite(desk: &Desk, input: &str, flags: &str) -> Result<Report> {
    let layout = BEST_LAYOUT.join(" ");
    desk.run(&format!(
        "relace {input} -o new -data counts {layout} --verify --report report.json {flags}"
    ))?;
    Report::read(&desk.path("report.json"))
}

/// What llvm-symbolizer calls the code after the copies that `main` holds.
fn name_at_end_of_main(desk: &Desk) -> Result<String> {
    let output = Elf::read(&desk.path("new"))?;
    let main = output
        .symbols
        .iter()
        .find(|it| it.name == "main")
        .context("no main")?;
    let answer = desk.run(&format!("llvm-symbolizer -e new {:#x}", main.range.end - 1))?;
    Ok(answer.lines().next().unwrap_or_default().to_owned())
}

fn loaded_bytes(desk: &Desk, file: &str) -> Result<Vec<u8>> {
    desk.run(&format!("objcopy -O binary {file} image"))?;
    Ok(std::fs::read(desk.path("image"))?)
}

#[test]
fn with_debug_information_in_the_file() -> Result<()> {
    for flags in ["", "-fno-pie -no-pie", "-Wl,--emit-relocs"] {
        with_stops(flags, |desk, expected| {
            let passes = format!("{COPYING} -lite=0 -use-old-text");
            let report = rewrite(desk, "app", &passes)?;
            assert!(
                ["inline", "promote_calls", "fold_functions"]
                    .iter()
                    .all(|it| report.changes.contains_key(*it))
            );
            assert_eq!(desk.reported("rarely")?.fragments, 2);
            assert_eq!(hits(desk, "new", &places())?, expected, "{flags}");

            assert_eq!(name_at_end_of_main(desk)?.split('.').next(), Some("main"));

            let updated = loaded_bytes(desk, "new")?;
            for other in ["-update-debug-sections=0", "-enable-bat"] {
                rewrite(desk, "app", &format!("{passes} {other}"))?;
                assert!(loaded_bytes(desk, "new")? == updated, "{other}");
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// lldb would break there, as it takes the lowest address of a line whether or not that is marked.
#[test]
fn an_old_body_that_only_forwards_has_no_lines() -> Result<()> {
    with_stops("", |desk, _| {
        rewrite(desk, "app", "")?;
        let leaf = desk.reported("leaf")?;
        assert_eq!(leaf.fate, "forwarded");
        let has_row = |file, address: u64| -> Result<bool> {
            let rows = desk.run(&format!("readelf --debug-dump=decodedline {file}"))?;
            let starts = rows.lines().filter(|it| !it.contains(" - "));
            Ok(starts
                .flat_map(str::split_whitespace)
                .any(|it| it == format!("{address:#x}")))
        };
        assert!(has_row("app", leaf.address)? && !has_row("new", leaf.address)?);
        assert!(has_row("new", leaf.output_address.unwrap_or_default())?);
        Ok(())
    })
}

#[test]
fn with_a_separate_debug_file() -> Result<()> {
    for flags in ["", "-fno-pie -no-pie"] {
        with_stops(flags, |desk, expected| {
            desk.shell(
                "objcopy --only-keep-debug app app.debug; objcopy --strip-all app bare; rm counts",
            )?;
            desk.train("bare")?;
            rewrite(desk, "bare", "--pass=inline")?;
            let without = loaded_bytes(desk, "new")?;
            let report = rewrite(desk, "bare", "--pass=inline --debug-file app.debug")?;
            assert!(report.changes["inline"] >= 2);
            assert!(loaded_bytes(desk, "new")? == without);
            assert_eq!(hits(desk, "new", &places())?, expected, "{flags}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn with_symbols_alone() -> Result<()> {
    with_stops("", |desk, expected| {
        desk.run("objcopy --strip-debug app")?;
        assert!(rewrite(desk, "app", "--pass=inline")?.changes["inline"] >= 3);
        let (_, by_name) = expected.split_at(expected.len() - FUNCTIONS.len());
        assert_eq!(hits(desk, "new", &FUNCTIONS.map(String::from))?, by_name);
        Ok(())
    })
}
