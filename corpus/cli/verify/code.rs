//! Damage to instructions, new and old.

use anyhow::{Context, Result, ensure};
use relace_harness::relace::{FULL_JOB, WORST_LAYOUT};

use super::fixture::{
    Damaged, FIXED, Fixture, RELOCATED, TRAPPED, UNRELOCATED, with_rewrite, with_subject,
};

const INT3: u8 = 0xcc;

#[test]
fn a_changed_instruction() -> Result<()> {
    with_subject(|it| {
        let place = it.after("at_constant")?;
        let damaged = it.damage().add(place + 2, 1, 1)?;
        damaged.expect(Some("leaf"), place, "is 8d4703, but this is 8d4704")
    })
}

#[test]
fn a_call_to_another_function() -> Result<()> {
    with_subject(|it| {
        let (call, leaf, other) = (it.after("at_call")?, it.after("leaf")?, it.after("other")?);
        let damaged = it.damage().redirect(call + 1, 4, leaf, other)?;
        damaged.expect(Some("caller"), call, &format!("leads to {other:#x}"))
    })
}

#[test]
fn an_old_address_is_a_good_target_unless_it_is_trapped() -> Result<()> {
    fn call_old_body<'a>(it: &'a Fixture) -> Result<Damaged<'a>> {
        let field = it.after("at_call")? + 1;
        (it.damage()).redirect(field, 4, it.after("leaf")?, it.before("leaf")?)
    }
    with_subject(|it| {
        ensure!(call_old_body(it)?.verify()?.mismatches.is_empty());
        // Once it can run, the old body must be whole.
        let inner = it.before("leaf")? + 3;
        let damaged = call_old_body(it)?.write(inner, &[INT3])?;
        damaged.expect(Some("leaf"), inner, "but this is cc")
    })?;
    with_rewrite(RELOCATED, TRAPPED, |it| {
        call_old_body(it)?.expect(Some("caller"), it.after("at_call")?, "was overwritten")
    })
}

#[test]
fn a_wrong_branch() -> Result<()> {
    with_subject(|it| {
        let branch = it.after("at_branch")?;
        let other_test = it.damage().add(branch, 1, 2)?;
        other_test.expect(Some("caller"), branch, "tests something else")?;
        let inverted = it.damage().write(branch, &[0x74])?;
        inverted.expect(Some("caller"), branch, "control goes to")?;
        let elsewhere = it.damage().write(branch + 1, &[0])?;
        elsewhere.expect(Some("caller"), branch, "control goes to")?;
        let unconditional = it.damage().write(branch, &[0xeb])?;
        unconditional.expect(Some("caller"), branch, "control goes to")
    })
}

#[test]
fn a_load_from_other_data() -> Result<()> {
    with_subject(|it| {
        let (load, wrong) = (it.after("at_load")?, it.before("at_number")? + 4);
        let damaged = it.damage().add(load + 2, 4, 4)?;
        damaged.expect(Some("caller"), load, &format!("leads to {wrong:#x}"))
    })
}

#[test]
fn a_function_with_two_addresses() -> Result<()> {
    with_subject(|it| {
        let place = it.after("at_address")?;
        let damaged = (it.damage()).redirect(place + 3, 4, it.after("other")?, it.before("other")?);
        damaged?.expect(Some("other"), place, "pointers disagree")
    })
}

#[test]
fn absolute_operands() -> Result<()> {
    with_rewrite(FIXED, TRAPPED, |it| {
        let (address, plain) = (it.after("at_immediate")?, it.after("at_lookalike")?);
        let stale = (it.damage()).redirect(address + 1, 4, it.after("other")?, it.before("other")?);
        stale?.expect(Some("absolute"), address, "was overwritten")?;
        let changed = it.damage().add(plain + 1, 4, 1)?;
        changed.expect(Some("absolute"), plain, "is 0x1235 in place of 0x1234")
    })
}

#[test]
fn code_that_stayed() -> Result<()> {
    with_rewrite(RELOCATED, TRAPPED, |it| {
        let start = it.before("stayer")?;
        let trapped = it.damage().write(start, &[INT3])?;
        trapped.expect(Some("stayer"), start, "but this is cc")?;
        let jump = it.before("at_old_jump")?;
        let astray = it.damage().add(jump + 1, 4, 0x1000)?;
        astray.expect(Some("stayer"), jump, "the call or jump leads to")
    })
}

#[test]
fn a_wrong_forwarding_jump() -> Result<()> {
    with_rewrite(UNRELOCATED, FULL_JOB, |it| {
        let jump = it.before("other")? + 4;
        ensure!(it.read(jump, 1)? == 0xe9, "other is not forwarded");
        let damaged = (it.damage()).redirect(jump + 1, 4, it.after("other")?, it.after("leaf")?);
        damaged?.expect(Some("other"), jump, "but this is e9")
    })
}

#[test]
fn a_counter_among_the_programs_data() -> Result<()> {
    const INCREMENT: u64 = 0x05ff48;
    let counts = tempfile::tempdir()?;
    let file = format!("-instrumentation-file={}/counts", counts.path().display());
    with_rewrite(RELOCATED, &["-instrument", &file], |it| {
        let leaf = it.output.symbol("leaf").context("leaf has no symbol")?;
        let mut places = leaf.range.clone();
        let place = places.find(|&place| it.read(place, 3).is_ok_and(|it| it == INCREMENT));
        let place = place.context("leaf has no counter")?;
        let distance = it.before("at_pointer")?.wrapping_sub(place + 7) as u32;
        let damaged = it.damage().write(place + 3, &distance.to_le_bytes())?;
        damaged.expect(Some("leaf"), place, "but this is 48ff05")
    })
}

#[test]
fn every_byte_of_a_scattered_function_matters() -> Result<()> {
    with_rewrite(RELOCATED, WORST_LAYOUT, |it| {
        let is_fragment = |name: &str| {
            let function = name.split('.').next().unwrap_or_default();
            ["caller", "counted", "chooser"].contains(&function)
        };
        let symbols = it.output.symbols.iter().filter(|it| is_fragment(&it.name));
        let new_code = it.section(".text")?.start;
        let bytes = symbols.flat_map(|symbol| symbol.range.clone());
        let bytes: Vec<u64> = bytes.filter(|&address| address >= new_code).collect();
        ensure!(bytes.len() > 70, "only {} bytes were found", bytes.len());
        for address in bytes {
            let mismatches = it.damage().add(address, 1, 0x41)?.verify()?.mismatches;
            ensure!(!mismatches.is_empty(), "damage at {address:#x} passed");
        }
        Ok(())
    })
}

#[test]
fn a_trap_in_place_of_a_tail_call_to_the_plt() -> Result<()> {
    with_subject(|it| {
        let place = it.after("at_tail_call")?;
        (it.damage().write(place, &[INT3])?).expect(Some("leaver"), place, "but this is cc")
    })
}

#[test]
fn old_code_that_runs_on_into_a_trap() -> Result<()> {
    with_rewrite(RELOCATED, &["-lite=0", "-skip-funcs=faller"], |it| {
        let next = it.before("fallen")?;
        let damaged = it.damage().write(next, &[INT3; 5])?;
        ensure!(!damaged.verify()?.mismatches.is_empty());
        Ok(())
    })
}

#[test]
fn pointers_to_two_functions_that_became_equal() -> Result<()> {
    with_subject(|it| {
        // Each of these has the same code as the other, and a pointer in `twins`.
        let (first, second) = (it.after("first_twin")?, it.after("second_twin")?);
        let (old, pointer) = (
            it.before("second_twin")?,
            it.find_word(".rela.dyn", second)?,
        );
        let mut damaged = it.damage().redirect(pointer, 8, second, first)?;
        damaged = damaged.write(it.before("twins")? + 8, &first.to_le_bytes())?;
        damaged = damaged.write(old, it.input.loaded(&(old..old + 6))?)?;
        (damaged.map.records.iter_mut().filter(|it| it.input == old))
            .for_each(|it| it.output = first);
        damaged.expect(Some("second_twin"), pointer, "now equals")
    })
}
