//! Address translation: the way from an output's new code back to its input. With it, a profile of
//! the optimised binary can drive the next rewrite of the original, and a crash address can be
//! looked up. See `docs/reference/formats.md`.
//!
//! A [`Translation`] is a sorted list of ranges of new code, each with the input address that it
//! stands for:
//!
//! ```text
//! output          input
//! 5000..5012      1260..1272      copied, so each byte keeps its distance from the start
//! 5012..5018      1272            a re-encoded branch; all its bytes stand for the old one
//! ```
//!
//! Old code is where it was, so an address in no range translates to itself.
//!
//! With `-enable-bat` an output carries this in two notes. `bolt_note` is BOLT's own format, BOLT
//! Address Translation (BAT), which lets perf2bolt read our output and us read llvm-bolt's. It
//! records only offsets within functions, at blocks and branches, so Relace's `exact_note` stands
//! beside it and is preferred. Each file both encodes and reads its note. A saved address map is a
//! third source.
//!
//! `symbols` recovers the input's symbols from the output's, and `translator` is the public
//! interface. They use the ELF views and names of the parent folder, and `formats` for the saved
//! map.

pub(crate) mod bolt_note;
pub(crate) mod exact_note;
mod symbols;
mod translator;

use anyhow::{Context, Result};
use rayon::prelude::*;
use relace_linker::Run;

pub use self::translator::{Place, Translator};
use super::Elf;
use crate::ir::Decoded;
use crate::isa::Isa;

pub(crate) const BOLT_SECTION: &str = ".note.bolt_bat";
pub(crate) const EXACT_SECTION: &str = ".note.relace_map";

/// A range of new code, and the place in the input that it stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TranslatedRange {
    /// The address at which the range starts in the output.
    pub(crate) output: u64,
    /// The address of the corresponding instruction in the input.
    pub(crate) input: u64,
    pub(crate) size: u32,
    /// How many bytes keep their distance from the start. The others stand for `input` itself.
    pub(crate) copied: u32,
    /// Whether a basic block starts here.
    pub(crate) starts_block: bool,
}

impl TranslatedRange {
    /// The input address of `output`, which must lie in this range.
    fn input_of(&self, output: u64) -> u64 {
        let distance = output - self.output;
        let is_copied = distance < self.copied.into();
        self.input + if is_copied { distance } else { 0 }
    }
}

/// A function whose new body is to be described in the notes.
pub(crate) struct TranslatedFunction<'a> {
    pub(crate) code: Decoded<'a>,
    /// Where its blocks start in the input. Sorted.
    pub(crate) blocks: Vec<u64>,
    /// For each *fragment*, a contiguous piece of the new body, the ranges that cover it, in order.
    /// The first fragment holds the entry.
    pub(crate) fragments: Vec<Vec<TranslatedRange>>,
}

/// A function of the input that moved, or that has no symbol.
#[derive(Clone, Copy, Debug)]
struct OriginalFunction {
    /// Its address in the input.
    address: u64,
    size: u32,
    /// Where its new body starts, if it moved.
    entry: Option<u64>,
    /// A short hash of its name, which tells apart functions that were folded into one body. It is
    /// `None` if the function has no symbol.
    name_hash: Option<u16>,
}

/// Where a translation comes from, which decides how much it knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TranslationSource {
    /// Relace's own note. `had_symbols` says whether the input had `.symtab`.
    Exact { had_symbols: bool },
    /// The BAT note. Input addresses of moved code are made up, and distances within a block may be
    /// off.
    Bolt,
    /// A map that `--address-map` saved. It has exact addresses, but lists no functions.
    SavedMap,
}

/// Translates the addresses of one output to those of its input.
pub(crate) struct Translation {
    pub(crate) source: TranslationSource,
    /// By output address. Functions that were folded into one body have ranges at the same
    /// addresses, and those of the function that owns the body come last.
    ranges: Vec<TranslatedRange>,
    /// The functions that moved, by their new entries, and then the others.
    originals: Vec<OriginalFunction>,
}

impl Translation {
    fn new(
        source: TranslationSource,
        mut ranges: Vec<TranslatedRange>,
        mut originals: Vec<OriginalFunction>,
    ) -> Self {
        ranges.par_sort_by_key(|range| range.output);
        originals.par_sort_by_key(|original| original.entry.unwrap_or(u64::MAX));
        Self {
            source,
            ranges,
            originals,
        }
    }

    /// Reads the better of the two notes. Returns `None` if the file has neither.
    pub(crate) fn read(file: &Elf) -> Result<Option<Self>> {
        let context = |name| move || format!("cannot read {name}");
        if let Some(section) = file.section(EXACT_SECTION) {
            let exact = exact_note::read(section);
            return exact.map(Some).with_context(context(EXACT_SECTION));
        }
        let section = file.section(BOLT_SECTION);
        let bolts = section.map(|section| bolt_note::read(file, section));
        bolts.transpose().with_context(context(BOLT_SECTION))
    }

    /// Builds a translation from the runs of a saved map. The run of a re-encoded instruction has
    /// no length, so it is taken to reach to the next run, but no further than an instruction can.
    fn of_runs(mut runs: Vec<Run>, isa: &Isa) -> Self {
        runs.par_sort_by_key(|run| (run.output, run.length, !run.input));
        let mut ranges = Vec::with_capacity(runs.len());
        let mut next = u64::MAX;
        for alike in runs.chunk_by(|a, b| a.output == b.output).rev() {
            let room = (next - alike[0].output).min(isa.longest_instruction) as u32;
            ranges.extend(alike.iter().map(|run| TranslatedRange {
                output: run.output,
                input: run.input,
                size: if run.length > 0 { run.length } else { room },
                copied: run.length,
                starts_block: false,
            }));
            next = alike[0].output;
        }
        Self::new(TranslationSource::SavedMap, ranges, Vec::new())
    }

    /// All ranges of new code, by output address.
    pub(crate) fn stretches(&self) -> &[TranslatedRange] {
        &self.ranges
    }

    /// The range that holds `output`, or `None` outside the new code.
    pub(crate) fn stretch_at(&self, output: u64) -> Option<&TranslatedRange> {
        let after = self.ranges.partition_point(|it| it.output <= output);
        let last = self.ranges[..after].last();
        last.filter(|it| output - it.output < it.size.into())
    }

    /// The input address of the code at `output`. Old code is where it was.
    pub(crate) fn input(&self, output: u64) -> u64 {
        let range = self.stretch_at(output);
        range.map_or(output, |it| it.input_of(output))
    }

    /// The input address of the function whose new body starts at `output`. This can differ from
    /// [`Self::input`], because the function may have begun with a jump that was dropped.
    pub(crate) fn function_entered_at(&self, output: u64) -> Option<u64> {
        let (first, sharers) = (self.input(output), self.entered_at(output));
        let owner = sharers
            .iter()
            .find(|it| first.wrapping_sub(it.address) < it.size.into());
        owner.or(sharers.first()).map(|it| it.address)
    }

    /// The functions whose new body starts at `output`. There are several if they were folded.
    fn entered_at(&self, output: u64) -> &[OriginalFunction] {
        let is_before = |it: &OriginalFunction| it.entry.is_some_and(|entry| entry < output);
        let rest = &self.originals[self.originals.partition_point(is_before)..];
        &rest[..rest.partition_point(|it| it.entry == Some(output))]
    }

    /// The input address and the new entry of each function that moved.
    fn entries(&self) -> impl Iterator<Item = (u64, u64)> {
        (self.originals.iter()).filter_map(|it| Some((it.address, it.entry?)))
    }
}
