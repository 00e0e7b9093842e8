//! Rules about the source tree.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

fn files_naming(word: &str, path: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            found.extend(files_naming(word, &entry?.path())?);
        }
    } else if fs::read_to_string(path)?.contains(word) {
        found.push(path.to_owned());
    }
    Ok(found)
}

#[test]
fn only_the_x86_module_names_the_decoder() -> Result<()> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let users = files_naming("iced_x86", &source)?;
    assert!(!users.is_empty(), "the decoder has another name now");
    for user in users {
        assert!(user.starts_with(source.join("x86")), "{}", user.display());
    }
    Ok(())
}
