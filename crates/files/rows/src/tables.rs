//! The present and history tables, and what all views of them share.

use std::collections::BTreeMap;
use std::sync::Arc;

use annal_env::sync::RwLock;
use annal_env::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering};

use crate::footprint::Footprints;
use crate::{BranchId, NOW, Name, Seq};

#[derive(Clone)]
pub struct Tables(Arc<Readable>);

pub struct Readable {
    pub present: annal_index::Table,
    pub history: annal_index::Table,
    pub(crate) shared: Arc<Shared>,
    /// The same tables for reading under a lock. `None` if these are those.
    local: Option<Tables>,
}

pub(crate) struct Shared {
    pub head: Head,
    latches: RwLock<BTreeMap<BranchId, Arc<Latch>>>,
    /// In a follower, held for writing while a writer's rows are brought in.
    pub replaying: RwLock<()>,
    joining_events: RwLock<()>,
    /// Whether history has ever been turned off anywhere.
    pub any_off: AtomicBool,
    /// As in [`crate::Protection`].
    forgotten_before: AtomicU64,
    pub footprints: Footprints,
    naming_key: annal_seal::Secret,
}

/// The counters that can be read without the ledger's lock.
#[derive(Default)]
pub(crate) struct Head {
    /// The last number that was given to a transaction.
    pub newest: AtomicU64,
    /// No moment up to this one will change, except that of a large transaction.
    pub closed: AtomicU64,
    /// Of the newest moment.
    pub time: AtomicI64,
    pub last_ino: AtomicU64,
    pub last_action: AtomicU64,
    /// Grows whenever versions may have been taken out of the past.
    pub rewrites: AtomicU64,
}

/// What keeps a reader of a branch's present from seeing half of a transaction.
pub(crate) struct Latch {
    /// Held for writing while a transaction's rows are put in place, which never waits for a store.
    pub rows: RwLock<()>,
    /// What the present is read as. While a large transaction is being written, it is the moment
    /// before that.
    ceiling: AtomicU64,
}

impl Latch {
    pub fn ceiling(&self) -> Seq {
        Seq(self.ceiling.load(Ordering::Acquire))
    }

    pub fn set_ceiling(&self, ceiling: Seq) {
        self.ceiling.store(ceiling.0, Ordering::Release);
    }
}

impl Tables {
    pub(crate) fn new(tables: annal_engine::Tables, keys: &annal_seal::Keyring) -> Self {
        let shared = Arc::new(Shared {
            head: Head::default(),
            latches: RwLock::default(),
            replaying: RwLock::default(),
            joining_events: RwLock::default(),
            any_off: AtomicBool::new(false),
            forgotten_before: AtomicU64::new(0),
            footprints: Footprints::default(),
            naming_key: keys.naming_key("annal 1 folder order"),
        });
        let annal_engine::Tables { present, history } = tables;
        let local = Readable {
            present: present.local(),
            history: history.local(),
            shared: shared.clone(),
            local: None,
        };
        Self(Arc::new(Readable {
            present,
            history,
            shared,
            local: Some(Self(Arc::new(local))),
        }))
    }

    /// See [`annal_index::Table::local`].
    pub(crate) fn local(&self) -> Self {
        self.0.local.as_ref().unwrap_or(self).clone()
    }

    pub(crate) fn latch(&self, branch: BranchId) -> Arc<Latch> {
        if let Some(latch) = self.shared.latches.read().get(&branch) {
            return latch.clone();
        }
        let new = || {
            Arc::new(Latch {
                rows: RwLock::default(),
                ceiling: AtomicU64::new(NOW.0),
            })
        };
        self.shared
            .latches
            .write()
            .entry(branch)
            .or_insert_with(new)
            .clone()
    }

    /// For a branch that is gone.
    pub(crate) fn drop_latch(&self, branch: BranchId) {
        self.shared.latches.write().remove(&branch);
    }

    /// Whether history has ever been turned off anywhere.
    pub fn any_off(&self) -> bool {
        self.shared.any_off.load(Ordering::Relaxed)
    }

    pub fn forgotten_before(&self) -> Seq {
        Seq(self.shared.forgotten_before.load(Ordering::Acquire))
    }

    pub(crate) fn set_forgotten_before(&self, seq: Seq) {
        self.shared.forgotten_before.store(seq.0, Ordering::Release);
    }

    /// Held for writing while events are joined, so that nobody counts a version twice or not at
    /// all.
    pub fn joining_events(&self) -> &RwLock<()> {
        &self.shared.joining_events
    }

    /// Stands for some bytes, and tells nothing of them.
    pub fn tag(&self, bytes: &[u8]) -> [u8; 16] {
        *self
            .shared
            .naming_key
            .hash(bytes)
            .last_chunk()
            .expect("a hash is longer")
    }

    /// Stands for a name in a folder, in the same way.
    pub fn name_tag(&self, name: &Name) -> u64 {
        let tag = self.tag(&[&name.folder.0.to_be_bytes(), &name.name[..]].concat());
        u128::from_le_bytes(tag) as u64
    }

    /// A name's place in its folder, which is also its cookie in a listing. It is keyed so that
    /// nobody can choose names that collide, and it leaves room for `.` and `..` below and for a
    /// sign bit above.
    pub fn cookie(&self, name: &[u8]) -> u64 {
        let hash = self.shared.naming_key.hash(name);
        (u64::from_le_bytes(*hash.first_chunk().expect("a hash is longer")) >> 2) + 3
    }
}

impl std::ops::Deref for Tables {
    type Target = Readable;

    fn deref(&self) -> &Readable {
        &self.0
    }
}
