//! Symbol resolution: chooses one definition for each global symbol, and the archive members to
//! load.
//!
//! Several objects may define one name. A strong definition beats a common one, which beats a weak
//! one. Among weak definitions the first wins, and a second strong one is an error. Of the COMDAT
//! groups that share a signature only the first is kept, and a definition in a discarded group
//! counts as a reference.
//!
//! An archive member is loaded only if it defines a symbol that is still undefined and that has a
//! reference which is not weak. The member brings references of its own, so members are fetched in
//! waves until no new symbol is wanted:
//!
//! ```text
//! given    main.o            defines main      wants parse, print
//! wave 1   libx.a(parse.o)   defines parse     wants lex
//!          liby.a(print.o)   defines print
//! wave 2   libx.a(lex.o)     defines lex
//! ```
//!
//! Unlike a traditional Unix linker, this one searches every archive for every reference, wherever
//! the archive stands among the inputs. The first archive that defines a name supplies it.
//!
//! The client may know definitions *outside* the inputs, such as those of shared libraries. It is
//! asked before a member is fetched for a symbol, and at the end about each symbol that is
//! undefined, or weak and not hidden.
//!
//! The objects of a wave are parsed and their names hashed in parallel, but they enter the symbol
//! table one at a time, in order of input and offset. The result therefore never depends on the
//! number of threads.

use hashbrown::HashSet;
use object::LittleEndian as LE;
use object::elf;
use object::read::elf::Sym;
use rayon::prelude::*;

use super::archive::{ObjectSource, ScannedInput};
use super::file::{ElfSymbol, ObjectFile, ObjectNames, SymbolPlace, text};
use super::interner::{HashedName, NameHasher, NameInterner};
use super::{Input, Outside, Request};
use crate::{Arch, LinkError, SymbolId, Target};

type AskOutside<'call> = &'call mut dyn FnMut(&Request<'_>) -> Result<Option<Outside>, LinkError>;

/// How a global symbol is defined. Among the first four variants, a later one overrides an earlier
/// one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SymbolState {
    Undefined,
    Weak,
    Common,
    Strong,
    /// Defined by the linker, such as the start of a section.
    LinkerDefined,
    /// Defined by the client, outside the inputs.
    Outside,
}

/// One global name of the link, and the definition that has won so far.
#[derive(Clone, Copy)]
pub(super) struct GlobalSymbol {
    pub(super) state: SymbolState,
    /// The object that defines it, if one does.
    pub(super) object: u32,
    /// Its index in that object, or among the outside symbols.
    pub(super) index: u32,
    /// Whether any reference to it is not weak.
    pub(super) is_needed: bool,
    pub(super) is_hidden: bool,
    pub(super) is_thread_local: bool,
    /// Whether it is an `STT_GNU_IFUNC`, whose definition is a resolver that returns the function's
    /// address.
    pub(super) is_ifunc: bool,
    pub(super) is_absolute: bool,
}

impl GlobalSymbol {
    const NEW: Self = Self {
        state: SymbolState::Undefined,
        object: 0,
        index: 0,
        is_needed: false,
        is_hidden: false,
        is_thread_local: false,
        is_ifunc: false,
        is_absolute: false,
    };

    pub(super) fn is_in_object(&self) -> bool {
        matches!(
            self.state,
            SymbolState::Weak | SymbolState::Common | SymbolState::Strong
        )
    }
}

/// The loaded objects and the symbol table. A global is known by its index in `globals`, which is
/// also the number of its name in `names`.
pub(super) struct Resolution<'data> {
    arch: Arch,
    pub(super) objects: Vec<ObjectFile<'data>>,
    pub(super) hasher: NameHasher,
    pub(super) names: NameInterner<'data>,
    pub(super) globals: Vec<GlobalSymbol>,
    pub(super) outside: Vec<Outside>,
    /// Each further strong definition: the global, and its object.
    pub(super) duplicates: Vec<(u32, u32)>,
    /// Each common definition: the global, its size and its alignment.
    pub(super) commons: Vec<(u32, u64, u64)>,
    /// The graph's symbol for global 0. The others follow it.
    pub(super) first_symbol: SymbolId,
    /// The signatures of the COMDAT groups that are kept.
    signatures: NameInterner<'data>,
    /// Needed globals that have not been looked up in the archives yet.
    wanted: Vec<(u32, HashedName<'data>)>,
}

/// Loads the objects among `given`, and the archive members that they and `required` need.
pub(super) fn resolve<'data>(
    given: &[Input<'data>],
    required: &[&'data str],
    arch: Arch,
    ask: AskOutside<'_>,
) -> Result<Resolution<'data>, LinkError> {
    let mut resolution = Resolution::new(arch);
    let inputs = given.par_iter();
    let mut inputs =
        collect_in_order(inputs.map(|input| ScannedInput::read(input, &resolution.hasher)))?;
    let archives = ArchiveIndex::merge(&mut inputs);

    let sources = inputs
        .iter_mut()
        .flat_map(|input| std::mem::take(&mut input.objects));
    let objects = resolution.read(sources.collect())?;
    resolution.reserve(&objects);
    for (object, names) in objects {
        resolution.add(object, &names)?;
    }
    for name in required {
        let name = resolution.hasher.name(name.as_bytes());
        let global = resolution.intern(name);
        resolution.need(global, name);
    }

    let mut fetched = HashSet::new();
    while !resolution.wanted.is_empty() {
        let wave = resolution.next_wave(&archives, &fetched, ask)?;
        let members = Vec::from_iter(wave.chunk_by(|first, second| first.0 == second.0));
        let sources = members.iter().map(|wants| {
            let (input, offset) = wants[0].0;
            inputs[input].member(&given[input], offset)
        });
        let objects = resolution.read(sources.collect::<Result<_, _>>()?)?;
        for ((object, names), wants) in objects.into_iter().zip(members) {
            // An earlier member of this wave may already have defined every symbol that this member
            // was fetched for.
            if wants
                .iter()
                .any(|&(_, global)| resolution.is_undefined(global))
            {
                fetched.insert(wants[0].0);
                resolution.add(object, &names)?;
            }
        }
    }

    for global in 0..resolution.globals.len() as u32 {
        let GlobalSymbol {
            state, is_hidden, ..
        } = resolution.globals[global as usize];
        if state == SymbolState::Undefined || state == SymbolState::Weak && !is_hidden {
            resolution.ask_outside(global, None, ask)?;
        }
    }
    Ok(resolution)
}

/// Collects parallel results. Of several errors it returns the first in order, whichever thread
/// finished first.
pub(super) fn collect_in_order<T: Send>(
    results: impl ParallelIterator<Item = Result<T, LinkError>>,
) -> Result<Vec<T>, LinkError> {
    results.collect::<Vec<_>>().into_iter().collect()
}

/// An archive's number among the inputs, and the offset of a member in it.
type MemberLocation = (usize, u64);

/// The first archive member that defines each symbol.
#[derive(Default)]
struct ArchiveIndex<'data> {
    names: NameInterner<'data>,
    members: Vec<MemberLocation>,
}

impl<'data> ArchiveIndex<'data> {
    fn merge(inputs: &mut [ScannedInput<'data>]) -> Self {
        let mut archives = Self::default();
        archives
            .names
            .reserve(inputs.iter().map(|input| input.indexed_symbols.len()).sum());
        for (input, contents) in inputs.iter_mut().enumerate() {
            for (name, offset) in std::mem::take(&mut contents.indexed_symbols) {
                if archives.names.insert(name).1 {
                    archives.members.push((input, offset));
                }
            }
        }
        archives
    }
}

impl<'data> Resolution<'data> {
    fn new(arch: Arch) -> Self {
        Self {
            arch,
            objects: Vec::new(),
            hasher: NameHasher::default(),
            names: NameInterner::default(),
            globals: Vec::new(),
            outside: Vec::new(),
            duplicates: Vec::new(),
            commons: Vec::new(),
            first_symbol: SymbolId(0),
            signatures: NameInterner::default(),
            wanted: Vec::new(),
        }
    }

    pub(super) fn find(&self, name: &str) -> Option<u32> {
        self.names.find(self.hasher.name(name.as_bytes()))
    }

    #[inline]
    pub(super) fn symbol(&self, global: u32) -> SymbolId {
        self.first_symbol.offset(global)
    }

    /// The global whose symbol is `target`.
    #[inline]
    pub(super) fn global_of(&self, target: Target) -> Option<u32> {
        let Target::Symbol(symbol) = target else {
            return None;
        };
        let global = symbol.0.wrapping_sub(self.first_symbol.0);
        ((global as usize) < self.globals.len()).then_some(global)
    }

    /// The target of edges to a global: the global's own symbol, or the graph's symbol that the
    /// client bound it to.
    #[inline]
    pub(super) fn target(&self, id: u32) -> Target {
        match self.outside_binding(id) {
            Some(
                Outside::Near(other @ Target::Symbol(_)) | Outside::Far(other @ Target::Symbol(_)),
            ) => other,
            _ => self.symbol(id).into(),
        }
    }

    /// What the client gave for a global, if it is bound to something outside the inputs.
    #[inline]
    pub(super) fn outside_binding(&self, id: u32) -> Option<Outside> {
        let global = &self.globals[id as usize];
        (global.state == SymbolState::Outside).then(|| self.outside[global.index as usize])
    }

    pub(super) fn name(&self, global: u32) -> &'data [u8] {
        self.names.names[global as usize]
    }

    pub(super) fn is_undefined(&self, global: u32) -> bool {
        self.globals[global as usize].state == SymbolState::Undefined
    }

    pub(super) fn bind_outside(&mut self, global: u32, outside: Outside) {
        let global = &mut self.globals[global as usize];
        (global.state, global.index) = (SymbolState::Outside, self.outside.len() as u32);
        global.is_ifunc = false;
        self.outside.push(outside);
    }

    /// Lets the client bind a global. `archive` is the input that would define it otherwise.
    fn ask_outside(
        &mut self,
        global: u32,
        archive: Option<usize>,
        ask: AskOutside<'_>,
    ) -> Result<(), LinkError> {
        let known = self.globals[global as usize];
        let is_weak = known.state == SymbolState::Weak;
        let kind = || self.objects[known.object as usize].symbols()[known.index as usize].st_type();
        let request = Request {
            name: &text(self.name(global)),
            has_fallback: is_weak || archive.is_some(),
            archive,
            is_weak_variable: is_weak && matches!(kind(), elf::STT_OBJECT | elf::STT_TLS),
            is_thread_local: known.is_thread_local,
        };
        if let Some(outside) = ask(&request)? {
            self.bind_outside(global, outside);
        }
        Ok(())
    }

    /// The members to fetch next, each with a global that it is wanted for, in order of input.
    fn next_wave(
        &mut self,
        archives: &ArchiveIndex<'data>,
        fetched: &HashSet<MemberLocation>,
        ask: AskOutside<'_>,
    ) -> Result<Vec<(MemberLocation, u32)>, LinkError> {
        let mut wave = Vec::new();
        for (global, name) in std::mem::take(&mut self.wanted) {
            if self.is_undefined(global)
                && let Some(indexed) = archives.names.find(name)
            {
                let member = archives.members[indexed as usize];
                self.ask_outside(global, Some(member.0), ask)?;
                if self.is_undefined(global) && !fetched.contains(&member) {
                    wave.push((member, global));
                }
            }
        }
        wave.sort_unstable();
        Ok(wave)
    }

    fn read(
        &self,
        sources: Vec<ObjectSource<'data>>,
    ) -> Result<Vec<(ObjectFile<'data>, ObjectNames<'data>)>, LinkError> {
        let sources = sources.into_par_iter();
        collect_in_order(
            sources.map(|(name, bytes)| ObjectFile::read(name, bytes, self.arch, &self.hasher)),
        )
    }

    /// Sizes the tables for the object with the most globals. The sum over all objects would be far
    /// too much, because objects share most of their names.
    fn reserve(&mut self, objects: &[(ObjectFile<'data>, ObjectNames<'data>)]) {
        let most = objects.iter().map(|(_, names)| names.globals.len()).max();
        self.names.reserve(most.unwrap_or(0));
        self.globals.reserve(most.unwrap_or(0));
    }

    #[inline]
    fn intern(&mut self, name: HashedName<'data>) -> u32 {
        let (global, is_new) = self.names.insert(name);
        if is_new {
            self.globals.push(GlobalSymbol::NEW);
        }
        global
    }

    /// Records a reference that is not weak.
    #[inline]
    fn need(&mut self, id: u32, name: HashedName<'data>) {
        let global = &mut self.globals[id as usize];
        if !std::mem::replace(&mut global.is_needed, true) && global.state == SymbolState::Undefined
        {
            self.wanted.push((id, name));
        }
    }

    /// Enters an object's COMDAT groups, definitions and references in the symbol table.
    fn add(
        &mut self,
        mut object: ObjectFile<'data>,
        names: &ObjectNames<'data>,
    ) -> Result<(), LinkError> {
        for &(signature, members) in &names.groups {
            if !self.signatures.insert(signature).1 {
                for member in members {
                    object.is_discarded[member.get(LE) as usize] = true;
                }
            }
        }
        // The names are looked up in a loop of their own, so that the processor can overlap the
        // cache misses.
        object.globals = names
            .globals
            .iter()
            .map(|&name| self.intern(name))
            .collect();
        for ((&id, &name), index) in object
            .globals
            .iter()
            .zip(&names.globals)
            .zip(object.first_global..)
        {
            let symbol = object.symbol(index)?;
            let global = &mut self.globals[id as usize];
            global.is_hidden |=
                matches!(symbol.st_visibility(), elf::STV_HIDDEN | elf::STV_INTERNAL);
            if global.state == SymbolState::Undefined {
                global.is_thread_local |= symbol.st_type() == elf::STT_TLS;
            }
            let is_weak = symbol.st_bind() == elf::STB_WEAK;
            match object.place(index)? {
                SymbolPlace::Undefined if is_weak => {}
                SymbolPlace::Undefined => self.need(id, name),
                SymbolPlace::Section(section) if object.is_discarded[section] => {
                    self.need(id, name)
                }
                SymbolPlace::Common if name.bytes == b"__gnu_lto_slim" => {
                    return Err(
                        object.error("it holds only GCC's bytecode; compile it without -flto")
                    );
                }
                SymbolPlace::Common => {
                    self.commons
                        .push((id, symbol.st_size(LE), symbol.st_value(LE)));
                    self.define(id, SymbolState::Common, index, symbol);
                }
                _ if is_weak || symbol.st_bind() == elf::STB_GNU_UNIQUE => {
                    self.define(id, SymbolState::Weak, index, symbol)
                }
                _ => self.define(id, SymbolState::Strong, index, symbol),
            }
        }
        self.objects.push(object);
        Ok(())
    }

    /// Takes note of a definition in the object that is being added.
    #[inline]
    fn define(&mut self, id: u32, state: SymbolState, index: usize, symbol: &ElfSymbol) {
        let object = self.objects.len() as u32;
        let global = &mut self.globals[id as usize];
        if state == SymbolState::Strong && global.state == SymbolState::Strong {
            self.duplicates.push((id, object));
        } else if state > global.state {
            *global = GlobalSymbol {
                state,
                object,
                index: index as u32,
                is_thread_local: symbol.st_type() == elf::STT_TLS,
                is_ifunc: symbol.st_type() == elf::STT_GNU_IFUNC,
                is_absolute: symbol.is_absolute(LE),
                ..*global
            };
        }
    }
}
