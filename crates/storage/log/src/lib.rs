//! The journal and the immutable objects of a volume, over any m of n stores.
//!
//! The log knows no files. It orders opaque records, each of which is durable whole or not at all, and it keeps opaque
//! objects that records refer to. A checkpoint is itself a record, so one rule (the newest chain wins) settles every
//! race between writers. Checkpoints as separate objects were rejected because a replaced writer could still add one.

pub mod codec;
mod copy;
mod copy_check;
mod create;
mod error;
mod fence;
mod inspect;
mod journal;
mod label;
mod listing;
mod marker;
mod members;
mod objects;
mod open;
mod read;
mod record;
mod recover;
mod roster;
mod shard;
mod slots;
mod watch;

use std::collections::HashSet;
use std::sync::Arc;

use annal_env::Env;
use annal_env::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use annal_env::sync::{Mutex, RwLock};
use annal_seal::Keyring;
use annal_store::Space;

pub use annal_seal::{Cost, VolumeId};
pub use copy::Shipment;
pub use copy_check::Copies;
pub use create::{check_fit, create};
pub use error::{Error, Result};
pub use fence::Owner;
pub use inspect::{Fault, Inspection};
pub use label::{Chunking, Settings};
pub use members::{StoreRole, StoreStatus};
pub use open::{Connect, HeadStart, Mode, Open, volume_id};
pub use recover::Recovered;
pub use shard::{ObjectId, Shelf, Spread};
pub use slots::destroy_remains;

/// An open volume's stores.
pub struct Log {
    env: Env,
    keys: Arc<Keyring>,
    label: RwLock<Arc<label::Label>>,
    members: RwLock<Arc<members::Members>>,
    /// `None` while the volume is being made.
    access: Option<open::Access>,
    /// `None` for a reader.
    fence: Option<Arc<fence::Fence>>,
    journal: Mutex<journal::Journal>,
    /// The number of the newest record that is known to be durable.
    acknowledged: AtomicU64,
    /// The newest acknowledged record with changes in it, if the state directory has not been told.
    unmarked: Mutex<Option<marker::Marker>>,
    /// What has been read of the journal, for whoever reads it again and again.
    scanner: Mutex<Option<Arc<recover::Scanner>>>,
    /// Held while stores are taken back.
    recalling: Mutex<()>,
    /// Objects in which a read met damage.
    suspects: Mutex<HashSet<ObjectId>>,
    /// Objects that were to be deleted while a store was away.
    undeleted: Mutex<HashSet<ObjectId>>,
    read_only_reason: Option<String>,
    closed: AtomicBool,
}

impl Log {
    fn new(
        keys: Arc<Keyring>,
        label: label::Label,
        members: members::Members,
        fence: Option<Arc<fence::Fence>>,
        journal: journal::Journal,
    ) -> Self {
        Self {
            env: members.env.clone(),
            keys,
            label: RwLock::new(Arc::new(label)),
            members: RwLock::new(Arc::new(members)),
            access: None,
            fence,
            journal: Mutex::new(journal),
            acknowledged: 0.into(),
            unmarked: Mutex::default(),
            scanner: Mutex::default(),
            recalling: Mutex::default(),
            suspects: Mutex::default(),
            undeleted: Mutex::default(),
            read_only_reason: None,
            closed: false.into(),
        }
    }

    fn label(&self) -> Arc<label::Label> {
        self.label.read().clone()
    }

    pub fn env(&self) -> &Env {
        &self.env
    }

    pub fn keys(&self) -> &Arc<Keyring> {
        &self.keys
    }

    pub fn settings(&self) -> Settings {
        self.label.read().private.settings.clone()
    }

    /// The number that tells this writer from all others; 0 for a reader.
    pub fn epoch(&self) -> u32 {
        self.fence.as_ref().map_or(0, |fence| fence.epoch)
    }

    /// Whether it only reads, so that a writer elsewhere may change anything at any time.
    pub fn is_follower(&self) -> bool {
        self.fence.is_none()
    }

    pub fn is_writable(&self) -> bool {
        self.writer().is_ok()
    }

    pub fn require_writable(&self) -> Result<()> {
        self.writer().map(drop)
    }

    /// Whether every store can append, so that many records share an object.
    pub fn is_local(&self) -> bool {
        self.members().all.iter().all(|member| member.store.is_local())
    }

    /// Why a volume that was opened for writing cannot be written.
    pub fn read_only_reason(&self) -> Option<String> {
        let replaced = self.fence.as_ref().is_some_and(|fence| fence.is_over());
        if replaced { Some(Error::Replaced.to_string()) } else { self.read_only_reason.clone() }
    }

    /// How many stores are enough to rebuild the volume.
    pub fn need(&self) -> usize {
        self.members().need
    }

    /// A store as this volume would reach it.
    pub fn connect(&self, location: &str) -> Result<Arc<dyn annal_store::Store>> {
        Ok((self.access.as_ref().ok_or(Error::ReadOnly)?.connect)(location))
    }

    /// How many stores share the volume, not counting copies.
    pub fn width(&self) -> usize {
        self.members().all.len()
    }

    /// Never waits for a store.
    pub fn stores(&self) -> Vec<StoreStatus> {
        let (members, label) = (self.members(), self.label());
        let evicted = label.private.evicted.iter().map(|seat| StoreStatus::evicted(&seat.location));
        members.everyone().map(|member| member.status(&label)).chain(evicted).collect()
    }

    /// How much can be stored, before redundancy, when it was last measured. Never waits for a store.
    pub fn space(&self) -> Option<Space> {
        self.members().space()
    }

    pub fn measure_space(&self) {
        self.members().measure_space();
    }

    /// The fence, if this writer may still write.
    fn writer(&self) -> Result<&Arc<fence::Fence>> {
        match &self.fence {
            Some(fence) if fence.is_over() => Err(Error::Replaced),
            Some(fence) if !self.closed.load(Ordering::Relaxed) => Ok(fence),
            _ => Err(self.read_only_reason.clone().map_or(Error::ReadOnly, Error::Unwritable)),
        }
    }

    fn members(&self) -> Arc<members::Members> {
        self.members.read().clone()
    }
}
