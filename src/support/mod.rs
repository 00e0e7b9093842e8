//! Small tools that know nothing about rewriting, and that every other folder may use.
//!
//! | File | What it holds |
//! |---|---|
//! | `error`, `progress` | How the library reports failure and progress to its caller |
//! | `threads` | The thread pool of one call into the library |
//! | `files` | Output files that appear atomically, with the right owner and permissions |
//! | `encoding` | LEB128 numbers, `DW_EH_PE` pointers and ELF notes |
//! | `ranges`, `disjoint_sets` | Sorted address ranges, and union-find |
//!
//! This folder may use the linker, and no other folder.

pub(crate) mod disjoint_sets;
pub(crate) mod encoding;
pub(crate) mod error;
pub(crate) mod files;
pub(crate) mod progress;
pub(crate) mod ranges;
pub(crate) mod threads;
