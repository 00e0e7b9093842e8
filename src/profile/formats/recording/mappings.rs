//! Follows where each process has the target mapped.

use hashbrown::HashMap;

use super::Target;
use crate::profile::OUTSIDE;

#[derive(Clone, Copy)]
pub(super) struct Mapping {
    pub(super) start: u64,
    pub(super) end: u64,
    /// The file offset that `start` shows.
    pub(super) offset: u64,
}

/// The target's mappings in each process, which never overlap.
#[derive(Default)]
pub(super) struct Mappings(HashMap<i32, Vec<Mapping>>);

impl Mappings {
    /// Any mapping replaces what was there. perf records no `munmap`, so this is the only sign of one.
    pub(super) fn map(&mut self, process: i32, new: Mapping, is_target: bool) {
        if let Some(mappings) = self.0.get_mut(&process) {
            let remains = |old: &Mapping| {
                let start = old.start.max(new.end);
                let offset = old.offset.wrapping_add(start - old.start);
                [
                    Mapping {
                        end: old.end.min(new.start),
                        ..*old
                    },
                    Mapping {
                        start,
                        offset,
                        ..*old
                    },
                ]
            };
            *mappings = mappings
                .iter()
                .flat_map(remains)
                .filter(|part| part.start < part.end)
                .collect();
        }
        if is_target {
            self.0.entry(process).or_default().push(new);
        }
    }

    pub(super) fn fork(&mut self, parent: i32, child: i32) {
        match self.0.get(&parent).cloned() {
            Some(mappings) => self.0.insert(child, mappings),
            None => self.0.remove(&child),
        };
    }

    pub(super) fn exec(&mut self, process: i32) {
        self.0.remove(&process);
    }

    /// Turns the addresses of a process into link-time addresses, or [`OUTSIDE`].
    pub(super) fn translator(&self, process: i32, target: &Target) -> impl Fn(u64) -> u64 {
        let mappings = self.0.get(&process).map_or(&[][..], Vec::as_slice);
        move |address| {
            let mapping = mappings
                .iter()
                .find(|mapping| (mapping.start..mapping.end).contains(&address));
            let translated = mapping.and_then(|mapping| {
                if target.position_independent {
                    target.address_at(mapping.offset.wrapping_add(address - mapping.start))
                } else {
                    target.holds(address).then_some(address)
                }
            });
            translated.unwrap_or(OUTSIDE)
        }
    }
}
