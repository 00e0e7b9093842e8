//! Where things lie in the output, and what it names, as loaders and tools see it.

mod exported_names;
mod program_headers;
mod segments;

use anyhow::{Context, Result};
use relace_harness::process::expect_exit;

use crate::support::Desk;

/// Every function moves, and in a file with relocations the old code can no longer run.
const REWRITE: &str = "-lite=0 -reorder-blocks=reverse -trap-old-code --verify";

/// Commands that rebuild the file named after them, each in its own way.
const STRIPS: &[&str] = &["strip", "objcopy", "llvm-strip", "eu-strip"];

/// Runs a program of the desk, which must end with the status 42.
fn expect_42(desk: &Desk, program: &str) -> Result<()> {
    expect_exit(&mut desk.command(&format!("./{program}")), 42).map(drop)
}

/// Rewrites `app` to `new`. Both must end with 42, and so must `new` after each of `edits`.
fn survives(desk: &Desk, edits: &[&str]) -> Result<()> {
    expect_42(desk, "app").context("the input")?;
    desk.run(&format!("relace app -o new {REWRITE}"))?;
    expect_42(desk, "new")?;
    for edit in edits {
        desk.shell(&format!("cp new edited && {edit} edited"))?;
        expect_42(desk, "edited").with_context(|| format!("after {edit}"))?;
    }
    Ok(())
}
