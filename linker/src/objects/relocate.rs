//! Turns relocations into edges.
//!
//! Two things decide an edge: what the relocation's type asks for, which the CPU gives as a
//! [`RelocationClass`], and how its symbol can be reached. A call of a function in the same link is
//! a plain edge, for example, while the same call of a shared library's function needs a PLT stub.
//!
//! Workers run this in parallel, and cannot add to the shared GOT or PLT. An edge that needs either
//! is recorded as an [`IndirectionUse`], and is redirected once all workers are done.

use object::LittleEndian as LE;
use object::elf::{self, RelocationType};
use object::read::elf::Sym;

use super::Outside;
use super::file::{ObjectFile, Relocation, SymbolPlace, has_flag, text};
use super::indirection::{IndirectionKind, IndirectionUse, Referent};
use super::layout::ObjectLayout;
use super::outputs::OutputSections;
use super::resolve::{Resolution, SymbolState};
use crate::arch::objects::{ObjectSupport, RelocationClass, RelocationValue, TlsValue};
use crate::{Batch, BlockId, Edge, EdgeKind, LinkError, Target};

const NOT_FOR_TLS: &str = "cannot refer to a thread-local variable";

/// Fills a batch with blocks of one object.
pub(super) struct Relocator<'link, 'data> {
    cpu: &'static dyn ObjectSupport,
    resolution: &'link Resolution<'data>,
    pub(super) object: &'link ObjectFile<'data>,
    pub(super) layout: &'link ObjectLayout<'data>,
    pub(super) outputs: &'link OutputSections,
    pub(super) batch: Batch<'data>,
    pub(super) uses: Vec<IndirectionUse>,
}

/// How a symbol can be reached.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SymbolReach {
    /// In the same image, and so within reach of any field.
    Near,
    /// At an address that may be out of reach.
    Far,
    /// A local IFUNC, which is reached through a stub whose slot its resolver fills.
    Ifunc,
    ThreadLocal,
    /// A thread-local variable of another module, by its index among the outside symbols.
    OutsideThreadLocal(u32),
    /// Reported later, if the reference is live.
    Undefined,
}

/// What a field refers to.
enum FieldTarget {
    Symbol,
    /// A GOT entry or a stub for the symbol.
    Indirection(IndirectionKind),
    /// A value in the symbol's place, such as its size.
    Target(Target),
}

impl<'link, 'data> Relocator<'link, 'data> {
    pub(super) fn new(
        resolution: &'link Resolution<'data>,
        object: usize,
        layouts: &'link [ObjectLayout<'data>],
        outputs: &'link OutputSections,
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
                FieldTarget::Symbol => edge.addend = addend.wrapping_add(referent.offset),
                FieldTarget::Target(target) => edge.target = target,
                FieldTarget::Indirection(entry) => {
                    // The block is a placeholder until the entry exists. The symbol would not do:
                    // an edge to an absolute target is stored as one sum, which loses the addend.
                    edge.target = block.into();
                    self.uses.push(IndirectionUse {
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

    /// What the object's symbol number `index` resolved to.
    #[inline]
    fn referent(&self, index: usize) -> Result<(Referent, SymbolReach), LinkError> {
        let (object, resolution) = (self.object, self.resolution);
        if let Some(id) = object.global_id(index) {
            let global = &resolution.globals[id as usize];
            let reach = match global.state {
                SymbolState::Undefined => SymbolReach::Undefined,
                SymbolState::Outside => match resolution.outside[global.index as usize] {
                    Outside::Near(_) => SymbolReach::Near,
                    Outside::Far(_) => SymbolReach::Far,
                    Outside::ThreadLocal(_) => SymbolReach::OutsideThreadLocal(global.index),
                },
                _ if global.is_thread_local => SymbolReach::ThreadLocal,
                _ if global.is_absolute => SymbolReach::Far,
                // This includes a global IFUNC, whose symbol is defined as its stub.
                _ => SymbolReach::Near,
            };
            let target = resolution.target(id);
            return Ok((Referent { target, offset: 0 }, reach));
        }
        let symbol = object.symbol(index)?;
        let offset = symbol.st_value(LE) as i64;
        let block = match object.place(index)? {
            SymbolPlace::Section(section) => {
                self.layout.block(section).map(|block| (section, block))
            }
            SymbolPlace::Absolute | SymbolPlace::Undefined => {
                let target = Target::Absolute(offset as u64);
                return Ok((Referent { target, offset: 0 }, SymbolReach::Far));
            }
            SymbolPlace::Common => None,
        };
        let (target, reach) = match block {
            None => (self.outputs.missing.into(), SymbolReach::Undefined),
            Some((_, block)) if symbol.st_type() == elf::STT_GNU_IFUNC => {
                (block.into(), SymbolReach::Ifunc)
            }
            Some((section, block)) if has_flag(&object.sections[section], elf::SHF_TLS) => {
                (block.into(), SymbolReach::ThreadLocal)
            }
            Some((_, block)) => (block.into(), SymbolReach::Near),
        };
        Ok((Referent { target, offset }, reach))
    }

    /// Chooses the kind and the target of a relocation's edge.
    #[inline]
    fn translate(
        &self,
        relocation: RelocationType,
        symbol: usize,
        reach: SymbolReach,
        can_skip_got: impl Fn() -> bool,
    ) -> Result<(EdgeKind, FieldTarget), LinkError> {
        let is_thread_local = matches!(
            reach,
            SymbolReach::ThreadLocal | SymbolReach::OutsideThreadLocal(_)
        );
        let refuse = |problem| Err(self.refuse(relocation, symbol, problem));
        let Some(RelocationClass { value, field }) = self.cpu.classify(relocation) else {
            return refuse(if is_thread_local {
                NOT_FOR_TLS
            } else {
                "is not supported"
            });
        };
        let (address, got_entry) = match reach {
            SymbolReach::Ifunc => (
                FieldTarget::Indirection(IndirectionKind::IfuncStub),
                FieldTarget::Indirection(IndirectionKind::IfuncGotEntry),
            ),
            _ => (
                FieldTarget::Symbol,
                FieldTarget::Indirection(IndirectionKind::GotEntry),
            ),
        };
        Ok(match value {
            RelocationValue::Nothing => (field, FieldTarget::Symbol),
            RelocationValue::Size { quoted_type } => {
                (field, FieldTarget::Target(self.size(symbol, quoted_type)?))
            }
            RelocationValue::Tls(value) if is_thread_local || reach == SymbolReach::Undefined => {
                self.translate_thread_local(value, field, reach)
            }
            RelocationValue::Tls(_) => return refuse("needs a thread-local variable"),
            _ if is_thread_local => return refuse(NOT_FOR_TLS),
            RelocationValue::AddressOrStub if reach == SymbolReach::Far => {
                (field, FieldTarget::Indirection(IndirectionKind::PltStub))
            }
            RelocationValue::Address | RelocationValue::AddressOrStub => (field, address),
            RelocationValue::RelaxableGotEntry if can_skip_got() => match reach {
                SymbolReach::Far => (EdgeKind::GotLoad32, got_entry),
                _ => (EdgeKind::DirectLoad32, address),
            },
            RelocationValue::GotEntry | RelocationValue::RelaxableGotEntry => (field, got_entry),
            RelocationValue::GotBase => (field, FieldTarget::Indirection(IndirectionKind::GotBase)),
        })
    }

    /// Static linkers often rewrite an access into a faster TLS model. This one never does, so every
    /// access keeps the GOT entries that its compiler chose.
    fn translate_thread_local(
        &self,
        value: TlsValue,
        field: EdgeKind,
        reach: SymbolReach,
    ) -> (EdgeKind, FieldTarget) {
        let outside = match reach {
            SymbolReach::OutsideThreadLocal(index) => Some(self.resolution.outside[index as usize]),
            _ => None,
        };
        match (value, outside) {
            (TlsValue::GeneralDynamic, _) => {
                (field, FieldTarget::Indirection(IndirectionKind::TlsIndex))
            }
            (TlsValue::LocalDynamic, _) => (
                field,
                FieldTarget::Indirection(IndirectionKind::TlsModuleIndex),
            ),
            (TlsValue::InitialExec, _) => (
                field,
                FieldTarget::Indirection(IndirectionKind::TlsThreadOffset),
            ),
            (TlsValue::Descriptor, _) => (
                field,
                FieldTarget::Indirection(IndirectionKind::TlsDescriptor),
            ),
            (TlsValue::ModuleOffset { imported }, Some(Outside::ThreadLocal(variable))) => {
                (imported, FieldTarget::Target(variable.offset))
            }
            (TlsValue::ThreadOffset { imported }, Some(Outside::ThreadLocal(variable))) => {
                (imported, FieldTarget::Target(variable.thread_offset))
            }
            (TlsValue::ModuleOffset { .. } | TlsValue::ThreadOffset { .. }, _) => {
                (field, FieldTarget::Symbol)
            }
        }
    }

    /// The `st_size` of a symbol's definition, as an absolute target.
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
