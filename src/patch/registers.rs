//! Which registers the wrapper of a replacement must restore.
//!
//! GCC lets a caller keep values in the registers that it has seen the callee leave alone. But a
//! function that returns an argument where it came leaves that register alone too, and there the
//! replacement's result must get through. Where the code fits both readings, the patch is refused.

use anyhow::{Result, bail, ensure};
use hashbrown::HashSet;

use super::callers::{Call, Callers};
use super::graft::Place;
use super::new_code::NewCode;
use crate::input::Input;
use crate::ir::FunctionId;
use crate::x86::{self, EffectReader, Onward, Registers};

/// What the code after a call does with some registers.
#[derive(Default)]
struct Sequel {
    read: Registers,
    /// Still there at a later call or return, which may or may not use them.
    passed_on: Registers,
}

/// `None` if the replacement at `entry` needs no wrapper. `results` are the registers in which the
/// function returns its value, if its type is known.
pub(super) fn to_restore(
    callers: &Callers,
    function: FunctionId,
    new_code: &NewCode,
    entry: Place,
    results: Option<Registers>,
) -> Result<Option<Registers>> {
    let spared = callers.spared_by(function);
    let Some(spared) = spared.filter(|_| !callers.of(function).is_empty()) else {
        return Ok(None);
    };
    let (input, reach) = (callers.survey.input, new_code.reach(entry));
    let mut restored = spared
        .registers
        .without(Registers::ALL.without(reach.writes));
    let sure = x86::sure_results(new_code.function(entry).1);
    restored = restored.without(results.unwrap_or(sure));

    let entries = callers.with_tail_callers(function);
    let calls = Vec::from_iter(entries.iter().flat_map(|&it| callers.of(it)));
    let (mut after, mut set_before) = (Sequel::default(), Registers::NONE);
    for call in calls.iter().filter(|_| results.is_none()) {
        set_before = set_before.with(written_before(input, call));
        if let Some(address) = call.returns_to {
            let sequel = sequel(input, address, restored, false);
            after.read = after.read.with(sequel.read);
            after.passed_on = after.passed_on.with(sequel.passed_on);
        }
    }
    // No argument comes in `rax`, and `rdx` holds only the second word of a result.
    let may_return_integer =
        spared.dispatches || !spared.registers.overlaps(Registers::INTEGER_RESULT);
    for (register, name) in Registers::RESULTS {
        let may_be_result = match name {
            "rax" => spared.dispatches,
            "rdx" => may_return_integer,
            _ => true,
        };
        if results.is_some() || !may_be_result || !restored.overlaps(register) {
            continue;
        }
        let is_suspect = set_before.overlaps(register)
            || register == Registers::INTEGER_RESULT
            || register == Registers::FLOAT_RESULT && reach.computes_floats;
        if after.read.overlaps(register) || after.passed_on.overlaps(register) && is_suspect {
            bail!(
                "its callers may keep a value in {name}, or take its result from there; build the \
                 binary with -g, or say where the result is with --returns"
            );
        } else if !after.passed_on.overlaps(register)
            && calls.iter().any(|it| it.returns_to.is_some())
        {
            restored = restored.without(register);
        }
    }

    // The wrapper saves only what SSE has. A caller that spares registers itself passes the trust on.
    let wide = restored.without(Registers::ALL.without(Registers::WIDE));
    let trusting = callers.closure(function, |call| callers.spared_by(call.caller).is_some());
    let calls = trusting.union(&entries).flat_map(|&it| callers.of(it));
    let keeps_wide = |address| sequel(input, address, wide, true).read.overlaps(wide);
    ensure!(
        wide == Registers::NONE || !calls.filter_map(|it| it.returns_to).any(keeps_wide),
        "a caller keeps a value in an AVX register that the new code may change; replace that \
         caller too, and compile both anew"
    );
    let restored = restored
        .without(Registers::WIDE)
        .without(Registers::PRESERVED);
    Ok(Some(restored).filter(|&it| it != Registers::NONE))
}

/// What the caller writes between its previous call, in the order of addresses, and this one.
fn written_before(input: &Input, call: &Call) -> Registers {
    let (code, start) = (
        input.code(call.caller),
        input.functions[call.caller].address,
    );
    let mut written = Registers::NONE;
    for (_, effects) in EffectReader::new()
        .all(code, start)
        .take_while(|it| it.0 < call.address)
    {
        written = match effects.onward {
            Onward::Call(_) => Registers::NONE,
            _ => written.with(effects.writes),
        };
    }
    written
}

/// Follows every path from `address` until the `watched` registers are overwritten.
fn sequel(input: &Input, address: u64, watched: Registers, passes_calls: bool) -> Sequel {
    let (mut sequel, mut reader) = (Sequel::default(), EffectReader::new());
    let (mut seen, mut pending) = (HashSet::new(), vec![(address, watched)]);
    while let Some((address, live)) = pending.pop() {
        if live == Registers::NONE || !seen.insert((address, live)) {
            continue;
        }
        let effects = reader.first(input.file.bytes_from(address), address);
        let unread = live.without(effects.reads);
        sequel.read = sequel.read.with(live.without(unread));
        let live = unread.without(effects.writes);
        let next = address + effects.length;
        // A call that never returns may be the last instruction of its function.
        let goes_on = input.functions.containing(next) == input.functions.containing(address);
        let is_tail_call = |to| {
            input.functions.starting_at(to).is_some() || input.functions.containing(to).is_none()
        };
        match effects.onward {
            Onward::Next => pending.push((next, live)),
            Onward::Branch(to) => pending.extend([(next, live), (to, live)]),
            Onward::Jump(to) if !is_tail_call(to) => pending.push((to, live)),
            Onward::Call(Some(_)) if passes_calls && goes_on => {
                // The first vector register may come back with a result.
                pending.push((next, live.without(Registers::FLOAT_RESULT)));
            }
            Onward::Trap => {}
            _ => sequel.passed_on = sequel.passed_on.with(live),
        }
    }
    sequel
}
