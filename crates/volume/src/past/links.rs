//! Symbolic links that lead out of a folder of the past stay at its moment.

use std::os::unix::ffi::OsStrExt;

use super::{Past, Window};
use crate::rows::{Ino, ROOT, View};
use crate::{Result, path};

impl Past {
    /// What follows the marker to reach exactly this view from the mount.
    pub fn spell_moment(&self, view: &View) -> String {
        let (seq, top) = (view.until(), view.top());
        if seq <= self.base.until() && self.base.at(seq).top() == top {
            format!("={seq}")
        } else {
            format!("={seq}.{}", top.branch)
        }
    }

    /// The text that the kernel must follow to reach what the link reached then.
    pub fn link_target(&self, window: &Window, ino: Ino, target: &[u8]) -> Result<Vec<u8>> {
        let item = window.target.item();
        let marker = self.options.marker.as_deref().unwrap_or_default();
        let root_then = [b".", marker, self.spell_moment(&item.view).as_bytes()].concat();
        if target.starts_with(b"/") {
            let mount_point = self.options.mount_point.as_ref().map(|path| path.as_os_str().as_bytes());
            let inside = mount_point
                .and_then(|point| target.strip_prefix(point))
                .filter(|rest| rest.is_empty() || rest.starts_with(b"/"));
            return Ok(inside.map_or(target.to_vec(), |rest| {
                [&target[..target.len() - rest.len()], b"/", &root_then, rest].concat()
            }));
        }
        let (mut ups, mut rest) = (0, Vec::new());
        for name in path::names(target).filter(|name| *name != b".") {
            match name {
                b".." => ups += usize::from(rest.pop().is_none()),
                name => rest.push(name),
            }
        }
        if ups == 0 && ino != item.ino {
            return Ok(target.to_vec());
        }
        let folder =
            item.view.path_of(if ino == item.ino { item.folder } else { item.view.inode(ino)?.home.folder })?;
        // A client with a token takes another folder for the root.
        let top = self.options.served_root.map_or(ROOT, |root| root.0);
        let (top_then, top_depth) =
            (item.view.path_of(top).unwrap_or_default(), path::names(&self.base.path_of(top)?).count());
        let (own_depth, folder) = (path::names(&folder).count(), path::below(&folder, &top_then).unwrap_or_default());
        let folder_depth = path::names(folder).count();
        // How many names lead from the window to the link.
        let below = if ino == item.ino {
            0
        } else {
            (own_depth + 1).saturating_sub(path::names(&item.view.path_of(item.ino)?).count())
        };
        let to_mount_root = b"../".repeat((window.depth + below).saturating_sub(1 + top_depth));
        Ok(match ups {
            _ if ups < below => target.to_vec(),
            _ if ups <= folder_depth => [&to_mount_root[..], &root_then, folder, b"/", target].concat(),
            _ => [to_mount_root, b"../".repeat(ups - folder_depth), rest.join(&b'/')].concat(),
        })
    }
}
