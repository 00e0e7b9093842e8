//! Keeps a run from writing over a file that it reads, or that it writes for another purpose.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use relace::OutputFile;

/// The files named so far, each with its role for messages, such as "the input". An output is
/// checked only against the files that were added before it, so the order of calls decides what it
/// may replace.
#[derive(Clone, Default)]
pub(super) struct RunFiles<'a>(Vec<(&'static str, &'a PathBuf)>);

impl<'a> RunFiles<'a> {
    pub(super) fn reads(
        &mut self,
        role: &'static str,
        paths: impl IntoIterator<Item = &'a PathBuf>,
    ) {
        self.0.extend(paths.into_iter().map(|path| (role, path)));
    }

    /// Fails if one of `paths`, the values of `flag`, is among the files named so far.
    pub(super) fn writes(
        &mut self,
        flag: &str,
        role: &'static str,
        paths: impl IntoIterator<Item = &'a PathBuf>,
    ) -> Result<()> {
        for path in paths.into_iter().filter(|it| !OutputFile::is_discarded(it)) {
            if let Some((other, _)) = self.0.iter().find(|it| is_same_file(path, it.1)) {
                bail!("{flag} {} would overwrite {other}", path.display());
            }
            self.0.push((role, path));
        }
        Ok(())
    }
}

/// Whether two paths name the same file, even as hard links. The file need not exist yet.
pub(super) fn is_same_file(first: &Path, second: &Path) -> bool {
    match (first.metadata(), second.metadata()) {
        (Ok(first), Ok(second)) => (first.dev(), first.ino()) == (second.dev(), second.ino()),
        _ => OutputFile::would_replace(first, second),
    }
}
