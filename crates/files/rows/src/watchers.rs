//! Whoever has a branch open, and must hear of what commands do to it.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use annal_fs::Stale;

use crate::{BranchId, Database, Ino, Name, Result};

pub trait Watcher: Send + Sync {
    /// Returns once what is stale can no longer be seen.
    fn invalidate(&self, stale: Stale);
    /// Stops holding the moments that nobody is reading.
    fn release_idle(&self);
    /// The past of these inodes and names is about to be erased. Returns what that will make stale.
    fn expect_erasure(&self, inodes: &BTreeSet<Ino>, names: &[&Name]) -> Result<Vec<Stale>>;
    /// Returns once what has been erased can no longer be seen. The rest of the past stays in use.
    fn finish_erasure(&self, stale: Vec<Stale>);
}

struct Entry {
    /// `None` if it shows a moment that stays as it is.
    branch: Option<BranchId>,
    is_mounted: bool,
    watcher: Weak<dyn Watcher>,
}

#[derive(Default)]
pub struct Watchers(Vec<Entry>);

impl Watchers {
    pub fn add(&mut self, branch: Option<BranchId>, is_mounted: bool, watcher: Weak<dyn Watcher>) {
        self.0.retain(|entry| entry.watcher.strong_count() > 0);
        self.0.push(Entry {
            branch,
            is_mounted,
            watcher,
        });
    }

    pub fn remove(&mut self, watcher: &Weak<dyn Watcher>) {
        self.0.retain(|entry| !entry.watcher.ptr_eq(watcher));
    }

    fn on(&self, branch: BranchId) -> impl Iterator<Item = &Entry> {
        self.0
            .iter()
            .filter(move |entry| entry.branch == Some(branch) && entry.watcher.strong_count() > 0)
    }

    pub fn has_branch(&self, branch: BranchId) -> bool {
        self.on(branch).next().is_some()
    }

    pub fn is_mounted(&self, branch: BranchId) -> bool {
        self.mounts_of(branch) > 0
    }

    pub fn mounts_of(&self, branch: BranchId) -> usize {
        self.on(branch).filter(|entry| entry.is_mounted).count()
    }
}

impl Database {
    pub fn watchers_of(&self, branch: BranchId) -> Vec<Arc<dyn Watcher>> {
        self.watchers
            .lock()
            .on(branch)
            .filter_map(|entry| entry.watcher.upgrade())
            .collect()
    }

    pub fn all_watchers(&self) -> Vec<Arc<dyn Watcher>> {
        self.watchers
            .lock()
            .0
            .iter()
            .filter_map(|entry| entry.watcher.upgrade())
            .collect()
    }
}
