//! What a replica and its server say. The order of fields and of variants is the encoding.

use std::collections::BTreeSet;
use std::ops::Range;

use annal_env::WallNanos;
use annal_fs::{Kind, Program, Time, Xattrs};
use annal_rows::{Ino, Name, ReplicaId, Result, Seq};
use serde::{Deserialize, Serialize};

/// In one edit.
pub const MAX_DATA_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// The first, and again after each pull that has been taken. Gives `Ready`.
    Begin {
        id: ReplicaId,
        sent: Seq,
        taken: Option<u64>,
        wants_numbers: bool,
    },
    /// A part of the next step.
    Edits(Vec<Edit>),
    /// The edits lead from one of the replica's moments to another. Gives `Stored`.
    Step {
        from: Seq,
        to: Seq,
        /// That of `to`. A replica that is restored from a copy gives the same numbers to other moments.
        time: WallNanos,
        program: Program,
    },
    /// Gives `Edits`, and then `Offered`.
    Pull(Pull),
    /// Gives `Found`.
    Find(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The replica is no more. Gives `Ended`.
    End,
    /// Only shows that the link works.
    Ping,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pull {
    pub roots: BTreeSet<Ino>,
    /// The replica is to be sent everything, as if it had nothing.
    pub is_afresh: bool,
    /// It still has the content of the last offer.
    pub has_staged: bool,
    /// What other clients have written so far is to be in it.
    pub awaits_others: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Ready {
        /// The replica's moment up to which its changes have taken effect.
        step: Seq,
        /// As its `Step` had it.
        time: Option<WallNanos>,
        /// Otherwise no edit may refer to content that the server once had.
        has_content: bool,
        numbers: Option<Range<u64>>,
        /// How many the replica has had so far.
        conflicts: u64,
    },
    /// It is in the stores.
    Stored {
        step: Seq,
        conflicts: u64,
    },
    Edits(Vec<Edit>),
    Offered {
        /// `None` if there was no difference.
        number: Option<u64>,
        /// It grows whenever the replica's own past may have something that has been forgotten.
        forgettings: u64,
    },
    /// A folder and the bytes in the files below it, or why it cannot be pinned.
    Found(std::result::Result<(Ino, u64), String>),
    Ended,
    /// The last. Whatever follows it is ignored.
    Refused {
        cause: String,
        hint: String,
    },
    /// Something has changed since the last pull. It can come at any time.
    News,
    Ping,
}

/// What a replica has of a node, and may do to it. It has no use for owners, and keeps this as the
/// node's group. The user is 0 for what its own user has made, and otherwise 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// Its rules too.
    Owned,
    Writable,
    ReadOnly,
    /// Only its name, kind and mode: it leads to a pinned folder, or the user may not read it.
    Stub,
}

impl Access {
    pub fn of_group(gid: u32) -> Self {
        match gid {
            0 => Self::Owned,
            1 => Self::Writable,
            2 => Self::ReadOnly,
            _ => Self::Stub,
        }
    }

    pub fn group(self) -> u32 {
        self as u32
    }
}

/// Edits go from the root down, and turn one tree into another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Edit {
    /// The receiver is to start from an empty root.
    Clear,
    /// Frees the name of a file that is needed no more.
    Delete(Name),
    /// Frees a name. What had it is deleted at the end, unless it has been moved by then.
    Park(Name),
    /// `from` is a name in the first tree.
    Move {
        from: Name,
        to: Name,
    },
    Link {
        ino: Ino,
        to: Name,
    },
    /// With a name, the node is new. With `has_content`, all of that follows in order, and what is left
    /// out is a hole.
    Put {
        ino: Ino,
        name: Option<Name>,
        node: Box<Node>,
        has_content: bool,
    },
    Data {
        offset: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Copy {
        offset: u64,
        bytes: u64,
        source: Source,
        from: u64,
    },
}

/// A file that the receiver has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// In the first tree.
    Old(Ino),
    /// In the last offer.
    Staged(Ino),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub kind: Kind,
    pub access: Access,
    /// Whether someone else has made it, if that matters.
    pub is_of_another: bool,
    pub mode: u16,
    pub device: u32,
    /// Of a file.
    pub size: u64,
    pub modified: Time,
    pub born: Time,
    #[serde(with = "serde_bytes")]
    pub target: Vec<u8>,
    pub xattrs: Xattrs,
}

impl Edit {
    /// About how many bytes it takes.
    pub fn weight(&self) -> usize {
        64 + match self {
            Self::Clear | Self::Copy { .. } => 0,
            Self::Delete(name) | Self::Park(name) | Self::Link { to: name, .. } => name.name.len(),
            Self::Move { from, to } => from.name.len() + to.name.len(),
            Self::Put { name, node, .. } => {
                let xattrs = node.xattrs.iter();
                name.as_ref().map_or(0, |name| name.name.len())
                    + node.target.len()
                    + xattrs
                        .map(|(name, value)| name.len() + value.len() + 8)
                        .sum::<usize>()
            }
            Self::Data { bytes, .. } => bytes.len(),
        }
    }
}

/// Gathers edits into messages.
pub struct Batches<F> {
    send: F,
    edits: Vec<Edit>,
    bytes: usize,
    is_empty: bool,
}

impl<F: FnMut(Vec<Edit>) -> Result<()>> Batches<F> {
    pub fn new(send: F) -> Self {
        Self {
            send,
            edits: Vec::new(),
            bytes: 0,
            is_empty: true,
        }
    }

    pub fn add(&mut self, edit: Edit) -> Result<()> {
        if self.bytes + edit.weight() > MAX_DATA_BYTES && !self.edits.is_empty() {
            self.bytes = 0;
            (self.send)(std::mem::take(&mut self.edits))?;
        }
        self.is_empty = false;
        self.bytes += edit.weight();
        self.edits.push(edit);
        Ok(())
    }

    /// Returns whether there was any edit.
    pub fn finish(mut self) -> Result<bool> {
        if !self.edits.is_empty() {
            (self.send)(self.edits)?;
        }
        Ok(!self.is_empty)
    }
}
