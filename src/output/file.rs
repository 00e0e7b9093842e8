//! The file on disk. It appears whole or not at all, and until then an existing one is untouched.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags};
use tempfile::{Builder, TempPath};

use crate::input::MappedFile;

/// Symbolic links followed before giving up, as in Linux.
const LINK_LIMIT: usize = 40;

pub(crate) struct OutputFile {
    file: File,
    /// The file has no name, so that a kill leaves nothing, unless its file system needs one.
    name: Option<TempPath>,
    destination: PathBuf,
}

impl OutputFile {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        Self::open(path).with_context(|| format!("cannot write {}", path.display()))
    }

    fn open(path: &Path) -> Result<Self> {
        let destination = resolve_links(path)?;
        if let Ok(existing) = fs::metadata(&destination) {
            ensure!(existing.is_file(), "it exists and is not a regular file");
        }
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let nameless = rustix::fs::open(folder(&destination), flags, Mode::RUSR | Mode::WUSR)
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
            .prefix(".relace")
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

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    /// The path that the file will have, past any symbolic links.
    pub(crate) fn destination(&self) -> &Path {
        &self.destination
    }

    /// What has been written so far.
    pub(crate) fn contents(&self) -> Result<MappedFile> {
        match &self.name {
            Some(name) => MappedFile::open(name),
            None => MappedFile::open(&descriptor_path(&self.file)),
        }
    }

    /// Puts the finished file in place.
    pub(crate) fn commit(self, mode: u32) -> Result<()> {
        let Self {
            file,
            name,
            destination,
        } = self;
        let finish = || -> io::Result<()> {
            file.set_permissions(Permissions::from_mode(mode))?;
            let link = |name: &Path| {
                Ok(rustix::fs::linkat(
                    CWD,
                    descriptor_path(&file),
                    CWD,
                    name,
                    AtFlags::SYMLINK_FOLLOW,
                )?)
            };
            let name = match name {
                Some(name) => name,
                None => Builder::new()
                    .prefix(".relace")
                    .make_in(folder(&destination), link)?
                    .into_temp_path(),
            };
            Ok(name.persist(&destination)?)
        };
        finish().with_context(|| format!("cannot write {}", destination.display()))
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
