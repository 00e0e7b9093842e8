//! Works out what an indirect jump may lead to, by tracing its operand backwards.
//!
//! The answer lists what was found on some path. Paths that cannot happen, such as those through
//! a call that never returns, add values; none of the decisions made from it needs their absence.

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;
use hashbrown::{HashMap, HashSet};
use smallvec::{SmallVec, smallvec};

use crate::ir::{Body, Exit, Memory, Operand, Operation, Roles, Step};
use crate::x86::{self, StepDecoder};

/// The longest chain of instructions that a value is traced through, whole copies aside.
const DEPTH_LIMIT: u8 = 8;
/// The longest that makes a table's address: large-model code adds three constants.
const BASE_DEPTH: u8 = 3;
/// Values kept for one operand. Each case of an interpreter may load the target of one shared jump.
const VALUE_LIMIT: usize = 512;
/// So many values are searched faster than they are hashed.
const FEW_VALUES: usize = 16;
/// Blocks visited for all jumps of a unit, per block of it.
const VISITS_PER_BLOCK: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    /// A number, and the address of the instruction that holds it, if only one does.
    Constant(u64, Option<u64>),
    /// An entry of the table at this address.
    Entry(TableRead),
    /// An entry of a table, plus the table's own address, which `origin` supplies.
    Relative {
        read: TableRead,
        origin: Option<u64>,
        added_at: u64,
    },
    /// Loaded or received as it is.
    Opaque,
    /// The result of other arithmetic.
    Computed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TableRead {
    pub(super) table: u64,
    /// The instruction that holds the table's address.
    pub(super) origin: Option<u64>,
    pub(super) loaded_at: u64,
    pub(super) width: u8,
    pub(super) signed: bool,
}

pub(super) type Values = SmallVec<[Value; 4]>;

/// Just before a step of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Point {
    block: u32,
    step: u32,
}

type Points = SmallVec<[Point; 8]>;

pub(super) struct Tracer<'a> {
    arena: &'a Bump,
    pub(super) body: &'a Body<'a>,
    decoder: &'a mut StepDecoder,
    steps: &'a mut [Option<&'a [Step]>],
    /// Each block's predecessors, as a range of `edges`. An extra node stands between the
    /// indirect jumps and the blocks that they may reach.
    first_edge: &'a [u32],
    edges: &'a [u32],
    visited: &'a mut [u32],
    search: u32,
    /// What each step produces, and the least depth at which that was asked.
    results: HashMap<Point, (u8, Values)>,
    pub(super) budget: usize,
}

impl<'a> Tracer<'a> {
    pub(super) fn new(arena: &'a Bump, body: &'a Body<'a>, decoder: &'a mut StepDecoder) -> Self {
        let hub = body.blocks.len() as u32;
        let each_edge = |visit: &mut dyn FnMut(u32, u32)| {
            for (index, block) in (0..).zip(body.blocks.iter()) {
                block
                    .successors()
                    .for_each(|successor| visit(index, successor));
                if block.exit == Exit::Indirect {
                    visit(index, hub);
                }
                let is_by_address = block
                    .roles
                    .intersects(Roles::LABEL | Roles::TABLE_TARGET | Roles::LANDING_PAD);
                if is_by_address || (!block.is_live() && block.size > 0) {
                    visit(hub, index);
                }
            }
        };
        let first_edge = arena.alloc_slice_fill_copy(hub as usize + 2, 0u32);
        each_edge(&mut |_, to| first_edge[to as usize] += 1);
        let mut total = 0;
        for count in first_edge.iter_mut() {
            total += *count;
            *count = total;
        }
        let edges = arena.alloc_slice_fill_copy(total as usize, 0);
        each_edge(&mut |from, to| {
            first_edge[to as usize] -= 1;
            edges[first_edge[to as usize] as usize] = from;
        });
        Self {
            arena,
            body,
            decoder,
            steps: arena.alloc_slice_fill_copy(hub as usize, None),
            first_edge,
            edges,
            visited: arena.alloc_slice_fill_copy(hub as usize + 1, 0),
            search: 0,
            results: HashMap::new(),
            budget: 10_000 + VISITS_PER_BLOCK * hub as usize,
        }
    }

    /// What the indirect jump that ends `block` may lead to.
    pub(super) fn jump_targets(&mut self, block: u32) -> Values {
        let steps = self.steps(block);
        match steps.last() {
            Some(&Step {
                operation: Operation::Jump(operand),
                ..
            }) => self.read(
                operand,
                8,
                false,
                Point {
                    block,
                    step: steps.len() as u32 - 1,
                },
                0,
            ),
            _ => smallvec![Value::Computed],
        }
    }

    /// The largest number that is compared or masked with just before the jump that ends `block`.
    pub(super) fn nearby_limit(&mut self, block: u32) -> u64 {
        let predecessors = &self.edges[self.first_edge[block as usize] as usize
            ..self.first_edge[block as usize + 1] as usize];
        let limits = predecessors
            .iter()
            .take(4)
            .chain([&block])
            .filter_map(|&block| {
                self.steps(block).iter().rev().find_map(|step| {
                    if let Operation::Limit(limit) = step.operation {
                        Some(limit)
                    } else {
                        None
                    }
                })
            });
        limits
            .filter(|&limit| limit < 1 << 16)
            .max()
            .unwrap_or_default()
    }

    pub(super) fn steps(&mut self, block: u32) -> &'a [Step] {
        let Some(slot) = self.steps.get_mut(block as usize) else {
            return &[];
        };
        slot.get_or_insert_with(|| {
            let block = &self.body.blocks[block as usize];
            let mut steps = ArenaVec::with_capacity_in(block.size as usize / 3 + 1, self.arena);
            self.decoder
                .decode(self.body.bytes(block), block.address, &mut steps);
            steps.into_bump_slice()
        })
    }

    /// The steps that may have made the value in `location`, past any copies and spills, and
    /// whether some path has none. `None` once the budget is spent.
    fn sources(&mut self, location: Operand, from: Point) -> Option<(Points, bool)> {
        let (mut sources, mut is_open) = (Points::new(), false);
        let mut wanted: SmallVec<[(Operand, Point); 4]> = smallvec![(location, from)];
        let mut copies = HashSet::new();
        while let Some(&(location, _)) = wanted.first() {
            let starts = wanted.iter().filter(|it| it.0 == location).map(|it| it.1);
            let found = self.definitions(location, starts.collect(), &mut is_open)?;
            wanted.retain(|it| it.0 != location);
            for point in found {
                match whole_copy_of(&self.steps(point.block)[point.step as usize]) {
                    Some(original) => {
                        wanted.extend(copies.insert(point).then_some((original, point)))
                    }
                    None => sources.push(point),
                }
            }
        }
        Some((sources, is_open))
    }

    /// The steps that may have last changed `location` before any of the `pending` points.
    fn definitions(
        &mut self,
        location: Operand,
        mut pending: Points,
        is_open: &mut bool,
    ) -> Option<Points> {
        self.search += 1;
        let mut found = Points::new();
        while let Some(Point { block, step }) = pending.pop() {
            let steps = self.steps(block);
            if let Some(step) = steps[..steps.len().min(step as usize)]
                .iter()
                .rposition(|it| it.changes(location))
            {
                found.push(Point {
                    block,
                    step: step as u32,
                });
                continue;
            }
            self.budget = self.budget.checked_sub(1)?;
            let range = self.first_edge[block as usize] as usize
                ..self.first_edge[block as usize + 1] as usize;
            *is_open |= range.is_empty();
            for &block in &self.edges[range] {
                if std::mem::replace(&mut self.visited[block as usize], self.search) != self.search
                {
                    pending.push(Point {
                        block,
                        step: u32::MAX,
                    });
                }
            }
        }
        Some(found)
    }

    fn read(&mut self, operand: Operand, width: u8, signed: bool, at: Point, depth: u8) -> Values {
        let address = self.steps(at.block)[at.step as usize].address;
        let whole = match operand {
            Operand::Constant(value) => return smallvec![Value::Constant(value, Some(address))],
            Operand::Memory(memory) if !x86::is_stack_slot(memory) => {
                return self.load(memory, width, signed, at, depth);
            }
            location => self.held_in(location, at, depth),
        };
        let narrowed = whole.into_iter().map(|value| match value {
            _ if width == 8 => value,
            Value::Entry(read) if read.width == width => Value::Entry(TableRead { signed, ..read }),
            Value::Constant(number, _) if number < 1 << (8 * width - 1) => value,
            _ => Value::Computed,
        });
        narrowed.collect()
    }

    fn held_in(&mut self, location: Operand, at: Point, depth: u8) -> Values {
        let found = if depth < DEPTH_LIMIT {
            self.sources(location, at)
        } else {
            None
        };
        let Some((definitions, is_open)) = found else {
            return smallvec![Value::Computed];
        };
        let results =
            (definitions.into_iter()).flat_map(|it| self.remembered_result(it, depth + 1));
        distinct(is_open.then_some(Value::Opaque).into_iter().chain(results))
    }

    /// Registers are reused, so the same unrelated steps turn up in search after search.
    fn remembered_result(&mut self, at: Point, depth: u8) -> Values {
        if let Some((_, values)) = self.results.get(&at).filter(|it| it.0 <= depth) {
            return values.clone();
        }
        let values = self.result(at, depth);
        self.results.insert(at, (depth, values.clone()));
        values
    }

    fn result(&mut self, at: Point, depth: u8) -> Values {
        match self.steps(at.block)[at.step as usize].operation {
            Operation::Copy {
                from,
                width,
                signed,
                ..
            } => self.read(from, width, signed, at, depth),
            Operation::Select { to, from } => {
                let chosen = self.read(from, 8, false, at, depth);
                let kept = self.held_in(Operand::Register(to), at, depth);
                distinct(chosen.into_iter().chain(kept))
            }
            Operation::Add { left, right, .. } => {
                let address = self.steps(at.block)[at.step as usize].address;
                let (lefts, rights) = (
                    self.read(left, 8, false, at, depth),
                    self.read(right, 8, false, at, depth),
                );
                if lefts.len() * rights.len() > 8 * VALUE_LIMIT {
                    return smallvec![Value::Computed];
                }
                let sums = |&left| rights.iter().map(move |&right| sum(left, right, address));
                distinct(lefts.iter().flat_map(sums))
            }
            Operation::Compute | Operation::Limit(_) => smallvec![Value::Computed],
            Operation::Jump(_) | Operation::Call(_) | Operation::Other => smallvec![Value::Opaque],
        }
    }

    fn load(&mut self, memory: Memory, width: u8, signed: bool, at: Point, depth: u8) -> Values {
        let loaded_at = self.steps(at.block)[at.step as usize].address;
        let entry = |table, origin| {
            Value::Entry(TableRead {
                table,
                origin,
                loaded_at,
                width,
                signed,
            })
        };
        let mut values = Values::new();
        match (memory.base, memory.index) {
            (None, Some(_)) if memory.scale == width => {
                values.push(entry(memory.displacement, Some(loaded_at)))
            }
            (Some(base), Some(index))
                if memory.displacement == 0 && [1, width].contains(&memory.scale) =>
            {
                // Unoptimised code scales the index itself, and may then swap the two registers.
                for register in std::iter::once(base).chain((memory.scale == 1).then_some(index)) {
                    let depth = depth.max(DEPTH_LIMIT - BASE_DEPTH);
                    for value in self.held_in(Operand::Register(register), at, depth) {
                        if let Value::Constant(table, origin) = value {
                            values.push(entry(table, origin));
                        }
                    }
                }
            }
            _ => {}
        }
        if values.is_empty() {
            values.push(Value::Opaque);
        }
        distinct(values)
    }
}

/// The register or stack slot that `step` copies unchanged.
fn whole_copy_of(step: &Step) -> Option<Operand> {
    let Operation::Copy { from, width: 8, .. } = step.operation else {
        return None;
    };
    match from {
        Operand::Constant(_) => None,
        Operand::Memory(memory) if !x86::is_stack_slot(memory) => None,
        location => Some(location),
    }
}

/// Each of `all` once, in order. Whatever comes after the limit counts as computed.
fn distinct(all: impl IntoIterator<Item = Value>) -> Values {
    let (mut values, mut later) = (Values::new(), HashSet::new());
    for value in all {
        if values.len() == VALUE_LIMIT {
            values.extend((!values.contains(&Value::Computed)).then_some(Value::Computed));
            break;
        }
        let is_early = values.iter().take(FEW_VALUES).any(|it| *it == value);
        if !is_early && (values.len() < FEW_VALUES || later.insert(value)) {
            values.push(value);
        }
    }
    values
}

fn sum(left: Value, right: Value, added_at: u64) -> Value {
    match (left, right) {
        (Value::Constant(left, _), Value::Constant(right, _)) => {
            Value::Constant(left.wrapping_add(right), None)
        }
        (Value::Entry(read), Value::Constant(base, origin))
        | (Value::Constant(base, origin), Value::Entry(read))
            if base == read.table && (read.signed || read.width == 8) =>
        {
            Value::Relative {
                read,
                origin,
                added_at,
            }
        }
        _ => Value::Computed,
    }
}
