//! The shared libraries that a session has opened, and the symbols that they look up.
//!
//! In an ordinary program, the executable comes first in the dynamic loader's search order, so its
//! `malloc` also serves the libraries. Here the libraries are bound before any object is linked,
//! and the host's own libraries, such as the C library, come before those that the session opens. A
//! library may therefore get another definition than its author expects. This file reads the
//! libraries' dynamic symbols and relocations to find each such case, which is a [`Rivalry`].

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use hashbrown::HashMap;
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, SymbolIndex, elf};

use super::dynamic_loader::{self, LibraryHandle};
use crate::{Arch, InputFile, LinkError, Loaded, demangle};

/// A symbol that a shared library would bind to another definition in an ordinary program.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rivalry {
    /// Its name, as the files spell it.
    pub symbol: String,
    /// The file name of a library that looks it up.
    pub user: String,
    /// The definition that the library would get there.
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

/// A symbol that a shared library defines.
#[derive(Clone, Copy)]
struct DynamicExport {
    is_function: bool,
    /// Whether it is `STB_GNU_UNIQUE`. GCC gives that binding to inline variables, whose names need
    /// not be mangled.
    is_unique: bool,
    /// Whether it has no version, so that a symbol of the same name in an earlier library would
    /// interpose on it. Always false for a thread-local variable.
    can_be_interposed: bool,
}

struct SharedLibrary {
    name: String,
    exports: HashMap<String, DynamicExport>,
    /// The symbols that its relocations name, each with whether it is an unbound call: a function
    /// that is called through the PLT, and is undefined, unversioned and not weak. Lazy binding
    /// would report such a function missing only at its first call.
    uses: Vec<(String, bool)>,
    /// If it was opened by name: its handle, and how many of a loader's inputs come before it.
    opened: Option<(LibraryHandle, usize)>,
}

#[derive(Default)]
pub(super) struct OpenedLibraries(Vec<SharedLibrary>);

impl OpenedLibraries {
    /// Opens the library at `path`, and takes note of it and of all that it brings in.
    ///
    /// # Safety
    /// The library's constructors run.
    #[allow(unsafe_code)]
    pub(super) unsafe fn open(&mut self, path: &Path, position: usize) -> Result<(), LinkError> {
        let before = dynamic_loader::library_paths();
        // SAFETY: the caller answers for the library.
        let handle = unsafe { dynamic_loader::open(path, libc::RTLD_GLOBAL) }
            .map_err(|error| LinkError::other(format!("cannot load a library: {error}")))?;
        let own = handle.path();
        let needed = dynamic_loader::library_paths().into_iter();
        let needed = needed.filter(|it| !before.contains(it) && *it != own);
        let opened = Some((handle, position));
        self.0
            .extend(SharedLibrary::read(&own).map(|it| SharedLibrary { opened, ..it }));
        self.0
            .extend(needed.filter_map(|it| SharedLibrary::read(&it)));
        Ok(())
    }

    /// The address of `name` in the first library that has it, of those that come before the
    /// loader's input number `limit`.
    pub(super) fn find(&self, name: &str, limit: usize) -> Option<u64> {
        self.0.iter().find_map(|library| {
            let (handle, _) = library.opened.filter(|it| it.1 <= limit)?;
            // A copy relocation may have moved a variable into the host executable, so variables
            // are looked up in the whole process.
            match library.exports.get(name)?.is_function {
                true => handle.address_of(name),
                false => dynamic_loader::address_of(name),
            }
        })
    }

    /// Whether a library defines `name`, and it is a C++ inline variable, vtable or the like. The
    /// one-definition rule makes all definitions of those alike, so the objects can use the
    /// library's.
    pub(super) fn has_same_inline_definition(&self, name: &str) -> bool {
        let mut exports = self.0.iter().filter_map(|it| it.exports.get(name));
        exports.any(|it| it.is_unique || name.starts_with("_Z"))
    }

    pub(super) fn rivalries(&self, loaded: &Loaded<'_>) -> Vec<Rivalry> {
        let system = dynamic_loader::library_paths().into_iter().filter(|path| {
            let name = file_name(path);
            name.starts_with("libc.so") || name.starts_with("ld-linux")
        });
        let system = Vec::from_iter(system.filter_map(|path| SharedLibrary::read(&path)));
        let (mut found, mut seen) = (Vec::new(), BTreeSet::new());
        for library in self.0.iter().chain(&system) {
            for (symbol, is_unbound_call) in &library.uses {
                let rival = self.rival(symbol, *is_unbound_call, loaded);
                found.extend(rival.filter(|_| seen.insert(symbol)).map(|rival| Rivalry {
                    symbol: symbol.clone(),
                    user: library.name.clone(),
                    rival,
                }));
            }
        }
        found
    }

    /// The definition of `symbol` that a library should get and does not, if there is one.
    fn rival(&self, symbol: &str, is_unbound_call: bool, loaded: &Loaded<'_>) -> Option<Rival> {
        // Among mangled names, only `operator new` and `operator delete` may have definitions that
        // differ.
        let is_replaceable = ["_Znw", "_Zna", "_Zdl", "_Zda"]
            .iter()
            .any(|it| symbol.starts_with(it));
        let may_be_inline = symbol.starts_with("_Z") && !is_replaceable;
        if let Some(own) = loaded.definition(symbol).filter(|it| !it.is_hidden) {
            let is_alike = own.is_weak && may_be_inline && self.has_same_inline_definition(symbol);
            return (!is_alike).then_some(Rival::Linked);
        } else if is_unbound_call && dynamic_loader::address_of(symbol).is_none() {
            return Some(Rival::Missing);
        }
        // It does not matter which unwinder a library gets: they share one interface, and the
        // linked code is registered with each.
        let is_unwinder = symbol.starts_with("_Unwind_") || symbol.contains("register_frame");
        let mut opened = self.0.iter().filter(|_| !may_be_inline && !is_unwinder);
        let (library, export, (handle, _)) =
            opened.find_map(|it| Some((it, it.exports.get(symbol)?, it.opened?)))?;
        let is_interposed = export.can_be_interposed
            && handle.address_of(symbol) != dynamic_loader::address_of(symbol);
        is_interposed.then(|| Rival::Library(library.name.clone()))
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

impl SharedLibrary {
    /// `None` if the library cannot be read, as with the kernel's vDSO, which is not a file.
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
                let export = DynamicExport {
                    is_function: matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC),
                    is_unique: symbol.st_bind() == elf::STB_GNU_UNIQUE,
                    // The test for interposition calls `dlsym`, which on a thread-local variable
                    // would rule out static storage for its module.
                    can_be_interposed: version(index) <= 1 && symbol.st_type() != elf::STT_TLS,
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
            let is_unbound = symbol.is_undefined(LE) && !symbol.is_weak() && version(index) <= 1;
            uses.push((text(symbol)?, is_call && is_unbound));
        }
        Ok(Self {
            name,
            exports,
            uses,
            opened: None,
        })
    }
}
