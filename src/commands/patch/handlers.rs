//! Finds the calls that cannot take an exception from the patch.
//!
//! A compiler that sees that a function cannot throw drops its callers' `catch` blocks and
//! clean-ups, so an exception from its replacement would skip them.

use std::collections::BTreeSet;

use super::callers::{Call, Callers, import_at};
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

/// A caller of `function` that has no handler there, and may have lost one for that reason.
pub(super) fn unprepared_caller(callers: &Callers, function: FunctionId) -> Option<FunctionId> {
    let input = callers.survey.input;
    // Without its handler, a call may have become a jump.
    let mut calls = callers.of(function).iter();
    let call = calls.find(|call| !has_landing_pad(input, call))?;
    (!may_throw(input, function)).then_some(call.caller)
}

fn has_landing_pad(input: &Input, call: &Call) -> bool {
    let frame = input.fde(call.caller);
    let table = frame.and_then(|frame| Lsda::read(&input.file, frame).ok()?);
    let mut sites = table.into_iter().flat_map(|table| table.call_sites);
    sites.any(|site| {
        site.landing_pad != 0
            && (site.start..site.start + u64::from(site.length)).contains(&call.address)
    })
}

/// Whether its compiler must have thought so. Functions of the C library are declared not to.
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
