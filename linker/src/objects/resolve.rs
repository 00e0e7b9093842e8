//! Chooses a definition for each global symbol, fetching archive members in waves.

use hashbrown::HashSet;
use object::LittleEndian as LE;
use object::elf;
use object::read::elf::Sym;
use rayon::prelude::*;

use super::archive::{Contents, Source};
use super::file::{Names, Object, Place, Symbol, text};
use super::interner::{Hasher, Interner, Name};
use super::{Input, Outside, Request};
use crate::{Arch, LinkError, SymbolId, Target};

type Ask<'call> = &'call mut dyn FnMut(&Request<'_>) -> Result<Option<Outside>, LinkError>;

/// What a global symbol stands for. Among the first four, a later one overrides an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    Undefined,
    Weak,
    Common,
    Strong,
    /// Defined by the linker, such as the start of a section.
    Made,
    Outside,
}

#[derive(Clone, Copy)]
pub(super) struct Global {
    pub(super) state: State,
    /// The object that defines it, if one does.
    pub(super) object: u32,
    /// Its index in that object, or among the outside symbols.
    pub(super) index: u32,
    /// Whether a reference to it is not weak.
    pub(super) is_needed: bool,
    pub(super) is_hidden: bool,
    pub(super) is_thread_local: bool,
    /// Whether its definition is a resolver, which returns the function's address.
    pub(super) is_indirect: bool,
    pub(super) is_absolute: bool,
}

impl Global {
    const NEW: Self = Self {
        state: State::Undefined,
        object: 0,
        index: 0,
        is_needed: false,
        is_hidden: false,
        is_thread_local: false,
        is_indirect: false,
        is_absolute: false,
    };

    pub(super) fn is_in_object(&self) -> bool {
        matches!(self.state, State::Weak | State::Common | State::Strong)
    }
}

pub(super) struct Resolution<'data> {
    arch: Arch,
    pub(super) objects: Vec<Object<'data>>,
    pub(super) hasher: Hasher,
    pub(super) names: Interner<'data>,
    pub(super) globals: Vec<Global>,
    pub(super) outside: Vec<Outside>,
    /// Each further strong definition: the global, and its object.
    pub(super) duplicates: Vec<(u32, u32)>,
    /// Each common definition: the global, its size and its alignment.
    pub(super) commons: Vec<(u32, u64, u64)>,
    /// The graph's symbol for global 0. The others follow it.
    pub(super) first_symbol: SymbolId,
    signatures: Interner<'data>,
    /// Needed globals that no archive was searched for yet.
    wanted: Vec<(u32, Name<'data>)>,
}

pub(super) fn resolve<'data>(
    given: &[Input<'data>],
    required: &[&'data str],
    arch: Arch,
    ask: Ask<'_>,
) -> Result<Resolution<'data>, LinkError> {
    let mut resolution = Resolution::new(arch);
    let inputs = given.par_iter();
    let mut inputs = in_order(inputs.map(|input| Contents::read(input, &resolution.hasher)))?;
    let offers = Offers::index(&mut inputs);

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
        let wave = resolution.next_wave(&offers, &fetched, ask)?;
        let members = Vec::from_iter(wave.chunk_by(|first, second| first.0 == second.0));
        let sources = members.iter().map(|wants| {
            let (input, offset) = wants[0].0;
            inputs[input].member(&given[input], offset)
        });
        let objects = resolution.read(sources.collect::<Result<_, _>>()?)?;
        for ((object, names), wants) in objects.into_iter().zip(members) {
            // An earlier member of the wave may have brought all that this one was wanted for.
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
        let Global {
            state, is_hidden, ..
        } = resolution.globals[global as usize];
        if state == State::Undefined || state == State::Weak && !is_hidden {
            resolution.ask(global, None, ask)?;
        }
    }
    Ok(resolution)
}

/// Collects results so that the error is the first in order, whatever the threads did.
pub(super) fn in_order<T: Send>(
    results: impl ParallelIterator<Item = Result<T, LinkError>>,
) -> Result<Vec<T>, LinkError> {
    results.collect::<Vec<_>>().into_iter().collect()
}

/// An input, and an offset in it.
type Member = (usize, u64);

/// The first archive member that defines each symbol.
#[derive(Default)]
struct Offers<'data> {
    names: Interner<'data>,
    members: Vec<Member>,
}

impl<'data> Offers<'data> {
    fn index(inputs: &mut [Contents<'data>]) -> Self {
        let mut offers = Self::default();
        offers
            .names
            .reserve(inputs.iter().map(|input| input.offers.len()).sum());
        for (input, contents) in inputs.iter_mut().enumerate() {
            for (name, offset) in std::mem::take(&mut contents.offers) {
                if offers.names.insert(name).1 {
                    offers.members.push((input, offset));
                }
            }
        }
        offers
    }
}

impl<'data> Resolution<'data> {
    fn new(arch: Arch) -> Self {
        Self {
            arch,
            objects: Vec::new(),
            hasher: Hasher::default(),
            names: Interner::default(),
            globals: Vec::new(),
            outside: Vec::new(),
            duplicates: Vec::new(),
            commons: Vec::new(),
            first_symbol: SymbolId(0),
            signatures: Interner::default(),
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

    /// What edges to a global refer to: its own symbol, unless it stands for another one.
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
        (global.state == State::Outside).then(|| self.outside[global.index as usize])
    }

    pub(super) fn name(&self, global: u32) -> &'data [u8] {
        self.names.names[global as usize]
    }

    pub(super) fn is_undefined(&self, global: u32) -> bool {
        self.globals[global as usize].state == State::Undefined
    }

    pub(super) fn bind_outside(&mut self, global: u32, outside: Outside) {
        let global = &mut self.globals[global as usize];
        (global.state, global.index) = (State::Outside, self.outside.len() as u32);
        global.is_indirect = false;
        self.outside.push(outside);
    }

    fn ask(&mut self, global: u32, archive: Option<usize>, ask: Ask<'_>) -> Result<(), LinkError> {
        let known = self.globals[global as usize];
        let is_weak = known.state == State::Weak;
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
        offers: &Offers<'data>,
        fetched: &HashSet<Member>,
        ask: Ask<'_>,
    ) -> Result<Vec<(Member, u32)>, LinkError> {
        let mut wave = Vec::new();
        for (global, name) in std::mem::take(&mut self.wanted) {
            if self.is_undefined(global)
                && let Some(offer) = offers.names.find(name)
            {
                let member = offers.members[offer as usize];
                self.ask(global, Some(member.0), ask)?;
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
        sources: Vec<Source<'data>>,
    ) -> Result<Vec<(Object<'data>, Names<'data>)>, LinkError> {
        let sources = sources.into_par_iter();
        in_order(sources.map(|(name, bytes)| Object::read(name, bytes, self.arch, &self.hasher)))
    }

    /// Spares one huge object the growth of the tables. Many objects share most of their names.
    fn reserve(&mut self, objects: &[(Object<'data>, Names<'data>)]) {
        let most = objects.iter().map(|(_, names)| names.globals.len()).max();
        self.names.reserve(most.unwrap_or(0));
        self.globals.reserve(most.unwrap_or(0));
    }

    #[inline]
    fn intern(&mut self, name: Name<'data>) -> u32 {
        let (global, is_new) = self.names.insert(name);
        if is_new {
            self.globals.push(Global::NEW);
        }
        global
    }

    #[inline]
    fn need(&mut self, id: u32, name: Name<'data>) {
        let global = &mut self.globals[id as usize];
        if !std::mem::replace(&mut global.is_needed, true) && global.state == State::Undefined {
            self.wanted.push((id, name));
        }
    }

    fn add(&mut self, mut object: Object<'data>, names: &Names<'data>) -> Result<(), LinkError> {
        for &(signature, members) in &names.groups {
            if !self.signatures.insert(signature).1 {
                for member in members {
                    object.is_discarded[member.get(LE) as usize] = true;
                }
            }
        }
        // A loop of look-ups alone lets the processor overlap their cache misses.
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
            if global.state == State::Undefined {
                global.is_thread_local |= symbol.st_type() == elf::STT_TLS;
            }
            let is_weak = symbol.st_bind() == elf::STB_WEAK;
            match object.place(index)? {
                Place::Undefined if is_weak => {}
                Place::Undefined => self.need(id, name),
                Place::Section(section) if object.is_discarded[section] => self.need(id, name),
                Place::Common if name.bytes == b"__gnu_lto_slim" => {
                    return Err(
                        object.error("it holds only GCC's bytecode; compile it without -flto")
                    );
                }
                Place::Common => {
                    self.commons
                        .push((id, symbol.st_size(LE), symbol.st_value(LE)));
                    self.define(id, State::Common, index, symbol);
                }
                _ if is_weak || symbol.st_bind() == elf::STB_GNU_UNIQUE => {
                    self.define(id, State::Weak, index, symbol)
                }
                _ => self.define(id, State::Strong, index, symbol),
            }
        }
        self.objects.push(object);
        Ok(())
    }

    /// Takes note of a definition in the object that is being added.
    #[inline]
    fn define(&mut self, id: u32, state: State, index: usize, symbol: &Symbol) {
        let object = self.objects.len() as u32;
        let global = &mut self.globals[id as usize];
        if state == State::Strong && global.state == State::Strong {
            self.duplicates.push((id, object));
        } else if state > global.state {
            *global = Global {
                state,
                object,
                index: index as u32,
                is_thread_local: symbol.st_type() == elf::STT_TLS,
                is_indirect: symbol.st_type() == elf::STT_GNU_IFUNC,
                is_absolute: symbol.is_absolute(LE),
                ..*global
            };
        }
    }
}
