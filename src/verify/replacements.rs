//! Code in the output that is no copy, but must do what one instruction of the input does: a shorter
//! encoding, an inlined function, a call that skips a detour, or a test for a usual target.

use smallvec::{SmallVec, smallvec};

use super::Subject;
use super::findings::{Findings, Place};
use super::flow::{Call, Fork, Stop};
use super::isa::x86_64::audit::{self, Link, Sweep, Test};
use super::isa::x86_64::likeness::{self, Likeness};
use crate::binary::Elf;

/// How far two ways are followed to see whether they meet.
const JUMP_LIMIT: usize = 64;

impl Subject<'_> {
    /// The ways on if the output's instruction at `at.place` is right, or else `None`.
    pub(super) fn pass_replacement(
        &self,
        at: Fork,
        findings: &mut Findings,
    ) -> Option<SmallVec<[Fork; 2]>> {
        let Place { input, output } = at.place;
        let (old, new) = (self.input.bytes_from(input), self.output.bytes_from(output));
        let (link, length) = audit::link(new, output);
        if let Some(read) = likeness::guarded_read(old, input, new, output) {
            return self.pass_guarded_read(at.place, &read, findings);
        }
        let site = at.inside.map_or(input, |call| call.site);
        let returned = |call: Call| {
            let place = Place {
                input: call.returns_to,
                output: output + length,
            };
            smallvec![Fork {
                branch: Some(Place {
                    input: site,
                    output
                }),
                ..Fork::at(place)
            }]
        };
        let onward = match (link, at.inside, at.expected) {
            (Link::Call(target), Some(call), _) => {
                self.check_target(at.place, "the call", input, target, findings);
                returned(call)
            }
            (Link::Call(target), None, Some(value)) => {
                if value != target || !self.sections.is_new_code(value, 1) {
                    self.check_target(at.place, "the promoted call", value, target, findings);
                }
                returned(Call {
                    site,
                    returns_to: input + audit::link(old, input).1,
                })
            }
            _ => match (likeness::compare(old, input, new, output)?, at.inside) {
                (Likeness::CallForJump, Some(call)) => returned(call),
                (Likeness::Leaves, None) => return Some(SmallVec::new()),
                (Likeness::Guard(guard), None) => {
                    return self.pass_guard(at.place, &guard, findings);
                }
                (
                    Likeness::Same {
                        length: old_length,
                        uses_stack,
                        has_fields,
                    },
                    inside,
                ) => {
                    let is_allowed = match inside {
                        Some(_) => !uses_stack,
                        None => length < old_length && self.map.stands_for(input, output),
                    };
                    is_allowed.then_some(())?;
                    if has_fields
                        || self
                            .relocated
                            .within(input..input + old_length)
                            .next()
                            .is_some()
                    {
                        (old_length == length).then_some(())?;
                        let mut sweep = Sweep::new(old, input);
                        sweep.advance();
                        self.check_instruction(
                            &sweep,
                            self.twins(at.place, length as usize)?,
                            findings,
                        );
                    }
                    let place = Place {
                        input: input + old_length,
                        output: output + length,
                    };
                    smallvec![Fork {
                        inside,
                        ..Fork::at(place)
                    }]
                }
                _ => return None,
            },
        };
        findings.checked.instructions += 1;
        // A fault looks up the first byte, and a return address the last.
        for output in [output, output + length - 1] {
            self.compare_unwinding(
                Place {
                    input: site,
                    output,
                },
                1,
                findings,
            );
        }
        Some(onward)
    }

    fn pass_guarded_read(
        &self,
        place: Place,
        read: &likeness::GuardedRead,
        findings: &mut Findings,
    ) -> Option<SmallVec<[Fork; 2]>> {
        let mut copies = self.map.copies_at_distance(read.distance);
        copies.find(|it| u64::from(it.length) / 4 == read.entries && self.counts_from_input(it))?;
        self.reach(place, "the guard", place.input, findings);
        findings.checked.instructions += 1;
        let [input, output] = read.ends;
        for output in [place.output, output - 1] {
            self.compare_unwinding(Place { output, ..place }, 1, findings);
        }
        Some(smallvec![Fork::at(Place { input, output })])
    }

    fn pass_guard(
        &self,
        place: Place,
        guard: &likeness::Guard,
        findings: &mut Findings,
    ) -> Option<SmallVec<[Fork; 2]>> {
        let (link, length) = audit::link(self.output.bytes_from(guard.end), guard.end);
        let (equal, unequal) = match link {
            Link::Branch(Test::EQUAL, taken) => (taken, guard.end + length),
            Link::Branch(test, taken) if test.is_opposite_of(Test::EQUAL) => {
                (guard.end + length, taken)
            }
            _ => return None,
        };
        if let Some(output) = self.misdescribed(&guard.steps, &[place.input]) {
            findings.report(
                Place { output, ..place },
                "the unwind rules do not follow the guard",
            );
        }
        let way = |output| Fork::at(Place { output, ..place });
        if guard.is_of_call {
            return Some(smallvec![
                way(unequal),
                Fork {
                    expected: Some(guard.value),
                    ..way(equal)
                }
            ]);
        }
        // The jump would have gone to the value, so the branch must.
        past_jumps(self.output, equal).find(|&it| it == guard.value)?;
        Some(smallvec![way(unequal)])
    }

    /// Whether the input's branch at `address` has only one way on, and is not the one at `output`.
    pub(super) fn is_dropped_branch(
        &self,
        address: u64,
        ways: [u64; 2],
        (wanted, output): (Stop, u64),
    ) -> bool {
        let is_kept = matches!(wanted, Stop::Branch { .. })
            && (self.map.stands_for(address, output) || !self.map.point_places.contains(output));
        !is_kept
            && past_jumps(self.input, ways[0])
                .any(|it| past_jumps(self.input, ways[1]).any(|other| other == it))
    }

    /// The direct form of the input's call or jump at `address`, if its slot has only one value
    /// and the code at `output` is no guard for it.
    pub(super) fn without_slot(&self, address: u64, output: u64) -> Option<Link> {
        let through = likeness::through_slot(self.input.bytes_from(address), address)?;
        let slots = &self.constant_slots;
        let target = slots[slots.binary_search_by_key(&through.slot, |it| it.0).ok()?].1;
        let likeness = likeness::compare(
            self.input.bytes_from(address),
            address,
            self.output.bytes_from(output),
            output,
        );
        (!matches!(likeness, Some(Likeness::Guard(_)))).then_some(if through.is_call {
            Link::Call(target)
        } else {
            Link::Jump(target)
        })
    }
}

/// The addresses that control passes from `start` on, while there are only jumps and no-operations.
fn past_jumps(file: &Elf, start: u64) -> impl Iterator<Item = u64> {
    let step = |&address: &u64| match audit::link(file.bytes_from(address), address) {
        (Link::Jump(target), _) => Some(target),
        (Link::NoOperation, length) => Some(address + length),
        _ => None,
    };
    std::iter::successors(Some(start), step).take(JUMP_LIMIT)
}
