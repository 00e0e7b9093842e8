//! Lists the input tree, and finds the binaries in it.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hashbrown::HashMap;
use object::elf::{ELFMAG, ET_DYN, ET_EXEC, Machine};
use rayon::prelude::*;
use relace_linker::InputFile;

use crate::binary::{Elf, Section, build_id_note, read_any_sections};
use crate::isa::Isa;

/// All paths count from the top of the tree.
#[derive(Default)]
pub(super) struct Tree {
    /// Each comes before those within it, so the first is the top.
    pub(super) folders: Vec<(PathBuf, Metadata)>,
    pub(super) entries: Vec<Entry>,
    /// What could not be listed.
    pub(super) errors: Vec<(PathBuf, anyhow::Error)>,
}

/// Anything but a folder.
pub(super) struct Entry {
    /// Never empty.
    pub(super) names: Vec<PathBuf>,
    /// The symbolic links of the tree that lead to it.
    pub(super) aliases: Vec<PathBuf>,
    pub(super) metadata: Metadata,
    pub(super) kind: Kind,
    pub(super) build_id: Option<Vec<u8>>,
    pub(super) has_debug_sections: bool,
    /// The name that a binary gives for its separate debug file.
    pub(super) debug_link: Option<OsString>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// An executable or shared library for a supported CPU, sound or not.
    Binary,
    /// Perhaps a binary with a damaged header. It is tried only if a profile has its name.
    Doubtful,
    Other,
}

impl Tree {
    pub(super) fn list(top: &Path) -> Self {
        let mut tree = Self::default();
        let mut by_inode = HashMap::new();
        let relative = |path: &Path| path.strip_prefix(top).unwrap_or(path).to_owned();
        for found in walkdir::WalkDir::new(top).sort_by_file_name() {
            match found.and_then(|it| Ok((relative(it.path()), it.metadata()?))) {
                Ok((name, metadata)) if metadata.is_dir() => tree.folders.push((name, metadata)),
                Ok((name, metadata)) => {
                    let index = by_inode.entry((metadata.dev(), metadata.ino()));
                    let index = *index.or_insert(tree.entries.len());
                    match tree.entries.get_mut(index) {
                        Some(entry) => entry.names.push(name),
                        None => tree.entries.push(Entry {
                            names: vec![name],
                            aliases: Vec::new(),
                            metadata,
                            kind: Kind::Other,
                            build_id: None,
                            has_debug_sections: false,
                            debug_link: None,
                        }),
                    }
                }
                Err(error) => {
                    let name = relative(error.path().unwrap_or(top));
                    tree.errors.push((name, anyhow::anyhow!("{error}")));
                }
            }
        }
        let files = (tree.entries.par_iter_mut()).filter(|entry| entry.metadata.is_file());
        files.for_each(|entry| entry.kind = identify(top, entry));
        for index in 0..tree.entries.len() {
            let link = Some(&tree.entries[index]).filter(|it| it.metadata.is_symlink());
            let found = link.and_then(|link| {
                let target = top.join(&link.names[0]).metadata().ok()?;
                Some((
                    *by_inode.get(&(target.dev(), target.ino()))?,
                    link.names.clone(),
                ))
            });
            if let Some((target, names)) = found {
                tree.entries[target].aliases.extend(names);
            }
        }
        tree
    }

    /// Every path but the top's.
    pub(super) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        let folders = self.folders.iter().skip(1).map(|(name, _)| name);
        folders.chain(self.entries.iter().flat_map(|entry| &entry.names))
    }
}

/// Also notes what ties it to debug files. A file that cannot be read fails later, when it is copied.
fn identify(top: &Path, entry: &mut Entry) -> Kind {
    let path = &top.join(&entry.names[0]);
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(20).read_to_end(&mut start));
    if read.is_err() || !start.starts_with(&ELFMAG) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let looks_linked = entry.metadata.mode() & 0o111 != 0 || name.contains(".so");
        return match looks_linked && !start.starts_with(b"#!") {
            true => Kind::Doubtful,
            false => Kind::Other,
        };
    }
    let half = |at: usize| Some(u16::from_le_bytes(*start.get(at..)?.first_chunk()?));
    let is_linked = [Some(ET_EXEC.0), Some(ET_DYN.0)].contains(&half(16));
    if !(is_linked && start[4..6] == [2, 1] && half(18).map(Machine).and_then(Isa::find).is_some())
    {
        return Kind::Doubtful;
    }
    let bytes = InputFile::open(path).ok();
    let has_code = |section: &Section| section.is_executable() && !section.data.is_empty();
    let Some(sections) = bytes.as_ref().and_then(|it| read_any_sections(it).ok()) else {
        return Kind::Binary;
    };
    entry.build_id = build_id_note(&sections).map(|(_, note)| note.content.into());
    // Such as a file of debug information, which has the build id of its program.
    if !sections.is_empty() && !sections.iter().any(has_code) {
        return Kind::Other;
    }
    if let Some(file) = bytes.as_ref().and_then(|bytes| Elf::parse(bytes).ok()) {
        entry.has_debug_sections = sections.iter().any(|it| it.name.ends_with(b"debug_info"));
        let link = file.section(".gnu_debuglink");
        let link = link.and_then(|it| CStr::from_bytes_until_nul(it.data).ok());
        let link = link.map(|it| Path::new(OsStr::from_bytes(it.to_bytes())));
        entry.debug_link = link.and_then(Path::file_name).map(Into::into);
    }
    Kind::Binary
}
