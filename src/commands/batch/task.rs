//! Brings one file of the output tree up to date.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};

use super::debug_files::{DebugFiles, Role};
use super::destination::{Destination, InTheWay};
use super::fingerprint::Stamp;
use super::journal::Made;
use super::mirror;
use super::report::BatchFile;
use super::tree::Entry;
use crate::rewrite::config::Options;

/// A rewrite's peak memory is at most about this many times the size of what it reads.
const MEMORY_PER_BYTE: u64 = 5;
const MEMORY_PER_REWRITE: u64 = 8 << 20;
/// The recipe of a plain copy, which no release changes.
const COPYING: u64 = 0;

/// What all tasks of a run share.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub(super) input: &'a Path,
    pub(super) output: &'a Destination,
    pub(super) threads: usize,
    pub(super) dry_run: bool,
}

pub(super) struct Task<'tree> {
    pub(super) entry: &'tree Entry,
    /// Those of the entry's names that the output gets. Never empty.
    pub(super) names: Vec<PathBuf>,
    /// Unset, the file is copied.
    pub(super) options: Option<Options>,
    pub(super) profiles: Vec<PathBuf>,
    pub(super) debug_files: DebugFiles<'tree>,
    /// Why it is copied, although it was to be rewritten.
    pub(super) refusal: Option<String>,
}

impl Task<'_> {
    pub(super) fn memory(&self) -> u64 {
        let profiles = self.profiles.iter().filter_map(|it| it.metadata().ok());
        let largest = profiles.map(|it| it.len()).max().unwrap_or(0);
        let debug_file = self.debug_files.source(Role::DebugFile);
        let debug_file = debug_file.map_or(0, |it| it.metadata.len());
        let sizes = [self.entry.metadata.len(), largest, debug_file];
        let bytes: u64 = sizes.iter().map(|&size| size.min(1 << 40)).sum();
        (self.options.as_ref()).map_or(0, |_| MEMORY_PER_REWRITE + MEMORY_PER_BYTE * bytes)
    }

    pub(super) fn run(&self, site: Site) -> BatchFile {
        let start = Instant::now();
        let rewritten = self.options.as_ref().map(|options| {
            catch_unwind(AssertUnwindSafe(|| self.rewrite(options, site)))
                .unwrap_or_else(|_| Err(anyhow!("an internal error stopped its rewrite")))
        });
        let (mut report, mut errors) = (BatchFile::default(), Vec::new());
        let made = match rewritten {
            Some(Ok(report)) => Ok(report),
            // What is there stays whole, with its debug files.
            Some(Err(error)) if error.is::<InTheWay>() => Err(error),
            failed => {
                errors.extend(failed.and_then(Result::err));
                self.copy(site).context("cannot copy it")
            }
        };
        let linked = made.and_then(|made| {
            report = made;
            self.link(site)
        });
        errors.extend(linked.err());
        errors.iter().for_each(|error| report.fail(error));
        let text = |paths: &[PathBuf]| paths.iter().map(|it| it.display().to_string()).collect();
        BatchFile {
            path: self.name().display().to_string(),
            hard_links: text(&self.names[1..]),
            profiles: text(&self.profiles),
            refusal: self.refusal.clone(),
            input_bytes: self.entry.metadata.len(),
            seconds: start.elapsed().as_secs_f64(),
            ..report
        }
    }

    pub(super) fn name(&self) -> &Path {
        &self.names[0]
    }

    /// What an earlier run made by `recipe`, if the output is still as that run left it.
    pub(super) fn earlier(&self, recipe: u64, site: Site) -> Option<Made> {
        let made = site.output.journal.made(self.name())?;
        let has = |name: &Path, stamp: Stamp| {
            let file = site.output.top.join(name).symlink_metadata();
            file.is_ok_and(|file| Stamp::of_output(&file) == stamp)
        };
        let is_intact = has(self.name(), made.output)
            && (made.companions.iter()).all(|(name, stamp)| has(&name.0, *stamp));
        (made.recipe == recipe && is_intact).then_some(made)
    }

    fn copy(&self, site: Site) -> Result<BatchFile> {
        let input = Stamp::of_input(&self.entry.metadata);
        if let Some(made) = self.earlier(COPYING, site).filter(|it| it.input == input) {
            return Ok(made.up_to_date());
        }
        if site.dry_run {
            site.output.ensure_replaceable(self.name())?;
            return Ok(BatchFile::default());
        }
        let folder = site.output.top.join(self.name()).with_file_name("");
        let draft = mirror::copy(&site.input.join(self.name()), &self.entry.metadata, &folder)?;
        site.output.install(&[(&draft.path, self.name())])?;
        let report = BatchFile {
            warnings: draft.warnings,
            ..BatchFile::default()
        };
        self.finish(self.describe(report, COPYING, site)?, site)
    }

    /// The record of the output that is now in place.
    pub(super) fn describe(&self, report: BatchFile, recipe: u64, site: Site) -> Result<Made> {
        let output = fs::symlink_metadata(site.output.top.join(self.name()))?;
        Ok(Made {
            recipe,
            input: Stamp::of_input(&self.entry.metadata),
            content: None,
            output: Stamp::of_output(&output),
            report: BatchFile {
                output_bytes: output.len(),
                ..report
            },
            companions: Vec::new(),
            superseded: Vec::new(),
        })
    }

    pub(super) fn finish(&self, made: Made, site: Site) -> Result<BatchFile> {
        let report = made.report.clone();
        site.output.journal.record(self.name(), made)?;
        Ok(report)
    }

    fn link(&self, site: Site) -> Result<()> {
        let first = site.output.top.join(self.name());
        let inode = |path: &Path| path.symlink_metadata().ok().map(|it| it.ino());
        for name in self.names[1..].iter().filter(|_| !site.dry_run) {
            let path = site.output.top.join(name);
            let make = || {
                let draft = mirror::link(&first, &path.with_file_name(""))?;
                site.output.install(&[(&draft.path, name)])
            };
            if inode(&path) != inode(&first) {
                make().with_context(|| format!("cannot make the hard link {}", name.display()))?;
            }
        }
        Ok(())
    }
}

impl Made {
    pub(super) fn up_to_date(self) -> BatchFile {
        BatchFile {
            up_to_date: true,
            ..self.report
        }
    }
}
