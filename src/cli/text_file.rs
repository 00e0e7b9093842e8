//! Reads the small text files that a command line names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_MEBIBYTES: u64 = 256;

/// Returns the text of a UTF-8 file, with CRLF turned into LF and any byte order mark removed.
pub(super) fn read(path: &Path) -> Result<String> {
    let text = contents(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

fn contents(path: &Path) -> Result<String> {
    let mut file = File::open(path)?.take((MAX_MEBIBYTES << 20) + 1);
    let mut text = String::new();
    file.read_to_string(&mut text)?;
    ensure!(file.limit() > 0, "it is larger than {MAX_MEBIBYTES} MiB");
    Ok(text)
}
