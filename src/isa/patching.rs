//! What `relace patch` needs of a CPU: which registers and stack slots code relies on across a call,
//! and the wrappers that keep them intact around new code.

use anyhow::Result;
use relace_linker::{Batch, Target};

/// The methods that take a batch fill its open block. Those that return bytes return the unwind
/// program of what they wrote.
pub(crate) trait Patching: Sync {
    fn convention(&self) -> &'static CallingConvention;

    fn effect_reader(&self) -> Box<dyn EffectReader>;

    /// The registers in which the function `code` surely returns a value.
    fn sure_results(&self, code: &[u8]) -> RegisterSet;

    /// No call in the function `code` has more bytes of arguments on the stack than this.
    fn frame_bound(&self, code: &[u8]) -> u64;

    /// Code that calls a hook, restores every register and goes on to `next`. `features` is a
    /// zeroed, writable word. `errno_locator` holds the address of the function that finds `errno`,
    /// which is restored too.
    fn call_before(
        &self,
        hook: &Wrapped,
        next: Target,
        features: Target,
        errno_locator: Option<Target>,
        batch: &mut Batch,
    ) -> Result<Vec<u8>>;

    /// Code that calls a function, and gives the `spared` registers their values back.
    fn call_sparing(
        &self,
        function: &Wrapped,
        spared: RegisterSet,
        batch: &mut Batch,
    ) -> Result<Vec<u8>>;

    /// A constructor that calls each of `constructors` with its own three arguments.
    fn call_each(&self, constructors: &[Target], batch: &mut Batch) -> Result<Vec<u8>>;

    /// A jump to the address that `slot` holds.
    fn jump_through(&self, slot: Target, batch: &mut Batch) -> Result<()>;

    /// A function that returns the address at `offset` from the thread pointer.
    fn locate_in_thread(&self, offset: i32, batch: &mut Batch) -> Result<()>;
}

/// Describes instructions as [`Effects`].
pub(crate) trait EffectReader {
    /// Those of the first instruction of `code`.
    fn first(&mut self, code: &[u8], address: u64) -> Effects;

    /// Those of each instruction of `code`, with its address.
    fn all<'a>(
        &'a mut self,
        code: &'a [u8],
        address: u64,
    ) -> Box<dyn Iterator<Item = (u64, Effects)> + 'a>;
}

/// Which registers a function must leave alone, and in which it returns its value.
pub(crate) struct CallingConvention {
    pub(crate) preserved: RegisterSet,
    /// Each with the name that users know it by.
    pub(crate) results: &'static [(RegisterSet, &'static str, ResultRole)],
    /// What users call the registers of [`RegisterSet::WIDE`].
    pub(crate) wide_name: &'static str,
}

/// Which part of a result a register holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ResultRole {
    Word,
    SecondWord,
    Float,
    SecondFloat,
}

impl CallingConvention {
    pub(crate) fn result(&self, role: ResultRole) -> RegisterSet {
        let found = self.results.iter().find(|it| it.2 == role);
        found.map_or(RegisterSet::NONE, |it| it.0)
    }
}

/// A bit for each register, by its number in the encoding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct RegisterSet {
    pub(super) general: u32,
    /// The vector state that every processor of the family has, and that a wrapper can save.
    pub(super) vector: u32,
    /// The state that extensions add: longer vectors, and from bit 32 their mask registers.
    pub(super) wide: u64,
}

impl RegisterSet {
    pub(crate) const NONE: Self = Self::new(0, 0, 0);
    pub(crate) const ALL: Self = Self::new(u32::MAX, u32::MAX, u64::MAX);
    pub(crate) const WIDE: Self = Self::new(0, 0, u64::MAX);

    pub(super) const fn new(general: u32, vector: u32, wide: u64) -> Self {
        Self {
            general,
            vector,
            wide,
        }
    }

    pub(crate) fn with(self, other: Self) -> Self {
        Self::new(
            self.general | other.general,
            self.vector | other.vector,
            self.wide | other.wide,
        )
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self::new(
            self.general & !other.general,
            self.vector & !other.vector,
            self.wide & !other.wide,
        )
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.without(other) != self
    }
}

/// Where control goes after an instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ControlFlow {
    Next,
    /// With the callee, if the call is direct.
    Call(Option<u64>),
    Jump(u64),
    Branch(u64),
    /// An indirect jump through one word of memory, which a `switch` never is.
    TailCall,
    /// Any other indirect jump.
    Dispatch,
    Return,
    Trap,
    Undecodable,
}

/// What an instruction does to the stack pointer and the frame pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StackChange {
    None,
    By(i64),
    /// The frame pointer takes the stack pointer's value.
    OpenFrame,
    /// The stack pointer goes to this distance from the frame pointer.
    FromFrame(i64),
    Unknown,
}

/// An operand that counts from the stack pointer, or from what may be the frame pointer.
#[derive(Clone, Copy)]
pub(crate) struct StackOperand {
    pub(crate) is_from_frame: bool,
    pub(crate) offset: i64,
    /// Unset if the instruction only takes the address.
    pub(crate) size: Option<u64>,
    pub(crate) is_indexed: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Effects {
    pub(crate) length: u64,
    pub(crate) flow: ControlFlow,
    pub(crate) reads: RegisterSet,
    pub(crate) writes: RegisterSet,
    pub(crate) stack_change: StackChange,
    pub(crate) changes_frame_pointer: bool,
    pub(crate) stack_operand: Option<StackOperand>,
    pub(crate) is_padding: bool,
    /// A hash of what would stay of it if a compiler inlined it elsewhere: the address that it
    /// names, or its operation and constant. Unset for moves and control flow, which would not.
    pub(crate) essence: Option<u64>,
}

/// A call that is made with the arguments that the wrapper got.
pub(crate) struct Wrapped {
    pub(crate) callee: Target,
    pub(crate) stack: StackCopy,
}

/// How many bytes of arguments may be on the stack.
#[derive(Clone, Copy)]
pub(crate) struct StackCopy {
    /// This many can be read at every call.
    pub(crate) sure: u32,
    /// The stack may end before this many, so its pages are tried first.
    pub(crate) most: u32,
}
