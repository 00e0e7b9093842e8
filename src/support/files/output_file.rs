//! An output file that appears whole or not at all. Until it does, an existing file is untouched.
//!
//! The bytes go to a nameless file (`O_TMPFILE`) in the destination's folder, so a killed run
//! leaves nothing behind. When the file is finished it gets its owner and permissions, is linked
//! under a temporary name, and is renamed over the destination. Where nameless files are not
//! available, it has the temporary name from the start.
//!
//! Writing to `/dev/null` is a *trial run*: the file, and anything that goes beside it, is written
//! to a temporary folder and thrown away.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use relace_linker::InputFile;
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, linkat, makedev};
use tempfile::{Builder, TempDir, TempPath};
use xxhash_rust::xxh3::xxh3_64;

use super::access::{Access, Recipient};

/// Symbolic links followed before giving up, as in Linux.
const LINK_LIMIT: usize = 40;
/// The longest file name, in bytes, that Linux's file systems allow.
const LONGEST_NAME: usize = 255;
/// The start of a temporary name, to which six random characters are added. `relace batch` removes
/// such files if a killed run left them, so the prefix is one that nobody else would choose.
pub(crate) const DRAFT_PREFIX: &str = ".relace-draft-";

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
    /// The temporary name, if the file could not be created without one.
    name: Option<TempPath>,
    destination: PathBuf,
    /// The access that the file is given when it is finished. With `None`, it keeps what the umask
    /// and its folder gave it.
    access: Option<Access>,
    /// In a trial run, the folder that holds the destination and all that is written beside it.
    trial: Option<TempDir>,
}

impl OutputFile {
    /// Starts a file for `path`, or for where that leads if it is a symbolic link. It gets the
    /// owner, permissions and attributes of the file that is there, or else those of any new one.
    /// If `path` is `/dev/null`, the file is written and thrown away.
    pub fn new(path: &Path) -> io::Result<Self> {
        let existing = Access::of_file(path)?.map(Access::for_new_content);
        Self::open(path, existing, 0o666)
    }

    /// Whether `path` is a device that discards what it is given, as `/dev/null` and `/dev/zero` do.
    pub fn is_discarded(path: &Path) -> bool {
        let discards = |it: Metadata| {
            it.file_type().is_char_device() && [makedev(1, 3), makedev(1, 5)].contains(&it.rdev())
        };
        fs::metadata(path).is_ok_and(discards)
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

    /// As [`Self::new`], with an error that names the file.
    pub(crate) fn create(path: &Path) -> Result<Self> {
        Self::new(path).with_context(|| cannot_write(path))
    }

    /// Starts a file that succeeds `original`, and gets that file's owner, permissions and
    /// attributes.
    pub(crate) fn succeeding(path: &Path, original: &Path) -> Result<Self> {
        let access = access_of(original)?.map(Access::for_new_content);
        // An original that comes through a pipe has no access to copy, and is most likely a
        // program.
        Self::open(path, access, 0o777).with_context(|| cannot_write(path))
    }

    /// Starts a file that reveals something about `subject`, such as its address map. It gives only
    /// rights that both `subject` and a file from [`Self::new`] would give.
    pub(crate) fn describing(path: &Path, subject: &Path) -> Result<Self> {
        let usual = Self::create(path)?;
        let Some(access) = access_of(subject)? else {
            return Ok(usual);
        };
        let mode = fs::metadata(path)
            .or_else(|_| usual.file.metadata())?
            .mode();
        Self::open(path, Some(access.for_description(mode)), 0).with_context(|| cannot_write(path))
    }

    /// Creates the temporary file. It is private if `access` will be applied later, and otherwise
    /// has `usual_mode` less the umask.
    fn open(path: &Path, access: Option<Access>, usual_mode: u32) -> io::Result<Self> {
        let mode = access.as_ref().map_or(usual_mode, |_| 0o600);
        let trial = Self::is_discarded(path)
            .then(tempfile::tempdir)
            .transpose()?;
        let destination = match &trial {
            Some(folder) => folder.path().join("trial"),
            None => resolve_links(path)?,
        };
        if fs::metadata(&destination).is_ok_and(|existing| !existing.is_file()) {
            return Err(io::Error::other("it exists and is not a regular file"));
        }
        // `file_name` overlooks a final slash or dot, either of which names a folder.
        let name = destination.file_name().map(OsStrExt::as_bytes);
        if !name.is_some_and(|name| destination.as_os_str().as_bytes().ends_with(name)) {
            return Err(ErrorKind::IsADirectory.into());
        }
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let nameless = rustix::fs::open(folder(&destination), flags, Mode::from(mode))
            .ok()
            .map(File::from);
        // A nameless file can be linked into place only through `/proc`, which may not be mounted.
        let (file, name) = match nameless.filter(|file| descriptor_path(file).exists()) {
            Some(file) => (file, None),
            None => {
                let (file, name) = Builder::new()
                    .prefix(DRAFT_PREFIX)
                    .permissions(Permissions::from_mode(mode))
                    .tempfile_in(folder(&destination))?
                    .into_parts();
                (file, Some(name))
            }
        };
        Ok(Self {
            file,
            name,
            destination,
            access,
            trial,
        })
    }

    /// Leaves out the setuid and setgid bits and the capabilities. Returns whether there were any.
    pub(crate) fn drop_privileges(&mut self) -> bool {
        let had_any = self.access.as_ref().is_some_and(Access::has_privileges);
        self.access = self.access.take().map(Access::without_privileges);
        had_any
    }

    /// Allocates the disk blocks of `part`, and sets the file's length to its end. Doing so finds a
    /// full disk early, and spares ext4 a flush at the rename.
    pub(crate) fn reserve(&self, part: std::ops::Range<u64>) -> io::Result<()> {
        match rustix::fs::fallocate(
            &self.file,
            FallocateFlags::empty(),
            part.start,
            part.end - part.start,
        ) {
            Err(error @ (rustix::io::Errno::NOSPC | rustix::io::Errno::DQUOT)) => Err(error.into()),
            _ => self.file.set_len(part.end),
        }
    }

    pub(crate) fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// The open file, to write the content to.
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
    pub fn persist(mut self) -> io::Result<()> {
        self.give_access()?;
        self.rename()
    }

    /// Puts the finished file in place, and returns warnings about the access that could not be
    /// kept. Files that go beside it must be placed before `self` is dropped, because dropping it
    /// removes the folder of a trial run.
    pub(crate) fn place(&mut self) -> Result<Vec<String>> {
        let placed = self.give_access();
        let placed = placed.and_then(|warnings| self.rename().map(|()| warnings));
        placed.with_context(|| cannot_write(&self.destination))
    }

    /// Puts a finished side file in place, with no rights beyond those in `mode`.
    pub(crate) fn commit(mut self, mode: u32) -> Result<()> {
        match &mut self.access {
            Some(access) => access.limit_to(mode),
            None => {
                let mode = Permissions::from_mode(self.mode()? & mode);
                (self.file.set_permissions(mode))
                    .with_context(|| cannot_write(&self.destination))?;
            }
        }
        self.place().map(drop)
    }

    /// The permissions that the file has now.
    pub(crate) fn mode(&self) -> io::Result<u32> {
        Ok(self.file.metadata()?.mode() & 0o777)
    }

    /// Applies the access that was chosen at the start, and returns warnings.
    fn give_access(&self) -> io::Result<Vec<String>> {
        let Some(access) = self.access.as_ref().filter(|_| self.trial.is_none()) else {
            return Ok(Vec::new());
        };
        let mut warnings = access.give_to(Recipient::Open(&self.file))?;
        let is_owners = |file: Metadata| file.uid() == access.owner();
        if self.destination.metadata().is_ok_and(is_owners) && !is_owners(self.file.metadata()?) {
            warnings.push(format!(
                "{} now belongs to you, as only root may give a file away",
                self.destination.display()
            ));
        }
        Ok(warnings)
    }

    fn rename(&mut self) -> io::Result<()> {
        let source = descriptor_path(&self.file);
        let link = |name: &Path| Ok(linkat(CWD, &source, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        let name = match self.name.take() {
            Some(name) => name,
            None => Builder::new()
                .prefix(DRAFT_PREFIX)
                .make_in(folder(&self.destination), link)?
                .into_temp_path(),
        };
        Ok(name.persist(&self.destination)?)
    }
}

/// Returns `PATH.EXTENSION`. If that name would be too long, a hash replaces the end of `path`.
pub(crate) fn with_extension(path: &Path, extension: &str) -> PathBuf {
    shortened(path, 1 + extension.len()).with_added_extension(extension)
}

/// Returns `path` with a file name to which `spare` bytes can be added. If the name has to be cut
/// for that, a hash of the whole name keeps it unique.
pub(crate) fn shortened(path: &Path, spare: usize) -> PathBuf {
    let name = path.file_name().unwrap_or_default().as_bytes();
    if name.len() + spare <= LONGEST_NAME {
        return path.to_owned();
    }
    let hash = format!("-{:016x}", xxh3_64(name));
    let kept = LONGEST_NAME - spare - hash.len();
    let kept = str::from_utf8(name).map_or(kept, |text| text.floor_char_boundary(kept));
    path.with_file_name(OsStr::from_bytes(
        &[&name[..kept], hash.as_bytes()].concat(),
    ))
}

fn access_of(path: &Path) -> Result<Option<Access>> {
    Access::of_file(path)
        .with_context(|| format!("cannot read the permissions of {}", path.display()))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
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
