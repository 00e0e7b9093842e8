//! Damage to an output whose new code lies where old code was.

use anyhow::{Result, ensure};

use super::fixture::{RELOCATED, with_rewrite};

const IN_PLACE: &[&str] = &["-lite=0", "-use-old-text", "-skip-funcs=stayer"];

#[test]
fn a_call_to_the_old_address() -> Result<()> {
    with_rewrite(RELOCATED, IN_PLACE, |it| {
        let (call, old, new) = (it.after("at_call")?, it.before("leaf")?, it.after("leaf")?);
        ensure!(old != new && it.section(".text")?.contains(&new));
        let damaged = it.damage().redirect(call + 1, 4, new, old)?;
        damaged.expect(Some("caller"), call, "overwritten")
    })
}

#[test]
fn a_changed_instruction_among_the_old_code() -> Result<()> {
    with_rewrite(RELOCATED, IN_PLACE, |it| {
        let place = it.after("at_constant")?;
        let damaged = it.damage().add(place + 2, 1, 1)?;
        damaged.expect(Some("leaf"), place, "is 8d4703, but this is 8d4704")
    })
}

#[test]
fn a_claim_on_a_function_that_stayed() -> Result<()> {
    with_rewrite(RELOCATED, IN_PLACE, |it| {
        let stayer = it.before("stayer")?;
        let mut damaged = it.damage();
        damaged.map.reused.push(stayer..stayer + 1);
        damaged.map.reused.sort_by_key(|range| range.start);
        damaged.expect(Some("stayer"), stayer, "did not move")
    })
}

#[test]
fn new_code_that_the_map_does_not_claim() -> Result<()> {
    with_rewrite(RELOCATED, IN_PLACE, |it| {
        let mut damaged = it.damage();
        damaged.map.reused.clear();
        damaged.expect(Some("leaf"), it.after("leaf")?, "code that is not there")
    })
}
