//! The x86-64 psABI's relocations.

use crate::arch::objects::ObjectSupport;

pub(super) struct X86Objects;

impl ObjectSupport for X86Objects {}
