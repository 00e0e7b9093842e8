//! What a program really executes, found by single-stepping it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::ExitStatus;

use anyhow::Result;
use iced_x86::{Decoder, Instruction};
use relace_harness::elf::Elf;
use relace_harness::process::{command, succeed};

use super::Builds;

/// Stands for every address in another file.
pub const OUTSIDE: u64 = 0;

const TRACER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/corpus/cli/support/tracer.c");

/// Every step of a run, from one link-time address to the next, and how the run ends.
pub fn steps(program: &Path, argument: &str) -> Result<(Vec<[u64; 2]>, ExitStatus)> {
    static BUILDS: Builds<()> = Builds::new();
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    BUILDS.make("tracer", folder.path(), || {
        let mut gcc = command("gcc");
        gcc.args("-O1 -shared -fPIC -Wall -Werror -Wl,-z,now -o tracer.so".split(' '));
        succeed(gcc.arg(TRACER).current_dir(&folder)).map(drop)
    })?;
    // Only the program itself is traced, and not the command that limits its time.
    let mut traced = command("env");
    traced.args(["LD_PRELOAD=./tracer.so", "TRACE=log"]);
    traced.arg(program).arg(argument).current_dir(&folder);
    let status = traced.output()?.status;

    let log = fs::read(folder.path().join("log"))?;
    let pairs = log.as_chunks::<8>().0.as_chunks::<2>().0;
    let steps = pairs.iter().map(|it| it.map(u64::from_le_bytes));
    Ok((steps.collect(), status))
}

/// How often each instruction ran.
pub fn executions(steps: &[[u64; 2]]) -> BTreeMap<u64, u64> {
    let mut counts = BTreeMap::new();
    for [_, to] in steps.iter().filter(|step| step[1] != OUTSIDE) {
        *counts.entry(*to).or_default() += 1;
    }
    counts
}

pub fn decode(file: &Elf, address: u64) -> Result<Instruction> {
    Ok(Decoder::with_ip(64, &file.bytes[file.file_offset(address)?..], address, 0).decode())
}
