//! Tries a function order of one's own in a real rewrite, and measures it beside the built-in ones.
//!
//!     cargo run --release --example function_order -- BINARY PROFILE [ARGUMENT...]
//!
//! Each version of the program runs with those arguments, and must print the same.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use relace::linker::{LinkError, LinkGraph, Names, Stage};
use relace::{BlockOrder, Experiment, FunctionOrder, HotFunction, Link, Options, SplitStrategy};

const ROUNDS: usize = 5;
const PAGE_SIZE: u64 = 4096;

/// Perhaps changes the order, and in any case judges it.
#[derive(Default)]
struct Trial {
    densest_first: bool,
    entries: Mutex<HashMap<String, u64>>,
    /// How many pages hold the functions that take 99% of all entries.
    pages: Mutex<usize>,
}

impl Experiment for Trial {
    fn order_functions(&self, functions: &mut [HotFunction<'_>]) {
        if self.densest_first {
            let density = |it: &HotFunction<'_>| it.count as f64 / f64::from(it.size.max(1));
            functions.sort_by(|first, second| density(second).total_cmp(&density(first)));
        }
        let entries = functions.iter().map(|it| (it.name.to_string(), it.count));
        *self.entries.lock().unwrap() = entries.collect();
    }

    fn after(
        &self,
        link: Link,
        stage: Stage,
        graph: &mut LinkGraph<'_>,
        names: &dyn Fn(&LinkGraph<'_>) -> Names,
    ) -> Result<(), LinkError> {
        if (link, stage) != (Link::Code, Stage::Relax) {
            return Ok(());
        }
        let (entries, names) = (self.entries.lock().unwrap(), names(graph));
        let counted = names
            .labels()
            .iter()
            .filter_map(|label| Some((*entries.get(&label.name)?, label)));
        let mut counted = Vec::from_iter(counted);
        counted.sort();
        let mut wanted = counted.iter().map(|(count, _)| count).sum::<u64>() as f64 * 0.99;
        let mut pages = HashSet::new();
        while let Some((count, label)) = counted.pop().filter(|_| wanted > 0.0) {
            let start = graph.block_address(label.block).unwrap_or_default();
            pages.extend(start / PAGE_SIZE..(start + label.size).div_ceil(PAGE_SIZE));
            wanted -= count as f64;
        }
        *self.pages.lock().unwrap() = pages.len();
        Ok(())
    }
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let [binary, profile, arguments @ ..] = &arguments[..] else {
        bail!("usage: function_order BINARY PROFILE [ARGUMENT...]");
    };
    let run = |program: &Path| -> Result<_> {
        let start = Instant::now();
        let output = Command::new(program).args(arguments).output();
        let output = output.with_context(|| format!("cannot run {}", program.display()))?;
        Ok(((output.status, output.stdout), start.elapsed()))
    };
    let (expected, _) = run(&std::path::absolute(binary)?)?;

    let folder = tempfile::tempdir()?;
    let mut versions = Vec::new();
    for (title, order, densest_first) in [
        ("input", FunctionOrder::Input, false),
        ("cdsort", FunctionOrder::CdSort, false),
        ("densest", FunctionOrder::Input, true),
    ] {
        let trial = Arc::new(Trial {
            densest_first,
            ..Trial::default()
        });
        let mut options = Options::default();
        options.profile = Some(profile.into());
        options.block_order = BlockOrder::ExtTsp;
        options.split = Some(SplitStrategy::HotCold);
        options.function_order = order;
        options.experiment = Some(trial.clone());
        relace::rewrite(
            binary.as_ref(),
            &folder.path().join(title),
            &options,
            &|_| {},
        )?;
        versions.push((title, *trial.pages.lock().unwrap(), Duration::MAX));
    }
    // In turns, so that a change in the machine's speed hits all alike.
    for _ in 0..ROUNDS {
        for (title, _, best) in &mut versions {
            let (result, time) = run(&folder.path().join(&title))?;
            ensure!(
                result == expected,
                "the {title} order changed the program's result"
            );
            *best = time.min(*best);
        }
    }
    println!("order     hot pages  best of {ROUNDS} runs");
    for (title, pages, best) in versions {
        println!("{title:<9} {pages:>9}  {:.3} s", best.as_secs_f64());
    }
    Ok(())
}
