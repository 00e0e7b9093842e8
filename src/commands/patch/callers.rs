//! The direct calls of the binary, and what a compiler could see of the functions that they reach.

use std::collections::BTreeSet;

use hashbrown::HashMap;
use object::LittleEndian as LE;
use object::elf::{self, Rela64};

use crate::analysis::{Mark, Survey};
use crate::binary::{Input, SymbolFacts};
use crate::ir::{FunctionId, SiteKind};
use crate::isa::{ControlFlow, RegisterSet};

/// A direct call of a function, or a jump to it.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) caller: FunctionId,
    pub(super) address: u64,
    /// Unset for a jump.
    pub(super) returns_to: Option<u64>,
}

pub(super) struct Callers<'a> {
    pub(super) survey: &'a Survey<'a>,
    by_callee: HashMap<FunctionId, Vec<Call>>,
}

/// The registers that a function and all that it calls leave alone.
pub(super) struct Spared {
    pub(super) registers: RegisterSet,
    /// It has an indirect jump, which is a `switch` or else a tail call that may return anything.
    pub(super) dispatches: bool,
}

impl<'a> Callers<'a> {
    pub(super) fn find(survey: &'a Survey<'a>) -> Self {
        let (functions, mut by_callee) = (&survey.input.functions, HashMap::<_, Vec<_>>::new());
        for caller in functions.ids() {
            let code = survey.summaries.decoded(caller);
            for site in code.sites.iter().filter(|site| site.is_direct()) {
                let (target, is_call) = (site.target(code.address), site.kind == SiteKind::Call);
                let is_loop = !is_call && functions[caller].range().contains(&target);
                if !is_loop && let Some(callee) = functions.starting_at(target) {
                    by_callee.entry(callee).or_default().push(Call {
                        caller,
                        address: code.address + u64::from(site.offset),
                        returns_to: is_call.then_some(code.address + u64::from(site.end())),
                    });
                }
            }
        }
        Self { survey, by_callee }
    }

    pub(super) fn of(&self, function: FunctionId) -> &[Call] {
        self.by_callee.get(&function).map_or(&[], Vec::as_slice)
    }

    /// `function`, and all that end in a jump to it and so return what it returns.
    pub(super) fn with_tail_callers(&self, function: FunctionId) -> BTreeSet<FunctionId> {
        self.closure(function, |call| call.returns_to.is_none())
    }

    /// `function`, and the functions that reach it by calls that pass the `test`.
    pub(super) fn closure(
        &self,
        function: FunctionId,
        test: impl Fn(&Call) -> bool,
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

    /// Whether anything but a direct call may enter it: a pointer, or another module.
    pub(super) fn may_have_others(&self, function: FunctionId) -> bool {
        let survey = self.survey;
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

    /// Whether a compiler could see that it never returns: it has no return and no tail call.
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

    /// GCC lets a caller keep values in whichever registers it has seen the callee leave alone.
    /// `None` if it cannot have seen that, as the function calls something unknown.
    pub(super) fn spared_by(&self, function: FunctionId) -> Option<Spared> {
        let (input, mut reader) = (
            self.survey.input,
            self.survey.input.isa.patching.effect_reader(),
        );
        let (mut seen, mut pending) = (BTreeSet::from([function]), vec![function]);
        let (mut written, mut returns, mut dispatches) = (RegisterSet::NONE, false, false);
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
                    ControlFlow::Dispatch => dispatches = true,
                    ControlFlow::Return => returns = true,
                    ControlFlow::Next | ControlFlow::Trap => {}
                }
            }
        }
        returns.then_some(Spared {
            registers: RegisterSet::ALL.without(written),
            dispatches,
        })
    }
}

/// The name of the symbol that the loader puts in the GOT entry at `slot`.
pub(super) fn import_at<'a>(input: &Input<'a>, slot: u64) -> Option<&'a [u8]> {
    let tables = input.file.sections.iter();
    let tables = tables.filter(|it| it.kind == elf::SHT_RELA && it.is_loaded());
    let mut entries = tables.flat_map(|it| it.records::<Rela64<LE>>());
    let entry = entries.find(|entry| entry.r_offset.get(LE) == slot)?;
    let table = &input.dynamic_symbols;
    let symbol = table.symbols.get(entry.r_sym(LE, false) as usize)?;
    Some(table.name(symbol))
}
