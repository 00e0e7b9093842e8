//! What batches have made in an output tree: the state file, version 2.
//!
//! It has a line of JSON for each fact. A file is claimed before it is put in place and described
//! afterwards, each by an appended line, so a kill leaves no file that the next run would not know.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::fingerprint::{Fingerprint, Stamp};
use super::old_journal;
use super::report::BatchFile;
use crate::support::files::OutputFile;

const VERSION: u32 = 2;

/// A path from the top of the tree. It is stored in hexadecimal, as it need not be Unicode.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct Name(pub(super) PathBuf);

impl From<Name> for String {
    fn from(name: Name) -> Self {
        encode(&name.0)
    }
}

impl TryFrom<String> for Name {
    type Error = &'static str;

    /// Paths from here get removed, so none may lead out of the tree.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = hex::decode(&text).map_err(|_| "not hexadecimal")?;
        let path = PathBuf::from(OsString::from_vec(bytes));
        let is_inside = (path.components()).all(|it| matches!(it, Component::Normal(_)));
        let name = (is_inside && !text.is_empty()).then_some(Self(path));
        name.ok_or("outside the tree")
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    relace_batch: u32,
    output: String,
}

#[derive(Serialize, Deserialize)]
struct Line {
    path: Name,
    #[serde(flatten)]
    record: Record,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Record {
    /// What a batch has put at the path, or was about to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    claims: Vec<Fingerprint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    made: Option<Made>,
}

/// A finished output, and hashes of all that it was made from.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Made {
    /// The release, the flags, the profiles and the debug files.
    pub(super) recipe: u64,
    pub(super) input: Stamp,
    /// The content of an input that was rewritten.
    pub(super) content: Option<u64>,
    pub(super) output: Stamp,
    pub(super) report: BatchFile,
    /// The debug files and links that the rewrite made along with its output.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) companions: Vec<(Name, Stamp)>,
    /// The files of the input that those stand for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) superseded: Vec<Name>,
}

pub(super) struct Journal {
    path: PathBuf,
    header: Header,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    records: BTreeMap<PathBuf, Record>,
    /// Unset until [`Journal::save`], and so throughout a dry run.
    file: Option<File>,
}

impl Journal {
    /// A journal of another `output` counts as empty.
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
        let found: Option<Header> = lines.next().and_then(|it| serde_json::from_slice(it).ok());
        let version = found.as_ref().map_or(VERSION, |it| it.relace_batch);
        ensure!(
            version <= VERSION,
            "{name} has version {version}, and this release reads only up to version {VERSION}"
        );
        let lines = lines.filter(|_| found.as_ref().is_some_and(|it| it.output == header.output));
        let mut records: BTreeMap<PathBuf, Record> = BTreeMap::new();
        if version == VERSION {
            // A kill may have cut the last line short.
            for line in lines.filter_map(|line| serde_json::from_slice::<Line>(line).ok()) {
                let record = records.entry(line.path.0).or_default();
                record.claims.extend(line.record.claims);
                record.made = line.record.made.or(record.made.take());
            }
        } else {
            for (name, claim) in old_journal::claims(lines, output) {
                records.entry(name).or_default().claims = vec![claim];
            }
        }
        let file = None;
        Ok(Self {
            path,
            header,
            state: State { records, file }.into(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes the journal afresh. From then on, what is recorded goes to the file too.
    pub(super) fn save(&self) -> Result<()> {
        let mut state = self.state();
        let mut text = serde_json::to_vec(&self.header)?;
        text.push(b'\n');
        for (name, record) in &state.records {
            text.extend(line(name, record.clone())?);
        }
        let draft = OutputFile::create(&self.path)
            .context("cannot keep the state of the batch; name another file with --state")?;
        draft.write_at(0, &text).with_context(|| self.failure())?;
        // It holds the names and hashes of files that others may not be allowed to see.
        draft.commit(0o600)?;
        state.file = Some(File::options().append(true).open(&self.path)?);
        Ok(())
    }

    /// All paths that it knows. A folder comes before its files.
    pub(super) fn names(&self) -> Vec<PathBuf> {
        self.state().records.keys().cloned().collect()
    }

    pub(super) fn claims(&self, name: &Path) -> Vec<Fingerprint> {
        let state = self.state();
        let record = state.records.get(name);
        record.map(|it| it.claims.clone()).unwrap_or_default()
    }

    pub(super) fn made(&self, name: &Path) -> Option<Made> {
        self.state().records.get(name)?.made.clone()
    }

    /// Records that `change` leaves a file with this `fingerprint` at `name`, and then makes it.
    pub(super) fn claim(
        &self,
        name: &Path,
        fingerprint: Fingerprint,
        change: impl FnOnce() -> io::Result<()>,
    ) -> Result<()> {
        let record = Record {
            claims: vec![fingerprint],
            made: None,
        };
        self.append(name, record.clone())?;
        change()?;
        self.state().records.insert(name.to_owned(), record);
        Ok(())
    }

    pub(super) fn record(&self, name: &Path, made: Made) -> Result<()> {
        let record = Record {
            claims: Vec::new(),
            made: Some(made.clone()),
        };
        self.append(name, record)?;
        let mut state = self.state();
        state.records.entry(name.to_owned()).or_default().made = Some(made);
        Ok(())
    }

    pub(super) fn forget(&self, name: &Path) {
        self.state().records.remove(name);
    }

    fn append(&self, name: &Path, record: Record) -> Result<()> {
        let line = line(name, record)?;
        let mut state = self.state();
        let written = (state.file.as_mut()).map_or(Ok(()), |file| file.write_all(&line));
        written.with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

fn line(name: &Path, record: Record) -> io::Result<Vec<u8>> {
    let path = Name(name.to_owned());
    let mut line = serde_json::to_vec(&Line { path, record })?;
    line.push(b'\n');
    Ok(line)
}

fn encode(path: &Path) -> String {
    hex::encode(path.as_os_str().as_bytes())
}
