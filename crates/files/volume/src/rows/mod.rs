//! Versioned rows.
//!
//! A present row holds the sequence number at which it was born. When it is replaced or deleted it moves to the
//! history tree, with the number at which it died appended to its key. A moment sees the rows that had been born and
//! had not died.

mod footprint;
mod keys;
mod read;
mod sweep;
mod transaction;
mod unkept;
mod values;
mod view;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use annal_index::Tree;

pub(crate) use keys::*;
pub(crate) use sweep::Swept;
pub(crate) use transaction::Transaction;
pub(crate) use unkept::OffFolders;
pub(crate) use values::*;
pub(crate) use view::{Layer, View, split_born};

use crate::engine::{Engine, HISTORY, PRESENT};

/// Orders transactions. The first is 1.
pub(crate) type Seq = u64;
/// An inode number. It is never reused.
pub(crate) type Ino = u64;
pub(crate) type BranchId = u32;

pub(crate) const ROOT: Ino = 1;
pub(crate) const MAIN: BranchId = 0;
/// The moment that sees the present.
pub(crate) const NOW: Seq = Seq::MAX;

#[derive(Clone)]
pub(crate) struct Tables(Arc<Trees>);

pub(crate) struct Trees {
    pub present: Arc<Tree>,
    pub history: Arc<Tree>,
    /// What the present is read as. While a large transaction is being written, it is the moment before that.
    pub ceiling: AtomicU64,
    /// Held for writing while events are joined, so that nobody counts a version twice or not at all.
    pub joining_events: parking_lot::RwLock<()>,
    /// Whether history has ever been turned off anywhere.
    pub any_off: AtomicBool,
    footprints: footprint::Footprints,
    naming_key: annal_seal::Secret,
}

impl Tables {
    pub fn new(engine: &Engine) -> Self {
        let [present, history] = [PRESENT, HISTORY].map(|tree| engine.index.tree(tree).clone());
        Self(Arc::new(Trees {
            present,
            history,
            ceiling: NOW.into(),
            joining_events: Default::default(),
            any_off: false.into(),
            footprints: Default::default(),
            naming_key: engine.log.keys().naming_key("annal 1 folder order"),
        }))
    }

    /// Stands for some bytes, and tells nothing of them.
    pub fn tag(&self, bytes: &[u8]) -> [u8; 16] {
        *self.naming_key.hash(bytes).last_chunk().expect("a hash is longer")
    }

    /// A name's place in its folder, which is also its cookie in a listing. It is keyed so that nobody can choose names
    /// that collide, and it leaves room for `.` and `..` below and for a sign bit above.
    pub fn cookie(&self, name: &[u8]) -> u64 {
        (u64::from_le_bytes(*self.naming_key.hash(name).first_chunk().expect("a hash is longer")) >> 2) + 3
    }
}

impl std::ops::Deref for Tables {
    type Target = Trees;

    fn deref(&self) -> &Trees {
        &self.0
    }
}
