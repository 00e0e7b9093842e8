//! Resolves the symbol names in a profile to the addresses of one binary, and names addresses by
//! symbol for the way back.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashSet};
use memchr::{memchr_iter, memmem};
use rayon::prelude::*;

use super::plt::PltStubNames;
use crate::binary::{NamedSymbol, Names};
use crate::profile::{
    BoundBranch, BoundProfile, BoundSample, NamedBranch, NamedLocation, NamedProfile, OUTSIDE,
    add_count,
};

/// Compilers follow these markers in a symbol's name with a hash or a number that changes from
/// build to build, as in `parse.llvm.1234`.
const UNSTABLE_MARKERS: [&[u8]; 4] = [b".__uniq.", b".lto_priv.", b".constprop.", b".llvm."];

/// What one name of a profile stands for in the binary.
#[derive(Clone, Copy, PartialEq)]
enum NameBinding {
    /// No symbol has the name.
    Unknown,
    /// The name is known, but is not that of any code that can be optimised.
    Outside,
    Symbol {
        address: u64,
        size: u64,
    },
}

impl NameBinding {
    fn of(symbol: &NamedSymbol) -> Self {
        Self::Symbol {
            address: symbol.address,
            size: symbol.size,
        }
    }

    /// Returns the address at `offset`, unless that lies beyond the symbol's end. A symbol of size
    /// zero accepts any offset.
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
    /// Resolves the profile's names. Records that name no symbol, or lie beyond their symbol's end,
    /// are dropped but still add to the total count.
    pub(crate) fn bind(&self, names: &Names) -> BoundProfile {
        let mut bindings: Vec<NameBinding> = (0..self.names.len())
            .into_par_iter()
            .map(|id| match self.names.get(id) {
                name if name.ends_with(PltStubNames::SUFFIX) => NameBinding::Outside,
                name => match names.symbol(name) {
                    Some(symbol) => NameBinding::of(symbol),
                    // In a recording of a rewritten file, perf2bolt names the jump at a function's
                    // old entry `name.org.0/...`. The original file has no such code.
                    None if memmem::find(name, b".org.0/").is_some() => NameBinding::Outside,
                    None => NameBinding::Unknown,
                },
            })
            .collect();
        self.bind_renamed(names, &mut bindings);
        let address = |location: NamedLocation| {
            bindings
                .get(location.name as usize)
                .unwrap_or(&NameBinding::Outside)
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
                add_count(&mut bound.total_count, count);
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
                add_count(&mut bound.total_count, count);
                bound
                    .samples
                    .extend(address.map(|address| BoundSample { address, count }));
            }
        }
        BoundBranch::sum(&mut bound.branches);
        BoundSample::sum(&mut bound.samples);
        bound
    }

    /// Binds each unknown name that has an unstable suffix to a symbol whose name differs only in
    /// that suffix. The symbol must have no profile of its own, and be large enough for all the
    /// name's records.
    fn bind_renamed(&self, names: &Names, bindings: &mut [NameBinding]) {
        // Sorted by name, so that the result does not depend on the order of the records.
        let mut unmatched = BTreeMap::new();
        for (id, name) in self.names.iter().enumerate() {
            if bindings[id] == NameBinding::Unknown
                && let Some(stem) = stable_stem(name)
            {
                unmatched.insert(name, (id, stem));
            }
        }
        if unmatched.is_empty() {
            return;
        }
        let mut largest_offset = vec![0; bindings.len()];
        let ends = self
            .branches
            .iter()
            .flat_map(|branch| [branch.from, branch.to]);
        for location in ends.chain(self.samples.iter().map(|sample| sample.at)) {
            if let Some(largest_offset) = largest_offset.get_mut(location.name as usize) {
                *largest_offset = location.offset.max(*largest_offset);
            }
        }
        let mut claimed: HashSet<u64> = bindings
            .iter()
            .filter_map(|binding| binding.address(0))
            .collect();
        let mut candidates: HashMap<_, Vec<&NamedSymbol>> = HashMap::new();
        for symbol in names.symbols() {
            if let Some(stem) = stable_stem(symbol.name) {
                candidates.entry(stem).or_default().push(symbol);
            }
        }
        for (id, stem) in unmatched.into_values() {
            let fits = |symbol: &&&NamedSymbol| {
                !claimed.contains(&symbol.address)
                    && NameBinding::of(symbol)
                        .address(largest_offset[id])
                        .is_some()
            };
            if let Some(symbol) = candidates
                .get(&stem)
                .and_then(|symbols| symbols.iter().find(fits))
            {
                bindings[id] = NameBinding::of(symbol);
                claimed.insert(symbol.address);
            }
        }
    }

    /// Names the addresses of `bound` by symbol. An address that no symbol holds counts as outside
    /// the binary, and records that lie wholly outside are dropped.
    pub(crate) fn from_bound(bound: &BoundProfile, names: &Names, plt: &PltStubNames) -> Self {
        let mut profile = Self::default();
        profile.translated = bound.translated;
        let mut interned = HashMap::new();
        let mut locate = |profile: &mut Self, address: u64| {
            // The PLT is checked first, because a symbol without a size just before it would
            // otherwise be taken to cover it.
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
                profile.branches.push(NamedBranch {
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

/// Returns `name` up to the end of its first unstable marker, and whether `.cold` follows. The flag
/// keeps a function and its cold part from being taken for each other.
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
