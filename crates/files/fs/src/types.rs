//! What passes through the interface.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::{Guest, Program, WriteBehind};

/// A file, folder or other node. It doubles as the inode number, so no two share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl Attributes {
    /// For a front end that honours set-ID bits. A program that was replaced for a flaw must not
    /// run with its old powers from the past.
    pub fn unprivileged_if_past(self) -> Self {
        let is_program = self.node.is_past() && self.kind != Kind::Folder;
        Self {
            mode: if is_program {
                self.mode & !0o6000
            } else {
                self.mode
            },
            ..self
        }
    }
}

impl NodeId {
    pub fn is_past(self) -> bool {
        self.0 >> Self::INODE_BITS != 0
    }

    pub const ROOT: Self = Self(1);
    /// The bits above these say which view of the past a node is in, and are 0 for the present.
    pub const INODE_BITS: u32 = 40;
}

/// On whose behalf a call is made.
#[derive(Clone, Debug)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    /// 0 if it is not a process of this machine.
    pub pid: u32,
    /// For a change, if it is known.
    pub program: Option<Program>,
    /// If set, a volume's access rules decide what it may do, and not owners and modes.
    pub guest: Option<Arc<Guest>>,
    /// If set, the call repeats a change that a client has made in its cache.
    pub write_behind: Option<WriteBehind>,
    groups: OnceLock<Vec<u32>>,
    is_admin: bool,
}

impl Caller {
    pub fn new(uid: u32, gid: u32, groups: Vec<u32>) -> Self {
        Self {
            groups: groups.into(),
            ..Self::process(uid, gid, 0)
        }
    }

    /// A process of this machine. Its other groups are looked up only if they matter.
    pub fn process(uid: u32, gid: u32, pid: u32) -> Self {
        Self {
            uid,
            gid,
            pid,
            program: None,
            guest: None,
            write_behind: None,
            groups: OnceLock::new(),
            is_admin: false,
        }
    }

    /// The same user with every right, as whoever holds a volume's key has in effect.
    pub fn as_admin(&self) -> Self {
        Self {
            is_admin: true,
            ..self.clone()
        }
    }

    pub fn is_root(&self) -> bool {
        self.guest.is_none() && (self.uid == 0 || self.is_admin)
    }

    pub fn is_in(&self, group: u32) -> bool {
        self.gid == group || self.groups().contains(&group)
    }

    pub fn groups(&self) -> &[u32] {
        let of_process = || {
            let status = std::fs::read(format!("/proc/{}/status", self.pid)).unwrap_or_default();
            let status = String::from_utf8_lossy(&status);
            let groups = status
                .lines()
                .find_map(|line| line.strip_prefix("Groups:"))
                .unwrap_or_default();
            groups
                .split_whitespace()
                .filter_map(|group| group.parse().ok())
                .collect()
        };
        self.groups.get_or_init(of_process)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    File,
    Folder,
    Symlink,
    Fifo,
    Socket,
    CharacterDevice,
    BlockDevice,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

impl Time {
    pub fn from_nanos(nanos: i64) -> Self {
        Self {
            seconds: nanos.div_euclid(1_000_000_000),
            nanos: nanos.rem_euclid(1_000_000_000) as u32,
        }
    }

    pub fn as_nanos(self) -> i128 {
        i128::from(self.seconds) * 1_000_000_000 + i128::from(self.nanos)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub node: NodeId,
    pub kind: Kind,
    /// Permissions, with the setuid, setgid and sticky bits.
    pub mode: u16,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
    pub size: u64,
    /// The bytes that are not holes.
    pub allocated: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    pub born: Time,
    /// Whether these stay true until they are changed through the interface or reported [`Stale`].
    pub cacheable: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    pub found: Option<Attributes>,
    /// Whether the name will go on meaning the same, for every caller.
    pub cacheable: bool,
}

pub struct Listed<'a> {
    pub name: &'a [u8],
    /// Where to go on after this entry.
    pub cookie: u64,
    pub node: NodeId,
    pub kind: Kind,
    /// If it is given and the entry is accepted, it counts as a lookup.
    pub lookup: Option<Lookup>,
}

#[derive(Clone, Copy, Debug)]
pub struct NewNode<'a> {
    pub kind: Kind,
    pub mode: u16,
    /// Applied unless the folder has a default ACL.
    pub umask: u16,
    pub device: u32,
    /// For a symbolic link.
    pub target: &'a [u8],
}

impl NewNode<'_> {
    pub fn new(kind: Kind, mode: u16) -> Self {
        Self {
            kind,
            mode,
            umask: 0,
            device: 0,
            target: &[],
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct AttributeChange {
    pub mode: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<SetTime>,
    pub modified: Option<SetTime>,
    /// A truncation by name is a save. One through an open file is part of the save that its close
    /// makes.
    pub through_open_file: bool,
    pub drop_privileges: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SetTime {
    Now,
    To(Time),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rename {
    Replace,
    NoReplace,
    Exchange,
    /// Replaces, and leaves the character device 0:0 at the old name, by which overlayfs hides a
    /// lower file.
    Whiteout,
}

/// A place in the order of a file system's changes.
#[derive(Clone, Copy, Debug)]
pub struct SyncPoint(pub u64);

#[derive(Clone, Copy, Debug, Default)]
pub struct Open {
    pub writing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Write {
    /// The bytes were put in a shared mapping at some earlier time.
    pub from_mapping: bool,
    /// The offset is where the caller takes the file to end.
    pub appends: bool,
    pub drop_privileges: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Allocate {
    /// Makes the range a hole.
    pub zero: bool,
    pub keep_size: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Seek {
    Data,
    Hole,
}

#[derive(Clone, Copy, Debug)]
pub enum Xattr<'a> {
    Set(&'a [u8]),
    Create(&'a [u8]),
    Replace(&'a [u8]),
    Remove,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub used_bytes: u64,
    pub free_bytes: u64,
    pub nodes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stale {
    Name(NodeId, Vec<u8>),
    /// Every name. Like [`Self::Attributes`], it is dropped at once. Only a shared file system
    /// reports it.
    Names,
    /// Only its attributes. The front end must have dropped them when the call that reports this
    /// returns.
    Attributes(NodeId),
    /// Its attributes and its content or listing.
    Node(NodeId),
}

/// Where a report of something stale comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// From within a call, so the observer must not wait for one.
    Call,
    /// From a command, which returns only when nothing stale can be seen.
    Command,
}

pub type Observer = Box<dyn Fn(Stale, Origin) + Send + Sync>;
