//! An index of the binary's direct calls, and what a compiler could have seen of each callee.

use std::collections::BTreeSet;

use hashbrown::HashMap;
use object::elf;

use crate::analysis::{Mark, Survey};
use crate::binary::SymbolFacts;
use crate::ir::{FunctionId, SiteKind};
use crate::isa::{ControlFlow, RegisterSet};

/// A direct call of a function, or a direct jump to its entry from outside it, such as a tail call.
#[derive(Clone, Copy)]
pub(super) struct DirectCall {
    pub(super) caller: FunctionId,
    /// The address of the instruction.
    pub(super) address: u64,
    /// The return address, or `None` for a jump.
    pub(super) returns_to: Option<u64>,
}

pub(super) struct CallerIndex<'a> {
    pub(super) survey: &'a Survey<'a>,
    by_callee: HashMap<FunctionId, Vec<DirectCall>>,
}

/// The registers that neither a function nor anything that it calls writes.
pub(super) struct UnclobberedRegisters {
    pub(super) registers: RegisterSet,
    /// Whether that code has an indirect jump. It is probably a `switch`, but may be a tail call,
    /// which could return a value in any register.
    pub(super) has_indirect_jump: bool,
}

impl<'a> CallerIndex<'a> {
    pub(super) fn find(survey: &'a Survey<'a>) -> Self {
        let (functions, mut by_callee) = (&survey.input.functions, HashMap::<_, Vec<_>>::new());
        for caller in functions.ids() {
            let code = survey.summaries.decoded(caller);
            for site in code.sites.iter().filter(|site| site.is_direct()) {
                let (target, is_call) = (site.target(code.address), site.kind == SiteKind::Call);
                let is_loop = !is_call && functions[caller].range().contains(&target);
                if !is_loop && let Some(callee) = functions.starting_at(target) {
                    by_callee.entry(callee).or_default().push(DirectCall {
                        caller,
                        address: code.address + u64::from(site.offset),
                        returns_to: is_call.then_some(code.address + u64::from(site.end())),
                    });
                }
            }
        }
        Self { survey, by_callee }
    }

    /// The direct calls of `function`, and the jumps to it.
    pub(super) fn of(&self, function: FunctionId) -> &[DirectCall] {
        self.by_callee.get(&function).map_or(&[], Vec::as_slice)
    }

    /// Returns `function` and all the functions that reach it by tail calls, and so return what it
    /// returns.
    pub(super) fn with_tail_callers(&self, function: FunctionId) -> BTreeSet<FunctionId> {
        self.transitive_callers(function, |call| call.returns_to.is_none())
    }

    /// Returns `function` and all the functions that reach it by a chain of calls that pass the
    /// `test`. A split-off part, such as `.cold`, brings its parent function along.
    pub(super) fn transitive_callers(
        &self,
        function: FunctionId,
        test: impl Fn(&DirectCall) -> bool,
    ) -> BTreeSet<FunctionId> {
        let (mut found, mut pending) = (BTreeSet::from([function]), vec![function]);
        while let Some(callee) = pending.pop() {
            let calls = self.of(callee).iter();
            for call in calls.filter(|call| test(call)) {
                let caller = self.survey.units.leader(call.caller);
                let new = [call.caller, caller].into_iter();
                pending.extend(new.filter(|&it| found.insert(it)));
            }
        }
        found
    }

    /// Whether `function` may be entered other than by a direct call: through a pointer, or from
    /// another module.
    pub(super) fn may_have_indirect_callers(&self, function: FunctionId) -> bool {
        let survey = self.survey;
        // Without kept relocations, only a position-independent file reveals all its pointers.
        let shows_all =
            survey.references.are_complete || survey.input.file.is_position_independent();
        let mark = survey.initial_mark(function);
        !shows_all
            || mark.intersects(Mark::ADDRESS_TAKEN | Mark::ADDRESS_HELD)
            || self.is_exported(function)
    }

    pub(super) fn is_exported(&self, function: FunctionId) -> bool {
        let input = self.survey.input;
        input.dynamic_symbols.symbols.iter().any(|symbol| {
            symbol.names_an_address()
                && symbol.value() == input.functions[function].address
                && symbol.st_visibility() != elf::STV_HIDDEN
        })
    }

    /// Whether a compiler could see that `function` never returns: it has no return and no tail
    /// call.
    pub(super) fn never_returns(&self, function: FunctionId) -> bool {
        let (input, units, mut reader) = (
            self.survey.input,
            &self.survey.units,
            self.survey.input.isa.patching.effect_reader(),
        );
        let is_own =
            |to| (input.functions.containing(to)).is_some_and(|it| units.leader(it) == function);
        units.parts(function).all(|part| {
            let mut all = reader.all(input.code(part), input.functions[part].address);
            all.all(|(_, effects)| match effects.flow {
                ControlFlow::Jump(to) | ControlFlow::Branch(to) => is_own(to),
                flow => !matches!(flow, ControlFlow::Return | ControlFlow::TailCall),
            })
        })
    }

    /// Returns the registers that GCC's `-fipa-ra` may have let callers keep values in across a
    /// call of `function`. Returns `None` if GCC cannot have known, because the function calls
    /// something unknown, or if it never returns.
    pub(super) fn unclobbered_by(&self, function: FunctionId) -> Option<UnclobberedRegisters> {
        let (input, mut reader) = (
            self.survey.input,
            self.survey.input.isa.patching.effect_reader(),
        );
        let (mut seen, mut pending) = (BTreeSet::from([function]), vec![function]);
        let (mut written, mut returns, mut has_indirect_jump) = (RegisterSet::NONE, false, false);
        while let Some(id) = pending.pop() {
            for (_, effects) in reader.all(input.code(id), input.functions[id].address) {
                written = written.with(effects.writes);
                match effects.flow {
                    ControlFlow::Call(None) | ControlFlow::TailCall | ControlFlow::Undecodable => {
                        return None;
                    }
                    ControlFlow::Call(Some(target))
                    | ControlFlow::Jump(target)
                    | ControlFlow::Branch(target) => {
                        let callee = input.functions.containing(target)?;
                        pending.extend(seen.insert(callee).then_some(callee));
                    }
                    ControlFlow::Dispatch => has_indirect_jump = true,
                    ControlFlow::Return => returns = true,
                    ControlFlow::Next | ControlFlow::Trap => {}
                }
            }
        }
        returns.then_some(UnclobberedRegisters {
            registers: RegisterSet::ALL.without(written),
            has_indirect_jump,
        })
    }
}
