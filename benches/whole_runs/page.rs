//! How quick the HTML report is, to write and in a browser.

use std::time::Instant;

use anyhow::Result;
use relace_harness::browser::Browser;
use relace_harness::cost;

use crate::rewrite::{Bench, Job, Tool};
use crate::subject::Subject;

pub fn time_table(bench: &Bench, subject: &Subject) -> Result<()> {
    let folder = tempfile::tempdir_in(&bench.scratch)?;
    let page = folder.path().join("report.html");
    let mut rewrite = bench.command(Tool::Relace, subject, Job::Full)?;
    let cost = cost::of(rewrite.arg("--report").arg(&page))?;
    println!(
        "\nThe full job on {} with a page of {:.1} MB: {:.1} s, {:.0} MB",
        subject.title,
        page.metadata()?.len() as f64 / 1e6,
        cost.wall_seconds,
        cost.peak_megabytes
    );
    let mut browser = Browser::start(&folder.path().join("browser"))?;
    let start = Instant::now();
    browser.open_report(&page)?;
    let show = |browser: &mut Browser, title: &str, milliseconds: f64| -> Result<()> {
        let status: String = browser.evaluate("document.getElementById('status').textContent")?;
        println!("  {title:<34} {milliseconds:>6.0} ms   {status}");
        Ok(())
    };
    show(
        &mut browser,
        "open, to the last function",
        start.elapsed().as_secs_f64() * 1e3,
    )?;
    for query in ["densemap grow", "no such name", "e", ""] {
        let milliseconds = browser.search(query)?;
        show(
            &mut browser,
            &format!("search all for {query:?}"),
            milliseconds,
        )?;
    }
    for (title, button) in [
        ("sort by size", "[data-column=size]"),
        ("next page", "#next"),
    ] {
        let milliseconds = browser.act(&format!("document.querySelector('{button}').click()"))?;
        show(&mut browser, title, milliseconds)?;
    }
    Ok(())
}
