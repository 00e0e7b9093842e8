//! Puts a snippet together, instruction by instruction.

use bumpalo::Bump;
use relace_linker::EdgeKind;
use smallvec::SmallVec;

use crate::ir::{Referent, Snippet, SnippetField};

/// The bytes below the stack pointer that belong to the running function.
pub(super) const RED_ZONE: u16 = 128;

#[derive(Default)]
pub(super) struct SnippetBuilder {
    bytes: SmallVec<[u8; 64]>,
    fields: SmallVec<[SnippetField; 2]>,
    depths: SmallVec<[(u8, u16); 4]>,
    depth: u16,
}

impl SnippetBuilder {
    pub(super) fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    /// A field of 32 bits.
    pub(super) fn field(&mut self, kind: EdgeKind, aim: Referent, addend: i64) -> &mut Self {
        let offset = self.bytes.len() as u8;
        self.fields.push(SnippetField {
            offset,
            kind,
            aim,
            addend,
        });
        self.bytes(&[0; 4])
    }

    /// A distance that ends its instruction.
    pub(super) fn distance(&mut self, aim: Referent, addend: i64) -> &mut Self {
        self.field(EdgeKind::Delta32, aim, addend - 4)
    }

    /// The last instruction moved the stack pointer down by `bytes`.
    pub(super) fn stack_grew(&mut self, bytes: i16) -> &mut Self {
        self.depth = self.depth.wrapping_add_signed(bytes);
        self.depths.push((self.bytes.len() as u8, self.depth));
        self
    }

    /// `lea -128(%rsp), %rsp`
    pub(super) fn skip_red_zone(&mut self) -> &mut Self {
        self.bytes(&[0x48, 0x8d, 0x64, 0x24, 0x80])
            .stack_grew(RED_ZONE as i16)
    }

    /// `lea DEPTH(%rsp), %rsp`
    pub(super) fn restore_stack(&mut self) -> &mut Self {
        let depth = self.depth;
        self.bytes(&[0x48, 0x8d, 0xa4, 0x24])
            .bytes(&u32::from(depth).to_le_bytes())
            .stack_grew(-(depth as i16))
    }

    pub(super) fn finish<'a>(&self, arena: &'a Bump) -> Snippet<'a> {
        Snippet {
            bytes: arena.alloc_slice_copy(&self.bytes),
            fields: arena.alloc_slice_copy(&self.fields),
            depths: arena.alloc_slice_copy(&self.depths),
        }
    }
}
