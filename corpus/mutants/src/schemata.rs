//! Compiles all mutants into one binary, a technique known as mutant schemata.
//!
//! Each mutant lies in a *region*: a function's body, or the expression around the change. A region
//! becomes a `match` with the original in its first arm, and a mutated copy in each of the others:
//!
//! ```text
//! a + b    =>    (match pick(&[7, 8]) { 0 => { a + b } 7 => { a - b } 8 => { a * b } ... })
//! ```
//!
//! Only one mutant is ever on, so only the first arm needs the switches of the regions inside it.
//! Comments mark each arm and each `match`, which leads from a compiler's error back to a mutant.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{BinOp, Expr};

use crate::history::FAULTS;
use crate::{Listed, Verdict};

/// The mutants that are left out of the binary, by number, and why.
pub type Dropped = BTreeMap<usize, Verdict>;

/// The byte ranges of a file's expressions that can be regions.
#[derive(Default)]
struct Expressions {
    /// For the offset of each operator, the whole run of operators that it is in. cargo-mutants
    /// replaces text, so a new operator may group that run differently.
    runs: HashMap<usize, Range<usize>>,
    current_run: Option<Range<usize>>,
    matches: Vec<Range<usize>>,
    structs: Vec<Range<usize>>,
}

fn is_let_chain(expression: &Expr) -> bool {
    match expression {
        Expr::Binary(it) if matches!(it.op, BinOp::And(_)) => {
            is_let_chain(&it.left) || is_let_chain(&it.right)
        }
        other => matches!(other, Expr::Let(_)),
    }
}

impl Visit<'_> for Expressions {
    fn visit_expr(&mut self, expression: &Expr) {
        let outer = self.current_run.take();
        let range = || expression.span().byte_range();
        let operator = match expression {
            Expr::Binary(it) if !is_let_chain(expression) => Some(it.op.span()),
            Expr::Unary(it) => Some(it.op.span()),
            Expr::Cast(it) => Some(it.as_token.span),
            _ => None,
        };
        if let Some(operator) = operator {
            let run = outer.clone().unwrap_or_else(range);
            self.runs.insert(operator.byte_range().start, run.clone());
            self.current_run = Some(run);
        }
        match expression {
            Expr::Match(_) => self.matches.push(range()),
            Expr::Struct(_) => self.structs.push(range()),
            _ => {}
        }
        visit::visit_expr(self, expression);
        self.current_run = outer;
    }
}

struct Region {
    range: Range<usize>,
    /// Each mutant's number, and its text for the whole region.
    arms: Vec<(usize, String)>,
    /// A `match` may be a statement with no semicolon, which must not get parentheses.
    is_match: bool,
    /// The body of a function that returns `impl Iterator`, whose arms differ in type.
    is_opaque: bool,
}

struct SourceFile {
    text: String,
    /// In the order of the text, with a region before those inside it.
    regions: Vec<Region>,
}

impl SourceFile {
    fn read(path: &Path, mutants: &[&Listed], dropped: &mut Dropped) -> Result<Self> {
        let text = fs::read_to_string(path)?;
        let mut found = Expressions::default();
        found.visit_file(&syn::parse_file(&text)?);
        let mut regions = BTreeMap::new();
        for mutant in mutants {
            let span = mutant.span_in(&text)?;
            let around = |ranges: &[Range<usize>]| {
                let holds = |it: &&Range<usize>| it.start < span.start && span.end <= it.end;
                ranges.iter().rfind(holds).cloned()
            };
            let range = match mutant.genre.as_str() {
                "BinaryOperator" | "UnaryOperator" => found.runs.get(&span.start).cloned(),
                "MatchArm" => Some(around(&found.matches).context("an arm has no match")?),
                "StructField" => Some(around(&found.structs).context("a field has no struct")?),
                "MatchArmGuard" if text[span.clone()].starts_with("let ") => None,
                _ => Some(span.clone()),
            };
            // Only `&&` may join a `let` to other conditions, and an arm needs what its guard binds.
            let Some(range) = range else {
                dropped.insert(mutant.number, Verdict::Unviable);
                continue;
            };
            let (before, after) = (&text[range.start..span.start], &text[span.end..range.end]);
            let after = match mutant.genre.as_str() {
                "MatchArm" | "StructField" => after.trim_start().trim_start_matches(','),
                _ => after,
            };
            let key = (range.start, Reverse(range.end));
            let region = regions.entry(key).or_insert_with(|| Region {
                is_match: found.matches.contains(&range),
                range,
                arms: Vec::new(),
                is_opaque: false,
            });
            region.is_opaque |= mutant.replacement.starts_with("::std::iter::");
            let arm = format!("{before} {} {after}", mutant.replacement);
            region.arms.push((mutant.number, arm));
        }
        let regions = regions.into_values().collect();
        Ok(Self { text, regions })
    }

    /// The text of `range`, with a switch for each of `regions`, which all lie in it.
    fn render(&self, range: Range<usize>, mut regions: &[Region], dropped: &Dropped) -> String {
        let (mut rendered, mut done) = (String::new(), range.start);
        while let [region, later @ ..] = regions {
            let inside = later.partition_point(|it| it.range.start < region.range.end);
            let original = self.render(region.range.clone(), &later[..inside], dropped);
            rendered += &self.text[done..region.range.start];
            rendered += &region.switch(original, dropped);
            (done, regions) = (region.range.end, &later[inside..]);
        }
        rendered + &self.text[done..range.end]
    }
}

impl Region {
    fn switch(&self, original: String, dropped: &Dropped) -> String {
        let arms = Vec::from_iter(self.arms.iter().filter(|it| !dropped.contains_key(&it.0)));
        if arms.is_empty() {
            return original;
        }
        let value = |position: usize, text: &str| {
            let mut value = format!("{{ {text} }}");
            if self.is_opaque {
                if position < arms.len() {
                    value = format!("rayon::iter::Either::Left({value})");
                }
                for _ in 0..position {
                    value = format!("rayon::iter::Either::Right({value})");
                }
            }
            value
        };
        let numbers = Vec::from_iter(arms.iter().map(|it| it.0.to_string())).join(",");
        let mut text = format!("match crate::switch::pick(&[{numbers}]) {{");
        text += &format!("0 => {},", value(0, &original));
        for (index, (number, arm)) in arms.iter().enumerate() {
            text += &format!(
                "/*@arm {number}*/{number} => {},/*@end */",
                value(index + 1, arm)
            );
        }
        text += "_ => unreachable!() }";
        match self.is_match {
            true => format!("/*@region {numbers}*/{text}/*@end */"),
            false => format!("/*@region {numbers}*/({text})/*@end */"),
        }
    }
}

/// The kind and the mutants of the innermost marked text that holds `offset`.
fn marked_at(text: &str, offset: usize) -> Option<(&str, &str)> {
    let mut open = Vec::new();
    for (start, _) in text.match_indices("/*@").take_while(|it| it.0 <= offset) {
        match text[start + 3..].split_once("*/")?.0.split_once(' ')? {
            ("end", _) => drop(open.pop()),
            mark => open.push(mark),
        }
    }
    open.pop()
}

/// Drops the mutant whose arm has the compiler's `error`. If it is in no arm, the region keeps only
/// its first mutant, which is the empty one among iterators. If that fails too, no switch can stand
/// there, as in a constant.
fn blame(error: &Value, written: &HashMap<&str, String>, dropped: &mut Dropped) -> Option<()> {
    let mut spans = Vec::from_iter(error["spans"].as_array()?);
    spans.sort_by_key(|it| it["is_primary"] != true);
    let marks = Vec::from_iter(spans.into_iter().filter_map(|mut span| {
        while span["expansion"]["span"].is_object() {
            span = &span["expansion"]["span"];
        }
        let text = written.get(span["file_name"].as_str()?)?;
        marked_at(text, span["byte_start"].as_u64()? as usize)
    }));
    let (verdict, numbers) = match marks.iter().find(|it| it.0 == "arm") {
        Some(arm) => (Verdict::Unviable, arm.1),
        None => (Verdict::Unswitchable, marks.first()?.1),
    };
    for number in numbers
        .split_once(',')
        .map_or(numbers, |it| it.1)
        .split(',')
    {
        dropped.entry(number.parse().ok()?).or_insert(verdict);
    }
    Some(())
}

/// Writes the mutated files of `source` into its copy `tree`, and builds that in `target`, until no
/// mutant is left that does not compile.
pub fn build(source: &Path, tree: &Path, target: &Path, mutants: &[Listed]) -> Result<Dropped> {
    let mut by_file: BTreeMap<&str, Vec<&Listed>> = BTreeMap::new();
    for mutant in mutants {
        by_file.entry(&mutant.file).or_default().push(mutant);
    }
    for edit in FAULTS.iter().flat_map(|it| it.edits) {
        by_file.entry(edit.file).or_default();
    }
    let (mut files, mut dropped) = (Vec::new(), Dropped::new());
    for (name, mutants) in by_file {
        files.push((
            name,
            SourceFile::read(&source.join(name), &mutants, &mut dropped)?,
        ));
    }
    let root = fs::read_to_string(source.join("src/lib.rs"))?;
    let root = format!(
        "#![allow(warnings, arithmetic_overflow, unconditional_panic)]\n{root}mod switch;\n"
    );
    fs::write(tree.join("src/lib.rs"), root)?;
    fs::write(tree.join("src/switch.rs"), include_str!("switch.rs"))?;

    loop {
        let mut written = HashMap::new();
        for (name, file) in &files {
            let mut text = file.render(0..file.text.len(), &file.regions, &dropped);
            for (fault, number) in FAULTS.iter().zip(1..) {
                text = fault.apply(number, name, text)?;
            }
            fs::write(tree.join(name), &text)?;
            written.insert(*name, text);
        }
        let build = Command::new("cargo")
            .args(["build", "--locked", "--bin=relace", "--message-format=json"])
            .env("CARGO_TARGET_DIR", target)
            .current_dir(tree)
            .stderr(Stdio::inherit())
            .output()?;
        if build.status.success() {
            return Ok(dropped);
        }
        let (before, mut unexplained) = (dropped.len(), String::new());
        for line in String::from_utf8(build.stdout)?.lines() {
            let message = &serde_json::from_str::<Value>(line)?["message"];
            if message["level"] == "error" && blame(message, &written, &mut dropped).is_none() {
                unexplained.extend(message["rendered"].as_str());
            }
        }
        ensure!(
            dropped.len() > before,
            "no mutant explains these errors:\n{unexplained}"
        );
        eprintln!("{} mutants do not compile.", dropped.len());
    }
}
