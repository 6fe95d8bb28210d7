//! The journal and the immutable objects of a volume, over any m of n stores.
//!
//! The log knows no files. It orders opaque records, each of which is durable whole or not at all, and it keeps opaque
//! objects that records refer to. A checkpoint is itself a record, so one rule (the newest chain wins) settles every
//! race between writers. Checkpoints as separate objects were rejected because a replaced writer could still add one.

pub mod codec;
mod error;
mod fence;
mod journal;
mod label;
mod marker;
mod members;
mod objects;
mod open;
mod record;
mod recover;
mod shard;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use annal_env::Env;
use annal_seal::Keyring;
use annal_store::{Space, Store};
use parking_lot::{Mutex, RwLock};

pub use annal_seal::{Cost, VolumeId};
pub use error::{Error, Result};
pub use fence::Owner;
pub use label::{Chunking, Settings};
pub use members::StoreStatus;
pub use objects::{Fault, Inspection};
pub use open::{Connect, Mode, Open, check_fit, create, volume_id};
pub use recover::Recovered;
pub use shard::{ObjectId, Shelf, Spread};

/// An open volume's stores.
pub struct Log {
    env: Env,
    keys: Arc<Keyring>,
    label: RwLock<Arc<label::Label>>,
    members: RwLock<Arc<members::Members>>,
    /// This machine's own files about the volume.
    state: Arc<dyn Store>,
    /// `None` for a reader.
    fence: Option<Arc<fence::Fence>>,
    journal: Mutex<journal::Journal>,
    /// Objects in which a read met damage.
    suspects: Mutex<Vec<Spread>>,
    read_only_reason: Option<String>,
    closed: AtomicBool,
}

impl Log {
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

    pub fn is_writable(&self) -> bool {
        self.writer().is_ok()
    }

    pub fn require_writable(&self) -> Result<()> {
        self.writer().map(drop)
    }

    /// Whether every store can append, so that many records share an object.
    pub fn can_append(&self) -> bool {
        self.members().all.iter().all(|member| member.store.can_append())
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

    /// Never waits for a store.
    pub fn stores(&self) -> Vec<StoreStatus> {
        self.members().all.iter().map(|member| member.status()).collect()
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
            _ => Err(Error::ReadOnly),
        }
    }

    fn members(&self) -> Arc<members::Members> {
        self.members.read().clone()
    }
}
