//! `relace dump-ir`: prints how a rewrite with the same flags sees some functions.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Arg, Args, ValueEnum};
use relace::IrStage;

use super::messages;
use super::normalise::GivenArgument;
use super::rewrite_flags::RewriteFlags;

/// The flags of a rewrite that name a file to write. They are accepted, so that `dump-ir` can be put
/// before any command line.
const OUTPUT_FLAGS: [&str; 5] = ["o", "w", "report", "address-map", "certificate"];

const EXAMPLES: &str = "\
The text is for people, and its format may change in any release.

Examples:
    relace dump-ir app --function main --after analysis
    relace dump-ir app -data app.fdata --after plan
    relace dump-ir app -data app.fdata --pass inline --function main";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES, mut_args(hide_if_about_output))]
#[command(mut_arg("input", |it| it.help("The executable or shared library; it is never changed")))]
#[command(mut_arg("output", |it| it.required(false).default_value("-")))]
pub(super) struct DumpIrFlags {
    /// Print this function: a symbol, a demangled name, or 0x and an address in it; may be repeated [default: all]
    #[arg(long, value_name = "NAME")]
    function: Vec<String>,

    /// The stage to print after
    #[arg(long, value_name = "STAGE", default_value = "transform")]
    after: PrintedStage,

    #[command(flatten)]
    rewrite: RewriteFlags,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum PrintedStage {
    /// The input's blocks, counts and jump tables
    Analysis,
    /// Each function's fate
    Plan,
    /// The new fragments, after the passes or with the counters
    Transform,
}

fn hide_if_about_output(flag: Arg) -> Arg {
    let is_hidden = matches!(flag.get_id().as_str(), "output" | "yaml")
        || flag.get_help_heading() == Some("Reporting");
    if is_hidden { flag.hide(true) } else { flag }
}

pub(super) fn run(mut flags: DumpIrFlags, given: &[GivenArgument]) -> Result<()> {
    for flag in given.iter().filter(|it| it.is_any(&OUTPUT_FLAGS)) {
        let name = &flag.name;
        messages::note(&format!("-{name} has no effect: dump-ir writes no file"));
    }
    // A profile alone gets the recommended layout, as it does in a rewrite.
    flags.rewrite.may_imply_layout = true;
    let options = flags.rewrite.options()?;
    let stage = match flags.after {
        PrintedStage::Analysis => IrStage::Analysis,
        PrintedStage::Plan => IrStage::Plan,
        PrintedStage::Transform => IrStage::Transform,
    };
    let dump = relace::dump_ir(&flags.rewrite.input, &options, stage, &flags.function)?;
    dump.warnings.iter().for_each(|it| messages::warn(it));
    messages::printed(io::stdout().write_all(dump.text.as_bytes()))
}
