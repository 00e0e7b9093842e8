//! Data flow within one unit, on demand: where a value came from, and where it goes.
//!
//! Understanding an indirect jump takes two questions.
//!
//! ```text
//! lea    table(%rip), %rdx        # 2. Does this address feed anything but the jump?
//! ...
//! movslq (%rdx,%rax,4), %rax
//! add    %rdx, %rax
//! jmp    *%rax                    # 1. What may this register hold?
//! ```
//!
//! `values.rs` answers the first by tracing the operand backwards; here it is an entry of `table`
//! plus the table's address. `uses.rs` answers the second by following the value forwards, which
//! decides whether the `lea` may name a copy of the table. Both are methods of the [`ValueTracer`]
//! in `tracer.rs`, which has the control-flow graph and finds reaching definitions.
//!
//! Values are followed through registers and stack slots only. A slot is known by how its operand
//! is spelt, such as `8(%rsp)`. Blocks are decoded into [`Step`](crate::ir::Step)s only when a
//! search reaches them, and each tracer has a budget in proportion to the size of its unit. When
//! that is spent, the answers are the cautious ones: the value is "computed", or it escapes.
//!
//! `addresses/` does a different job: it follows code addresses across the whole program.

mod tracer;
mod uses;
mod values;

pub(super) use self::tracer::ValueTracer;
pub(super) use self::uses::{IndirectFlow, ValueExposure};
pub(super) use self::values::{TableRead, TracedValue};
