//! Recognises a table of label differences by its content, wherever the sums are made.

use super::Unit;
use crate::analysis::tables::signed;
use crate::ir::{Body, Operand, Operation, Step};
use crate::x86::StepDecoder;

/// Differences take the place of addresses, so a function with many labels has no need of them.
const MOST_LABELS: usize = 8;
const ENTRIES_READ: usize = 64;

impl Unit<'_, '_> {
    /// Whether `body` names numbers that lead from one of its `labels` to at least
    /// two other instructions.
    pub(super) fn names_label_differences(&self, body: &Body, labels: &[u64]) -> bool {
        if !(1..=MOST_LABELS).contains(&labels.len()) {
            return false;
        }
        let input = self.survey.input;
        let (mut decoder, mut steps) = (StepDecoder::default(), Vec::new());
        for (_, block) in body.live_blocks() {
            decoder.decode(body.bytes(block), block.address, &mut steps);
        }
        let leads_from = |label: u64, bytes: &[u8], width: usize| {
            let entries = bytes.chunks_exact(width).take(ENTRIES_READ);
            let mut others = entries
                .map(|entry| label.wrapping_add(signed(entry)))
                .take_while(|&target| self.starts_instruction(target))
                .filter(|&target| target != label);
            (others.next()).is_some_and(|first| others.any(|it| it != first))
        };
        steps.iter().filter_map(address_in).any(|table| {
            let bytes = input.file.bytes_from(table);
            let fits = |&label| [2, 4, 8].iter().any(|&it| leads_from(label, bytes, it));
            !input.functions.is_code(table) && labels.iter().any(fits)
        })
    }
}

/// The number that `step` produces or reads from, which may be an address.
fn address_in(step: &Step) -> Option<u64> {
    match step.operation {
        Operation::Copy {
            from: Operand::Constant(number),
            ..
        }
        | Operation::Add {
            right: Operand::Constant(number),
            ..
        } => Some(number),
        _ => step.loaded.map(|memory| memory.displacement),
    }
}
