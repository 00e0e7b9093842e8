//! Code that runs before the program's own: how it is hooked in, and the routine for huge pages.

mod hook;
mod huge_pages;

pub(crate) use self::hook::Hook;
pub(crate) use self::huge_pages::HugePages;
