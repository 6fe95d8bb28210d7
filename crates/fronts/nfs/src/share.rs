//! One volume: its handles, and the views of its past that clients are using.
//!
//! Inode numbers are never reused, so a handle of the present is one and needs no table. A handle
//! of the past lasts only as long as its view, because `1h` or `prev` would later mean something
//! else.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use annal_fs::{Attributes, Errno, Kind, NodeId, Result};
use annal_gate::{Export, Held, Tree};
use parking_lot::Mutex;

use crate::open_files::OpenFiles;
use crate::xdr::BAD_HANDLE;

const MAX_VIEWS: usize = 384;
const VIEWS_LAST: Duration = Duration::from_secs(3600);
/// A folder of the past keeps its moment while it is used this often.
const PINNED_FOR: Duration = Duration::from_secs(60);

pub struct Share {
    pub export: Arc<Export>,
    pub open_files: OpenFiles,
    /// Differs after a restart.
    pub start: u64,
    past_folders: Mutex<HashMap<u64, PastFolder>>,
}

struct PastFolder {
    root: Held,
    folder: NodeId,
    name: Vec<u8>,
    used: Instant,
    /// A client has mounted it, and could not look it up again.
    is_mounted: bool,
}

fn view_of(node: NodeId) -> u64 {
    node.0 >> NodeId::INODE_BITS
}

/// The export's identity, the node, and for the past the server's start.
pub fn parse_handle(handle: &[u8]) -> Result<[u64; 3]> {
    let ([identity, node, start], []) = handle.as_chunks() else {
        return Err(BAD_HANDLE);
    };
    Ok([identity, node, start].map(|part| u64::from_be_bytes(*part)))
}

impl Share {
    pub fn new(export: Arc<Export>, start: u64) -> Self {
        Self {
            export,
            open_files: OpenFiles::default(),
            start,
            past_folders: Mutex::default(),
        }
    }

    pub fn handle(&self, node: NodeId) -> Vec<u8> {
        [
            self.export.identity,
            node.0,
            if view_of(node) == 0 { 0 } else { self.start },
        ]
        .map(u64::to_be_bytes)
        .concat()
    }

    pub fn resolve(&self, tree: &Tree, handle: &[u8]) -> Result<Attributes> {
        let [identity, node, start] = parse_handle(handle)?;
        let node = NodeId(node);
        let touch = |view: &mut PastFolder| view.used = Instant::now();
        if identity != self.export.identity {
            return Err(Errno::XDEV);
        } else if view_of(node) != 0
            && (start != self.start
                || self
                    .past_folders
                    .lock()
                    .get_mut(&view_of(node))
                    .map(touch)
                    .is_none())
        {
            return Err(Errno::STALE);
        }
        match tree.files.attributes(node) {
            Err(Errno::NOENT) | Ok(Attributes { links: 0, .. }) => Err(Errno::STALE),
            found => found,
        }
    }

    pub fn look_up(&self, tree: &Tree, folder: NodeId, name: &[u8]) -> Result<Attributes> {
        let root = tree.entry(folder, name)?;
        let found = root.attributes;
        let mut past_folders = self.past_folders.lock();
        if view_of(found.node) == view_of(folder) {
            return Ok(found);
        } else if past_folders.len() >= MAX_VIEWS {
            past_folders
                .iter()
                .min_by_key(|(_, view)| view.used)
                .map(|(number, _)| *number)
                .and_then(|oldest| past_folders.remove(&oldest));
        }
        let is_mounted = past_folders
            .get(&view_of(found.node))
            .is_some_and(|view| view.is_mounted);
        past_folders.insert(
            view_of(found.node),
            PastFolder {
                root,
                folder,
                name: name.to_vec(),
                used: Instant::now(),
                is_mounted,
            },
        );
        Ok(found)
    }

    pub fn note_mounted(&self, node: NodeId) {
        self.past_folders
            .lock()
            .entry(view_of(node))
            .and_modify(|view| view.is_mounted = true);
    }

    /// A client keeps a name for as long as its folder is unchanged, and only asks for its
    /// attributes at each open. So this is the place to tell it that `x@@prev` has come to mean
    /// something else.
    pub fn require_same_meaning(&self, tree: &Tree, handle: &[u8]) -> Result<()> {
        let node = NodeId(parse_handle(handle)?[1]);
        let past_folders = self.past_folders.lock();
        let is_in_use = |view: &PastFolder| match view.root.attributes.kind {
            Kind::Folder => view.is_mounted || view.used.elapsed() < PINNED_FOR,
            _ => self.open_files.is_being_read(node),
        };
        let Some(view) = past_folders
            .get(&view_of(node))
            .filter(|view| view.root.node() == node && !is_in_use(view))
        else {
            return Ok(());
        };
        let old = view.root.attributes;
        let folder = view.folder;
        let name = view.name.clone();
        drop(past_folders);
        let inode = |of: &Attributes| (of.node.0 << (64 - NodeId::INODE_BITS), of.changed, of.size);
        let is_same = |new: &Attributes| {
            new.node == node || (old.kind != Kind::Folder && inode(new) == inode(&old))
        };
        match tree.find(folder, &name) {
            Ok(found) if found.as_ref().is_none_or(|new| !is_same(&new.attributes)) => {
                self.past_folders.lock().remove(&view_of(node));
                Err(Errno::STALE)
            }
            _ => Ok(()),
        }
    }

    pub fn parent_of_view(&self, node: NodeId) -> Option<NodeId> {
        self.past_folders
            .lock()
            .get(&view_of(node))
            .filter(|view| view.root.node() == node)
            .map(|view| view.folder)
    }

    /// Differs whenever writes that were not committed may have been lost.
    pub fn verifier(&self, tree: &Tree) -> u64 {
        self.start.wrapping_add(tree.shortcuts.losses())
    }

    pub fn tick(&self) {
        self.open_files.close_quiet();
        self.past_folders
            .lock()
            .retain(|_, view| view.used.elapsed() < VIEWS_LAST);
    }
}
