//! Finds what keeps a function from being patched exactly.
//!
//! Redirecting a function's entry changes too little if the compiler made copies of it, by inlining
//! it or as clones such as `parse.constprop.0`: those would keep the old behaviour. It changes too
//! much if another function shares its code, as an alias or through identical code folding.

use relace_linker::demangle;

use super::callers::CallerIndex;
use super::patched_functions::{PatchedFunction, PatchedFunctions};
use super::resemblance;
use crate::binary::{Input, SymbolFacts};
use crate::ir::FunctionId;
use crate::rewrite::metadata::dwarf::Subprograms;

/// The suffixes that compilers add to the name of a specialised or partial copy of a function.
const CLONE_MARKS: [&str; 7] = [
    "constprop",
    "isra",
    "part",
    "clone",
    "specialized",
    "argprom",
    "argelim",
];
/// Compilers are assumed not to inline a function of more bytes than this at several call sites.
const LARGEST_INLINED: u32 = 256;

/// If `symbol` is a compiler's clone, such as `parse.isra.0`, returns the name of its original.
pub(super) fn original_of(symbol: &str) -> Option<&str> {
    let (stem, suffix) = symbol.split_once('.')?;
    (suffix.split('.').any(|it| CLONE_MARKS.contains(&it))).then_some(stem)
}

/// Whether two symbols name the same function of the source: as symbol versions, as a compiler's
/// local alias, or as the variants of a C++ constructor or destructor, which demangle alike.
pub(super) fn are_one_function(first: &str, second: &str) -> bool {
    let [first, second] = [first, second].map(|it| it.split(['.', '@', '$']).next().unwrap_or(it));
    first == second || first.starts_with("_Z") && demangle(first) == demangle(second)
}

pub(super) struct CopyFinder<'a> {
    pub(super) callers: &'a CallerIndex<'a>,
    pub(super) patched_functions: &'a PatchedFunctions,
    pub(super) subprograms: &'a Subprograms,
    /// Whether a function's old code can no longer run, because it is replaced and the objects do
    /// not call it. A copy inside such a function does no harm.
    pub(super) is_retired: &'a dyn Fn(FunctionId) -> bool,
}

impl CopyFinder<'_> {
    /// Explains why `function` cannot be patched exactly, if that is so.
    pub(super) fn obstacle(
        &self,
        function: FunctionId,
        patched: &PatchedFunction,
    ) -> Option<String> {
        (self.shared_code(function, patched))
            .or_else(|| self.clone_in_use(function, patched))
            .or_else(|| self.inlined_copy(function))
    }

    fn input(&self) -> &Input<'_> {
        self.callers.survey.input
    }

    /// The demangled name of `function`, or of its parent if it is a split-off part.
    pub(super) fn name(&self, function: FunctionId) -> String {
        let function = self.callers.survey.units.leader(function);
        demangle(&String::from_utf8_lossy(&self.input().name(function))).into_owned()
    }

    /// The names and addresses of all functions.
    fn symbols(&self) -> impl Iterator<Item = (&str, u64)> {
        let table = self.input().naming_symbols();
        let functions =
            (table.symbols.iter()).filter(|it| it.is_function() && it.names_an_address());
        functions.filter_map(|it| Some((str::from_utf8(table.name(it)).ok()?, it.value())))
    }

    /// Looks for another function at the same address that the user did not mean to patch.
    fn shared_code(&self, function: FunctionId, patched: &PatchedFunction) -> Option<String> {
        let address = self.input().functions[function].address;
        let symbols = self.symbols().filter(|it| it.1 == address).map(|it| it.0);
        // A linker may drop the symbols of the `static` functions that it folds, but the DWARF
        // still has them.
        let described = self.subprograms.names_at(address);
        let described = described.filter(|_| self.subprograms.names_at(address).count() > 1);
        let is_meant = |name: &str| patched.covers(name, address);
        let other = symbols.chain(described).find(|name| !is_meant(name))?;
        Some(format!(
            "`{}` is the same code, and would change too",
            demangle(other)
        ))
    }

    /// Looks for a clone of the function that is not patched too, and that live code calls.
    fn clone_in_use(&self, function: FunctionId, patched: &PatchedFunction) -> Option<String> {
        let is_clone = |it: &(&str, u64)| original_of(it.0) == Some(&patched.name);
        let clones = self.symbols().filter(is_clone);
        let clones =
            clones.filter_map(|it| Some((it.0, self.input().functions.starting_at(it.1)?)));
        let clones = Vec::from_iter(clones);
        // Calls from the function itself or from its clones are harmless, as when it calls its own
        // `.part`.
        let is_harmless = |caller: FunctionId| {
            let mut parts = self.callers.survey.units.parts(caller);
            (self.is_retired)(caller)
                || parts.any(|part| part == function || clones.iter().any(|it| it.1 == part))
        };
        clones.iter().find_map(|&(name, clone)| {
            let mut calls = self.callers.of(clone).iter();
            let call = calls.find(|call| !is_harmless(call.caller))?;
            (!self.patched_functions.all.contains_key(&clone)).then(|| {
                let caller = self.name(call.caller);
                format!("`{caller}` calls the compiler's copy `{name}`, which would stay as it is")
            })
        })
    }

    /// Looks for an inlined copy in code that can still run. The DWARF is the best evidence.
    /// Without it, the signs are similar code elsewhere, or the lack of any direct call.
    fn inlined_copy(&self, function: FunctionId) -> Option<String> {
        let (input, callers) = (self.input(), self.callers);
        let described = self.subprograms.at(input.functions[function].address);
        let first_running = |hosts: Vec<FunctionId>| {
            let host = hosts.into_iter().find(|&it| !(self.is_retired)(it));
            host.map(|it| self.name(it))
        };
        if let Some(described) = &described {
            let hosts = described.hosts.iter();
            let hosts = hosts.filter_map(|&it| input.functions.containing(it));
            // GCC describes a part that it splits off as an inlined copy.
            let is_own_part = |host: FunctionId| {
                let name = input.name(host);
                let original = str::from_utf8(&name).ok().and_then(original_of);
                original.is_some_and(|it| *it.as_bytes() == *input.name(function))
            };
            if let Some(host) = first_running(hosts.filter(|&it| !is_own_part(it)).collect()) {
                return Some(format!(
                    "the compiler inlined it into `{host}`, and that copy would stay as it is"
                ));
            } else if described.is_inlined && described.hosts.is_empty() {
                return Some("the compiler inlined it, and that copy would stay as it is".into());
            }
        }
        let is_called = callers
            .of(function)
            .iter()
            .any(|call| call.caller != function);
        let is_small = input.functions[function].size <= LARGEST_INLINED;
        if described.as_ref().is_some_and(|it| it.records_all_inlining) {
            return None;
        } else if described.is_none()
            && is_small
            && let Some(host) = first_running(resemblance::hosts(input, function))
        {
            return Some(format!(
                "`{host}` seems to hold an inlined copy of it, which would stay as it is"
            ));
        }
        // A library's exports may be overridden, so even its own code calls them through the PLT,
        // and the lack of direct calls says nothing.
        let is_interface = !input.file.is_program() && callers.is_exported(function);
        let is_entry = *input.name(function) == *b"main";
        let is_reached = callers.may_have_indirect_callers(function);
        let hint = match described {
            Some(_) => "",
            None => " (debug information would tell)",
        };
        (!is_called && !is_interface && !is_entry && (is_small || !is_reached)).then(|| {
            format!("nothing calls it directly, so the compiler may have inlined it{hint}")
        })
    }
}
