//! x

mod payload;
mod refusals;
mod runtimes;
mod whole_file;

pub(super) use self::refusals::check_supported;
pub(crate) use self::refusals::{INFO_PREFIX, INFO_SECTION, OWN_INFO_SECTION, is_our_output};
pub(crate) use self::runtimes::{foreign_code, self_checked};
pub(super) use self::whole_file::check_whole_file;
