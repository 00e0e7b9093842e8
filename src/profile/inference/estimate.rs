//! Fits real-valued flows through a function to its samples.
//!
//! A path from an entry to an exit weighs the product of the prior probabilities of its arcs and of
//! one factor, the *tilt*, for each of its nodes. The flow of a node is the sum over all paths
//! through it, which factors as in the forward-backward algorithm for hidden Markov models:
//!
//! ```text
//! flow(node) = reaching(node) * onward(node)
//!
//! reaching(node) = tilt(node) * (level * entry(node) + sum of reaching(from) * prior(arc))
//! onward(node)   = exit(node) + sum of prior(arc) * tilt(to) * onward(to)
//! ```
//!
//! A backward sweep computes `onward`. A forward sweep computes `reaching`, and moves each tilt
//! towards the value that balances the prior against the Poisson likelihood of the node's samples.
//! An arc that closes a loop uses the value from the sweep before. The number of sweeps is fixed,
//! so the work is linear, and the flows that result are only nearly conserved.
//!
//! Weights are stored as natural logarithms, because in a long function they span more than the
//! range of a float. In the code, the products above are therefore sums, and the sums are
//! [`log_add`].

use super::graph::{IndicesByKey, InferenceGraph, InferenceNode};

/// How many times the tilts are updated.
const SWEEPS: usize = 6;
/// The share of a tilt's change that one sweep applies. The nodes of a path all correct the same
/// error, and together they would overshoot.
const DAMPING: f64 = 0.5;
/// How far one sample, found or missing, moves the logarithm of a node's weight.
const TRUST: f64 = 2.0;
/// Stalls spread samples unevenly over instructions. Once a node is expected to have about this
/// many samples, more of them say little more about its count.
const SATURATION: f64 = 2.0;
/// If a node has no sample although it should have had `n`, its weight is also divided by
/// `1 + n / SURPRISE`. Unlike the main term, this one does not saturate.
const SURPRISE: f64 = 10.0;
/// An interrupt seldom reports the first instruction of a block, so this many of a node's
/// instructions are not held against it when it has no samples.
const UNSEEN_COST: f64 = 1.0;
/// Stands for the logarithm of zero. It is finite, so that a difference of two is not NaN.
const LOG_ZERO: f64 = -1e9;

/// Flows, measured in samples per instruction. They are only nearly conserved.
pub(super) struct EstimatedFlows {
    /// For each node, the flow that enters the function there.
    pub(super) entries: Vec<f64>,
    /// For each node, the flow that leaves the function there.
    pub(super) exits: Vec<f64>,
    pub(super) arcs: Vec<f64>,
}

fn log(weight: f64) -> f64 {
    if weight > 0.0 { weight.ln() } else { LOG_ZERO }
}

/// Returns `ln(exp(a) + exp(b))`, to about five digits.
fn log_add(a: f64, b: f64) -> f64 {
    let (high, gap) = (a.max(b), (a - b).abs());
    if gap > 12.0 {
        high
    } else {
        high + f64::from((1.0 + (-gap as f32).exp()).ln())
    }
}

/// The state of the fit at one node. All fields but `flow` are logarithms.
#[derive(Clone, Copy)]
struct NodeWeights {
    entry: f64,
    exit: f64,
    tilt: f64,
    /// The weight of all paths from an entry to this node, including its own tilt.
    reaching: f64,
    /// The weight of all paths from this node to an exit, not including its own tilt.
    onward: f64,
    /// The node's flow in samples per instruction, as of the last [`PathWeightFit::match_total`].
    flow: f64,
}

struct PathWeightFit<'a> {
    graph: &'a InferenceGraph,
    incoming: IndicesByKey,
    /// The logarithm of each arc's prior probability.
    priors: Vec<f64>,
    states: Vec<NodeWeights>,
    /// The logarithm of the weight that every path starts with, which scales all flows alike.
    level: f64,
}

pub(super) fn estimate(graph: &InferenceGraph) -> EstimatedFlows {
    let state = |node: &InferenceNode| NodeWeights {
        entry: log(node.entry),
        exit: log(node.exit),
        tilt: 0.0,
        reaching: LOG_ZERO,
        onward: 0.0,
        flow: 0.0,
    };
    let mut fit = PathWeightFit {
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

impl PathWeightFit<'_> {
    /// Recomputes `onward` for every node.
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
                .fold(self.states[index].exit, log_add);
        }
    }

    /// Recomputes `reaching` for every node, and its tilt too if `updates_tilts`.
    fn sweep_forward(&mut self, updates_tilts: bool) {
        for (index, node) in self.graph.nodes.iter().enumerate() {
            let mut state = self.states[index];
            let mut arriving = self.level + state.entry;
            let mut nearby = state.flow;
            for &arc in self.incoming.get(index) {
                let previous = &self.states[self.graph.arcs[arc].from];
                arriving = log_add(arriving, previous.reaching + self.priors[arc]);
                nearby = nearby.max(previous.flow);
            }
            if updates_tilts {
                let tilt = best_tilt(node, arriving + state.onward, nearby);
                state.tilt += DAMPING * (tilt - state.tilt);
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

    /// Divides the flow of each node among its ways in and out, in proportion to their weights.
    fn flows(&self) -> EstimatedFlows {
        let arcs = self
            .graph
            .arcs
            .iter()
            .zip(&self.priors)
            .map(|(arc, prior)| {
                let (from, to) = (&self.states[arc.from], &self.states[arc.to]);
                from.flow * (prior + to.tilt + to.onward - from.onward).exp().min(1.0)
            });
        let share = |state: &NodeWeights, part: f64| state.flow * part.exp().min(1.0);
        EstimatedFlows {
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

/// Returns the logarithm of the tilt that balances the prior against the node's samples. It solves
/// `tilt = trust * (samples / flow - cost)`, where `flow` is `exp(untilted + tilt)` and the term in
/// brackets is the derivative of the Poisson log-likelihood.
///
/// `nearby` is the largest flow of the node and its predecessors, and so the flow that could pass
/// through it. A lack of samples counts against the node only as far as that flow would have left
/// some.
fn best_tilt(node: &InferenceNode, untilted: f64, nearby: f64) -> f64 {
    let rate = nearby.max(node.samples / node.cost);
    let trust = TRUST * rate / (1.0 + rate * node.cost / SATURATION);
    let penalty = trust * node.cost;
    if node.samples == 0.0 {
        let visible = (node.cost - UNSEEN_COST).max(0.0);
        return -penalty * visible / node.cost - (nearby * visible / SURPRISE).ln_1p();
    }
    // The logarithm of how strongly the samples ask for more flow than the prior gives.
    let pull = (trust * node.samples).ln() - untilted;
    // With `omega = tilt + penalty`, the equation is `omega * exp(omega) = exp(pull + penalty)`,
    // which Lambert's W function solves. This is Winitzki's approximation of W.
    let soft = log_add(pull + penalty, 0.0).max(1e-5);
    let omega = soft * (1.0 - soft.ln_1p() / (2.0 + soft));
    // Both forms are equal for the exact W. Each is used where it suffers less from the
    // approximation.
    if omega < 1.0 {
        omega - penalty
    } else {
        pull - omega.ln()
    }
}
