//! The results of a benchmark, as panels of bars in SVG.

use std::fmt::Write;
use std::path::Path;

use super::figures::{BenchFigures, RunSeries, Spread};

const WIDTH: usize = 720;
/// The height of a row, in pixels like all the lengths here.
const ROW: usize = 22;
/// Where the bars start.
const LEFT: f64 = 160.0;
/// The length of each panel's longest bar.
const LONGEST: f64 = 480.0;
/// The colour of Relace's bars.
const OURS: &str = "#1f6fb2";
const OTHERS: &str = "#9aa3ab";

struct PlotBar {
    label: String,
    value: f64,
    colour: &'static str,
}

fn bar(label: impl Into<String>, value: f64, colour: &'static str) -> PlotBar {
    PlotBar {
        label: label.into(),
        value,
        colour,
    }
}

pub(super) fn svg(figures: &BenchFigures) -> String {
    let tools = |figure: fn(&RunSeries) -> Spread| {
        let peer = figures.peer.iter().map(|peer| (peer, OTHERS));
        let both = [(&figures.relace, OURS)].into_iter().chain(peer);
        both.map(move |(series, colour)| bar(&series.tool, figure(series).median, colour))
    };
    let floor = bar("floor", figures.floor.seconds(), OTHERS);
    let phases = (figures.phases.iter()).map(|phase| bar(&phase.name, phase.seconds, OURS));
    let scaling = (figures.scaling.iter().filter(|_| figures.scaling.len() > 1))
        .map(|step| bar(step.threads.to_string(), step.wall_seconds.median, OURS));
    // Each panel has a heading, the number of decimals of its values, and its bars.
    let panels: [(&str, usize, Vec<PlotBar>); 4] = [
        (
            "Wall time, seconds",
            3,
            tools(|it| it.wall_seconds).chain([floor]).collect(),
        ),
        (
            "Peak memory, MB",
            0,
            tools(|it| it.peak_megabytes).collect(),
        ),
        ("Relace's phases, seconds", 3, phases.collect()),
        ("Relace by threads, seconds", 3, scaling.collect()),
    ];

    let name = Path::new(&figures.input).file_name().unwrap_or_default();
    let functions = indicatif::HumanCount(figures.floor.functions);
    let title = format!("{}: {functions} functions", name.display());
    let mut top = ROW + 4;
    let mut body = text(16.0, top, r#"font-size="16" font-weight="bold""#, &title);
    for (heading, decimals, bars) in panels.iter().filter(|panel| !panel.2.is_empty()) {
        top += ROW * 3 / 2;
        body += &text(16.0, top, r#"font-weight="bold""#, heading);
        let largest = (bars.iter().map(|bar| bar.value)).fold(f64::MIN_POSITIVE, f64::max);
        for PlotBar {
            label,
            value,
            colour,
        } in bars
        {
            top += ROW;
            let (y, width) = (top - 12, (LONGEST * (value / largest)).max(1.0));
            body += &text(LEFT - 8.0, top, r#"text-anchor="end""#, label);
            let shape = format!(r#"x="{LEFT}" y="{y}" width="{width:.1}" height="15""#);
            writeln!(body, r#"<rect {shape} fill="{colour}"/>"#).ok();
            body += &text(LEFT + width + 6.0, top, "", &format!("{value:.decimals$}"));
        }
    }
    let height = top + ROW;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
         viewBox=\"0 0 {WIDTH} {height}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n"
    )
}

fn text(x: f64, y: usize, style: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    let content = content.replace('>', "&gt;").replace(char::is_control, " ");
    format!("<text x=\"{x:.1}\" y=\"{y}\" {style}>{content}</text>\n")
}
