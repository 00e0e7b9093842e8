//! Reads the patch's functions, before they are linked.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashSet;
use relace_linker::{BlockId, Edge, Label, LinkGraph, Target};

use super::graft::{Place, Sections};
use crate::isa::{ControlFlow, Effects, Isa, RegisterSet, StackChange};

/// More states than this, in one function, mean a loop that moves the stack pointer.
const STEP_LIMIT: usize = 1 << 20;
const RETURN_ADDRESS_SIZE: i64 = 8;

/// The patch's code, as the objects have it.
pub(super) struct NewCode {
    isa: &'static Isa,
    bytes: BTreeMap<BlockId, Vec<u8>>,
    /// For each relocated field: its edge, and the place in the patch's code that it names.
    fields: BTreeMap<Place, (Edge, Option<Place>)>,
    /// Where each function starts, and its size.
    functions: BTreeMap<Place, u32>,
    /// The stubs' GOT entries, with what they hold.
    pointers: BTreeMap<Place, Target>,
}

/// How much of the stack a function takes for its arguments.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Appetite {
    Bytes(u64),
    /// Its code does not show that, but every call passes the same.
    Fixed,
    /// It takes their address, as `va_start` does.
    Variable,
}

/// What a function and all that it calls in the patch may do.
#[derive(Default)]
pub(super) struct Reach {
    /// All registers, if it calls anything outside the patch.
    pub(super) writes: RegisterSet,
    /// What the patch's own instructions write.
    pub(super) sets: RegisterSet,
    /// What it calls outside the patch. `None` stands for a call or jump through a pointer.
    pub(super) callees: HashSet<Option<Target>>,
    /// All that their relocations name, through the GOT too.
    pub(super) targets: HashSet<Target>,
}

impl NewCode {
    pub(super) fn read(
        isa: &'static Isa,
        sections: &Sections,
        labels: &[Label],
        graph: &LinkGraph,
    ) -> Self {
        let blocks = graph.section_blocks(sections.code).iter().copied();
        let bytes: BTreeMap<_, _> = blocks
            .map(|block| {
                (
                    block,
                    graph.block_content(block).unwrap_or_default().to_vec(),
                )
            })
            .collect();
        let (mut fields, mut pointers) = (BTreeMap::new(), BTreeMap::new());
        for (&block, edge) in bytes
            .keys()
            .flat_map(|it| graph.edges(*it).map(move |edge| (it, edge)))
        {
            // The distance of a branch counts from the end of its four bytes.
            let place = graph.locate(edge.target).and_then(|(block, offset)| {
                let offset = u32::try_from(edge.addend.checked_add(i64::from(offset) + 4)?).ok()?;
                Some((block, offset))
            });
            let word = place.filter(|it| graph.block_size(it.0) == 8);
            if let Some(held) = word.and_then(|it| graph.edges(it.0).next()) {
                pointers.insert((block, edge.offset), held.target);
            }
            let place = place.filter(|it| bytes.contains_key(&it.0));
            fields.insert((block, edge.offset), (edge, place));
        }
        let labels = labels
            .iter()
            .filter(|it| it.size > 0 && bytes.contains_key(&it.block));
        Self {
            isa,
            functions: labels
                .map(|it| ((it.block, it.offset), it.size as u32))
                .collect(),
            bytes,
            fields,
            pointers,
        }
    }

    /// The bytes of the function that holds `place`, and where they start.
    pub(super) fn function(&self, place: Place) -> (Place, &[u8]) {
        let block = self.bytes.get(&place.0).map_or(&[][..], Vec::as_slice);
        let holder = self.functions.range((place.0, 0)..=place).next_back();
        let holder = holder.filter(|(start, size)| place.1 - start.1 < **size);
        // A stub has no name, and assembly may state no size.
        let (start, size) = holder.map_or((place, u32::MAX), |(&start, &size)| (start, size));
        let rest = block.get(start.1 as usize..).unwrap_or_default();
        (start, &rest[..rest.len().min(size as usize)])
    }

    /// Where the direct branch or call at `place` leads, unless that is outside the patch.
    fn destination(&self, place: Place, effects: &Effects, decoded: u64) -> Option<Place> {
        let field = (place.1 + effects.length as u32).checked_sub(4);
        let field = field.filter(|&it| it > place.1);
        match field.and_then(|field| self.fields.get(&(place.0, field))) {
            Some(&(_, place)) => place,
            None => Some((place.0, decoded.try_into().ok()?)),
        }
    }

    /// Whether any code of the patch names `target`.
    pub(super) fn names(&self, target: Target) -> bool {
        self.fields.values().any(|(edge, _)| edge.target == target)
            || self.pointers.values().any(|&it| it == target)
    }

    pub(super) fn reach(&self, entry: Place) -> Reach {
        let (mut reach, mut reader) = (Reach::default(), self.isa.patching.effect_reader());
        let (mut seen, mut pending) = (BTreeSet::new(), vec![entry]);
        while let Some((start, code)) = pending.pop().map(|it| self.function(it)) {
            if !seen.insert(start) {
                continue;
            }
            let range = start..(start.0, start.1 + code.len() as u32);
            let fields = self.fields.range(range.clone());
            reach
                .targets
                .extend(fields.map(|(_, (edge, _))| edge.target));
            reach
                .targets
                .extend(self.pointers.range(range).map(|it| *it.1));
            for (address, effects) in reader.all(code, start.1.into()) {
                reach.sets = reach.sets.with(effects.writes);
                let is_known = match effects.flow {
                    ControlFlow::Call(Some(to))
                    | ControlFlow::Jump(to)
                    | ControlFlow::Branch(to) => {
                        let to = self.destination((start.0, address as u32), &effects, to);
                        pending.extend(to);
                        to.is_some()
                    }
                    ControlFlow::Next | ControlFlow::Return | ControlFlow::Trap => true,
                    _ => false,
                };
                if !is_known {
                    let field = (
                        start.0,
                        ((address + effects.length) as u32).saturating_sub(4),
                    );
                    let named = self.fields.get(&field).map(|it| it.0.target);
                    reach
                        .callees
                        .insert(self.pointers.get(&field).copied().or(named));
                }
            }
        }
        reach.writes = match reach.callees.is_empty() {
            true => reach.sets,
            false => RegisterSet::ALL,
        };
        reach
    }

    /// Whether the function at `entry` has a return, or a tail call.
    pub(super) fn may_return(&self, entry: Place) -> bool {
        let ((start, code), mut reader) = (self.function(entry), self.isa.patching.effect_reader());
        let mut all = reader.all(code, start.1.into());
        all.any(|(address, effects)| match effects.flow {
            ControlFlow::Jump(to) | ControlFlow::Branch(to) => {
                let to = self.destination((start.0, address as u32), &effects, to);
                to.is_none_or(|to| self.function(to).0 != start)
            }
            flow => matches!(flow, ControlFlow::Return | ControlFlow::TailCall),
        })
    }

    /// Follows the stack pointer along every path from `entry`.
    pub(super) fn appetite(&self, entry: Place) -> Appetite {
        let mut reader = self.isa.patching.effect_reader();
        // Each place with the stack pointer and the frame pointer, as distances from the former's
        // value on entry.
        let mut pending: Vec<(Place, Option<i64>, Option<i64>)> = vec![(entry, Some(0), None)];
        let (mut seen, mut bytes, mut is_open) = (HashSet::new(), 0, false);
        while let Some(state @ (place, stack, frame)) = pending.pop() {
            if !seen.insert(state) {
                continue;
            } else if seen.len() > STEP_LIMIT {
                return Appetite::Variable;
            }
            let (start, code) = self.function(place);
            let code = code.get((place.1 - start.1) as usize..).unwrap_or_default();
            let effects = reader.first(code, place.1.into());
            if let Some(operand) = effects.stack_operand
                && let Some(base) = if operand.is_from_frame { frame } else { stack }
            {
                let offset = base.saturating_add(operand.offset) - RETURN_ADDRESS_SIZE;
                match operand.size {
                    None if offset >= -RETURN_ADDRESS_SIZE => return Appetite::Variable,
                    // The compiler may have folded a negative part of the index into the offset.
                    _ if operand.is_indexed => is_open = true,
                    Some(size) => bytes = bytes.max(offset.saturating_add_unsigned(size)),
                    None => {}
                }
            }
            let moved = |base: Option<i64>, by: i64| base?.checked_add(by);
            let (stack, frame) = match effects.stack_change {
                StackChange::OpenFrame => (stack, stack),
                change => (
                    match change {
                        StackChange::By(amount) => moved(stack, amount),
                        StackChange::FromFrame(amount) => moved(frame, amount),
                        StackChange::Unknown => None,
                        _ => stack,
                    },
                    frame.filter(|_| !effects.changes_frame_pointer),
                ),
            };
            if let ControlFlow::Jump(to) | ControlFlow::Branch(to) = effects.flow {
                let to = self.destination(place, &effects, to);
                // A tail call hands the arguments on.
                is_open |= to.is_none();
                pending.extend(to.map(|to| (to, stack, frame)));
            }
            match effects.flow {
                // The last instruction may be a call that never returns.
                ControlFlow::Next | ControlFlow::Call(_) | ControlFlow::Branch(_) => {
                    let next = (place.0, place.1 + effects.length as u32);
                    let goes_on = code.len() as u64 > effects.length;
                    is_open |= !goes_on && effects.flow == ControlFlow::Next;
                    pending.extend(goes_on.then_some((next, stack, frame)));
                }
                ControlFlow::Jump(_) | ControlFlow::Return | ControlFlow::Trap => {}
                ControlFlow::TailCall | ControlFlow::Dispatch | ControlFlow::Undecodable => {
                    is_open = true
                }
            }
        }
        // What no path has reached, such as a landing pad, may use arguments too.
        let visited: HashSet<Place> = seen.iter().map(|it| it.0).collect();
        let (start, code) = self.function(entry);
        is_open |= reader.all(code, start.1.into()).any(|(address, effects)| {
            !effects.is_padding && !visited.contains(&(start.0, address as u32))
        });
        match is_open {
            true => Appetite::Fixed,
            false => Appetite::Bytes(bytes.cast_unsigned()),
        }
    }
}
