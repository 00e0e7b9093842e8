//! Reads the fdata that `relace merge` prints.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use relace_harness::elf::Elf;

use crate::support::trace::OUTSIDE;

/// How often control went from one link-time address to another.
pub type Edges = BTreeMap<(u64, u64), u64>;

pub struct Counts {
    pub file: Elf,
    pub edges: Edges,
}

impl Counts {
    pub fn parse(fdata: &str, file: Elf) -> Result<Self> {
        let mut edges = Edges::new();
        for line in fdata.lines() {
            let fields: Vec<&str> = line.split(' ').collect();
            let [_, from, from_offset, _, to, to_offset, "0", count] = fields[..] else {
                bail!("not a branch: {line}");
            };
            let edge = (
                locate(&file, from, from_offset)?,
                locate(&file, to, to_offset)?,
            );
            *edges.entry(edge).or_default() += count.parse::<u64>()?;
        }
        edges.retain(|_, count| *count > 0);
        Ok(Self { file, edges })
    }

    /// How often the function `name` was entered, from anywhere.
    pub fn entries(&self, name: &str) -> Result<u64> {
        Ok(arrivals(&self.edges, self.file.address(name)?))
    }

    /// How often `caller` called `callee`.
    pub fn calls(&self, caller: &str, callee: &str) -> Result<u64> {
        let caller = self.file.symbol(caller).context("no such caller")?;
        let callee = self.file.address(callee)?;
        let calls = self.edges.iter();
        let calls = calls.filter(|((from, to), _)| caller.range.contains(from) && *to == callee);
        Ok(calls.map(|(_, count)| count).sum())
    }
}

/// The sum of the edges that lead to `address`.
pub fn arrivals(edges: &Edges, address: u64) -> u64 {
    let arriving = edges.iter().filter(|((_, to), _)| *to == address);
    arriving.map(|(_, count)| count).sum()
}

fn locate(file: &Elf, name: &str, offset: &str) -> Result<u64> {
    let start = if name == "[unknown]" || name.ends_with("@PLT") {
        return Ok(OUTSIDE);
    } else if let Some((local, number)) = name.split_once('/') {
        let mut locals = file
            .symbols
            .iter()
            .filter(|it| it.is_local && it.name == local);
        let symbol = locals.nth(number.parse::<usize>()? - 1);
        symbol
            .with_context(|| format!("no local {name}"))?
            .range
            .start
    } else if let Some(address) = name.strip_prefix("function_") {
        u64::from_str_radix(address, 16)?
    } else {
        file.address(name)?
    };
    Ok(start + u64::from_str_radix(offset, 16)?)
}
