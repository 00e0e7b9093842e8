//! `relace merge`, which adds up profiles. It also runs as `merge-fdata`.

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::messages;
use super::side_file::SideFile;

const EXAMPLES: &str = "\
Example:
    relace merge first.fdata second.fdata -o sum.fdata";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub(super) struct MergeFlags {
    /// Counter files, fdata or YAML; a folder stands for every file below it
    #[arg(value_name = "PROFILE", required = true)]
    profiles: Vec<PathBuf>,

    /// Where to write the sum; it may be one of the profiles [default: standard output]
    #[arg(short = 'o', value_name = "OUTPUT")]
    output: Option<PathBuf>,
}

pub(super) fn run(flags: &MergeFlags) -> Result<()> {
    let path = flags.output.as_deref().filter(|&path| path != "-");
    let output = SideFile::check_given("the profile", path)?;
    let sum = relace::merge(&flags.profiles)?;
    match output {
        Some(output) => output.write(|file| sum.write_fdata(file)),
        None => messages::printed(sum.write_fdata(io::stdout().lock())),
    }
}
