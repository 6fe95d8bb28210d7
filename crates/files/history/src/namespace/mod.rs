//! A branch's present and its past as the nodes of one tree.
//!
//! Each spelling of a moment that the kernel holds is a *window*. A node number is a window's
//! number and an inode number, so the files below a window cost no memory, keep their hard links,
//! and never collide with the present's.

mod access;
mod listing;
mod nodes;
mod subject;
mod windows;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use annal_env::sync::Mutex;
use annal_fs::{NodeId, Observer, Origin, Stale};
use annal_rows::{Database, Hold, Ino, NOW, Name, ROOT, Result, View, Watcher};

use crate::History;

pub use listing::DOTS;
pub use nodes::Node;
pub use subject::{Subject, Walk};
pub use windows::{Window, Windows, join_node, split_node};

#[derive(Clone, Debug)]
pub struct FilesOptions {
    /// What parts a name from a moment. With none, the past cannot be reached by name.
    pub marker: Option<Vec<u8>>,
    pub read_only: bool,
    /// The branch to show, if it is not the first.
    pub branch: Option<String>,
    /// A moment to show in place of the present, as it is written after the marker.
    pub at: Option<String>,
    /// Where the root appears on this machine, if it does.
    pub mount_point: Option<PathBuf>,
    /// For a client, what it takes for the root. Its node numbers of the past are unlikely to be an
    /// earlier one's.
    pub served_root: Option<NodeId>,
    /// For the holder of a token, the first moment that they may see.
    pub past_starts: u64,
}

impl Default for FilesOptions {
    fn default() -> Self {
        Self {
            marker: Some(b"@@".to_vec()),
            read_only: false,
            branch: None,
            at: None,
            mount_point: None,
            served_root: None,
            past_starts: 0,
        }
    }
}

/// What one mount, client or command sees.
pub struct Namespace {
    pub history: Arc<History>,
    pub db: Arc<Database>,
    /// What its root shows.
    pub base: View,
    _base_held: Hold,
    pub options: FilesOptions,
    pub windows: Mutex<Windows>,
    pub observer: OnceLock<Observer>,
}

impl Watcher for Namespace {
    fn invalidate(&self, stale: Stale) {
        if let Some(observer) = self.observer.get() {
            observer(stale, Origin::Command);
        }
    }

    fn release_idle(&self) {
        self.windows.lock().release_idle(self.db.env().steady());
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
            let Some(inode) = self.base.find_inode(*ino)? else {
                continue;
            };
            stale.push(Stale::Node(ino.node()));
            if *ino != ROOT {
                names.extend(self.db.read(&self.base, |base| {
                    base.names(*ino, &inode).collect::<Result<Vec<_>>>()
                })?);
            }
        }
        for Name { folder, name } in names {
            stale.extend([Stale::Name(folder.node(), name), Stale::Node(folder.node())]);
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

impl Namespace {
    pub fn new(history: &Arc<History>, options: FilesOptions) -> Result<Arc<Self>> {
        let db = history.db.clone();
        let branch = db
            .catalog()
            .require_branch(options.branch.as_deref().unwrap_or("main"))?;
        let present = db.present_of(branch);
        let (base, _base_held) = match &options.at {
            Some(moment) => db.freeze(&history.moment(&present, moment)?)?,
            None => (present.clone(), db.hold(&present)?),
        };
        let windows = match options.served_root {
            Some(_) => Windows::for_client(u32::from_le_bytes(db.env().random())),
            None => Windows::new(db.memory_bytes / 32),
        };
        let watched = options.at.is_none().then_some(branch);
        let is_mounted = options.mount_point.is_some() || options.served_root.is_some();
        let names = Arc::new(Self {
            history: history.clone(),
            db,
            base,
            _base_held,
            options,
            windows: Mutex::new(windows),
            observer: OnceLock::new(),
        });
        let mut watchers = history.db.watchers.lock();
        history.db.require_kept(&names.base)?; // The branch may have been deleted meanwhile.
        watchers.add(watched, is_mounted, Arc::<Self>::downgrade(&names));
        Ok(names)
    }

    /// For when its front end has ended, although something may still refer to it.
    pub fn detach(self: &Arc<Self>) {
        let watcher: std::sync::Weak<dyn Watcher> = Arc::<Self>::downgrade(self);
        self.db.watchers.lock().remove(&watcher);
    }

    /// Whether no other mount, client or job has its branch. Each has its own caches in a kernel.
    pub fn is_only_mount(&self) -> bool {
        self.db.watchers.lock().mounts_of(self.base.branch()) <= 1
    }

    pub fn marker(&self) -> Option<&[u8]> {
        self.options.marker.as_deref()
    }

    /// Whether it shows a present that may be changed through it.
    pub fn is_changeable(&self) -> bool {
        !self.options.read_only && self.base.until() == NOW
    }

    /// Tells the front end of what a call has made stale, beyond what that implies.
    pub fn report(&self, stale: Vec<Stale>) {
        let Some(observer) = self.observer.get() else {
            return;
        };
        for stale in stale {
            observer(stale, Origin::Call);
        }
    }

    /// What follows the marker to reach exactly this view from the mount.
    pub fn spell_moment(&self, view: &View) -> String {
        let seq = view.until();
        let top = view.top();
        if seq <= self.base.until() && self.base.at(seq).top() == top {
            format!("={seq}")
        } else {
            format!("={seq}.{}", top.branch.0)
        }
    }
}
