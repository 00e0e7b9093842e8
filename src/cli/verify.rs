//! `relace verify`: checks an output against its input.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use relace::Checked;

use super::{messages, summary};

const EXAMPLES: &str = "\
Example:
    relace app -o app.new -lite=0 --certificate app.cert
    relace verify app app.new --certificate app.cert";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub(super) struct VerifyFlags {
    /// The file that was rewritten
    input: PathBuf,

    /// The result of the rewrite
    output: PathBuf,

    /// The certificate that the rewrite saved; without it or a map, only the ELF structure is checked
    #[arg(long, value_name = "FILE")]
    certificate: Option<PathBuf>,

    /// The map that the rewrite saved, in place of a certificate
    #[arg(long, value_name = "FILE", conflicts_with = "certificate")]
    address_map: Option<PathBuf>,
}

pub(super) fn run(flags: &VerifyFlags) -> Result<()> {
    let verification = match &flags.certificate {
        Some(certificate) => relace::verify_certificate(&flags.input, &flags.output, certificate)?,
        None => relace::verify(&flags.input, &flags.output, flags.address_map.as_deref())?,
    };
    let (name, mismatches) = (flags.output.display(), &verification.mismatches);
    if !mismatches.is_empty() {
        messages::print(&Vec::from_iter(mismatches.iter().map(ToString::to_string)))?;
        let count = mismatches.len();
        let noun = if count == 1 { "mismatch" } else { "mismatches" };
        bail!("{name} fails verification: {count} {noun} listed");
    }
    let Checked {
        instructions,
        branches,
        references,
        table_entries,
        unwind_rows,
        landing_pads,
        ..
    } = verification.checked;
    let mut lines = vec![if verification.is_structure_only {
        format!(
            "{name} has a sound ELF structure. Its code was not checked: that needs --certificate or --address-map."
        )
    } else {
        format!(
            "{name} matches its input in {instructions} instructions, {branches} branches, \
             {references} references, {table_entries} table entries, {unwind_rows} unwind rows \
             and {landing_pads} landing pads."
        )
    }];
    if !verification.is_structure_only {
        lines.extend(summary::proof(&verification.proof));
    }
    messages::print(&lines)
}
