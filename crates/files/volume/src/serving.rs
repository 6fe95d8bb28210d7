//! What a server asks about nodes, beyond the file system interface.

use std::any::Any;
use std::sync::atomic::Ordering;

use annal_fs::{Attributes, Caller, Errno, FileSystem, Kind, NodeId, Rights};
use annal_log::codec::encode;

use crate::error::unless;
use crate::past::{Node, join_node, split_node};
use crate::present::acl::{READ, SEARCH};
use crate::rules::Judge;
use crate::{Files, Result, Volume};

/// Called with a branch before a command changes many of its files. What it returns is dropped afterwards.
pub type Hush = Box<dyn Fn(u32) -> Box<dyn Any> + Send + Sync>;

/// How far a reader has followed a writer elsewhere.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Followed {
    /// Grows whenever anything may have changed.
    pub changes: u64,
    /// Grows with each [`Volume::note_upheaval`].
    pub upheavals: u64,
}

pub struct Description {
    pub attributes: Attributes,
    pub parent: NodeId,
    pub has_xattrs: bool,
    /// Differs whenever the content does.
    pub content_tag: [u8; 16],
    /// Also stays the same while only the name or attributes change. A crash may give the number of an unsynced
    /// content to another, so nothing may be cached under it.
    pub content_version: u64,
    /// For a symbolic link.
    pub target: Vec<u8>,
}

/// Says what one caller may do. It remembers folders, so it must not outlast a change to them.
pub struct Inspector<'a> {
    files: &'a Files,
    caller: &'a Caller,
    judge: Option<Judge<'a>>,
}

impl Inspector<'_> {
    /// Fails with `EACCES` if the caller may not even know that the node is there.
    pub fn rights(&mut self, node: NodeId) -> annal_fs::Result<Rights> {
        let (Some(judge), past, caller) = (&mut self.judge, &self.files.past, self.caller) else {
            return Ok(Rights::ALL);
        };
        let allows =
            |check: Result<()>, right| Ok::<_, Errno>(unless(Errno::ACCESS, check)?.map_or(Rights::NONE, |()| right));
        match past.node(node)? {
            Node::Base(ino) => {
                let then = judge.rights(&past.base, ino)?.ok_or(Errno::ACCESS)?;
                Ok(then & past.cap_on_base(judge, ino)?)
            }
            Node::Past(window, ino) => {
                let then = judge.rights(&window.target.item().view, ino)?.ok_or(Errno::ACCESS)?;
                let read = allows(past.require_now(caller, &window, ino, READ), Rights::READ)?;
                Ok(then & (read | allows(past.require_now(caller, &window, ino, SEARCH), Rights::PASS)?))
            }
            Node::Made(window) => {
                past.require_way_to(caller, &window.target)?;
                Ok(Rights::PASS | allows(past.require_listing(caller, &window), Rights::READ)?)
            }
        }
    }
}

impl Files {
    pub fn inspector<'a>(&'a self, caller: &'a Caller) -> Inspector<'a> {
        Inspector { files: self, caller, judge: caller.guest.as_deref().map(Judge::new) }
    }

    pub fn branch(&self) -> u32 {
        self.past.base.branch()
    }

    pub fn shows_moment_before(&self, moment: u64) -> bool {
        self.past.base.until() < moment
    }

    /// Has the mounts of this branch drop what has been changed through this, and not through them.
    pub fn announce(&self, stale: &annal_fs::Stale) {
        if let annal_fs::Stale::Node(node) = stale {
            self.volume().state.lock().note_replaced(self.branch(), node.0);
        }
        self.volume().watchers_of(self.branch()).iter().for_each(|watcher| watcher.invalidate(stale.clone()));
    }

    /// For before a file's name is removed, while some clients have not said what they have open.
    pub fn await_clients(&self, file: NodeId) {
        self.volume().lock(&self.past.base).await_clients(file.0);
    }

    /// Whether a node of the present has access rules of its own.
    pub fn has_rules(&self, node: NodeId) -> annal_fs::Result<bool> {
        Ok(!self.past.base.rules(node.0)?.is_empty())
    }

    /// Whether anything of the past has been looked up, and not forgotten.
    pub fn shows_past(&self) -> bool {
        !self.past.windows.lock().is_empty()
    }

    /// `None` for a node that only lists or describes the past.
    pub fn describe(&self, node: NodeId) -> annal_fs::Result<Option<Description>> {
        let _untraced = annal_fs::Acting::new(None);
        let Some((view, ino)) = self.past.inode_of(node)? else { return Ok(None) };
        let (attributes, inode) = (self.attributes(node)?, view.last_inode(ino)?.ok_or(Errno::NOENT)?);
        // One that a client holds outlasts its name.
        let is_link = inode.kind == Kind::Symlink && view.find_inode(ino)?.is_some();
        let version = encode(&(ino, inode.written, inode.changed, inode.size, &inode.body));
        let content = view.tables.tag(&encode(&(ino, inode.written, inode.size)));
        let mut state = self.volume().state.lock();
        if inode.written == state.counters.seq {
            // Otherwise the next write could join this one, and have its number.
            state.seal();
        }
        drop(state);
        Ok(Some(Description {
            attributes,
            parent: join_node(split_node(node).0, inode.home.folder.max(1)),
            has_xattrs: inode.xattr_bytes > 0,
            content_tag: view.tables.tag(&version),
            content_version: u128::from_le_bytes(content) as u64,
            target: if is_link { self.read_link(node)? } else { Vec::new() },
        }))
    }
}

impl Volume {
    pub fn set_hush(&self, hush: Hush) {
        assert!(self.hush.set(hush).is_ok(), "a volume has one server");
    }

    /// Whether it is cheap to read rows that may not be wanted.
    pub fn has_rows_at_hand(&self) -> bool {
        self.engine.index.is_at_hand()
    }

    /// Tells followers that the past has changed, or who may see it.
    pub fn note_upheaval(&self) {
        if self.log().is_writable() {
            let mut state = self.state.lock();
            state.counters.upheavals += 1;
            self.engine.note_transaction();
        }
    }

    /// For a reader whose users, if any, are served only after [`Self::catch_up`]. It then looks less often by itself.
    pub fn stand_by(&self) {
        self.engine.stand_by();
    }

    /// For a reader. Returns once it has all that was durable when this was called.
    pub fn catch_up(&self) -> Result<Followed> {
        self.engine.follow(self)?;
        let state = self.state.lock();
        Ok(Followed { changes: self.followed.load(Ordering::Relaxed), upheavals: state.counters.upheavals })
    }

    /// What can still be written, as last measured.
    pub fn free_bytes(&self) -> u64 {
        self.engine.free_bytes()
    }
}
