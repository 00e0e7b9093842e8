//! Finds the files of a tree that belong to a binary and must follow it when it is rewritten: its
//! separate debug file, its package of split units, and the links that its build id names.
//!
//! The common file of `dwz` holds no addresses, so it is copied like any other.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use hashbrown::HashMap;
use relace_linker::InputFile;

use super::tree::{Entry, Kind, Tree};
use crate::binary::Elf;
use crate::rewrite::metadata::dwarf::open_separate;
use crate::support::files::with_extension;

const ID_FOLDER: &str = ".build-id";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    DebugFile,
    Package,
    /// A symbolic link below `.build-id`. It keeps its text under its new name.
    Link,
}

#[derive(Clone, Copy)]
pub(super) struct Follower<'tree> {
    pub(super) name: &'tree Path,
    /// What has that name, or for a debug file what a link of that name leads to.
    pub(super) entry: &'tree Entry,
    pub(super) role: Role,
}

/// What belongs to one binary.
#[derive(Clone, Default)]
pub(super) struct DebugFiles<'tree> {
    pub(super) followers: Vec<Follower<'tree>>,
    /// A debug file that other binaries have too, under a name that is not a build id. It is copied
    /// for their sake, and the updated one gets a name of its own, beside the binary.
    pub(super) shared: Option<&'tree Entry>,
    /// The name that the output's `.gnu_debuglink` must have.
    pub(super) link: Option<OsString>,
}

impl<'tree> DebugFiles<'tree> {
    /// The file to read for `role`.
    pub(super) fn source(&self, role: Role) -> Option<&'tree Entry> {
        let follower = self.followers.iter().find(|it| it.role == role);
        (follower.map(|it| it.entry)).or(self.shared.filter(|_| role == Role::DebugFile))
    }
}

/// The build id in a path such as `usr/lib/debug/.build-id/ab/cdef.debug`, and what follows it.
fn split_id(name: &Path) -> Option<(Vec<u8>, &[u8])> {
    let (folder, file) = (name.parent()?, name.file_name()?.as_bytes());
    (folder.parent()?.file_name()? == ID_FOLDER).then_some(())?;
    let (rest, suffix) = file.split_at(memchr::memchr(b'.', file).unwrap_or(file.len()));
    let id = hex::decode([folder.file_name()?.as_bytes(), rest].concat()).ok()?;
    Some((id, suffix))
}

/// What `name` becomes for a binary that now has the build `id`.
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

type Named<'tree> = (&'tree Path, &'tree Entry);

struct Index<'tree> {
    top: &'tree Path,
    by_path: HashMap<&'tree Path, &'tree Entry>,
    /// Regular files only, as the next.
    by_file_name: HashMap<&'tree OsStr, Vec<Named<'tree>>>,
    /// The files that hold no code, by the build id that they state.
    by_stated_id: HashMap<&'tree [u8], Vec<&'tree Entry>>,
    /// What lies below `.build-id`, links included.
    by_named_id: HashMap<Vec<u8>, Vec<Named<'tree>>>,
    /// Where each symbolic link leads.
    targets: HashMap<&'tree Path, &'tree Entry>,
}

/// The debug files of each entry of the `tree` at `top`, in the entries' order.
pub(super) fn find<'tree>(tree: &'tree Tree, top: &'tree Path) -> Vec<DebugFiles<'tree>> {
    let index = Index::new(tree, top);
    let found = Vec::from_iter(tree.entries.iter().map(|it| index.debug_files(it)));
    let mut users: HashMap<&Path, usize> = HashMap::new();
    for &(name, _) in found.iter().flatten() {
        *users.entry(name).or_default() += 1;
    }
    let entries = tree.entries.iter().zip(found);
    Vec::from_iter(entries.map(|(entry, found)| match entry.kind {
        Kind::Binary => index.complete(entry, &found, &users),
        _ => DebugFiles::default(),
    }))
}

impl<'tree> Index<'tree> {
    fn new(tree: &'tree Tree, top: &'tree Path) -> Self {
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
                .filter(|_| entry.kind == Kind::Other)
            {
                index.by_stated_id.entry(id).or_default().push(entry);
            }
        }
        index
    }

    fn named_by_id(&self, binary: &Entry) -> impl Iterator<Item = Named<'tree>> {
        let named = (binary.build_id.as_ref()).and_then(|id| self.by_named_id.get(id));
        named.into_iter().flatten().copied()
    }

    /// The regular files that hold the debug information of `binary`, under all their names.
    fn debug_files(&self, binary: &'tree Entry) -> Vec<Named<'tree>> {
        if binary.kind != Kind::Binary || binary.has_debug_sections {
            return Vec::new();
        }
        let by_id = self.named_by_id(binary);
        let by_id = by_id.map(|(name, entry)| self.targets.get(name).copied().unwrap_or(entry));
        let link = binary.debug_link.as_deref();
        let by_link = link.and_then(|link| self.by_file_name.get(link));
        let by_link = by_link.map_or(&[][..], Vec::as_slice);
        // A debugger looks beside the binary, in `.debug`, and at its path below a global folder.
        let is_sought = |(name, _): &&Named| {
            let folder = name.with_file_name("");
            let mut homes = binary.names.iter().map(|it| it.with_file_name(""));
            homes.any(|home| folder.ends_with(&home) || folder == home.join(".debug"))
        };
        let sought = by_link.iter().filter(is_sought).map(|it| it.1);
        let stated = (binary.build_id.as_deref()).and_then(|id| self.by_stated_id.get(id));
        let others = (by_link.iter().map(|it| it.1)).chain(stated.into_iter().flatten().copied());

        let mut found = self.fitting(binary, by_id.chain(sought));
        if found.is_empty() {
            found = self.fitting(binary, others);
        }
        let names = |entry: &'tree Entry| entry.names.iter().map(move |it| (it.as_path(), entry));
        found.into_iter().flat_map(names).collect()
    }

    fn fitting(
        &self,
        binary: &Entry,
        candidates: impl Iterator<Item = &'tree Entry>,
    ) -> Vec<&'tree Entry> {
        let path = |entry: &Entry| self.top.join(&entry.names[0]);
        let fits = |entry| {
            let bytes = InputFile::open(path(binary)).ok()?;
            open_separate(&path(entry), &Elf::parse(&bytes).ok()?).ok()
        };
        let mut found: Vec<&Entry> = Vec::new();
        for entry in candidates.filter(|it| it.metadata.is_file()) {
            let is_known = (found.iter().chain([&binary])).any(|it| std::ptr::eq(*it, entry));
            if !is_known && fits(entry).is_some() {
                found.push(entry);
            }
        }
        found
    }

    /// Adds the links and packages. `users` says how many binaries each debug file belongs to.
    fn complete(
        &self,
        binary: &'tree Entry,
        debug_files: &[Named<'tree>],
        users: &HashMap<&Path, usize>,
    ) -> DebugFiles<'tree> {
        let mut files = DebugFiles::default();
        let mut own_names = Vec::new();
        for &(name, entry) in debug_files {
            let is_fixed = split_id(name).is_none();
            if is_fixed && users[name] > 1 {
                files.shared = Some(entry);
                continue;
            }
            own_names.extend(is_fixed.then(|| file_name(name)));
            let role = Role::DebugFile;
            files.followers.push(Follower { name, entry, role });
        }
        files.link = match (files.shared, binary.debug_link.as_deref()) {
            (_, Some(link)) if own_names.contains(&link) => Some(link.into()),
            (Some(_), _) => Some(file_name(&with_extension(&binary.names[0], "new.debug")).into()),
            (None, link) => link.or(own_names.first().copied()).map(Into::into),
        };

        let stays_right = |text: PathBuf| {
            let mut names = binary.names.iter().map(|it| file_name(it));
            names.any(|it| it == file_name(&text)) || own_names.contains(&file_name(&text))
        };
        let links = self.named_by_id(binary);
        for (name, link) in links.filter(|it| it.1.metadata.is_symlink()) {
            let target = self.targets.get(name).copied();
            let is_debug_file = |it: &&Entry| debug_files.iter().any(|to| std::ptr::eq(to.1, *it));
            let (entry, role) = match target.filter(is_debug_file) {
                Some(entry) if files.shared.is_some() || own_names.is_empty() => {
                    (entry, Role::DebugFile)
                }
                Some(_) => (link, Role::Link),
                None if fs::read_link(self.top.join(name)).is_ok_and(&stays_right) => {
                    (link, Role::Link)
                }
                None => continue,
            };
            files.followers.push(Follower { name, entry, role });
        }

        // gdb looks for a package beside the debug file, and beside the binary.
        let debug_names = files
            .followers
            .iter()
            .filter(|it| it.role == Role::DebugFile);
        let names = binary.names.iter().map(PathBuf::as_path);
        for owner in Vec::from_iter(names.chain(debug_names.map(|it| it.name))) {
            let package = with_extension(owner, "dwp");
            if let Some((&name, &entry)) = self.by_path.get_key_value(package.as_path()) {
                let entry = self.targets.get(name).copied().unwrap_or(entry);
                let role = Role::Package;
                let follower = Follower { name, entry, role };
                (files.followers).extend(entry.metadata.is_file().then_some(follower));
            }
        }
        files
    }
}
