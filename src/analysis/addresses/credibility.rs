//! Sifts what the walks report, before any of it becomes a mark.

use hashbrown::HashSet;
use memchr::memmem;
use object::elf;
use rayon::prelude::*;

use super::AddressAnalysis;
use super::facts::{Origin, Use, UseKind};
use crate::binary::{Input, Segment};

/// Code may name the fields of a table's first element. Any later address that it names starts the
/// next table.
const FIRST_ELEMENT: u64 = 64;

/// The uses that can happen, each of a single address, in order. `tables` are the sorted addresses of data
/// that code names, near stored code addresses.
pub(super) fn sift(program: &AddressAnalysis, uses: Vec<Use>, tables: &[u64]) -> Vec<Use> {
    let mut uses = with_each_entry(program, uses, tables);
    let can_write = can_write_code(program.input);
    uses.retain(|it| is_credible(program, it, can_write));
    uses.par_sort_unstable();
    uses.dedup();
    uses
}

/// Whether the file's own code could write to its code without a fault. It takes a segment that is
/// writable already, or a system call, which a file that imports none makes only if it is static.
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

/// A walk follows paths that cannot happen, and in a fixed-address file numbers that are no address.
fn is_credible(program: &AddressAnalysis, one: &Use, can_write: bool) -> bool {
    let Origin::Code(address) = one.value.origin else {
        return true;
    };
    let holder = |address| program.holder(address);
    let is_local = holder(one.source) == holder(one.at);
    match one.kind {
        UseKind::Written(_) if !can_write => one.source == one.at,
        // Whether it meets a return address or a faulting address decides these.
        UseKind::Equated(_) | UseKind::Ordered(_) => true,
        _ => !program.is_doubtful(address) || is_local || holder(one.source) == holder(address),
    }
}

/// Replaces each use of a table's entries by one for each entry.
fn with_each_entry(program: &AddressAnalysis, uses: Vec<Use>, tables: &[u64]) -> Vec<Use> {
    let (mut all, mut seen) = (Vec::with_capacity(uses.len()), HashSet::new());
    for one in uses {
        match one.value.origin {
            // Tables are large, and tests of their entries for equality or null very common.
            Origin::Entries(_) if matches!(one.kind, UseKind::Equated(_)) => all.push(one),
            Origin::Entries(place) if seen.insert((place, one.kind)) => {
                let later = tables.get(tables.partition_point(|&it| it <= place + FIRST_ELEMENT));
                let entries = program.stored.entries(
                    place
                        ..later.into_iter().copied().fold(
                            program.section_end(place).max(place.saturating_add(1)),
                            u64::min,
                        ),
                );
                all.extend(
                    entries
                        .filter(|&it| !program.is_doubtful(it))
                        .map(|address| {
                            let mut entry = one;
                            entry.value.origin = Origin::Code(address);
                            entry
                        }),
                );
            }
            Origin::Entries(_) => {}
            _ => all.push(one),
        }
    }
    all
}
