//! Decides how the new code of each diverted function is called, and refuses what would not work as
//! in a program that was built with the patch.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use relace_linker::{Target, demangle};

use super::bindings::Bindings;
use super::callers::Callers;
use super::copies::Copies;
use super::diversions::{Diversion, Diversions};
use super::graft::Place;
use super::new_code::NewCode;
use super::{PatchOptions, handlers, registers, stack};
use crate::analysis::Survey;
use crate::ir::FunctionId;
use crate::isa::{RegisterSet, ResultRole, StackCopy};
use crate::rewrite::metadata::dwarf::{ResultClass, Subprograms};

/// The wrappers of one function.
pub(super) struct Wrapping {
    /// What that of its replacement restores and copies, if it needs one.
    pub(super) replacement: Option<(RegisterSet, StackCopy)>,
    /// One for each hook.
    pub(super) hooks: Vec<StackCopy>,
}

pub(super) struct Review<'a> {
    pub(super) survey: &'a Survey<'a>,
    pub(super) diversions: &'a Diversions,
    pub(super) bindings: &'a Bindings<'a>,
    pub(super) subprograms: &'a Subprograms,
    pub(super) new_code: &'a NewCode,
    pub(super) request: &'a PatchOptions,
}

impl Review<'_> {
    /// What the user has accepted as inexact becomes a warning.
    pub(super) fn run(&self, warnings: &mut Vec<String>) -> Result<BTreeMap<FunctionId, Wrapping>> {
        let callers = &Callers::find(self.survey);
        let is_retired = |part: FunctionId| {
            let function = self.survey.units.leader(part);
            let address = self.survey.input.functions[function].address;
            let diversion = self.diversions.all.get(&function);
            diversion.is_some_and(|it| it.replacement.is_some()) && !self.bindings.uses_old(address)
        };
        let copies = Copies {
            callers,
            diversions: self.diversions,
            subprograms: self.subprograms,
            is_retired: &is_retired,
        };
        let mut all = BTreeMap::new();
        for (&function, diversion) in &self.diversions.all {
            let (symbol, name) = (&diversion.name, demangle(&diversion.name));
            let obstacle = (copies.obstacle(function, diversion))
                .or_else(|| self.lost_handler(callers, function, diversion))
                .or_else(|| self.lost_sequel(&copies, function, diversion));
            match obstacle {
                Some(cause) if self.request.inexact.iter().any(|it| diversion.is_named(it)) => {
                    warnings.push(format!("`{name}` is patched inexactly: {cause}"));
                }
                Some(cause) => bail!(
                    "`{name}` cannot be patched exactly: {cause}; `--inexact {symbol}` accepts that"
                ),
                None => {}
            }
            let wrapping = self.wrapping(callers, function, diversion);
            let wrapping = wrapping.with_context(|| format!("`{name}` cannot be patched"))?;
            all.insert(function, wrapping);
        }
        Ok(all)
    }

    fn lost_handler(
        &self,
        callers: &Callers,
        function: FunctionId,
        diversion: &Diversion,
    ) -> Option<String> {
        let hooks = diversion.hooks.iter().map(|it| it.0);
        let mut entries = hooks.chain(diversion.replacement.as_ref().map(|it| it.place));
        let raises = |target: &Target| self.bindings.name_of(*target).is_some_and(handlers::raises);
        entries.find(|&entry| self.new_code.reach(entry).targets.iter().any(raises))?;
        let caller = self
            .survey
            .input
            .name(handlers::unprepared_caller(callers, function)?);
        Some(format!(
            "the new code throws, and `{}` was compiled for a function that cannot",
            demangle(&String::from_utf8_lossy(&caller))
        ))
    }

    /// A compiler drops all that follows the call of a function that it knows not to return.
    fn lost_sequel(
        &self,
        copies: &Copies,
        function: FunctionId,
        diversion: &Diversion,
    ) -> Option<String> {
        let entry = diversion.replacement.as_ref()?.place;
        let call =
            (copies.callers.of(function).iter()).find(|it| !(copies.is_retired)(it.caller))?;
        (copies.callers.never_returns(function) && self.new_code.may_return(entry)).then(|| {
            format!(
                "the new code returns, and `{}` may have been compiled for a function that does not",
                copies.name(call.caller)
            )
        })
    }

    fn wrapping(
        &self,
        callers: &Callers,
        function: FunctionId,
        diversion: &Diversion,
    ) -> Result<Wrapping> {
        let address = self.survey.input.functions[function].address;
        let mut symbols = diversion.replacement.iter().flat_map(|it| &it.symbols);
        let is_called_anew = self.bindings.uses_entry(address)
            || symbols.any(|&symbol| self.new_code.names(symbol.into()));
        let copy = |entry: Place| {
            let (appetite, stated) = (self.new_code.appetite(entry), self.request.stack_arguments);
            stack::copy_for(callers, function, appetite, is_called_anew, stated)?.context(
                "nothing shows how much of the stack holds its arguments; give --stack-arguments, \
                 with 0 if they are all in registers",
            )
        };
        let mut replacement = None;
        if let Some(entry) = diversion.replacement.as_ref().map(|it| it.place) {
            let results = self.results(address, diversion)?;
            let restored = registers::to_restore(
                callers,
                function,
                self.new_code,
                self.bindings,
                entry,
                results,
            )?;
            if let Some(restored) = restored {
                replacement = Some((restored, copy(entry)?));
            }
        }
        let hooks = diversion.hooks.iter().map(|it| copy(it.0));
        Ok(Wrapping {
            replacement,
            hooks: hooks.collect::<Result<_>>()?,
        })
    }

    /// The registers in which the function returns its value, if the user or its type tells.
    fn results(&self, address: u64, diversion: &Diversion) -> Result<Option<RegisterSet>> {
        let convention = self.survey.input.isa.patching.convention();
        let mut stated = self.request.results.iter();
        let Some((_, names)) = stated.rfind(|it| diversion.is_named(&it.0)) else {
            let class = self.subprograms.at(address).and_then(|it| it.result);
            return Ok(class.map(|class| match class {
                ResultClass::Nothing => RegisterSet::NONE,
                ResultClass::Word => convention.result(ResultRole::Word),
                ResultClass::Float => convention.result(ResultRole::Float),
            }));
        };
        names
            .iter()
            .try_fold(RegisterSet::NONE, |all, name| {
                let found = convention.results.iter().find(|it| it.1 == name);
                let &(register, ..) = found.with_context(|| {
                    let mut known = Vec::from_iter(convention.results.iter().map(|it| it.1));
                    let last = known.pop().unwrap_or_default();
                    format!(
                        "no result comes back in `{name}`, only in {} and {last}",
                        known.join(", ")
                    )
                })?;
                Ok(all.with(register))
            })
            .map(Some)
    }
}
