//! The routines that Relace can add to an output. Some run before the C library is ready, so they
//! use no library and no thread-local storage.
//!
//! A *start-up routine* takes the place of the entry point or of `DT_INIT`. It does its work,
//! restores every general register, and goes on to the code that used to run first.

use std::num::NonZero;

use anyhow::Result;
use relace_linker::{Batch, Target};

/// The most bytes in the name of a counter file, before `.N.fdata` is added.
pub(crate) const COUNTER_FILE_NAME_LIMIT: usize = 4000;

/// Assembles the routines. Each method fills the open block of `batch`.
pub(crate) trait Routines: Sync {
    /// The start-up routine that maps the counter file over the counters.
    fn map_counters(&self, settings: &CounterFile, batch: &mut Batch) -> Result<()>;

    /// The routine that counts the targets of indirect calls and jumps. Returns its call frame
    /// instructions (CFI).
    fn recorder(&self, settings: &Recorder, batch: &mut Batch) -> Result<Vec<u8>>;

    /// The start-up routine that moves `size` bytes of code at `start` onto huge pages. All of them
    /// must be mapped, and nothing may write them. It goes on to `continues_at`, or returns.
    fn use_huge_pages(
        &self,
        start: Target,
        size: u64,
        continues_at: Option<Target>,
        batch: &mut Batch,
    ) -> Result<()>;
}

/// Where a start-up routine finds the environment variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Environment {
    /// The routine is the entry point, so they follow the arguments on the stack.
    OnStack,
    /// The routine is `DT_INIT`, and glibc passes them to it.
    ThirdArgument,
    /// The routine is `DT_INIT`, and its loader may pass nothing.
    Unavailable,
}

/// The settings of [`Routines::map_counters`].
pub(crate) struct CounterFile<'a> {
    pub(crate) environment: Environment,
    /// The original entry point or `DT_INIT`, if there was one.
    pub(crate) continues_at: Option<Target>,
    /// The output's copy of the start of the counter file: the header and the description that
    /// follows it.
    pub(crate) header: Target,
    /// The pages that the file is mapped over: the target table, then the counters.
    pub(crate) counters: Target,
    /// The name of the environment variable that overrides `name`.
    pub(crate) variable: &'a str,
    /// The path of the counter file. If it cannot be used, `NAME.0.fdata`, `NAME.1.fdata` and so on
    /// are tried.
    pub(crate) name: &'a [u8],
    /// The path for a process that can open no file in the series of the first name.
    pub(crate) fallback_name: Option<&'a [u8]>,
    /// Gives each running process a numbered file of its own, instead of sharing one.
    pub(crate) file_per_process: bool,
    /// How often old counts are cleared, if ever.
    pub(crate) window_seconds: Option<NonZero<u32>>,
}

/// The settings of [`Routines::recorder`].
pub(crate) struct Recorder {
    /// The start and the end of all code, old and new.
    pub(crate) code: [Target; 2],
    /// The hash table of targets. It is aligned to 256 bytes, the size of a bucket.
    pub(crate) table: Target,
    /// The number of 16-byte slots in the table, which is a power of two.
    pub(crate) slots: u32,
    pub(crate) is_atomic: bool,
}
