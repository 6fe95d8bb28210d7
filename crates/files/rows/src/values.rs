//! The values of the rows.

use annal_content::StreamId;
use annal_env::WallNanos;
use annal_fs::{Attributes, Kind, NodeId, Time};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{ActionId, BranchId, Ino, Seq};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inode {
    pub kind: Kind,
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// 0 for a file that is open and has no name.
    pub links: u32,
    pub device: u32,
    /// For a folder, the number of entries.
    pub size: u64,
    pub allocated: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    pub born: Time,
    /// One of its names, or the last that it had. The root's is empty.
    pub home: Name,
    /// The size of the names and values of its extended attributes. Most inodes have none, and need
    /// no lookup.
    pub xattr_bytes: u32,
    /// When its content last changed.
    pub written: Seq,
    /// How many layouts it has had.
    pub layouts: u64,
    pub body: Body,
    /// For a folder, since when the history of what is below it is off.
    pub history_off: Option<Seq>,
    /// When it last had a name in a place that keeps history, if it has moved since some place
    /// stopped doing so.
    pub last_kept: Seq,
    /// Stands for the outside file that it was imported from, as that then was; or 0.
    pub origin: u64,
}

/// A name in a folder.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name {
    pub folder: Ino,
    #[serde(with = "serde_bytes")]
    pub name: Vec<u8>,
}

impl Name {
    pub fn new(folder: Ino, name: &[u8]) -> Self {
        Self {
            folder,
            name: name.to_vec(),
        }
    }
}

/// Where a file's bytes are. Whatever the body does not cover, up to the size, is a hole.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Body {
    /// The start of a very small file, or a link's target.
    Inline(#[serde(with = "serde_bytes")] Vec<u8>),
    /// One extent at offset 0, which is what writing a file from start to end gives.
    Single(Extent),
    /// The rows of the extent table for its newest layout. Emptying or deleting a file abandons its
    /// layout instead of deleting each row.
    Extents,
}

/// A range of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub stream: StreamId,
    pub offset: u64,
    pub bytes: u64,
}

/// An extent, and its offset in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placed {
    pub start: u64,
    pub extent: Extent,
}

impl Placed {
    pub fn end(&self) -> u64 {
        self.start + self.extent.bytes
    }

    /// The part that lies in a range of the file.
    pub fn clip(&self, from: u64, to: u64) -> Option<Self> {
        let start = self.start.max(from);
        let end = self.end().min(to);
        let extent = || Extent {
            offset: self.extent.offset + (start - self.start),
            bytes: end - start,
            ..self.extent
        };
        (start < end).then(|| Self {
            start,
            extent: extent(),
        })
    }
}

impl Inode {
    /// An empty one that belongs to root, and has no name yet.
    pub fn new(kind: Kind, mode: u16, now: Time) -> Self {
        Self {
            kind,
            mode,
            uid: 0,
            gid: 0,
            links: if kind == Kind::Folder { 2 } else { 1 },
            device: 0,
            size: 0,
            allocated: 0,
            accessed: now,
            modified: now,
            changed: now,
            born: now,
            home: Name::default(),
            xattr_bytes: 0,
            written: Seq::ZERO,
            layouts: 0,
            body: Body::Inline(Vec::new()),
            history_off: None,
            last_kept: Seq::ZERO,
            origin: 0,
        }
    }

    /// What `forget --before` leaves of a version. The entries that name it count as absent.
    pub fn erased(self) -> Self {
        Self {
            links: 0,
            size: 0,
            allocated: 0,
            xattr_bytes: 0,
            written: Seq::ZERO,
            body: Body::Inline(Vec::new()),
            origin: 0,
            ..self
        }
    }

    pub fn is_erased(&self) -> bool {
        self.links == 0 && self.written == Seq::ZERO
    }

    pub fn has_other_names(&self) -> bool {
        self.links > 1 && self.kind != Kind::Folder
    }

    pub fn attributes(&self, node: NodeId) -> Attributes {
        let Self {
            kind,
            mode,
            uid,
            gid,
            links,
            device,
            size,
            allocated,
            accessed,
            modified,
            changed,
            born,
            ..
        } = *self;
        Attributes {
            node,
            kind,
            mode,
            links,
            uid,
            gid,
            device,
            size,
            allocated,
            accessed,
            modified,
            changed,
            born,
            cacheable: true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub ino: Ino,
    pub kind: Kind,
    /// Whether it got this name by a rename, and so cannot be a temporary file that was created
    /// under it.
    pub renamed: bool,
}

/// What one transaction did.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Moment {
    pub time: WallNanos,
    pub branch: BranchId,
    pub user: u32,
    pub changes: Vec<Change>,
    #[serde(deserialize_with = "crate::format1::last_field")]
    pub action: ActionId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Linked(Ino, Name),
    Unlinked(Ino, Name),
    Renamed {
        ino: Ino,
        from: Name,
        to: Name,
    },
    Written(Ino),
    Attributes(Ino),
    Saved(Ino),
    /// Changed in some way, at a moment that has been thinned or forgotten.
    Touched(Ino),
}

impl Change {
    pub fn ino(&self) -> Ino {
        let (Self::Linked(ino, _)
        | Self::Unlinked(ino, _)
        | Self::Renamed { ino, .. }
        | Self::Written(ino)
        | Self::Attributes(ino)
        | Self::Saved(ino)
        | Self::Touched(ino)) = self;
        *ino
    }

    /// The names that it gave or took.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        let names = match self {
            Self::Linked(_, name) | Self::Unlinked(_, name) => [Some(name), None],
            Self::Renamed { from, to, .. } => [Some(from), Some(to)],
            _ => [None, None],
        };
        names.into_iter().flatten()
    }
}

/// Something in the history of one name in one folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub enum Event {
    Saved(Save),
    /// Renamed to here from `path`. Of the versions there, those from `since` on came with it.
    Arrived {
        save: Save,
        #[serde(with = "serde_bytes")]
        path: Vec<u8>,
        since: Seq,
    },
    /// Deleted, or renamed to a name that has a history of its own.
    Left,
    /// Renamed to a name that may continue this one's history.
    Moved,
}

/// A save's action comes after all else.
#[derive(Serialize, Deserialize)]
struct StoredEvent(
    #[serde(with = "Event")] Event,
    #[serde(deserialize_with = "crate::format1::last_field")] ActionId,
);

impl Serialize for Event {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let action = self.save().map_or(ActionId::NONE, |save| save.action);
        StoredEvent(self.clone(), action).serialize(to)
    }
}

impl<'a> Deserialize<'a> for Event {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        let StoredEvent(mut event, action) = StoredEvent::deserialize(from)?;
        if let Self::Saved(save) | Self::Arrived { save, .. } = &mut event {
            save.action = action;
        }
        Ok(event)
    }
}

impl Event {
    pub fn save(&self) -> Option<Save> {
        if let Self::Saved(save) | Self::Arrived { save, .. } = self {
            Some(*save)
        } else {
            None
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Save {
    pub ino: Ino,
    pub kind: Kind,
    /// The last change that belongs to this version. The close that ends it may come later.
    pub at: Seq,
    /// As in the inode.
    pub written: Seq,
    pub time: WallNanos,
    pub user: u32,
    /// How many versions just before it have been thinned. They keep their numbers.
    pub skipped: u64,
    /// Its event stores it.
    #[serde(skip)]
    pub action: ActionId,
}
