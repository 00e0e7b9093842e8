//! Everything that knows x86-64 instructions. No other module names iced-x86.

pub(crate) mod audit;
mod branches;
mod opaque;
mod padding;
mod scan;
mod steps;
mod usage;

pub(crate) use branches::{
    ENTRY_JUMP_SIZE, JUMP_OPCODE, NO_OPERATION, TRAP, Transfer, entry_jump_offset, inverse,
};
pub(crate) use opaque::{FieldUse, field_use, possible_references};
pub(crate) use padding::{is_padding, skip_no_operations};
pub(crate) use scan::scan;
pub(crate) use steps::{StepDecoder, is_stack_slot};
pub(crate) use usage::{Usage, UsageTracer, finds_the_got};

fn decoder(bytes: &[u8], address: u64) -> iced_x86::Decoder<'_> {
    iced_x86::Decoder::with_ip(64, bytes, address, iced_x86::DecoderOptions::NONE)
}
