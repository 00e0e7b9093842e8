//! Matches the files in a folder of profiles to the binaries of a tree.
//!
//! A binary at `bin/app` takes the first of these that exists:
//!
//! 1. `bin/app.fdata`, by its path.
//! 2. `app.fdata`, by its file name.
//! 3. The profiles that state its build id, or are named after it.
//! 4. A profile that is named after a symbolic link to it.
//!
//! A profile that states another build id is passed over. As a last resort, one that has the right
//! name and belongs to no binary of the tree is taken all the same. It is from an older build, and
//! the rewrite will fail and say so, which is better than copying the binary in silence.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hashbrown::{HashMap, HashSet};
use relace_linker::InputFile;

use super::drop_box;
use super::tree::{InputTree, TreeFile, TreeFileKind};
use crate::profile::stated_build_id;
use crate::support::files::shortened;

const SUFFIX: &[u8] = b".fdata";
/// The most that the name of a counter file adds to the name of its binary.
const LONGEST_SUFFIX: usize = ".fdata.9999.fdata".len();

struct ProfileFile {
    path: PathBuf,
    /// The build id that the file's content states. Text in the fdata format states none.
    build_id: Option<Vec<u8>>,
}

#[derive(Default)]
pub(super) struct ProfileIndex<'tree> {
    found: Vec<ProfileFile>,
    /// Indices into `found`, by the path within the folder of profiles, without the suffix.
    by_name: HashMap<PathBuf, Vec<usize>>,
    by_build_id: HashMap<Vec<u8>, Vec<usize>>,
    tree_build_ids: HashSet<&'tree [u8]>,
    /// For each file name, the paths of the binaries that have it.
    namesakes: HashMap<&'tree OsStr, Vec<&'tree Path>>,
}

impl<'tree> ProfileIndex<'tree> {
    /// Indexes the tree's binaries. There are no profiles until [`Self::add_folder`].
    pub(super) fn new(tree: &'tree InputTree) -> Self {
        let mut profiles = Self::default();
        for entry in tree
            .entries
            .iter()
            .filter(|it| it.kind != TreeFileKind::Other)
        {
            profiles.tree_build_ids.extend(entry.build_id.as_deref());
            for name in &entry.names {
                let namesakes = profiles.namesakes.entry(file_name(name));
                namesakes.or_default().push(name);
            }
        }
        profiles
    }

    pub(super) fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let failed = || format!("cannot list the profiles in {}", folder.display());
        folder.read_dir().with_context(failed)?;
        let walk = walkdir::WalkDir::new(folder).follow_links(true);
        let mut walk = walk.sort_by_file_name().into_iter();
        while let Some(file) = walk.next() {
            let path = file
                .as_ref()
                .map_or_else(|it| it.path(), |it| Some(it.path()));
            let path = path.unwrap_or(folder).to_owned();
            let name = path.strip_prefix(folder).unwrap_or(&path);
            let dropped = drop_box::name_within(name);
            // Any user can put a symbolic link into the drop box, and it could lead anywhere.
            if dropped.is_some() && path.is_symlink() {
                if file.is_ok_and(|it| it.file_type().is_dir()) {
                    walk.skip_current_dir();
                }
                continue;
            }
            let file = match file {
                // Only the user who made the training tree can list its drop box.
                Err(_) if name == Path::new(drop_box::PARENT) => continue,
                file => file.map_err(|error| anyhow::anyhow!("{error}")),
            };
            let file = file.with_context(failed)?;
            if !file.file_type().is_file() {
                continue;
            }
            let name = binary_name(dropped.unwrap_or(name));
            let bytes = InputFile::open(file.path()).ok();
            let build_id = bytes.and_then(|bytes| stated_build_id(&bytes));
            if name.is_none() && build_id.is_none() {
                continue;
            }
            let index = self.found.len();
            let named_id = name.and_then(|name| hex::decode(file_name(name).as_bytes()).ok());
            if let Some(id) = build_id.clone().or(named_id) {
                self.by_build_id.entry(id).or_default().push(index);
            }
            if let Some(name) = name {
                self.by_name.entry(name.into()).or_default().push(index);
            }
            let path = file.into_path();
            self.found.push(ProfileFile { path, build_id });
        }
        Ok(())
    }

    /// Returns the profiles that go with `entry`.
    pub(super) fn of(&self, entry: &TreeFile) -> Vec<PathBuf> {
        if entry.kind == TreeFileKind::Other {
            return Vec::new();
        }
        let named = |name: &Path| {
            let short = || self.by_name.get(&shortened(name, LONGEST_SUFFIX));
            let found = self.by_name.get(name).or_else(short);
            found.into_iter().flatten().copied()
        };
        let by_path: Vec<usize> = entry.names.iter().flat_map(|name| named(name)).collect();
        // If a binary lies at the top of the tree, `NAME.fdata` is its path, and so is not for
        // others of that name.
        let bare = entry.names.iter().map(|name| Path::new(file_name(name)));
        let bare = bare.filter(|name| !self.namesakes[name.as_os_str()].contains(name));
        let by_file_name: Vec<usize> = bare.flat_map(named).collect();
        let links = entry.aliases.iter();
        let links = links.flat_map(|name| [name.as_path(), Path::new(file_name(name))]);
        let links = links.filter(|name| !self.namesakes.contains_key(name.as_os_str()));
        let by_link: Vec<usize> = links.flat_map(named).collect();
        let by_id = (entry.build_id.as_ref()).and_then(|id| self.by_build_id.get(id));

        let id = |index: usize| self.found[index].build_id.as_deref();
        let fits = |index| id(index).is_none_or(|it| entry.build_id.as_deref() == Some(it));
        let is_orphan = |index| id(index).is_some_and(|it| !self.tree_build_ids.contains(it));
        let select = |indices: &[usize], test: &dyn Fn(usize) -> bool| -> Vec<usize> {
            indices.iter().copied().filter(|&it| test(it)).collect()
        };
        let choices = [
            select(&by_path, &fits),
            select(&by_file_name, &fits),
            by_id.cloned().unwrap_or_default(),
            select(&by_link, &fits),
            select(&[by_path, by_file_name].concat(), &is_orphan),
        ];
        let mut chosen = (choices.into_iter().find(|it| !it.is_empty())).unwrap_or_default();
        chosen.sort_unstable();
        chosen.dedup();
        Vec::from_iter(chosen.iter().map(|&index| self.found[index].path.clone()))
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.found.iter().map(|found| &found.path)
    }

    /// The path, within the folder of profiles, into which the instrumented `entry` should count so
    /// that [`Self::of`] finds it. That is its file name, or its whole path if the name is not
    /// unique.
    pub(super) fn counter_file(&self, entry: &TreeFile) -> PathBuf {
        let path = entry.names[0].as_path();
        let name = match self.namesakes[file_name(path)].len() {
            1 => Path::new(file_name(path)),
            _ => path,
        };
        shortened(name, LONGEST_SUFFIX).with_added_extension("fdata")
    }
}

fn file_name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

/// Returns `NAME` for `NAME.fdata`, and for `NAME.fdata.N.fdata`, which is one of the counter files
/// of concurrent processes.
fn binary_name(profile: &Path) -> Option<&Path> {
    let stem = profile.as_os_str().as_bytes().strip_suffix(SUFFIX)?;
    let digits = stem.iter().rev().take_while(|it| it.is_ascii_digit());
    let pooled = stem[..stem.len() - digits.count()].strip_suffix(b".fdata.");
    Some(Path::new(OsStr::from_bytes(pooled.unwrap_or(stem))))
}
