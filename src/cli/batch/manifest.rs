//! The TOML file that gives flags for each pattern of files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};
use serde::Deserialize;

use crate::cli::text_file;

const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    version: Option<u32>,
    #[serde(default)]
    files: Vec<Table>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    pattern: String,
    #[serde(default)]
    flags: Vec<String>,
    skip: Option<bool>,
}

pub(super) struct Rule {
    pub(super) pattern: Pattern,
    pub(super) flags: Vec<String>,
    pub(super) skip: Option<bool>,
}

pub(super) fn read(path: &Path) -> Result<Vec<Rule>> {
    let text = text_file::read(path)?;
    parse(&text).with_context(|| format!("cannot use the manifest {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<Rule>> {
    let manifest: Manifest = toml::from_str(text).map_err(|error| {
        let before = error.span().map_or("", |span| &text[..span.start]);
        let line = before.matches('\n').count() + 1;
        anyhow::anyhow!("line {line}: {}", error.message())
    })?;
    let version = manifest.version.unwrap_or(VERSION);
    ensure!(
        version == VERSION,
        "it has version {version}, and this release reads only version {VERSION}"
    );
    let rule = |table: Table| {
        let pattern = Pattern::new(table.pattern.strip_prefix("./").unwrap_or(&table.pattern));
        Ok(Rule {
            pattern: pattern.with_context(|| format!("bad pattern {}", table.pattern))?,
            flags: table.flags,
            skip: table.skip,
        })
    };
    manifest.files.into_iter().map(rule).collect()
}

impl Rule {
    /// A pattern without a slash stands for a file's own name, in any folder.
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
