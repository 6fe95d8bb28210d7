//! The past as nodes of a file system.
//!
//! Each spelling of a moment that the kernel holds is a *window*. A node number is a window's number and an inode
//! number, so the files below a window cost no memory, keep their hard links, and never collide with the present's.

mod access;
mod listing;
mod nodes;
mod windows;

pub(crate) use listing::DOTS;
pub(crate) use nodes::Node;
pub(crate) use windows::{Window, Windows, join_node, split_node};

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use annal_fs::{NodeId, Observer, Origin, Stale};

use parking_lot::Mutex;

use crate::catalog::Hold;
use crate::rows::{Ino, NOW, Name, ROOT, View};
use crate::watchers::Watcher;
use crate::{FilesOptions, Result, Volume};

/// The past of one mount.
pub(crate) struct Past {
    pub volume: Arc<Volume>,
    /// What the mount itself shows.
    pub base: View,
    pub _base_held: Hold,
    pub options: FilesOptions,
    pub windows: Mutex<Windows>,
    pub observer: OnceLock<Observer>,
}

impl Watcher for Past {
    fn invalidate(&self, stale: Stale) {
        self.observer.get().inspect(|observer| observer(stale, Origin::Command));
    }

    fn release_idle(&self) {
        self.windows.lock().release_idle(self.volume.engine.log.env().steady());
    }

    fn expect_erasure(&self, inodes: &BTreeSet<Ino>, names: &[&Name]) -> Result<Vec<Stale>> {
        self.windows.lock().expect_gaps();
        if self.base.until() == NOW {
            return Ok(Vec::new());
        }
        // The kernel caches a mounted moment as it does the present.
        let mut names: Vec<Name> = names.iter().map(|name| (*name).clone()).collect();
        let mut stale = Vec::new();
        for ino in inodes {
            let Some(inode) = self.base.find_inode(*ino)? else { continue };
            stale.push(Stale::Node(NodeId(*ino)));
            if *ino != ROOT {
                names.extend(self.volume.read_locked(|| self.base.names(*ino, &inode).collect::<Result<Vec<_>>>())?);
            }
        }
        for Name { folder, name } in names {
            stale.extend([Stale::Name(NodeId(folder), name), Stale::Node(NodeId(folder))]);
        }
        Ok(stale)
    }

    fn finish_erasure(&self, mut stale: Vec<Stale>) {
        stale.extend(self.windows.lock().after_erasure());
        for stale in stale {
            self.invalidate(stale);
        }
    }
}

impl Past {
    /// What follows the marker to reach exactly this view from the mount.
    pub fn spell_moment(&self, view: &View) -> String {
        let seq = view.until();
        let top = view.top();
        if seq <= self.base.until() && self.base.at(seq).top() == top {
            format!("={seq}")
        } else {
            format!("={seq}.{}", top.branch)
        }
    }
}
