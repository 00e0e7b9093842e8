//! Builds and watches `twins.c`, for the tests of what names addresses.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use iced_x86::{Decoder, Instruction};
use relace_harness::elf::Elf;
use relace_harness::relace::{ALL_PASSES, BEST_LAYOUT, WORST_LAYOUT};

use crate::desk::Desk;

/// Builds `twins`, and `twins.fdata` from a run that leaves the rare paths cold.
pub fn build(desk: &Desk, compiler: &str) -> Result<()> {
    for name in ["a.c", "b.c"] {
        desk.write(name, include_str!("twins.c"))?;
    }
    desk.run(&format!("{compiler} -O2 -c -DSECOND b.c"))?;
    desk.run(&format!(
        "{compiler} -O2 -Wl,-q,--build-id a.c b.o -o twins"
    ))?;
    desk.run("relace twins -o counting -instrument -instrumentation-file=counts")?;
    desk.run("./counting")?;
    desk.run("relace merge counts -o twins.fdata").map(drop)
}

/// The flags of the best layout, of the worst, and of one that puts new code over old.
pub fn layouts() -> [String; 3] {
    let best = format!("-data twins.fdata {}", BEST_LAYOUT.join(" "));
    let reusing = format!("{best} -use-old-text");
    [best, WORST_LAYOUT.join(" "), reusing]
}

/// The best layout with every pass but those in `without`.
pub fn with_passes(without: &[&str]) -> String {
    let passes = ALL_PASSES.iter().filter(|it| !without.contains(it));
    let [best, ..] = layouts();
    passes.fold(best, |flags, pass| format!("{flags} {pass}"))
}

pub fn decode(file: &Elf, address: u64) -> Result<Instruction> {
    Ok(Decoder::with_ip(64, &file.bytes[file.file_offset(address)?..], address, 0).decode())
}

/// Every step of a run through the rare paths, in order. Zero is an address in another file.
pub fn steps(desk: &Desk, program: &str) -> Result<Vec<[u64; 2]>> {
    if !desk.path("tracer.so").exists() {
        desk.write("tracer.c", include_str!("instrumentation/tracer.c"))?;
        desk.run("gcc -O1 -shared -fPIC -Wl,-z,now tracer.c -o tracer.so")?;
    }
    desk.run(&format!(
        "env LD_PRELOAD=./tracer.so TRACE=trace ./{program} rare"
    ))?;
    let log = fs::read(desk.path("trace"))?;
    let pairs = log.as_chunks::<8>().0.as_chunks::<2>().0;
    Ok(pairs.iter().map(|it| it.map(u64::from_le_bytes)).collect())
}

/// How often each instruction ran.
pub fn executions(steps: &[[u64; 2]]) -> BTreeMap<u64, u64> {
    let mut counts = BTreeMap::new();
    for [_, to] in steps.iter().filter(|step| step[1] != 0) {
        *counts.entry(*to).or_default() += 1;
    }
    counts
}
