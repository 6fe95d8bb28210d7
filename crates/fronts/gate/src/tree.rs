//! A file system as one caller sees it, with lookups and open files that end when they are dropped.

use std::sync::Arc;

use annal_fs::{
    Attributes, Caller, Errno, FileSystem, Kind, MAX_SPELLING_BYTES, NewNode, NodeId, Open, Result,
    Stale,
};

/// The file system must check every right itself, unless the caller has them all.
#[derive(Clone)]
pub struct Tree {
    pub files: Arc<dyn FileSystem>,
    pub caller: Caller,
    pub shortcuts: Arc<dyn Shortcuts>,
}

/// What can be done beside the file system interface, by whoever is in the volume's own process.
pub trait Shortcuts: Send + Sync {
    /// Reads an open file past every cache, if that gives the same.
    fn read(&self, _node: NodeId, _offset: u64, _out: &mut [u8]) -> Option<Result<usize>> {
        None
    }

    /// What the rules allow.
    fn rights(&self, _node: NodeId) -> Result<annal_fs::Rights> {
        Ok(annal_fs::Rights::ALL)
    }

    /// Differs whenever a file's content does, and stays when only its name or attributes change.
    fn content_version(&self, _node: NodeId) -> Option<u64> {
        None
    }

    /// Grows each time that changes are lost after they seemed to have been made.
    fn losses(&self) -> u64 {
        0
    }

    /// Tells a mount that no lease protects of a change.
    fn announce(&self, _stale: Stale) {}
}

impl Shortcuts for () {}

/// A node that stays valid while this lasts.
pub struct Held {
    files: Arc<dyn FileSystem>,
    /// As they were when it was found.
    pub attributes: Attributes,
}

pub struct Opened {
    tree: Tree,
    pub node: NodeId,
    pub is_writing: bool,
}

pub struct Entry {
    pub name: Vec<u8>,
    pub cookie: u64,
    pub node: NodeId,
    pub kind: Kind,
    /// If they cost nothing. Its node is then valid for as long as the folder's is.
    pub attributes: Option<Attributes>,
}

pub fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/')
        .filter(|name| !name.is_empty())
}

/// Refuses what no kernel would pass on as a name.
pub fn require_name(name: &[u8]) -> Result<&[u8]> {
    let is_none = matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0);
    match name.len() {
        _ if is_none => Err(Errno::INVAL),
        ..=MAX_SPELLING_BYTES => Ok(name),
        _ => Err(Errno::NAMETOOLONG),
    }
}

impl Held {
    pub fn node(&self) -> NodeId {
        self.attributes.node
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.files.forget(self.attributes.node, 1);
    }
}

impl Opened {
    /// Returns less than `out` holds only at the end of the file.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<usize> {
        self.tree
            .shortcuts
            .read(self.node, offset, out)
            .unwrap_or_else(|| self.tree.files.read(self.node, offset, out))
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.tree.files.release(self.node, self.is_writing);
    }
}

impl Tree {
    /// The same, for a front end whose changes are listed under this name.
    pub fn used_by(mut self, program: &str) -> Self {
        self.caller.program = Some(annal_fs::Program::new(0, program));
        self
    }

    /// For a node of the present, which needs no lookup, or one that has just been looked up.
    pub fn hold(&self, attributes: Attributes) -> Held {
        Held {
            files: self.files.clone(),
            attributes,
        }
    }

    pub fn root(&self) -> Result<Held> {
        self.files
            .attributes(NodeId::ROOT)
            .map(|root| self.hold(root))
    }

    pub fn find(&self, folder: NodeId, name: &[u8]) -> Result<Option<Held>> {
        Ok(self
            .files
            .lookup(&self.caller, folder, require_name(name)?)?
            .found
            .map(|found| self.hold(found)))
    }

    pub fn entry(&self, folder: NodeId, name: &[u8]) -> Result<Held> {
        self.find(folder, name)?.ok_or(Errno::NOENT)
    }

    /// Follows a path from the root, through moments but not through symbolic links.
    pub fn walk(&self, path: &[u8]) -> Result<Held> {
        names(path).try_fold(self.root()?, |above, name| match above.attributes.kind {
            Kind::Folder => self.entry(above.node(), name),
            _ => Err(Errno::NOTDIR),
        })
    }

    /// Some of the entries after `cookie`, with `.` and `..`. There are none only at the end.
    pub fn page(&self, folder: NodeId, cookie: u64, most: usize) -> Result<Vec<Entry>> {
        let mut page = Vec::new();
        let listed = self.files.list(&self.caller, folder, cookie, &mut |entry| {
            let name = entry.name.to_vec();
            let attributes = entry.lookup.and_then(|lookup| lookup.found);
            let has_room = page.len() < most;
            if has_room {
                page.push(Entry {
                    name,
                    cookie: entry.cookie,
                    node: entry.node,
                    kind: entry.kind,
                    attributes,
                });
            }
            has_room
        });
        for found in page.iter().filter_map(|entry| entry.attributes) {
            self.files.forget(found.node, 1);
        }
        listed.map(|()| page)
    }

    /// Offers each name in a folder with what it leads to, until `accept` returns false.
    pub fn each_entry(
        &self,
        folder: NodeId,
        mut accept: impl FnMut(&[u8], &Attributes) -> Result<bool>,
    ) -> Result<()> {
        let mut cookie = 0;
        loop {
            let page = self.page(folder, cookie, 1024)?;
            let Some(last) = page.last() else {
                return Ok(());
            };
            cookie = last.cookie;
            for entry in page
                .iter()
                .filter(|entry| require_name(&entry.name).is_ok())
            {
                let held = if entry.attributes.is_none() {
                    self.find(folder, &entry.name)?
                } else {
                    None
                };
                if let Some(found) = entry
                    .attributes
                    .or(held.as_ref().map(|held| held.attributes))
                    && !accept(&entry.name, &found)?
                {
                    return Ok(());
                }
            }
        }
    }

    /// Fails unless every change since [`Shortcuts::losses`] gave this count is durable. A plain
    /// sync tells of a loss only once, and perhaps to someone else who shares the tree.
    pub fn sync_since(&self, losses: u64) -> Result<()> {
        self.files.sync().or_else(|_| self.files.sync())?;
        if self.shortcuts.losses() == losses {
            Ok(())
        } else {
            Err(Errno::IO)
        }
    }

    /// Finds out by trying, in a way that leaves no trace.
    pub fn require_writable(&self, of: &Attributes) -> Result<()> {
        if of.kind == Kind::Folder {
            self.create(of.node, None, 0o600).map(drop)
        } else {
            self.open(of.node, true).map(drop)
        }
    }

    pub fn open(&self, node: NodeId, is_writing: bool) -> Result<Opened> {
        self.files.open(
            &self.caller,
            node,
            Open {
                writing: is_writing,
            },
        )?;
        Ok(Opened {
            tree: self.clone(),
            node,
            is_writing,
        })
    }

    pub fn create(
        &self,
        folder: NodeId,
        name: Option<&[u8]>,
        mode: u16,
    ) -> Result<(Attributes, Opened)> {
        let made = self.files.create(
            &self.caller,
            folder,
            name.map(require_name).transpose()?,
            &NewNode::new(Kind::File, mode),
        )?;
        Ok((
            made,
            Opened {
                tree: self.clone(),
                node: made.node,
                is_writing: true,
            },
        ))
    }

    pub fn make(&self, folder: NodeId, name: &[u8], new: &NewNode) -> Result<Attributes> {
        if new.kind == Kind::Symlink && (new.target.is_empty() || new.target.contains(&0)) {
            return Err(Errno::INVAL);
        }
        self.files
            .make(&self.caller, folder, require_name(name)?, new)
    }

    pub fn remove(&self, folder: NodeId, name: &[u8], is_folder: bool) -> Result<()> {
        let files = &self.files;
        let name = require_name(name)?;
        if is_folder {
            files.remove_folder(&self.caller, folder, name)
        } else {
            files.unlink(&self.caller, folder, name)
        }
    }

    pub fn rename(&self, from: (NodeId, &[u8]), to: (NodeId, &[u8])) -> Result<()> {
        let from = (from.0, require_name(from.1)?);
        let to = (to.0, require_name(to.1)?);
        self.files
            .rename(&self.caller, from, to, annal_fs::Rename::Replace)
    }
}
