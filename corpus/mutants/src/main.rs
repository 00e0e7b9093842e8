//! Tries the checker on the outputs of faulty rewriters. `corpus/trials/mutants` fills the folder
//! that this works in, and runs these steps:
//!
//! | Arguments | Step |
//! |---|---|
//! | `build FOLDER SOURCE` | Compiles the mutants of `list.json` and of `history` into one binary |
//! | `run FOLDER CHECKER [COUNT]` | Tries the mutants that have no line in `verdicts` yet |
//! | `report FOLDER` | Prints the table, and fails if the checker missed a mutant |

mod history;
mod jobs;
mod schemata;
// Only the mutated copy uses it. It is a module here so that it is linted.
#[expect(dead_code)]
mod switch;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use self::history::FAULTS;

/// The number of the first mutant of cargo-mutants. The faults of the past count from 1.
const FIRST_LISTED: usize = 100;

/// What became of a mutant or of one of its outputs. A mutant gets the last that any job earns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Unviable,
    Unswitchable,
    Unreached,
    Unchanged,
    RewriterFailed,
    Harmless,
    Rejected,
    Caught,
    CheckerCrashed,
    Missed,
}

const ROWS: [(Verdict, &str); 10] = [
    (Verdict::Unviable, "unviable"),
    (Verdict::Unswitchable, "do not compile behind a switch"),
    (Verdict::Unreached, "reached by no job"),
    (Verdict::Unchanged, "no change"),
    (Verdict::RewriterFailed, "rewriter failed"),
    (Verdict::Harmless, "changed, behaves, accepted"),
    (Verdict::Rejected, "caught, though the run shows nothing"),
    (Verdict::Caught, "caught, and misbehaves"),
    (Verdict::CheckerCrashed, "checker crashed"),
    (Verdict::Missed, "misbehaves but accepted"),
];

/// A mutant in the list that cargo-mutants prints.
struct Listed {
    number: usize,
    name: String,
    file: String,
    genre: String,
    replacement: String,
    span: Value,
}

impl Listed {
    fn read_all(folder: &Path) -> Result<Vec<Self>> {
        let list: Vec<Value> = serde_json::from_slice(&fs::read(folder.join("list.json"))?)?;
        let read = |(entry, number): (&Value, usize)| {
            let text = |key: &str| entry[key].as_str().map(String::from);
            Some(Self {
                number,
                name: text("name")?,
                file: text("file")?,
                genre: text("genre")?,
                replacement: text("replacement")?,
                span: entry["span"].clone(),
            })
        };
        let mutants: Option<_> = list.iter().zip(FIRST_LISTED..).map(read).collect();
        mutants.context("a listed mutant lacks a field")
    }

    /// The bytes that it replaces in `text`, which is its file.
    fn span_in(&self, text: &str) -> Result<Range<usize>> {
        let offset = |end: &str| {
            let index = |key: &str| Some(self.span[end][key].as_u64()? as usize - 1);
            let lines = text.split_inclusive('\n').take(index("line")?);
            let line: usize = lines.map(str::len).sum();
            Some(line + text[line..].char_indices().nth(index("column")?)?.0)
        };
        let (start, end) = offset("start").zip(offset("end")).context("a bad span")?;
        Ok(start..end)
    }
}

/// Each mutant's verdict and the job that earned it, from lines of `NUMBER VERDICT JOB`.
fn read_verdicts(folder: &Path) -> Result<BTreeMap<usize, (Verdict, String)>> {
    let parse = |line: &str| {
        let mut words = line.split(' ');
        let (number, word) = (words.next()?.parse().ok()?, words.next()?);
        let row = ROWS.iter().find(|it| format!("{:?}", it.0) == word)?;
        Some((number, (row.0, words.collect())))
    };
    let text = fs::read_to_string(folder.join("verdicts"))?;
    let verdicts: Option<_> = text.lines().map(parse).collect();
    verdicts.context("a bad line in the verdicts")
}

fn build(folder: &Path, source: &Path) -> Result<()> {
    let (tree, target) = (folder.join("tree"), folder.join("build"));
    let dropped = schemata::build(source, &tree, &target, &Listed::read_all(folder)?)?;
    let lines = dropped
        .iter()
        .map(|(number, it)| format!("{number} {it:?}\n"));
    Ok(fs::write(
        folder.join("verdicts"),
        String::from_iter(lines),
    )?)
}

/// Tries at most `count` more mutants: the faults of the past, and then the rest in a fixed
/// scattered order, so that a part of them is a fair sample.
fn run(folder: &Path, checker: &Path, count: usize) -> Result<()> {
    let (done, listed) = (read_verdicts(folder)?, Listed::read_all(folder)?);
    let mut rest = Vec::from_iter(listed.iter().map(|it| it.number));
    rest.sort_by_key(|&it| (it as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let pending = (1..=FAULTS.len())
        .chain(rest)
        .filter(|it| !done.contains_key(it));
    let mut bench = jobs::Bench::new(folder, checker.canonicalize()?)?;
    let mut verdicts = File::options().append(true).open(folder.join("verdicts"))?;
    for number in pending.take(count) {
        let (verdict, job) = bench.try_mutant(
            number,
            FAULTS.get(number - 1).map(|it| it.job),
            &folder.join("findings"),
        )?;
        verdicts.write_all(format!("{number} {verdict:?} {job}\n").as_bytes())?;
    }
    Ok(())
}

fn report(folder: &Path) -> Result<()> {
    let (verdicts, listed) = (read_verdicts(folder)?, Listed::read_all(folder)?);
    let mut failures = Vec::new();
    for (fault, number) in FAULTS.iter().zip(1..) {
        let (verdict, job) = verdicts
            .get(&number)
            .context("a past fault was not tried")?;
        println!(
            "{number:2} {} ({}): {verdict:?} {job}",
            fault.name, fault.fixed_in
        );
        match (verdict, fault.unseen_because) {
            (Verdict::Caught | Verdict::Rejected, _) => {}
            (Verdict::Missed, Some(reason)) => println!("     {reason}"),
            _ => failures.push(format!("{number} {}: {verdict:?}", fault.name)),
        }
    }
    let tried = Vec::from_iter(
        listed
            .iter()
            .filter_map(|it| Some((it, verdicts.get(&it.number)?))),
    );
    println!("\n{:5} mutants", listed.len());
    println!("{:5} not tried", listed.len() - tried.len());
    for (verdict, label) in ROWS {
        let count = tried.iter().filter(|(_, it)| it.0 == verdict).count();
        println!("{count:5} {label}");
    }
    for (mutant, (verdict, job)) in tried {
        if *verdict >= Verdict::CheckerCrashed {
            failures.push(format!(
                "{} {}: {verdict:?} {job}",
                mutant.number, mutant.name
            ));
        }
    }
    let (findings, list) = (folder.join("findings"), failures.join("\n"));
    ensure!(
        failures.is_empty(),
        "see {} for:\n{list}",
        findings.display()
    );
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let folder = |name: &str| Path::new(name).canonicalize();
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["build", name, source] => build(&folder(name)?, source.as_ref()),
        ["run", name, checker] => run(&folder(name)?, checker.as_ref(), usize::MAX),
        ["run", name, checker, count] => run(&folder(name)?, checker.as_ref(), count.parse()?),
        ["report", name] => report(&folder(name)?),
        _ => bail!("expected build FOLDER SOURCE, run FOLDER CHECKER [COUNT] or report FOLDER"),
    }
}
