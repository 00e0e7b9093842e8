//! The intermediate representation. It stores no decoded instruction: a block is a range of
//! input bytes, the address fields in it, and the way out.

pub(crate) mod bits;
mod body;
mod function_id;
mod insertion;
mod lift;
mod micro_op;
mod site;
mod step;

pub(crate) use body::{Block, Body, Destination, Entry, Exit, Part, Roles};
pub(crate) use function_id::FunctionId;
pub(crate) use insertion::{Aim, Insertion, Reference, Snippet};
pub(crate) use lift::{Source, lift};
pub(crate) use micro_op::{MicroOp, Scalar};
pub(crate) use site::{Condition, Decoded, Form, Pointer, Site, SiteKind};
pub(crate) use step::{Memory, Operand, Operation, Register, Step};
