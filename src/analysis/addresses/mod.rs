//! Follows code addresses through the program, to learn which code must stay as it is.
//!
//! Most programs only call a code address, store it, or test it for equality, and any address of
//! the same code would do for that. Some do more:
//!
//! ```text
//! lea  work(%rip), %rdi      mov  (%rsp), %rax         mov  168(%rdx), %rax
//! call checksum              lea  etext(%rip), %rdx    cmp  $fetch, %rax
//! # reads work's bytes       cmp  %rdx, %rax           # a signal handler knows
//!                            # "is my caller ours?"    # where the fault was
//! ```
//!
//! This folder is a taint analysis that looks for such uses.
//!
//! A *source* is an instruction that brings a code address into play: it takes the address of a
//! function, a label or a linker symbol, loads one from a table or variable, or reads its own
//! return address. A signal handler's entry is a source too, for the address that was interrupted.
//!
//! From each source a *walk* runs forwards, through registers, stack slots, structures and callees,
//! and records each *use* that may matter. Storing the address in a variable, or returning it, is a
//! *handover*: it makes new sources wherever that variable is read or that function is called, for
//! a further *round* of walks. Last, the uses are turned into the mildest marks that keep them
//! right.
//!
//! 1. `sources.rs` finds the sources, and `stored.rs` knows which data holds code addresses.
//! 2. `walk.rs` follows control flow. `transfer.rs` and `memory.rs` apply each instruction to what
//!    is known (`facts.rs`), with help from `aliases.rs` and `callees.rs`.
//! 3. `credibility.rs` drops the uses that cannot happen.
//! 4. `remedies.rs` adds the marks, with `extents.rs`, `pinning.rs` and `instruction_tables.rs`.
//!
//! This is a search and not a proof. Walks have a budget, and lose an address that goes deep into
//! the heap. `docs/reference/safety.md` says what that leaves open.

mod aliases;
mod callees;
mod credibility;
mod extents;
mod facts;
mod instruction_tables;
mod memory;
mod pinning;
mod remedies;
mod sources;
mod stored;
mod transfer;
mod walk;

use hashbrown::HashSet;
use rayon::prelude::*;

use self::callees::{Callee, Callees};
use self::facts::{AddressOrigin, AddressUse, UseKind};
pub(super) use self::sources::ScannedSources;
use self::sources::WalkSource;
pub(super) use self::stored::StoredAddresses;
use self::walk::AddressWalker;
use super::marks::Marks;
use super::summaries::Summaries;
use crate::binary::Input;
use crate::ir::FunctionId;

/// For each round, the instructions that all its walks may visit together.
const ROUND_BUDGETS: [usize; 4] = [1_000_000, 200_000, 100_000, 100_000];
/// The least and the most instructions that one walk may visit, whatever its share of the round's
/// budget. A walk goes breadth first, so a small share still sees the nearest uses.
const WALK_BUDGETS: std::ops::RangeInclusive<usize> = 64..=20_000;
/// Sources per parallel task.
const TASK_SIZE: usize = 64;

/// What the uses of code addresses say of the file as a whole.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AddressHabits {
    /// A signal handler changes where the interrupted code resumes. It may do so by returning from
    /// the interrupted function, which a copy of that function in its caller would not survive.
    pub(crate) redirects_faults: bool,
    /// A signal handler looks the interrupted address up, so a number that equals the address of
    /// an instruction is more likely a mark on that instruction than chance.
    pub(super) looks_up_faults: bool,
    /// The program reads its own image from the ELF header to the end of the code. Every rewrite
    /// changes those bytes, so the file is refused.
    pub(crate) reads_its_headers: bool,
}

/// What all walks and remedies need to know about the file.
pub(super) struct AddressAnalysis<'a> {
    input: &'a Input<'a>,
    summaries: &'a Summaries<'a>,
    callees: Callees<'a>,
    stored: StoredAddresses,
    /// Whether a number in the code may be an address although no relocation says so.
    has_suspects: bool,
}

impl<'a> AddressAnalysis<'a> {
    pub(super) fn new(
        input: &'a Input<'a>,
        summaries: &'a Summaries<'a>,
        stored: StoredAddresses,
        has_suspects: bool,
    ) -> Self {
        Self {
            input,
            summaries,
            callees: Callees::find(input, summaries),
            stored,
            has_suspects,
        }
    }

    /// Whether a call to `target`, an address or a GOT slot, can be shown never to return.
    pub(super) fn never_returns(&self, target: u64) -> bool {
        !self.callees.may_return(target)
    }

    /// Follows the addresses from the sources that the scan `found`, and adds the marks that their
    /// uses demand.
    pub(super) fn follow(mut self, found: ScannedSources, marks: &Marks) -> AddressHabits {
        let ScannedSources {
            first_round: mut sources,
            absolute_operands,
        } = found;
        self.pin_bounded_sections(&sources, marks);
        // Many programs read their own ELF headers. That can be a read of the code only if the
        // program also takes an address at or past the end of the code.
        let code_address = |source: &WalkSource| source.fact.value.origin.code_address();
        if !(sources.iter().filter_map(code_address)).any(|it| it >= self.input.functions.span.end)
        {
            sources.retain(|it| code_address(it) != Some(self.image_start()));
        }
        let tables = sources.iter().filter_map(|it| match it.fact.value.origin {
            AddressOrigin::Table(address) => Some(address),
            _ => None,
        });
        let mut tables: Vec<u64> = tables.collect();
        tables.par_sort_unstable();

        let (mut installers, mut mprotect_calls) = (Vec::new(), Vec::new());
        let wanted = [Callee::InstallsHandler, Callee::ChangesProtection];
        for (id, site, callee) in self.callees.references_to(&HashSet::new(), &wanted) {
            match callee {
                Callee::InstallsHandler => installers.push(id),
                _ => mprotect_calls.push((
                    id,
                    self.input.functions[id].address + u64::from(site.offset),
                )),
            }
        }
        let installers = self.installers_of_handlers(&sources, installers);

        let (mut uses, mut followed) = (Vec::new(), HashSet::new());
        for budget in ROUND_BUDGETS {
            let found = self.walk_from(&sources, budget, &installers);
            let (handovers, final_uses): (Vec<AddressUse>, Vec<AddressUse>) =
                found.into_iter().partition(|it| it.kind.is_handover());
            uses.extend(final_uses);
            let is_new = |it: &AddressUse| followed.insert((it.kind, it.value));
            sources = self.next_sources(
                &handovers.into_iter().filter(is_new).collect::<Vec<_>>(),
                &absolute_operands,
            );
        }
        let uses = credibility::credible_uses(&self, uses, &tables);
        self.pin_for_unseen_patches(&mprotect_calls, &uses, marks);
        remedies::apply(&self, &uses, marks)
    }

    /// Runs one round: a walk from each of `sources`, which share `budget`. `installers` are the
    /// functions that may install a signal handler.
    fn walk_from(
        &self,
        sources: &[WalkSource],
        budget: usize,
        installers: &HashSet<FunctionId>,
    ) -> Vec<AddressUse> {
        let share = budget / sources.len().max(1);
        let share = share.clamp(*WALK_BUDGETS.start(), *WALK_BUDGETS.end());
        let tasks = sources.par_chunks(TASK_SIZE).map_init(
            || AddressWalker::new(self, installers),
            |walker, sources| {
                for source in sources {
                    // Few sources are of these kinds, and a use that was missed would be costly.
                    let budget = match source.fact.value.origin {
                        AddressOrigin::ReturnAddress(_) | AddressOrigin::Interrupted => {
                            *WALK_BUDGETS.end()
                        }
                        AddressOrigin::Code(address) if self.stored.is_boundary(address) => {
                            *WALK_BUDGETS.end()
                        }
                        _ => share,
                    };
                    walker.walk(source, budget);
                }
                walker.take_uses()
            },
        );
        tasks.flatten_iter().collect()
    }

    /// The sources for the next round: the code that receives the values of `handovers`.
    fn next_sources(
        &mut self,
        handovers: &[AddressUse],
        absolute_operands: &[(u64, u64)],
    ) -> Vec<WalkSource> {
        let variables = handovers.iter().filter_map(|it| match it.kind {
            UseKind::StoredAt(place) => Some((place, it.value)),
            _ => None,
        });
        let variables = self.stored.add(variables.collect());
        let mut sources = self.readers_of(&variables, absolute_operands);
        sources.extend(self.receivers_of(handovers));
        sources.extend(self.handlers_among(handovers));
        sources
    }

    /// Whether `address` may be a mere number that happens to lie in the code. That is so in a
    /// fixed-address file without relocations, unless it is a function's start or a linker symbol.
    fn is_doubtful(&self, address: u64) -> bool {
        self.has_suspects
            && self.input.functions.starting_at(address).is_none()
            && !self.stored.is_boundary(address)
    }

    /// The end of the loaded section that holds `address`, or `address` itself if none does.
    fn section_end(&self, address: u64) -> u64 {
        let loaded = self.input.file.sections.iter().filter(|it| it.is_loaded());
        let ends = loaded
            .filter(|it| it.range().contains(&address))
            .map(|it| it.range().end);
        ends.max().unwrap_or(address)
    }

    /// The address of the first loaded byte, which is normally the ELF header.
    fn image_start(&self) -> u64 {
        self.input.file.loads[0].address
    }

    fn function_at(&self, address: u64) -> Option<FunctionId> {
        self.input.functions.containing(address)
    }

    fn starts_instruction(&self, address: u64) -> bool {
        self.function_at(address)
            .is_some_and(|id| self.summaries.decoded(id).starts_instruction(address))
    }
}
