//! What a caller chooses for a batch.

use std::path::PathBuf;

use crate::rewrite::config::Options;

/// The settings of a [`batch`](crate::batch()) as a whole. Start from [`BatchOptions::default`] and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BatchOptions {
    /// The folder that profiles are read from, and that instrumented binaries count into.
    pub profiles: Option<PathBuf>,
    /// The file that remembers what was done. Unset, it is `OUTPUT.relace-state`.
    pub state: Option<PathBuf>,
    /// How many files are worked on at once. Unset, one for each core.
    pub threads: Option<usize>,
    /// The bytes of memory that those files may need together. Unset, half of what is available.
    pub memory: Option<u64>,
    /// Only report what would be done.
    pub dry_run: bool,
}

/// Chooses the settings for a binary, or returns `None` to have it copied. It is given the binary's
/// paths from the top of the tree, of which there are several if it is hard-linked. The batch
/// shares out the threads, so [`Options::threads`] has no effect.
pub type BatchRule<'a> =
    &'a dyn Fn(&[PathBuf]) -> Result<Option<Options>, Box<dyn std::error::Error + Send + Sync>>;
