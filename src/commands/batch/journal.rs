//! The state file of a batch, in version 2: a journal of what has been made in an output tree.
//!
//! It answers two questions about a path. May the file there be replaced? It may if its fingerprint
//! is among the path's *claims*. Must it be made again? Not if the path's [`FinishedOutput`]
//! matches the input and the settings. The file has a header, and then a line of JSON for each
//! fact:
//!
//! ```text
//! {"relace_batch":2,"output":"2f6f7074"}         the top of the output, /opt
//! {"path":"617070","claims":[1234]}              this content is about to become `app`
//! {"path":"617070","made":{"recipe":5678,...}}   `app` is in place, and was made from this
//! ```
//!
//! It is a write-ahead log. A claim is appended before the file is renamed into place, and claims
//! accumulate when the journal is read. So whenever a run is killed, the file on disk, old or new,
//! matches a claim, and the next run does not mistake it for somebody else's. At the start and the
//! end of a run the journal is rewritten with one line for each path.
//!
//! The field names of the serialised types here are the stored format, and must not change.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::fingerprint::{Fingerprint, StatStamp};
use super::old_journal;
use super::report::BatchFile;
use crate::support::files::OutputFile;

const VERSION: u32 = 2;

/// A path from the top of the tree. It is stored in hexadecimal, as it need not be UTF-8.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct JournalPath(pub(super) PathBuf);

impl From<JournalPath> for String {
    fn from(name: JournalPath) -> Self {
        encode(&name.0)
    }
}

impl TryFrom<String> for JournalPath {
    type Error = &'static str;

    /// Paths in the journal may be deleted, so one that leads out of the tree is rejected.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = hex::decode(&text).map_err(|_| "not hexadecimal")?;
        let path = PathBuf::from(OsString::from_vec(bytes));
        let is_inside = (path.components()).all(|it| matches!(it, Component::Normal(_)));
        let name = (is_inside && !text.is_empty()).then_some(Self(path));
        name.ok_or("outside the tree")
    }
}

#[derive(Serialize, Deserialize)]
struct JournalHeader {
    /// The version of the format.
    relace_batch: u32,
    /// The top of the output tree, in hexadecimal.
    output: String,
}

#[derive(Serialize, Deserialize)]
struct JournalLine {
    path: JournalPath,
    #[serde(flatten)]
    record: PathRecord,
}

/// What the journal knows about one path.
#[derive(Clone, Default, Serialize, Deserialize)]
struct PathRecord {
    /// The fingerprints of what a batch has put at the path, or was about to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    claims: Vec<Fingerprint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    made: Option<FinishedOutput>,
}

/// A file that is in place in the output, and what it was made from.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct FinishedOutput {
    /// A hash of all that shapes the output besides the input's bytes: the release of Relace, the
    /// options, the input's rights, the profiles and the debug files.
    pub(super) recipe: u64,
    pub(super) input: StatStamp,
    /// A hash of the input's bytes, if it was rewritten and not copied.
    pub(super) content: Option<u64>,
    pub(super) output: StatStamp,
    /// Its entry in the report, which later runs repeat while it is up to date.
    pub(super) report: BatchFile,
    /// The debug files and links that the rewrite made along with its output.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) companions: Vec<(JournalPath, StatStamp)>,
    /// The names in the input that those companions replace, and that need not be copied for this
    /// binary's sake.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) superseded: Vec<JournalPath>,
}

/// The state file, loaded. Tasks on all threads update it.
pub(super) struct Journal {
    path: PathBuf,
    header: JournalHeader,
    state: Mutex<JournalState>,
}

#[derive(Default)]
struct JournalState {
    records: BTreeMap<PathBuf, PathRecord>,
    /// The state file, open for appending. It is `None` until [`Journal::save`], so a dry run
    /// writes nothing.
    file: Option<File>,
}

impl Journal {
    /// Loads the journal at `path`. One that is missing, or that describes another `output`, counts
    /// as empty.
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
        let header = JournalHeader {
            relace_batch: VERSION,
            output: encode(output),
        };
        let mut lines = text.split(|&byte| byte == b'\n');
        let found: Option<JournalHeader> =
            lines.next().and_then(|it| serde_json::from_slice(it).ok());
        let version = found.as_ref().map_or(VERSION, |it| it.relace_batch);
        ensure!(
            version <= VERSION,
            "{name} has version {version}, and this release reads only up to version {VERSION}"
        );
        let lines = lines.filter(|_| found.as_ref().is_some_and(|it| it.output == header.output));
        let mut records: BTreeMap<PathBuf, PathRecord> = BTreeMap::new();
        if version == VERSION {
            // A kill may have cut the last line short.
            for line in lines.filter_map(|line| serde_json::from_slice::<JournalLine>(line).ok()) {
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
            state: JournalState { records, file }.into(),
        })
    }

    fn state(&self) -> MutexGuard<'_, JournalState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Rewrites the file with one line for each path. From then on, each new fact is appended to
    /// it.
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

    /// All the paths that the journal knows. A folder comes before its files.
    pub(super) fn names(&self) -> Vec<PathBuf> {
        self.state().records.keys().cloned().collect()
    }

    pub(super) fn claims(&self, name: &Path) -> Vec<Fingerprint> {
        let state = self.state();
        let record = state.records.get(name);
        record.map(|it| it.claims.clone()).unwrap_or_default()
    }

    pub(super) fn finished_output(&self, name: &Path) -> Option<FinishedOutput> {
        self.state().records.get(name)?.made.clone()
    }

    /// Records that a file with this `fingerprint` is about to be at `name`, and then runs
    /// `change`, which puts it there. Once that has succeeded, all else that was known of `name` is
    /// dropped.
    pub(super) fn claim(
        &self,
        name: &Path,
        fingerprint: Fingerprint,
        change: impl FnOnce() -> io::Result<()>,
    ) -> Result<()> {
        let record = PathRecord {
            claims: vec![fingerprint],
            made: None,
        };
        self.append(name, record.clone())?;
        change()?;
        self.state().records.insert(name.to_owned(), record);
        Ok(())
    }

    /// Records that the file at `name` is complete.
    pub(super) fn record(&self, name: &Path, made: FinishedOutput) -> Result<()> {
        let record = PathRecord {
            claims: Vec::new(),
            made: Some(made.clone()),
        };
        self.append(name, record)?;
        let mut state = self.state();
        state.records.entry(name.to_owned()).or_default().made = Some(made);
        Ok(())
    }

    /// Drops `name` from memory. The file on disk keeps it until the next [`Self::save`].
    pub(super) fn forget(&self, name: &Path) {
        self.state().records.remove(name);
    }

    fn append(&self, name: &Path, record: PathRecord) -> Result<()> {
        let line = line(name, record)?;
        let mut state = self.state();
        let written = (state.file.as_mut()).map_or(Ok(()), |file| file.write_all(&line));
        written.with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

fn line(name: &Path, record: PathRecord) -> io::Result<Vec<u8>> {
    let path = JournalPath(name.to_owned());
    let mut line = serde_json::to_vec(&JournalLine { path, record })?;
    line.push(b'\n');
    Ok(line)
}

fn encode(path: &Path) -> String {
    hex::encode(path.as_os_str().as_bytes())
}
