//! Turns the uses of code addresses into marks, choosing the mildest that keeps each use right.
//!
//! From the mildest on:
//!
//! 1. *Hold* the address: pointers keep their value, and a jump at the old entry leads on.
//! 2. *Keep* the bytes: the old body stays whole, and direct calls still reach a new one.
//! 3. *Pin* the code: it has no new body, so every instruction runs where it did.

use std::collections::BTreeSet;

use hashbrown::HashSet;

use super::facts::{Drift, Origin, Side, Use, UseKind, Value};
use super::pinning::Bound;
use super::{AddressAnalysis, Habits};
use crate::analysis::marks::{Mark, Marks};
use crate::ir::FunctionId;
use crate::isa::Lowerer;

/// A sum that is only stored, and that is made further than this from where the address was taken,
/// nearly always lies on a path that cannot happen.
const SUM_HORIZON: u64 = 256;

/// `uses` are sorted.
pub(super) fn apply(program: &AddressAnalysis, uses: &[Use], marks: &Marks) -> Habits {
    let origins_of = |wanted: fn(UseKind) -> bool| {
        let matching = uses.iter().filter(|it| wanted(it.kind));
        matching.map(|it| it.value.origin).collect()
    };
    let mut remedies = Remedies {
        program,
        marks,
        read: origins_of(|kind| matches!(kind, UseKind::Read(_))),
        written: origins_of(|kind| matches!(kind, UseKind::Written(_))),
        lowerer: program.input.isa.semantics.lowerer(),
        orders_image_start: (uses.iter())
            .filter(|it| {
                matches!(it.kind, UseKind::Ordered(_))
                    && it.value == Value::of(Origin::Code(program.input.file.loads[0].address))
            })
            .filter_map(|it| program.holder(it.at))
            .collect(),
        bounds: Vec::new(),
        observed: HashSet::new(),
        unwound: HashSet::new(),
        searchers: HashSet::new(),
        holds_all: false,
        steps_over_code: false,
        habits: Habits::default(),
    };
    for at_instruction in uses.chunk_by(|a, b| a.at == b.at) {
        remedies.judge_instruction(at_instruction);
    }
    remedies.finish()
}

struct Remedies<'a> {
    program: &'a AddressAnalysis<'a>,
    marks: &'a Marks<'a>,
    read: HashSet<Origin>,
    written: HashSet<Origin>,
    lowerer: Box<dyn Lowerer>,
    /// The functions that order an address against the start of the image.
    orders_image_start: HashSet<FunctionId>,
    bounds: Vec<Bound>,
    /// The functions that depend on where they are called from.
    observed: HashSet<FunctionId>,
    /// The functions that hand their return address to an unwinder, whose tables follow the code.
    unwound: HashSet<FunctionId>,
    /// The functions that compare the interrupted address with something.
    searchers: HashSet<FunctionId>,
    /// An unknown distance is added to a function's address, so any function may be the result.
    holds_all: bool,
    /// A signal handler reads the interrupted instruction, or resumes past it.
    steps_over_code: bool,
    habits: Habits,
}

impl Remedies<'_> {
    fn judge_instruction(&mut self, uses: &[Use]) {
        let operands = [Side::Left, Side::Right].map(|side| {
            let on_side = uses.iter().filter(|it| it.kind.side() == Some(side));
            self.summarise(on_side)
        });
        for one in uses {
            let other = one
                .kind
                .side()
                .map(|side| &operands[usize::from(side == Side::Left)]);
            match (one.value.origin, other) {
                (Origin::Code(address), Some(other)) => self.judge_comparison(one, address, other),
                (Origin::Code(address), None) => self.judge_use(one, address),
                (Origin::ReturnAddress(id), _) => self.judge_return_address(one, id),
                (Origin::FaultAddress, _) => self.judge_fault_address(one),
                (Origin::Entries(_) | Origin::Table(_) | Origin::SignalAddress, _) => {}
            }
        }
    }

    fn summarise<'u>(&self, uses: impl Iterator<Item = &'u Use>) -> Operand {
        let mut operand = Operand::default();
        for one in uses {
            match one.value.origin {
                Origin::Code(address) if !self.program.is_doubtful(address) => {
                    operand.code.insert(address);
                    operand.is_cursor |= one.value.drift == Drift::Unknown;
                    operand.is_local |=
                        self.program.holder(one.source) == self.program.holder(one.at);
                }
                Origin::ReturnAddress(id) => {
                    operand.is_running_code = true;
                    let has_unknown_callers =
                        (self.marks.get(id)).intersects(Mark::ADDRESS_TAKEN | Mark::ADDRESS_HELD);
                    let is_own = Some(id) == self.program.holder(one.at) && !has_unknown_callers;
                    operand.own_return_address = is_own.then_some(id);
                }
                Origin::FaultAddress | Origin::SignalAddress => operand.is_running_code = true,
                _ => {}
            }
        }
        operand
    }

    fn judge_use(&mut self, one: &Use, address: u64) {
        let (program, marks) = (self.program, self.marks);
        let is_function = program.input.functions.starting_at(address).is_some();
        let target = address.wrapping_add_signed(one.value.offset.into());
        match one.kind {
            UseKind::Read(width) | UseKind::Written(width) => {
                let reach = program.reach(&mut *self.lowerer, one, address, width);
                marks.hold(address);
                marks.keep_bytes(reach.clone());
                if matches!(one.kind, UseKind::Written(_)) {
                    marks.add_at(target.max(reach.start), Mark::WRITTEN);
                    marks.add_at(address, Mark::WRITTEN);
                }
            }
            UseKind::Entered if one.value.drift == Drift::Rounded && one.value.offset == 0 => {}
            UseKind::Scrambled => marks.compute_with(address),
            // The end of the image is mostly where a heap starts, or a collector stops looking.
            UseKind::Escaped if address == program.input.file.memory_end() => {}
            UseKind::Escaped if address >= program.input.functions.span.end => {
                self.add_bound(one, address)
            }
            UseKind::Escaped if one.value.drift != Drift::Unknown => {}
            _ => {
                marks.keep_bytes(address..address + 1);
                marks.hold(target);
                // A jump into its own function is a computed goto, which inspection deals with.
                let is_near = one.at.abs_diff(one.source) < SUM_HORIZON;
                self.holds_all |= (one.kind == UseKind::Entered
                    || (one.kind == UseKind::Escaped && is_near))
                    && one.value.drift == Drift::Unknown
                    && is_function
                    && self.program.holder(one.at) != self.program.holder(address);
            }
        }
    }

    fn judge_comparison(&mut self, one: &Use, address: u64, other: &Operand) {
        let (program, marks) = (self.program, self.marks);
        let functions = &program.input.functions;
        let is_subtracted = matches!(one.kind, UseKind::Subtracted(_));
        if is_subtracted {
            marks.compute_with(address);
        }
        if other.is_running_code {
            marks.add_at(address, Mark::WATCHED);
        }
        if program.is_doubtful(address) {
            return;
        }
        // New code lies past the end of the image, which matters only if code is compared with it.
        if address == program.input.file.memory_end() && address != functions.span.end {
            let is_paired = program
                .holder(one.at)
                .is_some_and(|it| self.orders_image_start.contains(&it));
            let is_ordered = !matches!(one.kind, UseKind::Equated(_));
            match other.own_return_address {
                Some(id) => drop(self.observed.insert(id)),
                None if is_ordered && (other.is_running_code || is_paired) && !other.is_cursor => {
                    self.add_bound(one, address)
                }
                None => {}
            }
            return;
        }
        // A pointer that meets itself, as in a loop from `p` to `p + n`, marks out no range.
        if other.code.contains(&address)
            && (is_subtracted || one.value.drift != Drift::None || other.is_cursor)
        {
            return;
        }
        if let (Some(&lowest), Some(&highest)) = (other.code.first(), other.code.last()) {
            let is_cursor = one.value.drift == Drift::Unknown;
            let span = lowest.min(address)..highest.max(address);
            let is_read = self.read.contains(&one.value.origin);
            if is_subtracted || (is_cursor && is_read) {
                marks.keep_bytes(span.clone());
                self.habits.reads_its_headers |= is_read
                    && address == program.input.file.loads[0].address
                    && span.end >= functions.span.end;
            }
            if (is_subtracted || is_cursor) && self.written.contains(&one.value.origin) {
                marks.add_over(span, Mark::WRITTEN);
            }
            // Both operands are known, and keep their order by keeping their values.
            let is_local =
                other.is_local && self.program.holder(one.source) == self.program.holder(one.at);
            if is_subtracted || is_cursor || other.is_cursor || is_local {
                if !matches!(one.kind, UseKind::Equated(_)) {
                    marks.hold(address);
                }
                return;
            }
        }
        let is_bound = match one.kind {
            UseKind::Ordered(_) | UseKind::Subtracted(Side::Right) => true,
            // Compilers of machine code subtract their own position from a helper's address.
            UseKind::Subtracted(Side::Left) => program.stored.is_boundary(address),
            _ => return,
        };
        marks.hold(address);
        match other.own_return_address {
            // Only the callers are asked about, and all of them are known.
            Some(id) => drop(self.observed.insert(id)),
            None if is_bound => self.add_bound(one, address),
            None => {}
        }
    }

    fn add_bound(&mut self, one: &Use, address: u64) {
        // In fixed-address code, the start of the image is also the common number 4 MiB.
        if address >= self.program.input.functions.span.start {
            self.bounds.push(Bound {
                functions: [one.source, one.at].map(|it| self.program.holder(it)),
                comparison: (one.at, one.kind.side()),
                source: one.source,
                address,
            });
        }
    }

    fn judge_return_address(&mut self, one: &Use, id: FunctionId) {
        use UseKind::{Entered, Ordered, Read, Subtracted, Written};
        if matches!(
            one.kind,
            Read(_) | Written(_) | Entered | Ordered(_) | Subtracted(_)
        ) {
            self.observed.insert(id);
        }
        let reader = self
            .program
            .holder(one.at)
            .filter(|_| matches!(one.kind, Read(_)));
        if reader.is_some_and(|it| {
            self.program
                .input
                .isa
                .semantics
                .looks_for_signal_return(self.program.input.code(it))
        }) {
            self.unwound.insert(id);
        }
    }

    fn judge_fault_address(&mut self, one: &Use) {
        self.habits.redirects_faults |= one.kind == UseKind::Replaced;
        self.steps_over_code |= matches!(one.kind, UseKind::Read(_) | UseKind::Offset);
        // A profiler only subtracts, and the C library of a static program always holds one.
        if matches!(one.kind, UseKind::Equated(_) | UseKind::Ordered(_)) {
            self.habits.looks_up_faults = true;
            self.searchers.extend(self.program.holder(one.at));
        }
    }

    fn finish(mut self) -> Habits {
        let (program, marks) = (self.program, self.marks);
        program.pin_between(self.bounds, marks);
        program.pin_callers(self.observed.difference(&self.unwound).copied(), marks);
        program.watch_named_sections(marks);
        for id in self.searchers {
            program.watch_tables_of(&mut *self.lowerer, id, marks);
        }
        if self.holds_all {
            marks.add_over(program.input.functions.span.clone(), Mark::ADDRESS_HELD);
        }
        if self.steps_over_code && self.habits.redirects_faults {
            program.pin_traps_with_operands(marks);
        }
        self.habits
    }
}

/// What is known of one operand of a comparison or subtraction.
#[derive(Default)]
struct Operand {
    /// The code addresses that it may come from.
    code: BTreeSet<u64>,
    /// It is such an address that a loop advances.
    is_cursor: bool,
    /// It is such an address, taken in the function that compares it.
    is_local: bool,
    /// It is a return address, or the address that a signal interrupted.
    is_running_code: bool,
    /// It is the return address of the function that compares it, which is only called directly.
    own_return_address: Option<FunctionId>,
}
