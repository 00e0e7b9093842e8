//! What references to a function demand of it. Any thread adds marks; none is ever taken back,
//! so the result does not depend on their order.

use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use crate::binary::Input;
use crate::ir::FunctionId;
use crate::isa::FieldUse;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Mark: u16 {
        /// Its address is a value somewhere.
        const ADDRESS_TAKEN = 1;
        /// Some copy of its address cannot be changed, so none may be.
        const ADDRESS_HELD = 1 << 1;
        /// Code that is not patched can arrive at its old entry.
        const ENTRY_REACHED = 1 << 2;
        /// Its old body can run, or is read.
        const BODY_NEEDED = 1 << 3;
        /// No jump may be written over its old entry.
        const ENTRY_KEPT = 1 << 4;
        /// None of its old bytes may change, as some may be data.
        const FROZEN = 1 << 5;
        /// The addresses of its labels keep their old values.
        const LABELS_HELD = 1 << 6;
        /// Its code is changed at run time.
        const WRITTEN = 1 << 7;
        /// Something depends on where its instructions run.
        const WATCHED = 1 << 8;
        /// A probe note names one of its instructions.
        const PROBED = 1 << 9;
        /// An address in it is read through, or takes part in arithmetic.
        const COMPUTED_WITH = 1 << 10;
        /// Its unit's jump tables must not be edited.
        const TABLES_KEPT = 1 << 11;
    }
}

/// The marks of all functions, once nothing adds to them any more.
#[derive(Default)]
pub(crate) struct FrozenMarks(Vec<Mark>);

impl FrozenMarks {
    pub(crate) fn get(&self, id: FunctionId) -> Mark {
        self.0[id.index()]
    }

    /// A copy that can take further marks.
    pub(super) fn reopen<'a>(&self, input: &'a Input<'a>) -> Marks<'a> {
        let marks = self.0.iter().map(|mark| AtomicU16::new(mark.bits()));
        Marks {
            input,
            marks: marks.collect(),
        }
    }
}

/// The marks of all functions while they are being gathered. Whoever is lent this may add to it.
pub(crate) struct Marks<'a> {
    input: &'a Input<'a>,
    marks: Vec<AtomicU16>,
}

impl<'a> Marks<'a> {
    pub(super) fn new(input: &'a Input<'a>) -> Self {
        Self {
            input,
            marks: input.functions.ids().map(|_| AtomicU16::new(0)).collect(),
        }
    }

    pub(crate) fn get(&self, id: FunctionId) -> Mark {
        Mark::from_bits_retain(self.marks[id.index()].load(Relaxed))
    }

    /// The marks as they are now.
    pub(crate) fn freeze(&self) -> FrozenMarks {
        let marks = self.marks.iter().map(|mark| mark.load(Relaxed));
        FrozenMarks(marks.map(Mark::from_bits_retain).collect())
    }

    pub(super) fn add(&self, id: FunctionId, mark: Mark) {
        // Most marks are repeats, and a load keeps the cache line shared.
        if !self.get(id).contains(mark) {
            self.marks[id.index()].fetch_or(mark.bits(), Relaxed);
        }
    }

    /// Marks the function that holds `address`, if one does.
    pub(super) fn add_at(&self, address: u64, mark: Mark) {
        if let Some(id) = self.input.functions.containing(address) {
            self.add(id, mark);
        }
    }

    /// Marks every function that overlaps `range`.
    pub(super) fn add_over(&self, range: Range<u64>, mark: Mark) {
        (self.input.functions.overlapping(range)).for_each(|id| self.add(id, mark));
    }

    /// The old bytes in `range` are read, or run from addresses that the program computes.
    pub(super) fn keep_bytes(&self, range: Range<u64>) {
        const KEPT: Mark = (Mark::ADDRESS_HELD.union(Mark::BODY_NEEDED))
            .union(Mark::LABELS_HELD.union(Mark::FROZEN))
            .union(Mark::COMPUTED_WITH);
        self.hold(range.start);
        for id in self.input.functions.overlapping(range.clone()) {
            self.add(id, KEPT);
            // The jump to a new body lies within this many bytes, after any `endbr64`.
            if range.start < self.input.functions[id].address + self.input.isa.forwarder_zone() {
                self.add(id, Mark::ENTRY_KEPT);
            }
        }
    }

    /// `address` takes part in arithmetic whose result is not followed. If it is a label, that result
    /// may later lead to another place in the old body.
    pub(super) fn note_arithmetic(&self, address: u64) {
        match self.input.functions.starting_at(address) {
            Some(id) => self.add(id, Mark::ADDRESS_HELD | Mark::COMPUTED_WITH),
            None => self.keep_bytes(address..address + 1),
        }
    }

    /// `address` is known to something that we cannot change, for a purpose that we cannot see.
    pub(crate) fn hold(&self, address: u64) {
        let functions = &self.input.functions;
        let Some(id) = functions
            .at_or_after(address)
            .filter(|_| functions.is_code(address))
        else {
            return;
        };
        self.add(id, Mark::ADDRESS_HELD);
        if address > functions[id].address {
            self.add(id, Mark::BODY_NEEDED | Mark::LABELS_HELD | Mark::FROZEN);
            self.note_block_start(id, address);
        }
    }

    /// Code that is not patched may branch to `address`, or into the padding before a function.
    pub(crate) fn reach(&self, address: u64) {
        let Some(id) = self.input.functions.at_or_after(address) else {
            return;
        };
        if address <= self.input.functions[id].address {
            self.add(id, Mark::ENTRY_REACHED);
        } else {
            self.add(id, Mark::BODY_NEEDED);
            self.note_block_start(id, address);
        }
    }

    /// Execution may arrive at `address` in the old body, so no jump may cover it.
    #[inline]
    pub(super) fn note_block_start(&self, id: FunctionId, address: u64) {
        let offset = address - self.input.functions[id].address;
        if offset < self.input.isa.forwarder_zone() {
            let isa = self.input.isa;
            let forwarder = isa.decoder.target_marker_size(self.input.code(id));
            if (forwarder + 1..forwarder + isa.forwarder_size).contains(&offset) {
                self.add(id, Mark::ENTRY_KEPT);
            }
        }
    }

    /// Holds whatever the bytes of `range` might refer to, as they are not understood.
    pub(super) fn hold_possible_targets(&self, range: Range<u64>) {
        self.input.isa.decoder.possible_references(
            self.input.file.bytes_in(range.clone()),
            range.start,
            &mut |usage, target| match usage {
                FieldUse::Branch if range.contains(&target) => {}
                FieldUse::Branch => self.reach(target),
                FieldUse::Operand => self.hold(target),
            },
        );
    }
}
