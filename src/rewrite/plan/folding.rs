//! Finds functions that can share one new body.
//!
//! Pointers to a forwarded function keep its old address, so they stay distinct whatever body that
//! leads to. Of the functions whose new address becomes a value, no two share one.

use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3Default;

use super::{Plan, Treatment};
use crate::analysis::Survey;
use crate::ir::FunctionId;

/// Each round folds the callers of what the last one folded.
const ROUNDS: usize = 8;

#[derive(Default)]
pub(crate) struct Folds {
    /// Each function whose body is shared, and one that shares it. Sorted.
    pairs: Vec<(FunctionId, FunctionId)>,
    /// By function: the one whose body it has. Empty if nothing is folded.
    owners: Vec<FunctionId>,
}

impl Folds {
    pub(super) fn find(survey: &Survey, plan: &Plan) -> Self {
        let ids = || survey.input.functions.ids();
        let mut owners: Vec<FunctionId> = ids().collect();
        let mut candidates: Vec<FunctionId> = ids()
            .filter(|&id| plan.is_self_contained(survey, id) && !survey.is_probed(id))
            .collect();
        let is_value = |id| plan.treatment(id).contains(Treatment::KEEP_ALIGNMENT);
        for _ in 0..ROUNDS {
            let mut keys: Vec<(u128, bool, FunctionId)> = (candidates.par_iter())
                .map_init(Vec::new, |text, &id| {
                    let mut hasher = Xxh3Default::new();
                    hasher.update(essence(survey, &owners, id, text));
                    (hasher.digest128(), !is_value(id), id)
                })
                .collect();
            keys.par_sort_unstable();
            let mut folded = Vec::new();
            let (mut first_text, mut text) = (Vec::new(), Vec::new());
            for class in keys.chunk_by(|a, b| a.0 == b.0).filter(|it| it.len() > 1) {
                let owner = class[0].2;
                essence(survey, &owners, owner, &mut first_text);
                let twins = class[1..].iter().map(|it| it.2).filter(|&id| !is_value(id));
                let twins =
                    twins.filter(|&id| essence(survey, &owners, id, &mut text) == first_text);
                folded.extend(twins.map(|id| (id, owner)));
            }
            if folded.is_empty() {
                break;
            }
            folded
                .into_iter()
                .for_each(|(id, owner)| owners[id.index()] = owner);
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
/// names in place of the field, and its unwind rules.
fn essence<'a>(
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
    if let Some(frame) = input.fde(id) {
        text.extend(frame.cie.to_le_bytes());
        text.extend(frame.address.wrapping_sub(code.address).to_le_bytes());
        text.extend(frame.end().wrapping_sub(code.address).to_le_bytes());
        // Zeros pad the entry. One that is an operand is implied by the instruction before it.
        text.extend(input.eh_frame.instructions(frame));
        text.truncate(text.iter().rposition(|&it| it != 0).map_or(0, |it| it + 1));
        text.push(1);
    }
    text
}
