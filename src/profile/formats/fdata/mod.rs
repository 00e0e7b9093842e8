//! fdata, BOLT's text format, which has one record on each line after optional header lines.
//!
//! A location is a kind (0 for outside the binary, 1 or 2 for a symbol), a name and a hexadecimal
//! offset. A branch is a source, a target, its mispredictions and its count. A plain sample is a
//! location and its count.
//!
//! ```text
//! 1 main 1a 1 helper/1 0 0 100      the instruction at main+0x1a led to helper 100 times
//! 1 main 18 7                       in a file of samples: seven samples at main+0x18
//! ```

mod read;
mod write;

pub(super) use self::read::parse;

/// Starts a file of plain samples. The name of the event may follow on the same line.
const SAMPLES_HEADER: &str = "no_lbr";
/// Marks a profile whose locations are exact only to the basic block.
const TRANSLATED_HEADER: &str = "boltedcollection";
