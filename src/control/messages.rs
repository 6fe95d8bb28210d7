//! What commands ask, and what they are told. Queries and replies also go to servers, so their JSON is in the protocol.

use std::path::PathBuf;

use std::time::Duration;

use annal_fs::Rights;
use annal_volume::{
    AuditEntry, BranchInfo, Collected, Explanation, FolderChange, Forgotten, GroupInfo, Note, Operation, Outcome,
    Patch, Policy, Prefer, Report, RuleInfo, Selection, ShareInfo, ShareOrder, SnapshotInfo, SpaceUse, Span, Status,
    TeamChange, TextInfo, UserInfo, VersionInfo,
};
use serde::{Deserialize, Serialize};

use super::path_bytes;
use crate::cli::ViewFlags;
use crate::passphrase::Passphrase;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Hello,
    Unmount {
        #[serde(with = "path_bytes")]
        point: PathBuf,
    },
    /// For before `umount`. It stores everything, and keeps the daemon alive until the caller hangs up.
    Hold,
    /// For after `umount`, while the daemon is held. It stores what has changed meanwhile.
    Unmounted,
    /// One more mount of the volume that the daemon has open.
    Mount {
        order: MountOrder,
        passphrase: Passphrase,
    },
    Ask {
        through: Viewpoint,
        query: Query,
    },
    /// The history browser, for as long as the command listens.
    Browse {
        through: Viewpoint,
        order: WebOrder,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct WebOrder {
    pub site: Site,
    /// What to call the volume.
    pub name: String,
    pub token: String,
}

/// Where and how to speak HTTP.
#[derive(Clone, Serialize, Deserialize)]
pub struct Site {
    pub address: String,
    /// The certificates and the key, as PEM.
    pub tls: Option<(Vec<u8>, Passphrase)>,
    pub is_insecure: bool,
    pub names: Vec<String>,
}

/// One mount that is wanted.
#[derive(Clone, Serialize, Deserialize)]
pub struct MountOrder {
    #[serde(with = "path_bytes")]
    pub point: PathBuf,
    pub view: ViewFlags,
}

/// From where a volume is seen.
#[derive(Clone, Serialize, Deserialize)]
pub enum Viewpoint {
    Mount(MountPoint),
    /// The root of a branch, or else of the first.
    Branch(Option<String>),
}

/// A second path, which may be in another mount of the volume.
#[derive(Serialize, Deserialize)]
pub struct Spot {
    pub through: Viewpoint,
    pub path: Vec<u8>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MountPoint(#[serde(with = "path_bytes")] pub PathBuf);

/// What works the same whether or not the volume is mounted. Paths start at the volume's root.
#[derive(Serialize, Deserialize)]
pub enum Query {
    Status,
    Tree(TreeQuery),
    Past(PastQuery),
    Team(TeamQuery),
    Search(SearchQuery),
    Check { repair: bool },
    Stores(StoreOrder),
    Keys { passphrase: Passphrase, order: KeyOrder },
}

/// About what is at a path.
#[derive(Serialize, Deserialize)]
pub enum TreeQuery {
    Log {
        path: Vec<u8>,
        deleted: bool,
        limit: Option<u64>,
    },
    Diff {
        old: Vec<u8>,
        new: Option<Spot>,
        with_patches: bool,
    },
    /// With `needs_folder`, the destination's folder is not made.
    Restore {
        source: Spot,
        destination: Option<Vec<u8>>,
        needs_folder: bool,
        selection: Selection,
    },
    Merge {
        path: Vec<u8>,
        branch: String,
        prefer: Option<Prefer>,
        selection: Selection,
    },
    Undo {
        path: Vec<u8>,
        change: u64,
        prefer: Option<Prefer>,
        selection: Selection,
    },
    Import {
        source: ImportSource,
        path: Vec<u8>,
        selection: Selection,
    },
    Export {
        path: Vec<u8>,
        sparse: annal_archive::Sparse,
    },
}

/// About finding and watching.
#[derive(Serialize, Deserialize)]
pub enum SearchQuery {
    Grep { path: Vec<u8>, order: GrepOrder },
    Find { path: Vec<u8>, pattern: annal_matcher::Query, history: bool },
    Where { path: Vec<u8>, words: Vec<Vec<u8>> },
    Watch { path: Vec<u8>, cursor: Option<String>, existing: bool },
    Trace,
    Top { period: Duration },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GrepOrder {
    pub pattern: annal_matcher::Query,
    /// Without it, the present is searched.
    pub history: Option<Span>,
    /// Globs for the names of files. With none to include, all are.
    pub include: Vec<Vec<u8>>,
    pub exclude: Vec<Vec<u8>>,
    pub inverts: bool,
    pub before: usize,
    pub after: usize,
    pub is_text: bool,
    /// How many records to select in one file.
    pub most: u64,
}

/// A record that was found, or is beside one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Line {
    pub bytes: Vec<u8>,
    pub number: u64,
    pub is_selected: bool,
    pub is_adjacent: bool,
    pub is_binary: bool,
}

/// What one user has done to one file in a period, or without a path to all.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Load {
    pub user: u32,
    pub path: Option<Vec<u8>>,
    pub operations: u64,
    pub errors: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub working: Duration,
    pub waiting: Duration,
}

/// A folder, or a stream with a tar.
#[derive(Serialize, Deserialize)]
pub struct ImportSource {
    /// It travels beside the request, and never to another machine.
    #[serde(skip)]
    pub opened: Option<std::os::fd::OwnedFd>,
    /// Its own path, by which the volume's mounts and stores inside it are left out.
    #[serde(with = "path_bytes")]
    pub path: PathBuf,
    pub one_file_system: bool,
}

/// About which of the past is kept.
#[derive(Serialize, Deserialize)]
pub enum PastQuery {
    Snapshots,
    CreateSnapshot(String),
    DeleteSnapshot(String),
    Branches,
    CreateBranch { name: String, from: Option<String>, lasts: Option<Duration> },
    DeleteBranch(String),
    Limits,
    SetPolicy(Policy),
    SetQuota(Option<u64>),
    SetHistory { path: Vec<u8>, off: bool, glob: Option<String> },
    Forget { path: Vec<u8>, keeps_present: bool, passphrase: Passphrase },
    Collect { dry_run: bool, trusts_clock: bool },
    SpaceUse { path: Vec<u8> },
}

/// About who may do what.
#[derive(Serialize, Deserialize)]
pub enum TeamQuery {
    Users,
    Groups,
    Change(TeamChange),
    Usage { user: String },
    SetRule { path: Vec<u8>, who: String, rights: Option<Rights>, is_ceiling: bool },
    Rules { path: Vec<u8> },
    Explain { path: Vec<u8>, user: String },
    Share { path: Vec<u8>, order: ShareOrder },
    Shares,
    Revoke(String),
    Audit { user: Option<String>, since: Option<String>, limit: Option<u64> },
}

#[derive(Serialize, Deserialize)]
pub enum StoreOrder {
    Add { location: String, need: Option<usize> },
    AddCopy(String),
    Remove { location: String, need: Option<usize> },
    Replace { old: String, new: String },
    Need(usize),
}

impl SearchQuery {
    pub fn path(&mut self) -> Option<&mut Vec<u8>> {
        match self {
            Self::Grep { path, .. } | Self::Find { path, .. } | Self::Where { path, .. } | Self::Watch { path, .. } => {
                Some(path)
            }
            Self::Trace | Self::Top { .. } => None,
        }
    }
}

impl StoreOrder {
    pub fn new_location(&self) -> Option<&str> {
        match self {
            Self::Add { location, .. } | Self::AddCopy(location) | Self::Replace { new: location, .. } => {
                Some(location)
            }
            Self::Remove { .. } | Self::Need(_) => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum KeyOrder {
    List,
    Add { name: String, new: Passphrase },
    Change { name: Option<String>, new: Passphrase },
    Remove(String),
    Recovery(Passphrase),
    Destroy,
}

impl Query {
    /// Whether an unmounted volume must be opened for writing.
    pub fn writes(&self) -> bool {
        match self {
            Self::Status
            | Self::Search(_)
            | Self::Check { repair: false }
            | Self::Keys { order: KeyOrder::List, .. } => false,
            Self::Tree(
                TreeQuery::Restore { selection, .. }
                | TreeQuery::Merge { selection, .. }
                | TreeQuery::Undo { selection, .. },
            ) => !selection.dry_run,
            Self::Tree(query) => matches!(query, TreeQuery::Import { .. }),
            Self::Past(PastQuery::Snapshots | PastQuery::Branches | PastQuery::Limits | PastQuery::SpaceUse { .. }) => {
                false
            }
            Self::Past(PastQuery::Collect { dry_run, .. }) => !dry_run,
            Self::Team(query) => matches!(
                query,
                TeamQuery::Change(_) | TeamQuery::SetRule { .. } | TeamQuery::Share { .. } | TeamQuery::Revoke(_)
            ),
            _ => true,
        }
    }

    /// For the audit. It holds no path.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Status => "status",
            Self::Check { .. } => "check",
            Self::Stores(_) => "store",
            Self::Keys { .. } => "key",
            Self::Tree(TreeQuery::Log { .. }) => "log",
            Self::Tree(TreeQuery::Diff { .. }) => "diff",
            Self::Tree(TreeQuery::Restore { .. }) => "restore",
            Self::Tree(TreeQuery::Merge { .. }) => "merge",
            Self::Tree(TreeQuery::Undo { .. }) => "undo",
            Self::Tree(TreeQuery::Import { .. }) => "import",
            Self::Tree(TreeQuery::Export { .. }) => "export",
            Self::Search(SearchQuery::Grep { .. }) => "grep",
            Self::Search(SearchQuery::Find { .. } | SearchQuery::Where { .. }) => "find",
            Self::Search(SearchQuery::Watch { .. }) => "watch",
            Self::Search(SearchQuery::Trace | SearchQuery::Top { .. }) => "trace",
            Self::Past(PastQuery::Snapshots) => "snapshot list",
            Self::Past(PastQuery::CreateSnapshot(_)) => "snapshot create",
            Self::Past(PastQuery::DeleteSnapshot(_)) => "snapshot delete",
            Self::Past(PastQuery::Branches) => "branch list",
            Self::Past(PastQuery::CreateBranch { .. }) => "branch create",
            Self::Past(PastQuery::DeleteBranch(_)) => "branch delete",
            Self::Past(PastQuery::SetPolicy(_)) => "retain",
            Self::Past(PastQuery::Limits | PastQuery::SetQuota(_)) => "quota",
            Self::Past(PastQuery::SetHistory { .. }) => "history",
            Self::Past(PastQuery::Forget { .. }) => "forget",
            Self::Past(PastQuery::Collect { .. }) => "gc",
            Self::Past(PastQuery::SpaceUse { .. }) => "du",
            Self::Team(TeamQuery::Usage { .. } | TeamQuery::Change(TeamChange::SetQuota { .. })) => "quota",
            Self::Team(
                TeamQuery::Users | TeamQuery::Change(TeamChange::AddUser { .. } | TeamChange::RemoveUser(_)),
            ) => "user",
            Self::Team(TeamQuery::Groups | TeamQuery::Change(_)) => "group",
            Self::Team(TeamQuery::SetRule { .. } | TeamQuery::Rules { .. } | TeamQuery::Explain { .. }) => "acl",
            Self::Team(TeamQuery::Share { .. } | TeamQuery::Shares | TeamQuery::Revoke(_)) => "share",
            Self::Team(TeamQuery::Audit { .. }) => "audit",
        }
    }

    /// For a caller on this machine.
    pub fn needs_admin(&self) -> bool {
        match self {
            Self::Status | Self::Search(_) => false,
            Self::Past(PastQuery::Snapshots | PastQuery::Branches | PastQuery::Limits) => false,
            Self::Tree(query) => matches!(query, TreeQuery::Merge { .. } | TreeQuery::Import { .. }),
            _ => true,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Progress {
        done: u64,
        total: u64,
    },
    Daemon {
        pid: u32,
        mounts: Vec<MountPoint>,
    },
    Status(Status),
    Version(VersionInfo),
    Report(Report),
    Change(FolderChange),
    /// A name that is gone, and its last version.
    Deleted(Vec<u8>, VersionInfo),
    Note(Note),
    Patch(Patch),
    Outcome(Outcome),
    /// What parts a name from a moment where the volume is seen from.
    Marker(Option<Vec<u8>>),
    /// A part of what goes to standard output.
    Output(Vec<u8>),
    Snapshot(SnapshotInfo),
    Branch(BranchInfo),
    Limits {
        policy: Policy,
        quota_bytes: Option<u64>,
        stored_bytes: u64,
    },
    /// How many folders' history was switched.
    Switched(u64),
    Forgotten(Forgotten),
    Collected(Collected),
    SpaceUse(SpaceUse),
    Slots {
        names: Vec<String>,
        generation: usize,
    },
    /// A store that a change of keys did not reach.
    KeepsOldKeys(String),
    /// The name of a user, before the first reply that has their number.
    Name(u32, String),
    User(UserInfo),
    Group(GroupInfo),
    Usage {
        quota_bytes: Option<u64>,
        used_bytes: u64,
    },
    Rule(RuleInfo),
    Explanation(Explanation),
    Token {
        id: u32,
        token: String,
    },
    Share(ShareInfo),
    Audit(AuditEntry),
    /// Some of a file's lines. The last, which may be none, say so.
    Lines {
        of: TextInfo,
        lines: Vec<Line>,
        is_last: bool,
    },
    /// Paths, each with whether its name is gone.
    Found(Vec<(Vec<u8>, bool)>),
    /// A change, whose paths start at what is watched, and the cursor after it.
    Event(FolderChange, String),
    /// The cursor that a watch has come to, though it had nothing to tell.
    Reached(String),
    Operation(Operation),
    /// How many operations a trace could not keep up with.
    Missed(u64),
    Load(Load),
    /// All that there is for now has been told. It also finds out whether anyone is still listening.
    Pause,
    /// The users who have a served volume mounted.
    Clients(Vec<String>),
    /// Of the files that an import need not send.
    Stamps {
        stamps: Vec<u64>,
        is_last: bool,
    },
    /// The URL of the history browser.
    Browsing(String),
    /// From the daemon of a remote mount: its URL, and how it is doing.
    Link(String, annal_client::Report),
    /// From the same: whom to ask instead.
    Elsewhere(Box<annal_client::Address>),
}
