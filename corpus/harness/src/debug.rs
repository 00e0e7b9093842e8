//! Asks other projects' readers of DWARF whether an output says what its input says.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::process::{command_for, stdout_of};
use crate::relace::{AddressMap, Relace, Report};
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
const ADDR2LINE: &[&str] = &["addr2line", "-ai", "-e"];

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
        for run in AddressMap::read(&map)?.records {
            for &start in starts.range(run.input..run.input + run.length) {
                let copy = run.output + (start - run.input);
                origins.entry(copy).or_default().push(start);
            }
        }
        ensure!(!origins.is_empty(), "no instruction was copied");
        for function in report
            .functions
            .iter()
            .filter(|it| it.output_address.is_none())
        {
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

    /// Every instruction that was copied, or whose function stays, has the file, line and chain
    /// of inlined calls of its original. `tool` is a command line that lacks only the file.
    pub fn check_symbolising(&self, tool: &[&str]) -> Result<usize> {
        let originals: BTreeSet<u64> = self.origins.values().flatten().copied().collect();
        let old = symbolise(tool, &self.input, originals.into_iter())?;
        let new = symbolise(tool, &self.output, self.origins.keys().copied())?;
        let mut wrong = Vec::new();
        for (&address, inputs) in &self.origins {
            let expected = Vec::from_iter(inputs.iter().map(|input| &*old[input]));
            // addr2line's index of the units that it has read can lack the last byte of any 256.
            // A fresh process has no index yet.
            let is_right_alone = || -> Result<bool> {
                let alone = symbolise(tool, &self.output, [address].into_iter())?;
                Ok(agrees(&alone[&address], &expected))
            };
            let may_be_lost = tool == ADDR2LINE && address % 256 == 255 && wrong.is_empty();
            // It cannot read some lists of ranges in the input, but can read ours.
            let was_unread = tool == ADDR2LINE && expected.iter().all(|it| it.is_empty());
            if !(agrees(&new[&address], &expected)
                || was_unread
                || may_be_lost && is_right_alone()?)
            {
                wrong.push((address, inputs[0]));
            }
        }
        if let Some((address, input)) = wrong.first() {
            bail!(
                "{} differs on {} of {} instructions. {input:#x} was\n{}but {address:#x} is\n{}",
                tool[0],
                wrong.len(),
                self.origins.len(),
                old[input],
                new[address]
            );
        }
        Ok(new.values().filter(|it| !it.is_empty()).count())
    }
}

/// Whether `answer` is one of `expected`. Of folded functions, a tool may take the name from one
/// and the line from another.
fn agrees(answer: &str, expected: &[&str]) -> bool {
    let is_expected = |(index, line)| {
        expected.iter().any(|it| {
            it.lines().count() == answer.lines().count() && it.lines().nth(index) == Some(line)
        })
    };
    expected.contains(&answer) || !answer.is_empty() && answer.lines().enumerate().all(is_expected)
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
