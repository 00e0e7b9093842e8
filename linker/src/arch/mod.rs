//! What the linker must know of a CPU. Each CPU has a folder here, and no other file names one.
//!
//! Most edges are plain numbers, and need no CPU. The rest lie inside instructions: branches, which
//! come in several sizes, and loads that can skip the GOT. A CPU describes those through
//! [`Instructions`], and the stages do the arithmetic.

#[cfg(feature = "process")]
pub(crate) mod host;
#[cfg(feature = "objects")]
pub(crate) mod objects;
mod x86_64;

use std::fmt;
use std::ops::{Range, RangeInclusive};

pub use self::x86_64::X86_64;
use crate::{Batch, Edge, EdgeKind, EdgeProblem, SectionId};

/// The CPU that a graph is linked for.
#[derive(Clone, Copy)]
pub struct Arch {
    name: &'static str,
    pub(crate) instructions: &'static dyn Instructions,
    #[cfg(feature = "objects")]
    pub(crate) objects: &'static dyn objects::ObjectSupport,
    /// Fills the gaps between blocks of code. Running into it raises a signal.
    pub(crate) trap: u8,
    /// The most bytes that one veneer takes, with its padding.
    pub(crate) veneer_size: u32,
    /// How far the longest form of a branch reaches, if a veneer reaches further.
    pub(crate) branch_reach: Option<u32>,
}

impl Default for Arch {
    fn default() -> Self {
        X86_64
    }
}

impl fmt::Debug for Arch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name)
    }
}

impl Arch {
    /// The same CPU, as if its calls and branches reached only `bytes` either way. This makes
    /// veneers appear in small programs, where they can be run and studied.
    #[must_use]
    pub fn with_branch_reach(self, bytes: u32) -> Self {
        Self {
            branch_reach: Some(self.branch_reach.map_or(bytes, |real| real.min(bytes))),
            ..self
        }
    }

    /// The largest block whose branches are all sure to reach their veneers, which lie after it.
    /// A larger one must use edges that reach everywhere. `None` if the CPU needs no veneers.
    pub fn largest_block_with_veneers(&self) -> Option<u32> {
        // The shortest branch that leaves a block has two bytes, and each may need a veneer.
        let growth = 1 + self.veneer_size.div_ceil(2);
        self.branch_reach.map(|reach| reach / growth)
    }
}

/// One encoding of a branch.
pub(crate) struct BranchForm {
    pub(crate) size: u8,
    /// The distances that it can hold, counted from the start of the instruction.
    pub(crate) reach: RangeInclusive<i64>,
}

/// A call or branch as it was emitted.
pub(crate) struct EmittedBranch {
    /// Where the instruction lies in its block.
    pub(crate) extent: Range<u32>,
    /// The encodings that could take its place, from the shortest to the emitted one.
    pub(crate) forms: &'static [BranchForm],
}

/// The instructions that the linker reads and writes.
pub(crate) trait Instructions: Sync {
    /// The instruction of `block` that an edge of `kind` at `offset` belongs to. `None` if the
    /// bytes there are not such a call or branch.
    fn find_branch(&self, kind: EdgeKind, block: &[u8], offset: u32) -> Option<EmittedBranch>;

    /// Encodes the branch `emitted` in the form that has the size of `output`, to lead `distance`
    /// bytes from its own start.
    fn encode_branch(
        &self,
        emitted: &[u8],
        distance: i64,
        output: &mut [u8],
    ) -> Result<(), EdgeProblem>;

    /// Fills `output` with instructions that do nothing.
    fn write_nops(&self, output: &mut [u8]);

    /// Adds a block to `section` that goes on to the target of `branch`, wherever that is. It may
    /// use the ABI's scratch registers only if `branch` is a call.
    fn write_veneer(&self, branch: Edge, section: SectionId, batch: &mut Batch<'_>);

    /// Whether the field at `offset` is that of a load that [`Self::load_directly`] can rewrite.
    #[cfg_attr(not(feature = "objects"), allow(dead_code))]
    fn is_got_load(&self, block: &[u8], offset: usize) -> bool;

    /// Rewrites the load from the GOT whose field is at `offset`, so that it reads no memory.
    /// `delta` is the value that a plain relative field there would get.
    fn load_directly(&self, block: &mut [u8], offset: usize, delta: i64)
    -> Result<(), EdgeProblem>;
}
