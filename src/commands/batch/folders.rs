//! Creates the folders of the output tree. While they are being filled, they are writable for us
//! and no more open to others than the input's folders are. At the end they get the rights of the
//! input's.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};

use super::drafts;
use super::fingerprint::Fingerprint;
use super::output_tree::{Occupant, OutputTree};
use super::report::BatchFile;
use super::tree::InputTree;
use crate::support::files::{Access, Recipient};

pub(super) struct OutputFolders<'a> {
    input: &'a Path,
    output_tree: &'a OutputTree,
    /// Each folder comes before those within it.
    all: Vec<PlannedFolder<'a>>,
}

struct PlannedFolder<'a> {
    name: &'a Path,
    /// The metadata of the folder in the input.
    original: &'a Metadata,
    /// Whether the folder already exists, has rights that no batch gave it, and holds files that no
    /// batch made, as `/opt` would. Such a folder keeps its rights.
    is_shared: bool,
}

impl<'a> OutputFolders<'a> {
    /// Looks at what the output has in each folder's place, and changes nothing. Fails if a foreign
    /// file is in the way, or if a shared folder would expose files that the input keeps private.
    pub(super) fn plan(
        tree: &'a InputTree,
        input: &'a Path,
        output: &'a OutputTree,
    ) -> Result<Self> {
        let mut all = Vec::new();
        for (name, original) in &tree.folders {
            let (source, path) = (input.join(name), output.top.join(name));
            let found = path.symlink_metadata().ok();
            let is_foreign = matches!(output.occupant(name), Occupant::Foreign | Occupant::Changed);
            ensure!(
                !is_foreign || found.as_ref().is_none_or(Metadata::is_dir),
                "{} stands where a folder belongs, and no batch made it; remove it first",
                path.display()
            );
            let is_others = |file: fs::DirEntry| {
                let file = file.file_name();
                source.join(&file).symlink_metadata().is_err()
                    && !drafts::is_draft(&file)
                    && output.journal.claims(&name.join(file)).is_empty()
            };
            let mut files = fs::read_dir(&path).into_iter().flatten().flatten();
            let is_shared = is_foreign && files.any(is_others);
            if let Some(found) = found.filter(|_| is_shared) {
                let private = Access::read(&source, original)?;
                ensure!(
                    !Access::read(&path, &found)?.may_admit_more_than(&private),
                    "{} holds other files and is open to more users than {}; give both the same \
                     permissions, or choose another output",
                    path.display(),
                    source.display()
                );
            }
            all.push(PlannedFolder {
                name,
                original,
                is_shared,
            });
        }
        Ok(Self {
            input,
            output_tree: output,
            all,
        })
    }

    /// Creates the folders, makes them writable, and clears out the drafts of a killed run.
    pub(super) fn open(&self) -> Result<()> {
        self.all.iter().try_for_each(|folder| {
            let path = self.output_tree.top.join(folder.name);
            (self.open_one(folder, &path))
                .with_context(|| format!("cannot make the folder {}", path.display()))
        })
    }

    fn open_one(&self, folder: &PlannedFolder, path: &Path) -> Result<()> {
        if path.symlink_metadata().is_ok_and(|it| !it.is_dir()) {
            self.output_tree.remove(folder.name, false)?;
        }
        let source = self.input.join(folder.name);
        make_private(path)?;
        if !folder.is_shared {
            // The new files may be meant for fewer users than the folder admits now. It then
            // becomes private before they are written.
            let wanted = Access::read(&source, folder.original)?;
            let found = path.metadata()?;
            let mode = match Access::read(path, &found)?.may_admit_more_than(&wanted) {
                true => 0o700,
                false => found.mode() & 0o7777 | 0o700,
            };
            if mode != found.mode() & 0o7777 {
                fs::set_permissions(path, Permissions::from_mode(mode))?;
            }
            claim(self.output_tree, folder.name)?;
        }
        Ok(drafts::remove_drafts(&source, path)?)
    }

    /// Gives the folders their final rights, the innermost first. Returns an entry of the report
    /// for each where that failed or gave a warning.
    pub(super) fn close(&self) -> Vec<BatchFile> {
        let own = self.all.iter().rev().filter(|folder| !folder.is_shared);
        let outcomes = own.filter_map(|folder| {
            let source = self.input.join(folder.name);
            let close = || {
                let access = Access::read(&source, folder.original)?;
                let warnings = apply_access(&access, &self.output_tree.top.join(folder.name))?;
                claim(self.output_tree, folder.name).map(|()| warnings)
            };
            let name = Some(folder.name).filter(|it| !is_top(it));
            let name = name.unwrap_or(Path::new("."));
            match close() {
                Ok(warnings) if warnings.is_empty() => None,
                Ok(warnings) => Some(BatchFile {
                    warnings,
                    ..BatchFile::named(name)
                }),
                Err(error) => Some(BatchFile::failed(name, &error)),
            }
        });
        outcomes.collect()
    }
}

/// Creates the folder `name` if it is missing, with the rights of the folder at `model`, and
/// returns its path. This is for folders that the input lacks, such as that of a new build id.
pub(super) fn add(output_tree: &OutputTree, name: &Path, model: &Path) -> Result<PathBuf> {
    let path = output_tree.top.join(name);
    if make_private(&path)? {
        apply_access(&Access::read(model, &model.metadata()?)?, &path)?;
        let mode = path.metadata()?.mode() & 0o7777 | 0o700;
        fs::set_permissions(&path, Permissions::from_mode(mode))?;
        claim(output_tree, name)?;
    }
    Ok(path)
}

fn is_top(name: &Path) -> bool {
    name.as_os_str().is_empty()
}

/// Creates a folder that only we can enter, unless one exists. Returns whether it is new.
fn make_private(path: &Path) -> Result<bool> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            ensure!(
                path.symlink_metadata()?.is_dir(),
                "{} is in the way, and is no folder",
                path.display()
            );
            Ok(false)
        }
        made => Ok(made.map(|()| true)?),
    }
}

/// Sets the owner, rights and attributes of the folder at `path`. Returns warnings about what could
/// not be set.
fn apply_access(access: &Access, path: &Path) -> Result<Vec<String>> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    Ok(access.give_to(Recipient::Open(&folder))?)
}

/// Records the folder in the journal as the batch's own. The top is never claimed, since it is not
/// the batch's to remove, and others may come to share it.
fn claim(output_tree: &OutputTree, name: &Path) -> Result<()> {
    if is_top(name) {
        return Ok(());
    }
    let fingerprint = Fingerprint::of(&output_tree.top.join(name))?;
    output_tree.journal.claim(name, fingerprint, || Ok(()))
}
