//! Matches the files of a folder of profiles to the binaries of a tree.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hashbrown::{HashMap, HashSet};
use relace_linker::InputFile;

use super::drop_box;
use super::tree::{Entry, Kind, Tree};
use crate::profile::stated_build_id;
use crate::support::files::shortened;

const SUFFIX: &[u8] = b".fdata";
/// What the name of a counter file adds to that of its binary, at most.
const LONGEST_SUFFIX: usize = ".fdata.9999.fdata".len();

struct Found {
    path: PathBuf,
    build_id: Option<Vec<u8>>,
}

#[derive(Default)]
pub(super) struct Profiles<'tree> {
    found: Vec<Found>,
    /// Indices into `found`, by path within the folder, less the suffix.
    by_name: HashMap<PathBuf, Vec<usize>>,
    by_build_id: HashMap<Vec<u8>, Vec<usize>>,
    tree_build_ids: HashSet<&'tree [u8]>,
    /// The paths of the binaries that have each file name.
    namesakes: HashMap<&'tree OsStr, Vec<&'tree Path>>,
}

impl<'tree> Profiles<'tree> {
    /// Knows the tree's binaries, and no profile yet.
    pub(super) fn new(tree: &'tree Tree) -> Self {
        let mut profiles = Self::default();
        for entry in tree.entries.iter().filter(|it| it.kind != Kind::Other) {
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
            // Another user may have put it there, so it could lead anywhere.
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
            self.found.push(Found { path, build_id });
        }
        Ok(())
    }

    /// The profiles of `entry`: by path, or else by file name, build id or a link to it.
    pub(super) fn of(&self, entry: &Entry) -> Vec<PathBuf> {
        if entry.kind == Kind::Other {
            return Vec::new();
        }
        let named = |name: &Path| {
            let short = || self.by_name.get(&shortened(name, LONGEST_SUFFIX));
            let found = self.by_name.get(name).or_else(short);
            found.into_iter().flatten().copied()
        };
        let by_path: Vec<usize> = entry.names.iter().flat_map(|name| named(name)).collect();
        // A binary at the top of the tree has the first claim to its name.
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
        // One of an older build is taken last, so that the rewrite fails and says why.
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

    /// Where in the folder the counters of `entry` go, so that [`Self::of`] finds them.
    pub(super) fn counter_file(&self, entry: &Entry) -> PathBuf {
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

/// `NAME`, of `NAME.fdata` or of `NAME.fdata.N.fdata` in a pool of counter files.
fn binary_name(profile: &Path) -> Option<&Path> {
    let stem = profile.as_os_str().as_bytes().strip_suffix(SUFFIX)?;
    let digits = stem.iter().rev().take_while(|it| it.is_ascii_digit());
    let pooled = stem[..stem.len() - digits.count()].strip_suffix(b".fdata.");
    Some(Path::new(OsStr::from_bytes(pooled.unwrap_or(stem))))
}
