//! x

use super::{JumpTable, LENGTH_LIMIT};
use crate::analysis::{FunctionShape, Marks, Survey};
use crate::binary::Traits;
use crate::ir::{FunctionId, SiteKind};

/// Keeps forwarding jumps off the targets of anything that could be a table of distances, whether
/// or not its user moves: a cold part that only a table reaches looks like a function.
pub(in crate::analysis) fn protect_tables_of(survey: &Survey, marks: &Marks, id: FunctionId) {
    let jumps = |part| (survey.summaries.shape(part)).contains(FunctionShape::JUMPS_INDIRECTLY);
    // A function whose extent is a guess may be a piece of one whose jump lies in another piece.
    let is_guessed = survey.input.functions[id].traits.contains(Traits::GUESSED);
    if is_guessed || survey.units.parts(id).take(8).any(jumps) {
        let code = survey.summaries.decoded(id);
        let taken = code
            .sites
            .iter()
            .filter(|site| site.kind == SiteKind::Address);
        taken.for_each(|site| protect_targets(survey, marks, site.target(code.address)));
    }
}

/// The same for what might be a table at `address`.
pub(in crate::analysis) fn protect_targets(survey: &Survey, marks: &Marks, address: u64) {
    let (file, functions) = (&survey.input.file, &survey.input.functions);
    for width in [4, 8] {
        let length = (file.bytes_from(address).len() / usize::from(width)).min(LENGTH_LIMIT) as u32;
        let table = JumpTable {
            unit: FunctionId(0),
            address,
            length,
            width,
            is_relative: true,
        };
        for (_, target) in table.entries(file) {
            match functions.containing(target) {
                Some(other) if target != address && survey.may_start_instruction(other, target) => {
                    marks.note_block_start(other, target)
                }
                None if target != address && functions.is_code(target) => {}
                _ => break,
            }
        }
    }
}
