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

pub(crate) use self::body::{Block, Body, Destination, EntryPoint, Exit, Part, Roles};
pub(crate) use self::function_id::FunctionId;
pub(crate) use self::insertion::{Insertion, Referent, Snippet, SnippetField};
pub(crate) use self::lift::{LiftSource, lift};
pub(crate) use self::micro_op::{MicroOp, Scalar};
pub(crate) use self::site::{
    Condition, Decoded, FieldForm, PointerForm, Site, SiteKind, StoredPointer,
};
pub(crate) use self::step::{Memory, Operand, Operation, Register, Step};
