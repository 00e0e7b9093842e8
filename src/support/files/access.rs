//! Who may use a file: its owner, mode and access control list (ACL), with its extended attributes.
//!
//! An [`Access`] is read from one file and given to another. Without root's rights, some of it may
//! be impossible to give, such as the group. Rights are then taken away until nobody can do more
//! with the new file than with the old one.

use std::ffi::{CStr, CString};
use std::fs::{self, File, Metadata, Permissions};
use std::hash::{Hash, Hasher};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown, lchown};
use std::path::Path;

use rustix::fs::{self as system, XattrFlags};
use rustix::io::Errno;

use super::access_list::AccessList;

const ACCESS_LIST: &CStr = c"system.posix_acl_access";
/// The ACL that a folder hands on to the files that are made in it.
const DEFAULT_LIST: &CStr = c"system.posix_acl_default";
const CAPABILITIES: &CStr = c"security.capability";
/// The kernel's checksum or signature of a file's content (IMA).
const CONTENT_SUM: &CStr = c"security.ima";
/// The kernel's checksum of an inode (EVM). It is never copied, as it is wrong for any other inode.
const INODE_SUM: &CStr = c"security.evm";
/// Linux's limit for the value of an attribute, and for the list of their names.
const LARGEST_VALUE: usize = 1 << 16;
const SET_USER: u32 = 0o4000;
const SET_GROUP: u32 = 0o2000;
const STICKY: u32 = 0o1000;

/// Everything that decides who may use a file, and with which privileges it runs.
#[derive(Clone, Debug, Hash)]
pub(crate) struct Access {
    owner: u32,
    group: u32,
    /// The setuid, setgid and sticky bits.
    special_bits: u32,
    list: AccessList,
    /// The name and value of each extended attribute other than the ACL, sorted by name.
    attributes: Vec<(CString, Vec<u8>)>,
}

/// The file that an [`Access`] is given to.
#[derive(Clone, Copy)]
pub(crate) enum Recipient<'a> {
    Open(&'a File),
    /// A symbolic link, a device or a pipe, which cannot be opened without side effects.
    Named(&'a Path),
}

impl Access {
    /// Reads the access of the regular file that `path` leads to, if there is one.
    pub(super) fn of_file(path: &Path) -> io::Result<Option<Self>> {
        let metadata = fs::metadata(path).ok().filter(Metadata::is_file);
        metadata.map(|it| Self::read(path, &it)).transpose()
    }

    /// Reads the access of the file at `path`. If `metadata` is that of a symbolic link, the link
    /// is not followed.
    pub(crate) fn read(path: &Path, metadata: &Metadata) -> io::Result<Self> {
        let mut buffer = vec![0; LARGEST_VALUE];
        let listed = match metadata.is_symlink() {
            true => system::llistxattr(path, &mut buffer[..]),
            false => system::listxattr(path, &mut buffer[..]),
        };
        let names = match listed {
            Err(Errno::NOTSUP) => Vec::new(),
            size => buffer[..size?].to_vec(),
        };
        let mut list = AccessList::of_mode(metadata.mode());
        let mut attributes = Vec::new();
        for name in names.split_inclusive(|&byte| byte == 0) {
            let name = CStr::from_bytes_with_nul(name).map_err(io::Error::other)?;
            let size = match metadata.is_symlink() {
                true => system::lgetxattr(path, name, &mut buffer[..]),
                false => system::getxattr(path, name, &mut buffer[..]),
            };
            match size {
                // The attribute has just been removed, or belongs to a file that we may not read.
                Err(Errno::NODATA | Errno::ACCESS) if name != ACCESS_LIST => {}
                size if name == ACCESS_LIST => list = AccessList::decode(&buffer[..size?])?,
                _ if name == INODE_SUM => {}
                size => attributes.push((name.to_owned(), buffer[..size?].to_vec())),
            }
        }
        attributes.sort();
        Ok(Self {
            owner: metadata.uid(),
            group: metadata.gid(),
            special_bits: metadata.mode() & (SET_USER | SET_GROUP | STICKY),
            list,
            attributes,
        })
    }

    pub(super) fn owner(&self) -> u32 {
        self.owner
    }

    /// Whether a program with this access runs with more rights than the user who starts it.
    pub(super) fn has_privileges(&self) -> bool {
        self.special_bits & (SET_USER | SET_GROUP) != 0 || self.attribute(CAPABILITIES).is_some()
    }

    pub(super) fn without_privileges(mut self) -> Self {
        self.special_bits &= STICKY;
        self.without(CAPABILITIES)
    }

    /// The access for a file that replaces this one with other bytes.
    pub(crate) fn for_new_content(self) -> Self {
        self.without(CONTENT_SUM)
    }

    /// The access for a file that reveals something about this one, such as its address map. That
    /// file is not executable, has no privileges, and gives no right that `mode` does not.
    pub(super) fn for_description(mut self, mode: u32) -> Self {
        self.limit_to(mode & 0o666);
        self.special_bits = 0;
        self.attributes.clear();
        self
    }

    pub(super) fn limit_to(&mut self, mode: u32) {
        self.list.limit_to(mode);
    }

    /// Whether somebody may enter a folder with this access who may not enter one with `other`.
    pub(crate) fn may_admit_more_than(&self, other: &Self) -> bool {
        let is_same = (self.group, &self.list) == (other.group, &other.list);
        let admits_only_owner = self.list.mode() & 0o011 == 0;
        let admits_all = other.list.plain_mode() & 0o011 == 0o011;
        !(is_same || admits_only_owner || admits_all)
    }

    /// Hashes everything but the extended attributes, which backup tools and security modules add
    /// on their own.
    pub(crate) fn hash_rights(&self, hasher: &mut impl Hasher) {
        for number in [self.owner, self.group, self.special_bits] {
            hasher.write(&number.to_le_bytes());
        }
        hasher.write(&self.list.encode());
    }

    fn attribute(&self, name: &CStr) -> Option<&[u8]> {
        let found = self.attributes.iter().find(|it| *it.0 == *name);
        found.map(|it| &it.1[..])
    }

    fn without(mut self, name: &CStr) -> Self {
        self.attributes.retain(|it| *it.0 != *name);
        self
    }

    /// Applies this access to `file`, which must be ours and so far private. Returns a warning for
    /// each thing that could not be kept.
    pub(crate) fn give_to(&self, file: Recipient) -> io::Result<Vec<String>> {
        let mut warnings = Vec::new();
        // Only root may change the owner, but an owner may choose any group that they belong to.
        (file.set_owner(Some(self.owner), self.group))
            .or_else(|_| file.set_owner(None, self.group))
            .ok();
        // A change of owner removes capabilities, so the attributes come after it.
        for (name, value) in &self.attributes {
            if let Err(error) = file.set_attribute(name, value) {
                warnings.push(match **name == *CAPABILITIES {
                    true => "dropped the capabilities, which only root may set".into(),
                    false => format!("cannot keep the attribute {name:?}: {error}"),
                });
            }
        }
        let now = file.metadata()?;
        if now.is_symlink() {
            return Ok(warnings);
        }

        let (mut list, mut special_bits) = (self.list.clone(), self.special_bits);
        if now.uid() != self.owner {
            special_bits &= !SET_USER;
        }
        if now.gid() != self.group {
            special_bits &= !SET_GROUP;
            list.narrow_for_another_group();
        }
        if special_bits != self.special_bits {
            warnings.push("dropped the setuid or setgid bit, as the owner cannot be kept".into());
        }
        if list != self.list {
            warnings.push("took rights away from others, as the group cannot be kept".into());
        }
        // The file has inherited the default list of its folder, if that has one.
        file.remove_attribute(ACCESS_LIST)?;
        if now.is_dir() && self.attribute(DEFAULT_LIST).is_none() {
            file.remove_attribute(DEFAULT_LIST)?;
        }
        let mut mode = list.mode();
        if list.is_extended()
            && let Err(error) = file.set_attribute(ACCESS_LIST, &list.encode())
        {
            mode = list.plain_mode();
            warnings.push(format!(
                "took rights away from others, as the access control list cannot be kept: {error}"
            ));
        }
        file.set_mode(mode | special_bits)?;
        Ok(warnings)
    }
}

impl Recipient<'_> {
    fn metadata(self) -> io::Result<Metadata> {
        match self {
            Self::Open(file) => file.metadata(),
            Self::Named(path) => path.symlink_metadata(),
        }
    }

    fn set_owner(self, owner: Option<u32>, group: u32) -> io::Result<()> {
        match self {
            Self::Open(file) => fchown(file, owner, Some(group)),
            Self::Named(path) => lchown(path, owner, Some(group)),
        }
    }

    fn set_mode(self, mode: u32) -> io::Result<()> {
        match self {
            // An existing folder may belong to another user and already have the right mode.
            _ if self.metadata()?.mode() & 0o7777 == mode => Ok(()),
            Self::Open(file) => file.set_permissions(Permissions::from_mode(mode)),
            Self::Named(path) => fs::set_permissions(path, Permissions::from_mode(mode)),
        }
    }

    fn attribute(self, name: &CStr) -> Option<Vec<u8>> {
        let mut value = vec![0; LARGEST_VALUE];
        let size = match self {
            Self::Open(file) => system::fgetxattr(file, name, &mut value[..]),
            Self::Named(path) => system::lgetxattr(path, name, &mut value[..]),
        };
        value.truncate(size.ok()?);
        Some(value)
    }

    fn set_attribute(self, name: &CStr, value: &[u8]) -> io::Result<()> {
        Ok(match self {
            // A security module labels each new file itself, and may forbid setting even the same
            // label again.
            _ if self.attribute(name).is_some_and(|it| it == value) => Ok(()),
            Self::Open(file) => system::fsetxattr(file, name, value, XattrFlags::empty()),
            Self::Named(path) => system::lsetxattr(path, name, value, XattrFlags::empty()),
        }?)
    }

    fn remove_attribute(self, name: &CStr) -> io::Result<()> {
        Ok(match self {
            _ if self.attribute(name).is_none() => Ok(()),
            Self::Open(file) => system::fremovexattr(file, name),
            Self::Named(path) => system::lremovexattr(path, name),
        }?)
    }
}
