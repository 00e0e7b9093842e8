//! TODO

pub(crate) mod cfi;
pub(crate) mod eh_frame;
pub(crate) mod lsda;
pub(crate) mod sframe;
