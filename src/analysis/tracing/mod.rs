//! TODO

mod tracer;
mod uses;
mod values;

pub(super) use self::tracer::ValueTracer;
pub(super) use self::uses::IndirectFlow;
pub(super) use self::values::{TableRead, TracedValue};
