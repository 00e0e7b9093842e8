//! Recognises the files, and the parts of files, that must not change for reasons that no analysis
//! of their code would show.
//!
//! | File | What it recognises | Consequence |
//! |---|---|---|
//! | `refusals` | Go programs, our own output, files without code | The file is refused at once |
//! | `whole_file` | Signed files, and those that check themselves | It is not rewritten |
//! | `payload` | Appended data that is found by its file offset | It is not rewritten |
//! | `runtimes` | Code that a runtime indexes, or a module hashes | That code is not changed |
//!
//! Most of this is known by names and magic strings. It uses only the views of the input file in
//! the parent folder.

mod payload;
mod refusals;
mod runtimes;
mod whole_file;

pub(super) use self::refusals::check_supported;
pub(crate) use self::refusals::{INFO_PREFIX, INFO_SECTION, OWN_INFO_SECTION, is_our_output};
pub(crate) use self::runtimes::{foreign_code, self_checked};
pub(super) use self::whole_file::check_whole_file;
