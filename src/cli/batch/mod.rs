//! `relace batch`: rewrites the binaries of a whole tree.
//!
//! `manifest` reads the rules for patterns of files, `file_flags` combines them with the command
//! line into each binary's options, and `outcome` prints the result.

mod file_flags;
mod manifest;
mod outcome;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use relace::{BatchOptions, Options};

use self::file_flags::options_for;
use super::messages;
use super::normalise::GivenArgument;
use super::progress::ProgressDisplay;
use super::rewrite_flags::RewriteFlags;
use super::side_file::SideFile;
use super::values::{Switch, on_or_off, size};

const EXAMPLES: &str = "\
Binaries get the layout of `relace optimize`, unless flags say otherwise.

Examples:
  Make a copy for training, use it, and then make the faster tree:
    relace batch release -o training --profiles profiles -instrument
    training/bin/app typical-input.txt
    relace batch release -o fast --profiles profiles";

/// The flags that concern the batch, and not its files.
const OWN_FLAGS: [&str; 6] = [
    "profiles", "manifest", "dry-run", "memory", "state", "report",
];

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("input", |it| it.value_name("IN_DIR").help("The tree to mirror; it is never changed")))]
#[command(mut_arg("output", |it| it.value_name("OUT_DIR").help("Where the mirror goes")))]
#[command(mut_arg("report", |it| it.help("Write what became of each file as JSON")))]
#[command(mut_arg("data", |it| it.hide(true)), mut_arg("yaml", |it| it.hide(true)))]
#[command(mut_arg("debug_file", |it| it.hide(true)), mut_arg("dwp", |it| it.hide(true)))]
#[command(mut_arg("time", |it| it.hide(true)), mut_arg("dyno_stats", |it| it.hide(true)))]
#[command(mut_arg("address_map", |it| it.hide(true)))]
#[command(mut_arg("certificate", |it| it.hide(true)))]
#[command(mut_arg("instrumentation_file", |it| it.hide(true)))]
pub(super) struct BatchFlags {
    /// The folder of profiles, named NAME.fdata or matched by build id; -instrument counts into it
    #[arg(long, value_name = "DIR")]
    profiles: Option<PathBuf>,

    /// A TOML file that gives flags for each pattern of files
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,

    /// List what would be done, and write nothing
    #[arg(long, switch = on_or_off)]
    dry_run: Option<bool>,

    /// The memory that files may need together, such as 8G [default: half of what is available]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,

    /// The file that remembers what was done [default: OUT_DIR.relace-state]
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,

    #[command(flatten)]
    rewrite: RewriteFlags,
}

pub(super) fn run(flags: &BatchFlags, given: &[GivenArgument]) -> Result<()> {
    ensure!(
        flags.rewrite.data.is_none(),
        "a batch takes its profiles from --profiles, not from -data"
    );
    let passed = given
        .iter()
        .filter(|it| it.is_flag() && !it.is_any(&OWN_FLAGS));
    let common: Vec<OsString> = passed.flat_map(|it| it.words.clone()).collect();
    let rules = flags.manifest.as_deref().map(manifest::read).transpose()?;
    let rules = rules.unwrap_or_default();
    let base = options_for(&common, &[])?;
    file_flags::note_ignored(given);
    for rule in &rules {
        let checked = file_flags::check(&common, rule);
        checked.with_context(|| format!("cannot use the flags for {}", rule.pattern))?;
    }
    ensure!(
        flags.profiles.is_some() || base.lite == Some(false) || !rules.is_empty(),
        "name the folder of profiles with --profiles, or give -lite=0 to rewrite without any"
    );
    refuse_clashes(flags)?;
    let report_file = SideFile::check_json("the report", flags.rewrite.report.as_deref())?;

    let mut options = BatchOptions::default();
    options.profiles = flags.profiles.clone();
    options.state = flags.state.clone();
    options.threads = base.threads;
    options.memory = flags.memory;
    options.dry_run = flags.dry_run == Some(true);
    // The options for each set of rules that has matched a binary, so that each set is parsed once.
    let known = RefCell::new(BTreeMap::<Vec<usize>, Options>::new());
    let choose = |names: &[PathBuf]| {
        let indices = Vec::from_iter((0..rules.len()).filter(|&it| rules[it].matches(names)));
        let matching = Vec::from_iter(indices.iter().map(|&index| &rules[index]));
        let mut known = known.borrow_mut();
        if !known.contains_key(&indices) {
            known.insert(indices.clone(), options_for(&common, &matching)?);
        }
        let is_skipped = matching.iter().rev().find_map(|rule| rule.skip) == Some(true);
        Ok((!is_skipped).then(|| known[&indices].clone()))
    };
    let display = ProgressDisplay::new();
    let show = |progress| display.show(progress);
    let RewriteFlags { input, output, .. } = &flags.rewrite;
    let report = relace::batch(input, output, &options, &choose, &show)?;
    drop(display);

    let matched: BTreeSet<usize> = known.into_inner().into_keys().flatten().collect();
    for index in (0..rules.len()).filter(|index| !matched.contains(index)) {
        messages::warn(&format!("no binary matches {}", rules[index].pattern));
    }
    outcome::conclude(&report, report_file)
}

/// Fails if the report would overwrite a file that the batch reads.
fn refuse_clashes(flags: &BatchFlags) -> Result<()> {
    let Some(report) = &flags.rewrite.report else {
        return Ok(());
    };
    let mut files = flags.rewrite.side_inputs();
    files.reads("the manifest", &flags.manifest);
    files.reads("the state", &flags.state);
    files.writes("--report", "the report", [report])?;
    let lies_in = |folder: &PathBuf| match (report.canonicalize(), folder.canonicalize()) {
        (Ok(report), Ok(folder)) => report.is_file() && report.starts_with(folder),
        _ => false,
    };
    let is_json = report.extension().is_some_and(|it| it == "json");
    ensure!(
        !lies_in(&flags.rewrite.input) && (is_json || !flags.profiles.iter().any(lies_in)),
        "--report {} would overwrite a file of the input or a profile",
        report.display()
    );
    Ok(())
}
