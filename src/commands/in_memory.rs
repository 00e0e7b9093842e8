//! A rewrite for callers that hold the input in memory.

use std::fs;

use anyhow::{Context, Result};

use crate::commands::rewrite::rewrite;
use crate::rewrite::config::Options;
use crate::rewrite::report::Report;
use crate::support::error::Error;

/// As [`rewrite`], from bytes to bytes. Both pass through a temporary folder under `TMPDIR`.
///
/// ```
/// let input = std::fs::read("/bin/sh")?;
/// let (output, report) = relace::rewrite_bytes(&input, &relace::Options::default())?;
/// assert!(report.moved.functions > 0 && output.starts_with(b"\x7fELF") && output != input);
/// assert!(relace::rewrite_bytes(b"text", &relace::Options::default()).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn rewrite_bytes(input: &[u8], options: &Options) -> Result<(Vec<u8>, Report), Error> {
    run(input, options).map_err(Error)
}

fn run(input: &[u8], options: &Options) -> Result<(Vec<u8>, Report)> {
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let path = folder.path().join("input");
    fs::write(&path, input).with_context(|| format!("cannot write {}", path.display()))?;
    let report = rewrite(&path, &path, options, &|_| {})?;
    Ok((fs::read(path)?, report))
}
