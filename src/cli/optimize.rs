//! `relace optimize`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::RwLock;

use anyhow::Result;
use clap::Args;
use relace::{OptimizeOptions, Progress};

use super::progress::ProgressDisplay;
use super::rewrite_flags::{Switch, on_or_off};
use super::side_file::{SideFile, refuse_overwriting};
use super::{messages, signals, summary};

#[derive(Args, Debug)]
#[command(args_override_self = true)]
pub(super) struct OptimizeFlags {
    /// The executable or shared library to make faster; it is never changed
    binary: PathBuf,

    /// Where to write the result
    #[arg(short = 'o', value_name = "OUTPUT")]
    output: PathBuf,

    /// Save the profile, as fdata
    #[arg(long, value_name = "FILE")]
    keep_profile: Option<PathBuf>,

    /// Sample with `perf record` in place of instrumenting
    #[arg(long, switch = on_or_off)]
    perf: Option<bool>,

    /// Keep the debug information, updated for the new code [default: on]
    #[arg(long, switch = on_or_off)]
    update_debug_sections: Option<bool>,

    /// The separate debug file of a stripped BINARY; its updated copy is OUTPUT.debug
    #[arg(long, value_name = "FILE")]
    debug_file: Option<PathBuf>,

    /// Write the summary and each function's fate as JSON, or as a web page if FILE ends in .html
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// The training command. {} stands for the instrumented copy; that of a library is also found
    /// through LD_LIBRARY_PATH
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(super) fn run(flags: &OptimizeFlags) -> Result<()> {
    refuse_clashes(flags)?;
    let report_file = SideFile::check_given("the report", flags.report.as_deref())?;
    let mut options = OptimizeOptions::default();
    options.keep_profile = flags.keep_profile.clone();
    options.rewrite.update_debug_sections = flags.update_debug_sections != Some(false);
    options.rewrite.debug_file = flags.debug_file.clone();
    options.perf = flags.perf == Some(true);
    options.rewrite.list_functions = report_file.is_some();
    if report_file.as_ref().is_some_and(SideFile::is_html) {
        options.rewrite = options.rewrite.for_html_report();
    }

    let display = RwLock::new(ProgressDisplay::new());
    let show = |progress: Progress| {
        if progress.phase != OptimizeOptions::TRAINING_PHASE {
            display
                .read()
                .iter()
                .for_each(|display| display.show(progress));
        } else if let Ok(mut display) = display.write() {
            *display = ProgressDisplay::new();
        }
    };
    let report = signals::deferred(&options.stop, || {
        let OptimizeFlags { binary, output, .. } = flags;
        let outcome = relace::optimize(binary, output, &flags.command, &options, &show);
        // The line is cleared before a signal ends the process.
        if let Ok(mut display) = display.write() {
            *display = ProgressDisplay::new();
        }
        Ok(outcome?)
    })?;

    for warning in &report.warnings {
        messages::warn(warning);
    }
    if let Some(file) = report_file {
        file.write_report(&report, &flags.binary)?;
    }
    let mut lines = summary::outcome(&report);
    // Counts that were inferred from samples have no unit.
    let counted = report.dynamic_statistics.filter(|_| !options.perf);
    lines.extend(counted.iter().flat_map(summary::branches));
    messages::print(&lines)
}

fn refuse_clashes(flags: &OptimizeFlags) -> Result<()> {
    let mut files = vec![("the input", &flags.binary)];
    files.extend(flags.debug_file.iter().map(|path| ("the debug file", path)));
    for (flag, role, path) in [
        ("-o", "the output", Some(&flags.output)),
        ("--keep-profile", "the profile", flags.keep_profile.as_ref()),
        ("--report", "the report", flags.report.as_ref()),
    ] {
        if let Some(path) = path {
            refuse_overwriting(flag, path, &files)?;
            files.push((role, path));
        }
    }
    Ok(())
}
