//! The intermediate representation: the terms in which the rest of Relace speaks about code.
//!
//! A large program has tens of millions of instructions, and nearly all of them work unchanged at
//! any address. The IR therefore stores no decoded instructions. It records only the *sites*, which
//! are the instructions that transfer control or hold an address. Everything between sites is
//! copied from the input as bytes.
//!
//! ```text
//! offset                              site                block
//!  0   test  %edi, %edi                                   0: bytes 0..2,
//!  2   je    16                       Branch to 16           taken = 2, next = 1
//!  4   lea   message(%rip), %rdi      Address of message  1: bytes 4..16,
//! 11   call  puts                     Call to puts           next = 2
//! 16   xor   %eax, %eax                                   2: bytes 16..19,
//! 18   ret                            Return                 no successor
//! ```
//!
//! There are three levels, which live for different lengths of time:
//!
//! * A [`Decoded`] function is its bytes, its [`Site`]s and a bit for each instruction start. Every
//!   function is scanned into this form once, and the result is kept (`site`).
//! * A [`Body`] is the control-flow graph of a *unit*: a function together with the compiler-made
//!   parts, such as `f.cold`, that share its stack frame. Each basic [`Block`] is a range of input
//!   bytes and an [`Exit`]. A closing direct branch, like the `je` above, is not in the range,
//!   because it is encoded anew once the order of the blocks is known. A worker builds a body in
//!   its arena when it needs one, and throws it away afterwards (`body`, `lift`).
//! * An analysis that must know what instructions compute decodes them again, on demand. A [`Step`]
//!   summarises one instruction, for tracing a value to where it came from or to its uses, as
//!   finding a jump table takes (`step`). [`MicroOp`]s spell an instruction out as loads, stores
//!   and arithmetic, for analyses that run code forwards (`micro_op`).
//!
//! Passes never edit the input's bytes. They reorder and redirect blocks, and attach
//! [`Insertion`]s: short pieces of new code that go before an instruction or in its place
//! (`insertion`).
//!
//! Nothing here depends on the CPU. Registers, conditions and the forms of address fields are
//! numbers that only `isa` interprets. This folder may use `support` and the linker.

pub(crate) mod bits;
mod block_index;
mod body;
mod exit_counts;
mod function_id;
mod insertion;
mod lift;
mod micro_op;
pub(crate) mod print;
mod site;
mod step;

pub(crate) use self::block_index::BlockIndex;
pub(crate) use self::body::{Block, Body, Destination, EntryPoint, Exit, Part, Roles};
pub(crate) use self::exit_counts::ExitCounts;
pub(crate) use self::function_id::FunctionId;
pub(crate) use self::insertion::{Insertion, Referent, Snippet, SnippetField};
pub(crate) use self::lift::{LiftSource, lift};
pub(crate) use self::micro_op::{MicroOp, Scalar};
pub(crate) use self::site::{
    Condition, Decoded, FieldForm, PointerForm, Site, SiteKind, StoredPointer,
};
pub(crate) use self::step::{Memory, Operand, Operation, Register, Step};
