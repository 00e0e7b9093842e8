//! The way back from new code to the input, as an output carries it. See `docs/translation.md`.
//!
//! BOLT's note knows only offsets in functions, so Relace's own exact one stands beside it.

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

/// Bytes of new code, and what they stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TranslatedRange {
    pub(crate) output: u64,
    pub(crate) input: u64,
    pub(crate) size: u32,
    /// How many bytes keep their distance from the start. The others stand for `input` itself.
    pub(crate) copied: u32,
    pub(crate) starts_block: bool,
}

impl TranslatedRange {
    fn input_of(&self, output: u64) -> u64 {
        let distance = output - self.output;
        let is_copied = distance < self.copied.into();
        self.input + if is_copied { distance } else { 0 }
    }
}

/// A function that has fragments of its own.
pub(crate) struct TranslatedFunction<'a> {
    pub(crate) code: Decoded<'a>,
    /// Where its blocks start in the input. Sorted.
    pub(crate) blocks: Vec<u64>,
    /// The stretches of each fragment, which cover it. The first fragment holds the entry.
    pub(crate) fragments: Vec<Vec<TranslatedRange>>,
}

/// A function of the input that moved, or that has no symbol.
#[derive(Clone, Copy, Debug)]
struct OriginalFunction {
    address: u64,
    size: u32,
    /// Where its new body starts.
    entry: Option<u64>,
    /// A short hash of its name, which tells apart functions that share a body.
    name_hash: Option<u16>,
}

/// Where a translation comes from, which decides how much it knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TranslationSource {
    Exact {
        had_symbols: bool,
    },
    /// Input addresses of moved code are made up, and distances within a block may be off.
    Bolt,
    /// It lists no functions.
    SavedMap,
}

pub(crate) struct Translation {
    pub(crate) source: TranslationSource,
    /// By output address. Of folded functions, the one that owns the body comes last.
    ranges: Vec<TranslatedRange>,
    /// Those that moved first, by their entries.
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

    /// `None` if the file has neither note.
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

    /// From the records of a saved map, which do not say where a re-encoded instruction ends.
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

    pub(crate) fn stretches(&self) -> &[TranslatedRange] {
        &self.ranges
    }

    /// `None` outside the new code.
    pub(crate) fn stretch_at(&self, output: u64) -> Option<&TranslatedRange> {
        let after = self.ranges.partition_point(|it| it.output <= output);
        let last = self.ranges[..after].last();
        last.filter(|it| output - it.output < it.size.into())
    }

    /// What the code at `output` was in the input. Old code is where it was.
    pub(crate) fn input(&self, output: u64) -> u64 {
        let range = self.stretch_at(output);
        range.map_or(output, |it| it.input_of(output))
    }

    /// The input address of the function whose new body starts at `output`. That need not be the
    /// first instruction there: a function may have begun with a jump that is gone.
    pub(crate) fn function_entered_at(&self, output: u64) -> Option<u64> {
        let (first, sharers) = (self.input(output), self.entered_at(output));
        let owner = sharers
            .iter()
            .find(|it| first.wrapping_sub(it.address) < it.size.into());
        owner.or(sharers.first()).map(|it| it.address)
    }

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
