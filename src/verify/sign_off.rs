//! The last step of a rewrite: verifies the finished file, saves its map, and puts both in place.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use relace_linker::AddressMap;

use crate::Options;
use crate::input::Elf;
use crate::output::OutputFile;
use crate::progress::Phases;
use crate::translation::saved_map;

pub(crate) struct SignOff {
    verifies: bool,
    map_file: Option<OutputFile>,
}

impl SignOff {
    /// Fails now if the map cannot be written, rather than after all the work.
    pub(crate) fn prepare(options: &Options) -> Result<Self> {
        let map_file = options.address_map.as_deref().map(OutputFile::create);
        Ok(Self {
            verifies: options.verify,
            map_file: map_file.transpose()?,
        })
    }

    /// On a mismatch, neither the output nor the map appears.
    pub(crate) fn commit(
        self,
        input: &Elf,
        output: OutputFile,
        mode: u32,
        map: &AddressMap,
        reused: &[Range<u64>],
        phases: &mut Phases,
    ) -> Result<()> {
        if self.verifies {
            phases.run("verify", |_| require_sound(input, &output, map, reused))?;
        }
        if let Some(file) = &self.map_file {
            let bytes =
                saved_map::encode(input, &Elf::parse(&output.contents()?)?, map.runs(), reused);
            (file.write_at(0, &bytes)).context("cannot write the address map")?;
        }
        output.commit(mode)?;
        // Whoever may read the output may read its map.
        (self.map_file).map_or(Ok(()), |file| file.commit(mode & 0o666))
    }
}

fn require_sound(
    input: &Elf,
    output: &OutputFile,
    map: &AddressMap,
    reused: &[Range<u64>],
) -> Result<()> {
    let verification = super::compare(input, &output.contents()?, Some(map.runs()), reused);
    match &verification.mismatches[..] {
        [] => Ok(()),
        [only] => bail!("the output fails verification: {only}"),
        [first, others @ ..] => bail!(
            "the output fails verification: {first} (and {} more)",
            others.len()
        ),
    }
}
