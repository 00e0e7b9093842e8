//! The stages of a link: prune, place, relax, then fix up and write.

pub(crate) mod fixup;
pub(crate) mod place;
pub(crate) mod prune;
pub(crate) mod relax;
pub(crate) mod write;
