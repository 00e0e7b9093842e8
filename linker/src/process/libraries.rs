//! The shared libraries that a program of its own would load, and the symbols that they look up.
//!
//! The dynamic loader has bound them before any object is linked, and it finds the host's own
//! libraries first. This tells where it would have chosen otherwise for such a program.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use hashbrown::HashMap;
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, SymbolIndex, elf};

use super::host::{self, Handle};
use crate::{Arch, InputFile, LinkError, Loaded, demangle};

/// A symbol that shared libraries would get from elsewhere in a program of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rivalry {
    /// Its name, as the files spell it.
    pub symbol: String,
    /// The file name of a library that looks it up.
    pub user: String,
    /// Who should answer.
    pub rival: Rival,
}

/// The definition that a library does not get.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rival {
    /// That of the linked objects.
    Linked,
    /// That of the library of this name, which was opened after the host's.
    Library(String),
    /// There is none at all, so the call would fail.
    Missing,
}

impl std::fmt::Display for Rivalry {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (symbol, user) = (demangle(&self.symbol), &self.user);
        match &self.rival {
            Rival::Linked => write!(out, "{user} would not get the linked `{symbol}`"),
            Rival::Library(name) => write!(out, "{user} would not get the `{symbol}` of {name}"),
            Rival::Missing => write!(out, "{user} calls `{symbol}`, which nothing defines"),
        }
    }
}

#[derive(Clone, Copy)]
struct Export {
    is_function: bool,
    /// GCC marks inline variables so, whose names need not be mangled.
    is_unique: bool,
    /// Whether an earlier library's symbol of the same name would be taken for it.
    can_be_hidden: bool,
}

struct Library {
    name: String,
    exports: HashMap<String, Export>,
    /// What its relocations name, each with whether it is a function that must be found when it is
    /// first called, and that the library was not linked against.
    uses: Vec<(String, bool)>,
    /// If it was opened by name: its handle, and how many of a loader's inputs come before it.
    opened: Option<(Handle, usize)>,
}

#[derive(Default)]
pub(super) struct Libraries(Vec<Library>);

impl Libraries {
    /// Opens the library at `path`, and takes note of it and of all that it brings in.
    ///
    /// # Safety
    /// The library's constructors run.
    #[allow(unsafe_code)]
    pub(super) unsafe fn open(&mut self, path: &Path, position: usize) -> Result<(), LinkError> {
        let before = host::library_paths();
        // SAFETY: the caller answers for the library.
        let handle = unsafe { host::open(path, libc::RTLD_GLOBAL) }
            .map_err(|error| LinkError::other(format!("cannot load a library: {error}")))?;
        let own = handle.path();
        let needed = host::library_paths().into_iter();
        let needed = needed.filter(|it| !before.contains(it) && *it != own);
        let opened = Some((handle, position));
        self.0
            .extend(Library::read(&own).map(|it| Library { opened, ..it }));
        self.0.extend(needed.filter_map(|it| Library::read(&it)));
        Ok(())
    }

    /// The address of `name` in the first library that has it, of those that come before the
    /// loader's input number `limit`.
    pub(super) fn find(&self, name: &str, limit: usize) -> Option<u64> {
        self.0.iter().find_map(|library| {
            let (handle, _) = library.opened.filter(|it| it.1 <= limit)?;
            // The host may hold the only live copy of a variable.
            match library.exports.get(name)?.is_function {
                true => handle.address_of(name),
                false => host::address_of(name),
            }
        })
    }

    /// Whether a library has the same inline variable, vtable or the like of C++. The language
    /// makes all definitions of those alike, so the objects can use the library's.
    pub(super) fn shares(&self, name: &str) -> bool {
        let mut exports = self.0.iter().filter_map(|it| it.exports.get(name));
        exports.any(|it| it.is_unique || name.starts_with("_Z"))
    }

    pub(super) fn rivalries(&self, loaded: &Loaded<'_>) -> Vec<Rivalry> {
        let always = host::library_paths().into_iter().filter(|path| {
            let name = file_name(path);
            name.starts_with("libc.so") || name.starts_with("ld-linux")
        });
        let always = Vec::from_iter(always.filter_map(|path| Library::read(&path)));
        let (mut found, mut seen) = (Vec::new(), BTreeSet::new());
        for library in self.0.iter().chain(&always) {
            for (symbol, is_left_open) in &library.uses {
                let rival = self.rival(symbol, *is_left_open, loaded);
                found.extend(rival.filter(|_| seen.insert(symbol)).map(|rival| Rivalry {
                    symbol: symbol.clone(),
                    user: library.name.clone(),
                    rival,
                }));
            }
        }
        found
    }

    fn rival(&self, symbol: &str, is_left_open: bool, loaded: &Loaded<'_>) -> Option<Rival> {
        // Of all that C++ mangles, only its allocation functions may differ between definitions.
        let is_replaceable = ["_Znw", "_Zna", "_Zdl", "_Zda"]
            .iter()
            .any(|it| symbol.starts_with(it));
        let may_be_inline = symbol.starts_with("_Z") && !is_replaceable;
        if let Some(own) = loaded.definition(symbol).filter(|it| !it.is_hidden) {
            let is_alike = own.is_weak && may_be_inline && self.shares(symbol);
            return (!is_alike).then_some(Rival::Linked);
        } else if is_left_open && host::address_of(symbol).is_none() {
            return Some(Rival::Missing);
        }
        // Every unwinder has the same interface, and each is told of the linked code.
        let is_unwinder = symbol.starts_with("_Unwind_") || symbol.contains("register_frame");
        let mut opened = self.0.iter().filter(|_| !may_be_inline && !is_unwinder);
        let (library, export, (handle, _)) =
            opened.find_map(|it| Some((it, it.exports.get(symbol)?, it.opened?)))?;
        let is_hidden =
            export.can_be_hidden && handle.address_of(symbol) != host::address_of(symbol);
        is_hidden.then(|| Rival::Library(library.name.clone()))
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

impl Library {
    /// `None` for what is no file, as the kernel's vDSO.
    fn read(path: &Path) -> Option<Self> {
        let file = InputFile::open(path).ok()?;
        Self::parse(file_name(path), &file).ok()
    }

    fn parse(name: String, bytes: &[u8]) -> object::Result<Self> {
        let sections = elf::FileHeader64::<LE>::parse(bytes)?.sections(LE, bytes)?;
        let symbols = sections.symbols(LE, bytes, elf::SHT_DYNSYM)?;
        let versions = sections.gnu_versym(LE, bytes)?.map_or(&[][..], |it| it.0);
        // Versions 0 and 1 stand for none. The top bit marks one that is not the default.
        let version = |index: usize| {
            let bytes = versions.get(index).map(object::bytes_of);
            bytes.map_or(0, |it| u16::from_le_bytes([it[0], it[1]]))
        };
        let text =
            |symbol| Ok(String::from_utf8_lossy(symbols.symbol_name(LE, symbol)?).into_owned());
        let mut exports = HashMap::new();
        for (index, symbol) in symbols.iter().enumerate() {
            if !symbol.is_undefined(LE) && !symbol.is_local() && version(index) >> 15 == 0 {
                let export = Export {
                    is_function: matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC),
                    is_unique: symbol.st_bind() == elf::STB_GNU_UNIQUE,
                    // Asking for the address of a thread's variable would change where it can go.
                    can_be_hidden: version(index) <= 1 && symbol.st_type() != elf::STT_TLS,
                };
                exports.insert(text(symbol)?, export);
            }
        }
        let jump_slot = Arch::host_support().dynamic_relocation_types().jump_slot;
        let mut used = BTreeMap::new();
        for section in sections.iter() {
            for entry in section.rela(LE, bytes)?.map_or(&[][..], |it| it.0) {
                let is_call = entry.r_type(LE, false) == jump_slot;
                *used.entry(entry.r_sym(LE, false) as usize).or_insert(false) |= is_call;
            }
        }
        let mut uses = Vec::new();
        for (index, is_call) in used.into_iter().filter(|it| it.0 != 0) {
            let symbol = symbols.symbol(SymbolIndex(index))?;
            let is_open = symbol.is_undefined(LE) && !symbol.is_weak() && version(index) <= 1;
            uses.push((text(symbol)?, is_call && is_open));
        }
        Ok(Self {
            name,
            exports,
            uses,
            opened: None,
        })
    }
}
