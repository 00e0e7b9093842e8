//! A good rewrite of `subject.cpp`, and the means to damage it.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use relace::{Mismatch, Verification};
use relace_harness::elf::{Elf, number};
use relace_harness::process::{run_program, succeed};
use relace_harness::relace::{AddressMap, FULL_JOB};

use crate::support::{Builds, Desk, at_empty_desk};

pub const RELOCATED: &[&str] = &["-fPIE", "-pie", "-Wl,--emit-relocs"];
pub const FIXED: &[&str] = &["-fno-pic", "-no-pie", "-Wl,--emit-relocs"];
pub const UNRELOCATED: &[&str] = &["-fPIE", "-pie"];
pub const TRAPPED: &[&str] = &["-lite=0", "-trap-old-code", "-skip-funcs=stayer"];

pub struct Fixture<'a> {
    pub desk: &'a Desk,
    pub input: Elf,
    pub output: Elf,
    pub map: AddressMap,
}

/// Runs `test` on the full job, for a position-independent file with relocations.
pub fn with_subject(test: impl FnOnce(&Fixture) -> Result<()>) -> Result<()> {
    with_rewrite(RELOCATED, FULL_JOB, test)
}

pub fn with_rewrite(
    compiler_flags: &[&str],
    flags: &[&str],
    test: impl FnOnce(&Fixture) -> Result<()>,
) -> Result<()> {
    static BUILDS: Builds<String> = Builds::new();
    at_empty_desk(&["g++"], |desk| {
        let [input, output, map] = ["input", "output", "map"].map(|name| desk.path(name));
        desk.write("subject.cpp", include_str!("subject.cpp"))?;
        let compile = format!(
            "g++ -O1 -Wl,--export-dynamic-symbol=counted {} subject.cpp -o input",
            compiler_flags.join(" ")
        );
        let printed = BUILDS.make(&compile, &desk.folder, || {
            desk.run(&compile)?;
            run_program(&input)
        })?;
        succeed(
            desk.command(
                "relace input -o output --address-map map --certificate certificate --verify",
            )
            .args(flags),
        )?;
        ensure!(run_program(&output)? == printed);

        let fixture = Fixture {
            desk,
            input: Elf::read(&input)?,
            output: Elf::read(&output)?,
            map: AddressMap::read(&map)?,
        };
        let good = fixture.damage().verify()?;
        ensure!(good.mismatches.is_empty(), "{:#x?}", good.mismatches);
        ensure!(
            fixture
                .damage()
                .verify_with_certificate()?
                .mismatches
                .is_empty()
        );
        test(&fixture)
    })
}

impl Fixture<'_> {
    pub fn path(&self, name: &str) -> PathBuf {
        self.desk.path(name)
    }

    /// The address of a symbol in the input.
    pub fn before(&self, name: &str) -> Result<u64> {
        self.input.address(name)
    }

    /// Where the code at a symbol went. A closing branch comes right after its run.
    pub fn after(&self, name: &str) -> Result<u64> {
        let address = self.before(name)?;
        let mut records = self.map.records.iter().rev();
        let record = records.find(|it| (it.input..=it.input + it.length).contains(&address));
        let record = record.with_context(|| format!("{name} did not move"))?;
        Ok(record.output + (address - record.input))
    }

    /// The addresses of one of the output's sections.
    pub fn section(&self, name: &str) -> Result<Range<u64>> {
        let section = self.output.section(name).context("no such section")?;
        Ok(section.range.clone())
    }

    /// The first aligned word of a section that holds `value`.
    pub fn find_word(&self, section: &str, value: u64) -> Result<u64> {
        let mut places = self.section(section)?.step_by(8);
        let found = places.find(|&place| self.read(place, 8).is_ok_and(|it| it == value));
        found.with_context(|| format!("{section} does not hold {value:#x}"))
    }

    pub fn read(&self, address: u64, width: u64) -> Result<u64> {
        Ok(number(self.output.loaded(&(address..address + width))?))
    }

    pub fn damage(&self) -> Damaged<'_> {
        Damaged {
            fixture: self,
            bytes: self.output.bytes.clone(),
            map: self.map.clone(),
        }
    }
}

/// A copy of the output and of its map.
pub struct Damaged<'a> {
    fixture: &'a Fixture<'a>,
    pub bytes: Vec<u8>,
    pub map: AddressMap,
}

impl Damaged<'_> {
    pub fn write(mut self, address: u64, bytes: &[u8]) -> Result<Self> {
        let offset = self.fixture.output.file_offset(address)?;
        self.bytes[offset..offset + bytes.len()].copy_from_slice(bytes);
        Ok(self)
    }

    /// Adds to the number of `width` bytes at `address`.
    pub fn add(self, address: u64, width: usize, amount: u64) -> Result<Self> {
        let sum = (self.fixture.read(address, width as u64)?).wrapping_add(amount);
        self.write(address, &sum.to_le_bytes()[..width])
    }

    /// Makes the field of `width` bytes at `address` name `to`, where it named `from`.
    pub fn redirect(self, address: u64, width: usize, from: u64, to: u64) -> Result<Self> {
        self.add(address, width, to.wrapping_sub(from))
    }

    /// Saves both files, as `damaged` and `damaged.map`.
    pub fn save(&self) -> Result<()> {
        self.map.write(&self.fixture.path("damaged.map"))?;
        Ok(fs::write(self.fixture.path("damaged"), &self.bytes)?)
    }

    pub fn verify(&self) -> Result<Verification> {
        self.save()?;
        let [input, output, map] =
            ["input", "damaged", "damaged.map"].map(|name| self.fixture.path(name));
        Ok(relace::verify(&input, &output, Some(&map))?)
    }

    pub fn verify_with_certificate(&self) -> Result<Verification> {
        self.save()?;
        let [input, output, certificate] =
            ["input", "damaged", "certificate"].map(|name| self.fixture.path(name));
        Ok(relace::verify_certificate(&input, &output, &certificate)?)
    }

    /// Requires a mismatch with this function and address, whose problem holds `words`.
    pub fn expect(&self, function: Option<&str>, address: u64, words: &str) -> Result<()> {
        let mismatches = self.verify()?.mismatches;
        let is_expected = |it: &Mismatch| {
            (it.function.as_deref(), it.address) == (function, address)
                && it.problem.contains(words)
        };
        ensure!(
            mismatches.iter().any(is_expected),
            "expected {words:?} in {function:?} at {address:#x}, but got {mismatches:#x?}"
        );
        Ok(())
    }
}
