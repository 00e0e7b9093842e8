//! The public [`Profile`] type, and the command that adds several profiles up into one.

use std::io::{self, Write};
use std::path::Path;

use crate::profile;
use crate::support::error::Error;

/// Counts of branches, or plain samples, that name code by symbol and offset.
#[derive(Debug)]
pub struct Profile(pub(crate) profile::NamedProfile);

impl Profile {
    /// Writes the counts as fdata, which llvm-bolt reads too.
    pub fn write_fdata(&self, output: impl Write) -> io::Result<()> {
        self.0.write_fdata(output)
    }
}

/// Adds up counter files, fdata and YAML. A folder stands for every file below it.
///
/// Plain samples do not merge with branches, nor one build with another.
///
/// ```no_run
/// relace::merge(&["monday.fdata", "tuesday/"])?.write_fdata(std::io::stdout())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn merge(profiles: &[impl AsRef<Path>]) -> Result<Profile, Error> {
    profile::read_all(profiles).map(Profile).map_err(Error)
}
