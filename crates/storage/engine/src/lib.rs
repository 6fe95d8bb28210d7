//! Making rows and content durable: commits, flushes, checkpoints, admission and repair.
//!
//! There is one way to change rows. [`Engine::commit`] applies a batch and gives a position, and
//! [`Engine::wait`] returns once that is in the stores. Nothing here knows what the rows mean.
//! Lending out the trees was rejected: every writer had to remember which lock keeps a flush from
//! cutting its change in two.

mod admission;
mod commit;
mod flush;
mod follow;
mod mending;
mod reclaim;
mod scrub;
mod stores;
mod upkeep;

use std::collections::HashSet;
use std::sync::Arc;

use annal_content::{Budget, Content};
use annal_env::sync::Mutex;
use annal_env::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize, Ordering};
use annal_index::Index;
use annal_log::{Log, ObjectId, Recovered, Result, StoreRole, StoreStatus};

pub use admission::{Capacity, Need, Refusal};
pub use commit::{Batch, Ledger, Position, Tables};
pub use mending::{Object, Progress};
pub use reclaim::{Reclaimed, Thoroughness};
pub use stores::StoreChange;

const PRESENT: usize = 0;
const HISTORY: usize = 1;
const STREAMS: usize = 2;
const PLACES: usize = 3;
const PACKS: usize = 4;
/// For each tree, how many bytes at the end of its keys are a position that lookups do not know
/// exactly.
const SUFFIXES: [usize; 5] = [0, 8, 8, 0, 0];

const LEAST_OVERHEAD_BYTES: usize = 80 << 20;

/// What a volume may use of this machine.
pub struct Resources {
    pub memory_bytes: usize,
    /// Where copies of the index's runs are kept.
    pub mirror: Arc<dyn annal_store::Store>,
}

pub struct Engine<L> {
    pub log: Arc<Log>,
    pub content: Arc<Content>,
    index: Index,
    /// The one lock that all writers share. It is never held while a store is waited for.
    ledger: Mutex<commit::Books<L>>,
    flusher: Mutex<flush::Flusher>,
    /// Whether a caller of `sync` is flushing for the others.
    sync_leader: Mutex<bool>,
    sync_ended: annal_env::sync::Condvar,
    /// How long the ledger has been held for commits and cuts.
    lock_time: annal_env::Stopwatch,
    /// The position of the last change, and of the last that is durable.
    applied: AtomicU64,
    durable: AtomicU64,
    /// Held for the whole of a checkpoint.
    checkpointing: Mutex<()>,
    chores: upkeep::Chores,
    /// For rows that no checkpoint has begun to write. As much again may be frozen.
    fresh_budget_bytes: usize,
    /// Bytes that may be written before the stores' free space is measured again.
    credit_bytes: AtomicI64,
    /// The largest change that has been refused since there last was room for it.
    refused_bytes: AtomicU64,
    /// The limit on `stored_bytes`.
    quota_bytes: AtomicU64,
    /// The space taken in all stores, as of the last flush.
    stored_bytes: AtomicU64,
    /// Why the last flush or checkpoint failed.
    failure: Mutex<Option<annal_log::Error>>,
    last_warning: Mutex<Option<String>>,
    /// Damage past repair that has been met since the last check that found none.
    loss: Mutex<Option<String>>,
    /// What a recovery would have to read.
    journal_bytes: AtomicUsize,
    journal_records: AtomicUsize,
    /// Held while stores catch up.
    mending: Mutex<()>,
    /// Held by whoever moves objects, or needs them to stay.
    relocating: Mutex<()>,
    /// A scan may still be reading these after a compaction has replaced them, so they are never
    /// taken for strays.
    opening_runs: HashSet<ObjectId>,
    scrub: Mutex<scrub::Scrub>,
    /// Whether the last collection left packs as they were because a store was away.
    reclaim_awaits_stores: AtomicBool,
    closing: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    Ok,
    /// There is less redundancy than was asked for, a flush is failing, or there is no room.
    Degraded,
    ReadOnly,
}

impl std::fmt::Display for Health {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        serde::Serialize::serialize(self, out)
    }
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Status {
    pub health: Health,
    /// Why the health is not good.
    pub problem: Option<String>,
    /// Written, and not yet durable.
    pub pending_bytes: u64,
    pub stored_bytes: u64,
    /// What can still be written, before redundancy. `None` if nothing limits it.
    pub free_bytes: Option<u64>,
    #[serde(rename = "nearly_full")]
    pub is_nearly_full: bool,
    pub need: usize,
    /// How many stores a write must reach.
    pub write_quorum: usize,
    pub stores: Vec<StoreStatus>,
    /// Why no history is being thinned.
    pub retention_paused: Option<String>,
    pub readahead: annal_content::ReadaheadCounts,
    /// How long the locks that all branches share have been held.
    pub locked_nanos: u64,
}

impl<L: Ledger> Engine<L> {
    /// Replays the journal, and then has `load` read the ledger from the rows.
    pub fn open(
        log: Arc<Log>,
        recovered: Recovered,
        resources: Resources,
        load: impl FnOnce(Tables) -> Result<L>,
    ) -> Result<Arc<Self>> {
        // The shares add up to about three quarters. The rest is for what runs now and then, and
        // for the program, its threads and the allocator, which take as much in a small budget.
        let memory = resources.memory_bytes;
        let memory = memory
            - LEAST_OVERHEAD_BYTES
                .saturating_sub(memory / 4)
                .min(memory * 3 / 8);
        let index = Index::open(
            log.clone(),
            resources.mirror,
            recovered.manifest.as_deref().unwrap_or_default(),
            &SUFFIXES,
            memory / 5,
        )?;
        let budget = Budget {
            pack_bytes: (memory / 24).min(32 << 20),
            writing_bytes: memory / 7,
            cache_bytes: memory / 24,
        };
        let [streams, places, packs] =
            [STREAMS, PLACES, PACKS].map(|tree| index.tree(tree).clone());
        let content = Content::new(
            log.clone(),
            annal_content::Tables {
                streams,
                places,
                packs,
            },
            budget,
        )?;
        let journal = follow::replay(&index, &content, recovered)?;
        content.end_replay()?;
        let ledger = load(Tables::of(&index))?;
        let engine = Self {
            quota_bytes: ledger.quota_bytes().unwrap_or(u64::MAX).into(),
            ledger: Mutex::new(commit::Books::new(ledger)),
            content,
            opening_runs: index.objects().iter().map(|run| run.id).collect(),
            log,
            index,
            last_warning: Mutex::default(),
            loss: Mutex::default(),
            journal_bytes: journal.bytes.into(),
            journal_records: journal.records.into(),
            mending: Mutex::default(),
            relocating: Mutex::default(),
            scrub: Mutex::default(),
            reclaim_awaits_stores: false.into(),
            closing: false.into(),
            flusher: Mutex::default(),
            sync_leader: Mutex::default(),
            sync_ended: Default::default(),
            lock_time: Default::default(),
            applied: 0.into(),
            durable: 0.into(),
            checkpointing: Mutex::default(),
            chores: upkeep::Chores::default(),
            fresh_budget_bytes: memory / 10,
            credit_bytes: 0.into(),
            refused_bytes: 0.into(),

            stored_bytes: 0.into(),
            failure: Mutex::default(),
        };
        // Packs that only the journal holds have been closed, and must now be stored.
        if engine.content.writing_bytes() > 0 {
            engine.advance();
        }
        engine.load_scrub()?;
        engine.count_stored_bytes();
        Ok(Arc::new(engine))
    }

    /// Whether it is cheap to read rows that may not be wanted.
    pub fn has_rows_at_hand(&self) -> bool {
        self.index.is_at_hand()
    }

    /// See [`annal_index::Table::local`].
    pub fn fetch(&self, run: ObjectId, frame: (u32, u32)) -> Result<()> {
        self.index.fetch(run, frame)
    }

    /// Does every compaction that is due.
    pub fn compact(&self) -> Result<()> {
        self.index.compact(u64::MAX)
    }

    fn is_dirty(&self) -> bool {
        self.durable.load(Ordering::Acquire) < self.applied.load(Ordering::Acquire)
    }

    fn index_bytes(&self) -> u64 {
        self.index
            .objects()
            .iter()
            .map(annal_log::Spread::stored_bytes)
            .sum()
    }

    pub fn count_stored_bytes(&self) {
        if let Ok(packs) = self.content.stored_bytes() {
            self.stored_bytes.store(
                packs + self.index_bytes() + self.content.open_pack_bytes().0 as u64,
                Ordering::Relaxed,
            );
        }
    }

    pub fn status(&self) -> Status {
        let mut stores = self.log.stores();
        for store in &mut stores {
            store.last_scrub = self
                .scrub
                .lock()
                .stores
                .iter()
                .find(|(location, _)| *location == store.location)
                .map(|(_, time)| *time);
        }
        let trouble = |store: &StoreStatus| match store.role {
            StoreRole::Evicted => Some(format!(
                "store {} has been evicted; add it again, or remove it",
                store.location
            )),
            StoreRole::Leaving => None,
            _ if !store.answering => store.last_error.clone(),
            _ if store.behind => Some(format!("store {} is catching up", store.location)),
            _ => store.lock_trouble(),
        };
        let problem = (self.log.read_only_reason())
            .or_else(|| self.failure.lock().as_ref().map(ToString::to_string))
            .or_else(|| self.loss.lock().clone())
            .or_else(|| {
                Some(format!(
                    "{}, so writes fail; `annal du --why` shows what to free",
                    self.fullness()?
                ))
            })
            .or_else(|| stores.iter().find_map(trouble));
        let health = match &problem {
            _ if self.log.read_only_reason().is_some() => Health::ReadOnly,
            Some(_) => Health::Degraded,
            None => Health::Ok,
        };
        let free_bytes = self.limited_free_bytes();
        let unflushed =
            || self.content.writing_bytes() + self.content.open_pack_bytes().1 + self.uncut_bytes();
        let pending_bytes = if self.is_dirty() && !self.log.is_follower() {
            unflushed().max(1) as u64
        } else {
            0
        };
        Status {
            health,
            problem,
            pending_bytes,
            stored_bytes: self.stored_bytes.load(Ordering::Relaxed),
            free_bytes,
            is_nearly_full: free_bytes.is_some() && self.is_nearly_full(),
            need: self.log.need(),
            write_quorum: self.log.write_quorum(),
            stores,
            retention_paused: None,
            readahead: self.content.readahead_counts(),
            locked_nanos: self.lock_time.nanos() + self.content.lock_time.nanos(),
        }
    }

    fn uncut_bytes(&self) -> usize {
        (0..SUFFIXES.len())
            .map(|tree| self.index.tree(tree).uncut_bytes())
            .sum()
    }
}
