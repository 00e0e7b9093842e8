//! TODO

pub(crate) mod attach;
pub(crate) mod bind;
pub(crate) mod mend;
pub(crate) mod plt;
pub(crate) mod stacks;
pub(crate) mod subject;
pub(crate) mod translate;
