//! Finds the files of a tree that must change with a binary when it is rewritten.
//!
//! ```text
//! usr/bin/app                             the binary, with the build id abcdef
//! usr/bin/app.dwp                         its package of split DWARF
//! usr/lib/debug/.build-id/ab/cdef.debug   its separate debug file, or a link to that
//! usr/lib/.build-id/ab/cdef               a link to the binary
//! ```
//!
//! A rewrite changes the addresses that debug files describe, and gives the binary a new build id.
//! So the debug files get new contents, and whatever is named after the build id gets a new name.
//! This file only finds them; `rewriting` makes the new versions.
//!
//! The common file of `dwz` holds no addresses, so it is copied like any other.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use hashbrown::HashMap;
use relace_linker::InputFile;

use super::tree::{InputTree, TreeFile, TreeFileKind};
use crate::binary::Elf;
use crate::rewrite::metadata::dwarf::open_separate;
use crate::support::files::with_extension;

const ID_FOLDER: &str = ".build-id";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DebugArtifactKind {
    /// A separate debug file.
    DebugFile,
    /// A DWARF package, `NAME.dwp`.
    Package,
    /// A symbolic link below `.build-id`. It is renamed for the new build id, and its target stays
    /// as it is written.
    Link,
}

/// A path in the input that gets a new version when its binary is rewritten.
#[derive(Clone, Copy)]
pub(super) struct DebugArtifact<'tree> {
    pub(super) name: &'tree Path,
    /// The file at `name`. If that is a symbolic link and `kind` is not `Link`, it is the link's
    /// target.
    pub(super) entry: &'tree TreeFile,
    pub(super) kind: DebugArtifactKind,
}

/// The debug files and build id links of one binary.
#[derive(Clone, Default)]
pub(super) struct BinaryDebugFiles<'tree> {
    pub(super) artifacts: Vec<DebugArtifact<'tree>>,
    /// A debug file that other binaries use too, under a name that is not a build id. It is copied
    /// unchanged for their sake, and the updated version gets a new name beside the binary.
    pub(super) shared: Option<&'tree TreeFile>,
    /// The name that the output's `.gnu_debuglink` must have.
    pub(super) link: Option<OsString>,
}

impl<'tree> BinaryDebugFiles<'tree> {
    /// The input file that the rewrite should read as its debug file or its package.
    pub(super) fn source(&self, kind: DebugArtifactKind) -> Option<&'tree TreeFile> {
        let artifact = self.artifacts.iter().find(|it| it.kind == kind);
        (artifact.map(|it| it.entry))
            .or(self.shared.filter(|_| kind == DebugArtifactKind::DebugFile))
    }
}

/// Splits a path such as `usr/lib/debug/.build-id/ab/cdef.debug` into the build id and the suffix
/// after it.
fn split_id(name: &Path) -> Option<(Vec<u8>, &[u8])> {
    let (folder, file) = (name.parent()?, name.file_name()?.as_bytes());
    (folder.parent()?.file_name()? == ID_FOLDER).then_some(())?;
    let (rest, suffix) = file.split_at(memchr::memchr(b'.', file).unwrap_or(file.len()));
    let id = hex::decode([folder.file_name()?.as_bytes(), rest].concat()).ok()?;
    Some((id, suffix))
}

/// Returns `name` with the build id in it replaced by `id`. Other names stay as they are.
pub(super) fn renamed(name: &Path, id: &[u8]) -> PathBuf {
    match (split_id(name), id.split_at_checked(1)) {
        (Some((_, suffix)), Some((first, rest))) => {
            let file = [hex::encode(rest).as_bytes(), suffix].concat();
            let folder = name.with_file_name("").with_file_name(hex::encode(first));
            folder.join(OsStr::from_bytes(&file))
        }
        _ => name.to_owned(),
    }
}

fn file_name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

/// A file, with the one of its names by which it was found.
type NamedTreeFile<'tree> = (&'tree Path, &'tree TreeFile);

/// The files of the tree, by each key with which a debugger would look for them.
struct DebugFileIndex<'tree> {
    top: &'tree Path,
    by_path: HashMap<&'tree Path, &'tree TreeFile>,
    /// The regular files outside `.build-id`, by the last part of their names.
    by_file_name: HashMap<&'tree OsStr, Vec<NamedTreeFile<'tree>>>,
    /// The files that hold no code, by the build id in their notes.
    by_stated_id: HashMap<&'tree [u8], Vec<&'tree TreeFile>>,
    /// Everything below `.build-id`, links included, by the build id in its name.
    by_named_id: HashMap<Vec<u8>, Vec<NamedTreeFile<'tree>>>,
    /// The file that each symbolic link leads to, if it is in the tree.
    targets: HashMap<&'tree Path, &'tree TreeFile>,
}

/// Returns the debug files of each file of the `tree` at `top`, in the order of
/// [`InputTree::entries`].
pub(super) fn find<'tree>(
    tree: &'tree InputTree,
    top: &'tree Path,
) -> Vec<BinaryDebugFiles<'tree>> {
    let index = DebugFileIndex::new(tree, top);
    let found = Vec::from_iter(tree.entries.iter().map(|it| index.debug_files(it)));
    let mut users: HashMap<&Path, usize> = HashMap::new();
    for &(name, _) in found.iter().flatten() {
        *users.entry(name).or_default() += 1;
    }
    let entries = tree.entries.iter().zip(found);
    Vec::from_iter(entries.map(|(entry, found)| match entry.kind {
        TreeFileKind::Binary => index.complete(entry, &found, &users),
        _ => BinaryDebugFiles::default(),
    }))
}

impl<'tree> DebugFileIndex<'tree> {
    fn new(tree: &'tree InputTree, top: &'tree Path) -> Self {
        let mut index = Self {
            top,
            by_path: HashMap::new(),
            by_file_name: HashMap::new(),
            by_stated_id: HashMap::new(),
            by_named_id: HashMap::new(),
            targets: HashMap::new(),
        };
        for entry in &tree.entries {
            for name in &entry.names {
                index.by_path.insert(name, entry);
                if let Some((id, _)) = split_id(name) {
                    index.by_named_id.entry(id).or_default().push((name, entry));
                } else if entry.metadata.is_file() {
                    let namesakes = index.by_file_name.entry(file_name(name));
                    namesakes.or_default().push((name, entry));
                }
            }
            (index.targets).extend(entry.aliases.iter().map(|name| (name.as_path(), entry)));
            if let Some(id) = entry
                .build_id
                .as_ref()
                .filter(|_| entry.kind == TreeFileKind::Other)
            {
                index.by_stated_id.entry(id).or_default().push(entry);
            }
        }
        index
    }

    fn named_by_id(&self, binary: &TreeFile) -> impl Iterator<Item = NamedTreeFile<'tree>> {
        let named = (binary.build_id.as_ref()).and_then(|id| self.by_named_id.get(id));
        named.into_iter().flatten().copied()
    }

    /// Returns the regular files that hold the debug information of `binary`, under all their
    /// names. The places where a debugger would look come first. Only if they have nothing is the
    /// rest of the tree searched.
    fn debug_files(&self, binary: &'tree TreeFile) -> Vec<NamedTreeFile<'tree>> {
        if binary.kind != TreeFileKind::Binary || binary.has_debug_sections {
            return Vec::new();
        }
        let by_id = self.named_by_id(binary);
        let by_id = by_id.map(|(name, entry)| self.targets.get(name).copied().unwrap_or(entry));
        let link = binary.debug_link.as_deref();
        let by_link = link.and_then(|link| self.by_file_name.get(link));
        let by_link = by_link.map_or(&[][..], Vec::as_slice);
        // A debugger looks for a `.gnu_debuglink` name beside the binary, in a `.debug` folder
        // there, and under the binary's own folder path below a global folder such as
        // `/usr/lib/debug`.
        let is_sought = |(name, _): &&NamedTreeFile| {
            let folder = name.with_file_name("");
            let mut homes = binary.names.iter().map(|it| it.with_file_name(""));
            homes.any(|home| folder.ends_with(&home) || folder == home.join(".debug"))
        };
        let sought = by_link.iter().filter(is_sought).map(|it| it.1);
        let stated = (binary.build_id.as_deref()).and_then(|id| self.by_stated_id.get(id));
        let others = (by_link.iter().map(|it| it.1)).chain(stated.into_iter().flatten().copied());

        let mut found = self.matching(binary, by_id.chain(sought));
        if found.is_empty() {
            found = self.matching(binary, others);
        }
        let names =
            |entry: &'tree TreeFile| entry.names.iter().map(move |it| (it.as_path(), entry));
        found.into_iter().flat_map(names).collect()
    }

    /// Keeps those `candidates` that really are debug files of `binary`, without repeats.
    fn matching(
        &self,
        binary: &TreeFile,
        candidates: impl Iterator<Item = &'tree TreeFile>,
    ) -> Vec<&'tree TreeFile> {
        let path = |entry: &TreeFile| self.top.join(&entry.names[0]);
        let fits = |entry| {
            let bytes = InputFile::open(path(binary)).ok()?;
            open_separate(&path(entry), &Elf::parse(&bytes).ok()?).ok()
        };
        let mut found: Vec<&TreeFile> = Vec::new();
        for entry in candidates.filter(|it| it.metadata.is_file()) {
            let is_known = (found.iter().chain([&binary])).any(|it| std::ptr::eq(*it, entry));
            if !is_known && fits(entry).is_some() {
                found.push(entry);
            }
        }
        found
    }

    /// Sorts the `debug_files` of `binary` into its own and shared ones, and adds its links and
    /// packages. `users` says how many binaries each debug file belongs to.
    fn complete(
        &self,
        binary: &'tree TreeFile,
        debug_files: &[NamedTreeFile<'tree>],
        users: &HashMap<&Path, usize>,
    ) -> BinaryDebugFiles<'tree> {
        let mut files = BinaryDebugFiles::default();
        let mut own_names = Vec::new();
        for &(name, entry) in debug_files {
            let is_plain_name = split_id(name).is_none();
            if is_plain_name && users[name] > 1 {
                files.shared = Some(entry);
                continue;
            }
            own_names.extend(is_plain_name.then(|| file_name(name)));
            let kind = DebugArtifactKind::DebugFile;
            files.artifacts.push(DebugArtifact { name, entry, kind });
        }
        files.link = match (files.shared, binary.debug_link.as_deref()) {
            (_, Some(link)) if own_names.contains(&link) => Some(link.into()),
            (Some(_), _) => Some(file_name(&with_extension(&binary.names[0], "new.debug")).into()),
            (None, link) => link.or(own_names.first().copied()).map(Into::into),
        };

        // Whether a link with this target still leads to the right file after the rewrite.
        let stays_right = |text: PathBuf| {
            let mut names = binary.names.iter().map(|it| file_name(it));
            names.any(|it| it == file_name(&text)) || own_names.contains(&file_name(&text))
        };
        let links = self.named_by_id(binary);
        for (name, link) in links.filter(|it| it.1.metadata.is_symlink()) {
            let target = self.targets.get(name).copied();
            let is_debug_file =
                |it: &&TreeFile| debug_files.iter().any(|to| std::ptr::eq(to.1, *it));
            // A link to a debug file remains a link only if the updated file keeps the name that it
            // points to. Otherwise the link is replaced by a copy of the updated file.
            let (entry, kind) = match target.filter(is_debug_file) {
                Some(entry) if files.shared.is_some() || own_names.is_empty() => {
                    (entry, DebugArtifactKind::DebugFile)
                }
                Some(_) => (link, DebugArtifactKind::Link),
                None if fs::read_link(self.top.join(name)).is_ok_and(&stays_right) => {
                    (link, DebugArtifactKind::Link)
                }
                None => continue,
            };
            files.artifacts.push(DebugArtifact { name, entry, kind });
        }

        // gdb looks for a package beside the debug file, and beside the binary.
        let debug_names = files
            .artifacts
            .iter()
            .filter(|it| it.kind == DebugArtifactKind::DebugFile);
        let names = binary.names.iter().map(PathBuf::as_path);
        for owner in Vec::from_iter(names.chain(debug_names.map(|it| it.name))) {
            let package = with_extension(owner, "dwp");
            if let Some((&name, &entry)) = self.by_path.get_key_value(package.as_path()) {
                let entry = self.targets.get(name).copied().unwrap_or(entry);
                let kind = DebugArtifactKind::Package;
                let artifact = DebugArtifact { name, entry, kind };
                (files.artifacts).extend(entry.metadata.is_file().then_some(artifact));
            }
        }
        files
    }
}
