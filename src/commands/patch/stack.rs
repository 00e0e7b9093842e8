//! How many bytes of arguments on the stack a wrapper must copy for the function that it calls.

use anyhow::{Result, ensure};

use super::callers::Callers;
use super::new_code::Appetite;
use crate::ir::FunctionId;
use crate::isa::StackCopy;

const MOST_BYTES: u64 = 1 << 24;

/// The arguments of `function` go to new code with this `appetite`. `is_called_anew` says that the
/// patch calls it too, and `stated` is the user's word on the size. `None` if nothing bounds it.
pub(super) fn copy_for(
    callers: &Callers,
    function: FunctionId,
    appetite: Appetite,
    is_called_anew: bool,
    stated: Option<u32>,
) -> Result<Option<StackCopy>> {
    // Arguments fit into the frame of their caller, and a jump passes on no more than it got.
    let entries = callers.with_tail_callers(function);
    let calls = entries.iter().flat_map(|&it| callers.of(it));
    let calls = calls.filter(|call| call.returns_to.is_some());
    let mut sources = Vec::from_iter(calls.map(|call| call.caller));
    sources.sort_unstable();
    sources.dedup();
    let survey = callers.survey;
    let frame = |caller| -> u64 {
        let parts = survey.units.parts(caller);
        parts
            .map(|it| survey.input.isa.patching.frame_bound(survey.input.code(it)))
            .sum()
    };
    let frames = Vec::from_iter(sources.into_iter().map(frame));
    let least = frames.iter().copied().min();
    let most = frames.iter().copied().max();
    let knows_all = !is_called_anew && !entries.iter().any(|&it| callers.may_have_others(it));
    let is_main = *survey.input.name(function) == *b"main";

    let (sure, most) = match (appetite, least, stated.map(u64::from)) {
        (Appetite::Bytes(bytes), ..) => (bytes, bytes),
        _ if is_main => (0, 0),
        (Appetite::Fixed, Some(least), _) => (least, least),
        (Appetite::Variable, Some(least), None) if knows_all => (least, most.unwrap_or(least)),
        (_, _, Some(stated)) => (least.unwrap_or(0), most.unwrap_or(0).max(stated)),
        (_, _, None) => return Ok(None),
    };
    ensure!(
        most <= MOST_BYTES,
        "its arguments may take over 16 MiB of the stack"
    );
    Ok(Some(StackCopy {
        sure: sure as u32,
        most: most as u32,
    }))
}
