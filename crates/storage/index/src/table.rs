//! A tree for those who only read it.

use std::sync::Arc;

use annal_log::Result;
use bytes::Bytes;

use crate::scan::{Reach, Scan, after_prefix};
use crate::tree::Tree;

#[derive(Clone)]
pub struct Table {
    tree: Arc<Tree>,
    reach: Reach,
}

impl Table {
    pub fn new(tree: Arc<Tree>) -> Self {
        Self {
            tree,
            reach: Reach::Stores,
        }
    }

    /// For reading under a lock. A read that needs a store fails with `WouldWait`, so that its
    /// caller can let go of the lock, call [`crate::Index::fetch`], and start again. A slow store
    /// then holds up nobody else.
    pub fn local(&self) -> Self {
        Self {
            tree: self.tree.clone(),
            reach: Reach::Local,
        }
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.tree.get_within(key, self.reach)
    }

    /// The rows from `from` up to but not including `to`. Changes made meanwhile may or may not be
    /// seen.
    pub fn scan(&self, from: &[u8], to: &[u8]) -> Scan {
        self.tree.scan_with(from, to, None, true, self.reach)
    }

    /// The rows from `from` whose keys start with its first `prefix_bytes`.
    pub fn scan_prefix(&self, from: &[u8], prefix_bytes: usize) -> Scan {
        self.scan(from, &after_prefix(&from[..prefix_bytes]))
    }

    /// See [`Tree::scan_family`].
    pub fn scan_family(&self, from: &[u8]) -> Scan {
        self.tree.scan_family_within(from, self.reach)
    }

    /// Like [`Self::scan_prefix`], for a long pass that should leave the cache as it is.
    pub fn sweep(&self, from: &[u8], prefix_bytes: usize) -> Scan {
        self.tree.scan_with(
            from,
            &after_prefix(&from[..prefix_bytes]),
            None,
            false,
            self.reach,
        )
    }
}
