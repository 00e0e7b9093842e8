//! Bounds how many bytes of stack arguments a wrapper must copy.
//!
//! A wrapper has a frame of its own, so the new code would not find the caller's stack arguments
//! where it expects them. The wrapper copies them. Too short a copy loses arguments, and too long a
//! one may run off the end of the stack. If the new code does not show the size, the callers'
//! frames bound it: a fixed list of arguments fits in the smallest of them, and a variable one in
//! the largest.

use anyhow::{Result, ensure};

use super::callers::CallerIndex;
use super::patch_code::StackArgumentUse;
use crate::ir::FunctionId;
use crate::isa::StackCopy;

const MOST_BYTES: u64 = 1 << 24;

/// Returns the copy for new code that receives the arguments of `function` and uses them as
/// `stack_use` says, or `None` if nothing bounds it. `is_called_anew` says that the patch calls the
/// function too, and `stated` is the value of `--stack-arguments`.
pub(super) fn copy_for(
    callers: &CallerIndex,
    function: FunctionId,
    stack_use: StackArgumentUse,
    is_called_anew: bool,
    stated: Option<u32>,
) -> Result<Option<StackCopy>> {
    // Arguments lie in the frame of the caller, and a tail call passes on no more than it was
    // given.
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
    let knows_all = !is_called_anew
        && !entries
            .iter()
            .any(|&it| callers.may_have_indirect_callers(it));
    let is_main = *survey.input.name(function) == *b"main";

    let (sure, most) = match (stack_use, least, stated.map(u64::from)) {
        (StackArgumentUse::Bytes(bytes), ..) => (bytes, bytes),
        _ if is_main => (0, 0),
        (StackArgumentUse::Fixed, Some(least), _) => (least, least),
        (StackArgumentUse::Variadic, Some(least), None) if knows_all => {
            (least, most.unwrap_or(least))
        }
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
