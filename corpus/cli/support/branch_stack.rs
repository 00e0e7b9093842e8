//! A recording with a branch stack, which few machines can make.

#[allow(dead_code, reason = "the unit tests use the rest")]
#[path = "../../../src/profile/tests/perf_builder.rs"]
mod perf_builder;

use anyhow::Result;
use relace_harness::elf::Elf;

use self::perf_builder::PerfBuilder;
use super::Desk;

/// Writes `stack.data`, in which `walk` goes through an odd and an even round.
pub fn record_stack(desk: &Desk) -> Result<()> {
    const BASE: u64 = 0x5555_0000_0000;
    let app = Elf::read(&desk.path("app"))?;
    let (walk, helper) = (app.address("walk")?, app.address("helper")?);
    let [walk, helper] =
        [app.file_offset(walk)?, app.file_offset(helper)?].map(|it| BASE + it as u64);
    let back = (walk + 0xf, walk + 3);
    let stack = [
        back,
        (walk + 8, helper),
        (helper, walk + 0xd),
        back,
        (walk + 6, walk + 0xd),
        back,
    ];
    let mut builder = PerfBuilder::with_branch_stacks();
    builder.map(1, [BASE, 0x10000, 0], "/bin/app", app.build_id.as_deref());
    desk.write("stack.data", builder.sample(1, walk + 3, &stack).finish())
}
