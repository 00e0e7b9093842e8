//! Files on disk: written whole or not at all, and never more accessible than their source.

mod access;
mod access_list;
mod output_file;

pub(crate) use self::access::{Access, Recipient};
pub use self::output_file::OutputFile;
pub(crate) use self::output_file::{DRAFT_PREFIX, shortened, with_extension};
