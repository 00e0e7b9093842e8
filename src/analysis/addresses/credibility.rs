//! Drops the uses of code addresses that most likely cannot happen, before any becomes a mark.
//!
//! A walk follows every path, including those that the program never takes, and in a fixed-address
//! file it also follows numbers that only look like addresses. Believing all of it would pin much
//! code for nothing.

use hashbrown::HashSet;
use memchr::memmem;
use object::elf;
use rayon::prelude::*;

use super::AddressAnalysis;
use super::facts::{AddressOrigin, AddressUse, UseKind};
use crate::binary::{Input, Segment};

/// Code may name the fields of a table's first element, which is taken to be at most this large.
/// Any later address that code names starts the next table.
const FIRST_ELEMENT: u64 = 64;

/// The credible ones among `uses`, sorted. A use of any entry of a table becomes a use of each
/// entry. `tables` are the sorted addresses of data that code names, near stored code addresses.
pub(super) fn credible_uses(
    analysis: &AddressAnalysis,
    uses: Vec<AddressUse>,
    tables: &[u64],
) -> Vec<AddressUse> {
    let mut uses = expand_table_entries(analysis, uses, tables);
    let can_write = can_write_code(analysis.input);
    uses.retain(|it| is_credible(analysis, it, can_write));
    uses.par_sort_unstable();
    uses.dedup();
    uses
}

/// Whether the program could write to its code without a fault. That takes a code segment that is
/// writable already, or a system call. A dynamically linked file is assumed to make such a call
/// only through an import, while a static one may make any.
fn can_write_code(input: &Input) -> bool {
    const MEANS: [&[u8]; 6] = [
        b"mprotect",
        b"syscall",
        b"pwrite",
        b"ptrace",
        b"dlsym",
        b"process_vm_writev",
    ];
    let file = &input.file;
    let holds_code = |it: &Segment| it.flags.0 & elf::PF_X.0 != 0;
    file.loads
        .iter()
        .any(|it| holds_code(it) && it.is_writable())
        || file.dynamic_entry(elf::DT_NEEDED).is_none()
        || MEANS
            .iter()
            .any(|name| memmem::find(input.dynamic_symbols.strings, name).is_some())
}

/// A write to code that cannot be made writable is believed only if the instruction itself names
/// the code. A doubtful number is believed only if the function that holds the number also uses it,
/// or contains the address.
fn is_credible(analysis: &AddressAnalysis, usage: &AddressUse, can_write: bool) -> bool {
    let AddressOrigin::Code(address) = usage.value.origin else {
        return true;
    };
    let function_at = |address| analysis.function_at(address);
    let is_local = function_at(usage.source) == function_at(usage.at);
    match usage.kind {
        UseKind::Written(_) if !can_write => usage.source == usage.at,
        // These are kept, because their remedy depends on the other operand: a number that is
        // compared with a return address or an interrupted address is no accident.
        UseKind::Equated(_) | UseKind::Ordered(_) => true,
        _ => {
            !analysis.is_doubtful(address)
                || is_local
                || function_at(usage.source) == function_at(address)
        }
    }
}

/// Replaces each use of an unknown entry of a table by a use of each of its entries.
fn expand_table_entries(
    analysis: &AddressAnalysis,
    uses: Vec<AddressUse>,
    tables: &[u64],
) -> Vec<AddressUse> {
    let (mut all, mut seen) = (Vec::with_capacity(uses.len()), HashSet::new());
    for usage in uses {
        match usage.value.origin {
            // Tables are large, and their entries are very often tested for equality or null, which
            // is harmless. So such a use is not expanded.
            AddressOrigin::AnyEntry(_) if matches!(usage.kind, UseKind::Equated(_)) => {
                all.push(usage)
            }
            AddressOrigin::AnyEntry(place) if seen.insert((place, usage.kind)) => {
                let later = tables.get(tables.partition_point(|&it| it <= place + FIRST_ELEMENT));
                let section_end = analysis.section_end(place).max(place.saturating_add(1));
                let end = later.map_or(section_end, |&it| it.min(section_end));
                let entries = analysis.stored.entries(place..end);
                all.extend(
                    entries
                        .filter(|&it| !analysis.is_doubtful(it))
                        .map(|address| {
                            let mut entry = usage;
                            entry.value.origin = AddressOrigin::Code(address);
                            entry
                        }),
                );
            }
            AddressOrigin::AnyEntry(_) => {}
            _ => all.push(usage),
        }
    }
    all
}
