//! The last step of a rewrite: verifies the finished file, saves its map, and puts both in place.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use relace_linker::AddressMap;

use crate::binary::Elf;
use crate::formats::saved_map;
use crate::rewrite::options::Options;
use crate::support::files::OutputFile;
use crate::support::progress::Phases;

const PRIVILEGES_DROPPED: &str = "the instrumented copy has no setuid or setgid bit \
    and no capabilities, as a process that gains privileges leaves no profile";

pub(crate) struct SignOff {
    verifies: bool,
    /// Whether the output is made for training alone. A batch's tree must work as its input does.
    is_for_training: bool,
    input: PathBuf,
    map_file: Option<OutputFile>,
}

impl SignOff {
    /// Fails now if the map cannot be written, rather than after all the work.
    pub(crate) fn prepare(input: &Path, options: &Options) -> Result<Self> {
        let map_file =
            (options.address_map.as_deref()).map(|path| OutputFile::describing(path, input));
        Ok(Self {
            input: input.to_owned(),
            verifies: options.verify,
            is_for_training: options.instrumentation.is_some() && options.staged.is_none(),
            map_file: map_file.transpose()?,
        })
    }

    /// On a mismatch, neither the output nor the map appears. Returns warnings.
    pub(crate) fn commit(
        self,
        input: &Elf,
        output: &mut OutputFile,
        map: &AddressMap,
        reused: &[Range<u64>],
        phases: &mut Phases,
    ) -> Result<Vec<String>> {
        if self.verifies {
            phases.run("verify", |_| require_sound(input, output, map, reused))?;
        }
        if let Some(file) = &self.map_file {
            let contents = output.contents()?;
            let build_id = Elf::parse(&contents)?.build_id();
            let bytes = saved_map::encode(input.bytes, build_id, map.runs(), reused);
            (file.write_at(0, &bytes)).context("cannot write the address map")?;
        }
        let mut warnings = Vec::new();
        let is_in_place = OutputFile::would_replace(output.destination(), &self.input);
        if self.is_for_training && !is_in_place && output.drop_privileges() {
            warnings.push(PRIVILEGES_DROPPED.into());
        }
        warnings.extend(output.place()?);
        if let Some(mut file) = self.map_file {
            file.place()?;
        }
        Ok(warnings)
    }
}

fn require_sound(
    input: &Elf,
    output: &OutputFile,
    map: &AddressMap,
    reused: &[Range<u64>],
) -> Result<()> {
    let verification =
        crate::verify::verify_bytes(input.bytes, &output.contents()?, map.runs(), reused)?;
    match &verification.mismatches[..] {
        [] => Ok(()),
        [only] => bail!("the output fails verification: {only}"),
        [first, others @ ..] => bail!(
            "the output fails verification: {first} (and {} more)",
            others.len()
        ),
    }
}
