//! Reads profiles for a given binary.
//!
//! Knowing the binary makes two things possible that merely merging files does not: a recording
//! from perf, which holds raw addresses, can be read, and a profile of another build can be
//! refused.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::plt::PltStubNames;
use super::validate::validate;
use super::{branch_stacks, translate};
use crate::analysis::Survey;
use crate::binary::translation::Translation;
use crate::binary::{Input, Names};
use crate::profile::formats::{self, RecordedSegment, Recording, RecordingTarget};
use crate::profile::{BoundProfile, Heat, NamedProfile, add_count};

/// The binary that the profiles are expected to describe.
pub(crate) struct ProfiledBinary<'a> {
    target: RecordingTarget<'a>,
    input: &'a Input<'a>,
    names: &'a Names<'a>,
    /// If the binary is itself a rewritten file, the way back to the addresses of its original.
    translation: Option<&'a Translation>,
}

/// Where the counts for a rewrite come from.
#[derive(Clone, Copy)]
pub(crate) enum ProfileSource<'a> {
    /// Files of any format, or folders of them, whose counts are added up. The list is never empty.
    Files(&'a [PathBuf]),
    /// A profile that is in memory already. Its build id is not checked.
    Value(&'a NamedProfile),
}

impl<'a> ProfileSource<'a> {
    /// Returns `None` if there are no paths.
    pub(crate) fn of_files(paths: &'a [PathBuf]) -> Option<Self> {
        (!paths.is_empty()).then_some(Self::Files(paths))
    }
}

/// The sum of the profiles that were read, with figures on the recordings among them.
pub(crate) struct ProfileReading {
    pub(crate) profile: NamedProfile,
    /// How many samples the recordings held, of any program.
    pub(crate) recorded: u64,
    /// How many of those samples concern the binary.
    pub(crate) matched: u64,
    pub(crate) warnings: Vec<String>,
}

impl<'a> ProfiledBinary<'a> {
    /// `names` translates between the addresses in `input` and the names that profiles use.
    pub(crate) fn new(path: &'a Path, input: &'a Input, names: &'a Names<'a>) -> Self {
        let segments = input.file.loads.iter();
        let target = RecordingTarget {
            path,
            build_id: input.file.build_id(),
            ignores_build_id: false,
            segments: segments
                .map(|load| RecordedSegment {
                    offsets: load.offset..load.offset + load.file_size,
                    address: load.address,
                })
                .collect(),
            position_independent: input.file.is_position_independent(),
        };
        Self {
            target,
            input,
            names,
            translation: None,
        }
    }

    /// With a translation, recordings of this rewritten binary become profiles of its original. The
    /// names given to [`Self::new`] must then be those of the original.
    pub(crate) fn with_translation(self, translation: Option<&'a Translation>) -> Self {
        Self {
            translation,
            ..self
        }
    }

    /// Accepts profiles whose build id differs from the binary's, if `is_allowed`.
    pub(crate) fn of_any_build(mut self, is_allowed: bool) -> Self {
        self.target.ignores_build_id = is_allowed;
        self
    }

    /// Reads and adds up the profiles in files and folders. With `plain_samples`, the branch stacks
    /// of a recording are ignored. `survey` is a function because analysing the code is costly, and
    /// only branch stacks need it.
    pub(crate) fn read<'survey>(
        &self,
        paths: &[PathBuf],
        plain_samples: bool,
        survey: impl Fn() -> &'survey Survey<'survey>,
    ) -> Result<ProfileReading> {
        let (mut recorded, mut matched) = (0u64, 0u64);
        let mut skipped_stacks = false;
        let profile = formats::read_all_with(paths, |bytes| {
            if !formats::is_recording(bytes) {
                return self.check_build(formats::parse(bytes)?);
            }
            let recording = Recording::parse(bytes, &self.target)?;
            add_count(&mut recorded, recording.total);
            add_count(&mut matched, recording.matched);
            skipped_stacks |= recording.has_filtered_stacks && !plain_samples;
            let has_stacks = !recording.branches.is_empty() || !recording.runs.is_empty();
            let mut bound = BoundProfile {
                translated: self.translation.is_some(),
                ..BoundProfile::default()
            };
            if has_stacks && !plain_samples {
                bound.branches = match self.translation {
                    Some(translation) => translate::edges(&recording, survey(), translation),
                    None => branch_stacks::edges(&recording, survey(), &[]),
                };
            } else {
                ensure!(
                    recording.total == 0 || !recording.samples.is_empty(),
                    "it holds no plain samples"
                );
                bound.samples = match self.translation {
                    Some(translation) => translate::samples(&recording.samples, translation),
                    None => recording.samples,
                };
            }
            let mut profile =
                NamedProfile::from_bound(&bound, self.names, &PltStubNames::read(self.input));
            let name = self.target.path.display();
            ensure!(
                recording.total == 0 || !profile.is_empty(),
                "none of it lies in a function of {name}"
            );
            if profile.is_sampled() {
                profile.set_event(&recording.event);
            }
            Ok(profile)
        })?;
        let warnings = [
            (
                skipped_stacks,
                "has branch stacks that hold only some kinds of branch, so they were not used; record with `-j any,u`",
            ),
            (profile.is_empty(), "holds no counts"),
        ];
        let warnings = warnings.iter().filter(|it| it.0);
        Ok(ProfileReading {
            warnings: warnings
                .map(|it| format!("the profile {} {}", list_paths(paths), it.1))
                .collect(),
            profile,
            recorded,
            matched,
        })
    }

    /// Reads a profile and checks it against the code. Returns the counts that fit, and warnings
    /// for the user.
    pub(crate) fn read_heat(
        &self,
        source: ProfileSource,
        plain_samples: bool,
        survey: &Survey,
    ) -> Result<(Heat, Vec<String>)> {
        let to_heat = |profile: &NamedProfile| validate(profile.bind(self.names), survey);
        match source {
            ProfileSource::Files(paths) => {
                let reading = self.read(paths, plain_samples, || survey)?;
                let failed = || format!("cannot use the profile {}", list_paths(paths));
                Ok((
                    to_heat(&reading.profile).with_context(failed)?,
                    reading.warnings,
                ))
            }
            ProfileSource::Value(profile) => {
                let failed =
                    || format!("cannot use the profile for {}", self.target.path.display());
                Ok((to_heat(profile).with_context(failed)?, Vec::new()))
            }
        }
    }

    /// Fails if both the profile and the binary have a build id, and the two differ.
    fn check_build(&self, profile: NamedProfile) -> Result<NamedProfile> {
        if let Some((theirs, ours)) = profile.build_id().zip(self.target.build_id) {
            ensure!(
                self.target.has_build_id(theirs) || self.target.ignores_build_id,
                "it is of another build: the build id was {}, and {} has {}",
                hex::encode(theirs),
                self.target.path.display(),
                hex::encode(ours)
            );
        }
        Ok(profile)
    }
}

fn list_paths(paths: &[PathBuf]) -> String {
    Vec::from_iter(paths.iter().map(|it| it.display().to_string())).join(" + ")
}
