//! Follows both files from one run to the next. The branches on the way may be spelt differently,
//! but must test the same things and end in the same places.

use smallvec::SmallVec;

use super::Subject;
use super::findings::{Findings, Place};
use super::isa::x86_64::audit::{self, Link, Test};

/// Jumps in a row. More are taken for an endless loop.
const JUMP_LIMIT: u32 = 4096;
/// Conditional branches with no other instruction between them.
const FORK_LIMIT: usize = 4096;

/// Where control comes to after any jumps, no-operations and inserted code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    Run,
    OldCode,
    Branch {
        test: Test,
        taken: u64,
        next: u64,
    },
    Trap,
    EndlessLoop,
    /// Any other instruction, which matches nothing.
    Other,
}

/// A place to go on from in both files, and the conditional branch that led there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Fork {
    pub(super) place: Place,
    pub(super) branch: Option<Place>,
    /// A call that the input has made, and the output has not.
    pub(super) inside: Option<Call>,
    /// Where a guard has found that the input's indirect call goes, in the output.
    pub(super) expected: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Call {
    pub(super) site: u64,
    pub(super) returns_to: u64,
}

impl Fork {
    pub(super) fn at(place: Place) -> Self {
        Self {
            place,
            branch: None,
            inside: None,
            expected: None,
        }
    }
}

/// The output's instructions on the way to a stop, each with the stack depth at it.
type Steps = SmallVec<[(u64, i64); 8]>;

impl Subject<'_> {
    /// `owner` is an address in the input's function that control comes from.
    #[inline]
    pub(super) fn follow(&self, start: Place, owner: u64, findings: &mut Findings) {
        let mut forks: SmallVec<[Fork; 8]> = SmallVec::new();
        forks.push(Fork::at(start));
        let mut done = 0;
        while let Some(&from) = forks.get(done) {
            done += 1;
            for next in self.advance(from, owner, findings).into_iter().flatten() {
                if !forks.contains(&next) {
                    forks.push(next);
                }
            }
            if forks.len() > FORK_LIMIT {
                return findings.report(start, "too many branches in a row to verify");
            }
        }
    }

    /// Goes to the next stop in both files. At a conditional branch, returns the two ways on.
    fn advance(
        &self,
        fork: Fork,
        owner: u64,
        findings: &mut Findings,
    ) -> Option<SmallVec<[Fork; 2]>> {
        let from = fork.place;
        let at = |output| Place {
            output,
            input: owner,
        };
        let mut steps = Steps::new();
        let (stop, output) = match self.walk_output(from.output, &mut steps) {
            Ok(arrival) => arrival,
            Err((address, problem)) => {
                findings.report(at(address), problem);
                return None;
            }
        };
        // The last step is the likeliest culprit; with none, it is the branch that led here.
        let culprit = at(steps
            .last()
            .map_or(fork.branch.map_or(from.output, |it| it.output), |step| {
                step.0
            }));
        let mut path = SmallVec::<[u64; 8]>::new();
        let mut inside = fork.inside;
        let (old_stop, input) = self.walk_input(from.input, (stop, output), &mut inside, &mut path);
        let here = Fork {
            inside,
            expected: fork.expected,
            ..Fork::at(Place { output, input })
        };
        let onward = match (old_stop, stop) {
            (
                Stop::Branch { test, taken, next },
                Stop::Branch {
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
                let branch = Some(Place {
                    output,
                    input: inside.map_or(input, |call| call.site),
                });
                Some(
                    ways.map(|(input, output)| Fork {
                        branch,
                        inside,
                        ..Fork::at(Place { output, input })
                    })
                    .into(),
                )
            }
            (Stop::Other, Stop::Other)
                if let Some(onward) = self.pass_replacement(here, findings) =>
            {
                // A way out may stand in the place of any jump that led to it.
                steps.extend(onward.is_empty().then_some((output, 0)));
                Some(onward)
            }
            (Stop::Branch { .. }, Stop::Branch { .. }) => {
                let problem = format!("the branch tests something else than that at {input:#x}");
                findings.report(culprit, problem);
                return None;
            }
            _ if old_stop == stop && stop != Stop::Other => None,
            _ => {
                findings.report(
                    culprit,
                    format!("control goes to {output:#x}, which is not the code at {input:#x}"),
                );
                return None;
            }
        };
        if stop == Stop::OldCode {
            self.reach(culprit, "the jump", output, findings);
        }
        findings.checked.branches += steps.len() as u64;
        // A jump that completes a branch may keep the branch's rules.
        path.extend(fork.branch.map(|branch| branch.input));
        if let Some(address) = self.misdescribed(&steps, &path) {
            let problem = format!("the unwind rules differ from those at {:#x}", from.input);
            findings.report(at(address), problem);
        }
        onward
    }

    fn walk_output(
        &self,
        mut address: u64,
        steps: &mut Steps,
    ) -> Result<(Stop, u64), (u64, String)> {
        let (mut depth, mut jumps) = (0, 0);
        let stop = loop {
            if !self.sections.is_new_code(address, 1) {
                break Stop::OldCode;
            } else if self.map.run_starts.contains(address) {
                break Stop::Run;
            } else if jumps > JUMP_LIMIT {
                break Stop::EndlessLoop;
            }
            let (link, length) = audit::link(self.output.bytes_from(address), address);
            let (step, mut next) = ((address, depth), address + length);
            match link {
                Link::Jump(target) => (next, jumps) = (target, jumps + 1),
                Link::NoOperation => {}
                Link::Call(_) | Link::Bookkeeping { .. } if !self.sections.has_counters => {
                    break Stop::Other;
                }
                Link::Call(target) if self.sections.injected.contains(&target) => {}
                Link::Bookkeeping { descent, store } => {
                    depth += descent;
                    if depth < 0 {
                        return Err((address, "inserted code pops the program's stack".into()));
                    }
                    if let Some(store) = store.filter(|&it| !self.sections.is_new_data(it)) {
                        let problem = format!("inserted code writes to {store:#x}, no counter");
                        return Err((address, problem));
                    }
                }
                Link::Branch(test, taken) => {
                    steps.push(step);
                    break Stop::Branch { test, taken, next };
                }
                Link::Trap => break Stop::Trap,
                Link::Call(_) | Link::Return | Link::Other => break Stop::Other,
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

    /// Goes past jumps and no-operations, and into and out of a call, unless it meets what the
    /// output came to first.
    fn walk_input(
        &self,
        mut address: u64,
        (wanted, output): (Stop, u64),
        inside: &mut Option<Call>,
        path: &mut SmallVec<[u64; 8]>,
    ) -> (Stop, u64) {
        let callee = match wanted {
            Stop::Other
                if let (Link::Call(target), _) =
                    audit::link(self.output.bytes_from(output), output) =>
            {
                Some(target)
            }
            _ => None,
        };
        let mut jumps = 0;
        loop {
            path.push(inside.map_or(address, |call| call.site));
            let has_arrived = match wanted {
                _ if inside.is_some() => {
                    callee.is_some_and(|it| it == address || self.map.is_point(address, it))
                }
                Stop::Run => self.map.runs.at(address).any(|run| run.output == output),
                Stop::OldCode => address == output,
                Stop::Trap => self.is_dead_end(address),
                _ => false,
            };
            if has_arrived {
                return (wanted, address);
            } else if jumps > JUMP_LIMIT {
                return (Stop::EndlessLoop, address);
            }
            let bytes = self.input.bytes_from(address);
            if bytes.is_empty() {
                return (Stop::Other, address);
            }
            let (mut link, length) = audit::link(bytes, address);
            if link == Link::Other
                && let Some(direct) = self.without_slot(address, output)
            {
                link = direct;
            }
            let next = address + length;
            match link {
                Link::Jump(target) => (address, jumps) = (target, jumps + 1),
                Link::NoOperation => address = next,
                Link::Branch(Test::Flags(_), taken)
                    if self.is_dropped_branch(
                        inside.map_or(address, |call| call.site),
                        [taken, next],
                        (wanted, output),
                    ) =>
                {
                    (address, jumps) = (next, jumps + 1)
                }
                Link::Branch(test, taken) => return (Stop::Branch { test, taken, next }, address),
                Link::Call(target) if inside.is_none() => {
                    *inside = Some(Call {
                        site: address,
                        returns_to: next,
                    });
                    (address, jumps) = (target, jumps + 1);
                }
                Link::Return if let Some(call) = inside.take() => address = call.returns_to,
                // Nothing lands on the mark of an inlined function, or of a PLT entry that is skipped.
                _ if bytes.starts_with(audit::LANDING_MARK)
                    && (inside.is_some() || !self.functions.is_code(address)) =>
                {
                    address = next
                }
                _ => return (Stop::Other, address),
            }
        }
    }

    /// Whether the input's function ends here, padding aside, and the output has a trap.
    pub(super) fn ends_in_trap(&self, place: Place) -> bool {
        let mut address = place.input;
        let is_end =
            |address| self.functions.starts_stretch(address) || self.map.has_point(address);
        while !is_end(address) {
            match audit::link(self.input.bytes_from(address), address) {
                (Link::NoOperation, length) => address += length,
                _ => return false,
            }
        }
        let arrival = self.walk_output(place.output, &mut Steps::new());
        matches!(arrival, Ok((Stop::Trap, _)))
    }

    /// Whether the input has only a trap, zeros or no code at all here.
    fn is_dead_end(&self, address: u64) -> bool {
        match self.input.bytes_from(address) {
            [audit::TRAP, ..] => true,
            [0, ..] if !(self.functions.containing(address)).is_some_and(|it| it.is_function) => {
                true
            }
            _ => !self.functions.is_code(address),
        }
    }

    /// The first step whose unwind rules are not those of any instruction on the input's `path`.
    #[inline]
    pub(super) fn misdescribed(&self, steps: &Steps, path: &[u64]) -> Option<u64> {
        let rules_at = |address| self.old_unwinding.rules_at(address);
        // Control that runs off a function's end keeps the rules of its last instruction.
        let is_past_end =
            |address| self.functions.starts_stretch(address) || self.functions.ends_frame(address);
        let is_described = |&(address, depth): &(u64, i64)| {
            let new = self.new_unwinding.rules_at(address);
            path.iter().any(|&old| new.stand_for(rules_at(old), depth))
                || (is_past_end(path[0]) && new.stand_for(rules_at(path[0].wrapping_sub(1)), depth))
        };
        let step = steps.iter().find(|step| !is_described(step));
        step.map(|step| step.0)
    }
}
