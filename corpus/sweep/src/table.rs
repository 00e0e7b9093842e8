//! Sums up the sweep of files.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use relace_harness::relace::{Proof, Tally};

use crate::files::{Figures, Outcome};

const LEAST_PERCENT_MOVED: f64 = 95.0;
/// The programs here are no part of the system, and join the sweep to try the proof.
const RUNTIMES: &str = "target/runtimes";
const LEAST_PERCENT_PROVED: f64 = 99.0;
/// How many of the files that keep the most code are listed.
const WORST_FILES: usize = 15;

/// Prints the tables, and returns the failures.
pub fn print(outcomes: &[(PathBuf, Outcome)]) -> Vec<String> {
    let (mut rewritten, mut failures) = (Vec::new(), Vec::new());
    let mut refusals: BTreeMap<&str, Vec<&Path>> = BTreeMap::new();
    for (path, outcome) in outcomes {
        match outcome {
            Outcome::Rewritten(figures) => rewritten.push((path.as_path(), figures)),
            Outcome::Refused(cause) => refusals.entry(cause).or_default().push(path),
            Outcome::Failed(cause) => failures.push(format!("{}: {cause}", path.display())),
        }
    }
    println!(
        "\n{} files: {} rewritten and verified, of which {} also ran; {} refused; {} failed",
        outcomes.len(),
        rewritten.len(),
        rewritten
            .iter()
            .filter(|(_, figures)| figures.was_run)
            .count(),
        refusals.values().map(Vec::len).sum::<usize>(),
        failures.len()
    );
    print_refusals(&refusals);

    for (index, job) in ["in the worst layout", "with counters"]
        .into_iter()
        .enumerate()
    {
        let share = print_proofs(
            job,
            rewritten
                .iter()
                .filter_map(|it| it.1.proofs[index].as_ref()),
        );
        if share < LEAST_PERCENT_PROVED {
            failures.push(format!(
                "only {share:.2}% of the moved code was proved {job}"
            ));
        }
    }

    let is_foreign = |(path, it): &mut (&Path, &Figures)| {
        it.pinned.contains_key("foreign_runtime") || path.starts_with(RUNTIMES)
    };
    for (path, figures) in rewritten.extract_if(.., is_foreign) {
        println!(
            "Not counted below, as it is a language's runtime: {}, of which {:.1}% moved",
            path.display(),
            percent(figures.moved.bytes, figures.code_bytes)
        );
    }
    let share = print_fates(&rewritten);
    print_worst_files(&mut rewritten);
    if share < LEAST_PERCENT_MOVED {
        failures.push(format!("only {share:.2}% of the code moved"));
    }
    failures
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

fn print_refusals(refusals: &BTreeMap<&str, Vec<&Path>>) {
    println!("\nFiles  Refused, and the first such file");
    for (cause, paths) in refusals {
        println!("{:>5}  {cause} ({})", paths.len(), paths[0].display());
    }
}

/// Returns the percentage of the moved code that was proved with no assumption.
fn print_proofs<'a>(job: &str, proofs: impl Iterator<Item = &'a Proof>) -> f64 {
    let (mut rows, mut total) = (BTreeMap::<&str, (usize, u64)>::new(), 0);
    for proof in proofs {
        total += proof.proved.bytes + proof.assumed.bytes;
        let assumptions = proof
            .assumptions
            .iter()
            .map(|(name, code)| (name.as_str(), code));
        for (name, code) in assumptions.chain([("(proved)", &proof.proved)]) {
            let (files, bytes) = rows.entry(name).or_default();
            (*files, *bytes) = (*files + 1, *bytes + code.bytes);
        }
    }
    println!("\nFiles        Bytes    Share  Proved, or the assumption, {job}");
    for (name, (files, bytes)) in &rows {
        println!(
            "{files:>5} {bytes:>12} {:>7.2}%  {name}",
            percent(*bytes, total)
        );
    }
    rows.get("(proved)").map_or(0.0, |it| percent(it.1, total))
}

/// Returns the percentage of the code that moved.
fn print_fates(rewritten: &[(&Path, &Figures)]) -> f64 {
    let sum = |bytes: fn(&Figures) -> u64| rewritten.iter().map(|(_, it)| bytes(it)).sum();
    let (total, moved) = (sum(|it| it.code_bytes), sum(|it| it.moved.bytes));
    let mut fates: BTreeMap<&str, (usize, Tally)> = BTreeMap::new();
    for (_, figures) in rewritten {
        let pinned = figures
            .pinned
            .iter()
            .map(|(reason, tally)| (reason.as_str(), tally));
        for (fate, tally) in pinned.chain([("moved", &figures.moved)]) {
            let (files, sum) = fates.entry(fate).or_default();
            *files += 1;
            sum.functions += tally.functions;
            sum.bytes += tally.bytes;
        }
    }
    let mut fates = Vec::from_iter(fates);
    fates.sort_by_key(|(_, (_, tally))| Reverse(tally.bytes));
    println!("\nFiles  Functions        Bytes    Share  Moved, or the reason for pinning");
    for (fate, (files, Tally { functions, bytes })) in fates {
        let share = percent(bytes, total);
        println!("{files:>5} {functions:>10} {bytes:>12} {share:>7.2}%  {fate}");
    }
    let unknown =
        total - sum(|it| it.moved.bytes + it.pinned.values().map(|it| it.bytes).sum::<u64>());
    println!(
        "{unknown:>29} {:>7.2}%  in no function, or left",
        percent(unknown, total)
    );
    percent(moved, total)
}

fn print_worst_files(rewritten: &mut [(&Path, &Figures)]) {
    let kept = |figures: &Figures| figures.code_bytes.saturating_sub(figures.moved.bytes);
    rewritten.sort_by_key(|(_, figures)| Reverse(kept(figures)));
    println!("\n       Bytes    Share  The files in which the most code stays");
    for (path, figures) in rewritten.iter().take(WORST_FILES) {
        let share = percent(kept(figures), figures.code_bytes);
        println!("{:>12} {share:>7.2}%  {}", kept(figures), path.display());
    }
}
