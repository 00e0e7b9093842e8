//! Turns recordings into profiles, and profiles into YAML. Both need the binary.

use std::cell::OnceCell;
use std::path::Path;

use anyhow::{Context, Result};

use crate::analysis::Survey;
use crate::input::{Input, MappedFile, build_id};
use crate::profile::{self, Heat, Subject};
use crate::{Error, Profile};

/// The settings of [`convert`]. Start from [`ConvertOptions::default`] and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// Use only the plain samples of a recording, even if it has branch stacks.
    pub plain_samples: bool,
}

/// The outcome of [`convert`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Conversion {
    /// The counts that concern the binary.
    pub profile: Profile,
    /// How many samples were recorded, in any program. Zero if the source was a profile already.
    pub recorded_samples: u64,
    /// How many of them concern the binary.
    pub matched_samples: u64,
}

/// Takes the share of `binary` from `perf.data` or pre-aggregated text.
///
/// `source` may also be any other profile of this build, or a folder of them.
pub fn convert(
    binary: &Path,
    source: &Path,
    options: &ConvertOptions,
) -> Result<Conversion, Error> {
    with_input(binary, |input| {
        let (names, survey) = (input.profile_names(), OnceCell::new());
        let survey = || survey.get_or_init(|| Survey::take(input));
        let reading =
            Subject::new(binary, input, &names).read(source, options.plain_samples, survey)?;
        Ok(Conversion {
            profile: Profile(reading.profile),
            recorded_samples: reading.recorded,
            matched_samples: reading.matched,
        })
    })
}

impl Profile {
    /// The counts of the blocks of `binary`, as YAML. From plain samples they are inferred.
    pub fn to_yaml(&self, binary: &Path) -> Result<String, Error> {
        with_input(binary, |input| {
            let (names, survey) = (input.profile_names(), Survey::take(input));
            let heat = Heat::attach(self.0.bind(&names), &survey)
                .with_context(|| format!("cannot use the profile for {}", binary.display()))?;
            let mut yaml = Vec::new();
            profile::write_yaml(
                &mut yaml,
                &binary.file_name().unwrap_or_default().to_string_lossy(),
                build_id(&input.file).map(|(_, note)| note.content),
                &profile::count_blocks(&heat, &survey),
                &names,
            )?;
            Ok(String::from_utf8(yaml)?)
        })
    }
}

fn with_input<T>(binary: &Path, work: impl FnOnce(&Input) -> Result<T>) -> Result<T, Error> {
    let bytes = MappedFile::open(binary).map_err(Error)?;
    let input = Input::read(&bytes).with_context(|| format!("cannot use {}", binary.display()));
    input.and_then(|input| work(&input)).map_err(Error)
}
