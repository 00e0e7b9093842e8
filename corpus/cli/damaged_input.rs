//! Files that are damaged at random get an output or one error, in bounded memory.

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use fastrand::Rng;
use relace_harness::build::Variant;
use relace_harness::elf::Elf;
use relace_harness::relace::WORST_LAYOUT;

use crate::support::{listing, with_program};

const DAMAGED_FILES: u64 = 150;

/// The headers, and each section but those for debuggers.
fn regions(file: &Elf) -> Vec<Range<usize>> {
    let sections = file
        .sections
        .iter()
        .filter(|it| !it.name.contains(".debug"));
    let sections: Vec<_> = sections.map(|it| it.file_range.clone()).collect();
    let section_headers = file.bytes.len() - 64 * sections.len()..file.bytes.len();
    let headers = [16..64, 64..64 + 56 * 10, section_headers];
    let regions = headers.into_iter().cycle().take(12).chain(sections);
    regions.filter(|region| region.len() >= 8).collect()
}

fn damage(file: &Elf, seed: u64) -> Vec<u8> {
    let (mut random, regions) = (Rng::with_seed(seed), regions(file));
    let mut bytes = file.bytes.clone();
    for _ in 0..random.usize(1..4) {
        let region = &regions[random.usize(..regions.len())];
        let width = 1 << random.usize(..4);
        let start = region.start + random.usize(..region.len() / width) * width;
        let top = 1 << (8 * width - 1);
        let values = [
            0,
            1,
            top,
            top - 1,
            top >> 2,
            u64::MAX,
            random.u64(..),
            random.u64(..0x8000),
        ];
        let value = values[random.usize(..values.len())];
        bytes[start..start + width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
    bytes
}

fn survives_damage(build: &str, variant: Variant) -> Result<()> {
    with_program(build, &[Variant::TOOL, "prlimit"], |case| {
        let [intact, damaged] = ["intact", "damaged"].map(|it| case.input.with_extension(it));
        variant.derive(&case.input, &intact)?;
        let file = Elf::read(&intact)?;
        let (mut refusals, mut faults) = (0, Vec::new());
        for seed in 0..DAMAGED_FILES {
            let bytes = damage(&file, seed);
            fs::write(&damaged, &bytes)?;
            let flags = if seed % 3 == 0 {
                &["-instrument"]
            } else {
                WORST_LAYOUT
            };
            let mut capped = case.command_under(&["prlimit", "--as=2000000000"], &damaged);
            let output = capped.args(flags).arg("-thread-count=2").output()?;
            let message = String::from_utf8_lossy(&output.stderr);
            match (output.status.code(), listing(&case.folder)?.len()) {
                (Some(0), 1) => fs::remove_file(&case.output)?,
                (Some(1..=99), 0) if message.lines().count() == 1 => refusals += 1,
                _ => {
                    let name = format!("damaged-{}-{seed}", build.replace("::", "."));
                    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
                    fs::write(&kept, bytes)?;
                    faults.push(format!(
                        "{} {flags:?}: {}\n{message:.400}",
                        kept.display(),
                        output.status
                    ));
                }
            }
        }
        ensure!(faults.is_empty(), "{}", faults.join("\n"));
        ensure!(
            (1..DAMAGED_FILES).contains(&refusals),
            "{refusals} were refused"
        );
        Ok(())
    })
}

#[test]
fn damaged_files_with_relocations() -> Result<()> {
    survives_damage("cold_parts::gcc", Variant::Relocations)?;
    survives_damage("relr::lld", Variant::Relocations)
}

#[test]
fn damaged_stripped_files() -> Result<()> {
    survives_damage("known_counts::clang", Variant::Stripped)?;
    survives_damage("switches::gcc-fixed-Os", Variant::Stripped)
}
