//! The past as nodes of a file system.
//!
//! Each spelling of a moment that the kernel holds is a *window*. A node number is a window's number and an inode
//! number, so the files below a window cost no memory, keep their hard links, and never collide with the present's.

mod access;
mod links;
mod listing;
mod nodes;
mod windows;

pub(crate) use listing::DOTS;
pub(crate) use nodes::Node;
pub(crate) use windows::{Window, Windows, join_node, split_node};

use std::sync::{Arc, OnceLock};

use annal_fs::{NodeId, Observer, Origin, Stale};

use parking_lot::Mutex;

use crate::catalog::Hold;
use crate::rows::{NOW, View};
use crate::watchers::Watcher;
use crate::{FilesOptions, Volume};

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

    fn drop_past(&self) {
        let mut stale = self.windows.lock().revoke_all();
        if self.base.until() != NOW {
            let names = self.base.entries(NodeId::ROOT.0, 0).flatten();
            stale.extend(names.map(|(key, _)| Stale::Name(NodeId::ROOT, key.name_after(2).to_vec())));
        }
        stale.into_iter().for_each(|stale| self.invalidate(stale));
    }
}
