//! A POSIX access control list (ACL), as Linux stores it in an extended attribute.
//!
//! A user gets the rights of the first class that fits: the owner, a named user, the file's group
//! and the named groups, everybody else. An entry can therefore deny a user what everybody else is
//! allowed, and simply dropping the entry would widen access.

use std::io;

const VERSION: [u8; 4] = 2u32.to_le_bytes();
// The tags of entries. Each is one bit, so several can be combined in a mask.
const OWNER: u16 = 0x01;
const NAMED_USER: u16 = 0x02;
const GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;
/// The upper limit on the rights of named users and of all groups. The file's mode shows this entry
/// in place of the group's rights.
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;
const NO_ID: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct AclEntry {
    tag: u16,
    /// Read, write and execute, as in one octal digit of a mode.
    rights: u16,
    /// The user or group of a named entry, and otherwise [`NO_ID`].
    id: u32,
}

/// The entries of an ACL. A file without an ACL has the three entries that its mode stands for.
#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct AccessList(Vec<AclEntry>);

impl AccessList {
    pub(super) fn of_mode(mode: u32) -> Self {
        let entry = |(tag, shift): (u16, u32)| AclEntry {
            tag,
            rights: (mode >> shift & 7) as u16,
            id: NO_ID,
        };
        Self([(OWNER, 6), (GROUP, 3), (OTHERS, 0)].map(entry).into())
    }

    pub(super) fn decode(bytes: &[u8]) -> io::Result<Self> {
        let Some((entries, [])) = bytes.strip_prefix(&VERSION).map(<[u8]>::as_chunks) else {
            return Err(io::Error::other(
                "its access control list has an unknown form",
            ));
        };
        let entry = |&[a, b, c, d, id @ ..]: &[u8; 8]| AclEntry {
            tag: u16::from_le_bytes([a, b]),
            rights: u16::from_le_bytes([c, d]),
            id: u32::from_le_bytes(id),
        };
        Ok(Self(entries.iter().map(entry).collect()))
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = VERSION.to_vec();
        for entry in &self.0 {
            bytes.extend(entry.tag.to_le_bytes());
            bytes.extend(entry.rights.to_le_bytes());
            bytes.extend(entry.id.to_le_bytes());
        }
        bytes
    }

    /// Whether the list says more than a mode can.
    pub(super) fn is_extended(&self) -> bool {
        self.0.iter().any(|entry| entry.tag == MASK)
    }

    /// The mode of a file that has this list.
    pub(super) fn mode(&self) -> u32 {
        let group = if self.is_extended() { MASK } else { GROUP };
        (self.common_rights(OWNER) << 6
            | self.common_rights(group) << 3
            | self.common_rights(OTHERS))
        .into()
    }

    /// The widest mode that, without a list, gives nobody more than this list does.
    pub(super) fn plain_mode(&self) -> u32 {
        let group = self.common_rights(GROUP | NAMED_USER);
        let others = self.common_rights(OTHERS | NAMED_USER | NAMED_GROUP);
        (self.common_rights(OWNER) << 6 | group << 3 | others).into()
    }

    /// Takes rights away so that nobody gains any when the file is given another group. The members
    /// of the old group will then count as others, and those of the new group may be anybody.
    pub(super) fn narrow_for_another_group(&mut self) {
        let group = self.common_rights(GROUP | NAMED_GROUP | OTHERS);
        let others = self.common_rights(GROUP | OTHERS);
        self.keep_only(GROUP, group);
        self.keep_only(OTHERS, others);
    }

    /// Takes away every right that `mode` does not give.
    pub(super) fn limit_to(&mut self, mode: u32) {
        let rights = |shift: u32| (mode >> shift & 7) as u16;
        self.keep_only(OWNER, rights(6));
        self.keep_only(GROUP | MASK, rights(3));
        // Linux ignores an ACL whose mask is empty, and then treats the users that it names as
        // others. Rights for others would thus reach users whom the list denies them.
        let is_ignored = self.common_rights(MASK) == 0;
        self.keep_only(OTHERS, if is_ignored { 0 } else { rights(0) });
    }

    /// The rights that every entry with one of `tags` gives, after the mask is applied.
    fn common_rights(&self, tags: u16) -> u16 {
        let entries = self.0.iter().filter(|entry| entry.tag & tags != 0);
        let rights = entries.map(|entry| match entry.tag {
            NAMED_USER | GROUP | NAMED_GROUP => entry.rights & self.common_rights(MASK),
            _ => entry.rights,
        });
        rights.fold(7, |all, rights| all & rights)
    }

    fn keep_only(&mut self, tags: u16, rights: u16) {
        for entry in self.0.iter_mut().filter(|entry| entry.tag & tags != 0) {
            entry.rights &= rights;
        }
    }
}

#[test]
fn what_cannot_be_kept_gives_nobody_more() {
    for (before, after) in [
        (0o755, 0o755),
        (0o750, 0o700),
        (0o604, 0o600),
        (0o775, 0o755),
    ] {
        let mut list = AccessList::of_mode(before);
        list.narrow_for_another_group();
        assert_eq!(list.mode(), after, "{before:o}");
    }
    let with = |mode, tag, rights, mask| {
        let mut list = AccessList::of_mode(mode);
        let added = [(tag, rights), (MASK, mask)];
        (list.0).extend(added.map(|(tag, rights)| AclEntry { tag, rights, id: 1 }));
        AccessList::decode(&list.encode()).unwrap()
    };
    let granting = with(0o600, NAMED_USER, 6, 6);
    assert_eq!((granting.mode(), granting.plain_mode()), (0o660, 0o600));
    assert_eq!(with(0o755, NAMED_USER, 0, 5).plain_mode(), 0o700);
    assert_eq!(with(0o755, NAMED_GROUP, 1, 5).plain_mode(), 0o751);
    assert!(AccessList::decode(&granting.encode()[..9]).is_err());
}
