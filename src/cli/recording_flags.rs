//! The flags that say how a `perf` recording or another profile is read.

use clap::Args;
use relace::ConvertOptions;

use super::values::{Switch, on_or_off};

#[derive(Args, Debug)]
pub(super) struct RecordingFlags {
    /// Use only the plain samples of a recording, even if it has branch stacks
    #[arg(long, visible_aliases = ["ba", "nl"], switch = on_or_off)]
    basic_events: Option<bool>,

    /// Accept a profile, or samples of a file of the same name, whose build id is another
    #[arg(long, switch = on_or_off)]
    ignore_build_id: Option<bool>,

    /// Pre-aggregated text is told by its content anyway.
    #[arg(long, hide = true, switch = on_or_off)]
    pa: Option<bool>,
}

impl RecordingFlags {
    pub(super) fn options(&self) -> ConvertOptions {
        let mut options = ConvertOptions::default();
        options.plain_samples = self.basic_events == Some(true);
        options.ignore_build_id = self.ignore_build_id == Some(true);
        options
    }
}
