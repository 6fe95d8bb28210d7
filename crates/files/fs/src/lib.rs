//! The file system interface that every front end uses.
//!
//! It is shaped like the kernel's (nodes, lookups, offsets) and holds no FUSE types, so that a
//! front end only translates. A path-based interface was rejected because open files outlive their
//! names.

mod acting;
mod exchange;
mod programs;
mod sharing;
mod types;

pub use acting::{Acting, Requester};
pub use exchange::*;
pub use programs::{ACTION_PAUSE, Program, Programs, drop_older_half};
pub use rustix::io::Errno;
pub use sharing::*;
pub use types::*;

pub type Result<T> = std::result::Result<T, Errno>;

/// The longest name of a real entry, in bytes.
pub const MAX_NAME_BYTES: usize = 255;
/// The longest that a name can be together with a moment.
pub const MAX_SPELLING_BYTES: usize = 4 * MAX_NAME_BYTES;
/// The largest size of a file.
pub const MAX_FILE_BYTES: u64 = i64::MAX as u64;
/// The extended attribute that holds the flags of `chattr`, as their letters. New files and folders
/// inherit it.
pub const FLAGS_XATTR: &[u8] = b"user.annal.flags";

/// A tree of files.
///
/// The front end checks a caller's access against the attributes that it is given, as the kernel
/// does. The file system checks only what attributes cannot express, such as whether someone who
/// could read a file then still may.
pub trait FileSystem: Send + Sync {
    /// A node that is found stays valid until [`Self::forget`] has been told of this lookup.
    fn lookup(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Lookup>;
    fn forget(&self, node: NodeId, lookups: u64);
    fn attributes(&self, node: NodeId) -> Result<Attributes>;
    fn set_attributes(
        &self,
        caller: &Caller,
        node: NodeId,
        change: &AttributeChange,
    ) -> Result<Attributes>;
    fn read_link(&self, node: NodeId) -> Result<Vec<u8>>;

    fn make(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: &[u8],
        new: &NewNode,
    ) -> Result<Attributes>;
    /// Makes a file and opens it for writing. Without a name it lasts only while it is open, unless
    /// it is linked.
    fn create(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: Option<&[u8]>,
        new: &NewNode,
    ) -> Result<Attributes>;
    fn link(
        &self,
        caller: &Caller,
        node: NodeId,
        folder: NodeId,
        name: &[u8],
    ) -> Result<Attributes>;
    fn unlink(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()>;
    fn remove_folder(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()>;
    fn rename(
        &self,
        caller: &Caller,
        from: (NodeId, &[u8]),
        to: (NodeId, &[u8]),
        how: Rename,
    ) -> Result<()>;

    /// Opens a file or a folder. Returns whether what was read from it earlier is still good.
    fn open(&self, caller: &Caller, node: NodeId, how: Open) -> Result<bool>;
    /// Ends one [`Self::open`] or [`Self::create`].
    fn release(&self, node: NodeId, writing: bool);
    /// Returns less than `out` holds only at the end of the file.
    fn read(&self, node: NodeId, offset: u64, out: &mut [u8]) -> Result<usize>;
    fn write(
        &self,
        caller: &Caller,
        node: NodeId,
        offset: u64,
        bytes: &[u8],
        how: Write,
    ) -> Result<()>;
    fn allocate(
        &self,
        caller: &Caller,
        node: NodeId,
        offset: u64,
        bytes: u64,
        how: Allocate,
    ) -> Result<()>;
    fn seek(&self, node: NodeId, offset: u64, to: Seek) -> Result<u64>;
    /// Shares content instead of copying it. Returns how many bytes it took, which may be fewer
    /// than asked.
    fn copy(
        &self,
        caller: &Caller,
        from: (NodeId, u64),
        to: (NodeId, u64),
        bytes: u64,
    ) -> Result<u64>;
    /// Returns once every change so far is durable.
    fn sync(&self) -> Result<()>;

    /// Like [`Self::sync`], and it also fails if an earlier change to this node has been lost.
    fn sync_node(&self, _node: NodeId) -> Result<()> {
        self.sync()
    }

    /// Stands for every change so far, if one flush serves all the syncs that wait for it.
    fn sync_point(&self) -> Option<SyncPoint> {
        None
    }

    /// Does what it can for a node's sync while an earlier one is still waiting for the stores.
    fn prepare_sync(&self, _node: NodeId) {}

    /// Like [`Self::sync_node`], for the changes up to a point.
    fn sync_node_to(&self, node: NodeId, _: SyncPoint) -> Result<()> {
        self.sync_node(node)
    }

    /// Only a shared file system has locks of its own. Gives `EAGAIN` if another is in the way,
    /// which with `wait` it may take a second to do.
    fn lock(&self, _node: NodeId, _lock: Lock, _wait: bool) -> Result<()> {
        Err(Errno::NOSYS)
    }

    /// A lock that is in the way of this one.
    fn test_lock(&self, _node: NodeId, _lock: Lock) -> Result<Option<Lock>> {
        Err(Errno::NOSYS)
    }

    /// Offers the entries after `cookie`, with 0 for the start, until `accept` returns false. `.`
    /// and `..` are among them. An entry that stays in the folder is offered exactly once, whatever
    /// else changes.
    fn list(
        &self,
        caller: &Caller,
        folder: NodeId,
        cookie: u64,
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()>;

    fn get_xattr(&self, caller: &Caller, node: NodeId, name: &[u8]) -> Result<Vec<u8>>;
    fn list_xattrs(&self, node: NodeId) -> Result<Vec<Vec<u8>>>;
    fn set_xattr(&self, caller: &Caller, node: NodeId, name: &[u8], change: Xattr) -> Result<()>;

    /// Never waits for a store.
    fn usage(&self) -> Usage;

    /// Registers who is told when something that it may have cached changes by other means than
    /// this interface. It is called with no lock held.
    fn observe(&self, observer: Observer);
}
