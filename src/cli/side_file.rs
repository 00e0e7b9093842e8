//! Writes a secondary output, such as a report or a profile, whole or not at all.
//!
//! The path is checked before the work starts, so that a mistake in it does not waste a long run.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use relace::{OutputFile, Report};
use serde::Serialize;

/// A path that has been found to be writable.
pub(super) struct SideFile<'path> {
    /// What the file is, for messages.
    role: &'static str,
    path: &'path Path,
    /// Set if the path is a pipe or a device, which is written to and never replaced.
    stream: Option<File>,
}

impl<'path> SideFile<'path> {
    /// Fails if `path` cannot be written. Leaves no file behind.
    pub(super) fn check(role: &'static str, path: &'path Path) -> Result<Self> {
        let stream = probe(path).with_context(|| cannot_write(role, path))?;
        Ok(Self { role, path, stream })
    }

    /// As [`Self::check`], for the value of an optional flag.
    pub(super) fn check_given(
        role: &'static str,
        path: Option<&'path Path>,
    ) -> Result<Option<Self>> {
        path.map(|path| Self::check(role, path)).transpose()
    }

    /// As [`Self::check_given`], for a report that has no form but JSON.
    pub(super) fn check_json(
        role: &'static str,
        path: Option<&'path Path>,
    ) -> Result<Option<Self>> {
        let file = Self::check_given(role, path)?;
        ensure!(
            !file.as_ref().is_some_and(Self::is_html),
            "this command writes {role} as JSON, not as a web page"
        );
        Ok(file)
    }

    pub(super) fn write(self, content: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let written = match &self.stream {
            Some(stream) => content(stream),
            None => replace(self.path, content),
        };
        written.with_context(|| cannot_write(self.role, self.path))
    }

    /// Whether its name asks for a web page.
    pub(super) fn is_html(&self) -> bool {
        let extension = self.path.extension().unwrap_or_default();
        extension.eq_ignore_ascii_case("html") || extension.eq_ignore_ascii_case("htm")
    }

    /// Writes the report of a rewrite of `input`, as JSON or as a web page.
    pub(super) fn write_report(self, report: &Report, input: &Path) -> Result<()> {
        let title = input.file_name().unwrap_or_default().to_string_lossy();
        match self.is_html() {
            true => self.write(|file| report.write_html(&title, file)),
            false => self.write_json(report),
        }
    }

    pub(super) fn write_json(self, value: &impl Serialize) -> Result<()> {
        self.write(|file| serialise(value, file))
    }
}

fn cannot_write(role: &str, path: &Path) -> String {
    format!("cannot write {role} to {}", path.display())
}

/// Tests whether `path` can be written. Returns the open file if it is not a regular one.
fn probe(path: &Path) -> io::Result<Option<File>> {
    match File::options().write(true).open(path) {
        Ok(file) if !file.metadata()?.is_file() => Ok(Some(file)),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => OutputFile::new(path).map(|_| None),
    }
}

fn replace(path: &Path, content: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let output = OutputFile::new(path)?;
    content(output.file())?;
    output.persist()
}

fn serialise(value: &impl Serialize, file: &File) -> io::Result<()> {
    let mut writer = BufWriter::new(file);
    serde_json::to_writer_pretty(&mut writer, value)?;
    writeln!(writer)?;
    writer.flush()
}
