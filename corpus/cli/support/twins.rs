//! Builds and watches `twins.c`, for the tests of what names addresses.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use relace_harness::relace::{ALL_PASSES, BEST_LAYOUT, WORST_LAYOUT};

use super::{Desk, trace};

/// Builds `twins`, and `twins.fdata` from a run that leaves the rare paths cold.
pub fn build(desk: &Desk, compiler: &str) -> Result<()> {
    for name in ["a.c", "b.c"] {
        desk.write(name, include_str!("twins.c"))?;
    }
    desk.run(&format!("{compiler} -O2 -c -DSECOND b.c"))?;
    desk.run(&format!(
        "{compiler} -O2 -Wl,-q,--build-id a.c b.o -o twins"
    ))?;
    desk.train("twins")?;
    desk.run("relace merge counts -o twins.fdata").map(drop)
}

/// The flags of the best layout, of the worst, and of one that puts new code over old.
pub fn layouts() -> [String; 3] {
    let best = format!("-data twins.fdata {}", BEST_LAYOUT.join(" "));
    let reusing = format!("{best} -use-old-text");
    [best, WORST_LAYOUT.join(" "), reusing]
}

/// The worst layout, linked with so little reach that even this small program needs veneers.
pub fn with_veneers() -> String {
    format!("{} --branch-reach=200", WORST_LAYOUT.join(" "))
}

/// The best layout with every pass but those in `without`.
pub fn with_passes(without: &[&str]) -> String {
    let passes = ALL_PASSES.iter().filter(|it| !without.contains(it));
    let [best, ..] = layouts();
    passes.fold(best, |flags, pass| format!("{flags} {pass}"))
}

/// Every step of a run through the rare paths, in order.
pub fn steps(desk: &Desk, program: &str) -> Result<Vec<[u64; 2]>> {
    let (steps, status) = trace::steps(&desk.path(program), "rare")?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(steps)
}

/// How often each instruction runs in such a run.
pub fn executions(desk: &Desk, program: &str) -> Result<BTreeMap<u64, u64>> {
    Ok(trace::executions(&steps(desk, program)?))
}
