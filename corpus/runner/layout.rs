//! The ways in which each program is rewritten.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fmt, fs};

use anyhow::Result;
use fastrand::Rng;
use relace_harness::elf::{Elf, Symbol};
use relace_harness::profile;
use relace_harness::program::Recipe;
use relace_harness::relace::{BEST_LAYOUT, FULL_JOB, WORST_LAYOUT};

/// About how many names a filter lists at most. Linux limits one argument to 128 KiB.
const FILTER_NAMES: usize = 300;

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Worst,
    Full,
    /// The best layout for an invented profile.
    Hot {
        seed: u64,
    },
    /// The worst layout for a random half of the functions, so that old and new code call each other.
    Only {
        seed: u64,
    },
    /// The same, by naming the half that stays.
    Skip {
        seed: u64,
    },
}

impl Layout {
    pub fn all(seeds: u64) -> impl Iterator<Item = Self> {
        let random = (0..seeds)
            .flat_map(|seed| [Self::Hot { seed }, Self::Only { seed }, Self::Skip { seed }]);
        [Self::Worst, Self::Full].into_iter().chain(random)
    }

    /// Whether every function is offered to the rewriter.
    pub fn is_whole(self) -> bool {
        matches!(self, Self::Worst | Self::Full)
    }

    /// The functions that must move and run. A filter is sure to pass only the first.
    pub fn must_move(self, recipe: &Recipe) -> &[String] {
        match self {
            Self::Only { .. } | Self::Skip { .. } => &recipe.moved[..1],
            _ => &recipe.moved,
        }
    }

    /// The flags that rewrite `input` to `output`. A profile is written beside `output`.
    pub fn flags(self, recipe: &Recipe, input: &Elf, output: &Path) -> Result<Vec<String>> {
        let (fixed, extra) = match self {
            Self::Worst => (WORST_LAYOUT, None),
            Self::Full => (FULL_JOB, None),
            Self::Hot { seed } => {
                let path = output.with_added_extension("fdata");
                fs::write(&path, profile::synthesise(input, &recipe.moved, seed)?)?;
                (BEST_LAYOUT, Some(format!("-data={}", path.display())))
            }
            Self::Only { seed } => {
                let (mut half, mut needed) = random_half(recipe, input, seed);
                half.append(&mut needed);
                (WORST_LAYOUT, Some(filter("-funcs", &half)))
            }
            Self::Skip { seed } => {
                let (half, _) = random_half(recipe, input, seed);
                (WORST_LAYOUT, Some(filter("-skip-funcs", &half)))
            }
        };
        Ok(fixed.iter().map(|&flag| flag.into()).chain(extra).collect())
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Worst => write!(formatter, "worst"),
            Self::Full => write!(formatter, "full"),
            Self::Hot { seed } => write!(formatter, "hot-{seed}"),
            Self::Only { seed } => write!(formatter, "only-{seed}"),
            Self::Skip { seed } => write!(formatter, "skip-{seed}"),
        }
    }
}

/// Random function names, and apart from them the aliases and parts of the one that must move.
fn random_half<'elf>(
    recipe: &Recipe,
    input: &'elf Elf,
    seed: u64,
) -> (BTreeSet<&'elf str>, BTreeSet<&'elf str>) {
    let first = &recipe.moved[0];
    let address = input.symbol(first).map(|symbol| symbol.range.start);
    let is_needed = |symbol: &&Symbol| {
        Some(symbol.range.start) == address || symbol.name.split('.').next() == Some(first)
    };
    let functions = input.symbols.iter().filter(|symbol| symbol.is_function);
    let (needed, others): (Vec<_>, Vec<_>) = functions.partition(is_needed);

    let mut random = Rng::with_seed(seed ^ xxhash_rust::xxh3::xxh3_64(recipe.name.as_bytes()));
    let one_in = (others.len() / FILTER_NAMES).max(2);
    let half = others.iter().filter(|symbol| {
        let is_named = recipe.moved.contains(&symbol.name);
        random.usize(..if is_named { 2 } else { one_in }) == 0
    });
    (
        half.map(|symbol| symbol.name.as_str()).collect(),
        needed.iter().map(|symbol| symbol.name.as_str()).collect(),
    )
}

fn filter(flag: &str, names: &BTreeSet<&str>) -> String {
    // The profile name of a local function ends in a slash and a number.
    let pattern = |name: &&str| format!("{}(/[0-9]+)?", regex::escape(name));
    let patterns: Vec<String> = names.iter().map(pattern).collect();
    format!("{flag}={}", patterns.join(","))
}
