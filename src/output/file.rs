//! The file on disk. It appears whole or not at all, and until then an existing one is untouched.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use relace_linker::InputFile;
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, linkat};
use tempfile::{Builder, TempPath};

/// Symbolic links followed before giving up, as in Linux.
const LINK_LIMIT: usize = 40;
/// A file has such a name, with six more letters, until it is renamed.
pub(crate) const DRAFT_PREFIX: &str = ".relace";

/// A file that is being written. It takes the place of an existing one only once it is whole.
///
/// ```no_run
/// let sum = relace::merge(&["profiles"])?;
/// let output = relace::OutputFile::new("app.fdata".as_ref())?;
/// sum.write_fdata(output.file())?;
/// output.persist()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct OutputFile {
    file: File,
    /// The file has no name, so that a kill leaves nothing, unless its file system needs one.
    name: Option<TempPath>,
    destination: PathBuf,
}

impl OutputFile {
    /// Starts a file for `path`, or for where that leads if it is a symbolic link. It gets the
    /// permissions of the file that is there, or else those of any new one.
    pub fn new(path: &Path) -> io::Result<Self> {
        let output = Self::open(path, 0o666)?;
        if let Ok(existing) = output.destination.metadata() {
            output.file.set_permissions(existing.permissions())?;
        }
        Ok(output)
    }

    /// Whether a file that is written to `path` would take the name by which `other` is reached.
    /// Neither need exist.
    pub fn would_replace(path: &Path, other: &Path) -> bool {
        let place = |path| {
            let path = resolve_links(path).ok()?;
            Some(folder(&path).canonicalize().ok()?.join(path.file_name()?))
        };
        place(path).is_some_and(|it| Some(it) == place(other))
    }

    /// Starts a file that is private until [`commit`](Self::commit) gives it a mode.
    pub(crate) fn create(path: &Path) -> Result<Self> {
        Self::open(path, 0o600).with_context(|| format!("cannot write {}", path.display()))
    }

    fn open(path: &Path, mode: u32) -> io::Result<Self> {
        let destination = resolve_links(path)?;
        if fs::metadata(&destination).is_ok_and(|existing| !existing.is_file()) {
            return Err(io::Error::other("it exists and is not a regular file"));
        }
        // `file_name` overlooks a final slash or dot.
        let name = destination.file_name().map(OsStrExt::as_bytes);
        if !name.is_some_and(|name| destination.as_os_str().as_bytes().ends_with(name)) {
            return Err(ErrorKind::IsADirectory.into());
        }
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let nameless = rustix::fs::open(folder(&destination), flags, Mode::from(mode))
            .ok()
            .map(File::from);
        if let Some(file) = nameless.filter(|file| descriptor_path(file).exists()) {
            return Ok(Self {
                file,
                name: None,
                destination,
            });
        }
        let (file, name) = Builder::new()
            .prefix(DRAFT_PREFIX)
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(folder(&destination))?
            .into_parts();
        Ok(Self {
            file,
            name: Some(name),
            destination,
        })
    }

    /// Reserving the blocks finds a full disk early, and spares ext4 a flush at the rename.
    pub(crate) fn reserve(&self, size: u64) -> io::Result<()> {
        match rustix::fs::fallocate(&self.file, FallocateFlags::empty(), 0, size) {
            Err(error @ (rustix::io::Errno::NOSPC | rustix::io::Errno::DQUOT)) => Err(error.into()),
            _ => self.file.set_len(size),
        }
    }

    pub(crate) fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// Where the bytes go.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The path that the file will have, past any symbolic links.
    pub(crate) fn destination(&self) -> &Path {
        &self.destination
    }

    /// What has been written so far.
    pub(crate) fn contents(&self) -> Result<InputFile> {
        Ok(match &self.name {
            Some(name) => InputFile::open(name)?,
            None => InputFile::open(descriptor_path(&self.file))?,
        })
    }

    /// Puts the finished file in place.
    pub fn persist(self) -> io::Result<()> {
        let source = descriptor_path(&self.file);
        let link = |name: &Path| Ok(linkat(CWD, &source, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        let name = match self.name {
            Some(name) => name,
            None => Builder::new()
                .prefix(DRAFT_PREFIX)
                .make_in(folder(&self.destination), link)?
                .into_temp_path(),
        };
        Ok(name.persist(&self.destination)?)
    }

    /// Gives the finished file its `mode`, and puts it in place.
    pub(crate) fn commit(self, mode: u32) -> Result<()> {
        let failure = format!("cannot write {}", self.destination.display());
        let changed = self.file.set_permissions(Permissions::from_mode(mode));
        changed.and_then(|()| self.persist()).context(failure)
    }
}

pub(crate) const PRIVILEGES_DROPPED: &str =
    "dropped the input's setuid or setgid bits or capabilities; set them again if they are needed";

/// The input's permissions. The output belongs to whoever runs us, so it gets no privileges.
pub(crate) fn permissions_for(input: &Path, warnings: &mut Vec<String>) -> u32 {
    let metadata = fs::metadata(input)
        .ok()
        .filter(|metadata| metadata.is_file());
    let mode = metadata.map_or(0o755, |metadata| metadata.permissions().mode());
    let has_capabilities =
        rustix::fs::getxattr(input, "security.capability", &mut [0u8; 0]).is_ok();
    if mode & 0o6000 != 0 || has_capabilities {
        warnings.push(PRIVILEGES_DROPPED.into());
    }
    mode & 0o777
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn folder(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// The file that `path` leads to, which need not exist yet.
fn resolve_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..LINK_LIMIT {
        match fs::read_link(&path) {
            Ok(target) => path = folder(&path).join(target),
            Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::NotFound) => {
                return Ok(path);
            }
            Err(error) => return Err(error),
        }
    }
    Err(rustix::io::Errno::LOOP.into())
}
