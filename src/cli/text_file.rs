//! Reads the small text files that a command line names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_MEBIBYTES: u64 = 256;

/// The lines of a UTF-8 file, without line ends or a byte order mark.
pub(super) fn lines(path: &Path) -> Result<Vec<String>> {
    let text = read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let lines = text.trim_start_matches('\u{feff}').lines();
    Ok(lines.map(str::to_owned).collect())
}

fn read(path: &Path) -> Result<String> {
    let mut file = File::open(path)?.take((MAX_MEBIBYTES << 20) + 1);
    let mut text = String::new();
    file.read_to_string(&mut text)?;
    ensure!(file.limit() > 0, "it is larger than {MAX_MEBIBYTES} MiB");
    Ok(text)
}
