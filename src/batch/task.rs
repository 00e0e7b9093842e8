//! Brings one file of the output tree up to date.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use relace_linker::InputFile;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::journal::{Companion, Journal, Made, Stamp};
use super::mirror;
use super::report::{BatchAction, BatchFile};
use super::tree::Entry;
use crate::metadata::dwarf::{DEBUG_FILE_UNNAMED, split_folder};
use crate::verify::PRIVILEGES_DROPPED;
use crate::{Options, rewrite};

/// A rewrite's peak memory is at most about this many times the size of what it reads.
const MEMORY_PER_BYTE: u64 = 5;
const MEMORY_PER_REWRITE: u64 = 8 << 20;
/// A smaller share of a file is not worth a thread.
const BYTES_PER_THREAD: u64 = 2 << 20;
/// The recipe of a plain copy, which no release changes.
const COPYING: u64 = 0;

/// What all tasks of a run share.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub(super) input: &'a Path,
    pub(super) output: &'a Path,
    pub(super) journal: &'a Journal,
    pub(super) threads: usize,
    pub(super) dry_run: bool,
}

impl Site<'_> {
    fn has_input(&self, name: &Path) -> bool {
        self.input.join(name).symlink_metadata().is_ok()
    }
}

pub(super) struct Task<'tree> {
    pub(super) entry: &'tree Entry,
    /// Unset, the file is copied.
    pub(super) options: Option<Options>,
    pub(super) profiles: Vec<PathBuf>,
    /// `NAME.dwp`, if the rewrite writes it anew. It has no task of its own then.
    pub(super) package: Option<&'tree Entry>,
}

impl<'tree> Task<'tree> {
    pub(super) fn copying(entry: &'tree Entry) -> Self {
        Self {
            entry,
            options: None,
            profiles: Vec::new(),
            package: None,
        }
    }

    /// The name of the package of debug information that the rewrite would update.
    pub(super) fn package_name(&self) -> Option<PathBuf> {
        let options = self.options.as_ref();
        let updates = options.is_some_and(Options::updates_debug_information);
        updates.then(|| self.name().with_added_extension("dwp"))
    }

    pub(super) fn memory(&self) -> u64 {
        let profiles = self.profiles.iter().filter_map(|it| it.metadata().ok());
        let largest = profiles.map(|it| it.len()).max().unwrap_or(0);
        let bytes = self.entry.metadata.len().min(1 << 40) + largest.min(1 << 40);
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
            failed => {
                errors.extend(failed.and_then(Result::err));
                let package = self.package.map(|it| Self::copying(it).copy(site));
                errors.extend(package.and_then(Result::err));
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
            hard_links: text(&self.entry.names[1..]),
            profiles: text(&self.profiles),
            input_bytes: self.entry.metadata.len(),
            seconds: start.elapsed().as_secs_f64(),
            ..report
        }
    }

    fn name(&self) -> &Path {
        &self.entry.names[0]
    }

    fn paths(&self, site: Site) -> [PathBuf; 2] {
        [site.input, site.output].map(|top| top.join(self.name()))
    }

    /// What an earlier run made by `recipe`, if the output is still as that run left it.
    fn earlier<'a>(&self, recipe: u64, site: Site<'a>) -> Option<&'a Made> {
        let made = site.journal.earlier.get(self.name())?.as_ref()?;
        let output = fs::symlink_metadata(site.output.join(self.name())).ok()?;
        let is_intact = made.output == Stamp::of_output(&output)
            && made.companions().all(|it| site.output.join(it).exists());
        (made.recipe == recipe && is_intact).then_some(made)
    }

    /// The updated `.dwo` files that lie beside the output, and then their folder.
    fn companions(&self, site: Site) -> Vec<Companion> {
        let folder = split_folder(&site.input.join(self.name()), self.name());
        let Ok(entries) = fs::read_dir(site.output.join(&folder)) else {
            return Vec::new();
        };
        let files = entries.flatten().map(|it| folder.join(it.file_name()));
        let files = files.filter(|name| name.extension().is_some_and(|it| it == "dwo"));
        let all = files.chain([folder.clone()]);
        all.filter(|name| !site.has_input(name))
            .map(|name| Companion::new(&name))
            .collect()
    }

    /// Removes what came with the output that is about to be replaced.
    fn remove_companions(&self, site: Site) -> Result<()> {
        let made = site.journal.earlier.get(self.name()).into_iter().flatten();
        for name in made
            .flat_map(Made::companions)
            .filter(|it| !site.has_input(it))
        {
            mirror::remove(site.output, &name, false)
                .with_context(|| format!("cannot remove {}", name.display()))?;
        }
        Ok(())
    }

    fn copy(&self, site: Site) -> Result<BatchFile> {
        let input = Stamp::of_input(&self.entry.metadata);
        if let Some(made) = self.earlier(COPYING, site).filter(|it| it.input == input) {
            return Ok(up_to_date(made));
        }
        if site.dry_run {
            return Ok(BatchFile::default());
        }
        let [source, path] = self.paths(site);
        self.remove_companions(site)?;
        mirror::copy(&source, &path, &self.entry.metadata)?;
        self.finish(BatchFile::default(), COPYING, None, site)
    }

    fn rewrite(&self, options: &Options, site: Site) -> Result<BatchFile> {
        let [source, path] = self.paths(site);
        let recipe = self.recipe(options)?;
        let input = Stamp::of_input(&self.entry.metadata);
        let package = self.package.map(Self::copying);
        let is_whole = package
            .as_ref()
            .is_none_or(|it| it.paths(site)[1].is_file());
        let earlier = self.earlier(recipe, site).filter(|_| is_whole);
        if let Some(made) = earlier.filter(|made| made.input == input) {
            return Ok(up_to_date(made));
        }
        // A build often installs the same bytes again.
        let content = Some(xxh3_64(&InputFile::open(&source)?));
        if let Some(made) = earlier.filter(|made| made.content == content) {
            let renewed = made.clone();
            site.journal
                .record(self.name(), Made { input, ..renewed })?;
            return Ok(up_to_date(made));
        }
        let mut file = BatchFile {
            action: match options.instrumentation {
                Some(_) => BatchAction::Instrumented,
                None => BatchAction::Rewritten,
            },
            ..BatchFile::default()
        };
        if site.dry_run {
            return Ok(file);
        }

        let pool = (self.profiles.len() > 1).then(|| gather(&self.profiles));
        let pool = pool.transpose()?;
        let profile = pool.as_ref().map(|folder| folder.path().to_owned());
        let threads = (self.entry.metadata.len() / BYTES_PER_THREAD) as usize;
        let options = Options {
            profile: profile.or(self.profiles.first().cloned()),
            threads: Some(threads.clamp(1, site.threads)),
            list_functions: false,
            ..options.clone()
        };
        self.remove_companions(site)?;
        mirror::make_way(&path).with_context(|| format!("cannot replace {}", path.display()))?;
        // The copy stays if the binary turns out to have no use for the package.
        package.map(|package| package.copy(site)).transpose()?;
        let report = rewrite(&source, &path, &options, &|_| {})?;
        (file.functions, file.moved_functions) = (report.total.functions, report.moved.functions);
        file.warnings = report.warnings.into_iter().filter_map(reword).collect();
        self.finish(file, recipe, content, site)
    }

    /// A hash of all that shapes the output, but the input's bytes.
    fn recipe(&self, options: &Options) -> Result<u64> {
        let shaping = Options {
            profile: None,
            threads: None,
            list_functions: false,
            dynamic_statistics: false,
            ..options.clone()
        };
        let file = &self.entry.metadata;
        let rights = [file.mode(), file.uid(), file.gid()];
        let mut hash = Xxh3::new();
        hash.update(format!("{} {rights:?} {shaping:?}", env!("CARGO_PKG_VERSION")).as_bytes());
        if let Some(package) = self.package {
            hash.update(&serde_json::to_vec(&Stamp::of_input(&package.metadata))?);
        }
        // Counters change through a mapping, which need not move the file's times.
        for profile in &self.profiles {
            for file in walkdir::WalkDir::new(profile)
                .follow_links(true)
                .sort_by_file_name()
            {
                let file = file?;
                if file.file_type().is_file() {
                    hash.update(&xxh3_64(&InputFile::open(file.path())?).to_le_bytes());
                }
            }
        }
        Ok(hash.digest())
    }

    fn finish(
        &self,
        mut report: BatchFile,
        recipe: u64,
        content: Option<u64>,
        site: Site,
    ) -> Result<BatchFile> {
        let [source, path] = self.paths(site);
        let lost = mirror::keep_rights(&source, &path, &self.entry.metadata)?;
        report.warnings.extend(lost);
        let output = fs::symlink_metadata(path)?;
        report.output_bytes = output.len();
        let made = Made {
            recipe,
            input: Stamp::of_input(&self.entry.metadata),
            content,
            output: Stamp::of_output(&output),
            report: report.clone(),
            companions: match self.package_name() {
                Some(_) if recipe != COPYING => self.companions(site),
                _ => Vec::new(),
            },
        };
        site.journal.record(self.name(), made)?;
        Ok(report)
    }

    fn link(&self, site: Site) -> Result<()> {
        for name in self.entry.names[1..].iter().filter(|_| !site.dry_run) {
            mirror::link(&site.output.join(self.name()), &site.output.join(name))
                .with_context(|| format!("cannot make the hard link {}", name.display()))?;
        }
        Ok(())
    }
}

/// A warning of a rewrite as it holds in a batch, which keeps privileges and takes no debug file.
fn reword(warning: String) -> Option<String> {
    match warning.as_str() {
        PRIVILEGES_DROPPED => None,
        DEBUG_FILE_UNNAMED => Some(
            "its separate debug file no longer fits; a batch cannot update that, but a rewrite of \
             this file alone can"
                .into(),
        ),
        _ => Some(warning),
    }
}

fn up_to_date(made: &Made) -> BatchFile {
    BatchFile {
        up_to_date: true,
        ..made.report.clone()
    }
}

/// A folder of links to `profiles`, which a rewrite reads as their sum.
fn gather(profiles: &[PathBuf]) -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    for (index, profile) in profiles.iter().enumerate() {
        let name = profile.file_name().unwrap_or_default().display();
        let link = folder.path().join(format!("{index}-{name}"));
        symlink(std::path::absolute(profile)?, link)?;
    }
    Ok(folder)
}
