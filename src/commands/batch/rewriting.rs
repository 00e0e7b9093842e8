//! Rewrites one binary of a batch. That happens in a private folder, from which the output and its
//! debug files then go to their places in the tree.

use std::hash::Hash;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use relace_linker::InputFile;
use walkdir::WalkDir;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::debug_files::{Follower, Role, renamed};
use super::fingerprint::Stamp;
use super::folders;
use super::journal::{Made, Name};
use super::mirror::{self, Draft};
use super::report::{BatchAction, BatchFile};
use super::task::{Site, Task};
use super::tree::Entry;
use crate::binary::Elf;
use crate::commands::rewrite::{Outcome, rewrite_as};
use crate::profile::ProfileSource;
use crate::rewrite::config::{Config, Options, Staged};
use crate::rewrite::warning::Warning;
use crate::support::files::{Access, with_extension};

/// A smaller share of a file is not worth a thread.
const BYTES_PER_THREAD: u64 = 2 << 20;

/// The files that go into the tree along with a binary.
#[derive(Default)]
struct Companions {
    /// Each with its name in the tree.
    drafts: Vec<(Draft, PathBuf)>,
    superseded: Vec<Name>,
}

impl Task<'_> {
    pub(super) fn rewrite(&self, options: &Options, site: Site) -> Result<BatchFile> {
        let source = site.input.join(self.name());
        let recipe = self.recipe(options, site)?;
        let input = Stamp::of_input(&self.entry.metadata);
        let earlier = self.earlier(recipe, site);
        if let Some(made) = earlier.clone().filter(|made| made.input == input) {
            return Ok(made.up_to_date());
        }
        // A build often installs the same bytes again.
        let content = Some(xxh3_64(&InputFile::open(&source)?));
        if let Some(made) = earlier.filter(|made| made.content == content) {
            let made = Made { input, ..made };
            self.finish(made.clone(), site)?;
            return Ok(made.up_to_date());
        }
        let mut file = BatchFile {
            action: match options.instrumentation {
                Some(_) => BatchAction::Instrumented,
                None => BatchAction::Rewritten,
            },
            uses_profile: !self.profiles.is_empty(),
            ..BatchFile::default()
        };
        if site.dry_run {
            return site.output.ensure_replaceable(self.name()).map(|()| file);
        }

        let path = site.output.top.join(self.name());
        let workplace = mirror::workplace(&path.with_file_name(""))
            .with_context(|| format!("cannot write {}", path.display()))?;
        let output = workplace.path().join(path.file_name().unwrap_or_default());
        let threads = (self.entry.metadata.len() / BYTES_PER_THREAD) as usize;
        let path_of = |entry: &Entry| site.input.join(&entry.names[0]);
        let options = Options {
            threads: Some(threads.clamp(1, site.threads)),
            list_functions: false,
            debug_file: self.debug_files.source(Role::DebugFile).map(path_of),
            debug_package: self.debug_files.source(Role::Package).map(path_of),
            ..options.clone()
        };
        let config = Config {
            staged: Some(Staged {
                final_path: path,
                debug_link: self.debug_files.link.clone(),
            }),
            ..Config::with_profile(&options, ProfileSource::of_files(&self.profiles))
        };
        let Outcome { report, warnings } = rewrite_as(&source, &output, &config, &|_| {})?;
        (file.functions, file.moved_functions) = (report.total.functions, report.moved.functions);
        file.uses_profile = report.profile.is_some_and(|it| it.used_count > 0);
        file.warnings = warnings.iter().map(reword).collect();

        let Companions { drafts, superseded } = self.companions(&output, site)?;
        let all = drafts.iter().map(|(draft, name)| (&*draft.path, &**name));
        (site.output).install(&Vec::from_iter(all.chain([(&*output, self.name())])))?;
        let mut companions = Vec::new();
        for (draft, name) in drafts {
            file.warnings.extend(draft.warnings);
            let stamp = Stamp::of_output(&site.output.top.join(&name).symlink_metadata()?);
            companions.push((Name(name), stamp));
        }
        let made = Made {
            content,
            companions,
            superseded,
            ..self.describe(file, recipe, site)?
        };
        self.finish(made, site)
    }

    /// Makes drafts of all that the rewrite has written beside `output`, and of the links to it.
    fn companions(&self, output: &Path, site: Site) -> Result<Companions> {
        let bytes = InputFile::open(output)?;
        let id = Elf::parse(&bytes)?.build_id().unwrap_or_default();
        let [debug_file, package] = ["debug", "dwp"].map(|it| with_extension(output, it));
        let mut all = Companions::default();
        let mut taken = vec![output];
        for &Follower { name, entry, role } in &self.debug_files.followers {
            let content = match role {
                Role::DebugFile => &debug_file,
                Role::Package => &package,
                Role::Link => output,
            };
            let is_dead_link = name.extension().is_some_and(|it| it == "debug")
                && self.debug_files.source(Role::DebugFile).is_some()
                && !debug_file.exists();
            if is_dead_link || !content.exists() {
                continue;
            }
            taken.push(content);
            let new_name = renamed(name, id);
            let folder = folder_for(&new_name, name, site)?;
            let original = site.input.join(&entry.names[0]);
            let draft = match role {
                Role::Link => mirror::copy(&original, &entry.metadata, &folder),
                _ => mirror::successor(content, &original, &folder),
            };
            all.drafts.push((draft?, new_name));
            all.superseded.push(Name(name.to_owned()));
        }

        // The rest has no place in the input, and goes beside the binary.
        let workplace = output.with_file_name("");
        for file in WalkDir::new(&workplace).sort_by_file_name() {
            let file = file?;
            let name = match &self.debug_files.link {
                Some(link) if file.path() == debug_file && self.debug_files.shared.is_some() => {
                    self.name().with_file_name(link)
                }
                _ if taken.contains(&file.path()) || file.file_type().is_dir() => continue,
                _ => (self.name()).with_file_name(file.path().strip_prefix(&workplace)?),
            };
            if all.drafts.iter().any(|it| it.1 == name) {
                continue;
            }
            ensure!(
                site.input.join(&name).symlink_metadata().is_err(),
                "its debug information would replace {}",
                name.display()
            );
            let folder = folder_for(&name, self.name(), site)?;
            all.drafts.push((mirror::link(file.path(), &folder)?, name));
        }
        Ok(all)
    }

    /// A hash of all that shapes the output, but the input's bytes.
    fn recipe(&self, options: &Options, site: Site) -> Result<u64> {
        let shaping = Options {
            profile: None,
            threads: None,
            list_functions: false,
            dynamic_statistics: false,
            ..options.clone()
        };
        let mut hash = Xxh3::new();
        hash.update(format!("{} {shaping:?}", env!("CARGO_PKG_VERSION")).as_bytes());
        Access::read(&site.input.join(self.name()), &self.entry.metadata)?.hash(&mut hash);
        let files = &self.debug_files;
        for follower in &files.followers {
            (follower.name, Stamp::of_input(&follower.entry.metadata)).hash(&mut hash);
        }
        let shared = files.shared.map(|entry| Stamp::of_input(&entry.metadata));
        (shared, &files.link).hash(&mut hash);
        // Counters change through a mapping, which need not move the file's times.
        for profile in &self.profiles {
            for file in WalkDir::new(profile).follow_links(true).sort_by_file_name() {
                let file = file?;
                if file.file_type().is_file() {
                    hash.update(&xxh3_64(&InputFile::open(file.path())?).to_le_bytes());
                }
            }
        }
        Ok(hash.digest())
    }
}

/// The folder that holds `name`. A new one is like that which holds `model` in the input.
fn folder_for(name: &Path, model: &Path, site: Site) -> Result<PathBuf> {
    let model = site.input.join(model).with_file_name("");
    folders::add(site.output, name.parent().unwrap_or(name), &model)
}

/// A warning of a rewrite as it holds in a batch, which takes no debug file by a flag.
fn reword(warning: &Warning) -> String {
    match warning {
        Warning::DebugFileNotUpdated => {
            "the tree does not hold its separate debug file; put that in, to have it updated".into()
        }
        _ => warning.to_string(),
    }
}
