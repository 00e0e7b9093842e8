//! Turns the uses of code addresses into marks, choosing the mildest that keeps each use right.
//!
//! From the mildest on:
//!
//! 1. *Hold* the address: pointers keep their value, and a jump at the old entry leads to the new
//!    body. This is enough for a program that hashes the address.
//! 2. *Keep* the bytes: the old body stays whole, and direct calls still reach a new one. This is
//!    enough for a program that reads its code.
//! 3. *Pin* the code: it has no new body, so every instruction runs where it did. This is for a
//!    program that writes to its code, or asks where it is running.
//!
//! What a comparison or subtraction means depends on both operands, and separate walks find those:
//!
//! ```text
//! sub  %rdi, %rsi       # two code addresses: a length, so the bytes between them are kept
//! cmp  %rdi, %rax       # a code address and an unknown one: a test for "is it in this code?",
//! jb   outside          # so that code is pinned
//! ```
//!
//! So the uses are judged one instruction at a time. `docs/reference/safety.md` has the full table of
//! remedies.

use std::collections::BTreeSet;

use hashbrown::HashSet;

use super::facts::{AddressOrigin, AddressUse, Drift, FollowedAddress, OperandSide, UseKind};
use super::pinning::CodeBound;
use super::{AddressAnalysis, AddressHabits};
use crate::analysis::marks::{Mark, Marks};
use crate::ir::FunctionId;
use crate::isa::Lowerer;

/// A function's address plus an unknown number may escape, by being stored or passed on. If that
/// happens further than so many bytes from where the address was taken, it is nearly always on a
/// path that cannot happen.
const SUM_HORIZON: u64 = 256;

/// Adds the marks that `uses` demand. They must be sorted, so that those of one instruction are
/// adjacent.
pub(super) fn apply(
    analysis: &AddressAnalysis,
    uses: &[AddressUse],
    marks: &Marks,
) -> AddressHabits {
    let origins_of = |wanted: fn(UseKind) -> bool| {
        let matching = uses.iter().filter(|it| wanted(it.kind));
        matching.map(|it| it.value.origin).collect()
    };
    let mut remedies = Remedies {
        analysis,
        marks,
        read: origins_of(|kind| matches!(kind, UseKind::Read(_))),
        written: origins_of(|kind| matches!(kind, UseKind::Written(_))),
        lowerer: analysis.input.isa.semantics.lowerer(),
        orders_image_start: (uses.iter())
            .filter(|it| {
                matches!(it.kind, UseKind::Ordered(_))
                    && it.value == FollowedAddress::of(AddressOrigin::Code(analysis.image_start()))
            })
            .filter_map(|it| analysis.function_at(it.at))
            .collect(),
        bounds: Vec::new(),
        caller_sensitive: HashSet::new(),
        unwinder_entries: HashSet::new(),
        fault_comparers: HashSet::new(),
        holds_all: false,
        steps_over_code: false,
        habits: AddressHabits::default(),
    };
    for at_instruction in uses.chunk_by(|a, b| a.at == b.at) {
        remedies.judge_instruction(at_instruction);
    }
    remedies.finish()
}

/// Adds marks use by use, and gathers what can be settled only when all uses have been seen.
struct Remedies<'a> {
    analysis: &'a AddressAnalysis<'a>,
    marks: &'a Marks<'a>,
    /// The origins of the addresses that are read through anywhere.
    read: HashSet<AddressOrigin>,
    /// The origins of the addresses that are written through anywhere.
    written: HashSet<AddressOrigin>,
    lowerer: Box<dyn Lowerer>,
    /// The functions that test whether an address is above or below the start of the image.
    orders_image_start: HashSet<FunctionId>,
    /// The code addresses against which an unknown address is ordered.
    bounds: Vec<CodeBound>,
    /// The functions that depend on where they are called from, so that their callers must be
    /// pinned.
    caller_sensitive: HashSet<FunctionId>,
    /// The functions that hand their return address to an unwinder. Their callers may move, because
    /// the unwind tables follow the code.
    unwinder_entries: HashSet<FunctionId>,
    /// The functions that compare the interrupted address with something.
    fault_comparers: HashSet<FunctionId>,
    /// An unknown distance is added to a function's address, so any function may be the result.
    holds_all: bool,
    /// A signal handler reads the interrupted instruction, or resumes past it.
    steps_over_code: bool,
    habits: AddressHabits,
}

impl Remedies<'_> {
    /// Judges all the `uses` that one instruction makes.
    fn judge_instruction(&mut self, uses: &[AddressUse]) {
        let operands = [OperandSide::Left, OperandSide::Right].map(|side| {
            let on_side = uses.iter().filter(|it| it.kind.side() == Some(side));
            self.describe_operand(on_side)
        });
        for usage in uses {
            let other = usage
                .kind
                .side()
                .map(|side| &operands[usize::from(side == OperandSide::Left)]);
            match (usage.value.origin, other) {
                (AddressOrigin::Code(address), Some(other)) => {
                    self.judge_comparison(usage, address, other)
                }
                (AddressOrigin::Code(address), None) => self.judge_use(usage, address),
                (AddressOrigin::ReturnAddress(id), _) => self.judge_return_address(usage, id),
                (AddressOrigin::Interrupted, _) => self.judge_interrupted_address(usage),
                (
                    AddressOrigin::AnyEntry(_)
                    | AddressOrigin::Table(_)
                    | AddressOrigin::SignalAddress,
                    _,
                ) => {}
            }
        }
    }

    /// Sums up the `uses` that describe one operand of an instruction.
    fn describe_operand<'u>(&self, uses: impl Iterator<Item = &'u AddressUse>) -> ComparedOperand {
        let (mut operand, mut has_other_return_address) = (ComparedOperand::default(), false);
        for usage in uses {
            match usage.value.origin {
                AddressOrigin::Code(address) if !self.analysis.is_doubtful(address) => {
                    operand.code.insert(address);
                    operand.is_cursor |= usage.value.drift == Drift::Unknown;
                    operand.is_local |= self.analysis.function_at(usage.source)
                        == self.analysis.function_at(usage.at);
                }
                AddressOrigin::ReturnAddress(id) => {
                    operand.is_running_code = true;
                    let has_unknown_callers =
                        (self.marks.get(id)).intersects(Mark::ADDRESS_TAKEN | Mark::ADDRESS_HELD);
                    let is_own =
                        Some(id) == self.analysis.function_at(usage.at) && !has_unknown_callers;
                    has_other_return_address |= !is_own;
                    operand.own_return_address = (!has_other_return_address).then_some(id);
                }
                AddressOrigin::Interrupted | AddressOrigin::SignalAddress => {
                    operand.is_running_code = true
                }
                _ => {}
            }
        }
        operand
    }

    /// Judges a use of the code address `address` that is no comparison or subtraction.
    fn judge_use(&mut self, usage: &AddressUse, address: u64) {
        let (analysis, marks) = (self.analysis, self.marks);
        let is_function = analysis.input.functions.starting_at(address).is_some();
        let target = address.wrapping_add_signed(usage.value.offset.into());
        match usage.kind {
            UseKind::Read(width) | UseKind::Written(width) => {
                let range = analysis.accessed_range(&mut *self.lowerer, usage, address, width);
                marks.hold(address);
                marks.keep_bytes(range.clone());
                if matches!(usage.kind, UseKind::Written(_)) {
                    let start = target.max(range.start);
                    marks.add_at(start, Mark::WRITTEN);
                    marks.add_over(start..start.saturating_add(width.into()), Mark::WRITTEN);
                    marks.add_at(address, Mark::WRITTEN);
                }
            }
            // The program removed a tag from the address before calling it.
            UseKind::Entered if usage.value.drift == Drift::Rounded && usage.value.offset == 0 => {}
            UseKind::Scrambled => marks.note_arithmetic(address),
            // The end of the image is mostly used as the start of a heap, or as the end of the data
            // that a garbage collector scans.
            UseKind::Escaped if address == analysis.input.file.memory_end() => {}
            UseKind::Escaped if address >= analysis.input.functions.span.end => {
                self.add_bound(usage, address)
            }
            UseKind::Escaped if usage.value.drift != Drift::Unknown => {}
            _ => {
                marks.keep_bytes(address..address + 1);
                marks.hold(target);
                // A sum with an unknown number may be the address of any function. Within the
                // function itself it is a computed goto, which inspection deals with.
                let is_near = usage.at.abs_diff(usage.source) < SUM_HORIZON;
                self.holds_all |= (usage.kind == UseKind::Entered
                    || (usage.kind == UseKind::Escaped && is_near))
                    && usage.value.drift == Drift::Unknown
                    && is_function
                    && self.analysis.function_at(usage.at) != self.analysis.function_at(address);
            }
        }
    }

    /// Judges a comparison or subtraction of the code address `address` and the operand `other`.
    /// The cases come in this order:
    ///
    /// ```text
    /// pc < &end            the end of the image, which bounds code only if `pc` is running code
    /// p < p + n            a pointer against itself, which marks out nothing
    /// f_end - f, p < f_end two code addresses, between which the bytes must stay
    /// f <= x               an unknown `x`, which makes `f` the bound of a range of code
    /// ```
    fn judge_comparison(&mut self, usage: &AddressUse, address: u64, other: &ComparedOperand) {
        let (analysis, marks) = (self.analysis, self.marks);
        let functions = &analysis.input.functions;
        let is_subtracted = matches!(usage.kind, UseKind::Subtracted(_));
        if is_subtracted {
            marks.note_arithmetic(address);
        }
        if other.is_running_code {
            marks.add_at(address, Mark::POSITION_OBSERVED);
        }
        if analysis.is_doubtful(address) {
            return;
        }
        // New code lies past the end of the image, which matters only if code is compared with it.
        if address == analysis.input.file.memory_end() && address != functions.span.end {
            let is_paired = analysis
                .function_at(usage.at)
                .is_some_and(|it| self.orders_image_start.contains(&it));
            let is_ordered = !matches!(usage.kind, UseKind::Equated(_));
            match other.own_return_address {
                Some(id) => drop(self.caller_sensitive.insert(id)),
                None if is_ordered && (other.is_running_code || is_paired) && !other.is_cursor => {
                    self.add_bound(usage, address)
                }
                None => {}
            }
            return;
        }
        // A pointer that meets itself, as in a loop from `p` to `p + n`, marks out no range.
        if other.code.contains(&address)
            && (is_subtracted || usage.value.drift != Drift::None || other.is_cursor)
        {
            return;
        }
        if let (Some(&lowest), Some(&highest)) = (other.code.first(), other.code.last()) {
            let is_cursor = usage.value.drift == Drift::Unknown;
            let span = lowest.min(address)..highest.max(address);
            let is_read = self.read.contains(&usage.value.origin);
            if is_subtracted || (is_cursor && is_read) {
                marks.keep_bytes(span.clone());
                self.habits.reads_its_headers |=
                    is_read && address == analysis.image_start() && span.end >= functions.span.end;
            }
            if (is_subtracted || is_cursor) && self.written.contains(&usage.value.origin) {
                marks.add_over(span, Mark::WRITTEN);
            }
            // If both operands are known code addresses, they keep their order by keeping their
            // values, and nothing needs to be pinned.
            let is_local = other.is_local
                && self.analysis.function_at(usage.source) == self.analysis.function_at(usage.at);
            if is_subtracted || is_cursor || other.is_cursor || is_local {
                if !matches!(usage.kind, UseKind::Equated(_)) {
                    marks.hold(address);
                }
                return;
            }
        }
        let is_bound = match usage.kind {
            UseKind::Ordered(_) | UseKind::Subtracted(OperandSide::Right) => true,
            // A just-in-time compiler subtracts its own position from a helper's address to encode
            // a call, which tests no range.
            UseKind::Subtracted(OperandSide::Left) => analysis.stored.is_boundary(address),
            _ => return,
        };
        marks.hold(address);
        match other.own_return_address {
            // The function asks only where its callers lie, and all of them are known. Pinning
            // those is enough.
            Some(id) => drop(self.caller_sensitive.insert(id)),
            None if is_bound => self.add_bound(usage, address),
            None => {}
        }
    }

    /// Records `address` as one end of a range of code that the program tests addresses against.
    fn add_bound(&mut self, usage: &AddressUse, address: u64) {
        // An address below all code is no bound. In a fixed-address file that would be 0x400000, the
        // start of the image, which is far more often just the number 4 MiB.
        if address >= self.analysis.input.functions.span.start {
            self.bounds.push(CodeBound {
                functions: [usage.source, usage.at].map(|it| self.analysis.function_at(it)),
                comparison: (usage.at, usage.kind.side()),
                source: usage.source,
                address,
            });
        }
    }

    /// Judges a use of the return address of the function `id`.
    fn judge_return_address(&mut self, usage: &AddressUse, id: FunctionId) {
        use UseKind::{Entered, Ordered, Read, Subtracted, Written};
        if matches!(
            usage.kind,
            Read(_) | Written(_) | Entered | Ordered(_) | Subtracted(_)
        ) {
            self.caller_sensitive.insert(id);
        }
        let reader = self
            .analysis
            .function_at(usage.at)
            .filter(|_| matches!(usage.kind, Read(_)));
        if reader.is_some_and(|it| {
            self.analysis
                .input
                .isa
                .semantics
                .looks_for_signal_return(self.analysis.input.code(it))
        }) {
            self.unwinder_entries.insert(id);
        }
    }

    /// Judges a signal handler's use of the address at which the program was interrupted.
    fn judge_interrupted_address(&mut self, usage: &AddressUse) {
        self.habits.redirects_faults |= usage.kind == UseKind::Replaced;
        self.steps_over_code |= matches!(usage.kind, UseKind::Read(_) | UseKind::Offset);
        // A subtraction does not count. A profiler's handler does only that, and the C library of a
        // static program always contains such a handler.
        if matches!(usage.kind, UseKind::Equated(_) | UseKind::Ordered(_)) {
            self.habits.looks_up_faults = true;
            self.fault_comparers
                .extend(self.analysis.function_at(usage.at));
        }
    }

    /// Adds the marks that depend on several uses together.
    fn finish(mut self) -> AddressHabits {
        let (analysis, marks) = (self.analysis, self.marks);
        analysis.pin_between(self.bounds, marks);
        analysis.pin_callers(
            self.caller_sensitive
                .difference(&self.unwinder_entries)
                .copied(),
            marks,
        );
        analysis.pin_by_named_sections(marks);
        for id in self.fault_comparers {
            analysis.pin_by_tables_of(&mut *self.lowerer, id, marks);
        }
        if self.holds_all {
            marks.add_over(analysis.input.functions.span.clone(), Mark::ADDRESS_HELD);
        }
        if self.steps_over_code && self.habits.redirects_faults {
            analysis.pin_traps_with_operands(marks);
        }
        self.habits
    }
}

/// What is known of one operand of a comparison or subtraction.
#[derive(Default)]
struct ComparedOperand {
    /// The code addresses that it may come from.
    code: BTreeSet<u64>,
    /// It is such an address plus an unknown number, as when a loop advances it.
    is_cursor: bool,
    /// It is such an address, taken in the function that compares it.
    is_local: bool,
    /// It is a return address, or the address that a signal interrupted.
    is_running_code: bool,
    /// It is the return address of the function that compares it, which is only called directly.
    own_return_address: Option<FunctionId>,
}
