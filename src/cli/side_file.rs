//! Writes a report or a profile, whole or not at all.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use relace::Report;
use serde::Serialize;
use tempfile::NamedTempFile;

/// As many as Linux follows.
const MAX_SYMLINKS: usize = 40;

/// A place where a file can be written.
pub(super) struct SideFile<'path> {
    /// What the file is, for messages.
    role: &'static str,
    path: &'path Path,
    /// A pipe or a device, which is written to and never replaced.
    stream: Option<File>,
}

impl<'path> SideFile<'path> {
    /// Fails if `path` cannot be written. Leaves no file behind.
    pub(super) fn check(role: &'static str, path: &'path Path) -> Result<Self> {
        let stream = probe(path).with_context(|| cannot_write(role, path))?;
        Ok(Self { role, path, stream })
    }

    pub(super) fn check_given(
        role: &'static str,
        path: Option<&'path Path>,
    ) -> Result<Option<Self>> {
        path.map(|path| Self::check(role, path)).transpose()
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

/// Fails if `path`, the value of `flag`, names one of `files`, each given with what it is.
pub(super) fn refuse_overwriting(
    flag: &str,
    path: &Path,
    files: &[(&str, &PathBuf)],
) -> Result<()> {
    for (role, other) in files {
        let name = path.display();
        ensure!(
            !is_same_file(path, other),
            "{flag} {name} would overwrite {role}"
        );
    }
    Ok(())
}

/// Whether two paths name one file, which need not exist yet.
pub(super) fn is_same_file(first: &Path, second: &Path) -> bool {
    if let (Ok(first), Ok(second)) = (first.metadata(), second.metadata()) {
        return (first.dev(), first.ino()) == (second.dev(), second.ino());
    }
    matches!((resolve(first), resolve(second)), (Ok(first), Ok(second)) if first == second)
}

fn cannot_write(role: &str, path: &Path) -> String {
    format!("cannot write {role} to {}", path.display())
}

fn probe(path: &Path) -> io::Result<Option<File>> {
    match File::options().write(true).open(path) {
        Ok(file) if !file.metadata()?.is_file() => Ok(Some(file)),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => temporary_sibling(&resolve(path)?).map(|_| None),
    }
}

fn replace(path: &Path, content: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let path = resolve(path)?;
    let temporary = temporary_sibling(&path)?;
    if let Ok(existing) = path.metadata() {
        temporary
            .as_file()
            .set_permissions(existing.permissions())?;
    }
    content(temporary.as_file())?;
    temporary.persist(path)?;
    Ok(())
}

fn serialise(value: &impl Serialize, file: &File) -> io::Result<()> {
    let mut writer = BufWriter::new(file);
    serde_json::to_writer_pretty(&mut writer, value)?;
    writeln!(writer)?;
    writer.flush()
}

fn temporary_sibling(path: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(".relace-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(directory_of(path))
}

/// Like `canonicalize`, but the file itself need not exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_SYMLINKS {
        let Ok(target) = fs::read_link(&path) else {
            // `file_name` overlooks a final slash or dot.
            let ends_path = |name: &&OsStr| path.as_os_str().as_bytes().ends_with(name.as_bytes());
            let name = path
                .file_name()
                .filter(ends_path)
                .ok_or(io::ErrorKind::IsADirectory)?;
            return Ok(directory_of(&path).canonicalize()?.join(name));
        };
        path = directory_of(&path).join(target);
    }
    Err(rustix::io::Errno::LOOP.into())
}

fn directory_of(path: &Path) -> &Path {
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}
