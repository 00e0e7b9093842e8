//! Runs a rewrite and tells the user how it went.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use super::graph_flags::GraphFlags;
use super::progress::ProgressDisplay;
use super::rewrite_flags::RewriteFlags;
use super::side_file::{SideFile, refuse_overwriting};
use super::{messages, summary};

pub(super) fn run(flags: &RewriteFlags, graph: GraphFlags) -> Result<()> {
    let mut options = flags.options()?;
    refuse_clashes(flags)?;
    let files = [("the input", &flags.input), ("the output", &flags.output)];
    graph.check_files(&Vec::from_iter(flags.side_inputs().chain(files)))?;
    options.experiment = graph.into_experiment();
    let report_file = SideFile::check_given("the report", flags.report.as_deref())?;
    let prints_branches = options.dynamic_statistics;
    if report_file.as_ref().is_some_and(SideFile::is_html) {
        options = options.for_html_report();
    }
    let yaml_file = SideFile::check_given("the YAML profile", flags.yaml.as_deref())?;
    if let Some((profile, file)) = flags.data.as_ref().zip(yaml_file) {
        write_yaml(flags, profile, file)?;
    }

    let display = ProgressDisplay::new();
    let show = |progress| display.show(progress);
    let report = relace::rewrite(&flags.input, &flags.output, &options, &show)?;
    drop(display);

    for warning in &report.warnings {
        messages::warn(warning);
    }
    let has_other_plans = options.instrumentation.is_some() || options.huge_pages;
    if options.use_old_text && !has_other_plans && report.reused_bytes == 0 {
        messages::warn(
            "-use-old-text reused no code; only a file linked with --emit-relocs has room",
        );
    }
    if let Some(file) = report_file {
        file.write_report(&report, &flags.input)?;
    }
    let mut lines = summary::outcome(&report);
    let branches = report.dynamic_statistics.filter(|_| prints_branches);
    lines.extend(branches.iter().flat_map(summary::branches));
    if flags.time == Some(true) {
        lines.extend(summary::times(&report.phases));
    }
    messages::print(&lines)
}

/// Comes before the rewrite, which may replace the input.
fn write_yaml(flags: &RewriteFlags, profile: &Path, file: SideFile) -> Result<()> {
    ensure!(
        profile
            .metadata()
            .map_or(true, |it| it.is_file() || it.is_dir()),
        "-w reads the profile twice; save {} to a file first",
        profile.display()
    );
    let mut options = flags.recording.options();
    options.ignore_translation = true;
    let conversion = relace::convert(&flags.input, profile, &options)?;
    let yaml = conversion.profile.to_yaml(&flags.input)?;
    file.write(|mut file| file.write_all(yaml.as_bytes()))
}

/// Only the output may replace a file of the run, and only the input.
pub(super) fn refuse_clashes(flags: &RewriteFlags) -> Result<()> {
    let mut files: Vec<_> = flags.side_inputs().collect();
    refuse_overwriting("-o", &flags.output, &files)?;
    files.splice(
        ..0,
        [("the input", &flags.input), ("the output", &flags.output)],
    );
    for (flag, role, path) in [
        ("--report", "the report", &flags.report),
        ("-w", "the YAML profile", &flags.yaml),
        ("--address-map", "the address map", &flags.address_map),
    ] {
        if let Some(path) = path {
            refuse_overwriting(flag, path, &files)?;
            files.push((role, path));
        }
    }
    Ok(())
}
