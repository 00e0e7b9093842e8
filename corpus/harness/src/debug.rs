//! Asks other projects' readers of DWARF whether an output says what its input says.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::process::{command_for, stdout_of};
use crate::relace::{Relace, Report};
use crate::soundness;

/// The programs that [`Rewritten::check`] runs.
pub const TOOLS: [&str; 6] = [
    "addr2line",
    "llvm-dwarfdump",
    "llvm-objdump",
    "llvm-symbolizer",
    "objcopy",
    "readelf",
];
/// LLVM's symboliser, with the names of the debug information rather than those of fragments.
pub const LLVM_SYMBOLIZER: &[&str] = &[
    "llvm-symbolizer",
    "--functions=short",
    "--inlines",
    "--addresses",
    "-e",
];
/// GNU's symboliser, without names: it takes some from the symbol table, but only when first asked.
pub const ADDR2LINE: &[&str] = &["addr2line", "-ai", "-e"];

/// An output whose debug information was updated.
#[derive(Debug)]
pub struct Rewritten {
    /// What it was made from.
    pub input: PathBuf,
    /// Where it is.
    pub output: PathBuf,
    /// What became of each function.
    pub report: Report,
    /// The input addresses of each instruction of the output. Folded code has several.
    origins: BTreeMap<u64, Vec<u64>>,
}

impl Rewritten {
    /// Rewrites `input` with `flags` and `-update-debug-sections`.
    pub fn new(relace: &Relace, input: &Path, output: &Path, flags: &[&str]) -> Result<Self> {
        let map = output.with_added_extension("map");
        let own = ["-update-debug-sections", "--address-map"];
        let flags = flags.iter().chain(&own).map(OsStr::new);
        let flags: Vec<&OsStr> = flags.chain([map.as_os_str()]).collect();
        let report = relace.rewrite(input, output, &flags)?;
        let starts = instruction_starts(input)?;
        let mut origins: BTreeMap<u64, Vec<u64>> = BTreeMap::new();
        // After its header, the map has records of an input, an output and a length.
        let map = fs::read(map)?;
        let reused = match map[8] {
            1 => 0,
            _ => 8 + 16 * usize::from_le_bytes(map[32..40].try_into()?),
        };
        for record in map[32 + reused..].chunks_exact(20) {
            let word = |at: usize| {
                Ok::<_, anyhow::Error>(u64::from_le_bytes(record[at..at + 8].try_into()?))
            };
            let (old, new, length) = (word(0)?, word(8)?, word(12)? >> 32);
            for start in starts.range(old..old + length) {
                origins.entry(new + (start - old)).or_default().push(*start);
            }
        }
        ensure!(!origins.is_empty(), "no instruction was copied");
        for function in report.functions.iter().filter(|it| it.fate != "reclaimed") {
            for &start in starts.range(function.address..function.address + function.size) {
                origins.entry(start).or_insert(vec![start]);
            }
        }
        Ok(Self {
            input: input.into(),
            output: output.into(),
            report,
            origins,
        })
    }

    /// Checks soundness and both symbolisers, and returns how many instructions have a line.
    pub fn check(&self) -> Result<usize> {
        soundness::check(&self.input, &self.output)?;
        let count = self.check_symbolising(LLVM_SYMBOLIZER)?;
        self.check_symbolising(ADDR2LINE)?;
        Ok(count)
    }

    /// Every instruction that was copied, or can still run in place, has the file, line and chain
    /// of inlined calls of its original. `tool` is a command line that lacks only the file.
    pub fn check_symbolising(&self, tool: &[&str]) -> Result<usize> {
        let originals: BTreeSet<u64> = self.origins.values().flatten().copied().collect();
        let old = symbolise(tool, &self.input, originals.into_iter())?;
        let new = symbolise(tool, &self.output, self.origins.keys().copied())?;
        let is_wrong = |(address, inputs): &(&u64, &Vec<u64>)| {
            let answers = || inputs.iter().map(|input| &old[input]);
            let lines = || new[address].lines();
            // Of folded functions, a tool may take the name from one and the line from another.
            let is_mixed = !new[address].is_empty()
                && lines().enumerate().all(|(index, line)| {
                    answers().any(|it| {
                        it.lines().count() == lines().count() && it.lines().nth(index) == Some(line)
                    })
                });
            // addr2line cannot read some lists of ranges in the input, but can read ours.
            let was_unread = tool == ADDR2LINE && answers().all(String::is_empty);
            !(answers().any(|it| *it == new[address]) || is_mixed || was_unread)
        };
        let mut wrong = self.origins.iter().filter(is_wrong);
        if let Some((address, inputs)) = wrong.next() {
            anyhow::bail!(
                "{} differs on {} of {} instructions. {:#x} was\n{}but {address:#x} is\n{}",
                tool[0],
                wrong.count() + 1,
                self.origins.len(),
                inputs[0],
                old[&inputs[0]],
                new[address]
            );
        }
        Ok(new.values().filter(|it| !it.is_empty()).count())
    }
}

fn instruction_starts(file: &Path) -> Result<BTreeSet<u64>> {
    let mut objdump = command_for(file, "llvm-objdump")?;
    // It would take an installed debug file in place of a stripped one, and find no code.
    objdump.arg("--debug-file-directory=/dev/null");
    let listing = stdout_of(objdump.args(["-d", "--no-show-raw-insn"]).arg(file))?;
    let address = |line: &str| u64::from_str_radix(line.split_once(':')?.0.trim(), 16).ok();
    Ok(listing.lines().filter_map(address).collect())
}

/// What `tool` says of each address. That is empty if it has no place in the source.
fn symbolise(
    tool: &[&str],
    file: &Path,
    addresses: impl Iterator<Item = u64>,
) -> Result<BTreeMap<u64, String>> {
    let mut list = tempfile::tempfile()?;
    list.write_all(
        addresses
            .map(|it| format!("{it:#x}\n"))
            .collect::<String>()
            .as_bytes(),
    )?;
    list.rewind()?;
    let text = stdout_of(
        command_for(file, tool[0])?
            .args(&tool[1..])
            .arg(file)
            .stdin(list),
    )?;
    let mut answers = BTreeMap::new();
    for answer in text
        .strip_prefix("0x")
        .context("no address was answered")?
        .split("\n0x")
    {
        let mut lines = answer.lines().filter(|line| !line.is_empty());
        let address = u64::from_str_radix(lines.next().unwrap_or_default(), 16)?;
        // Without debug information, the tools make do with the symbol table.
        let is_guess =
            |line: &&str| line.starts_with("??") || line.ends_with(":?") || line.ends_with(":0:0");
        let lines: Vec<&str> = lines.collect();
        let is_unknown = lines.iter().all(is_guess);
        let chain = if is_unknown {
            String::new()
        } else {
            lines.join("\n") + "\n"
        };
        answers.insert(address, chain);
    }
    Ok(answers)
}
