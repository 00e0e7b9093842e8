//! Reads profiles for one binary, which lets recordings in and keeps other builds out.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::plt::Plt;
use super::{stacks, translate};
use crate::analysis::Survey;
use crate::binary::translation::Translation;
use crate::binary::{Input, Names};
use crate::profile::formats::{files, recording};
use crate::profile::{BoundProfile, Heat, NamedProfile, Recording, Target};

/// The binary that a profile should be of.
pub(crate) struct ProfiledBinary<'a> {
    target: Target<'a>,
    input: &'a Input<'a>,
    names: &'a Names<'a>,
    translation: Option<&'a Translation>,
}

/// Where the counts for a rewrite come from.
#[derive(Clone, Copy)]
pub(crate) enum ProfileSource<'a> {
    /// Files of any format, or folders of them, which are added up. There is at least one.
    Files(&'a [PathBuf]),
    /// A profile that is in memory already.
    Value(&'a NamedProfile),
}

impl<'a> ProfileSource<'a> {
    pub(crate) fn of_files(paths: &'a [PathBuf]) -> Option<Self> {
        (!paths.is_empty()).then_some(Self::Files(paths))
    }
}

/// A profile, and what the recordings that went into it held.
pub(crate) struct Reading {
    pub(crate) profile: NamedProfile,
    /// Samples of any program.
    pub(crate) recorded: u64,
    /// Samples that concern the binary.
    pub(crate) matched: u64,
    pub(crate) warnings: Vec<String>,
}

impl<'a> ProfiledBinary<'a> {
    pub(crate) fn new(path: &'a Path, input: &'a Input, names: &'a Names<'a>) -> Self {
        let segments = input.file.loads.iter();
        let target = Target {
            path,
            build_id: input.file.build_id(),
            ignores_build_id: false,
            segments: segments
                .map(|load| (load.offset..load.offset + load.file_size, load.address))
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

    /// Recordings become profiles of the binary's own input, whose names must have been given.
    pub(crate) fn through(self, translation: Option<&'a Translation>) -> Self {
        Self {
            translation,
            ..self
        }
    }

    /// Lets in profiles of another build, if `is_allowed`.
    pub(crate) fn of_any_build(mut self, is_allowed: bool) -> Self {
        self.target.ignores_build_id = is_allowed;
        self
    }

    /// Adds up files and folders. `survey` is called only for branch stacks.
    pub(crate) fn read<'survey>(
        &self,
        paths: &[PathBuf],
        plain_samples: bool,
        survey: impl Fn() -> &'survey Survey<'survey>,
    ) -> Result<Reading> {
        let (mut recorded, mut matched) = (0u64, 0u64);
        let mut skipped_stacks = false;
        let profile = files::read_all_with(paths, |bytes| {
            if !recording::is_recording(bytes) {
                return self.check_build(files::parse(bytes)?);
            }
            let recording = Recording::parse(bytes, &self.target)?;
            recorded = recorded.saturating_add(recording.total);
            matched = matched.saturating_add(recording.matched);
            skipped_stacks |= recording.has_filtered_stacks && !plain_samples;
            let has_stacks = !recording.branches.is_empty() || !recording.runs.is_empty();
            let mut bound = BoundProfile {
                translated: self.translation.is_some(),
                ..BoundProfile::default()
            };
            if has_stacks && !plain_samples {
                bound.branches = match self.translation {
                    Some(translation) => translate::edges(&recording, survey(), translation),
                    None => stacks::edges(&recording, survey(), &[]),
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
            let mut profile = NamedProfile::from_bound(&bound, self.names, &Plt::read(self.input));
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
        Ok(Reading {
            warnings: warnings
                .map(|it| format!("the profile {} {}", listed(paths), it.1))
                .collect(),
            profile,
            recorded,
            matched,
        })
    }

    /// The part of a profile that fits the code, and what could not be used.
    pub(crate) fn read_heat(
        &self,
        source: ProfileSource,
        plain_samples: bool,
        survey: &Survey,
    ) -> Result<(Heat, Vec<String>)> {
        let attach = |profile: &NamedProfile| Heat::attach(profile.bind(self.names), survey);
        match source {
            ProfileSource::Files(paths) => {
                let reading = self.read(paths, plain_samples, || survey)?;
                let failed = || format!("cannot use the profile {}", listed(paths));
                Ok((
                    attach(&reading.profile).with_context(failed)?,
                    reading.warnings,
                ))
            }
            ProfileSource::Value(profile) => {
                let failed =
                    || format!("cannot use the profile for {}", self.target.path.display());
                Ok((attach(profile).with_context(failed)?, Vec::new()))
            }
        }
    }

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

fn listed(paths: &[PathBuf]) -> String {
    Vec::from_iter(paths.iter().map(|it| it.display().to_string())).join(" + ")
}
