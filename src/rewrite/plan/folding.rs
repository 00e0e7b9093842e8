//! Identical code folding: finds functions that can share one new body.
//!
//! Two functions are identical if their bytes and unwind programs are, once each address field is
//! replaced by what it refers to. Calls to functions that were folded together count as equal, so
//! folding runs in rounds. Functions are grouped by a hash, and then compared in full.
//!
//! Folding must never make two different function pointers equal. Pointers to a forwarded function
//! keep its old address, so they stay distinct whatever body that leads to. But of the functions
//! whose pointers get the new address, no two may share a body. Such a function can only be the
//! *owner* of a body, and never a *twin* that uses another's.

use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3Default;

use super::{Plan, Treatment};
use crate::analysis::Survey;
use crate::ir::FunctionId;

/// Each round folds the callers of what the last one folded.
const ROUNDS: usize = 8;

/// Which functions share a new body.
#[derive(Default)]
pub(crate) struct FoldedFunctions {
    /// An owner and one of its twins, for every twin. Sorted.
    pairs: Vec<(FunctionId, FunctionId)>,
    /// By function: the owner of its body, which is usually itself. Empty if the pass does not run.
    owners: Vec<FunctionId>,
}

impl FoldedFunctions {
    pub(super) fn find(survey: &Survey, plan: &Plan) -> Self {
        let ids = || survey.input.functions.ids();
        let mut owners: Vec<FunctionId> = ids().collect();
        let mut candidates: Vec<FunctionId> = ids()
            .filter(|&id| plan.is_self_contained(survey, id) && !survey.is_probed(id))
            .collect();
        let has_new_pointers = |id| plan.treatment(id).contains(Treatment::KEEP_ALIGNMENT);
        for _ in 0..ROUNDS {
            // Among equal hashes, a function with new pointers sorts first, and so becomes the
            // owner.
            let mut keys: Vec<(u128, bool, FunctionId)> = (candidates.par_iter())
                .map_init(Vec::new, |text, &id| {
                    let mut hasher = Xxh3Default::new();
                    hasher.update(canonical_form(survey, &owners, id, text));
                    (hasher.digest128(), !has_new_pointers(id), id)
                })
                .collect();
            keys.par_sort_unstable();
            let mut folded = Vec::new();
            let (mut owner_text, mut text) = (Vec::new(), Vec::new());
            for class in keys.chunk_by(|a, b| a.0 == b.0).filter(|it| it.len() > 1) {
                let owner = class[0].2;
                canonical_form(survey, &owners, owner, &mut owner_text);
                let twins = class[1..]
                    .iter()
                    .map(|it| it.2)
                    .filter(|&id| !has_new_pointers(id));
                let twins = twins
                    .filter(|&id| canonical_form(survey, &owners, id, &mut text) == owner_text);
                folded.extend(twins.map(|id| (id, owner)));
            }
            if folded.is_empty() {
                break;
            }
            folded
                .into_iter()
                .for_each(|(id, owner)| owners[id.index()] = owner);
            // An owner of an earlier round may have become a twin in this one.
            for index in 0..owners.len() {
                owners[index] = owners[owners[index].index()];
            }
            candidates.retain(|&id| owners[id.index()] == id);
        }
        let mut pairs: Vec<_> = owners
            .iter()
            .copied()
            .zip(ids())
            .filter(|(owner, id)| owner != id)
            .collect();
        pairs.sort_unstable();
        Self { pairs, owners }
    }

    /// How many functions use the body of another.
    pub(crate) fn len(&self) -> usize {
        self.pairs.len()
    }

    /// Whether `id` has the new body of another function.
    pub(crate) fn is_folded(&self, id: FunctionId) -> bool {
        self.owners
            .get(id.index())
            .is_some_and(|&owner| owner != id)
    }

    /// The functions that have the new body of `owner`.
    pub(crate) fn twins(&self, owner: FunctionId) -> impl Iterator<Item = FunctionId> + Clone {
        let pairs = &self.pairs[self.pairs.partition_point(|it| it.0 < owner)..];
        pairs
            .iter()
            .take_while(move |it| it.0 == owner)
            .map(|it| it.1)
    }
}

/// Fills `text` with all that a function's copy depends on: its bytes, with what each address field
/// refers to in place of the field, where it falls through to, and its FDE.
fn canonical_form<'a>(
    survey: &Survey,
    owners: &[FunctionId],
    id: FunctionId,
    text: &'a mut Vec<u8>,
) -> &'a [u8] {
    let (input, code) = (survey.input, survey.summaries.decoded(id));
    text.clear();
    text.extend((code.bytes.len() as u64).to_le_bytes());
    let start = text.len();
    text.extend(code.bytes);
    for site in code.sites {
        let target = site.target(code.address);
        let named = if site.is_direct() && !code.contains(target) {
            let callee = input.functions.starting_at(target);
            callee.map_or(target, |it| input.functions[owners[it.index()]].address)
        } else if !site.is_direct() && site.aim(target).is_some() {
            target
        } else {
            continue;
        };
        (input.isa.encoder).clear_field(site, &mut text[start + site.offset as usize..]);
        text.extend(named.to_le_bytes());
        text.extend(site.offset.to_le_bytes());
    }
    text.extend(survey.summaries.falls_to(id).unwrap_or(0).to_le_bytes());
    if let Some(fde) = input.fde(id) {
        text.extend(fde.cie.to_le_bytes());
        text.extend(fde.address.wrapping_sub(code.address).to_le_bytes());
        text.extend(fde.end().wrapping_sub(code.address).to_le_bytes());
        // An FDE is padded with zeros, which are dropped. A zero that was really an operand is
        // implied by the opcode before it, so no two different programs become equal.
        text.extend(input.eh_frame.instructions(fde));
        text.truncate(text.iter().rposition(|&it| it != 0).map_or(0, |it| it + 1));
        text.push(1);
    }
    text
}
