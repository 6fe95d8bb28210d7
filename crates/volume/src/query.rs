//! Questions that commands ask by path. No kernel stands in front of these, so they check access themselves.

use annal_env::WallNanos;
use annal_fs::{Caller, Errno, FileSystem, Kind, NodeId};

use crate::present::acl::SEARCH;
use crate::{Files, Result, path};

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct VersionInfo {
    pub number: u64,
    pub time: WallNanos,
    pub kind: Kind,
    pub size: u64,
    pub user: u32,
    /// A path from the root that opens it, unless moments are switched off.
    pub path: Option<Vec<u8>>,
}

/// The nodes on a path, which are let go when this is dropped.
pub(crate) struct Walk<'a> {
    files: &'a Files,
    nodes: Vec<NodeId>,
}

impl Walk<'_> {
    pub fn end(&self) -> NodeId {
        self.nodes.last().copied().unwrap_or(NodeId::ROOT)
    }
}

impl Drop for Walk<'_> {
    fn drop(&mut self) {
        self.nodes.iter().for_each(|node| self.files.forget(*node, 1));
    }
}

impl Files {
    /// Follows a path from the root, through moments but not through symbolic links.
    pub(crate) fn walk(&self, caller: &Caller, path: &[u8]) -> Result<Walk<'_>> {
        let mut walk = Walk { files: self, nodes: Vec::new() };
        for name in path::names(path) {
            self.require(caller, walk.end(), SEARCH)?;
            walk.nodes.push(self.lookup(caller, walk.end(), name)?.found.ok_or(Errno::NOENT)?.node);
        }
        Ok(walk)
    }

    /// What the kernel would check against a node's attributes.
    fn require(&self, caller: &Caller, node: NodeId, wanted: u16) -> Result<()> {
        let Some((view, ino)) = self.past.inode_of(node)? else { return Ok(()) };
        view.require(caller, ino, &view.inode(ino)?, wanted)
    }

    /// The versions of a path, oldest first. It need not exist any more, and nor need its folder.
    pub fn versions(&self, caller: &Caller, path: &[u8]) -> Result<Vec<VersionInfo>> {
        // The deepest folder that exists decides which view is meant.
        let (mut folder, mut walk) = (path, None);
        while walk.is_none() {
            folder = path::split(folder).map_or(&[], |(parent, _)| parent);
            walk = match self.walk(caller, folder) {
                Err(crate::Error::Refused(Errno::NOENT)) if !folder.is_empty() => None,
                walk => Some(walk?),
            };
        }
        let node = walk.as_ref().map_or(NodeId::ROOT, Walk::end);
        self.require(caller, node, SEARCH)?;
        let spot = self.past.spot(&self.past.node(node)?)?;
        let opening = |marker: &Vec<u8>, number| {
            // A folder that is gone is reached through `all`, and so is everything below it.
            let gone =
                path[folder.len()..].iter().skip(1).position(|byte| *byte == b'/').map(|at| folder.len() + 1 + at);
            let reached = gone.map_or(path.to_vec(), |at| [&path[..at], marker, b"all", &path[at..]].concat());
            [if path.is_empty() { b"/." } else { &reached[..] }, marker, format!("v{number}").as_bytes()].concat()
        };
        let path = [&spot.path, &path[folder.len()..]].concat();
        let question = self.past.question(&spot.view, &path);
        let mut versions = Vec::new();
        for (number, version) in (1..).zip(&question.lineage(|_| false)?.versions) {
            let item = question.item_of(version)?;
            match self.past.require_in(caller, &item, SEARCH) {
                Err(crate::Error::Refused(Errno::ACCESS)) => continue,
                allowed => allowed?,
            }
            let size = item.view.named_inode(item.ino)?.size;
            let path = self.past.options.marker.as_ref().map(|marker| opening(marker, number));
            versions.push(VersionInfo {
                number,
                time: version.save.time,
                kind: item.kind,
                size,
                user: version.save.user,
                path,
            });
        }
        if versions.is_empty() { Err(Errno::NOENT.into()) } else { Ok(versions) }
    }
}
