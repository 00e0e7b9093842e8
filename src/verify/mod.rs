//! Checks that an output does what its input does, from nothing but the two files and the address
//! map.
//!
//! A rewriter that makes a mistake usually makes a file that loads and runs, until it takes the one
//! wrong branch. The verifier is a second opinion. It may use only `support` and `formats`, and has
//! its own ELF reader and its own knowledge of the CPU, so it shares no code with what it checks.
//!
//! The address map translates input addresses to output addresses, and holds three kinds of record.
//! A *run* is a range of instructions that was copied. A *point* has no length, and says where a
//! block that is reached by its address now starts, or which instruction some new code stands for.
//! A *copy* is a jump table that was duplicated.
//!
//! ```text
//! input                               output
//! 1000  f: test %edi, %edi   -run->   5000  f: test %edi, %edi
//! 1002     je   1009                  5002     jne  6000
//! 1004     call g            -run->   6000     call g
//!                                     6005     jmp  5008
//! 1009     ret               -run->   5008     ret
//! ```
//!
//! The map is only a claim, and a wrong or missing record is a mismatch like any other. The
//! argument is an induction over execution. Every address that the program can start from or hold
//! leads to matching code in both files. Every run has the input's bytes, except for fields that
//! name matching addresses. Every way from the end of a run leads to matching code again. Last,
//! every changed byte of the input's sections must have been accounted for by one of those checks.
//!
//! The files divide the work as follows.
//!
//! - Reading: `elf_view`, `eh_frame`, `lsda`, `map`, `sections`, `functions` and `relocated`, with
//!   the containers in `sorted`. Only `isa` knows a CPU.
//! - New code: `instructions` compares runs, `flow` walks between them, `replacements` judges code
//!   that is not a copy, `veneers` looks through veneers, and `unwinding` compares unwind
//!   information.
//! - Addresses: `targets` decides whether two addresses match, for code and for `tables`, `data`
//!   and `exports`.
//! - The rest of the file: `old_code`, `reuse` and `structure`.
//! - Results: `findings`.

mod data;
mod eh_frame;
mod elf_view;
mod exports;
mod findings;
mod flow;
mod functions;
mod instructions;
mod isa;
mod lsda;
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
mod veneers;

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use relace_linker::{InputFile, Run};

use self::eh_frame::{FdeDirectory, FlatUnwindInfo};
use self::elf_view::{ElfView, SectionView};
use self::findings::{AddressPair, CheckLog};
pub use self::findings::{Checked, Mismatch, Verification};
use self::functions::InputCodeSpans;
use self::isa::{CheckedCpu, CpuGenericTask};
use self::map::{ClaimedMap, start_of, whole_run};
use self::relocated::RelocatedAddress;
use self::sections::PairedSections;
use self::sorted::{AddressOrdered, LoadedByteSet};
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
        ElfView::parse(&bytes).with_context(|| format!("cannot read {}", input_path.display()))?;
    let output = InputFile::open(output_path)?;
    let read_map = |path: &Path| {
        let map_bytes = InputFile::open(path)?;
        let check = |map: SavedMap| {
            let (input_name, output_name) = (input_path.display(), output_path.display());
            ensure!(
                map.has_input(&bytes),
                "it was made from another input than {input_name}"
            );
            ensure!(
                ElfView::parse(&output).map_or(true, |output| map
                    .has_output(output.sections.iter().find_map(SectionView::build_id))),
                "it was made with another output than {output_name}: the build ids differ"
            );
            Ok(map)
        };
        (SavedMap::decode(&map_bytes).and_then(check))
            .with_context(|| format!("cannot use the address map {}", path.display()))
    };
    let map = map_path.map(read_map).transpose()?;
    let records = map.as_ref().map(|map| &map.runs[..]);
    let reused = map.as_ref().map_or(&[][..], |map| &map.reused);
    let request = VerificationRequest {
        input: &input,
        output: &output,
        records,
        reused,
    };
    isa::run_for_cpu(input.header, request)
}

/// Does the same as [`verify`] for two files in memory, on the caller's thread pool.
///
/// `records` are those of the address map, sorted by input address. `reused` holds the ranges where
/// new code lies over old code, sorted and disjoint. An error means that `input` cannot be read.
pub(crate) fn verify_bytes(
    input: &[u8],
    output: &[u8],
    records: &[Run],
    reused: &[Range<u64>],
) -> Result<Verification> {
    let input = ElfView::parse(input).context("the verifier cannot read the input")?;
    let request = VerificationRequest {
        input: &input,
        output,
        records: Some(records),
        reused,
    };
    isa::run_for_cpu(input.header, request)
}

struct VerificationRequest<'a> {
    input: &'a ElfView<'a>,
    output: &'a [u8],
    /// `None` if there is no address map, in which case only the ELF structure is checked.
    records: Option<&'a [Run]>,
    reused: &'a [Range<u64>],
}

impl CpuGenericTask for VerificationRequest<'_> {
    type Output = Verification;

    fn run<C: CheckedCpu>(self) -> Verification {
        compare::<C>(self.input, self.output, self.records, self.reused)
    }
}

/// All that has been read from the two files and the map. The checks share it between threads, and
/// change nothing in it but the two sets at the end.
struct FileComparison<'a, C> {
    cpu: PhantomData<C>,
    input: &'a ElfView<'a>,
    output: &'a ElfView<'a>,
    map: ClaimedMap<'a>,
    sections: PairedSections<'a>,
    functions: InputCodeSpans<'a>,
    relocated: AddressOrdered<RelocatedAddress>,
    /// The places in data that hold distances, if the input has static relocations to tell.
    distances: Option<LoadedByteSet<'a>>,
    /// The GOT slots whose value is known, each with that value. Sorted.
    constant_slots: Vec<(u64, u64)>,
    old_unwinding: FlatUnwindInfo,
    new_unwinding: FlatUnwindInfo,
    /// The input's bytes whose changes some check has dealt with, by accepting or reporting them.
    explained: LoadedByteSet<'a>,
    /// The input addresses of the points that something leads to.
    entered: LoadedByteSet<'a>,
}

fn compare<C: CheckedCpu>(
    input: &ElfView,
    output: &[u8],
    records: Option<&[Run]>,
    reused: &[Range<u64>],
) -> Verification {
    let mut log = CheckLog::default();
    let output = match ElfView::parse(output) {
        Ok(output) => output,
        Err(error) => {
            log.report(AddressPair::default(), format!("{error:#}"));
            return log.conclude(None);
        }
    };
    structure::check::<C>(input, &output, &mut log);
    let sections = PairedSections::pair::<C>(input, &output, reused, &mut log);
    let read_output = || {
        let bytes = eh_frame::readable_section(&output);
        let (entries, outcome) = FdeDirectory::read(&output, &bytes);
        match outcome {
            Ok(()) => structure::check_search_table(&output, &entries, &mut log),
            Err(error) => log.report(
                AddressPair::output_only(entries.extent.start),
                format!(".eh_frame cannot be read: {error}"),
            ),
        }
        records.map(|_| FlatUnwindInfo::read::<C>(&output, &entries))
    };
    let read_input = || {
        let map = ClaimedMap::new(records?, &output, &sections);
        let bytes = eh_frame::readable_section(input);
        let (entries, _) = FdeDirectory::read(input, &bytes);
        let ranges: Vec<_> = entries.list.iter().map(|it| it.0.clone()).collect();
        let functions = InputCodeSpans::find(input, &ranges, &map);
        Some((map, functions, FlatUnwindInfo::read::<C>(input, &entries)))
    };
    let (Some(new_unwinding), Some((map, functions, old_unwinding))) =
        rayon::join(read_output, read_input)
    else {
        return log.conclude(None);
    };
    let comparison = FileComparison::<C> {
        cpu: PhantomData,
        input,
        output: &output,
        relocated: relocated::read::<C>(input, &functions, &sections.got),
        distances: relocated::distances::<C>(input),
        explained: LoadedByteSet::new(input),
        entered: LoadedByteSet::new(input),
        constant_slots: relocated::constant_slots::<C>(input),
        map,
        sections,
        functions,
        old_unwinding,
        new_unwinding,
    };
    comparison.check(&mut log);
    log.conclude(Some(&comparison.functions))
}

impl<C: CheckedCpu> FileComparison<'_, C> {
    fn check(&self, log: &mut CheckLog) {
        let ClaimedMap {
            points,
            runs,
            copies,
            ..
        } = &self.map;
        self.check_reuse(log);
        log.check_each(points.len(), |index, log| {
            self.check_point(start_of(&points[index]), log);
        });
        log.check_each(runs.len(), |index, log| {
            if let Some(run) = whole_run(runs, index) {
                self.check_run(run, log);
            }
        });
        log.check_each(copies.len(), |index, log| {
            if let Some(copy) = whole_run(copies, index) {
                self.check_copy(copy, log);
            }
        });
        let spans = &self.functions.spans;
        log.check_each(spans.len(), |index, log| {
            self.check_span(&spans[index], log);
        });
        self.check_stored_addresses(log);
        self.check_added_exports(log);
        // Checking an entered point, reachable old code or a table can reveal more of all three, so
        // repeat until nothing new turns up.
        let visited = LoadedByteSet::new(self.input);
        let mut known_tables = BTreeSet::new();
        while !(log.entered.is_empty() && log.reached.is_empty() && log.tables.is_empty()) {
            let mut entered = std::mem::take(&mut log.entered);
            entered.sort_unstable();
            log.check_each(entered.len(), |index, log| {
                self.check_entry(entered[index], log)
            });
            self.check_reached(&visited, log);
            self.check_tables(&mut known_tables, log);
        }
        targets::check_agreement(log);
        self.find_unexplained_changes(log);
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

/// A little-endian number of up to eight bytes, sign-extended.
#[inline]
fn signed(bytes: &[u8]) -> u64 {
    let unused = 64 - 8 * bytes.len() as u32;
    (unsigned(bytes).wrapping_shl(unused) as i64).wrapping_shr(unused) as u64
}
