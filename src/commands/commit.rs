//! The last step of a rewrite: verifies the finished output, saves its address map (which
//! translates input addresses to output addresses), and renames all the new files into place.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use relace_linker::InputFile;

use crate::binary::Elf;
use crate::commands::rewrite::RewriteOutcome;
use crate::formats::saved_map;
use crate::rewrite::config::Config;
use crate::rewrite::pipeline::Written;
use crate::rewrite::warning::Warning;
use crate::support::files::OutputFile;
use crate::support::progress::Phases;
use crate::verify::verify_bytes;

/// The files that a rewrite makes. They do not appear at their paths until [`Self::commit`], so a
/// run that fails or is killed earlier leaves existing files untouched.
pub(super) struct PendingFiles {
    pub(super) output: OutputFile,
    map_file: Option<OutputFile>,
    input: PathBuf,
    verifies: bool,
    /// Whether the output is an instrumented copy that is meant only for training. Such a copy
    /// loses its setuid bit and capabilities, since a privileged process writes no profile. The
    /// instrumented files of a batch keep theirs, because that tree must work as its input does.
    is_for_training: bool,
}

impl PendingFiles {
    /// Opens the files, so that an unwritable path is reported before all the work is done.
    pub(super) fn prepare(input: &Path, output: &Path, config: &Config) -> Result<Self> {
        let map_file = |path| OutputFile::describing(path, input);
        Ok(Self {
            output: OutputFile::succeeding(output, input)?,
            map_file: config.address_map.map(map_file).transpose()?,
            input: input.to_owned(),
            verifies: config.verify,
            is_for_training: config.instrumentation.is_some() && config.staged.is_none(),
        })
    }

    /// Puts the files in place. If the output fails verification, or the input has changed on disk
    /// since it was opened, no file appears.
    pub(super) fn commit(
        mut self,
        input: &InputFile,
        written: Written,
        phases: &mut Phases,
    ) -> Result<RewriteOutcome> {
        input.ensure_unchanged()?;
        if self.verifies {
            phases.run("verify", |_| self.require_sound(input, &written))?;
        }
        if let Some(file) = &self.map_file {
            let contents = self.output.contents()?;
            let build_id = Elf::parse(&contents)?.build_id();
            let bytes = saved_map::encode(input, build_id, written.map.runs(), &written.reused);
            (file.write_at(0, &bytes)).context("cannot write the address map")?;
        }
        let Written {
            debug,
            mut report,
            mut warnings,
            ..
        } = written;
        let is_in_place = OutputFile::would_replace(self.output.destination(), &self.input);
        if self.is_for_training && !is_in_place && self.output.drop_privileges() {
            warnings.push(Warning::PrivilegesDropped);
        }
        warnings.extend(self.output.place()?.into_iter().map(Warning::Access));
        if let Some(mut file) = self.map_file {
            file.place()?;
        }
        debug.commit(self.output.mode()?)?;
        report.phases = std::mem::take(&mut phases.times);
        Ok(RewriteOutcome { report, warnings })
    }

    fn require_sound(&self, input: &[u8], written: &Written) -> Result<()> {
        let output = self.output.contents()?;
        let verification = verify_bytes(input, &output, written.map.runs(), &written.reused)?;
        match &verification.mismatches[..] {
            [] => Ok(()),
            [only] => bail!("the output fails verification: {only}"),
            [first, others @ ..] => bail!(
                "the output fails verification: {first} (and {} more)",
                others.len()
            ),
        }
    }
}
