//! Follows control in both files from the end of one run to the start of the next.
//!
//! A run is a range of copied instructions, and the branches that end basic blocks are not part of
//! any. The rewriter writes those anew for its layout: it inverts conditions, adds and drops jumps,
//! picks short or long forms, and inserts padding and counters. They cannot be compared byte by
//! byte, so the verifier walks through both files at once and compares where control ends up.
//!
//! ```text
//! input                output
//!     <run A>              <run A>
//!     je   L               jne  M
//!     <run B>              <run C>
//! L:  <run C>              ...
//!                      M:  jmp  N        (in another fragment, or a veneer)
//!                      N:  <run B>
//! ```
//!
//! The output goes first. It passes jumps, no-operations and counter updates until it comes to a
//! [`WalkStop`]: a run, old code, a conditional branch, a trap or some other instruction. Then the
//! input passes its own jumps and no-operations, and must come to the matching stop. Two
//! conditional branches match if they test the same condition or opposite ones, and then the walk
//! forks and follows both ways. Any other instruction must be a replacement that `replacements`
//! accepts. To match inlined code, the input's walk may go one call deep, and return.
//!
//! The invariant is that the two addresses of a [`PendingWalk`] are reached in the same program
//! state, except for a return address if the walk is inside a call. Jumps do not change that state,
//! so each instruction that the output passes must have the unwind rules of one that the input
//! passes.

use smallvec::SmallVec;

use super::FileComparison;
use super::findings::{AddressPair, CheckLog};
use super::isa::{BranchTest, CheckedCpu, FlowEffect};
use super::veneers::MISDESCRIBED_VENEER;

/// A walk that passes more jumps than this in a row is taken to be in an endless loop.
const JUMP_LIMIT: u32 = 4096;
/// The most walks that can fork from one start before they all reach a run.
const WALK_LIMIT: usize = 4096;

/// What a walk comes to after any jumps, no-operations and inserted code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WalkStop {
    Run,
    OldCode,
    Branch {
        test: BranchTest,
        taken: u64,
        next: u64,
    },
    Trap,
    EndlessLoop,
    /// Any other instruction. It matches only if it is a valid replacement.
    Other,
}

/// A pair of addresses from which both files are yet to be followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PendingWalk {
    pub(super) place: AddressPair,
    /// The conditional branch or call that led here, if any.
    pub(super) branch: Option<AddressPair>,
    /// A call that the input has made, and the output has not.
    pub(super) inside: Option<EnteredCall>,
    /// The output address that a guard has just found the operand of an indirect call to equal.
    pub(super) expected: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct EnteredCall {
    pub(super) site: u64,
    pub(super) returns_to: u64,
}

impl PendingWalk {
    pub(super) fn at(place: AddressPair) -> Self {
        Self {
            place,
            branch: None,
            inside: None,
            expected: None,
        }
    }
}

/// The address of each instruction that the output passes on the way to a stop, and how many bytes
/// inserted code has on the stack there.
type WalkedSteps = SmallVec<[(u64, i64); 8]>;

impl<C: CheckedCpu> FileComparison<'_, C> {
    /// Checks every way from `start` to the next runs. Mismatches are attributed to the input's
    /// function that holds the address `owner`.
    #[inline]
    pub(super) fn follow(&self, start: AddressPair, owner: u64, log: &mut CheckLog) {
        let mut walks: SmallVec<[PendingWalk; 8]> = SmallVec::new();
        walks.push(PendingWalk::at(start));
        let mut done = 0;
        while let Some(&from) = walks.get(done) {
            done += 1;
            for next in self.advance(from, owner, log).into_iter().flatten() {
                if !walks.contains(&next) {
                    walks.push(next);
                }
            }
            if walks.len() > WALK_LIMIT {
                return log.report(start, "too many branches in a row to verify");
            }
        }
    }

    /// Goes to the next stop in both files. Returns the walks that go on from there, which are two
    /// at a conditional branch and none at a run or a mismatch.
    fn advance(
        &self,
        walk: PendingWalk,
        owner: u64,
        log: &mut CheckLog,
    ) -> Option<SmallVec<[PendingWalk; 2]>> {
        let from = walk.place;
        let at = |output| AddressPair {
            output,
            input: owner,
        };
        let mut steps = WalkedSteps::new();
        let (stop, output) = match self.walk_output(from.output, &mut steps) {
            Ok(arrival) => arrival,
            Err((address, problem)) => {
                log.report(at(address), problem);
                return None;
            }
        };
        // A mismatch is blamed on the last step or, if there is none, on the branch that led here.
        let suspect = at(steps
            .last()
            .map_or(walk.branch.map_or(from.output, |it| it.output), |step| {
                step.0
            }));
        let mut path = SmallVec::<[u64; 8]>::new();
        let mut inside = walk.inside;
        let (old_stop, input) = self.walk_input(from.input, (stop, output), &mut inside, &mut path);
        let here = PendingWalk {
            inside,
            expected: walk.expected,
            ..PendingWalk::at(AddressPair { output, input })
        };
        let onward = match (old_stop, stop) {
            (
                WalkStop::Branch { test, taken, next },
                WalkStop::Branch {
                    test: new_test,
                    taken: new_taken,
                    next: new_next,
                },
            ) if test == new_test || test.is_opposite_of(new_test) => {
                let mut old = [taken, next];
                if test != new_test {
                    old.reverse();
                }
                let ways = [(old[0], new_taken), (old[1], new_next)];
                let branch = Some(AddressPair {
                    output,
                    input: inside.map_or(input, |call| call.site),
                });
                Some(
                    ways.map(|(input, output)| PendingWalk {
                        branch,
                        inside,
                        ..PendingWalk::at(AddressPair { output, input })
                    })
                    .into(),
                )
            }
            (WalkStop::Other, WalkStop::Other)
                if let Some(onward) = self.pass_replacement(here, log) =>
            {
                // A return or indirect jump may have replaced any jump that led to it, so it may
                // have the unwind rules of any instruction on the path, as a step may.
                steps.extend(onward.is_empty().then_some((output, 0)));
                Some(onward)
            }
            (WalkStop::Branch { .. }, WalkStop::Branch { .. }) => {
                let problem = format!("the branch tests something else than that at {input:#x}");
                log.report(suspect, problem);
                return None;
            }
            _ if old_stop == stop && stop != WalkStop::Other => None,
            _ => {
                log.report(
                    suspect,
                    format!("control goes to {output:#x}, which is not the code at {input:#x}"),
                );
                return None;
            }
        };
        if stop == WalkStop::OldCode {
            self.reach_old_code(suspect, "the jump", output, log);
        }
        log.checked.branches += steps.len() as u64;
        // A jump that directly follows a conditional branch may have the unwind rules of the
        // input's branch.
        path.extend(walk.branch.map(|branch| branch.input));
        if let Some(address) = self.first_misdescribed_step(&steps, &path) {
            let problem = format!("the unwind rules differ from those at {:#x}", from.input);
            log.report(at(address), problem);
        }
        onward
    }

    /// Walks the output to its next stop, and adds what it passes to `steps`. Returns the stop and
    /// its address, or else an address and what is wrong with the inserted code there.
    fn walk_output(
        &self,
        mut address: u64,
        steps: &mut WalkedSteps,
    ) -> Result<(WalkStop, u64), (u64, String)> {
        let (mut depth, mut jumps) = (0, 0);
        let stop = loop {
            if !self.sections.is_new_code(address, 1) {
                break WalkStop::OldCode;
            } else if self.map.run_starts.contains(address) {
                break WalkStop::Run;
            } else if jumps > JUMP_LIMIT {
                break WalkStop::EndlessLoop;
            }
            let (effect, length) = C::flow_effect(self.output.bytes_from(address), address);
            let (step, mut next) = ((address, depth), address + length);
            match effect {
                FlowEffect::Jump(target) => (next, jumps) = (target, jumps + 1),
                FlowEffect::NoOperation => {}
                FlowEffect::Call(_) | FlowEffect::CounterStep { .. }
                    if !self.sections.has_counters =>
                {
                    break WalkStop::Other;
                }
                FlowEffect::Call(target) if self.sections.injected.contains(&target) => {}
                FlowEffect::Call(veneer)
                    if self
                        .veneer_target(veneer)
                        .is_some_and(|it| self.sections.injected.contains(&it)) =>
                {
                    if !self.has_entry_rules(veneer) {
                        return Err((veneer, MISDESCRIBED_VENEER.into()));
                    }
                }
                FlowEffect::CounterStep { descent, store } => {
                    depth += descent;
                    if depth < 0 {
                        return Err((address, "inserted code pops the program's stack".into()));
                    }
                    if let Some(store) = store.filter(|&it| !self.sections.is_new_data(it)) {
                        let problem = format!("inserted code writes to {store:#x}, no counter");
                        return Err((address, problem));
                    }
                }
                FlowEffect::Branch(test, taken) => {
                    steps.push(step);
                    break WalkStop::Branch { test, taken, next };
                }
                FlowEffect::Trap => break WalkStop::Trap,
                FlowEffect::Call(_) | FlowEffect::Return | FlowEffect::Other => {
                    break WalkStop::Other;
                }
            }
            steps.push(step);
            address = next;
        };
        match steps.last() {
            Some(&(last, _)) if depth != 0 => Err((
                last,
                format!("inserted code leaves {depth} bytes on the stack"),
            )),
            _ => Ok((stop, address)),
        }
    }

    /// Walks the input past jumps and no-operations, and into and out of one call, until it meets
    /// the stop that the output came to, or an instruction that it cannot pass. `path` receives the
    /// addresses whose unwind rules hold on the way, which inside a call are those of the call
    /// site.
    fn walk_input(
        &self,
        mut address: u64,
        (wanted, output): (WalkStop, u64),
        inside: &mut Option<EnteredCall>,
        path: &mut SmallVec<[u64; 8]>,
    ) -> (WalkStop, u64) {
        let callee = match wanted {
            WalkStop::Other
                if let (FlowEffect::Call(target), _) =
                    C::flow_effect(self.output.bytes_from(output), output) =>
            {
                Some(target)
            }
            _ => None,
        };
        let callees = [callee, callee.and_then(|it| self.veneer_target(it))];
        let mut jumps = 0;
        loop {
            path.push(inside.map_or(address, |call| call.site));
            let has_arrived = match wanted {
                _ if inside.is_some() => callees
                    .into_iter()
                    .flatten()
                    .any(|it| it == address || self.map.is_point(address, it)),
                WalkStop::Run => self.map.runs.at(address).any(|run| run.output == output),
                WalkStop::OldCode => address == output,
                WalkStop::Trap => self.is_dead_end(address),
                _ => false,
            };
            if has_arrived {
                return (wanted, address);
            } else if jumps > JUMP_LIMIT {
                return (WalkStop::EndlessLoop, address);
            }
            let bytes = self.input.bytes_from(address);
            if bytes.is_empty() {
                return (WalkStop::Other, address);
            }
            let (mut effect, length) = C::flow_effect(bytes, address);
            if effect == FlowEffect::Other
                && let Some(direct) = self.as_direct_transfer(address, output)
            {
                effect = direct;
            }
            let next = address + length;
            match effect {
                FlowEffect::Jump(target) => (address, jumps) = (target, jumps + 1),
                FlowEffect::NoOperation => address = next,
                FlowEffect::Branch(BranchTest::Invertible { .. }, taken)
                    if self.is_dropped_branch(
                        inside.map_or(address, |call| call.site),
                        [taken, next],
                        (wanted, output),
                    ) =>
                {
                    (address, jumps) = (next, jumps + 1)
                }
                FlowEffect::Branch(test, taken) => {
                    return (WalkStop::Branch { test, taken, next }, address);
                }
                FlowEffect::Call(target) if inside.is_none() => {
                    *inside = Some(EnteredCall {
                        site: address,
                        returns_to: next,
                    });
                    (address, jumps) = (target, jumps + 1);
                }
                FlowEffect::Return if let Some(call) = inside.take() => address = call.returns_to,
                // No indirect branch can reach an inlined copy of a function or a PLT entry that is
                // bypassed, so the output has no counterpart of their `endbr64`.
                _ if bytes.starts_with(C::INDIRECT_TARGET_MARK)
                    && (inside.is_some() || !self.functions.is_code(address)) =>
                {
                    address = next
                }
                _ => return (WalkStop::Other, address),
            }
        }
    }

    /// Whether the input's function ends here, padding aside, and the output has a trap.
    pub(super) fn ends_in_trap(&self, place: AddressPair) -> bool {
        let mut address = place.input;
        let is_end = |address| self.functions.starts_span(address) || self.map.has_point(address);
        while !is_end(address) {
            match C::flow_effect(self.input.bytes_from(address), address) {
                (FlowEffect::NoOperation, length) => address += length,
                _ => return false,
            }
        }
        let arrival = self.walk_output(place.output, &mut WalkedSteps::new());
        matches!(arrival, Ok((WalkStop::Trap, _)))
    }

    /// Whether the input has only a trap, zeros or no code at all here.
    fn is_dead_end(&self, address: u64) -> bool {
        match self.input.bytes_from(address) {
            [first, ..] if *first == C::TRAP => true,
            [0, ..] if !(self.functions.containing(address)).is_some_and(|it| it.is_function) => {
                true
            }
            _ => !self.functions.is_code(address),
        }
    }

    /// The address of the first step whose unwind rules are not those of any instruction on the
    /// input's `path`, nor right for a veneer.
    #[inline]
    pub(super) fn first_misdescribed_step(&self, steps: &WalkedSteps, path: &[u64]) -> Option<u64> {
        let rules_at = |address| self.old_unwinding.rules_at(address);
        // Control that runs off a function's end keeps the rules of its last instruction.
        let is_past_end =
            |address| self.functions.starts_span(address) || self.functions.ends_fde(address);
        let is_described = |&(address, depth): &(u64, i64)| {
            let new = self.new_unwinding.rules_at(address);
            path.iter()
                .any(|&old| new.agrees_with(rules_at(old), depth))
                || (is_past_end(path[0])
                    && new.agrees_with(rules_at(path[0].wrapping_sub(1)), depth))
                || (depth == 0 && self.is_described_jump_veneer(address, path))
        };
        let step = steps.iter().find(|step| !is_described(step));
        step.map(|step| step.0)
    }
}
