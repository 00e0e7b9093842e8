//! `-update-debug-sections`, judged by LLVM's and GNU's readers.

mod breakpoints;
mod debugger;
mod failures;
mod forms;
mod programs;
mod sframe;

use anyhow::{Context, Result};
use relace_harness::debug::{Rewritten, TOOLS};
use relace_harness::process::run_program;

use crate::support::{Desk, at_empty_desk};

const SOURCE: &str = include_str!("subject.cpp");
const GCC: &str = "g++ -O2 -g";
const CLANG: &str = "clang++ -O2 -g";
const RELOCATIONS: &str = "-Wl,--emit-relocs";

/// Runs `test` in a folder where `app` is built from two units, each by its own command line.
fn with_subject(
    units: [&str; 2],
    link_flags: &str,
    extra_tools: &[&str],
    test: impl FnOnce(&Desk) -> Result<()>,
) -> Result<()> {
    let needed = [&["g++", "clang++", "ld.lld", "nm"], &TOOLS[..], extra_tools].concat();
    at_empty_desk(&needed, |desk| {
        desk.write("subject.cpp", SOURCE)?;
        desk.run(&format!("{} -c subject.cpp -o first.o", units[0]))?;
        desk.run(&format!("{} -c subject.cpp -o second.o -DSECOND", units[1]))?;
        desk.run(&format!("g++ first.o second.o -o app {link_flags}"))?;
        test(desk)
    })
}

/// Rewrites `app` into `new`, which must do the same.
fn rewrite(desk: &Desk, flags: &[&str]) -> Result<Rewritten> {
    let (input, output) = (desk.path("app"), desk.path("new"));
    let rewritten = Rewritten::new(&desk.relace, &input, &output, flags)?;
    assert_eq!(run_program(&input)?, run_program(&output)?);
    Ok(rewritten)
}

/// The warnings of the latest [`rewrite`].
fn warnings(desk: &Desk) -> Result<Vec<String>> {
    let mut report: serde_json::Value = serde_json::from_str(&desk.read("new.json")?)?;
    Ok(serde_json::from_value(report["warnings"].take())?)
}

/// What llvm-symbolizer says of the start of a function of `new`.
fn place_of(desk: &Desk, symbol: &str) -> Result<String> {
    let symbols = desk.run("nm new")?;
    let line = symbols
        .lines()
        .find(|line| line.ends_with(symbol))
        .context("no such symbol")?;
    desk.run(&format!(
        "llvm-symbolizer -e new --functions=short 0x{}",
        &line[..16]
    ))
}
