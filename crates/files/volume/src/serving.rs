//! What a server asks about nodes, beyond the file system interface.

use annal_fs::{Attributes, Caller, Errno, FileSystem, Kind, NodeId, Rights, Stale};
use annal_history::{Node, join_node, split_node};
use annal_log::codec::encode;
use annal_rows::acl::{READ, SEARCH};
use annal_rows::{Judge, ROOT, unless};

use crate::{BranchId, Files, Ino, Result};

pub struct Description {
    pub attributes: Attributes,
    pub parent: NodeId,
    pub has_xattrs: bool,
    /// Differs whenever the content does.
    pub content_tag: [u8; 16],
    /// Also stays the same while only the name or attributes change. A crash may give the number of
    /// an unsynced content to another, so nothing may be cached under it.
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
        let (Some(judge), names, caller) = (&mut self.judge, &self.files.names, self.caller) else {
            return Ok(Rights::ALL);
        };
        let allows = |check: Result<()>, right| {
            Ok::<_, Errno>(unless(Errno::ACCESS, check)?.map_or(Rights::NONE, |()| right))
        };
        match names.node(node)? {
            Node::Base(ino) => {
                let then = judge.rights(&names.base, ino)?.ok_or(Errno::ACCESS)?;
                Ok(then & names.cap_on_base(judge, ino)?)
            }
            Node::Past(window, ino) => {
                let then = judge
                    .rights(&window.target.item().view, ino)?
                    .ok_or(Errno::ACCESS)?;
                let read = allows(names.require_now(caller, &window, ino, READ), Rights::READ)?;
                Ok(then
                    & (read
                        | allows(
                            names.require_now(caller, &window, ino, SEARCH),
                            Rights::PASS,
                        )?))
            }
            Node::Made(window) => {
                names.require_way_to(caller, &window.target)?;
                Ok(Rights::PASS | allows(names.require_listing(caller, &window), Rights::READ)?)
            }
        }
    }
}

impl Files {
    pub fn inspector<'a>(&'a self, caller: &'a Caller) -> Inspector<'a> {
        Inspector {
            files: self,
            caller,
            judge: caller.guest.as_deref().map(Judge::new),
        }
    }

    /// Whether changes to its branch are waiting for a large transaction to end.
    pub fn is_gated(&self) -> bool {
        self.branch.as_ref().is_some_and(|branch| branch.is_gated())
    }

    pub fn branch(&self) -> BranchId {
        self.names.base.branch()
    }

    pub fn shows_moment_before(&self, moment: u64) -> bool {
        self.names.base.until().0 < moment
    }

    /// Has the mounts of this branch drop what has been changed through this, and not through them.
    pub fn announce(&self, stale: &Stale) {
        if let (Stale::Node(node), Some(branch)) = (stale, &self.branch) {
            branch.note_replaced(Ino(node.0));
        }
        for watcher in self.names.db.watchers_of(self.branch()) {
            watcher.invalidate(stale.clone());
        }
    }

    /// For before a file's name is removed, while some clients have not said what they have open.
    pub fn await_clients(&self, file: NodeId) {
        if let Some(branch) = &self.branch {
            branch.lock().await_clients(Ino(file.0));
        }
    }

    /// Whether a node of the present has access rules of its own.
    pub fn has_rules(&self, node: NodeId) -> annal_fs::Result<bool> {
        Ok(!self.names.base.rules(Ino(node.0))?.is_empty())
    }

    /// Whether anything of the past has been looked up, and not forgotten.
    pub fn shows_past(&self) -> bool {
        !self.names.windows.lock().is_empty()
    }

    /// `None` for a node that only lists or describes the past.
    pub fn describe(&self, node: NodeId) -> annal_fs::Result<Option<Description>> {
        let _untraced = annal_fs::Acting::new(None);
        let Some((view, ino)) = self.names.inode_of(node)? else {
            return Ok(None);
        };
        let attributes = self.attributes(node)?;
        let inode = view.last_inode(ino)?.ok_or(Errno::NOENT)?;
        // One that a client holds outlasts its name.
        let is_link = inode.kind == Kind::Symlink && view.find_inode(ino)?.is_some();
        let version = encode(&(ino, inode.written, inode.changed, inode.size, &inode.body));
        let content = view.tables.tag(&encode(&(ino, inode.written, inode.size)));
        if inode.written == self.names.db.newest() {
            // Otherwise the next write could join this one, and have its number.
            self.names.db.close_moment();
        }
        Ok(Some(Description {
            attributes,
            parent: join_node(split_node(node).0, inode.home.folder.max(ROOT)),
            has_xattrs: inode.xattr_bytes > 0,
            content_tag: view.tables.tag(&version),
            content_version: u128::from_le_bytes(content) as u64,
            target: if is_link {
                self.read_link(node)?
            } else {
                Vec::new()
            },
        }))
    }
}
