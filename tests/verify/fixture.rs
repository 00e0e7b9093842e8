//! A good rewrite of `subject.cpp`, and the means to damage it.

use std::fs;
use std::io::{Write, stderr};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection};
use relace::{Mismatch, Verification};
use relace_harness::elf::Elf;
use relace_harness::process::{command, run_program, succeed};
use relace_harness::relace::{FULL_JOB, Relace};
use relace_harness::tools;

pub const RELOCATED: &[&str] = &["-fPIE", "-pie", "-Wl,--emit-relocs"];
pub const FIXED: &[&str] = &["-fno-pic", "-no-pie", "-Wl,--emit-relocs"];
pub const UNRELOCATED: &[&str] = &["-fPIE", "-pie"];
pub const TRAPPED: &[&str] = &["-lite=0", "-trap-old-code", "-skip-funcs=stayer"];

const MAP_HEADER_SIZE: usize = 32;

/// A record of the saved map, read as the manual describes it.
#[derive(Clone, Copy)]
pub struct Record {
    pub input: u64,
    pub output: u64,
    pub length: u64,
}

pub struct Fixture {
    pub relace: Relace,
    pub folder: PathBuf,
    pub input: Elf,
    pub output: Elf,
    pub records: Vec<Record>,
    reused: Vec<Range<u64>>,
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
    if let Some(excuse) = tools::excuse(vec!["g++"]) {
        // Unlike `eprintln!`, this is not captured and hidden.
        return Ok(writeln!(stderr(), "skipping a verifier test: {excuse}")?);
    }
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let [input, output, map] = ["input", "output", "map"].map(|name| root.path().join(name));
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/verify/subject.cpp");
    let mut compiler = command("g++");
    compiler.args(["-O1", "-Wl,--export-dynamic-symbol=counted"]);
    succeed(
        compiler
            .args(compiler_flags)
            .arg(source)
            .arg("-o")
            .arg(&input),
    )?;
    let relace = Relace::locate(option_env!("CARGO_BIN_EXE_relace"))?;
    let mut rewrite = relace.command(&input, &output);
    succeed(rewrite.args(flags).arg("--address-map").arg(&map))?;
    ensure!(run_program(&input)? == run_program(&output)?);

    let map = fs::read(map)?;
    let (mut rest, mut reused) = (&map[MAP_HEADER_SIZE..], Vec::new());
    if map[8] == 2 {
        let ranges;
        (ranges, rest) = rest[8..].split_at(16 * number(&rest[..8]) as usize);
        reused.extend(
            ranges
                .chunks(16)
                .map(|it| number(&it[..8])..number(&it[8..])),
        );
    }
    let records = rest.chunks_exact(20).map(|it| Record {
        input: number(&it[..8]),
        output: number(&it[8..16]),
        length: number(&it[16..]),
    });
    let fixture = Fixture {
        relace,
        folder: root.path().to_owned(),
        input: Elf::read(&input)?,
        output: Elf::read(&output)?,
        records: records.collect(),
        reused,
    };
    let good = fixture.damage().verify()?;
    ensure!(good.mismatches.is_empty(), "{:#x?}", good.mismatches);
    test(&fixture)
}

/// A little-endian number.
pub fn number(bytes: &[u8]) -> u64 {
    (bytes.iter().rev()).fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

impl Fixture {
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// The address of a symbol in the input.
    pub fn before(&self, name: &str) -> Result<u64> {
        let symbol = self.input.symbol(name).context("no such symbol")?;
        Ok(symbol.range.start)
    }

    /// Where the code at a symbol went. A closing branch comes right after its run.
    pub fn after(&self, name: &str) -> Result<u64> {
        let address = self.before(name)?;
        let mut records = self.records.iter().rev();
        let record = records.find(|it| (it.input..=it.input + it.length).contains(&address));
        let record = record.with_context(|| format!("{name} did not move"))?;
        Ok(record.output + (address - record.input))
    }

    /// The addresses of one of the output's sections.
    pub fn section(&self, name: &str) -> Result<Range<u64>> {
        let file = object::File::parse(&*self.output.bytes)?;
        let section = file.section_by_name(name).context("no such section")?;
        Ok(section.address()..section.address() + section.size())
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
            records: self.records.clone(),
            reused: self.reused.clone(),
        }
    }
}

/// A copy of the output and of its map.
pub struct Damaged<'a> {
    fixture: &'a Fixture,
    pub bytes: Vec<u8>,
    pub reused: Vec<Range<u64>>,
    pub records: Vec<Record>,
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
        let mut map = fs::read(self.fixture.path("map"))?;
        map.truncate(MAP_HEADER_SIZE);
        if map[8] == 2 {
            map.extend((self.reused.len() as u64).to_le_bytes());
            let words = self.reused.iter().flat_map(|it| [it.start, it.end]);
            map.extend(words.flat_map(u64::to_le_bytes));
        }
        for record in &self.records {
            map.extend(record.input.to_le_bytes());
            map.extend(record.output.to_le_bytes());
            map.extend((record.length as u32).to_le_bytes());
        }
        map.extend(xxhash_rust::xxh3::xxh3_64(&map).to_le_bytes());
        fs::write(self.fixture.path("damaged.map"), map)?;
        Ok(fs::write(self.fixture.path("damaged"), &self.bytes)?)
    }

    pub fn verify(&self) -> Result<Verification> {
        self.save()?;
        let [input, output, map] =
            ["input", "damaged", "damaged.map"].map(|name| self.fixture.path(name));
        Ok(relace::verify(&input, &output, Some(&map))?)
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
