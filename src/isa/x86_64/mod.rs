//! Everything that knows x86-64 instructions. No other module names iced-x86.

mod branches;
mod calls;
mod comparison;
pub(crate) mod convention;
mod counting;
mod effects;
mod explore;
mod flags;
mod leaves;
mod lookout;
mod lowering;
mod opaque;
mod padding;
mod quick;
mod runtime;
mod scan;
mod shorten;
mod snippet;
mod steps;
mod table_guard;

pub(crate) use self::branches::{
    ENTRY_JUMP_SIZE, JUMP_OPCODE, TRAP, Transfer, entry_jump_offset, inverse,
};
pub(crate) use self::calls::{
    CallOrJump, EQUAL, guard, slot_behind_stub, slot_of, slot_of_stub, transfer_through,
    transfer_to,
};
pub(crate) use self::comparison::{BranchQuestion, question};
pub(crate) use self::counting::{
    CounterSpots, CountingMethod, FirstFlagUse, count, overwrites_flags, record_target,
    survey_stretch,
};
pub(crate) use self::effects::{
    ControlFlow, EffectReader, Effects, RegisterSet, StackChange, frame_bound, sure_results,
};
pub(crate) use self::explore::{code_length, count_instructions, explore};
pub(crate) use self::flags::{FlagFate, flag_fate, jumps_to_sum};
pub(crate) use self::leaves::{ignores_the_stack, is_lone_access, is_plain_return};
pub(crate) use self::lookout::Hint;
pub(crate) use self::lowering::{
    Lowerer, SPARE, asks_for_order, implied_maximum, unprotects_a_page,
};
pub(crate) use self::opaque::{
    FieldUse, asks_for_stack, field_use, moves_immediate, possible_leads, possible_references,
};
pub(crate) use self::padding::{is_padding, no_operations, padding_length, skip_no_operations};
pub(crate) use self::runtime::{
    CounterFile, Environment, HUGE_PAGE_SIZE, NAME_LIMIT, ROUTINE_CIE, Recorder, StackCopy,
    Wrapped, call_before, call_each, call_sparing, jump_through, locate_in_thread, map_counters,
    recorder, use_huge_pages,
};
pub(crate) use self::scan::{AddressEvidence, scan};
pub(crate) use self::shorten::shorter_encodings;
pub(crate) use self::steps::{StepDecoder, constant_field, is_stack_slot, survives_calls};
pub(crate) use self::table_guard::{guarded_read, is_guardable_read};

pub(crate) const PAGE_SIZE: u64 = 4096;
/// No instruction has more bytes.
pub(crate) const LONGEST_INSTRUCTION: u64 = 15;

pub(crate) fn decoder(bytes: &[u8], address: u64) -> iced_x86::Decoder<'_> {
    iced_x86::Decoder::with_ip(64, bytes, address, iced_x86::DecoderOptions::NONE)
}
