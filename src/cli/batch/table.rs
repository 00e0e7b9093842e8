//! The closing table of a batch.

use std::collections::BTreeMap;

use indicatif::{HumanBytes, HumanCount};
use relace::{BatchAction, BatchFile, BatchReport};

/// For a dry run, each thing to be done. Then the totals of each action.
pub(super) fn lines(report: &BatchReport) -> Vec<String> {
    let mut lines = Vec::new();
    for file in (report.files.iter()).filter(|it| report.dry_run && !it.up_to_date) {
        let mut line = format!("{:<13}{}", words(file.action)[0], file.path);
        if !file.profiles.is_empty() {
            line += &format!("  by {}", file.profiles.join(", "));
        }
        lines.push(line);
    }
    let mut groups: BTreeMap<BatchAction, Vec<&BatchFile>> = BTreeMap::new();
    for file in &report.files {
        groups.entry(file.action).or_default().push(file);
    }
    let row = |[name, files, kept, moved, input, output]: [&str; 6]| {
        format!("{name:<13}{files:>8}{kept:>12}{moved:>17}{input:>13}{output:>13}")
    };
    lines.push(row([
        "",
        "files",
        "up to date",
        "functions moved",
        "input",
        "output",
    ]));
    for (action, files) in groups {
        let sum = |field: fn(&BatchFile) -> u64| files.iter().map(|it| field(it)).sum::<u64>();
        let known = |text: String| if report.dry_run { "-".into() } else { text };
        lines.push(row([
            words(action)[usize::from(!report.dry_run)],
            &HumanCount(files.len() as u64).to_string(),
            &HumanCount(sum(|it| it.up_to_date.into())).to_string(),
            &known(HumanCount(sum(|it| it.moved_functions)).to_string()),
            &HumanBytes(sum(|it| it.input_bytes)).to_string(),
            &known(HumanBytes(sum(|it| it.output_bytes)).to_string()),
        ]));
    }
    lines.push(match report.dry_run {
        true => "A dry run: nothing was written.".into(),
        false => format!("It took {:.2} s.", report.seconds),
    });
    lines
}

/// As it is planned, and as it was done.
fn words(action: BatchAction) -> [&'static str; 2] {
    match action {
        BatchAction::Rewritten => ["rewrite", "rewritten"],
        BatchAction::Instrumented => ["instrument", "instrumented"],
        BatchAction::Copied => ["copy", "copied"],
        BatchAction::Removed => ["remove", "removed"],
        _ => ["fail", "failed"],
    }
}
