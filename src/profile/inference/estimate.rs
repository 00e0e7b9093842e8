//! Fits real-valued flows to the samples.
//!
//! A path weighs the product of its arcs' priors and of a tilt for each of its nodes. A node's flow
//! is then the weight of the paths that reach it times that of the paths that go on from it. A
//! backward sweep finds the latter; a forward sweep finds the former, and sets each tilt to balance
//! the prior against the Poisson likelihood of the node's samples. Weights are kept as logarithms,
//! since they span more than a float does in long functions.

use super::graph::{FlowGraph, Groups, Node};

const SWEEPS: usize = 6;
/// The share of a new tilt that is applied. The nodes of one path would otherwise overshoot.
const STEP: f64 = 0.5;
/// How far one sample, found or missing, moves the logarithm of a node's weight.
const TRUST: f64 = 2.0;
/// Stalls spread samples unevenly, so those that a node is expected to have beyond about this many
/// say little more about its count.
const SATURATION: f64 = 2.0;
/// A node that has no sample at all, where it should have had more than this many, is less likely
/// in proportion.
const SURPRISE: f64 = 10.0;
/// An interrupt seldom names the first instruction of a block.
const UNSEEN_COST: f64 = 1.0;
/// The logarithm of zero, finite so that differences stay numbers.
const NEVER: f64 = -1e9;

/// Flows in samples per instruction. They are only nearly conserved.
pub(super) struct Estimate {
    pub(super) entries: Vec<f64>,
    pub(super) exits: Vec<f64>,
    pub(super) arcs: Vec<f64>,
}

fn log(weight: f64) -> f64 {
    if weight > 0.0 { weight.ln() } else { NEVER }
}

/// Adds two weights that are given as logarithms.
fn add(a: f64, b: f64) -> f64 {
    let (high, gap) = (a.max(b), (a - b).abs());
    if gap > 12.0 {
        high
    } else {
        high + f64::from((1.0 + (-gap as f32).exp()).ln())
    }
}

#[derive(Clone, Copy)]
struct State {
    entry: f64,
    exit: f64,
    tilt: f64,
    /// The weight of the paths up to this node, with its tilt.
    reaching: f64,
    /// The weight of the paths after it.
    onward: f64,
    flow: f64,
}

struct Fit<'a> {
    graph: &'a FlowGraph,
    incoming: Groups,
    priors: Vec<f64>,
    states: Vec<State>,
    /// The weight that every path starts with.
    level: f64,
}

pub(super) fn estimate(graph: &FlowGraph) -> Estimate {
    let state = |node: &Node| State {
        entry: log(node.entry),
        exit: log(node.exit),
        tilt: 0.0,
        reaching: NEVER,
        onward: 0.0,
        flow: 0.0,
    };
    let mut fit = Fit {
        graph,
        incoming: graph.incoming(),
        priors: graph.arcs.iter().map(|arc| log(arc.prior)).collect(),
        states: graph.nodes.iter().map(state).collect(),
        level: 0.0,
    };
    fit.sweep_backward();
    fit.sweep_forward(false);
    fit.match_total();
    for _ in 0..SWEEPS {
        fit.sweep_forward(true);
        fit.sweep_backward();
        fit.match_total();
    }
    fit.flows()
}

impl Fit<'_> {
    fn sweep_backward(&mut self) {
        for (index, node) in self.graph.nodes.iter().enumerate().rev() {
            let through = |arc: usize| {
                let next = &self.states[self.graph.arcs[arc].to];
                self.priors[arc] + next.tilt + next.onward
            };
            self.states[index].onward = node
                .arcs
                .clone()
                .map(through)
                .fold(self.states[index].exit, add);
        }
    }

    fn sweep_forward(&mut self, retilt: bool) {
        for (index, node) in self.graph.nodes.iter().enumerate() {
            let mut state = self.states[index];
            let mut arriving = self.level + state.entry;
            let mut nearby = state.flow;
            for &arc in self.incoming.get(index) {
                let previous = &self.states[self.graph.arcs[arc].from];
                arriving = add(arriving, previous.reaching + self.priors[arc]);
                nearby = nearby.max(previous.flow);
            }
            if retilt {
                let tilt = tilt(node, arriving + state.onward, nearby);
                state.tilt += STEP * (tilt - state.tilt);
            }
            state.reaching = arriving + state.tilt;
            self.states[index] = state;
        }
    }

    /// Scales all flows so that they would yield as many samples as were taken.
    fn match_total(&mut self) {
        let highest = self
            .states
            .iter()
            .map(|state| state.reaching + state.onward)
            .fold(f64::MIN, f64::max);
        let (mut taken, mut expected) = (0.0, 0.0);
        for (node, state) in self.graph.nodes.iter().zip(&mut self.states) {
            state.flow = (state.reaching + state.onward - highest).exp();
            taken += node.samples;
            expected += state.flow * node.cost;
        }
        let factor = taken / expected;
        let shift = factor.ln() - highest;
        self.level += shift;
        for state in &mut self.states {
            state.reaching += shift;
            state.flow *= factor;
        }
    }

    fn flows(&self) -> Estimate {
        let arcs = self
            .graph
            .arcs
            .iter()
            .zip(&self.priors)
            .map(|(arc, prior)| {
                let (from, to) = (&self.states[arc.from], &self.states[arc.to]);
                from.flow * (prior + to.tilt + to.onward - from.onward).exp().min(1.0)
            });
        let share = |state: &State, part: f64| state.flow * part.exp().min(1.0);
        Estimate {
            entries: self
                .states
                .iter()
                .map(|state| {
                    share(
                        state,
                        self.level + state.entry + state.tilt - state.reaching,
                    )
                })
                .collect(),
            exits: self
                .states
                .iter()
                .map(|state| share(state, state.exit - state.onward))
                .collect(),
            arcs: arcs.collect(),
        }
    }
}

/// Solves `tilt = trust * (samples / flow - cost)`, where `flow` is `exp(untilted + tilt)`.
///
/// `nearby` is the flow that could pass through the node. A lack of samples counts against a node
/// only as far as that flow would have left some.
fn tilt(node: &Node, untilted: f64, nearby: f64) -> f64 {
    let rate = nearby.max(node.samples / node.cost);
    let trust = TRUST * rate / (1.0 + rate * node.cost / SATURATION);
    let penalty = trust * node.cost;
    if node.samples == 0.0 {
        let visible = (node.cost - UNSEEN_COST).max(0.0);
        return -penalty * visible / node.cost - (nearby * visible / SURPRISE).ln_1p();
    }
    let pull = (trust * node.samples).ln() - untilted;
    // Winitzki's approximation of Lambert's W, at exp(pull + penalty).
    let soft = add(pull + penalty, 0.0).max(1e-5);
    let omega = soft * (1.0 - soft.ln_1p() / (2.0 + soft));
    if omega < 1.0 {
        omega - penalty
    } else {
        pull - omega.ln()
    }
}
