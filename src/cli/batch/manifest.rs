//! Reads the manifest of a batch: a TOML file that gives flags for each pattern of files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};
use serde::Deserialize;

use crate::cli::text_file;

const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BatchManifest {
    version: Option<u32>,
    #[serde(default)]
    files: Vec<ManifestTable>,
}

/// One `[[files]]` table, as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ManifestTable {
    pattern: String,
    #[serde(default)]
    flags: Vec<String>,
    skip: Option<bool>,
}

/// One `[[files]]` table, with its pattern compiled.
pub(super) struct ManifestRule {
    pub(super) pattern: Pattern,
    pub(super) flags: Vec<String>,
    /// Whether matching files are only copied. The last matching rule that sets this decides.
    pub(super) skip: Option<bool>,
}

pub(super) fn read(path: &Path) -> Result<Vec<ManifestRule>> {
    let text = text_file::read(path)?;
    parse(&text).with_context(|| format!("cannot use the manifest {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<ManifestRule>> {
    let manifest: BatchManifest = toml::from_str(text).map_err(|error| {
        let before = error.span().map_or("", |span| &text[..span.start]);
        let line = before.matches('\n').count() + 1;
        anyhow::anyhow!("line {line}: {}", error.message())
    })?;
    let version = manifest.version.unwrap_or(VERSION);
    ensure!(
        version == VERSION,
        "it has version {version}, and this release reads only version {VERSION}"
    );
    let rule = |table: ManifestTable| {
        let pattern = Pattern::new(table.pattern.strip_prefix("./").unwrap_or(&table.pattern));
        Ok(ManifestRule {
            pattern: pattern.with_context(|| format!("bad pattern {}", table.pattern))?,
            flags: table.flags,
            skip: table.skip,
        })
    };
    manifest.files.into_iter().map(rule).collect()
}

impl ManifestRule {
    /// Whether any of a file's `names` in the tree matches. A pattern without a slash is matched
    /// against the last part of the name alone.
    pub(super) fn matches(&self, names: &[PathBuf]) -> bool {
        let options = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };
        names.iter().any(|path| {
            let name = match self.pattern.as_str().contains('/') {
                true => path.as_os_str(),
                false => path.file_name().unwrap_or_default(),
            };
            self.pattern.matches_with(&name.to_string_lossy(), options)
        })
    }
}
