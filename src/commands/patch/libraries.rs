//! The libraries that the binary loads, as this system has them.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use hashbrown::HashMap;
use object::LittleEndian as LE;
use object::elf::{self, Rela64, Verdaux, Verdef};
use relace_linker::InputFile;

use super::lookup::versions;
use crate::binary::{Elf, SymbolFacts, SymbolTable};

/// Where the loader looks last, on the common distributions.
fn system_folders(file: &Elf) -> [PathBuf; 7] {
    let multiarch = file.isa.linker.multiarch_name();
    [
        "/usr/local/lib".into(),
        Path::new("/lib").join(multiarch),
        Path::new("/usr/lib").join(multiarch),
        "/lib64".into(),
        "/usr/lib64".into(),
        "/lib".into(),
        "/usr/lib".into(),
    ]
}

/// A symbol that a library offers.
#[derive(Clone)]
pub(super) struct Export {
    pub(super) name: String,
    pub(super) library: String,
    /// Its default version, with that name's hash.
    pub(super) version: Option<(Vec<u8>, u32)>,
    pub(super) is_function: bool,
}

#[derive(Default)]
pub(super) struct Libraries {
    /// Each from the library in which the loader finds it first.
    pub(super) exports: HashMap<String, Export>,
    /// The symbols that the loader looks up for a library, with the first library that asks. A
    /// program's own definition would be the answer.
    pub(super) users: HashMap<String, String>,
}

pub(super) fn read(binary: &Elf, path: &Path, folders: &[PathBuf]) -> Libraries {
    let (mut all, mut seen) = (Libraries::default(), BTreeSet::new());
    let mut pending = VecDeque::from(needed(binary, path, folders));
    while let Some((name, candidates)) = pending.pop_front() {
        if !seen.insert(name.clone()) {
            continue;
        }
        for path in candidates {
            // The loader, too, passes over a file that is missing or for another machine.
            if let Ok(bytes) = InputFile::open(&path)
                && let Ok(library) = Elf::parse(&bytes)
            {
                add_exports(&library, &name, &mut all.exports);
                add_uses(&library, &name, &mut all.users);
                pending.extend(needed(&library, &path, folders));
                break;
            }
        }
    }
    all
}

fn add_uses(file: &Elf, library: &str, users: &mut HashMap<String, String>) {
    let table = SymbolTable::read(file, elf::SHT_DYNSYM);
    let sections = file.sections.iter();
    let sections = sections.filter(|it| it.kind == elf::SHT_RELA && it.is_loaded());
    let entries = sections.flat_map(|it| it.records::<Rela64<LE>>());
    let indexes = BTreeSet::from_iter(entries.map(|it| it.r_sym(LE, false) as usize));
    for symbol in indexes.into_iter().filter_map(|it| table.symbols.get(it)) {
        let name = String::from_utf8_lossy(table.name(symbol)).into_owned();
        users.entry(name).or_insert_with(|| library.to_owned());
    }
}

/// The name of each library that `file` needs, and the paths where it may be.
fn needed(file: &Elf, path: &Path, given: &[PathBuf]) -> Vec<(String, Vec<PathBuf>)> {
    let table = SymbolTable::read(file, elf::SHT_DYNSYM);
    let strings = |tags: &'static [elf::DynamicTag]| {
        let entries = file.dynamic_entries().filter(|it| tags.contains(&it.1));
        entries.map(|it| String::from_utf8_lossy(table.string(it.2 as usize)))
    };
    let origin = path.parent().filter(|it| !it.as_os_str().is_empty());
    let origin = origin.unwrap_or(Path::new("."));
    let mut folders = given.to_vec();
    for list in strings(&[elf::DT_RUNPATH, elf::DT_RPATH]) {
        folders.extend(list.split(':').map(|folder| {
            match folder
                .strip_prefix("$ORIGIN")
                .or(folder.strip_prefix("${ORIGIN}"))
            {
                Some(rest) => {
                    OsStr::from_bytes(&[origin.as_os_str().as_bytes(), rest.as_bytes()].concat())
                        .into()
                }
                None => folder.into(),
            }
        }));
    }
    folders.extend(system_folders(file));
    let library = |name: &str| {
        (
            name.to_owned(),
            folders.iter().map(|it| it.join(name)).collect(),
        )
    };
    strings(&[elf::DT_NEEDED])
        .map(|name| library(&name))
        .collect()
}

fn add_exports(file: &Elf, library: &str, exports: &mut HashMap<String, Export>) {
    let (table, version) = (SymbolTable::read(file, elf::SHT_DYNSYM), versions(file));
    let defined = defined_versions(file, &table);
    for (index, symbol) in table.symbols.iter().enumerate() {
        if let Some(number) = version(index)
            && symbol.names_an_address()
            && !symbol.is_local()
        {
            let name = String::from_utf8_lossy(table.name(symbol)).into_owned();
            exports.entry(name.clone()).or_insert_with(|| Export {
                name,
                library: library.to_owned(),
                version: defined.get(&number).filter(|_| number > 1).cloned(),
                is_function: symbol.is_function(),
            });
        }
    }
}

/// The record of this type at `offset`.
pub(super) fn record<T: object::Pod>(bytes: &[u8], offset: usize) -> Option<&T> {
    Some(object::pod::from_bytes(bytes.get(offset..)?).ok()?.0)
}

fn defined_versions(file: &Elf, table: &SymbolTable) -> HashMap<u16, (Vec<u8>, u32)> {
    let bytes = file
        .section_of_kind(elf::SHT_GNU_VERDEF)
        .map_or(&[][..], |it| it.data);
    let (mut versions, mut offset) = (HashMap::new(), 0);
    while let Some(version) = record::<Verdef<LE>>(bytes, offset)
        && let Some(name) = record::<Verdaux<LE>>(bytes, offset + version.vd_aux.get(LE) as usize)
    {
        let name = table.string(name.vda_name.get(LE) as usize).to_vec();
        versions.insert(version.vd_ndx.get(LE).0, (name, version.vd_hash.get(LE)));
        match version.vd_next.get(LE) {
            0 => break,
            step => offset += step as usize,
        }
    }
    versions
}
