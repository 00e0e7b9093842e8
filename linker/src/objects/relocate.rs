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
use crate::arch::objects::{ObjectSupport, RelocationClass, RelocationValue, TlsValue};
use crate::{Batch, BlockId, Edge, EdgeKind, LinkError, Target};

const NOT_FOR_TLS: &str = "cannot refer to a thread-local variable";

/// Fills a batch with blocks of one object.
pub(super) struct Relocator<'link, 'data> {
    cpu: &'static dyn ObjectSupport,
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
    /// A GOT entry or a stub for the symbol.
    Indirection(Entry),
    /// Something else in the symbol's place.
    Target(Target),
}

impl<'link, 'data> Relocator<'link, 'data> {
    pub(super) fn new(
        resolution: &'link Resolution<'data>,
        object: usize,
        layouts: &'link [Layout<'data>],
        outputs: &'link Outputs,
        cpu: &'static dyn ObjectSupport,
    ) -> Self {
        Self {
            cpu,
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
            let can_skip_got = || self.cpu.can_skip_got(bytes, offset as usize, addend);
            let (kind, aim) =
                self.translate(relocation.r_type(LE, false), symbol, reach, can_skip_got)?;
            if offset.saturating_add(kind.width().into()) > bytes.len() as u64 {
                return Err(self.object.damaged("a relocation lies outside its section"));
            }
            let mut edge = Edge::new(offset as u32, kind, referent.target, addend);
            match aim {
                Aim::Symbol => edge.addend = addend.wrapping_add(referent.offset),
                Aim::Target(target) => edge.target = target,
                Aim::Indirection(entry) => {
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
        if let Some(id) = object.global_id(index) {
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
        can_skip_got: impl Fn() -> bool,
    ) -> Result<(EdgeKind, Aim), LinkError> {
        let is_thread_local = matches!(reach, Reach::ThreadLocal | Reach::OutsideThreadLocal(_));
        let refuse = |problem| Err(self.refuse(relocation, symbol, problem));
        let Some(RelocationClass { value, field }) = self.cpu.classify(relocation) else {
            return refuse(if is_thread_local {
                NOT_FOR_TLS
            } else {
                "is not supported"
            });
        };
        let (address, got_entry) = match reach {
            Reach::Indirect => (
                Aim::Indirection(Entry::IndirectStub),
                Aim::Indirection(Entry::IndirectAddress),
            ),
            _ => (Aim::Symbol, Aim::Indirection(Entry::Address)),
        };
        Ok(match value {
            RelocationValue::Nothing => (field, Aim::Symbol),
            RelocationValue::Size { quoted_type } => {
                (field, Aim::Target(self.size(symbol, quoted_type)?))
            }
            RelocationValue::Tls(value) if is_thread_local || reach == Reach::Undefined => {
                self.translate_thread_local(value, field, reach)
            }
            RelocationValue::Tls(_) => return refuse("needs a thread-local variable"),
            _ if is_thread_local => return refuse(NOT_FOR_TLS),
            RelocationValue::AddressOrStub if reach == Reach::Far => {
                (field, Aim::Indirection(Entry::Stub))
            }
            RelocationValue::Address | RelocationValue::AddressOrStub => (field, address),
            RelocationValue::RelaxableGotEntry if can_skip_got() => match reach {
                Reach::Far => (EdgeKind::GotLoad32, got_entry),
                _ => (EdgeKind::DirectLoad32, address),
            },
            RelocationValue::GotEntry | RelocationValue::RelaxableGotEntry => (field, got_entry),
            RelocationValue::GotBase => (field, Aim::Indirection(Entry::Base)),
        })
    }

    /// Static linkers often rewrite an access into a faster TLS model. This one never does, so every
    /// access keeps the GOT entries that its compiler chose.
    fn translate_thread_local(
        &self,
        value: TlsValue,
        field: EdgeKind,
        reach: Reach,
    ) -> (EdgeKind, Aim) {
        let outside = match reach {
            Reach::OutsideThreadLocal(index) => Some(self.resolution.outside[index as usize]),
            _ => None,
        };
        match (value, outside) {
            (TlsValue::GeneralDynamic, _) => (field, Aim::Indirection(Entry::ModuleAndOffset)),
            (TlsValue::LocalDynamic, _) => (field, Aim::Indirection(Entry::Module)),
            (TlsValue::InitialExec, _) => (field, Aim::Indirection(Entry::ThreadOffset)),
            (TlsValue::Descriptor, _) => (field, Aim::Indirection(Entry::Descriptor)),
            (TlsValue::ModuleOffset { imported }, Some(Outside::ThreadLocal(variable))) => {
                (imported, Aim::Target(variable.offset))
            }
            (TlsValue::ThreadOffset { imported }, Some(Outside::ThreadLocal(variable))) => {
                (imported, Aim::Target(variable.thread_offset))
            }
            (TlsValue::ModuleOffset { .. } | TlsValue::ThreadOffset { .. }, _) => {
                (field, Aim::Symbol)
            }
        }
    }

    /// The size that a symbol's definition gives it, as an address.
    fn size(&self, index: usize, quoted_type: RelocationType) -> Result<Target, LinkError> {
        let (mut object, mut index) = (self.object, index);
        if let Some(id) = object.global_id(index) {
            let global = &self.resolution.globals[id as usize];
            if !global.is_in_object() {
                return Err(self.refuse(quoted_type, index, "needs a size that no object gives"));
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
