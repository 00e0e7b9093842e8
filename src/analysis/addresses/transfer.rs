//! What one operation does to the facts of a walk, and which uses it makes of them.

use super::AddressAnalysis;
use super::aliases::{self, RegisterAlias};
use super::callees::Callee;
use super::facts::{
    AccessPath, AddressOrigin, AddressUse, Drift, FACT_LIMIT, FIELD_OFFSETS, FollowedAddress,
    OperandSide, UseKind, WalkFact, WalkFacts,
};
use crate::ir::{Memory, MicroOp, Register, Scalar};
use crate::isa::Lowerer;

/// An address survives in four bytes, as code at a fixed address keeps it there.
const POINTER_WIDTH: u8 = 4;
/// An indexed load of a word may fetch a value that lies this far into a local array.
const ARRAY_OFFSETS: std::ops::Range<i64> = 0..64;

pub(super) struct TransferFunction<'a> {
    pub(super) analysis: &'a AddressAnalysis<'a>,
    pub(super) uses: Vec<AddressUse>,
    /// The instruction at which the walk began, and the one that it is at.
    pub(super) source: u64,
    pub(super) at: u64,
    /// The facts that the current operation makes.
    generated: WalkFacts,
    /// For looking back from a store.
    lowerer: Box<dyn Lowerer>,
}

impl<'a> TransferFunction<'a> {
    pub(super) fn new(analysis: &'a AddressAnalysis<'a>) -> Self {
        Self {
            analysis,
            uses: Vec::new(),
            source: 0,
            at: 0,
            generated: WalkFacts::new(),
            lowerer: analysis.input.isa.semantics.lowerer(),
        }
    }

    /// Records a use, unless it is harmless for such a value.
    pub(super) fn report(&mut self, kind: UseKind, value: FollowedAddress) {
        let matters = match (kind, value.origin) {
            (UseKind::Installed, origin) => !matches!(
                origin,
                AddressOrigin::Interrupted | AddressOrigin::SignalAddress
            ),
            (_, AddressOrigin::SignalAddress) => kind.side().is_some(),
            (_, AddressOrigin::Table(_)) => false,
            (UseKind::Entered | UseKind::Offset, _) => !value.is_unchanged(),
            (UseKind::Escaped, AddressOrigin::Code(address)) => {
                value.drift == Drift::Unknown || self.analysis.stored.is_boundary(address)
            }
            (UseKind::Escaped, _) => false,
            // A number that is stored or returned would be followed through the whole program.
            (_, AddressOrigin::Code(address))
                if kind.is_handover() && self.analysis.is_doubtful(address) =>
            {
                self.analysis.starts_instruction(address)
            }
            _ => true,
        };
        if matters {
            self.record(kind, value);
        }
    }

    fn record(&mut self, kind: UseKind, value: FollowedAddress) {
        let (at, source) = (self.at, self.source);
        let is_repeat =
            |last: &AddressUse| kind.is_handover() && (last.kind, last.value) == (kind, value);
        if !self.uses.last().is_some_and(is_repeat) {
            self.uses.push(AddressUse {
                at,
                kind,
                value,
                source,
            });
        }
    }

    /// A call or jump to `target`.
    pub(super) fn report_target(&mut self, target: Scalar, facts: &WalkFacts) {
        self.report_all(UseKind::Entered, target, facts);
    }

    /// The function that an indirect call most likely reaches: a constant that was just put into
    /// `operand`, or what the variable holds that it goes through or was just loaded from.
    pub(super) fn callee_in(&mut self, operand: Scalar, variable: Option<u64>) -> Option<u64> {
        let (analysis, Scalar::Register(register)) = (self.analysis, operand) else {
            return variable;
        };
        let through = |variable| {
            let held = analysis
                .stored
                .at(variable)
                .find_map(|it| it.origin.code_address());
            // Any other variable may be a slot of the GOT, which stands for its callee.
            held.unwrap_or(variable)
        };
        variable.map(through).or_else(|| {
            self.aliases_of(register).find_map(|alias| match alias {
                RegisterAlias::Constant(value) => Some(value),
                RegisterAlias::Word(memory, 0) if memory.is_absolute() => {
                    Some(through(memory.displacement))
                }
                _ => None,
            })
        })
    }

    fn aliases_of(&mut self, register: Register) -> impl Iterator<Item = RegisterAlias> + use<> {
        let abi = &self.analysis.input.isa.abi;
        let holder = self.analysis.input.functions.containing(self.at);
        let code = holder.map(|id| self.analysis.summaries.decoded(id));
        let aliases =
            code.map(|code| aliases::find(abi, &mut *self.lowerer, &code, self.at, register));
        aliases.into_iter().flatten()
    }

    /// A call that the walk does not go into.
    pub(super) fn pass_to_opaque_callee(&mut self, callee: Callee, facts: &WalkFacts) {
        let abi = &self.analysis.input.isa.abi;
        for fact in facts.iter().filter(|it| it.path == AccessPath::DIRECT) {
            let Some(number) = abi.arguments.iter().position(|&it| it == fact.register) else {
                continue;
            };
            let kind = match callee {
                Callee::Accesses { writes, .. } if writes >> number & 1 != 0 => UseKind::Written(0),
                Callee::ChangesProtection if number == 0 => UseKind::Written(0),
                Callee::Accesses { reads, .. } if reads >> number & 1 != 0 => UseKind::Read(0),
                Callee::Accesses { .. } | Callee::ChangesProtection | Callee::Prints => continue,
                _ => UseKind::Escaped,
            };
            self.report(kind, fact.value);
        }
    }

    /// `after` is the code that follows the instruction.
    pub(super) fn apply(&mut self, op: MicroOp, after: &[u8], facts: &mut WalkFacts) {
        match op {
            MicroOp::Copy { to, from, width } if width >= POINTER_WIDTH => {
                self.copy(to, from, facts)
            }
            MicroOp::Select { to, from } => {
                self.copy(to, Scalar::Register(from), facts);
                self.copy(to, Scalar::Register(to), facts);
            }
            MicroOp::SignExtend { .. } => return,
            MicroOp::Load { to, memory, width } => self.load(to, memory, width, facts),
            MicroOp::Store {
                memory,
                from,
                width,
            } => self.store(memory, from, width, facts),
            MicroOp::Access {
                memory,
                width,
                writes,
            } => {
                let kind = if writes {
                    UseKind::Written(width)
                } else {
                    UseKind::Read(width)
                };
                addresses(memory, facts).for_each(|it| self.report(kind, it));
            }
            MicroOp::Address { to, memory } => self.add(to, memory, facts),
            MicroOp::Add { to, from } => self.add(to, sum(to, from), facts),
            MicroOp::Subtract {
                to,
                from: Scalar::Constant(number),
                ..
            } => {
                // Against a bound that is a constant, this is the first half of a range check.
                self.report_all(
                    UseKind::Equated(OperandSide::Left),
                    Scalar::Register(to),
                    facts,
                );
                self.add(to, sum(to, Scalar::Constant(number.wrapping_neg())), facts)
            }
            MicroOp::Subtract { to, from, .. } if from != Scalar::Register(to) => {
                self.report_all(
                    UseKind::Subtracted(OperandSide::Left),
                    Scalar::Register(to),
                    facts,
                );
                self.report_all(UseKind::Subtracted(OperandSide::Right), from, facts);
            }
            MicroOp::Mask { to, mask } if mask as u32 >> 24 != 0xff => {
                self.report_all(UseKind::Scrambled, Scalar::Register(to), facts)
            }
            MicroOp::Mask { to, .. } | MicroOp::Tag(to) => {
                for value in held_in(Scalar::Register(to), facts) {
                    self.report(UseKind::Scrambled, value);
                    let drift = value.drift.max(Drift::Rounded);
                    self.put_in(to, FollowedAddress { drift, ..value });
                }
            }
            MicroOp::Compare { left, right, width } if width >= POINTER_WIDTH => {
                self.compare(left, right, after, facts)
            }
            MicroOp::Other { read, .. } => {
                let direct = facts.iter().filter(|it| it.path == AccessPath::DIRECT);
                let used = direct.filter(|it| read & it.register.bit() != 0);
                used.for_each(|it| self.report(UseKind::Scrambled, it.value));
            }
            _ => {}
        }
        let written = op.written();
        facts.retain(|it| written & it.register.bit() == 0);
        for fact in self.generated.drain(..) {
            if facts.len() < FACT_LIMIT && !facts.contains(&fact) {
                facts.push(fact);
            }
        }
    }

    fn report_all(&mut self, kind: UseKind, operand: Scalar, facts: &WalkFacts) {
        held_in(operand, facts).for_each(|value| self.report(kind, value));
    }

    fn put_in(&mut self, register: Register, value: FollowedAddress) {
        let path = AccessPath::DIRECT;
        self.generated.push(WalkFact {
            register,
            path,
            value,
        });
    }

    fn copy(&mut self, register: Register, from: Scalar, facts: &WalkFacts) {
        let copied = facts
            .iter()
            .filter(|it| Scalar::Register(it.register) == from);
        self.generated
            .extend(copied.map(|it| WalkFact { register, ..*it }));
    }

    fn compare(&mut self, left: Register, right: Scalar, after: &[u8], facts: &WalkFacts) {
        let sides = [
            (OperandSide::Left, Scalar::Register(left)),
            (OperandSide::Right, right),
        ];
        for (side, operand) in sides {
            for value in held_in(operand, facts) {
                // Pointers are ordered against small numbers such as `SIG_IGN`. A constant that is
                // itself a code address has a walk of its own, in which it is a register.
                let is_ordered = matches!(right, Scalar::Register(_))
                    && self.analysis.input.isa.semantics.asks_for_order(after);
                let kind = if is_ordered {
                    UseKind::Ordered(side)
                } else {
                    UseKind::Equated(side)
                };
                self.report(kind, value);
            }
        }
    }

    /// `to` gets the address of `memory`.
    fn add(&mut self, to: Register, memory: Memory, facts: &WalkFacts) {
        let abi = &self.analysis.input.isa.abi;
        for value in addresses(memory, facts) {
            // Alone, this step is how a pointer to a member function is decoded.
            if value.offset != -1 || value.drift != Drift::None {
                self.report(UseKind::Offset, value);
            }
            self.put_in(to, value);
        }
        if memory.scale > 1
            && let Some(index) = memory.index
        {
            self.report_all(UseKind::Scrambled, Scalar::Register(index), facts);
        }
        let pointers = facts.iter().filter(|it| Some(it.register) == memory.base);
        for fact in pointers.filter(|_| memory.index.is_none()) {
            let offset =
                (fact.path.first).map(|it| i64::from(it).wrapping_sub(memory.displacement as i64));
            if let Some(Ok(offset)) = offset.map(i32::try_from)
                && (to == abi.stack_pointer || FIELD_OFFSETS.contains(&offset))
            {
                let mut moved = WalkFact {
                    register: to,
                    ..*fact
                };
                moved.path.first = Some(offset);
                self.generated.push(moved);
            }
        }
    }

    fn load(&mut self, to: Register, memory: Memory, width: u8, facts: &WalkFacts) {
        let abi = &self.analysis.input.isa.abi;
        let stored = &self.analysis.stored;
        for address in addresses(memory, facts) {
            let AddressOrigin::Table(table) = address.origin else {
                self.report(UseKind::Read(width), address);
                continue;
            };
            // The constant part of the address selects a field, and the rest an element.
            // Compilers also fold the lowest index into it, so that it may lie before the table.
            let is_biased = address.drift != Drift::None && address.offset < 0;
            let place =
                table.wrapping_add_signed(if is_biased { 0 } else { address.offset.into() });
            let mut values = stored.at(place).filter(|_| width == 8);
            if address.drift == Drift::None {
                values
                    .take(FACT_LIMIT)
                    .for_each(|value| self.put_in(to, value));
            } else if values.next().is_some() {
                self.put_in(to, FollowedAddress::of(AddressOrigin::AnyEntry(place)));
            }
        }
        for fact in facts.iter().filter(|it| Some(it.register) == memory.base) {
            let Some(offset) = fact.path.first else {
                continue;
            };
            let distance = i64::from(offset).wrapping_sub(memory.displacement as i64);
            let is_fetched = match memory.index {
                None => distance == 0 && width >= POINTER_WIDTH,
                Some(_) if memory.scale != 8 || width != 8 => false,
                Some(_) if fact.register == abi.stack_pointer || offset < 0 => {
                    ARRAY_OFFSETS.contains(&distance)
                }
                Some(_) => distance == 0,
            };
            if is_fetched {
                let (register, path) = (to, fact.path.loaded());
                self.generated.push(WalkFact {
                    register,
                    path,
                    ..*fact
                });
            }
        }
    }

    /// The register of `fact` is stored at `offset` from `base`, and so from each alias of `base`.
    fn keep_in_memory(&mut self, fact: &WalkFact, base: Register, offset: i64) {
        let stored = &self.analysis.stored;
        let behind = |path: AccessPath, offset: i64| path.behind(offset.try_into().ok()?);
        for alias in self
            .aliases_of(base)
            .chain([RegisterAlias::Register(base, 0)])
        {
            let (holder, variable) = match alias {
                RegisterAlias::Register(register, shift) => (
                    behind(fact.path, offset.wrapping_add(shift)).map(|path| (register, path)),
                    None,
                ),
                RegisterAlias::Word(
                    Memory {
                        base: Some(register),
                        displacement,
                        ..
                    },
                    shift,
                ) => {
                    let path = behind(fact.path, offset.wrapping_add(shift));
                    let path = path.and_then(|path| behind(path, displacement as i64));
                    (path.map(|path| (register, path)), None)
                }
                RegisterAlias::Word(slot, shift) => {
                    let variable = stored.variable_behind(slot.displacement);
                    // Readers will find the variable through the same slot of the GOT.
                    let table = variable.map(|it| FollowedAddress::of(AddressOrigin::Table(it)));
                    if let Some(table) = table {
                        self.record(UseKind::StoredAt(slot.displacement), table);
                    }
                    (None, variable.map(|it| it.wrapping_add_signed(shift)))
                }
                RegisterAlias::Constant(address) => (None, Some(address)),
            };
            self.generated
                .extend(holder.map(|(register, path)| WalkFact {
                    register,
                    path,
                    ..*fact
                }));
            if let Some(variable) = variable.filter(|_| fact.path == AccessPath::DIRECT) {
                self.report(
                    UseKind::StoredAt(variable.wrapping_add_signed(offset)),
                    fact.value,
                );
            }
        }
    }

    /// The register of `fact` is stored in `variable`. If it points to an object that holds the
    /// value, as the head of a list does, that object gets a made-up address, to be found as a table is.
    fn keep_behind_variable(&mut self, fact: &WalkFact, variable: u64) {
        if let Some(offset) = fact
            .path
            .first
            .filter(|_| fact.path.loaded() == AccessPath::DIRECT)
        {
            let object = 1 << 63 | variable << 12;
            self.record(
                UseKind::StoredAt(variable),
                FollowedAddress::of(AddressOrigin::Table(object)),
            );
            self.report(
                UseKind::StoredAt(object.wrapping_add_signed(offset.into())),
                fact.value,
            );
        }
    }

    fn store(&mut self, memory: Memory, from: Scalar, width: u8, facts: &mut WalkFacts) {
        let abi = &self.analysis.input.isa.abi;
        let mut variable = memory.base.is_none().then_some(memory.displacement);
        for address in addresses(memory, facts) {
            match address.origin {
                AddressOrigin::Table(table) => {
                    variable = Some(table.wrapping_add_signed(address.offset.into()))
                }
                _ => self.report(UseKind::Written(width), address),
            }
        }
        let cell = memory.base.filter(|_| memory.index.is_none());
        let cell = cell.zip(i32::try_from(memory.displacement as i64).ok());
        let is_on_stack = abi.is_stack_slot(memory);
        let is_stored =
            |it: &WalkFact| Scalar::Register(it.register) == from && width >= POINTER_WIDTH;
        let is_table = |it: &WalkFact| matches!(it.value.origin, AddressOrigin::Table(_));
        for fact in facts.iter().filter(|it| is_stored(it)) {
            if fact.path == AccessPath::DIRECT && !is_on_stack {
                self.report(
                    variable.map_or(UseKind::Escaped, UseKind::StoredAt),
                    fact.value,
                );
            }
            if let Some(variable) = variable.filter(|_| !is_table(fact)) {
                self.keep_behind_variable(fact, variable);
            }
            if let Some((register, offset)) = cell.filter(|_| !is_table(fact)) {
                self.keep_in_memory(fact, register, offset.into());
            } else if let (Some(base), AccessPath::DIRECT) = (memory.base, fact.path)
                && !is_table(fact)
            {
                // An element of an array counts as its first, where an indexed load finds it too.
                self.keep_in_memory(fact, base, memory.displacement as i64);
            }
        }
        facts.retain(|fact| {
            let is_overwritten =
                cell.is_some() && cell == fact.path.first.map(|it| (fact.register, it));
            // A local variable lies at the stack pointer or below the frame pointer.
            let is_local = fact.register == abi.stack_pointer || (memory.displacement as i64) < 0;
            let holds_fault = fact.value.origin == AddressOrigin::Interrupted
                && fact.path.loaded() == AccessPath::DIRECT;
            if is_overwritten && holds_fault && !is_local {
                self.report(UseKind::Replaced, fact.value);
            }
            // Nearly every table whose address is stored is a vtable, whose entries are only called.
            !(is_overwritten || (is_stored(fact) && is_table(fact)))
        });
    }
}

fn held_in(operand: Scalar, facts: &WalkFacts) -> impl Iterator<Item = FollowedAddress> {
    let is_held = move |it: &&WalkFact| {
        Scalar::Register(it.register) == operand && it.path == AccessPath::DIRECT
    };
    facts.iter().filter(is_held).map(|it| it.value)
}

/// The values that the address of `memory` may have.
fn addresses(memory: Memory, facts: &WalkFacts) -> impl Iterator<Item = FollowedAddress> {
    let direct = facts.iter().filter(|it| it.path == AccessPath::DIRECT);
    direct.filter_map(move |fact| {
        let register = Some(fact.register);
        let other = match memory {
            Memory { base, index, .. } if base == register => index,
            Memory {
                base,
                index,
                scale: 1,
                ..
            } if index == register => base,
            _ => return None,
        };
        let value = fact.value.plus(memory.displacement as i64);
        if other.is_some() {
            value.plus_unknown()
        } else {
            Some(value)
        }
    })
}

/// An addition, as the address of a memory operand.
fn sum(register: Register, addend: Scalar) -> Memory {
    let (index, displacement) = match addend {
        Scalar::Register(index) => (Some(index), 0),
        Scalar::Constant(number) => (None, number),
    };
    Memory {
        base: Some(register),
        index,
        scale: 1,
        displacement,
    }
}
