//! Checks an output against its input, trusting nothing but the two files and the address map.
//!
//! The map is only a claim about which bytes stand for which. Every record is checked, and so is
//! every way from one record to the next, so whatever can run in the output matches the input.

mod call_sites;
mod data;
mod exports;
mod findings;
mod flow;
mod frames;
mod functions;
mod instructions;
pub(crate) mod isa;
mod map;
mod old_code;
mod relocated;
mod replacements;
mod reuse;
mod sections;
mod sorted;
mod structure;
mod tables;
mod targets;
mod unwinding;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use relace_linker::{InputFile, Run};

pub use self::findings::{Checked, Mismatch, Verification};
use self::findings::{Findings, Place};
use self::frames::{Entries, Unwinding};
use self::functions::Functions;
use self::map::{Map, start_of, whole_run};
use self::relocated::Relocated;
use self::sections::Sections;
use self::sorted::{ByteSet, Sorted};
use crate::binary::Elf;
pub(crate) use crate::commands::commit::SignOff;
use crate::formats::saved_map::SavedMap;
use crate::support::error::Error;
use crate::support::threads::in_thread_pool;

/// Checks that `output` does what `input` does, given the map that the rewrite saved.
///
/// Without a map only the ELF structure is checked. A wrong output is no error: the result lists
/// its mismatches. An error means that a file cannot be read, or that the map is of other files.
///
/// ```no_run
/// let map = std::path::Path::new("server.map");
/// let verification = relace::verify("server".as_ref(), "server.fast".as_ref(), Some(map))?;
/// for mismatch in &verification.mismatches {
///     println!("{mismatch}");
/// }
/// # Ok::<(), relace::Error>(())
/// ```
pub fn verify(
    input: &Path,
    output: &Path,
    address_map: Option<&Path>,
) -> Result<Verification, Error> {
    in_thread_pool(None, || verify_files(input, output, address_map))
}

fn verify_files(
    input_path: &Path,
    output_path: &Path,
    map_path: Option<&Path>,
) -> Result<Verification> {
    let bytes = InputFile::open(input_path)?;
    let input =
        Elf::parse(&bytes).with_context(|| format!("cannot read {}", input_path.display()))?;
    let output = InputFile::open(output_path)?;
    let read_map = |path: &Path| {
        let bytes = InputFile::open(path)?;
        let check = |map: SavedMap| {
            let (input_name, output_name) = (input_path.display(), output_path.display());
            ensure!(
                map.is_of_input(&input),
                "it was made from another input than {input_name}"
            );
            ensure!(
                Elf::parse(&output).map_or(true, |output| map.is_of_output(&output)),
                "it was made with another output than {output_name}: the build ids differ"
            );
            Ok(map)
        };
        (SavedMap::decode(&bytes).and_then(check))
            .with_context(|| format!("cannot use the address map {}", path.display()))
    };
    let map = map_path.map(read_map).transpose()?;
    let records = map.as_ref().map(|map| &map.runs[..]);
    let reused = map.as_ref().map_or(&[][..], |map| &map.reused);
    Ok(compare(&input, &output, records, reused))
}

/// What has been read from the two files and the map. The checks only add to its sets.
struct Subject<'a> {
    input: &'a Elf<'a>,
    output: &'a Elf<'a>,
    map: Map<'a>,
    sections: Sections<'a>,
    functions: Functions<'a>,
    relocated: Sorted<Relocated>,
    distances: Option<ByteSet<'a>>,
    constant_slots: Vec<(u64, u64)>,
    old_unwinding: Unwinding,
    new_unwinding: Unwinding,
    /// The input's bytes whose changes some check has passed judgement on.
    explained: ByteSet<'a>,
    /// The input addresses of the points that something leads to.
    entered: ByteSet<'a>,
}

pub(crate) fn compare(
    input: &Elf,
    output: &[u8],
    records: Option<&[Run]>,
    reused: &[Range<u64>],
) -> Verification {
    let mut findings = Findings::default();
    let output = match Elf::parse(output) {
        Ok(output) => output,
        Err(error) => {
            findings.report(Place::default(), format!("{error:#}"));
            return findings.conclude(None);
        }
    };
    structure::check(input, &output, &mut findings);
    let sections = Sections::pair(input, &output, reused, &mut findings);
    let read_output = || {
        let bytes = frames::readable_section(&output);
        let (entries, outcome) = Entries::read(&output, &bytes);
        match outcome {
            Ok(()) => structure::check_search_table(&output, &entries, &mut findings),
            Err(error) => findings.report(
                Place::bare(entries.extent.start),
                format!(".eh_frame cannot be read: {error}"),
            ),
        }
        records.map(|_| Unwinding::read(&output, &entries))
    };
    let read_input = || {
        let map = Map::new(records?, &output, &sections);
        let bytes = frames::readable_section(input);
        let (entries, _) = Entries::read(input, &bytes);
        let ranges: Vec<_> = entries.list.iter().map(|it| it.0.clone()).collect();
        let functions = Functions::find(input, &ranges, &map);
        Some((map, functions, Unwinding::read(input, &entries)))
    };
    let (Some(new_unwinding), Some((map, functions, old_unwinding))) =
        rayon::join(read_output, read_input)
    else {
        return findings.conclude(None);
    };
    let subject = Subject {
        input,
        output: &output,
        relocated: relocated::read(input, &functions, &sections.got),
        distances: relocated::distances(input),
        explained: ByteSet::new(input),
        entered: ByteSet::new(input),
        constant_slots: relocated::constant_slots(input),
        map,
        sections,
        functions,
        old_unwinding,
        new_unwinding,
    };
    subject.check(&mut findings);
    findings.conclude(Some(&subject.functions))
}

impl Subject<'_> {
    fn check(&self, findings: &mut Findings) {
        let Map {
            points,
            runs,
            copies,
            ..
        } = &self.map;
        self.check_reuse(findings);
        findings.check_each(points.len(), |index, findings| {
            self.check_point(start_of(&points[index]), findings);
        });
        findings.check_each(runs.len(), |index, findings| {
            if let Some(run) = whole_run(runs, index) {
                self.check_run(run, findings);
            }
        });
        findings.check_each(copies.len(), |index, findings| {
            if let Some(copy) = whole_run(copies, index) {
                self.check_copy(copy, findings);
            }
        });
        let stretches = &self.functions.stretches;
        findings.check_each(stretches.len(), |index, findings| {
            self.check_stretch(&stretches[index], findings);
        });
        self.check_stored_addresses(findings);
        self.check_added_exports(findings);
        // Points, old code and tables lead to each other.
        let visited = ByteSet::new(self.input);
        let mut known_tables = BTreeSet::new();
        while !(findings.entered.is_empty()
            && findings.reached.is_empty()
            && findings.tables.is_empty())
        {
            let mut entered = std::mem::take(&mut findings.entered);
            entered.sort_unstable();
            findings.check_each(entered.len(), |index, findings| {
                self.check_entry(entered[index], findings)
            });
            self.check_reached(&visited, findings);
            self.check_tables(&mut known_tables, findings);
        }
        targets::check_agreement(findings);
        self.find_unexplained_changes(findings);
    }
}

/// A little-endian number of up to eight bytes.
#[inline]
fn unsigned(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => (bytes.iter().rev()).fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

#[inline]
fn signed(bytes: &[u8]) -> u64 {
    let unused = 64 - 8 * bytes.len() as u32;
    (unsigned(bytes).wrapping_shl(unused) as i64).wrapping_shr(unused) as u64
}
