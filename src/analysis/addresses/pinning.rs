//! Pins code whose position the program asks about, even though no use names that code itself.
//!
//! ```text
//! if (pc >= first && pc < last)           // all that lies between two functions
//! if (pc < etext)                         // all code
//! *(char *)__builtin_return_address(0)    // every caller
//! ```
//!
//! A new body would run outside such a range, or return to other bytes. Each function here finds
//! the code that one such idiom affects, and gives it a mark that pins it.

use hashbrown::HashSet;
use rayon::prelude::*;

use super::callees::Callee;
use super::facts::{AddressOrigin, AddressUse, OperandSide};
use super::instruction_tables::has_start_stop_symbols;
use super::{AddressAnalysis, WalkSource};
use crate::analysis::marks::{Mark, Marks};
use crate::ir::{FunctionId, SiteKind};

/// The arguments of a call are set within so many bytes before it.
const ARGUMENT_HORIZON: u64 = 64;

/// How many levels of callers are searched, where tail calls lie between a caller and the function
/// that uses its return address.
const TAIL_CALL_DEPTH: usize = 4;

/// A code address against which an unknown address is ordered.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CodeBound {
    /// The functions that take it and that compare it. The two ends of a range share both.
    pub(super) functions: [Option<FunctionId>; 2],
    /// The address of the instruction that compares it, and which operand it is.
    pub(super) comparison: (u64, Option<OperandSide>),
    pub(super) address: u64,
    /// The instruction that takes or loads it.
    pub(super) source: u64,
}

impl AddressAnalysis<'_> {
    /// Pins each section of code whose end, `__stop_NAME`, is among the `sources`. A program that
    /// asks for that compares or copies what is in the section.
    pub(super) fn pin_bounded_sections(&self, sources: &[WalkSource], marks: &Marks) {
        let sections = self.input.file.sections.iter();
        for section in sections.filter(|it| it.is_executable() && has_start_stop_symbols(it)) {
            let end = AddressOrigin::Code(section.range().end);
            if sources.iter().any(|it| it.fact.value.origin == end) {
                marks.add_over(section.range(), Mark::POSITION_OBSERVED);
            }
        }
    }

    /// Pins the code that `bounds` mark out. Bounds that the same functions take and compare are
    /// the ends of one range. A bound with no partner pins its own function, or the section that it
    /// ends, or all code if it lies past the code.
    pub(super) fn pin_between(&self, mut bounds: Vec<CodeBound>, marks: &Marks) {
        let functions = &self.input.functions;
        bounds.sort_unstable();
        for bounds in bounds.chunk_by(|a, b| a.functions == b.functions) {
            let addresses = || bounds.iter().map(|it| it.address);
            let (lowest, highest) =
                addresses().fold((u64::MAX, 0), |(low, high), it| (low.min(it), high.max(it)));
            // Two addresses are not the ends of a range if they meet the same comparisons, as the
            // keys of a sorted container do, or come from the same loads, as the values of one
            // variable do.
            let [low, high] = [lowest, highest]
                .map(|address| bounds.iter().filter(move |it| it.address == address));
            // An address inside a function is a label, or a bound with a constant folded into it.
            let starts_code = self.function_at(lowest) == functions.starting_at(lowest);
            let is_range = lowest < highest
                && starts_code
                && !(low.clone().map(|it| it.comparison)).eq(high.clone().map(|it| it.comparison))
                && !low.map(|it| it.source).eq(high.map(|it| it.source));
            if is_range {
                marks.add_over(lowest..highest, Mark::POSITION_OBSERVED);
            }
            for address in addresses() {
                marks.add_at(address, Mark::POSITION_OBSERVED);
                let ended = functions.code.iter().find(|it| it.end == address);
                match ended {
                    _ if is_range => {}
                    _ if address >= functions.span.end => {
                        marks.add_over(functions.span.clone(), Mark::POSITION_OBSERVED)
                    }
                    Some(section) => marks.add_over(section.clone(), Mark::POSITION_OBSERVED),
                    None => {}
                }
            }
        }
    }

    /// Pins every function that calls one of the `sensitive` functions, which use their return
    /// address, or that takes or loads the address of one. A function that makes a tail call passes
    /// its own return address on, so its callers are pinned in its place.
    pub(super) fn pin_callers(&self, sensitive: impl Iterator<Item = FunctionId>, marks: &Marks) {
        let AddressAnalysis {
            input,
            callees,
            summaries,
            ..
        } = self;
        let mut callee_addresses: HashSet<u64> =
            sensitive.map(|id| input.functions[id].address).collect();
        for _ in 0..TAIL_CALL_DEPTH {
            if callee_addresses.is_empty() {
                break;
            }
            callee_addresses.extend(self.stored.places_of(&callee_addresses));
            let mut next = HashSet::new();
            for (caller, site, callee) in callees.references_to(&callee_addresses, &[]) {
                let code = summaries.decoded(caller);
                let mut sites = code.sites_at(code.address + u64::from(site.offset));
                let is_jump = |kind| {
                    matches!(
                        kind,
                        SiteKind::Jump | SiteKind::Branch(_) | SiteKind::IndirectJump
                    )
                };
                if !sites.any(|it| is_jump(it.kind)) {
                    marks.add(caller, Mark::POSITION_OBSERVED);
                } else if callee != Callee::Local(code.address) {
                    next.insert(code.address);
                }
            }
            callee_addresses = next;
        }
    }

    /// Looks for a call of `mprotect` that makes a page writable and executable, and at which no
    /// walk arrived with a code address. It may serve to patch any function whose address the
    /// program can have, so all of those are pinned. `calls` has the function and the address of
    /// each call, and `uses` are sorted.
    pub(super) fn pin_for_unseen_patches(
        &self,
        calls: &[(FunctionId, u64)],
        uses: &[AddressUse],
        marks: &Marks,
    ) {
        let is_unseen = |&(id, address): &(FunctionId, u64)| {
            let code = self.summaries.decoded(id);
            let start = (address.saturating_sub(ARGUMENT_HORIZON)..address)
                .find(|&it| code.starts_instruction(it));
            start.is_some_and(|start| {
                self.input
                    .isa
                    .semantics
                    .unprotects_a_page(self.input.file.bytes_in(start..address))
            }) && uses.binary_search_by_key(&address, |it| it.at).is_err()
        };
        if calls.iter().any(is_unseen) {
            let is_known = |id: &FunctionId| {
                marks
                    .get(*id)
                    .intersects(Mark::ADDRESS_TAKEN | Mark::ADDRESS_HELD)
            };
            (self.input.functions.ids().filter(is_known))
                .for_each(|id| marks.add(id, Mark::WRITTEN));
        }
    }

    /// Pins the functions in which a trap is followed by unexplained bytes. A signal handler may
    /// take those for the trap's operand, and resume past them. After a trap that a compiler wrote
    /// comes padding, or code that a branch leads to.
    pub(super) fn pin_traps_with_operands(&self, marks: &Marks) {
        let AddressAnalysis {
            input, summaries, ..
        } = self;
        input.functions.par_ids().for_each(|id| {
            let code = summaries.decoded(id);
            let mut traps = code
                .sites
                .iter()
                .filter(|it| it.kind == SiteKind::Trap)
                .peekable();
            if traps.peek().is_none() {
                return;
            }
            let starts = code.sites.iter().filter_map(|site| match site.kind {
                SiteKind::Trap | SiteKind::Padding => Some(site.offset),
                _ => site.is_direct().then_some(site.reach as u32),
            });
            let explained: HashSet<u32> = starts.chain([code.bytes.len() as u32]).collect();
            // Landing pads and the cases of a switch follow traps too.
            let has_hidden_entries = input.fde(id).is_some_and(|it| it.lsda != 0)
                || code
                    .sites
                    .iter()
                    .any(|it| it.kind == SiteKind::IndirectJump);
            if !has_hidden_entries && traps.any(|trap| !explained.contains(&trap.end())) {
                marks.add(id, Mark::POSITION_OBSERVED);
            }
        });
    }
}
