//! Runs forwards from one source, breadth first, into callees and back out of them.

use std::collections::VecDeque;

use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};
use smallvec::smallvec;

use super::callees::Callee;
use super::facts::{
    AccessPath, AddressOrigin, AddressUse, Drift, FIELD_OFFSETS, FollowedAddress, UseKind,
    WalkFact, WalkFacts,
};
use super::transfer::TransferFunction;
use super::{AddressAnalysis, WalkSource};
use crate::analysis::FunctionShape;
use crate::ir::{FunctionId, Memory, MicroOp, Register, Scalar, SiteKind};
use crate::isa::Lowerer;

/// How many calls deep a walk goes.
const CALL_DEPTH: u8 = 8;
/// A number that is not even the address of an instruction is followed only this far.
const DOUBTFUL_BUDGET: usize = 48;
/// The stack slots that may be arguments, by their offsets from the stack pointer.
const STACK_ARGUMENTS: std::ops::Range<i32> = 0..24;

/// A call that the walk has gone into. `None` stands for the function of the source.
type CallContext = Option<u32>;

struct EnteredCall {
    returns_to: u64,
    caller: CallContext,
    depth: u8,
}

/// A place to go on from.
struct PendingPath {
    address: u64,
    call: CallContext,
    facts: WalkFacts,
}

pub(super) struct AddressWalker<'a> {
    lowerer: Box<dyn Lowerer>,
    state: WalkState<'a>,
}

struct WalkState<'a> {
    transfer: TransferFunction<'a>,
    installers: &'a HashSet<FunctionId>,
    pending: VecDeque<PendingPath>,
    /// The value with which each fact first came to each place.
    visited: HashMap<(u64, CallContext, Register, AccessPath, AddressOrigin), FollowedAddress>,
    calls: Vec<EnteredCall>,
    budget: usize,
    depth_limit: u8,
    /// Large-model code calls everything through a register, so there the walk cannot tell which
    /// calls return, and would run on into unrelated code.
    is_in_large_model: bool,
}

impl<'a> AddressWalker<'a> {
    pub(super) fn new(
        analysis: &'a AddressAnalysis<'a>,
        installers: &'a HashSet<FunctionId>,
    ) -> Self {
        Self {
            lowerer: analysis.input.isa.semantics.lowerer(),
            state: WalkState {
                transfer: TransferFunction::new(analysis),
                installers,
                pending: VecDeque::new(),
                visited: HashMap::new(),
                calls: Vec::new(),
                budget: 0,
                depth_limit: 0,
                is_in_large_model: false,
            },
        }
    }

    pub(super) fn take_uses(&mut self) -> Vec<AddressUse> {
        std::mem::take(&mut self.state.transfer.uses)
    }

    /// `budget` is the number of instructions that it may visit.
    pub(super) fn walk(&mut self, source: &WalkSource, budget: usize) {
        let (analysis, walk) = (self.state.transfer.analysis, &mut self.state);
        (walk.budget, walk.depth_limit) = match source.fact.value.origin {
            AddressOrigin::Code(address)
                if analysis.is_doubtful(address) && !analysis.starts_instruction(address) =>
            {
                (DOUBTFUL_BUDGET, 0)
            }
            _ => (budget, CALL_DEPTH),
        };
        walk.transfer.source = source.address;
        walk.is_in_large_model = source.fact.value.drift == Drift::AwaitsBase;
        walk.pending.clear();
        walk.visited.clear();
        walk.calls.clear();
        let mut next = Some(PendingPath {
            address: source.address,
            call: None,
            facts: smallvec![source.fact],
        });
        while let Some(path) = next.filter(|_| walk.budget > 0) {
            walk.run(&mut *self.lowerer, path);
            next = walk.pending.pop_front();
        }
    }
}

impl WalkState<'_> {
    /// Follows straight-line code, and queues the ways on from its end.
    fn run(&mut self, lowerer: &mut dyn Lowerer, path: PendingPath) {
        let abi = &self.transfer.analysis.input.isa.abi;
        let PendingPath {
            address,
            call,
            mut facts,
        } = path;
        let analysis = self.transfer.analysis;
        let Some(id) = analysis.input.functions.containing(address) else {
            return;
        };
        let code = analysis.summaries.decoded(id);
        let is_installer = self.installers.contains(&id);
        let mut lowering = lowerer.start(&code.bytes[(address - code.address) as usize..], address);
        // Whether the code so far looks like the dispatch of a switch.
        let mut reads_table = false;
        while !facts.is_empty()
            && self.budget > 0
            && let Some(instruction) = lowering.advance()
        {
            self.budget -= 1;
            let after = &code.bytes[(instruction.end - code.address) as usize..];
            self.transfer.at = instruction.address;
            let slot = match instruction.ops.first() {
                Some(MicroOp::Load { memory, .. }) if memory.is_absolute() => {
                    Some(memory.displacement)
                }
                _ => None,
            };
            if facts[0].register == Register::SPARE {
                let value = facts[0].value;
                instruction
                    .ops
                    .iter_mut()
                    .for_each(|op| substitute_source(op, value));
            }
            if is_installer {
                (facts.iter()).for_each(|it| self.transfer.report(UseKind::Installed, it.value));
            }
            for &op in instruction.ops.iter() {
                let named = |target| match target {
                    Scalar::Constant(target) => Some(target),
                    Scalar::Register(_) => slot,
                };
                match op {
                    MicroOp::Call(operand) => {
                        self.transfer.report_target(operand, &facts);
                        let target = self.transfer.callee_in(operand, named(operand));
                        self.call(target, Some(instruction.end), call, &facts);
                        let may_return = target.map(|it| analysis.callees.may_return(it));
                        if may_return.unwrap_or(!self.is_in_large_model) {
                            facts.retain(|it| {
                                it.register == abi.stack_pointer || abi.survives_calls(it.register)
                            });
                            self.queue(instruction.end, call, facts);
                        }
                        return;
                    }
                    MicroOp::Jump(operand) => {
                        self.transfer.report_target(operand, &facts);
                        return match named(operand).map(|it| analysis.callees.resolve(it)) {
                            Some(Callee::Local(target)) => self.queue(target, call, facts),
                            None if reads_table => {
                                self.queue_switch_cases(id, operand, call, facts)
                            }
                            _ => self.call(named(operand), None, call, &facts),
                        };
                    }
                    MicroOp::Branch { target, .. } => {
                        self.queue(instruction.end, call, facts.clone());
                        return self.queue(target, call, facts);
                    }
                    MicroOp::Return => return self.return_from(id, call, facts),
                    MicroOp::Stop => return,
                    MicroOp::Load { memory, .. } => reads_table |= memory.scale > 1,
                    _ => {}
                }
                self.transfer.apply(op, after, &mut facts);
            }
            facts.retain(|it| it.register != Register::SPARE);
        }
    }

    /// Goes on from `address` with the facts that are new there. A value that comes back with
    /// another offset is advanced by a loop.
    fn queue(&mut self, address: u64, call: CallContext, mut facts: WalkFacts) {
        facts.retain(|fact| {
            let key = (address, call, fact.register, fact.path, fact.value.origin);
            match self.visited.entry(key) {
                _ if fact.register == Register::SPARE => false,
                Entry::Occupied(it) if *it.get() == fact.value => false,
                Entry::Occupied(it) if it.get().drift == Drift::Unknown => false,
                Entry::Occupied(mut it) => {
                    it.get_mut().drift = Drift::Unknown;
                    fact.value = *it.get();
                    true
                }
                Entry::Vacant(it) => {
                    it.insert(fact.value);
                    true
                }
            }
        });
        if !facts.is_empty() {
            self.pending.push_back(PendingPath {
                address,
                call,
                facts,
            });
        }
    }

    /// Hands the arguments among `facts` to a callee. A tail call has no `returns_to`.
    fn call(
        &mut self,
        target: Option<u64>,
        returns_to: Option<u64>,
        caller: CallContext,
        facts: &WalkFacts,
    ) {
        let abi = &self.transfer.analysis.input.isa.abi;
        let callees = &self.transfer.analysis.callees;
        let callee = target.map_or(Callee::Unknown, |it| callees.resolve(it));
        let depth = caller.map_or(0, |it| self.calls[it as usize].depth) + 1;
        let (Callee::Local(entry), Some(returns_to), true) =
            (callee, returns_to, depth <= self.depth_limit)
        else {
            return self.transfer.pass_to_opaque_callee(callee, facts);
        };
        let argument = |fact: &WalkFact| match fact.path.first {
            Some(offset) if fact.register == abi.stack_pointer => {
                let mut slot = *fact;
                slot.path.first = Some(offset.checked_add(abi.return_address_size)?);
                STACK_ARGUMENTS.contains(&offset).then_some(slot)
            }
            offset => (abi.arguments.contains(&fact.register)
                && offset.is_none_or(|it| FIELD_OFFSETS.contains(&it)))
            .then_some(*fact),
        };
        let arguments: WalkFacts = facts.iter().filter_map(argument).collect();
        if !arguments.is_empty() {
            self.calls.push(EnteredCall {
                returns_to,
                caller,
                depth,
            });
            self.queue(entry, Some(self.calls.len() as u32 - 1), arguments);
        }
    }

    fn return_from(&mut self, id: FunctionId, call: CallContext, mut facts: WalkFacts) {
        let abi = &self.transfer.analysis.input.isa.abi;
        for fact in &facts {
            if fact.register == abi.stack_pointer && fact.path == AccessPath::at(0) {
                self.transfer.report(UseKind::Entered, fact.value);
            } else if fact.register == abi.return_value
                && fact.path == AccessPath::DIRECT
                && call.is_none()
            {
                self.transfer.report(UseKind::ReturnedBy(id), fact.value);
            }
        }
        if let Some(call) = call {
            // The caller's own path carries what the callee must preserve.
            facts.retain(|it| it.register != abi.stack_pointer && !abi.survives_calls(it.register));
            let EnteredCall {
                returns_to, caller, ..
            } = self.calls[call as usize];
            self.queue(returns_to, caller, facts);
        }
    }

    /// Tables are not known yet, so a switch may lead to whatever no instruction runs into.
    fn queue_switch_cases(
        &mut self,
        id: FunctionId,
        target: Scalar,
        call: CallContext,
        mut facts: WalkFacts,
    ) {
        let summaries = self.transfer.analysis.summaries;
        let (shape, code) = (summaries.shape(id), summaries.decoded(id));
        // Where the jump takes a value of ours, it is a tail call or a computed goto, and no switch.
        let is_switch = shape.contains(FunctionShape::HAS_ORPHANS)
            && !shape.contains(FunctionShape::IRREGULAR)
            && facts
                .iter()
                .all(|it| Scalar::Register(it.register) != target);
        facts.retain(|it| {
            is_switch
                && !matches!(it.value.origin, AddressOrigin::Code(label) if code.contains(label))
        });
        let barriers = code.sites.iter().enumerate().filter(|it| it.1.is_barrier());
        for (index, barrier) in barriers.take(if facts.is_empty() { 0 } else { self.budget / 4 }) {
            let padding = code.sites.get(index + 1);
            let padding =
                padding.filter(|it| it.kind == SiteKind::Padding && it.offset == barrier.end());
            let case = code.address + u64::from(padding.unwrap_or(barrier).end());
            if code.contains(case) {
                self.budget -= 1;
                self.queue(case, call, facts.clone());
            }
        }
    }
}

/// Makes `op` take the source's constant from the spare register, which holds `value`.
fn substitute_source(op: &mut MicroOp, value: FollowedAddress) {
    let (AddressOrigin::Code(constant) | AddressOrigin::Table(constant)) = value.origin else {
        return;
    };
    let is_constant = |number| number == constant || value.drift == Drift::AwaitsBase;
    match op {
        MicroOp::Copy { from, .. }
        | MicroOp::Store { from, .. }
        | MicroOp::Add { from, .. }
        | MicroOp::Subtract { from, .. }
        | MicroOp::Compare { right: from, .. }
            if matches!(*from, Scalar::Constant(number) if is_constant(number)) =>
        {
            *from = Scalar::Register(Register::SPARE)
        }
        MicroOp::Load { memory, .. }
        | MicroOp::Store { memory, .. }
        | MicroOp::Access { memory, .. }
        | MicroOp::Address { memory, .. }
            // The second word of a vector lies eight bytes on.
            if matches!(memory.displacement.wrapping_sub(constant), 0 | 8) =>
        {
            *memory = Memory {
                base: Some(Register::SPARE),
                index: memory.index.or(memory.base),
                displacement: memory.displacement - constant,
                ..*memory
            }
        }
        _ => {}
    }
}
