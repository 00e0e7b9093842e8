//! The last step of a rewrite: verifies the finished file, saves its map, and puts all in place.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use relace_linker::InputFile;

use crate::binary::Elf;
use crate::commands::rewrite::Outcome;
use crate::formats::saved_map;
use crate::rewrite::config::Config;
use crate::rewrite::pipeline::Written;
use crate::rewrite::warning::Warning;
use crate::support::files::OutputFile;
use crate::support::progress::Phases;
use crate::verify::verify_bytes;

/// The files that a rewrite makes. They have no names until they are committed.
pub(super) struct PendingFiles {
    pub(super) output: OutputFile,
    map_file: Option<OutputFile>,
    input: PathBuf,
    verifies: bool,
    /// Whether the output is made for training alone. A batch's tree must work as its input does.
    is_for_training: bool,
}

impl PendingFiles {
    /// Fails now if a file cannot be written, rather than after all the work.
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

    /// If the output fails verification, or the input has changed meanwhile, no file appears.
    pub(super) fn commit(
        mut self,
        input: &InputFile,
        written: Written,
        phases: &mut Phases,
    ) -> Result<Outcome> {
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
        Ok(Outcome { report, warnings })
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
