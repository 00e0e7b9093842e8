//! `relace optimize`: profiles a training command and rewrites the binary, in one step.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Arg, Args};
use relace::{OptimizeOptions, Options, Progress};

use super::progress::ProgressDisplay;
use super::rewrite_flags::RewriteFlags;
use super::side_file::SideFile;
use super::values::{Switch, on_or_off};
use super::{rewrite, signals};

const EXAMPLES: &str = "\
It applies the best layout and keeps the debug information, unless flags say otherwise. The command
then runs again, with the original and with the result. Functions that make them differ are pinned.

Examples:
    relace optimize app -o app.fast -- {} typical-input.txt
    relace optimize app -o app.fast -skip-funcs=checksum --verify -- sh -c '{} first; {} second'";

/// The flags of a rewrite that concern profiles, by clap's ids. Training takes care of those, so
/// the help leaves them out.
const HIDDEN: [&str; 10] = [
    "data",
    "yaml",
    "basic_events",
    "ignore_build_id",
    "instrument",
    "instrumentation_file",
    "instrumentation_file_append_pid",
    "instrumentation_sleep_time",
    "instrumentation_no_counters_clear",
    "conservative_instrumentation",
];

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES, mut_args(hide_if_unused))]
#[command(mut_arg("input", |it| it.index(1).value_name("BINARY").help("The executable or shared library to make faster; it is never changed")))]
#[command(mut_arg("output", |it| it.help("Where to write the result")))]
pub(super) struct OptimizeFlags {
    #[command(flatten)]
    rewrite: RewriteFlags,

    /// Save the profile as fdata, even if the command fails
    #[arg(long, value_name = "FILE")]
    keep_profile: Option<PathBuf>,

    /// Sample with `perf record` in place of instrumenting
    #[arg(long, switch = on_or_off)]
    perf: Option<bool>,

    /// Run the command only once, and do not compare the result with the original
    #[arg(long, switch = on_or_off)]
    no_check: Option<bool>,

    /// Run the copy in a mirror of the binary's folder, so that sudo works in a script
    #[arg(long, switch = on_or_off)]
    no_namespace: Option<bool>,

    /// The training command. {} stands for the instrumented copy; that of a library is also found
    /// through LD_LIBRARY_PATH
    #[arg(index = 2, last = true, required = true)]
    command: Vec<OsString>,
}

fn hide_if_unused(flag: Arg) -> Arg {
    match HIDDEN.contains(&flag.get_id().as_str()) {
        true => flag.hide(true),
        false => flag,
    }
}

pub(super) fn run(flags: &OptimizeFlags) -> Result<()> {
    let RewriteFlags {
        input,
        output,
        report,
        ..
    } = &flags.rewrite;
    refuse_clashes(flags)?;
    let report_file = SideFile::check_given("the report", report.as_deref())?;
    let mut options = OptimizeOptions::default();
    options.keep_profile = flags.keep_profile.clone();
    options.perf = flags.perf == Some(true);
    options.check = flags.no_check != Some(true);
    options.namespace = flags.no_namespace != Some(true);
    options.rewrite = flags.rewrite.apply_to(Options::recommended())?;
    ensure!(
        options.rewrite.profile.is_none() && options.rewrite.instrumentation.is_none(),
        "optimize makes the profile itself, and takes neither -data nor -instrument"
    );
    options.rewrite.dynamic_statistics = true;
    if report_file.as_ref().is_some_and(SideFile::is_html) {
        options.rewrite = options.rewrite.for_html_report();
    }

    let display = ProgressDisplay::new();
    // The training command has the terminal to itself.
    let show = |progress: Progress| match progress.phase == OptimizeOptions::TRAINING_PHASE {
        true => display.clear(),
        false => display.show(progress),
    };
    let report = signals::deferred(&options.stop, || {
        let outcome = relace::optimize(input, output, &flags.command, &options, &show);
        // Clear the progress bar now, as a pending signal ends the process without running
        // destructors.
        display.clear();
        Ok(outcome?)
    })?;
    // The table of branches is left out with `--perf`, as counts inferred from samples have no
    // unit.
    rewrite::conclude(&flags.rewrite, &report, report_file, !options.perf)
}

/// Fails if an output would overwrite another file of the run. Unlike a plain rewrite, `optimize`
/// may not replace its input.
fn refuse_clashes(flags: &OptimizeFlags) -> Result<()> {
    let mut files = flags.rewrite.side_inputs();
    files.reads("the input", [&flags.rewrite.input]);
    files.writes("-o", "the output", [&flags.rewrite.output])?;
    files.writes("--keep-profile", "the profile", &flags.keep_profile)?;
    flags.rewrite.add_side_outputs(&mut files)
}
