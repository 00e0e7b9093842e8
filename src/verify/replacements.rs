//! Checks code in the output that is not a copy, but must do what an instruction of the input does:
//! a shorter encoding, an inlined function, a call that bypasses the PLT or the GOT, a promoted
//! indirect call, or a load from a copied jump table.

use smallvec::{SmallVec, smallvec};

use super::FileComparison;
use super::elf_view::ElfView;
use super::findings::{AddressPair, CheckLog};
use super::flow::{EnteredCall, PendingWalk, WalkStop};
use super::isa::{
    CheckedCpu, Equivalence, FlowEffect, GuardedTableLoad, InstructionSweep, PromotionGuard,
};
use super::veneers::MISDESCRIBED_VENEER;

/// How many jumps and no-operations are followed to see where a branch ends up.
const JUMP_LIMIT: usize = 64;

impl<C: CheckedCpu> FileComparison<'_, C> {
    /// Returns the walks that go on after the output's code at `at.place`, or `None` if that code
    /// is not a valid replacement for the input's instruction.
    pub(super) fn pass_replacement(
        &self,
        at: PendingWalk,
        log: &mut CheckLog,
    ) -> Option<SmallVec<[PendingWalk; 2]>> {
        let AddressPair { input, output } = at.place;
        let (old, new) = (self.input.bytes_from(input), self.output.bytes_from(output));
        let (effect, length) = C::flow_effect(new, output);
        if let Some(read) = C::guarded_table_load(old, input, new, output)
            && (read.fallback == input || self.veneer_target(read.fallback) == Some(input))
        {
            return self.pass_guarded_table_load(at.place, &read, log);
        }
        let site = at.inside.map_or(input, |call| call.site);
        let returned = |call: EnteredCall| {
            let place = AddressPair {
                input: call.returns_to,
                output: output + length,
            };
            smallvec![PendingWalk {
                branch: Some(AddressPair {
                    input: site,
                    output
                }),
                ..PendingWalk::at(place)
            }]
        };
        let onward = match (effect, at.inside, at.expected) {
            (FlowEffect::Call(target), Some(call), _) => {
                let target = self.past_veneer(at.place, true, input, target, log);
                self.check_target(at.place, "the call", input, target, log);
                returned(call)
            }
            (FlowEffect::Call(target), None, Some(value)) => {
                let target = match value == target {
                    true => target,
                    false => self.past_veneer(at.place, true, value, target, log),
                };
                if value != target || !self.sections.is_new_code(value, 1) {
                    self.check_target(at.place, "the promoted call", value, target, log);
                }
                returned(EnteredCall {
                    site,
                    returns_to: input + C::flow_effect(old, input).1,
                })
            }
            _ => match (C::equivalence(old, input, new, output)?, at.inside) {
                (Equivalence::CallForJump, Some(call)) => returned(call),
                (Equivalence::Leaves, None) => return Some(SmallVec::new()),
                (Equivalence::Guard(guard), None) => {
                    return self.pass_guard(at.place, &guard, log);
                }
                (
                    Equivalence::Same {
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
                        let mut sweep = C::sweep(old, input);
                        sweep.advance();
                        self.check_instruction(
                            &sweep,
                            self.paired_bytes(at.place, length as usize)?,
                            log,
                        );
                    }
                    let place = AddressPair {
                        input: input + old_length,
                        output: output + length,
                    };
                    smallvec![PendingWalk {
                        inside,
                        ..PendingWalk::at(place)
                    }]
                }
                _ => return None,
            },
        };
        log.checked.instructions += 1;
        // The unwinder looks up an instruction's first byte after a fault, and its last byte for a
        // return address.
        for output in [output, output + length - 1] {
            self.compare_unwinding(
                AddressPair {
                    input: site,
                    output,
                },
                1,
                log,
            );
        }
        Some(onward)
    }

    fn pass_guarded_table_load(
        &self,
        place: AddressPair,
        read: &GuardedTableLoad,
        log: &mut CheckLog,
    ) -> Option<SmallVec<[PendingWalk; 2]>> {
        let mut copies = self.map.copies_at_distance(read.distance);
        copies.find(|it| u64::from(it.length) / 4 == read.entries && self.counts_from_input(it))?;
        if read.fallback != place.input {
            self.past_veneer(place, false, place.input, read.fallback, log);
        }
        self.reach_old_code(place, "the guard", place.input, log);
        log.checked.instructions += 1;
        let [input, output] = read.ends;
        for output in [place.output, output - 1] {
            self.compare_unwinding(AddressPair { output, ..place }, 1, log);
        }
        Some(smallvec![PendingWalk::at(AddressPair { input, output })])
    }

    fn pass_guard(
        &self,
        place: AddressPair,
        guard: &PromotionGuard,
        log: &mut CheckLog,
    ) -> Option<SmallVec<[PendingWalk; 2]>> {
        let (effect, length) = C::flow_effect(self.output.bytes_from(guard.end), guard.end);
        let (equal, unequal) = match effect {
            FlowEffect::Branch(test, taken) if test == C::EQUAL => (taken, guard.end + length),
            FlowEffect::Branch(test, taken) if test.is_opposite_of(C::EQUAL) => {
                (guard.end + length, taken)
            }
            _ => return None,
        };
        if let Some(output) = self.first_misdescribed_step(&guard.steps, &[place.input]) {
            log.report(
                AddressPair { output, ..place },
                "the unwind rules do not follow the guard",
            );
        }
        let way = |output| PendingWalk::at(AddressPair { output, ..place });
        if guard.is_of_call {
            return Some(smallvec![
                way(unequal),
                PendingWalk {
                    expected: Some(guard.value),
                    ..way(equal)
                }
            ]);
        }
        // When the operand equals the guard's value, the indirect jump would have gone to that
        // address, so the guard's branch must lead there.
        past_jumps::<C>(self.output, equal).find(|&it| it == guard.value)?;
        for output in past_jumps::<C>(self.output, equal).take_while(|&it| it != guard.value) {
            if self.veneer_target(output).is_some()
                && !self.is_described_jump_veneer(output, &[place.input])
            {
                log.report(AddressPair { output, ..place }, MISDESCRIBED_VENEER);
            }
        }
        Some(smallvec![way(unequal)])
    }

    /// Whether the rewriter dropped the input's conditional branch at `address`: both of its ways
    /// lead to the same code, and the output's stop is not a branch that stands for it.
    pub(super) fn is_dropped_branch(
        &self,
        address: u64,
        ways: [u64; 2],
        (wanted, output): (WalkStop, u64),
    ) -> bool {
        let is_kept = matches!(wanted, WalkStop::Branch { .. })
            && (self.map.stands_for(address, output) || !self.map.point_outputs.contains(output));
        !is_kept
            && past_jumps::<C>(self.input, ways[0])
                .any(|it| past_jumps::<C>(self.input, ways[1]).any(|other| other == it))
    }

    /// The direct call or jump that equals the input's indirect one at `address`, if that goes
    /// through a GOT slot whose value is known. `None` also if the code at `output` is a guard,
    /// which needs the indirect form.
    pub(super) fn as_direct_transfer(&self, address: u64, output: u64) -> Option<FlowEffect> {
        let through = C::slot_transfer(self.input.bytes_from(address), address)?;
        let slots = &self.constant_slots;
        let target = slots[slots.binary_search_by_key(&through.slot, |it| it.0).ok()?].1;
        let equivalence = C::equivalence(
            self.input.bytes_from(address),
            address,
            self.output.bytes_from(output),
            output,
        );
        (!matches!(equivalence, Some(Equivalence::Guard(_)))).then_some(if through.is_call {
            FlowEffect::Call(target)
        } else {
            FlowEffect::Jump(target)
        })
    }
}

/// The addresses that control passes from `start` on, while there are only jumps and no-operations.
fn past_jumps<C: CheckedCpu>(file: &ElfView, start: u64) -> impl Iterator<Item = u64> {
    let step = |&address: &u64| match C::flow_effect(file.bytes_from(address), address) {
        (FlowEffect::Jump(target), _) => Some(target),
        (FlowEffect::NoOperation, length) => Some(address + length),
        _ => None,
    };
    std::iter::successors(Some(start), step).take(JUMP_LIMIT)
}
