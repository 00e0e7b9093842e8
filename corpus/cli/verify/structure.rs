//! Damage to the headers, and damage at random.

use anyhow::{Context, Result, ensure};
use object::elf::{PT_GNU_STACK, PT_LOAD, PT_PHDR, ProgramType};
use relace_harness::elf::number;

use super::fixture::{Fixture, with_subject};

const FLAGS: u64 = 4;
const OFFSET: u64 = 8;
const ADDRESS: u64 = 16;
const FILE_SIZE: u64 = 32;
const ALIGNMENT: u64 = 48;

/// Where the last program header of a kind lies, and the address that it holds. Of the loads, only
/// those count whose offset is not their address, as any alignment fits the others.
fn header(it: &Fixture, kind: ProgramType) -> Result<(u64, u64)> {
    let mut places = (0..it.read(56, 2)?).rev().map(|index| 64 + 56 * index);
    let is_shifted = |place| it.read(place + OFFSET, 8).ok() != it.read(place + ADDRESS, 8).ok();
    let place = places.find(|&place| {
        it.read(place, 4).is_ok_and(|it| it == u64::from(kind.0))
            && (kind != PT_LOAD || is_shifted(place))
    });
    let place = place.context("no such program header")?;
    Ok((place, it.read(place + ADDRESS, 8)?))
}

#[test]
fn wrong_program_headers() -> Result<()> {
    with_subject(|it| {
        for (kind, field, value, words) in [
            (PT_LOAD, FLAGS, &[7][..], "writable and executable"),
            (PT_LOAD, ALIGNMENT, &[0, 0, 0, 1], "modulo its alignment"),
            (PT_GNU_STACK, FLAGS, &[7], "gone or changed"),
            (
                PT_PHDR,
                FILE_SIZE,
                &[56, 0],
                "does not lead to what it names",
            ),
        ] {
            let (place, address) = header(it, kind)?;
            let damaged = it.damage().write(place + field, value)?;
            damaged.expect(None, address, words)?;
            let unmapped = relace::verify(&it.path("input"), &it.path("damaged"), None)?;
            ensure!(unmapped.is_structure_only && !unmapped.mismatches.is_empty());
        }
        Ok(())
    })
}

#[test]
fn code_that_strip_would_lose() -> Result<()> {
    with_subject(|it| {
        let (text, mut damaged) = (it.section(".text")?, it.damage());
        let table = number(&damaged.bytes[40..48]) as usize;
        let mut headers = damaged.bytes[table..].chunks_exact_mut(64);
        let header = headers.find(|header| number(&header[16..24]) == text.start);
        header.context("no section header")?[32..40].copy_from_slice(&16u64.to_le_bytes());
        damaged.expect(None, text.start + 16, "outside all sections")
    })
}

#[test]
fn a_truncated_output_is_a_mismatch() -> Result<()> {
    with_subject(|it| {
        let mut damaged = it.damage();
        damaged.bytes.truncate(5000);
        damaged.expect(None, 0, "truncated")
    })
}

#[test]
fn random_damage_never_panics() -> Result<()> {
    with_subject(|it| {
        let mut random = fastrand::Rng::with_seed(1);
        let size = it.output.bytes.len();
        let sections = it.output.sections.iter().map(|it| it.file_range.clone());
        let mut parts: Vec<_> = sections.filter(|range| !range.is_empty()).collect();
        parts.extend([0..1000, size - 2000..size]);
        let mut caught = 0;
        for round in 0..600 {
            let mut damaged = it.damage();
            for _ in 0..3 {
                let part = parts[random.usize(..parts.len())].clone();
                damaged.bytes[random.usize(part)] = [random.u8(..), 0xff, 0x80][round % 3];
            }
            let record = random.usize(..damaged.map.records.len());
            match round % 4 {
                0 => damaged.map.records[record].length = random.u64(..=0xffff),
                1 => damaged.map.records[record].output ^= 1 << random.u32(..47),
                _ => {}
            }
            // Damage to the build id makes it another file, which is an error.
            caught += usize::from(damaged.verify().is_ok_and(|it| !it.mismatches.is_empty()));
        }
        ensure!(caught > 480, "only {caught} were caught");
        Ok(())
    })
}
