//! Damage to tables, pointers and other data.

use anyhow::Result;
use relace_harness::elf::number;
use relace_harness::relace::FULL_JOB;

use super::fixture::{FIXED, RELOCATED, TRAPPED, UNRELOCATED, with_rewrite, with_subject};

#[test]
fn a_wrong_table_entry() -> Result<()> {
    with_rewrite(RELOCATED, TRAPPED, |it| {
        let (first, second) = (it.before("at_table")?, it.before("at_table")? + 4);
        let other_case = it.output.loaded(&(first..second))?;
        let swapped = it.damage().write(second, other_case)?;
        swapped.expect(Some("chooser"), second, "the table entry leads to")?;
        let old_entry = it.input.loaded(&(second..second + 4))?;
        let stale = it.damage().write(second, old_entry)?;
        stale.expect(Some("chooser"), second, "was overwritten")
    })
}

#[test]
fn a_wrong_entry_in_a_private_copy() -> Result<()> {
    with_rewrite(UNRELOCATED, FULL_JOB, |it| {
        let (first, second) = (it.after("at_table")?, it.after("at_table")? + 4);
        let other_case = it.output.loaded(&(first..second))?;
        let swapped = it.damage().write(second, other_case)?;
        swapped.expect(Some("chooser"), second, "the table entry leads to")?;
        let zero = it.damage().write(second, &[0; 4])?;
        zero.expect(Some("chooser"), second, "the table entry leads to")
    })
}

#[test]
fn a_wrong_pointer() -> Result<()> {
    with_rewrite(FIXED, TRAPPED, |it| {
        let (place, new) = (it.before("at_pointer")?, it.after("other")?);
        let astray = it.damage().redirect(place, 8, new, it.after("leaf")?)?;
        astray.expect(Some("other"), place, &format!("moved to {new:#x}"))?;
        let stale = it.damage().redirect(place, 8, new, it.before("other")?)?;
        stale.expect(Some("other"), place, "was overwritten")
    })
}

#[test]
fn a_wrong_packed_pointer() -> Result<()> {
    let packed = [RELOCATED, &["-Wl,-z,pack-relative-relocs"]].concat();
    with_rewrite(&packed, TRAPPED, |it| {
        it.section(".relr.dyn")?;
        let place = it.before("at_pointer")?;
        let stale = (it.damage()).redirect(place, 8, it.after("other")?, it.before("other")?);
        stale?.expect(Some("other"), place, "was overwritten")
    })
}

#[test]
fn addresses_that_the_loader_reads() -> Result<()> {
    with_subject(|it| {
        for (section, function, words) in [
            (".rela.dyn", "other", "the relocation leads to"),
            (".dynsym", "counted", "the dynamic symbol leads to"),
            (".dynamic", "_init", "the dynamic entry leads to"),
        ] {
            let place = (it.find_word(section, it.after(function)?))
                .or_else(|_| it.find_word(section, it.before(function)?))?;
            let damaged = it.damage().add(place, 8, 1)?;
            damaged.expect(Some(function), place, words)?;
        }
        let place = it.find_word(".dynamic", it.section(".gnu.hash")?.start)?;
        (it.damage().add(place, 8, 8)?).expect(None, place, ".gnu.hash is at")
    })
}

#[test]
fn a_wrong_entry_point() -> Result<()> {
    const ENTRY_FIELD: u64 = 24;
    with_subject(|it| {
        let (entry, main) = (number(&it.output.bytes[24..32]), it.after("main")?);
        let damaged = it.damage().redirect(ENTRY_FIELD, 8, entry, main)?;
        damaged.expect(Some("_start"), main, "the entry point")
    })
}

#[test]
fn a_change_that_the_map_does_not_explain() -> Result<()> {
    with_subject(|it| {
        let place = it.before("at_number")?;
        let damaged = it.damage().add(place, 1, 1)?;
        damaged.expect(None, place, "a byte of .rodata changed from 0x07 to 0x08")?;
        let place = it.section(".plt")?.start;
        (it.damage().write(place, &[0xcc])?).expect(None, place, "a byte of .plt changed")
    })
}

#[test]
fn added_dynamic_symbols_that_a_lookup_could_find_or_that_name_no_code() -> Result<()> {
    with_rewrite(UNRELOCATED, FULL_JOB, |it| {
        let (symbols, hashes) = (it.section(".dynsym")?, it.section(".gnu.hash")?);
        let last = symbols.end - 24;
        assert_eq!(it.read(last + 8, 8)?, it.after("counted")?);
        for (field, width) in [(0, 4), (4, 1), (6, 2), (12, 4), (20, 4)] {
            let damaged = it.damage().add(last + field, width, 16)?;
            damaged.expect(None, last, "no weak name for moved code")?;
        }
        let damaged = it.damage().add(hashes.end - 4, 4, 2)?;
        damaged.expect(None, hashes.start, "does not fit the added dynamic symbols")
    })
}

#[test]
fn a_target_of_a_table_that_the_rewriter_overlooked() -> Result<()> {
    for build in [RELOCATED, UNRELOCATED] {
        with_rewrite(build, FULL_JOB, |it| {
            let (table, entry) = (it.before("at_table")?, it.before("at_table")? + 4);
            let target =
                table.wrapping_add(number(it.input.loaded(&(entry..entry + 4))?) as i32 as u64);
            let read = it.after("at_table").unwrap_or(table);
            let distance = target.wrapping_sub(read) as u32;
            let mut damaged = it
                .damage()
                .write(read + 4, &distance.to_le_bytes())?
                .write(target, &[0xcc])?;
            damaged.map.records.retain(|record| record.input != target);
            damaged.expect(Some("chooser"), read + 4, "was overwritten")
        })?;
    }
    Ok(())
}
