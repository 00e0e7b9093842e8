//! Turns relocations into edges, by the psABI's table of relocation types.

use object::LittleEndian as LE;
use object::elf::{self, RelocationType};
use object::read::elf::Sym;

use super::Outside;
use super::file::{Object, Place, Relocation, has_flag, text};
use super::indirection::{Entry, Referent, Use};
use super::layout::Layout;
use super::outputs::Outputs;
use super::resolve::{Resolution, State};
use crate::{Batch, BlockId, Edge, EdgeKind, LinkError, Target};

/// Fills a batch with blocks of one object.
pub(super) struct Relocator<'link, 'data> {
    resolution: &'link Resolution<'data>,
    pub(super) object: &'link Object<'data>,
    pub(super) layout: &'link Layout<'data>,
    pub(super) outputs: &'link Outputs,
    pub(super) batch: Batch<'data>,
    pub(super) uses: Vec<Use>,
}

/// How a symbol can be reached.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    Near,
    Far,
    /// Through a stub whose slot a resolver fills.
    Indirect,
    ThreadLocal,
    /// A thread-local variable of another module, by its index among the outside symbols.
    OutsideThreadLocal(u32),
    /// Reported later, if the reference is live.
    Undefined,
}

/// What a field refers to.
enum Aim {
    Symbol,
    Entry(Entry),
    /// Something else in the symbol's place.
    Target(Target),
}

impl<'link, 'data> Relocator<'link, 'data> {
    pub(super) fn new(
        resolution: &'link Resolution<'data>,
        object: usize,
        layouts: &'link [Layout<'data>],
        outputs: &'link Outputs,
    ) -> Self {
        Self {
            resolution,
            object: &resolution.objects[object],
            layout: &layouts[object],
            outputs,
            batch: Batch::default(),
            uses: Vec::new(),
        }
    }

    /// Adds edges to the open block, whose `bytes` lie at `start` in their input section.
    pub(super) fn add(
        &mut self,
        block: BlockId,
        bytes: &[u8],
        start: u32,
        relocations: &[Relocation],
    ) -> Result<(), LinkError> {
        for (relocation, index) in relocations.iter().zip(0..) {
            let symbol = relocation.r_sym(LE, false) as usize;
            let (referent, reach) = self.referent(symbol)?;
            let offset = relocation.r_offset.get(LE).wrapping_sub(start.into());
            let addend = relocation.r_addend.get(LE);
            let can_be_direct = || {
                addend == -4
                    && crate::arch::X86_64
                        .instructions
                        .is_got_load(bytes, offset as usize)
            };
            let (kind, aim) =
                self.translate(relocation.r_type(LE, false), symbol, reach, can_be_direct)?;
            if offset.saturating_add(kind.width().into()) > bytes.len() as u64 {
                return Err(self.object.damaged("a relocation lies outside its section"));
            }
            let mut edge = Edge::new(offset as u32, kind, referent.target, addend);
            match aim {
                Aim::Symbol => edge.addend = addend.wrapping_add(referent.offset),
                Aim::Target(target) => edge.target = target,
                Aim::Entry(entry) => {
                    // Until the entry exists. An absolute target would swallow the addend.
                    edge.target = block.into();
                    self.uses.push(Use {
                        block,
                        index,
                        entry,
                        referent,
                    });
                }
            }
            self.batch.add_edge(edge);
        }
        Ok(())
    }

    #[inline]
    fn referent(&self, index: usize) -> Result<(Referent, Reach), LinkError> {
        let (object, resolution) = (self.object, self.resolution);
        if let Some(&id) = object.globals.get(index.wrapping_sub(object.first_global)) {
            let global = &resolution.globals[id as usize];
            let reach = match global.state {
                State::Undefined => Reach::Undefined,
                State::Outside => match resolution.outside[global.index as usize] {
                    Outside::Near(_) => Reach::Near,
                    Outside::Far(_) => Reach::Far,
                    Outside::ThreadLocal(_) => Reach::OutsideThreadLocal(global.index),
                },
                _ if global.is_thread_local => Reach::ThreadLocal,
                _ if global.is_absolute => Reach::Far,
                // An indirect function's symbol is defined as its stub.
                _ => Reach::Near,
            };
            let target = resolution.target(id);
            return Ok((Referent { target, offset: 0 }, reach));
        }
        let symbol = object.symbol(index)?;
        let offset = symbol.st_value(LE) as i64;
        let block = match object.place(index)? {
            Place::Section(section) => self.layout.block(section).map(|block| (section, block)),
            Place::Absolute | Place::Undefined => {
                let target = Target::Absolute(offset as u64);
                return Ok((Referent { target, offset: 0 }, Reach::Far));
            }
            Place::Common => None,
        };
        let (target, reach) = match block {
            None => (self.outputs.missing.into(), Reach::Undefined),
            Some((_, block)) if symbol.st_type() == elf::STT_GNU_IFUNC => {
                (block.into(), Reach::Indirect)
            }
            Some((section, block)) if has_flag(&object.sections[section], elf::SHF_TLS) => {
                (block.into(), Reach::ThreadLocal)
            }
            Some((_, block)) => (block.into(), Reach::Near),
        };
        Ok((Referent { target, offset }, reach))
    }

    #[inline]
    fn translate(
        &self,
        relocation: RelocationType,
        symbol: usize,
        reach: Reach,
        can_be_direct: impl Fn() -> bool,
    ) -> Result<(EdgeKind, Aim), LinkError> {
        use EdgeKind::*;
        let (address, slot) = match reach {
            Reach::Indirect => (
                Aim::Entry(Entry::IndirectStub),
                Aim::Entry(Entry::IndirectAddress),
            ),
            _ => (Aim::Symbol, Aim::Entry(Entry::Address)),
        };
        let is_thread_local = matches!(reach, Reach::ThreadLocal | Reach::OutsideThreadLocal(_));
        Ok(match relocation {
            elf::R_X86_64_NONE | elf::R_X86_64_TLSDESC_CALL => (KeepAlive, Aim::Symbol),
            elf::R_X86_64_SIZE32 => (Pointer32, Aim::Target(self.size(symbol)?)),
            elf::R_X86_64_SIZE64 => (Pointer64, Aim::Target(self.size(symbol)?)),
            _ if is_thread_local => return self.translate_thread_local(relocation, symbol, reach),
            elf::R_X86_64_PLT32 if reach == Reach::Far => (Delta32, Aim::Entry(Entry::Stub)),
            elf::R_X86_64_PLT32 | elf::R_X86_64_PC32 => (Delta32, address),
            elf::R_X86_64_64 => (Pointer64, address),
            elf::R_X86_64_32 => (Pointer32, address),
            elf::R_X86_64_32S => (Pointer32Signed, address),
            elf::R_X86_64_16 => (Pointer16, address),
            elf::R_X86_64_PC64 => (Delta64, address),
            elf::R_X86_64_PC16 => (Delta16, address),
            elf::R_X86_64_PC8 => (Delta8, address),
            elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX if can_be_direct() => match reach
            {
                Reach::Far => (GotLoad32, slot),
                _ => (DirectLoad32, address),
            },
            elf::R_X86_64_GOTPCREL
            | elf::R_X86_64_GOTPCRELX
            | elf::R_X86_64_REX_GOTPCRELX
            | elf::R_X86_64_CODE_4_GOTPCRELX
            | elf::R_X86_64_CODE_5_GOTPCRELX
            | elf::R_X86_64_CODE_6_GOTPCRELX => (Delta32, slot),
            elf::R_X86_64_GOTPCREL64 => (Delta64, slot),
            elf::R_X86_64_GOT32 => (BaseOffset32, slot),
            elf::R_X86_64_GOT64 | elf::R_X86_64_GOTPLT64 => (BaseOffset64, slot),
            elf::R_X86_64_PLTOFF64 if reach == Reach::Far => {
                (BaseOffset64, Aim::Entry(Entry::Stub))
            }
            elf::R_X86_64_GOTOFF64 | elf::R_X86_64_PLTOFF64 => (BaseOffset64, address),
            elf::R_X86_64_GOTPC32 => (Delta32, Aim::Entry(Entry::Base)),
            elf::R_X86_64_GOTPC64 => (Delta64, Aim::Entry(Entry::Base)),
            _ => return self.translate_thread_local(relocation, symbol, reach),
        })
    }

    /// No sequence is rewritten into that of another model, so each keeps its GOT entries.
    fn translate_thread_local(
        &self,
        relocation: RelocationType,
        symbol: usize,
        reach: Reach,
    ) -> Result<(EdgeKind, Aim), LinkError> {
        use EdgeKind::*;
        let outside = match reach {
            Reach::OutsideThreadLocal(index) => match self.resolution.outside[index as usize] {
                Outside::ThreadLocal(variable) => Some(variable),
                _ => None,
            },
            _ => None,
        };
        let translation = match (relocation, outside) {
            (elf::R_X86_64_TLSGD, _) => (Delta32, Aim::Entry(Entry::ModuleAndOffset)),
            (elf::R_X86_64_TLSLD, _) => (Delta32, Aim::Entry(Entry::Module)),
            (
                elf::R_X86_64_GOTTPOFF
                | elf::R_X86_64_CODE_4_GOTTPOFF
                | elf::R_X86_64_CODE_5_GOTTPOFF
                | elf::R_X86_64_CODE_6_GOTTPOFF,
                _,
            ) => (Delta32, Aim::Entry(Entry::ThreadOffset)),
            (elf::R_X86_64_GOTPC32_TLSDESC | elf::R_X86_64_CODE_4_GOTPC32_TLSDESC, _) => {
                (Delta32, Aim::Entry(Entry::Descriptor))
            }
            (elf::R_X86_64_DTPOFF32, None) => (SectionOffset32, Aim::Symbol),
            (elf::R_X86_64_DTPOFF64, None) => (SectionOffset64, Aim::Symbol),
            (elf::R_X86_64_TPOFF32, None) => (ThreadOffset32, Aim::Symbol),
            (elf::R_X86_64_TPOFF64, None) => (ThreadOffset64, Aim::Symbol),
            (elf::R_X86_64_DTPOFF32, Some(it)) => (Pointer32Signed, Aim::Target(it.offset)),
            (elf::R_X86_64_DTPOFF64, Some(it)) => (Pointer64, Aim::Target(it.offset)),
            (elf::R_X86_64_TPOFF32, Some(it)) => (Pointer32Signed, Aim::Target(it.thread_offset)),
            (elf::R_X86_64_TPOFF64, Some(it)) => (Pointer64, Aim::Target(it.thread_offset)),
            _ if reach == Reach::ThreadLocal || outside.is_some() => {
                return Err(self.refuse(
                    relocation,
                    symbol,
                    "cannot refer to a thread-local variable",
                ));
            }
            _ => return Err(self.refuse(relocation, symbol, "is not supported")),
        };
        match reach {
            Reach::Near | Reach::Far | Reach::Indirect => {
                Err(self.refuse(relocation, symbol, "needs a thread-local variable"))
            }
            _ => Ok(translation),
        }
    }

    /// The size that a symbol's definition gives it, as an address.
    fn size(&self, index: usize) -> Result<Target, LinkError> {
        let (mut object, mut index) = (self.object, index);
        if let Some(&id) = object.globals.get(index.wrapping_sub(object.first_global)) {
            let global = &self.resolution.globals[id as usize];
            if !global.is_in_object() {
                return Err(self.refuse(
                    elf::R_X86_64_SIZE64,
                    index,
                    "needs a size that no object gives",
                ));
            }
            (object, index) = (
                &self.resolution.objects[global.object as usize],
                global.index as usize,
            );
        }
        Ok(Target::Absolute(object.symbol(index)?.st_size(LE)))
    }

    #[cold]
    fn refuse(&self, relocation: RelocationType, symbol: usize, problem: &str) -> LinkError {
        let name = text(self.object.symbol_name(symbol).unwrap_or_default());
        let name = crate::demangle(&name);
        self.object.error(format!(
            "the relocation of type {} against `{name}` {problem}",
            relocation.0
        ))
    }
}
