//! Checks jump tables: tables of relative entries that were edited in place, and tables of any form
//! that were copied. The map does not say what form a table has, so the form is guessed from the
//! entries. Absolute entries that were edited in place are checked as pointers, in `data`.

use std::collections::BTreeSet;

use rayon::prelude::*;
use relace_linker::Run;

use super::findings::{AddressPair, CheckLog};
use super::isa::CheckedCpu;
use super::map::start_of;
use super::{FileComparison, signed};

const ENTRY: &str = "the table entry";

#[derive(Clone, Copy)]
struct GuessedTableForm {
    width: usize,
    is_relative: bool,
}

impl GuessedTableForm {
    fn target(self, table: u64, entry: &[u8]) -> u64 {
        signed(entry).wrapping_add(if self.is_relative { table } else { 0 })
    }
}

impl<C: CheckedCpu> FileComparison<'_, C> {
    pub(super) fn may_be_table(&self, address: u64) -> bool {
        let leads_to_code =
            |first: i32| self.is_near_code(address.wrapping_add_signed(first.into()));
        self.may_be_distance(address) && self.input.read_i32(address).is_some_and(leads_to_code)
    }

    fn may_be_distance(&self, address: u64) -> bool {
        (self.distances.as_ref()).is_none_or(|places| places.contains(address))
    }

    /// Whether `address` is in code or just past it. The entry for an unreachable case may lead to
    /// the very end of the last function.
    fn is_near_code(&self, address: u64) -> bool {
        self.functions.is_code(address) || self.functions.is_code(address.wrapping_sub(1))
    }

    /// Checks the tables that were found since the last call. A table is taken to end where the
    /// next known one starts, or sooner.
    pub(super) fn check_tables(&self, known: &mut BTreeSet<u64>, log: &mut CheckLog) {
        let mut tables = std::mem::take(&mut log.tables);
        tables.par_sort_unstable();
        tables.retain(|&(table, _)| known.insert(table));
        log.check_each(tables.len(), |index, log| {
            let (table, user) = tables[index];
            let next = known.range(table + 1..).next().copied();
            let copied = self.map.copies.around(table).1.first().map(|it| it.input);
            let limit = next.into_iter().chain(copied).min().unwrap_or(u64::MAX);
            self.check_table(table, limit, user, log);
        });
    }

    fn check_table(&self, table: u64, limit: u64, user: u64, log: &mut CheckLog) {
        let Some(user) = self.functions.containing(user) else {
            return;
        };
        // A second word of 0 or -1 is the upper half of a 64-bit entry, because as a 32-bit entry
        // it would lead to the table itself.
        let is_wide = matches!(self.input.read_i32(table + 4), Some(0 | -1))
            && self.input.read_u64(table) == self.input.read_i32(table).map(|it| it as u64);
        let form = GuessedTableForm {
            width: if is_wide { 8 } else { 4 },
            is_relative: true,
        };
        let [old, new] = [&self.input, &self.output].map(|file| {
            let entries = file.bytes_from(table).chunks_exact(form.width);
            entries.map(move |entry| form.target(table, entry))
        });
        let entries = (table..limit).step_by(form.width).zip(old.zip(new));
        for (address, (old, new)) in entries {
            let is_own = user.range.contains(&old);
            // With no relocation to vouch for it, a word is an entry only if it leads to a block.
            let is_entry = match self.distances {
                Some(_) => self.may_be_distance(address) && self.is_near_code(old),
                None => old == user.range.end || (is_own && self.map.starts_block(old)),
            };
            if !is_entry {
                break;
            }
            let place = AddressPair {
                output: address,
                input: user.range.start,
            };
            log.checked.table_entries += 1;
            if old != new {
                self.check_target(place, ENTRY, old, new, log);
                self.explained.insert_all(address, form.width);
            } else if old != user.range.end && self.map.starts_block(old) {
                self.check_target(place, ENTRY, old, new, log);
            }
        }
    }

    /// Whether the entries of `copy` are distances from the original table, and not from the copy.
    /// A guarded table load needs that, as the code after it still adds the original's address.
    pub(super) fn counts_from_input(&self, copy: &Run) -> bool {
        // One entry can fit both readings by chance, so the reading that fits more of them wins.
        const COMPARED_ENTRIES: u32 = 16;
        let fitting_entries = |base: u64| {
            let offsets = (0..copy.length.min(4 * COMPARED_ENTRIES).into()).step_by(4);
            let targets = offsets.filter_map(|offset| {
                let old = self.input.read_i32(copy.input + offset)?;
                let new = self.output.read_i32(copy.output + offset)?;
                Some((
                    copy.input.wrapping_add_signed(old.into()),
                    base.wrapping_add_signed(new.into()),
                ))
            });
            let fits = |&(old, new): &(u64, u64)| {
                (old == new && self.is_near_code(old)) || self.map.is_point(old, new)
            };
            targets.filter(fits).count()
        };
        fitting_entries(copy.input) > fitting_entries(copy.output)
    }

    pub(super) fn check_copy(&self, copy: Run, log: &mut CheckLog) {
        let Some(table) = self.paired_bytes(start_of(&copy), copy.length as usize) else {
            let problem = "the address map names a table that is not there";
            return log.report(AddressPair::output_only(copy.output), problem);
        };
        let forms = [(4, true), (8, true), (8, false)];
        let forms = forms.map(|(width, is_relative)| GuessedTableForm { width, is_relative });
        let targets = |form: GuessedTableForm| {
            let entries = table.old.chunks_exact(form.width);
            entries.map(move |entry| form.target(copy.input, entry))
        };
        // A copy may be longer than the table, so only its first entries tell the form.
        let plausible_bytes = |form: &GuessedTableForm| {
            let plausible = targets(*form).take_while(|&it| self.is_near_code(it));
            plausible.count() * form.width
        };
        let is_possible =
            |form: &GuessedTableForm| form.is_relative || !self.input.is_position_independent();
        let possible = forms.into_iter().filter(is_possible);
        let form = possible.max_by_key(plausible_bytes).unwrap_or(forms[0]);
        let (form, base) = match self.counts_from_input(&copy) {
            true => (forms[0], copy.input),
            false => (form, copy.output),
        };
        let entries = (copy.output..).step_by(form.width);
        let entries = entries.zip(table.new.chunks_exact(form.width));
        for ((address, entry), old) in entries.zip(targets(form)) {
            let place = AddressPair {
                output: address,
                input: old,
            };
            let new = form.target(base, entry);
            log.checked.table_entries += 1;
            // A word that leads out of the file is past the real table, and may become zero.
            let is_void = new == copy.output && self.input.load_at(old).is_none();
            if !is_void && (new != old || self.map.has_entry(old)) {
                self.check_target(place, ENTRY, old, new, log);
            }
        }
    }
}
