//! Which registers the wrapper of a replacement must restore.
//!
//! GCC lets a caller keep values in the registers that it has seen the callee leave alone. But a
//! function that returns an argument where it came leaves that register alone too, and there the
//! replacement's result must get through. Where the code fits both readings, the patch is refused.

use anyhow::{Result, bail, ensure};
use hashbrown::{HashMap, HashSet};

use super::bindings::Bindings;
use super::callers::{Call, Callers, import_at};
use super::graft::Place;
use super::new_code::NewCode;
use crate::binary::Input;
use crate::ir::FunctionId;
use crate::isa::{ControlFlow, RegisterSet, ResultRole};

/// Functions of the C library, besides the `printf` family, that return nothing but one word.
const RETURNING_A_WORD: &str = "__assert_fail __errno_location __stack_chk_fail _exit abort access \
    atoi atol calloc close exit fclose fflush fopen fputc fputs fread free fwrite getenv getpid \
    malloc memchr memcmp memcpy memmove memset open perror putc putchar puts read realloc strchr \
    strcmp strcpy strdup strlen strncmp strncpy strrchr strstr strtol strtoul syslog time write";

fn returns_a_word(name: &str) -> bool {
    name.ends_with("printf")
        || name.ends_with("printf_chk")
        || RETURNING_A_WORD.split(' ').any(|it| it == name)
}

/// What the code after a call does with some registers.
#[derive(Default)]
struct Sequel {
    read: RegisterSet,
    /// Still there at a later call or return, which may or may not use them.
    passed_on: RegisterSet,
}

/// `None` if the replacement at `entry` needs no wrapper. `results` are the registers in which the
/// function returns its value, if its type is known.
pub(super) fn to_restore(
    callers: &Callers,
    function: FunctionId,
    new_code: &NewCode,
    bindings: &Bindings,
    entry: Place,
    results: Option<RegisterSet>,
) -> Result<Option<RegisterSet>> {
    let spared = callers.spared_by(function);
    let Some(spared) = spared.filter(|_| !callers.of(function).is_empty()) else {
        return Ok(None);
    };
    let (input, reach) = (callers.survey.input, new_code.reach(entry));
    let convention = input.isa.patching.convention();
    let mut restored = spared
        .registers
        .without(RegisterSet::ALL.without(reach.writes));
    let sure = input.isa.patching.sure_results(new_code.function(entry).1);
    restored = restored.without(results.unwrap_or(sure));

    let entries = callers.with_tail_callers(function);
    let calls = Vec::from_iter(entries.iter().flat_map(|&it| callers.of(it)));
    let (mut after, mut held) = (Sequel::default(), RegisterSet::NONE);
    for call in calls.iter().filter(|_| results.is_none()) {
        held = held.with(held_at(callers, call));
        if let Some(address) = call.returns_to {
            let sequel = sequel(input, address, restored, false);
            after.read = after.read.with(sequel.read);
            after.passed_on = after.passed_on.with(sequel.passed_on);
        }
    }
    // No argument comes in the register of a result's first word, and the second word needs a first.
    let may_return_integer = spared.dispatches
        || !spared
            .registers
            .overlaps(convention.result(ResultRole::Word));
    // The old function leaves the registers in question alone.
    let old = format!("__real_{}", String::from_utf8_lossy(&input.name(function)));
    let mut callees = reach.callees.iter().map(|it| bindings.name_of((*it)?));
    let may_receive_more = !callees.all(|it| it.is_some_and(|it| it == old || returns_a_word(it)));
    for &(register, name, role) in convention.results {
        let may_be_result = match role {
            ResultRole::Word => spared.dispatches,
            ResultRole::SecondWord => may_return_integer,
            _ => true,
        };
        if results.is_some() || !may_be_result || !restored.overlaps(register) {
            continue;
        }
        // Restoring is harmless if no caller passes an argument there that the old function could
        // have returned, or if the replacement has no result of its own to put there.
        let may_be_new = may_receive_more || reach.sets.overlaps(register);
        let is_suspect = role == ResultRole::Word || held.overlaps(register) && may_be_new;
        if after.read.overlaps(register) || after.passed_on.overlaps(register) && is_suspect {
            bail!(
                "its callers may keep a value in {name}, or take its result from there; build the \
                 binary with -g, or say where the result is with --returns"
            );
        } else if !after.passed_on.overlaps(register) {
            restored = restored.without(register);
        }
    }

    // The wrapper saves only the vector state that every processor has. A caller that spares registers itself passes the trust on.
    let wide = restored.without(RegisterSet::ALL.without(RegisterSet::WIDE));
    let trusting = callers.closure(function, |call| callers.spared_by(call.caller).is_some());
    let calls = trusting.union(&entries).flat_map(|&it| callers.of(it));
    let keeps_wide = |address| sequel(input, address, wide, true).read.overlaps(wide);
    ensure!(
        wide == RegisterSet::NONE || !calls.filter_map(|it| it.returns_to).any(keeps_wide),
        "a caller keeps a value in an {} register that the new code may change; replace that \
         caller too, and compile both anew",
        convention.wide_name
    );
    let restored = restored
        .without(RegisterSet::WIDE)
        .without(convention.preserved);
    Ok(Some(restored).filter(|&it| it != RegisterSet::NONE))
}

/// The registers in which the caller may have a value at this call: one that it was given, has
/// written, or has got back from another call.
fn held_at(callers: &Callers, call: &Call) -> RegisterSet {
    let input = callers.survey.input;
    let mut reader = input.isa.patching.effect_reader();
    let range = input.functions[call.caller].range();
    // The environment, in `main`'s third argument, is hardly the second word of a result.
    let given = match *input.name(call.caller) == *b"main" {
        true => RegisterSet::NONE,
        false => RegisterSet::ALL,
    };
    let (mut states, mut pending) = (HashMap::new(), vec![(range.start, given)]);
    while let Some((address, arriving)) = pending.pop() {
        let known: Option<RegisterSet> = states.get(&address).copied();
        let held = known.unwrap_or_default().with(arriving);
        if !range.contains(&address) || known == Some(held) {
            continue;
        }
        states.insert(address, held);
        let effects = reader.first(input.file.bytes_from(address), address);
        let (next, held) = (address + effects.length, held.with(effects.writes));
        match effects.flow {
            ControlFlow::Next => pending.push((next, held)),
            ControlFlow::Branch(to) => pending.extend([(next, held), (to, held)]),
            ControlFlow::Jump(to) => pending.push((to, held)),
            ControlFlow::Call(to) => pending.push((next, left_by(callers, address, to, held))),
            ControlFlow::Dispatch => return RegisterSet::ALL,
            _ => {}
        }
    }
    states
        .get(&call.address)
        .copied()
        .unwrap_or(RegisterSet::ALL)
}

/// The registers that may have a value after the call at `address`, if `held` had one before.
fn left_by(callers: &Callers, address: u64, to: Option<u64>, held: RegisterSet) -> RegisterSet {
    let input = callers.survey.input;
    let slot = match to {
        Some(to) => input
            .isa
            .decoder
            .slot_of_stub(input.file.bytes_from(to), to),
        None => input
            .isa
            .decoder
            .slot_of(input.file.bytes_from(address), address),
    };
    let callee = to.and_then(|to| input.functions.starting_at(to));
    let callee = callee.filter(|_| slot.is_none());
    let name = match callee {
        Some(callee) => Some(input.name(callee)),
        None => slot.and_then(|slot| import_at(input, slot)).map(Into::into),
    };
    let name = String::from_utf8_lossy(name.as_deref().unwrap_or_default());
    let spared = callee.and_then(|it| callers.spared_by(it));
    let spared = spared.map_or(RegisterSet::NONE, |it| it.registers);
    let sure = callee.map_or(RegisterSet::NONE, |it| {
        input.isa.patching.sure_results(input.code(it))
    });
    let results =
        (input.isa.patching.convention().results.iter()).filter(|&&(register, _, role)| {
            let is_possible = match role {
                ResultRole::SecondWord => {
                    sure.overlaps(register) || ["ldiv", "lldiv", "imaxdiv"].contains(&&*name)
                }
                _ => !returns_a_word(&name),
            };
            is_possible && !spared.overlaps(register)
        });
    let kept = held.without(RegisterSet::ALL.without(spared));
    results.fold(kept, |all, &(register, ..)| all.with(register))
}

/// Follows every path from `address` until the `watched` registers are overwritten.
fn sequel(input: &Input, address: u64, watched: RegisterSet, passes_calls: bool) -> Sequel {
    let (mut sequel, mut reader) = (Sequel::default(), input.isa.patching.effect_reader());
    let (mut seen, mut pending) = (HashSet::new(), vec![(address, watched)]);
    while let Some((address, live)) = pending.pop() {
        if live == RegisterSet::NONE || !seen.insert((address, live)) {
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
        match effects.flow {
            ControlFlow::Next => pending.push((next, live)),
            ControlFlow::Branch(to) => pending.extend([(next, live), (to, live)]),
            ControlFlow::Jump(to) if !is_tail_call(to) => pending.push((to, live)),
            ControlFlow::Call(Some(_)) if passes_calls && goes_on => {
                // The first vector register may come back with a result.
                let result = input.isa.patching.convention().result(ResultRole::Float);
                pending.push((next, live.without(result)));
            }
            ControlFlow::Trap => {}
            _ => sequel.passed_on = sequel.passed_on.with(live),
        }
    }
    sequel
}
