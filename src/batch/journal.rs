//! What earlier runs made. A line of JSON is appended for each finished file, so a kill loses none.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::report::BatchFile;
use crate::output::OutputFile;

const VERSION: u32 = 1;

/// Paths are in hexadecimal, as they need not be Unicode.
#[derive(PartialEq, Serialize, Deserialize)]
struct Header {
    relace_batch: u32,
    output: String,
}

#[derive(Serialize, Deserialize)]
struct Line {
    path: String,
    made: Option<Made>,
}

/// A finished output, and hashes of all that it was made from.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Made {
    /// The release, the flags and the profiles.
    pub(super) recipe: u64,
    pub(super) input: Stamp,
    /// The content of an input that was rewritten.
    pub(super) content: Option<u64>,
    pub(super) output: Stamp,
    pub(super) report: BatchFile,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) companions: Vec<Companion>,
}

/// A file or folder that a rewrite made beside its output, and that the input does not have.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Companion(String);

impl Companion {
    pub(super) fn new(name: &Path) -> Self {
        Self(encode(name))
    }
}

impl Made {
    /// A folder comes after its files.
    pub(super) fn companions(&self) -> impl Iterator<Item = PathBuf> {
        self.companions.iter().filter_map(|it| decode(&it.0))
    }
}

/// Changes whenever a file does.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp([i64; 7]);

impl Stamp {
    pub(super) fn of_input(file: &Metadata) -> Self {
        let mut stamp = Self::of_output(file);
        stamp.0[5..].copy_from_slice(&[file.ctime(), file.ctime_nsec()]);
        stamp
    }

    /// Leaves out the time of the last status change, which a new hard link moves.
    pub(super) fn of_output(file: &Metadata) -> Self {
        let (inode, size, mode) = (file.ino() as i64, file.len() as i64, file.mode().into());
        Self([inode, size, mode, file.mtime(), file.mtime_nsec(), 0, 0])
    }
}

pub(super) struct Journal {
    path: PathBuf,
    header: Header,
    /// Every path that an earlier run set out to make.
    pub(super) earlier: HashMap<PathBuf, Option<Made>>,
    file: Option<Mutex<File>>,
}

impl Journal {
    /// A journal of another version, or of another `output`, counts as empty.
    pub(super) fn read(path: PathBuf, output: &Path) -> Result<Self> {
        let name = path.display();
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            text => text.with_context(|| format!("cannot read {name}"))?,
        };
        ensure!(
            text.is_empty() || text.starts_with(b"{\"relace_batch\":"),
            "{name} is not the state of a batch; remove it, or name another file with --state"
        );
        let header = Header {
            relace_batch: VERSION,
            output: encode(output),
        };
        let mut lines = text.split(|&byte| byte == b'\n');
        let found = lines.next().and_then(|it| serde_json::from_slice(it).ok());
        let lines = lines.filter(|_| found.as_ref() == Some(&header));
        // A kill may have cut the last line short.
        let lines = lines.filter_map(|line| serde_json::from_slice::<Line>(line).ok());
        let earlier = lines.filter_map(|line| Some((decode(&line.path)?, line.made)));
        Ok(Self {
            earlier: earlier.collect(),
            path,
            header,
            file: None,
        })
    }

    /// Writes the journal afresh, with the `paths` that this run may make.
    pub(super) fn begin<'a>(&mut self, paths: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
        let mut text = serde_json::to_vec(&self.header)?;
        text.push(b'\n');
        for path in paths {
            text.extend(line(path, self.earlier.get(path).cloned().flatten())?);
        }
        let draft = OutputFile::create(&self.path)
            .context("cannot keep the state of the batch; name another file with --state")?;
        draft.write_at(0, &text)?;
        draft.commit(0o644)?;
        self.file = Some(File::options().append(true).open(&self.path)?.into());
        Ok(())
    }

    pub(super) fn record(&self, path: &Path, made: Made) -> Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let line = line(path, Some(made))?;
        let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
        (file.write_all(&line)).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn line(path: &Path, made: Option<Made>) -> io::Result<Vec<u8>> {
    let path = encode(path);
    let mut line = serde_json::to_vec(&Line { path, made })?;
    line.push(b'\n');
    Ok(line)
}

fn encode(path: &Path) -> String {
    hex::encode(path.as_os_str().as_bytes())
}

/// Paths from here get removed, so none may lead out of the tree.
fn decode(text: &str) -> Option<PathBuf> {
    let path = PathBuf::from(OsString::from_vec(hex::decode(text).ok()?));
    let is_inside = (path.components()).all(|it| matches!(it, Component::Normal(_)));
    (is_inside && !text.is_empty()).then_some(path)
}
