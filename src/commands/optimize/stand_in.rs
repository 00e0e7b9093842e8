//! Makes the user's command run a copy of the binary, while the binary itself stays untouched.
//!
//! Running `/tmp/xyz/app` in place of `/opt/app/bin/app` would not do. Programs find, write and
//! rename files by paths such as `$ORIGIN/../lib`, and act on their own name. There are two ways to
//! keep all that working:
//!
//! 1. The copy is bind-mounted over the original, in a mount namespace that only the command sees.
//!    It then has the original's very path. A user who may not mount needs a user namespace too, in
//!    which setuid programs such as `sudo` have no effect.
//! 2. Where no namespace can be used, the copy lies in a [`FolderMirror`]: a temporary tree of
//!    symbolic links to everything around the original.
//!
//! The way is chosen once. Every later run uses the same path, whether it tests the instrumented
//! copy, a candidate or the original's own bytes, so a program that prints its path prints the same
//! each time.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use object::elf::{DT_SONAME, DT_STRTAB};

use super::mirror::FolderMirror;
use super::scratch::ScratchFolder;
use super::system::PrivateMount;
use crate::binary::Elf;
use crate::support::files::OutputFile;

/// Programs that run a command as another user, which they cannot do in a user namespace.
const USER_CHANGERS: [&str; 4] = ["sudo", "su", "doas", "pkexec"];

/// How the copy takes the original's place.
enum StandInMethod {
    Mount(PrivateMount),
    Mirror(FolderMirror),
}

/// The place where one file after another stands in for the binary.
pub(super) struct BinaryStandIn {
    /// The real binary, as an absolute path without symbolic links.
    pub(super) original: PathBuf,
    method: StandInMethod,
    /// Where the file that stands in is written.
    copy: PathBuf,
    /// The path by which the command reaches the copy. It ends in the file name that the user gave,
    /// which may be that of a symbolic link.
    pub(super) path: PathBuf,
    pub(super) is_library: bool,
}

impl BinaryStandIn {
    /// Chooses between a mount and a mirror for `binary`, whose parsed content is `file`.
    pub(super) fn new(
        binary: &Path,
        file: &Elf,
        command: &[&OsStr],
        allows_namespace: bool,
        scratch: &ScratchFolder,
    ) -> Result<Self> {
        let original = binary.canonicalize();
        let original = original.with_context(|| format!("cannot find {}", binary.display()))?;
        let name = binary.file_name().unwrap_or_default();
        let soname = soname(file);
        let names: Vec<&OsStr> = [name].into_iter().chain(soname).collect();
        let leads_to_original = |name: &&OsStr| {
            (original.with_file_name(name).canonicalize()).is_ok_and(|it| it == original)
        };
        let copy = scratch.private("stand-in");
        File::create(&copy).with_context(|| format!("cannot write {}", copy.display()))?;
        let mount = || {
            // A user namespace maps only our own user, so it will not do if the command may switch
            // to another. Root may well start a daemon that does.
            let stays_one_user = !rustix::process::geteuid().is_root() && !changes_user(command);
            PrivateMount::new(&copy, &original, false)
                .or_else(|| stays_one_user.then(|| PrivateMount::new(&copy, &original, true))?)
        };
        // A mount only replaces the file. If the given name or the soname does not lead to it from
        // its own folder, only a mirror can add that name.
        let may_mount = allows_namespace && names.iter().all(leads_to_original);
        let (copy, method) = match may_mount.then(mount).flatten() {
            Some(mount) => (copy, StandInMethod::Mount(mount)),
            None => {
                let mirror = FolderMirror::new(&original, &names, scratch);
                let mirror = mirror.context("cannot make a temporary folder")?;
                (mirror.copy(), StandInMethod::Mirror(mirror))
            }
        };
        let path = match method {
            StandInMethod::Mount(_) => original.with_file_name(name),
            StandInMethod::Mirror(_) => copy.with_file_name(name),
        };
        Ok(Self {
            is_library: soname.is_some() || !file.is_program(),
            original,
            method,
            copy,
            path,
        })
    }

    /// Installs a copy of `file` and runs `work`. Commands that `work` passes to
    /// [`Self::configure`] find that copy at [`Self::path`].
    pub(super) fn with<T>(&self, file: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.method {
            StandInMethod::Mirror(mirror) => mirror.with(|| self.install(file), work),
            StandInMethod::Mount(_) => self.install(file).and_then(|()| work()),
        }
    }

    /// Makes `command` enter the mount namespace when it starts, if one is used.
    pub(super) fn configure(&self, command: &mut Command) {
        if let StandInMethod::Mount(mount) = &self.method {
            mount.apply_to(command);
        }
    }

    /// Whether the command runs in a user namespace, where setuid programs have no effect.
    pub(super) fn is_user_namespace(&self) -> bool {
        matches!(&self.method, StandInMethod::Mount(mount) if mount.is_as_user())
    }

    /// Warnings about changes in the mirror that could not be repeated in the real folders.
    pub(super) fn warnings(&self) -> Vec<String> {
        match &self.method {
            StandInMethod::Mirror(mirror) => mirror.warnings(),
            StandInMethod::Mount(_) => Vec::new(),
        }
    }

    /// Copies `file` into place. Every copy gets the original's rights, less setuid bits and
    /// capabilities, and its modification time, so that `make` does not rebuild it.
    fn install(&self, file: &Path) -> Result<()> {
        let mut copy = OutputFile::succeeding(&self.copy, &self.original)?;
        copy.drop_privileges();
        let fill = || {
            io::copy(&mut File::open(file)?, &mut copy.file())?;
            (copy.file()).set_modified(self.original.metadata()?.modified()?)
        };
        (fill().and_then(|()| copy.persist()))
            .with_context(|| format!("cannot write {}", self.copy.display()))
    }
}

/// Whether the command names one of [`USER_CHANGERS`], even inside an argument such as that of
/// `sh -c`.
fn changes_user(command: &[&OsStr]) -> bool {
    let is_break = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"-_.".contains(byte);
    let mut words = command.iter().flat_map(|it| it.as_bytes().split(is_break));
    words.any(|word| USER_CHANGERS.iter().any(|it| it.as_bytes() == word))
}

/// Returns `DT_SONAME`, unless it has a slash, in which case the loader would not search for it.
fn soname<'a>(file: &Elf<'a>) -> Option<&'a OsStr> {
    let value = |wanted| Some(file.dynamic_entry(wanted)?.1);
    let bytes = file.bytes_from(value(DT_STRTAB)?.checked_add(value(DT_SONAME)?)?);
    let name = OsStr::from_bytes(&bytes[..memchr::memchr(0, bytes)?]);
    Path::new(name).file_name().filter(|&last| last == name)
}
