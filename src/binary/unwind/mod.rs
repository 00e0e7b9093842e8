//! x

mod cfi;
mod eh_frame;
mod lsda;
pub(crate) mod sframe;

pub(crate) use self::cfi::{Cfa, CieProgram, RegisterRule, UnwindRow, UnwindTable};
pub(crate) use self::eh_frame::{Cie, EhFrame, Fde};
pub(crate) use self::lsda::{CallSite, HandlerExtent, Lsda, LsdaHandlers};
