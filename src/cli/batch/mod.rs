//! `relace batch`.

mod manifest;
mod table;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use relace::{BatchAction, BatchOptions, BatchReport, Options};

use self::manifest::Rule;
use super::normalise::Given;
use super::progress::ProgressDisplay;
use super::rewrite_flags::RewriteFlags;
use super::side_file::{SideFile, refuse_overwriting};
use super::switch::{Switch, on_or_off};
use super::{Job, messages, optimize};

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
/// Each reads or writes something that concerns only one binary.
#[rustfmt::skip]
const SINGLE_FLAGS: [&str; 14] = [
    "w", "address-map", "instrumentation-file", "debug-file", "dwp", "report", "check",
    "dump-graph", "dump-after", "dump-format", "link-map", "map", "link-stats", "stats",
];

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
#[command(mut_args(optimize::without_default_in_help))]
#[command(mut_arg("input", |it| it.value_name("IN_DIR").help("The tree to mirror; it is never changed")))]
#[command(mut_arg("output", |it| it.value_name("OUT_DIR").help("Where the mirror goes")))]
#[command(mut_arg("report", |it| it.help("Write what became of each file as JSON")))]
#[command(mut_arg("data", |it| it.hide(true)), mut_arg("yaml", |it| it.hide(true)))]
#[command(mut_arg("debug_file", |it| it.hide(true)), mut_arg("dwp", |it| it.hide(true)))]
#[command(mut_arg("address_map", |it| it.hide(true)))]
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

pub(super) fn run(flags: &BatchFlags, given: &[Given]) -> Result<()> {
    ensure!(
        flags.rewrite.data.is_none(),
        "a batch takes its profiles from --profiles, not from -data"
    );
    let given = given
        .iter()
        .filter(|it| it.is_flag() && !it.is_any(&OWN_FLAGS));
    let common: Vec<OsString> = given.flat_map(|it| it.words.clone()).collect();
    let rules = flags.manifest.as_deref().map(manifest::read).transpose()?;
    let rules = rules.unwrap_or_default();
    let (base, base_notes) = options_for(&common, &[])?;
    for rule in &rules {
        let (_, notes) = options_for(&common, &[rule])
            .with_context(|| format!("cannot use the flags for {}", rule.pattern))?;
        let notes = notes.iter().filter(|note| !base_notes.contains(note));
        notes.for_each(|note| messages::note(note));
    }
    ensure!(
        flags.profiles.is_some() || base.lite == Some(false) || !rules.is_empty(),
        "name the folder of profiles with --profiles, or give -lite=0 to rewrite without any"
    );
    refuse_clashes(flags)?;
    let report_file = SideFile::check_given("the report", flags.rewrite.report.as_deref())?;

    let mut options = BatchOptions::default();
    options.profiles = flags.profiles.clone();
    options.state = flags.state.clone();
    options.threads = base.threads;
    options.memory = flags.memory;
    options.dry_run = flags.dry_run == Some(true);
    // The options for each set of rules that matched a binary.
    let known = RefCell::new(BTreeMap::<Vec<usize>, Options>::new());
    let choose = |names: &[PathBuf]| {
        let indices = Vec::from_iter((0..rules.len()).filter(|&it| rules[it].matches(names)));
        let matching = Vec::from_iter(indices.iter().map(|&index| &rules[index]));
        let mut known = known.borrow_mut();
        if !known.contains_key(&indices) {
            known.insert(indices.clone(), options_for(&common, &matching)?.0);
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
    conclude(&report, report_file)
}

/// The report may replace no file that the batch reads.
fn refuse_clashes(flags: &BatchFlags) -> Result<()> {
    let Some(report) = &flags.rewrite.report else {
        return Ok(());
    };
    let mut files = Vec::from_iter(flags.rewrite.side_inputs());
    files.extend(flags.manifest.iter().map(|path| ("the manifest", path)));
    files.extend(flags.state.iter().map(|path| ("the state", path)));
    refuse_overwriting("--report", report, &files)?;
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

/// The defaults of `optimize`, then the `common` flags, then those of the `rules`. With the notes.
fn options_for(common: &[OsString], rules: &[&Rule]) -> Result<(Options, Vec<String>)> {
    let own = rules
        .iter()
        .flat_map(|rule| &rule.flags)
        .map(OsString::from);
    let given = Vec::from_iter(common.iter().cloned().chain(own));
    let parse = |defaults: Vec<OsString>| {
        let start = ["relace", "in", "-o", "out"].map(OsString::from);
        let request = super::parse([start.to_vec(), defaults, given.clone()].concat());
        let request = request.map_err(|error| anyhow!(messages::without_usage(&error)))?;
        if let Some(single) = request.given.iter().find(|it| it.is_any(&SINGLE_FLAGS)) {
            anyhow::bail!("-{} is for a single binary, not a batch", single.name);
        }
        match request.job {
            Job::Rewrite(flags, _) => Ok((flags.options()?, request.notes)),
            _ => Err(anyhow!("they are not the flags of a rewrite")),
        }
    };
    match parse(Vec::new())? {
        counting if counting.0.instrumentation.is_some() => Ok(counting),
        _ => parse(optimize::default_flags(&given)),
    }
}

fn conclude(report: &BatchReport, report_file: Option<SideFile>) -> Result<()> {
    for profile in &report.unused_profiles {
        messages::warn(&format!("no binary goes with the profile {profile}"));
    }
    let is_idle = |action| matches!(action, BatchAction::Copied | BatchAction::Removed);
    if report.files.iter().all(|file| is_idle(file.action)) {
        messages::warn("no binary has a profile, so everything is only copied");
    }
    // Most warnings hold for many files at once.
    let mut warnings: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for file in report.files.iter().filter(|file| !file.up_to_date) {
        for warning in &file.warnings {
            warnings.entry(warning).or_default().push(&file.path);
        }
    }
    for (warning, paths) in warnings {
        messages::warn(&match paths.len() - 1 {
            0 => format!("{}: {warning}", paths[0]),
            more => format!("{} and {more} more: {warning}", paths[0]),
        });
    }
    let failed = (report.files.iter()).filter(|file| file.action == BatchAction::Failed);
    for file in failed.clone() {
        let error = file.error.as_deref().unwrap_or_default();
        messages::failure(&anyhow!("{}: {error}", file.path));
    }
    if let Some(file) = report_file {
        file.write_json(report)?;
    }
    messages::print(&table::lines(report))?;
    let (failed, all) = (failed.count(), report.files.len());
    ensure!(
        failed == 0,
        "{failed} of {all} files failed; those that could be read were copied unchanged"
    );
    Ok(())
}

fn size(value: &str) -> Result<u64, &'static str> {
    let unit = value.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
    let power = match unit.trim().to_uppercase().trim_end_matches(['B', 'I']) {
        "K" => Some(1),
        "M" => Some(2),
        "G" => Some(3),
        "T" => Some(4),
        _ => None,
    };
    let number = value[..value.len() - unit.len()].parse::<f64>().ok();
    let bytes = number
        .zip(power)
        .map(|(it, power)| it * 1024f64.powi(power));
    (bytes.map(|it| it as u64)).ok_or("expected a size with its unit, such as 512M or 1.5G")
}

#[test]
fn files_get_the_defaults_of_optimize_unless_flags_say_otherwise() {
    let options = |flags: &[&str]| {
        let flags = Vec::from_iter(flags.iter().map(OsString::from));
        options_for(&flags, &[]).unwrap().0
    };
    assert_eq!(
        format!("{:?}", options(&[])),
        format!("{:?}", Options::recommended())
    );
    assert_eq!(options(&["-split-functions=0"]).split, None);
    let ordered = options(&[
        "-function-order",
        concat!(env!("CARGO_MANIFEST_DIR"), "/.gitignore"),
    ]);
    assert_ne!(ordered.function_order, options(&[]).function_order);
    assert_eq!(options(&["-instrument"]).split, None);
    assert_eq!([size("1.5G"), size("512 MiB")], [Ok(3 << 29), Ok(1 << 29)]);
    assert!(size("8").is_err() && size("G").is_err());
}
