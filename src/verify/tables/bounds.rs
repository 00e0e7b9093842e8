//! Proves that a load from a jump table stays within the table's copy.
//!
//! The code that leads to the load is run forwards on symbols, each a number for an unknown value, so
//! that a comparison of one copy of a value bounds them all. If that shows no bound, the path is
//! extended backwards along every edge in turn, and each longer path must show one.

use smallvec::SmallVec;

use super::flow::InstructionGraph;
use crate::verify::isa::model::{
    ALL_FLAGS, InstructionModel, ModelAddress, ModelOperand, ModelOperation, REGISTER_LIMIT,
    largest_of_width,
};
use crate::verify::isa::{CheckedCpu, CheckedInstruction, ControlEffect};
use crate::verify::read::claims::ClaimedEntry;

/// How often one path may be extended, and how many paths are tried for one load.
const EXTENSION_LIMIT: u32 = 10;
const PATH_LIMIT: u32 = 512;

/// The greatest value that the register `index` times `scale` can have at the instruction at `load`.
/// The search ends at the first bound that is no more than `wanted`. `None` if some path shows none.
pub(super) fn greatest_offset<C: CheckedCpu>(
    graph: &InstructionGraph<C>,
    load: u64,
    (index, scale): (u8, u8),
    wanted: u64,
) -> Option<u64> {
    let (mut path, mut pending) = (Vec::new(), vec![(0, load, 0)]);
    let mut worst = 0;
    for _ in 0..PATH_LIMIT {
        let Some((length, mut first, extensions)) = pending.pop() else {
            return Some(worst);
        };
        // `path` runs backwards from the load. Extend it up to a join, or just past a branch.
        path.truncate(length);
        let is_entry = |address| graph.is_entered(address, ClaimedEntry::QUEUED);
        let earlier = loop {
            path.push(first);
            let earlier: SmallVec<[u64; 4]> = graph.predecessors(first).collect();
            match earlier[..] {
                [only]
                    if !is_entry(first)
                        && graph.instruction(only).control() != ControlEffect::Branch =>
                {
                    first = only
                }
                _ => break earlier,
            }
        };
        let offset = SymbolState::run(graph, &path)
            .greatest(index)
            .saturating_mul(scale.into());
        if offset <= wanted {
            worst = worst.max(offset);
        } else if extensions == EXTENSION_LIMIT || is_entry(first) {
            return None;
        } else {
            pending.extend(
                earlier
                    .into_iter()
                    .map(|it| (path.len(), it, extensions + 1)),
            );
        }
    }
    None
}

/// The low `width` bytes of the unknown value with the number `value`, times `scale`.
#[derive(Clone, Copy)]
struct ScaledSymbol {
    value: u32,
    width: u8,
    scale: u8,
}

struct SymbolState {
    registers: [ScaledSymbol; REGISTER_LIMIT],
    values: u32,
    /// The places whose contents are known, each with its width. A store to another forgets them.
    memory: Vec<(ModelAddress, u8, ScaledSymbol)>,
    limits: Vec<(ScaledSymbol, u64)>,
    /// The symbol and the constant whose comparison the flags describe.
    comparison: Option<(ScaledSymbol, u64)>,
}

impl SymbolState {
    /// Runs the instructions of `path` from its last to the one before its first.
    fn run<C: CheckedCpu>(graph: &InstructionGraph<C>, path: &[u64]) -> Self {
        let mut state = Self {
            registers: std::array::from_fn(|it| whole(it as u32)),
            values: REGISTER_LIMIT as u32,
            memory: Vec::new(),
            limits: Vec::new(),
            comparison: None,
        };
        for &[next, address] in path.array_windows().rev() {
            let instruction = graph.instruction(address);
            let mut model = instruction.model(address);
            match instruction.control() {
                ControlEffect::Call | ControlEffect::IndirectCall => model.writes = !0,
                ControlEffect::Branch
                    if instruction.target(address) != address + instruction.length() =>
                {
                    let is_taken = instruction.target(address) == next;
                    let holds = |test| instruction.test().agreement(test) == Some(is_taken);
                    state
                        .limits
                        .extend(state.comparison.and_then(|(symbol, limit)| match () {
                            _ if holds(C::BELOW) => Some((symbol, limit.saturating_sub(1))),
                            _ => {
                                (holds(C::NOT_ABOVE) || holds(C::EQUAL)).then_some((symbol, limit))
                            }
                        }));
                }
                _ => {}
            }
            state.execute(&model);
        }
        state
    }

    fn fresh(&mut self, greatest: u64) -> ScaledSymbol {
        self.values += 1;
        let width = if greatest <= u32::MAX.into() { 4 } else { 8 };
        let symbol = ScaledSymbol {
            width,
            ..whole(self.values)
        };
        self.limits
            .extend((greatest < largest_of_width(width)).then_some((symbol, greatest)));
        symbol
    }

    fn read(&mut self, operand: ModelOperand, width: u8) -> ScaledSymbol {
        let symbol = match operand {
            ModelOperand::Register(number) => self.registers[usize::from(number)],
            ModelOperand::Constant(value) => self.fresh(value & largest_of_width(width)),
            ModelOperand::Memory(address) => {
                let known = self
                    .memory
                    .iter()
                    .find(|it| it.0 == address && it.1 >= width);
                known.map(|it| it.2).unwrap_or_else(|| {
                    let symbol = self.fresh(u64::MAX);
                    self.memory.push((address, width, symbol));
                    symbol
                })
            }
        };
        // The low bytes of a product are unknown, as it may overflow them.
        let symbol = if symbol.scale == 1 || width == 8 {
            symbol
        } else {
            self.fresh(u64::MAX)
        };
        ScaledSymbol {
            width: symbol.width.min(width),
            ..symbol
        }
    }

    fn execute(&mut self, model: &InstructionModel) {
        let (mut result, mut comparison, mut stored) = (None, None, None);
        match model.operation {
            ModelOperation::Move {
                to,
                from,
                width,
                signed_to,
            } => {
                let symbol = self.read(from, width);
                let is_kept =
                    signed_to == width || self.limit(symbol) <= largest_of_width(width) / 2;
                result = Some((
                    to,
                    if is_kept {
                        symbol
                    } else {
                        self.fresh(largest_of_width(signed_to))
                    },
                ));
            }
            ModelOperation::Store { to, from, width } => {
                stored = Some((to, width, self.read(from, width)))
            }
            ModelOperation::Address {
                to,
                of:
                    ModelAddress {
                        base: None,
                        index: Some(index),
                        scale,
                        displacement: 0,
                        ..
                    },
            } => {
                let symbol = self.registers[usize::from(index)];
                result = (symbol.scale == 1).then_some((to, ScaledSymbol { scale, ..symbol }));
            }
            ModelOperation::Mask { to, mask } => result = Some((to, self.fresh(mask))),
            ModelOperation::Compare {
                left,
                right: ModelOperand::Constant(limit),
                width,
            } => {
                comparison = Some((self.read(left, width), limit & largest_of_width(width)));
            }
            ModelOperation::Subtract { to, from, width } => {
                if let ModelOperand::Constant(limit) = from {
                    let symbol = self.read(ModelOperand::Register(to), width);
                    comparison = Some((symbol, limit & largest_of_width(width)));
                }
                result = Some((to, self.fresh(largest_of_width(width))));
            }
            ModelOperation::Add {
                to: ModelOperand::Register(to),
                width,
                ..
            } => {
                result = Some((to, self.fresh(largest_of_width(width))));
            }
            _ => {}
        }
        if model.writes & ALL_FLAGS != 0 {
            self.comparison = comparison.filter(|it| it.0.scale == 1);
        }
        if model.may_store {
            self.memory
                .retain(|it| stored.is_some_and(|new| lie_apart((it.0, it.1), (new.0, new.1))));
            self.memory.extend(stored);
        }
        self.memory
            .retain(|it| it.0.registers() & model.writes == 0);
        for number in (0..REGISTER_LIMIT).filter(|it| model.writes >> it & 1 == 1) {
            self.registers[number] = match result {
                Some((to, symbol)) if usize::from(to) == number => symbol,
                _ => self.fresh(u64::MAX),
            };
        }
    }

    /// The greatest value of `symbol` before it is scaled. A limit on more bytes of a value also holds
    /// for fewer.
    fn limit(&self, symbol: ScaledSymbol) -> u64 {
        let limits = self
            .limits
            .iter()
            .filter(|it| it.0.value == symbol.value && it.0.width >= symbol.width);
        limits.fold(largest_of_width(symbol.width), |least, it| least.min(it.1))
    }

    fn greatest(&self, register: u8) -> u64 {
        let symbol = self.registers[usize::from(register)];
        self.limit(symbol).saturating_mul(symbol.scale.into())
    }
}

fn whole(value: u32) -> ScaledSymbol {
    ScaledSymbol {
        value,
        width: 8,
        scale: 1,
    }
}

/// Whether two places, each with its width, surely do not overlap.
fn lie_apart(
    (first, first_width): (ModelAddress, u8),
    (second, second_width): (ModelAddress, u8),
) -> bool {
    let distance = second.displacement.wrapping_sub(first.displacement) as i64;
    first
        == ModelAddress {
            displacement: first.displacement,
            ..second
        }
        && (distance >= first_width.into() || distance <= -i64::from(second_width))
}
