//! A profile that is independent of any binary.

use anyhow::{Result, bail};
use hashbrown::HashTable;
use xxhash_rust::xxh3::xxh3_64;

/// A place in code, as a name interned in one [`NamedProfile`] and an offset from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NamedLocation {
    pub(super) name: u32,
    pub(super) offset: u32,
}

impl NamedLocation {
    /// Anywhere outside the binary.
    pub(crate) const OUTSIDE: Self = Self {
        name: u32::MAX,
        offset: 0,
    };

    /// The offset of a record that lies somewhere in its function. It counts, but never binds.
    pub(super) const UNPLACED: u32 = u32::MAX;

    /// The place `offset` bytes after the same name; unplaced from 4 GiB on.
    pub(crate) fn at(self, offset: u64) -> Self {
        if self == Self::OUTSIDE {
            return self;
        }
        Self {
            name: self.name,
            offset: u32::try_from(offset).unwrap_or(Self::UNPLACED),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct BranchRecord {
    pub(super) from: NamedLocation,
    pub(super) to: NamedLocation,
    pub(super) mispredicted: u64,
    pub(super) count: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SampleRecord {
    pub(super) at: NamedLocation,
    pub(super) count: u64,
}

/// Counts of branches, or plain samples, in no order and with duplicates.
#[derive(Debug, Default)]
pub(crate) struct NamedProfile {
    pub(super) names: NameTable,
    pub(super) branches: Vec<BranchRecord>,
    pub(super) samples: Vec<SampleRecord>,
    /// What was sampled, possibly unnamed. `None` in a profile of branches.
    pub(super) event: Option<String>,
    /// Whether the source of a branch may be any offset in its block.
    pub(super) translated: bool,
    build_id: Option<Vec<u8>>,
    /// How many records were left by the last [`Self::compact`].
    compacted: usize,
}

impl NamedProfile {
    /// The location at `offset` from the symbol with this profile name (see [`crate::binary::Names`]).
    pub(crate) fn location(&mut self, name: &[u8], offset: u64) -> NamedLocation {
        NamedLocation {
            name: self.names.intern(name),
            offset: 0,
        }
        .at(offset)
    }

    pub(crate) fn add_branch(&mut self, from: NamedLocation, to: NamedLocation, count: u64) {
        self.branches.push(BranchRecord {
            from,
            to,
            mispredicted: 0,
            count,
        });
    }

    pub(crate) fn add_sample(&mut self, at: NamedLocation, count: u64) {
        self.event.get_or_insert_default();
        self.samples.push(SampleRecord { at, count });
    }

    /// Marks this as a profile of plain samples of `event`.
    pub(crate) fn set_event(&mut self, event: &str) {
        self.event = Some(event.to_owned());
    }

    /// The build that was profiled, where the format records it.
    pub(crate) fn build_id(&self) -> Option<&[u8]> {
        self.build_id.as_deref()
    }

    /// An empty id means that the build has none.
    pub(crate) fn set_build_id(&mut self, build_id: &[u8]) {
        self.build_id = (!build_id.is_empty()).then(|| build_id.to_vec());
    }

    pub(crate) fn is_sampled(&self) -> bool {
        self.event.is_some()
    }

    /// Whether nothing at all was counted.
    pub(crate) fn is_empty(&self) -> bool {
        self.branches.iter().all(|branch| branch.count == 0)
            && self.samples.iter().all(|sample| sample.count == 0)
    }

    fn has_no_records(&self) -> bool {
        self.branches.is_empty() && self.samples.is_empty()
    }

    /// Adds the counts of `other`, unless it is of another kind or build.
    pub(crate) fn merge(&mut self, other: &Self) -> Result<()> {
        // A profile without records is of neither kind.
        if self.has_no_records() {
            self.event.clone_from(&other.event);
        }
        if !other.has_no_records() && self.is_sampled() != other.is_sampled() {
            bail!("one holds plain samples and the other branches");
        }
        match (self.build_id(), other.build_id()) {
            (Some(ours), Some(theirs)) if ours != theirs => {
                bail!(
                    "they are of different builds, {} and {}",
                    hex::encode(ours),
                    hex::encode(theirs)
                )
            }
            (None, Some(theirs)) => self.set_build_id(theirs),
            _ => {}
        }
        if !other.has_no_records() && self.event != other.event {
            self.set_event("");
        }
        self.translated |= other.translated;
        self.append(other);
        // Memory then follows the number of distinct records, however many files are merged.
        if self.branches.len() + self.samples.len() > 2 * self.compacted.max(1 << 19) {
            self.compact();
        }
        Ok(())
    }

    pub(super) fn append(&mut self, other: &Self) {
        let ids: Vec<u32> = other
            .names
            .iter()
            .map(|name| self.names.intern(name))
            .collect();
        self.branches
            .extend(other.branches.iter().map(|branch| branch.renamed(&ids)));
        self.samples
            .extend(other.samples.iter().map(|sample| sample.renamed(&ids)));
    }

    fn compact(&mut self) {
        sum_branches(&mut self.branches);
        sum_samples(&mut self.samples);
        self.compacted = self.branches.len() + self.samples.len();
    }
}

fn renamed(location: NamedLocation, ids: &[u32]) -> NamedLocation {
    ids.get(location.name as usize)
        .map_or(location, |&name| NamedLocation { name, ..location })
}

impl BranchRecord {
    pub(super) fn renamed(&self, ids: &[u32]) -> Self {
        Self {
            from: renamed(self.from, ids),
            to: renamed(self.to, ids),
            ..*self
        }
    }
}

impl SampleRecord {
    pub(super) fn renamed(&self, ids: &[u32]) -> Self {
        Self {
            at: renamed(self.at, ids),
            ..*self
        }
    }
}

pub(super) fn sum_branches(branches: &mut Vec<BranchRecord>) {
    sum_duplicates(
        branches,
        |branch| (branch.from, branch.to),
        |sum, branch| {
            sum.count = sum.count.saturating_add(branch.count);
            sum.mispredicted = sum.mispredicted.saturating_add(branch.mispredicted);
        },
    );
}

pub(super) fn sum_samples(samples: &mut Vec<SampleRecord>) {
    sum_duplicates(
        samples,
        |sample| sample.at,
        |sum, sample| {
            sum.count = sum.count.saturating_add(sample.count);
        },
    );
}

/// Sorts `records` by `key`, and folds those with equal keys into one.
pub(super) fn sum_duplicates<T: Send, K: Ord>(
    records: &mut Vec<T>,
    key: impl Fn(&T) -> K + Sync,
    add: impl Fn(&mut T, &T),
) {
    rayon::slice::ParallelSliceMut::par_sort_unstable_by_key(records.as_mut_slice(), &key);
    records.dedup_by(|record, sum| {
        let same = key(record) == key(sum);
        if same {
            add(sum, record);
        }
        same
    });
}

/// Distinct names, numbered in order of arrival.
#[derive(Debug, Default)]
pub(super) struct NameTable {
    bytes: Vec<u8>,
    spans: Vec<(usize, usize)>,
    /// Hashes and numbers.
    index: HashTable<(u64, u32)>,
}

impl NameTable {
    pub(super) fn len(&self) -> usize {
        self.spans.len()
    }

    pub(super) fn get(&self, id: usize) -> &[u8] {
        let (start, end) = self.spans[id];
        &self.bytes[start..end]
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.len()).map(|id| self.get(id))
    }

    fn intern(&mut self, name: &[u8]) -> u32 {
        let hash = xxh3_64(name);
        let is_same = |&(other, id): &(u64, u32)| other == hash && self.get(id as usize) == name;
        if let Some(&(_, id)) = self.index.find(hash, is_same) {
            return id;
        }
        let id = self.spans.len() as u32;
        self.spans
            .push((self.bytes.len(), self.bytes.len() + name.len()));
        self.bytes.extend_from_slice(name);
        self.index
            .insert_unique(hash, (hash, id), |&(hash, _)| hash);
        id
    }
}
