//! Lets a copy of the binary stand in for the original while a command runs.
//!
//! Programs find, write and rename files by paths such as `$ORIGIN/../lib`, and act on their own
//! name. So the copy takes the original's very path, in a namespace that only the command sees.
//! Where the system allows none, the copy lies in a [`Mirror`] of the folders round the original.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use object::elf::{DT_SONAME, DT_STRTAB};

use super::mirror::Mirror;
use super::scratch::Scratch;
use super::system::PrivateMount;
use crate::binary::Elf;
use crate::support::files::OutputFile;

/// Programs that run a command as another user, which they cannot do in a user namespace.
const USER_CHANGERS: [&str; 4] = ["sudo", "su", "doas", "pkexec"];

enum Setting {
    Mount(PrivateMount),
    Mirror(Mirror),
}

pub(super) struct Stage {
    /// Past all symbolic links.
    pub(super) original: PathBuf,
    setting: Setting,
    /// The file that stands in.
    copy: PathBuf,
    /// The path by which the command reaches it. It ends in the name that the binary was given by.
    pub(super) path: PathBuf,
    pub(super) is_library: bool,
}

impl Stage {
    pub(super) fn new(
        binary: &Path,
        file: &Elf,
        command: &[&OsStr],
        allows_namespace: bool,
        scratch: &Scratch,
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
            // Root may well start a daemon that drops to another user.
            let stays_one_user = !rustix::process::geteuid().is_root() && !changes_user(command);
            PrivateMount::new(&copy, &original, false)
                .or_else(|| stays_one_user.then(|| PrivateMount::new(&copy, &original, true))?)
        };
        // Only a mirror can add a name that the original's folder lacks.
        let may_mount = allows_namespace && names.iter().all(leads_to_original);
        let (copy, setting) = match may_mount.then(mount).flatten() {
            Some(mount) => (copy, Setting::Mount(mount)),
            None => {
                let mirror = Mirror::new(&original, &names, scratch);
                let mirror = mirror.context("cannot make a temporary folder")?;
                (mirror.copy(), Setting::Mirror(mirror))
            }
        };
        let path = match setting {
            Setting::Mount(_) => original.with_file_name(name),
            Setting::Mirror(_) => copy.with_file_name(name),
        };
        Ok(Self {
            is_library: soname.is_some() || !file.is_program(),
            original,
            setting,
            copy,
            path,
        })
    }

    /// Runs `work`, whose [admitted](Self::admit) commands find a copy of `file` at [`Self::path`].
    pub(super) fn with<T>(&self, file: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.setting {
            Setting::Mirror(mirror) => mirror.with(|| self.install(file), work),
            Setting::Mount(_) => self.install(file).and_then(|()| work()),
        }
    }

    pub(super) fn admit(&self, command: &mut Command) {
        if let Setting::Mount(mount) = &self.setting {
            mount.apply_to(command);
        }
    }

    /// Whether setuid programs have no effect in the command.
    pub(super) fn is_user_namespace(&self) -> bool {
        matches!(&self.setting, Setting::Mount(mount) if mount.is_as_user())
    }

    /// What the command changed beside the copy, and could not be done beside the original.
    pub(super) fn warnings(&self) -> Vec<String> {
        match &self.setting {
            Setting::Mirror(mirror) => mirror.warnings(),
            Setting::Mount(_) => Vec::new(),
        }
    }

    /// Every stand-in has the same rights, and the original's time, lest `make` build it anew.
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

fn changes_user(command: &[&OsStr]) -> bool {
    let is_break = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"-_.".contains(byte);
    let mut words = command.iter().flat_map(|it| it.as_bytes().split(is_break));
    words.any(|word| USER_CHANGERS.iter().any(|it| it.as_bytes() == word))
}

/// The name by which programs ask for a library, if the loader would search for it.
fn soname<'a>(file: &Elf<'a>) -> Option<&'a OsStr> {
    let value = |wanted| Some(file.dynamic_entry(wanted)?.1);
    let bytes = file.bytes_from(value(DT_STRTAB)?.checked_add(value(DT_SONAME)?)?);
    let name = OsStr::from_bytes(&bytes[..memchr::memchr(0, bytes)?]);
    Path::new(name).file_name().filter(|&last| last == name)
}
