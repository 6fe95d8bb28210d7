//! What an open log consists of. The files above this one add what it does.

use std::collections::HashSet;
use std::sync::Arc;

use annal_env::Env;
use annal_env::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use annal_env::sync::{Mutex, RwLock};
use annal_seal::{Keyring, OpenSlot};
use annal_store::{Space, Store};

use crate::fence::Fence;
use crate::journal::Journal;
use crate::label::Label;
use crate::marker::Marker;
use crate::members::Members;
use crate::recover::{Scanner, Term};
use crate::{Error, ObjectId, Result, Settings, StoreStatus};

/// Turns a location from the list of stores into a store, without touching it.
pub type Connect = Arc<dyn Fn(&str) -> Arc<dyn Store> + Send + Sync>;

/// What a log keeps of how it was opened.
pub(crate) struct Access {
    pub connect: Connect,
    pub state: Arc<dyn Store>,
    pub slot: OpenSlot,
    /// The writers up to this opening, and with it.
    pub terms: Vec<Term>,
}

/// An open volume's stores.
pub struct Log {
    pub(crate) env: Env,
    pub(crate) keys: Arc<Keyring>,
    pub(crate) label: RwLock<Arc<Label>>,
    pub(crate) members: RwLock<Arc<Members>>,
    /// `None` while the volume is being made.
    pub(crate) access: Option<Access>,
    /// `None` for a reader.
    pub(crate) fence: Option<Arc<Fence>>,
    pub(crate) journal: Mutex<Journal>,
    /// The number of the newest record that is known to be durable.
    pub(crate) acknowledged: AtomicU64,
    /// The newest acknowledged record with changes in it, if the state directory has not been told.
    pub(crate) unmarked: Mutex<Option<Marker>>,
    /// What has been read of the journal, for whoever reads it again and again.
    pub(crate) scanner: Mutex<Option<Arc<Scanner>>>,
    /// Held while stores are taken back.
    pub(crate) recalling: Mutex<()>,
    /// Objects in which a read met damage.
    pub(crate) suspects: Mutex<HashSet<ObjectId>>,
    /// Objects that were to be deleted while a store was away.
    pub(crate) undeleted: Mutex<HashSet<ObjectId>>,
    pub(crate) read_only_reason: Option<String>,
    pub(crate) closed: AtomicBool,
}

impl Log {
    pub(crate) fn new(
        keys: Arc<Keyring>,
        label: Label,
        members: Members,
        fence: Option<Arc<Fence>>,
        journal: Journal,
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

    pub(crate) fn label(&self) -> Arc<Label> {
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
        self.members()
            .all
            .iter()
            .all(|member| member.store.is_local())
    }

    pub fn has_local_store(&self) -> bool {
        self.members()
            .all
            .iter()
            .any(|member| member.store.is_local())
    }

    /// Why a volume that was opened for writing cannot be written.
    pub fn read_only_reason(&self) -> Option<String> {
        let replaced = self.fence.as_ref().is_some_and(|fence| fence.is_over());
        if replaced {
            Some(Error::Replaced.to_string())
        } else {
            self.read_only_reason.clone()
        }
    }

    /// How many stores a write must reach.
    pub fn write_quorum(&self) -> usize {
        self.members().quorum()
    }

    /// How many stores are enough to rebuild the volume.
    pub fn need(&self) -> usize {
        self.members().need
    }

    /// A store as this volume would reach it.
    pub fn connect(&self, location: &str) -> Result<Arc<dyn annal_store::Store>> {
        Ok((self.access.as_ref().ok_or(Error::ReadOnly)?.connect)(
            location,
        ))
    }

    /// How many stores share the volume, not counting copies.
    pub fn width(&self) -> usize {
        self.members().all.len()
    }

    /// Never waits for a store.
    pub fn stores(&self) -> Vec<StoreStatus> {
        let members = self.members();
        let label = self.label();
        let evicted = label
            .private
            .evicted
            .iter()
            .map(|entry| StoreStatus::evicted(&entry.location));
        members
            .everyone()
            .map(|member| member.status(&label))
            .chain(evicted)
            .collect()
    }

    /// How much can be stored, before redundancy, when it was last measured. Never waits for a
    /// store.
    pub fn space(&self) -> Option<Space> {
        self.members().space()
    }

    pub fn measure_space(&self) {
        self.members().measure_space();
    }

    /// The fence, if this writer may still write.
    pub(crate) fn writer(&self) -> Result<&Arc<Fence>> {
        match &self.fence {
            Some(fence) if fence.is_over() => Err(Error::Replaced),
            Some(fence) if !self.closed.load(Ordering::Relaxed) => Ok(fence),
            _ => Err(self
                .read_only_reason
                .clone()
                .map_or(Error::ReadOnly, Error::Unwritable)),
        }
    }

    pub(crate) fn members(&self) -> Arc<Members> {
        self.members.read().clone()
    }
}
