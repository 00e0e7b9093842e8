//! `--report FILE.html`, as a browser shows it.

use std::collections::HashSet;
use std::fmt::Write;

use anyhow::Result;
use relace_harness::browser::Browser;
use relace_harness::elf::Elf;
use relace_harness::relace::Report;
use serde_json::json;

use crate::support::trace::decode;
use crate::support::{Desk, at_desk, twins};

const HOSTILE: &str = "</script><img src=x onerror=alert(1)>&amp;";
/// Enough to be compressed, and to fill more than one chunk.
const FILLERS: usize = 17_000;

fn texts(browser: &mut Browser, selector: &str) -> Result<Vec<String>> {
    let selector = json!(selector);
    browser.evaluate(&format!(
        "Array.from(document.querySelectorAll({selector}), it => it.textContent)"
    ))
}

fn names(browser: &mut Browser) -> Result<Vec<String>> {
    texts(browser, "#rows .name")
}

/// The page met no error, and asked for nothing but itself.
fn assert_quiet(browser: &Browser) {
    let named = |method: &'static str| {
        browser
            .events
            .iter()
            .filter(move |it| it["method"] == method)
    };
    let errors = Vec::from_iter(named("Runtime.exceptionThrown").chain(named("Log.entryAdded")));
    assert!(errors.is_empty(), "{errors:?}");
    assert_eq!(named("Network.requestWillBeSent").count(), 1);
}

/// The cache lines that a run of `program` really executes, but for those that the page leaves
/// out: the PLT, and the jumps over old entries.
fn lines_run(desk: &Desk, program: &str) -> Result<usize> {
    let (file, mut lines) = (Elf::read(&desk.path(program))?, HashSet::new());
    let report = Report::read(&desk.path("report.json"))?;
    let old_bodies = report
        .functions
        .iter()
        .filter(|it| program == "new" && it.output_address.is_some());
    let old_bodies = Vec::from_iter(old_bodies.map(|it| it.address..it.address + it.size));
    for address in twins::executions(desk, program)?.into_keys() {
        let offset = file.file_offset(address)?;
        let is_stub = (file.sections.iter())
            .any(|it| it.name.starts_with(".plt") && it.file_range.contains(&offset));
        if !is_stub && !old_bodies.iter().any(|it| it.contains(&address)) {
            lines.extend([address / 64, (decode(&file, address)?.next_ip() - 1) / 64]);
        }
    }
    Ok(lines.len())
}

fn shows_what_a_profiled_rewrite_did(desk: &Desk, browser: &mut Browser) -> Result<()> {
    twins::build(desk, "gcc -falign-functions=4096")?;
    desk.run("./counting rare")?;
    desk.run("relace merge counts -o twins.fdata")?;
    let [best, ..] = twins::layouts();
    let rewrite = format!("relace twins -o new {best} -skip-funcs=second,subtract/2");
    let said = desk.run(&format!("{rewrite} -dyno-stats --report report.json"))?;
    let unreported = Elf::read(&desk.path("new"))?.bytes;
    desk.run(&format!("{rewrite} --report report.html"))?;
    assert!(Elf::read(&desk.path("new"))?.bytes == unreported);
    browser.open_report(&desk.path("report.html"))?;
    assert_eq!(texts(browser, "h1")?, ["twins"]);

    let working_set = texts(browser, "#working-set-rows td")?;
    for (shown, program) in working_set[12..14].iter().zip(["twins", "new"]) {
        let (shown, run) = (shown.parse::<usize>()?, lines_run(desk, program)?);
        assert!(shown.abs_diff(run) <= 1, "{program}: {shown}, not {run}");
    }
    assert!(
        working_set[28].parse::<u32>()? < working_set[27].parse()?,
        "{working_set:?}"
    );
    let taken = said
        .lines()
        .find_map(|it| it.strip_prefix("taken conditional branches"));
    let taken = Vec::from_iter(taken.unwrap_or_default().split_whitespace().take(2));
    assert_eq!(
        texts(browser, "#branch-rows tr:nth-child(2) td")?[1..3],
        taken
    );
    assert_eq!(texts(browser, "#coverage-rows td")?[2], "100%");
    assert_eq!(texts(browser, ".reason .name")?, ["subtract", "second"]);
    assert!(texts(browser, ".advice")?[0].contains("-skip-funcs"));
    assert_eq!(names(browser)?[0], "work");

    // A click on the darkest cell of the new code finds the hottest function.
    browser.act(
        "const canvas = document.querySelectorAll('#map-after canvas')[1];
         const { width, height } = canvas, box = canvas.getBoundingClientRect();
         const { data } = canvas.getContext('2d').getImageData(0, 0, width, height);
         const reds = data.filter((_, at) => at % 4 == 0).map((red, at) => data[4 * at + 3] ? red : 255);
         const cell = reds.indexOf(Math.min(...reds)), side = box.width / width;
         const clientX = box.left + (cell % width + 0.5) * side;
         const clientY = box.top + (Math.floor(cell / width) + 0.5) * side;
         for (const kind of ['mousemove', 'click']) canvas.dispatchEvent(new MouseEvent(kind, { clientX, clientY }))",
    )?;
    assert_eq!(texts(browser, "#tip .code")?, ["work"]);
    assert_eq!(names(browser)?, ["work"]);
    assert_quiet(browser);
    Ok(())
}

fn searches_many_functions_of_any_name(desk: &Desk, browser: &mut Browser) -> Result<()> {
    let fillers = (0..FILLERS).map(|number| format!("_ZN5outer6f{number:05}Ei"));
    let odd = [HOSTILE, "_ZN4core3fmt5write17h0123456789abcdefE", "größe"].map(str::to_owned);
    let mut source = ".section .note.GNU-stack,\"\"\n.text\n".to_owned();
    for name in fillers.chain(odd) {
        let size = if name == "größe" { 5000 } else { 0 };
        writeln!(
            source,
            ".type \"{name}\", @function\n\"{name}\": .fill {size}, 1, 0xf8; ret"
        )?;
        writeln!(source, ".size \"{name}\", {}", size + 1)?;
    }
    desk.write("many.s", source)?;
    desk.build("many.s -o '<b>many'")?;
    desk.run("relace '<b>many' -o new -lite=0 --report many.HTML")?;
    browser.open_report(&desk.path("many.HTML"))?;
    assert_eq!(texts(browser, "h1")?, ["<b>many"]);
    assert!(texts(browser, "#notices")?[0].contains("no profile"));
    assert_eq!(names(browser)?.len(), 50);

    let last = Elf::read(&desk.path("<b>many"))?.address("_ZN5outer6f16999Ei")?;
    for (query, found) in [
        ("F16999(INT) outer::", &["outer::f16999(int)"][..]),
        (&format!("{last:#x}"), &["outer::f16999(int)"]),
        ("fmt::", &["core::fmt::write"]),
        ("</script>", &[HOSTILE]),
        ("GRÖ", &["größe"]),
        (".*", &[]),
    ] {
        browser.search(query)?;
        assert_eq!(names(browser)?, found, "{query}");
    }
    browser.search("outer")?;
    browser.act("document.getElementById('next').click()")?;
    assert_eq!(texts(browser, "#status")?, ["51–100 of 17,000 functions"]);
    assert_eq!(names(browser)?[0], "outer::f00050(int)");
    browser.act("document.querySelector('[data-column=address]').click()")?;
    assert_eq!(names(browser)?[0], "outer::f16999(int)");
    browser.search("")?;
    browser.act("document.querySelector('[data-column=size]').click()")?;
    assert_eq!(names(browser)?[0], "größe");
    assert_quiet(browser);
    Ok(())
}

/// One test, as a browser takes long to start.
#[test]
fn the_page_works_in_a_browser() -> Result<()> {
    at_desk(&["chromium"], |desk| {
        let mut browser = Browser::start(&desk.path("browser"))?;
        shows_what_a_profiled_rewrite_did(desk, &mut browser)?;
        searches_many_functions_of_any_name(desk, &mut browser)
    })
}
