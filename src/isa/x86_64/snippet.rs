//! Puts together a [`Snippet`], a short piece of code that a pass inserts, from hand-encoded
//! instructions.

use bumpalo::Bump;
use relace_linker::EdgeKind;
use smallvec::SmallVec;

use crate::ir::{Referent, Snippet, SnippetField};

/// The bytes below the stack pointer that belong to the running function.
pub(super) const RED_ZONE: u16 = 128;

/// Collects a snippet's bytes, its address fields and its changes to the stack pointer.
#[derive(Default)]
pub(super) struct SnippetBuilder {
    bytes: SmallVec<[u8; 64]>,
    fields: SmallVec<[SnippetField; 2]>,
    depths: SmallVec<[(u8, u16); 4]>,
    /// How far the stack pointer now lies below where it was at the start.
    depth: u16,
}

impl SnippetBuilder {
    pub(super) fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    /// Appends a 32-bit field for the linker to fill in.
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

    /// Appends a RIP-relative field. If the field does not end its instruction, `addend` must
    /// subtract the bytes that follow.
    pub(super) fn distance(&mut self, aim: Referent, addend: i64) -> &mut Self {
        self.field(EdgeKind::Delta32, aim, addend - 4)
    }

    /// Records, for the unwind tables, that the last instruction moved the stack pointer down by
    /// `bytes`.
    pub(super) fn stack_grew(&mut self, bytes: i16) -> &mut Self {
        self.depth = self.depth.wrapping_add_signed(bytes);
        self.depths.push((self.bytes.len() as u8, self.depth));
        self
    }

    /// Appends `lea -128(%rsp), %rsp`, which unlike `sub` leaves the flags alone.
    pub(super) fn skip_red_zone(&mut self) -> &mut Self {
        self.bytes(&[0x48, 0x8d, 0x64, 0x24, 0x80])
            .stack_grew(RED_ZONE as i16)
    }

    /// Appends `lea DEPTH(%rsp), %rsp`, which undoes all that the snippet did to the stack pointer.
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
