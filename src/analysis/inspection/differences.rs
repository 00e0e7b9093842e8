//! Recognises a table of label differences by its content.
//!
//! ```text
//! static const int offsets[] = { &&a - &&a, &&b - &&a, &&c - &&a };
//! goto *(&&a + offsets[i]);
//! ```
//!
//! The assembler computes these differences, so no relocation shows them, and they are right only
//! in the old body. The sum may be made far from the jump, where tracing does not see it. So this
//! file asks instead whether any data that the unit names would work as such a table.

use super::UnitInspection;
use crate::analysis::jump_tables::{TracedJump, signed_entry};
use crate::ir::{Body, Operand, Operation, PointerForm, SiteKind, Step};

/// Differences take the place of addresses, so a unit that takes the addresses of more labels than
/// this is assumed to use none.
const MOST_LABELS: usize = 8;
/// No more entries of a possible table are tried.
const ENTRIES_READ: usize = 64;
/// Compilers fold a constant part of the index, such as `- '0'`, into the address of a table. The
/// table may therefore start up to so many entries after the address that is named.
const LARGEST_BIAS: u64 = 255;

impl UnitInspection<'_, '_> {
    /// Whether `body` names data whose first entries, of 2, 4 or 8 bytes, lead from one of the
    /// `labels` to at least two other instructions of the unit.
    pub(super) fn names_label_differences(
        &self,
        body: &Body,
        jumps: &[TracedJump],
        labels: &[u64],
    ) -> bool {
        // Only a jump that goes through no table could take such a sum.
        if labels.is_empty()
            || labels.len() > MOST_LABELS
            || jumps.iter().all(|it| !it.routes.is_empty())
        {
            return false;
        }
        let input = self.survey.input;
        let (mut decoder, mut steps) = (input.isa.semantics.step_decoder(), Vec::new());
        for (_, block) in body.live_blocks() {
            steps.extend_from_slice(decoder.decode(body.bytes(block), block.address));
        }
        let leads_from = |label: u64, bytes: &[u8], width: usize| {
            let entries = bytes.chunks_exact(width).take(ENTRIES_READ);
            let mut others = entries
                .map(|entry| label.wrapping_add(signed_entry(entry)))
                .take_while(|&target| self.starts_instruction(target))
                .filter(|&target| target != label);
            (others.next()).is_some_and(|first| others.any(|it| it != first))
        };
        // Large-model code names a table by its distance from the GOT, so the instruction's
        // constant is not the address. Its site has the address, from the relocation.
        let from_got = body.parts.iter().flat_map(|part| {
            let sites = part.code.sites.iter();
            let sites = sites.filter(|site| site.kind == SiteKind::Field(PointerForm::FromGot));
            sites.map(|site| site.target(part.code.address))
        });
        steps
            .iter()
            .flat_map(addresses_in)
            .chain(from_got)
            .any(|table| {
                let bytes = input.file.bytes_from(table);
                let fits = |&label| [2, 4, 8].iter().any(|&it| leads_from(label, bytes, it));
                !input.functions.is_code(table) && labels.iter().any(fits)
            })
    }
}

/// Where the tables that `step` may name would start.
fn addresses_in(step: &Step) -> impl Iterator<Item = u64> {
    // The address that is named, the size of an entry, and the most entries to skip.
    let named = match (step.operation, step.loaded) {
        (
            Operation::Copy {
                from: Operand::Constant(number),
                ..
            }
            | Operation::Add {
                right: Operand::Constant(number),
                ..
            },
            _,
        ) => Some((number, 0, 0)),
        (_, Some(memory)) if memory.base.is_none() && matches!(memory.scale, 2 | 4) => {
            Some((memory.displacement, memory.scale, LARGEST_BIAS))
        }
        (_, memory) => memory.map(|memory| (memory.displacement, 0, 0)),
    };
    named.into_iter().flat_map(|(address, scale, bias)| {
        (0..=bias).map(move |index| address.wrapping_add(index * u64::from(scale)))
    })
}
