//! BOLT's text format: a record per line, after optional header lines.

mod read;
mod write;

pub(crate) use self::read::parse;

const SAMPLES_HEADER: &str = "no_lbr";
const TRANSLATED_HEADER: &str = "boltedcollection";
