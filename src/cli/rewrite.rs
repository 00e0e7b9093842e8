//! Runs a rewrite and tells the user how it went.

use anyhow::{Result, ensure};

use super::progress::ProgressDisplay;
use super::rewrite_flags::RewriteFlags;
use super::side_file::{SideFile, is_same_file};
use super::{messages, summary};

pub(super) fn run(flags: &RewriteFlags) -> Result<()> {
    let options = flags.options()?;
    refuse_clashes(flags)?;
    let report_file = SideFile::check_given("the report", flags.report.as_deref())?;
    for note in flags.ignored.notes() {
        messages::note(&note);
    }

    let display = ProgressDisplay::new();
    let show = |progress| display.show(progress);
    let report = relace::rewrite(&flags.input, &flags.output, &options, &show)?;
    drop(display);

    for warning in &report.warnings {
        messages::warn(warning);
    }
    if let Some(file) = report_file {
        file.write_report(&report)?;
    }
    let mut lines = summary::outcome(&report);
    lines.extend(report.dynamic_statistics.iter().flat_map(summary::branches));
    if flags.time == Some(true) {
        lines.extend(summary::times(&report.phases));
    }
    messages::print(&lines)
}

/// Only the output may replace a file of the run, and only the input.
pub(super) fn refuse_clashes(flags: &RewriteFlags) -> Result<()> {
    for (role, path) in flags.side_inputs() {
        let name = flags.output.display();
        ensure!(
            !is_same_file(&flags.output, path),
            "-o {name} would overwrite {role}"
        );
    }
    if let Some(report) = &flags.report {
        let binaries = [("the input", &flags.input), ("the output", &flags.output)];
        for (role, path) in binaries.into_iter().chain(flags.side_inputs()) {
            let name = report.display();
            ensure!(
                !is_same_file(report, path),
                "--report {name} would overwrite {role}"
            );
        }
    }
    Ok(())
}
