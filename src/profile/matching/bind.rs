//! Ties a profile's names to the addresses of one binary, and back.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashSet};
use memchr::{memchr_iter, memmem};
use rayon::prelude::*;

use super::plt::Plt;
use crate::binary::{NamedSymbol, Names};
use crate::profile::model::{BranchRecord, sum_duplicates};
use crate::profile::{NamedLocation, NamedProfile};

/// The address of anything outside the binary, or in its PLT.
pub(crate) const OUTSIDE: u64 = u64::MAX;

/// What follows one of these in a name changes from build to build.
const UNSTABLE_MARKERS: [&[u8]; 4] = [b".__uniq.", b".lto_priv.", b".constprop.", b".llvm."];

/// A branch, call or fall-through between link-time addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BoundBranch {
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) count: u64,
    /// How many of those times the processor had predicted another way. Only recordings show this.
    pub(crate) mispredicted: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sample {
    pub(crate) address: u64,
    pub(crate) count: u64,
}

/// A profile in the link-time addresses of one binary.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct BoundProfile {
    /// Sorted by source and target, each pair once.
    pub(crate) branches: Vec<BoundBranch>,
    /// Sorted by address, each once.
    pub(crate) samples: Vec<Sample>,
    /// Every count in the profile, bound or not, except for records wholly outside the binary.
    pub(crate) total_count: u64,
    /// Whether the source of a branch may be any address in its block.
    pub(crate) translated: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Binding {
    Unknown,
    Outside,
    Symbol { address: u64, size: u64 },
}

impl Binding {
    fn of(symbol: &NamedSymbol) -> Self {
        Self::Symbol {
            address: symbol.address,
            size: symbol.size,
        }
    }

    fn address(self, offset: u32) -> Option<u64> {
        match self {
            Self::Unknown => None,
            Self::Outside => Some(OUTSIDE),
            Self::Symbol { address, size } => {
                let fits =
                    offset != NamedLocation::UNPLACED && (size == 0 || u64::from(offset) < size);
                address.checked_add(offset.into()).filter(|_| fits)
            }
        }
    }
}

impl NamedProfile {
    /// Drops the records that name no symbol, lie beyond their symbol's end, or count nothing.
    pub(crate) fn bind(&self, names: &Names) -> BoundProfile {
        let mut bindings: Vec<Binding> = (0..self.names.len())
            .into_par_iter()
            .map(|id| match self.names.get(id) {
                name if name.ends_with(Plt::SUFFIX) => Binding::Outside,
                name => match names.symbol(name) {
                    Some(symbol) => Binding::of(symbol),
                    // perf2bolt leaves the jump over an old entry under its name in the output.
                    None if memmem::find(name, b".org.0/").is_some() => Binding::Outside,
                    None => Binding::Unknown,
                },
            })
            .collect();
        self.bind_renamed(names, &mut bindings);
        let address = |location: NamedLocation| {
            bindings
                .get(location.name as usize)
                .unwrap_or(&Binding::Outside)
                .address(location.offset)
        };

        let mut bound = BoundProfile {
            branches: Vec::with_capacity(self.branches.len()),
            translated: self.translated,
            ..BoundProfile::default()
        };
        for record in &self.branches {
            let (ends, count) = ((address(record.from), address(record.to)), record.count);
            if count > 0 && ends != (Some(OUTSIDE), Some(OUTSIDE)) {
                bound.total_count = bound.total_count.saturating_add(count);
                if let (Some(from), Some(to)) = ends {
                    bound.branches.push(BoundBranch {
                        mispredicted: record.mispredicted,
                        ..BoundBranch::new(from, to, count)
                    });
                }
            }
        }
        for record in &self.samples {
            let (address, count) = (address(record.at), record.count);
            if count > 0 && address != Some(OUTSIDE) {
                bound.total_count = bound.total_count.saturating_add(count);
                bound
                    .samples
                    .extend(address.map(|address| Sample { address, count }));
            }
        }
        BoundBranch::sum(&mut bound.branches);
        Sample::sum(&mut bound.samples);
        bound
    }

    /// Gives each unknown name with an unstable suffix to a symbol that has the same stem, no
    /// profile of its own, and room for all the name's records.
    fn bind_renamed(&self, names: &Names, bindings: &mut [Binding]) {
        let mut orphans = BTreeMap::new();
        for (id, name) in self.names.iter().enumerate() {
            if bindings[id] == Binding::Unknown
                && let Some(stem) = stable_stem(name)
            {
                orphans.insert(name, (id, stem));
            }
        }
        if orphans.is_empty() {
            return;
        }
        let mut furthest = vec![0; bindings.len()];
        let ends = self
            .branches
            .iter()
            .flat_map(|branch| [branch.from, branch.to]);
        for location in ends.chain(self.samples.iter().map(|sample| sample.at)) {
            if let Some(furthest) = furthest.get_mut(location.name as usize) {
                *furthest = location.offset.max(*furthest);
            }
        }
        let mut taken: HashSet<u64> = bindings
            .iter()
            .filter_map(|binding| binding.address(0))
            .collect();
        let mut candidates: HashMap<_, Vec<&NamedSymbol>> = HashMap::new();
        for symbol in names.symbols() {
            if let Some(stem) = stable_stem(symbol.name) {
                candidates.entry(stem).or_default().push(symbol);
            }
        }
        for (id, stem) in orphans.into_values() {
            let fits = |symbol: &&&NamedSymbol| {
                !taken.contains(&symbol.address)
                    && Binding::of(symbol).address(furthest[id]).is_some()
            };
            if let Some(symbol) = candidates
                .get(&stem)
                .and_then(|symbols| symbols.iter().find(fits))
            {
                bindings[id] = Binding::of(symbol);
                taken.insert(symbol.address);
            }
        }
    }

    /// Names the addresses of `bound`. One that no symbol holds becomes a place outside the binary.
    pub(crate) fn from_bound(bound: &BoundProfile, names: &Names, plt: &Plt) -> Self {
        let mut profile = Self::default();
        profile.translated = bound.translated;
        let mut interned = HashMap::new();
        let mut locate = |profile: &mut Self, address: u64| {
            // Otherwise the last symbol before the PLT, which has no size, would claim it.
            if plt.contains(address) {
                let stub = plt.stub_at(address);
                return stub.map_or(NamedLocation::OUTSIDE, |(name, offset)| {
                    profile.location(name, offset)
                });
            }
            names
                .holder(address)
                .map_or(NamedLocation::OUTSIDE, |index| {
                    let symbol = interned
                        .entry(index)
                        .or_insert_with(|| profile.location(&names.profile_name(index), 0));
                    symbol.at(address - names.symbols()[index].address)
                })
        };
        for branch in &bound.branches {
            let (from, to) = (
                locate(&mut profile, branch.from),
                locate(&mut profile, branch.to),
            );
            if (from, to) != (NamedLocation::OUTSIDE, NamedLocation::OUTSIDE) {
                profile.branches.push(BranchRecord {
                    from,
                    to,
                    mispredicted: branch.mispredicted,
                    count: branch.count,
                });
            }
        }
        for sample in &bound.samples {
            let at = locate(&mut profile, sample.address);
            if at != NamedLocation::OUTSIDE {
                profile.add_sample(at, sample.count);
            }
        }
        profile
    }
}

/// A name up to the end of its first unstable marker, and whether it names a cold part.
fn stable_stem(name: &[u8]) -> Option<(&[u8], bool)> {
    memchr_iter(b'.', name).find_map(|dot| {
        let marker = UNSTABLE_MARKERS
            .iter()
            .find(|marker| name[dot..].starts_with(marker))?;
        Some((
            &name[..dot + marker.len()],
            memmem::find(&name[dot..], b".cold").is_some(),
        ))
    })
}

impl BoundBranch {
    pub(crate) fn new(from: u64, to: u64, count: u64) -> Self {
        Self {
            from,
            to,
            count,
            mispredicted: 0,
        }
    }

    /// Sorts `branches`, and adds up those with the same ends.
    pub(crate) fn sum(branches: &mut Vec<Self>) {
        sum_duplicates(
            branches,
            |branch| u128::from(branch.from) << 64 | u128::from(branch.to),
            |sum, branch| {
                sum.count = sum.count.saturating_add(branch.count);
                sum.mispredicted = sum.mispredicted.saturating_add(branch.mispredicted);
            },
        );
    }
}

impl Sample {
    /// Sorts `samples`, and adds up those at the same address.
    pub(crate) fn sum(samples: &mut Vec<Self>) {
        sum_duplicates(
            samples,
            |sample| sample.address,
            |sum, sample| {
                sum.count = sum.count.saturating_add(sample.count);
            },
        );
    }
}
