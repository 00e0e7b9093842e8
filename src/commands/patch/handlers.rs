//! Finds callers that are not prepared for an exception from the patch.
//!
//! When a compiler sees that a function cannot throw, it drops the `catch` blocks and clean-ups
//! around calls of it. An exception from a replacement would then skip them.

use std::collections::BTreeSet;

use super::callers::{CallerIndex, DirectCall};
use super::lookup::import_at;
use crate::binary::{Input, Lsda};
use crate::ir::FunctionId;
use crate::isa::ControlFlow;

/// Whether calling the function of this name raises an exception.
pub(super) fn raises(name: &str) -> bool {
    name == "_Unwind_RaiseException"
        || name.starts_with("__cxa_") && name.contains("throw")
        || name.starts_with("_Z")
            && (name.contains("__throw_") || name.contains("rethrow_exception"))
}

/// Returns a caller that has no landing pad for its call of `function`, if `function` cannot throw,
/// so that the compiler may have dropped one.
pub(super) fn unprepared_caller(callers: &CallerIndex, function: FunctionId) -> Option<FunctionId> {
    let input = callers.survey.input;
    // Jumps count too: once its handler was dropped, a call may have become a tail call.
    let mut calls = callers.of(function).iter();
    let call = calls.find(|call| !has_landing_pad(input, call))?;
    (!may_throw(input, function)).then_some(call.caller)
}

fn has_landing_pad(input: &Input, call: &DirectCall) -> bool {
    let frame = input.fde(call.caller);
    let table = frame.and_then(|frame| Lsda::read(&input.file, frame).ok()?);
    let mut sites = table.into_iter().flat_map(|table| table.call_sites);
    sites.any(|site| {
        site.landing_pad != 0
            && (site.start..site.start + u64::from(site.length)).contains(&call.address)
    })
}

/// Whether the compiler must have assumed that `function` can throw: it reaches a throw, a call
/// through a pointer, or an imported C++ function. The C library's functions are declared not to
/// throw.
fn may_throw(input: &Input, function: FunctionId) -> bool {
    let is_of_cpp = |name: &[u8]| name.starts_with(b"_Z") || raises(&String::from_utf8_lossy(name));
    let imports_cpp = |slot: u64| import_at(input, slot).is_none_or(is_of_cpp);
    let mut reader = input.isa.patching.effect_reader();
    let (mut seen, mut pending) = (BTreeSet::from([function]), vec![function]);
    while let Some(id) = pending.pop() {
        if raises(&String::from_utf8_lossy(&input.name(id))) {
            return true;
        }
        for (address, effects) in reader.all(input.code(id), input.functions[id].address) {
            let slot = match effects.flow {
                ControlFlow::Call(Some(to)) | ControlFlow::Jump(to) | ControlFlow::Branch(to) => {
                    let slot = input
                        .isa
                        .decoder
                        .slot_of_stub(input.file.bytes_from(to), to);
                    let callee = input.functions.containing(to).filter(|_| slot.is_none());
                    pending.extend(callee.filter(|&it| seen.insert(it)));
                    slot
                }
                ControlFlow::Call(None) | ControlFlow::TailCall => {
                    match input
                        .isa
                        .decoder
                        .slot_of(input.file.bytes_from(address), address)
                    {
                        None => return true,
                        slot => slot,
                    }
                }
                _ => None,
            };
            if slot.is_some_and(imports_cpp) {
                return true;
            }
        }
    }
    false
}
