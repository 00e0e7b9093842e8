//! What a C compiler's start files, its linker script and `libc_nonshared.a` would add to a link.

use super::bounds::Bounds;
use super::{header, host, introspection};
use crate::{
    Batch, BlockId, EdgeKind, LinkError, LinkGraph, Outside, Protection, Section, SectionId, Target,
};

/// Each function, the C library's function behind it, and the code that sets that one's further
/// arguments. The code ends in a `lea` of the link's handle, less the field.
const WRAPPERS: [(&str, &str, &[u8]); 3] = [
    // xor %esi, %esi; lea FIELD(%rip), %rdx
    ("atexit", "__cxa_atexit", &[0x31, 0xf6, 0x48, 0x8d, 0x15]),
    // lea FIELD(%rip), %rsi
    ("at_quick_exit", "__cxa_at_quick_exit", &[0x48, 0x8d, 0x35]),
    // lea FIELD(%rip), %rcx
    ("pthread_atfork", "__register_atfork", &[0x48, 0x8d, 0x0d]),
];
const MOVABS_RAX: [u8; 2] = [0x48, 0xb8];
const JMP_RAX: [u8; 2] = [0xff, 0xe0];

pub(super) struct Runtime {
    section: SectionId,
    /// `__dso_handle`. Its address tells the C library which handlers belong to this link.
    pub(super) handle: BlockId,
    /// The ELF header, if the objects ask for it.
    pub(super) header: Option<BlockId>,
    bounds: Bounds,
    /// Whether the link is the whole program.
    is_program: bool,
}

impl Runtime {
    pub(super) fn add(is_program: bool, graph: &mut LinkGraph<'_>) -> Self {
        let section = graph.add_section(Section::new(".runtime", Protection::ReadExecute));
        let mut batch = Batch::default();
        let handle = batch.zero_block(section, 8, 8);
        let handle = graph.append(batch).block(handle);
        Self {
            section,
            handle,
            header: None,
            is_program,
            bounds: Bounds::default(),
        }
    }

    /// Completes what had to wait until the objects were loaded.
    pub(super) fn settle(&self, graph: &mut LinkGraph<'_>) -> Result<(), LinkError> {
        self.bounds.settle(graph)?;
        (self.header).map_or(Ok(()), |block| header::reserve(block, graph))
    }

    /// Adds `name`, if it is one of ours.
    pub(super) fn provide(&mut self, name: &str, graph: &mut LinkGraph<'_>) -> Option<Outside> {
        if name == "__dso_handle" {
            return Some(Outside::Near(self.handle.into()));
        } else if matches!(name, "__ehdr_start" | "__executable_start") {
            return Some(Outside::Near(self.header(graph).into()));
        }
        if let Some(bound) = self.bounds.provide(name, self.section, graph) {
            return Some(Outside::Near(bound.into()));
        }
        let (callee, code, argument) = match introspection::stand_in(name) {
            Some((callee, code)) if self.is_program => (callee, code, self.header(graph)),
            _ => {
                let &(_, callee, code) = WRAPPERS.iter().find(|(it, ..)| *it == name)?;
                (host::address_of(callee)?, code, self.handle)
            }
        };
        let mut batch = Batch::default();
        let wrapper = batch.start_block(self.section, 8);
        batch.extend(code);
        batch.push_field(EdgeKind::Delta32, argument.into(), -4);
        batch.extend(&MOVABS_RAX);
        batch.push_field(EdgeKind::Pointer64, Target::Absolute(callee), 0);
        batch.extend(&JMP_RAX);
        Some(Outside::Near(graph.append(batch).block(wrapper).into()))
    }

    fn header(&mut self, graph: &mut LinkGraph<'_>) -> BlockId {
        *self.header.get_or_insert_with(|| {
            let mut batch = Batch::default();
            let header = batch.start_block(self.section, 8);
            let header = graph.append(batch).block(header);
            // It is the first block of the link.
            graph.sections[self.section.index()].blocks.rotate_right(1);
            header
        })
    }
}
