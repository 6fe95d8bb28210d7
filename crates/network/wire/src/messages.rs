//! What the two ends say. The order of fields and of variants is the encoding, so new ones go at
//! the end.

use std::ops::Range;

use annal_fs::{
    Allocate, AttributeChange, Attributes, Errno, Kind, Lock, NodeId, Program, Rename, Rights,
    Seek, Time, Usage, Write,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub type Bytes = ByteBuf;

const CHANGE_BYTES: u64 = 256;

/// The first frame. Every version starts it with the lowest and the highest version that the client
/// speaks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub versions: (u16, u16),
    pub volume: String,
    pub token: Option<String>,
    pub view: Attachment,
    /// `None` for a command, whose frames follow.
    pub session: Option<u128>,
    /// The identity of the volume that had this name when the client was last welcomed.
    pub expected: Option<[u8; 16]>,
    pub purpose: Purpose,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Purpose {
    /// A mount, or a command.
    Files,
    /// Keeping pinned folders current.
    Replica,
    /// The same as the first, once this secret of an invitation has made its key a user.
    Joining([u8; 16]),
}

/// What a client wants to see.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attachment {
    pub branch: Option<String>,
    pub at: Option<String>,
    pub marker: Option<Bytes>,
    pub read_only: bool,
    /// Owners are the client's own numbers, which takes an admin.
    pub numeric_owners: bool,
    /// Where the root appears on the client, for links in the past.
    pub mount_point: Option<Bytes>,
}

pub type Greeting = Result<Welcome, Refusal>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub version: u16,
    pub user: String,
    pub is_admin: bool,
    pub read_only: bool,
    /// The number of the session's last change that has taken effect. `None` if the session is new.
    pub applied: Option<u64>,
    /// Whether the locks that it had are still to be had.
    pub keeps_locks: bool,
    pub usage: Usage,
    /// In a cluster, the addresses of its servers, for when this one is gone.
    pub servers: Vec<String>,
    /// The volume's identity.
    pub volume: [u8; 16],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub cause: String,
    pub hint: String,
    /// Whether the client has no right to be there, as against having come at a bad time.
    pub is_denial: bool,
    /// The volume is changing hands, so even a command should wait and try again.
    pub is_passing: bool,
    /// Its holder is at work on it, so the wait is sure to end.
    pub is_opening: bool,
    /// The address of the server to ask instead.
    pub holder: Option<String>,
}

/// An error number of Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure(u16);

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self(errno.raw_os_error() as u16)
    }
}

impl From<Failure> for Errno {
    /// The kernel takes no others in a reply.
    fn from(Failure(number): Failure) -> Self {
        if (1..512).contains(&number) {
            Self::from_raw_os_error(number.into())
        } else {
            Self::IO
        }
    }
}

/// The process that a step or a change is for, if owners are numeric.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToServer {
    /// Renews the leases. It carries the client's clock, which the server only repeats.
    Ping(u64),
    /// The first frame of each connection: what the client has open and locked.
    Reclaim {
        open: Vec<NodeId>,
        locks: Vec<(NodeId, Lock)>,
    },
    Group {
        tag: u64,
        owner: Option<Owner>,
        steps: Vec<Step>,
    },
    /// After a change has failed, frames of changes are ignored until one `resumes`.
    Changes {
        resumes: bool,
        sync: bool,
        changes: Vec<Numbered>,
    },
    /// Lookups of a node of the past that the client is done with.
    Forget(NodeId, u64),
    Goodbye,
}

/// The steps of a group run in order on a current node, and stop at the first error. None changes a
/// file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    At(NodeId),
    /// Makes an entry of the current folder current. Gives `Found`.
    Walk(Bytes),
    /// Gives `Found`.
    Stat,
    Own(Wanted),
    /// Fails, and is audited, unless the caller has these rights.
    Require(Rights),
    /// The whole folder.
    List,
    /// Some entries after a cookie. Gives `Page`.
    Page(u64),
    /// A hint: these folders and those below them, nearest first, until so many entries have been
    /// looked at.
    Explore {
        roots: Vec<NodeId>,
        entries: u32,
        folders_only: bool,
    },
    Read {
        offset: u64,
        bytes: u32,
    },
    /// A hint: all of a node, or of the current one, if it is a file no larger than this.
    Peek(Option<NodeId>, u32),
    /// Gives `Offset`.
    Seek(u64, Seek),
    /// Each gives `Values`.
    GetXattr(Bytes),
    ListXattrs,
    /// With `true`, waits up to a second.
    Lock(Lock, bool),
    /// Gives `Lock`.
    TestLock(Lock),
    /// Waits until what other clients have written so far has arrived.
    Drain,
    /// The last of its group. Gives `Numbers`, to a session that has an exclusive lease.
    Numbers,
    /// Exclusive leases on those entries of the current folder that the caller may write.
    Claim,
    /// A hint: the entries of the current folder that have changed since the recall that gave this
    /// count.
    CatchUp(u64),
    /// Waits until others have dropped the rights that this session's changes have taken from them.
    AwaitRecalls,
}

/// Exclusive leases, all granted at once. What the caller may not write is only described.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Wanted {
    pub nodes: Vec<NodeId>,
    /// Each stands for its folder and for whatever has the name once the folder is leased. Its
    /// entry is told.
    pub names: Vec<(NodeId, Bytes)>,
    /// What the client last knew to have those names. One that is gone is passed over.
    pub expected: Vec<NodeId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Found(Option<Attributes>),
    /// Empty at the end.
    Page(Vec<PageEntry>),
    Offset(u64),
    Values(Vec<Bytes>),
    Lock(Option<Lock>),
    Numbers(Range<u64>),
    /// From a `Read` of a node that is made up.
    Text(Bytes),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PageEntry {
    pub name: Bytes,
    pub cookie: u64,
    pub node: NodeId,
    pub kind: Kind,
}

/// Something that stays true until the lease on its node, or for an entry on its folder, is
/// recalled.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fact {
    /// It comes with a lease.
    Node(Box<NodeFact>),
    Entry {
        folder: NodeId,
        name: Bytes,
        found: Option<(NodeId, Kind)>,
    },
    /// The facts before it have all the entries of the folder.
    Listed(NodeId),
    /// They have all of its entries that are folders.
    Outlined(NodeId),
    Data {
        node: NodeId,
        offset: u64,
        bytes: Bytes,
    },
    /// The folder has the entries that it had at the recall that gave the count `since`, except for
    /// these.
    CaughtUp {
        folder: NodeId,
        since: u64,
        entries: Vec<(Bytes, Option<(NodeId, Kind)>)>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeFact {
    pub attributes: Attributes,
    pub parent: NodeId,
    pub rights: Rights,
    pub is_exclusive: bool,
    pub has_xattrs: bool,
    /// Whether its bytes count against the quota of another user.
    pub is_charged_to_other: bool,
    /// Differs whenever the content does.
    pub content_tag: Option<[u8; 16]>,
    /// Likewise, and it stays the same while only the name or attributes change.
    pub content_version: Option<u64>,
    /// For a symbolic link.
    pub target: Bytes,
}

/// Changes take effect in the order of their numbers, each once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Numbered {
    pub number: u64,
    pub time: Time,
    pub owner: Option<Owner>,
    /// What the client says has made it.
    pub program: Option<Program>,
    /// If set, it goes to the branch for what could not be sent, which is named after this number.
    pub aside: Option<u64>,
    pub change: Change,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    Make {
        folder: NodeId,
        name: Option<Bytes>,
        node: NodeId,
        new: New,
        open: bool,
    },
    Link {
        node: NodeId,
        folder: NodeId,
        name: Bytes,
    },
    Remove {
        folder: NodeId,
        name: Bytes,
        is_folder: bool,
    },
    Rename {
        from: (NodeId, Bytes),
        to: (NodeId, Bytes),
        how: Rename,
    },
    Set {
        node: NodeId,
        change: AttributeChange,
    },
    Write {
        node: NodeId,
        offset: u64,
        how: Write,
        bytes: Bytes,
    },
    Allocate {
        node: NodeId,
        offset: u64,
        bytes: u64,
        how: Allocate,
    },
    Copy {
        from: (NodeId, u64),
        to: (NodeId, u64),
        bytes: u64,
    },
    /// With no value, removes it. If `exists` is given, it fails unless that is so.
    Xattr {
        node: NodeId,
        name: Bytes,
        value: Option<Bytes>,
        exists: Option<bool>,
    },
    /// How the session has a file open from now on. Changing content opens it for writing.
    Hold { node: NodeId, how: Holding },
    /// Answers a recall.
    Return(u64),
    /// Makes every exclusive lease a shared one.
    Yield,
    /// Ends every lease, and answers every recall.
    GiveUp,
    /// Stands in for a change that was withdrawn.
    Nothing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct New {
    pub kind: Kind,
    pub mode: u16,
    pub umask: u16,
    pub device: u32,
    pub target: Bytes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Holding {
    #[default]
    Closed,
    Reading,
    Writing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToClient {
    /// The leases last this long from the `Ping` that had this clock.
    Pong {
        clock: u64,
        term_millis: u64,
        usage: Usage,
        room_bytes: u64,
    },
    /// The facts are no older than the session's change number `after`. Without an end, more of the
    /// answer follows.
    Answer {
        after: u64,
        facts: Vec<Fact>,
        end: Option<Ending>,
    },
    /// `room_bytes` more can be written without fear of a refusal. With `has_recalls`, others may
    /// still have rights cached that a change has taken from them.
    Applied {
        number: u64,
        room_bytes: u64,
        failed: Option<(u64, Failure)>,
        has_recalls: bool,
    },
    Durable(Result<u64, Failure>),
    /// Of these nodes, or of all. If the lease `stays_shared`, the client only stops changing them.
    Recall {
        id: u64,
        nodes: Option<Vec<NodeId>>,
        stays_shared: bool,
        /// How many names the server's clients have changed so far, for `CatchUp`.
        names_changed: u64,
    },
    /// The branches that the session's changes have gone to, and how many could not be made even
    /// there.
    SetAside {
        branches: Vec<String>,
        dropped: u64,
    },
    /// Asks the client to let go of a name of the past.
    Surplus(NodeId, Bytes),
    /// The last frame of a connection.
    Refused(Refusal),
    /// Files that were open and are gone, or on which another has a lock that this session had.
    NotReclaimed(Vec<NodeId>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ending {
    pub tag: u64,
    pub outcomes: Vec<Outcome>,
    pub failure: Option<Failure>,
}

impl Change {
    /// The nodes that it changes, apart from those that its names lead to.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> + use<> {
        let nodes = match *self {
            Self::Make { folder, node, .. } | Self::Link { node, folder, .. } => {
                [Some(folder), Some(node)]
            }
            Self::Remove { folder, .. } => [Some(folder), None],
            Self::Rename {
                from: (from, _),
                to: (to, _),
                ..
            } => [Some(from), Some(to)],
            Self::Set { node, .. } | Self::Write { node, .. } | Self::Allocate { node, .. } => {
                [Some(node), None]
            }
            Self::Copy { to: (node, _), .. } | Self::Xattr { node, .. } => [Some(node), None],
            Self::Hold { .. } | Self::Return(_) | Self::Yield | Self::GiveUp | Self::Nothing => {
                [None, None]
            }
        };
        nodes.into_iter().flatten()
    }

    /// About how many bytes it takes, in a queue or in the stores.
    pub fn weight(&self) -> u64 {
        let bytes = match self {
            Self::Write { bytes, .. }
            | Self::Xattr {
                value: Some(bytes), ..
            } => bytes.len(),
            Self::Make { name, new, .. } => {
                name.as_ref().map_or(0, |name| name.len()) + new.target.len()
            }
            Self::Link { name, .. } | Self::Remove { name, .. } => name.len(),
            Self::Rename { from, to, .. } => from.1.len() + to.1.len(),
            _ => 0,
        };
        CHANGE_BYTES + bytes as u64
    }
}

impl Refusal {
    pub fn for_now(cause: impl ToString, hint: impl ToString) -> Self {
        let cause = cause.to_string();
        let hint = hint.to_string();
        Self {
            cause,
            hint,
            is_denial: false,
            is_passing: false,
            is_opening: false,
            holder: None,
        }
    }

    pub fn passing(cause: impl ToString, hint: impl ToString) -> Self {
        Self {
            is_passing: true,
            ..Self::for_now(cause, hint)
        }
    }

    pub fn denial(cause: impl ToString, hint: impl ToString) -> Self {
        Self {
            is_denial: true,
            ..Self::for_now(cause, hint)
        }
    }
}

/// Which view of the past a node is in, or 0.
pub fn window_of(node: NodeId) -> u64 {
    node.0 >> NodeId::INODE_BITS
}

/// Whether a node only lists or describes the past. Nothing about it is ever a fact.
pub fn is_made_up(node: NodeId) -> bool {
    node.0.trailing_zeros() >= NodeId::INODE_BITS
}
