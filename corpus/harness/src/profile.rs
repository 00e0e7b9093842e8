//! Invents an fdata profile that fits a file's code, by seeded random walks through its functions.
//!
//! The counts have nothing to do with what the program really runs. That is the point: code that
//! the profile calls cold, or never saw, runs all the time.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::Result;
use fastrand::Rng;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

use crate::elf::{Elf, Symbol};

const WALKS: usize = 4;
const STEPS_PER_WALK: usize = 300;
const OUTSIDE: &str = "0 [unknown] 0";

/// A profile of the functions called `wanted`, and of a random half of the others.
pub fn synthesise(elf: &Elf, wanted: &[String], seed: u64) -> Result<String> {
    let mut random = Rng::with_seed(seed);
    let names = Names::new(elf);
    let mut counts = BTreeMap::new();
    for symbol in elf.symbols.iter().filter(|symbol| symbol.is_function) {
        let is_wanted = wanted.contains(&symbol.name);
        if !is_wanted && (symbol.range.is_empty() || random.bool()) {
            continue;
        }
        let code = decode(elf, symbol)?;
        for _ in 0..WALKS {
            let weight = random.u64(1..1000);
            let entry = (OUTSIDE.to_owned(), names.location(symbol.range.start));
            let edges = walk(&code, symbol, &mut random).into_iter();
            let edges = edges.map(|(from, to)| (names.location(from), names.location(to)));
            for edge in edges.chain([entry]) {
                *counts.entry(edge).or_insert(0) += weight;
            }
        }
    }
    let mut text = String::new();
    for ((from, to), count) in counts {
        writeln!(text, "{from} {to} 0 {count}")?;
    }
    Ok(text)
}

/// The profile name and end of each function, by its start.
struct Names(BTreeMap<u64, (String, u64)>);

impl Names {
    fn new(elf: &Elf) -> Self {
        let mut locals_seen = BTreeMap::new();
        let mut functions = BTreeMap::new();
        for symbol in &elf.symbols {
            let mut name = symbol.name.replace('\\', "\\\\").replace(' ', "\\ ");
            if symbol.is_local {
                let number = locals_seen.entry(&symbol.name).or_insert(0);
                *number += 1;
                name = format!("{name}/{number}");
            }
            if symbol.is_function {
                let (_, end) = functions.entry(symbol.range.start).or_insert((name, 0));
                *end = symbol.range.end.max(*end);
            }
        }
        Self(functions)
    }

    fn location(&self, address: u64) -> String {
        match self.0.range(..=address).next_back() {
            Some((&start, (name, end))) if address == start || address < *end => {
                format!("1 {name} {:x}", address - start)
            }
            _ => OUTSIDE.to_owned(),
        }
    }
}

/// The instructions that direct control flow reaches from a function's entry.
struct Code {
    instructions: BTreeMap<u64, Instruction>,
    branch_targets: BTreeSet<u64>,
}

fn decode(elf: &Elf, symbol: &Symbol) -> Result<Code> {
    let bytes = elf.loaded(&symbol.range)?;
    let mut code = Code {
        instructions: BTreeMap::new(),
        branch_targets: BTreeSet::new(),
    };
    let mut pending = vec![symbol.range.start];
    while let Some(address) = pending.pop() {
        if !symbol.range.contains(&address) || code.instructions.contains_key(&address) {
            continue;
        }
        let rest = &bytes[(address - symbol.range.start) as usize..];
        let instruction = Decoder::with_ip(64, rest, address, DecoderOptions::NONE).decode();
        let (jumps, continues) = match instruction.flow_control() {
            FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => (false, true),
            FlowControl::ConditionalBranch => (true, true),
            FlowControl::UnconditionalBranch => (true, false),
            _ => continue,
        };
        if jumps {
            code.branch_targets.insert(instruction.near_branch_target());
            pending.push(instruction.near_branch_target());
        }
        if continues {
            pending.push(instruction.next_ip());
        }
        code.instructions.insert(address, instruction);
    }
    Ok(code)
}

/// The edges of one path from the entry, as pairs of addresses.
fn walk(code: &Code, symbol: &Symbol, random: &mut Rng) -> Vec<(u64, u64)> {
    let mut edges = Vec::new();
    let mut address = symbol.range.start;
    for _ in 0..STEPS_PER_WALK {
        let Some(instruction) = code.instructions.get(&address) else {
            break;
        };
        let (target, mut next) = (instruction.near_branch_target(), instruction.next_ip());
        match instruction.flow_control() {
            FlowControl::Call if instruction.is_call_near() => edges.push((address, target)),
            FlowControl::UnconditionalBranch => {
                next = target;
                edges.push((address, next));
            }
            FlowControl::ConditionalBranch => {
                next = if random.bool() { target } else { next };
                edges.push((address, next));
            }
            // Padding may follow a call that never returns, so its edges would not be real.
            FlowControl::Next
                if instruction.mnemonic() != Mnemonic::Nop
                    && code.branch_targets.contains(&next) =>
            {
                edges.push((address, next));
            }
            _ => {}
        }
        address = next;
    }
    edges
}
