//! Names, attributes and history.
//!
//! Every change is a transaction with a sequence number. It moves the rows that it replaces from the present table to
//! the history table, so the present never steps over the past and any moment can be read as a whole tree. A
//! copy-on-write tree was rejected: a version for each save would copy a path of nodes for each save.
//!
//! From the bottom up: `engine` makes rows durable, `rows` versions them, `rules` guards them, `catalog` says which moments exist, `present`
//! changes files, `history` says what a name meant when, `compare` walks two trees, `bulk` changes many files at once,
//! `collect` and `forget` let go of the past, `past` makes nodes of it, [`Files`] joins the present and the past into
//! one file system, `tools`, `search` and `trace` have what commands do with that,
//! and `team` and `serving` what a server needs.

mod admin;
mod bulk;
mod catalog;
mod check;
mod collect;
mod compare;
mod engine;
mod error;
mod files;
mod forget;
mod history;
mod past;
mod path;
mod present;
mod readahead;
mod rows;
mod rules;
mod search;
mod serving;
mod team;
mod tools;
mod trace;
mod visited;
mod watchers;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use annal_log::{Log, Recovered};
use annal_store::Store;
use parking_lot::{Condvar, Mutex, RwLock};

pub use admin::StoreChange;
pub use catalog::{BranchInfo, Policy, SnapshotInfo};
pub use check::{Damage, Report};
pub use collect::{Collected, Space, SpaceUse};
pub use engine::{Health, Status};
pub use error::{Error, Result};
pub use files::{Files, FilesOptions};
pub use forget::{Forgotten, Remnant};
pub use history::parse_span;
pub use present::SessionRecord;
pub use search::{Feed, Piece, Span, Text, TextInfo, Verdict};
pub use serving::{Description, Followed, Hush, Inspector};
pub use team::{
    AuditEntry, AuditResult, Explanation, GroupInfo, Place, RuleInfo, ShareInfo, ShareOrder, Standing, TeamChange,
    UserInfo,
};
pub use tools::{
    Action, Difference, Excludes, Exported, FileData, FolderChange, Note, Notes, Outcome, Patch, Prefer, Selection,
    VersionInfo,
};
pub use trace::{Operation, Tap};

/// An open volume. Call [`Self::tick`] every second, and [`Self::close`] at the end.
pub struct Volume {
    engine: Arc<engine::Engine>,
    tables: rows::Tables,
    /// Held for each transaction, and for each read that spans rows. Never held while waiting for a flush.
    state: Mutex<present::State>,
    /// Signalled, with `state`, when a large transaction ends.
    gate_opened: Condvar,
    catalog: Arc<RwLock<catalog::Catalog>>,
    watchers: Mutex<watchers::Watchers>,
    collector: collect::Collector,
    /// Held for writing while a path is forgotten, which is the one way in which a held moment can change.
    erasing: RwLock<()>,
    readers: forget::Readers,
    /// Held while a merge or an undo chooses and moves a base. It comes after `erasing`, and before all other locks.
    merging: Mutex<()>,
    readahead: readahead::Readahead,
    lineages: history::LineageCache,
    hush: std::sync::OnceLock<Hush>,
    usage: Mutex<team::UsageByOwner>,
    taps: trace::Taps,
    /// How often a writer elsewhere has changed the rows.
    followed: AtomicU64,
    memory_bytes: usize,
}

/// What a volume may use of this machine.
pub struct Resources {
    pub memory_bytes: usize,
    /// Where copies of the index's runs are kept.
    pub mirror: Arc<dyn Store>,
}

impl Volume {
    /// Replays the journal. A volume that is new gets a root folder that belongs to `founder`.
    pub fn open(
        (log, recovered): (Arc<Log>, Recovered),
        resources: Resources,
        founder: &annal_fs::Caller,
    ) -> Result<Arc<Self>> {
        let memory_bytes = resources.memory_bytes;
        let engine = engine::Engine::open(log, recovered, resources)?;
        let tables = rows::Tables::new(&engine);
        let state = Mutex::new(present::State::load(&tables)?);
        let volume = Arc::new(Self {
            engine,
            tables,
            state,
            gate_opened: Condvar::new(),
            catalog: Arc::default(),
            watchers: Mutex::default(),
            collector: collect::Collector::default(),
            erasing: RwLock::default(),
            readers: forget::Readers::default(),
            merging: Mutex::default(),
            readahead: readahead::Readahead::default(),
            hush: Default::default(),
            usage: Mutex::default(),
            taps: trace::Taps::default(),
            followed: 0.into(),
            lineages: history::LineageCache::new(memory_bytes / 32),
            memory_bytes,
        });
        volume.load_catalog(volume.state.lock().counters.any_off)?;
        if volume.engine.log.is_writable() {
            volume.watch_clock()?;
            volume.take_back_abandoned()?;
            volume.resume(founder)?;
            volume.end_branches(|branch| branch.standing == catalog::Standing::Draft)?;
            volume.end_expired_branches()?;
            volume
                .resume_forgetting(false)
                .unwrap_or_else(|error| tracing::warn!("cannot finish forgetting yet: {error}"));
            // A full disk must not stop a mount. What could not be stored stays queued.
            let _ = volume.sync();
        }
        Ok(volume)
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.engine.log
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// Returns once every change so far is in the stores.
    pub fn sync(&self) -> Result<()> {
        Ok(self.engine.sync(self)?)
    }

    /// Does what is due: versions of files that stay open, a flush, a checkpoint, merges.
    pub fn tick(self: &Arc<Self>) {
        if let Err(error) = self.settle_overdue() {
            tracing::warn!("cannot record a version: {error}");
        }
        self.tend_history().unwrap_or_else(|error| self.engine.warn_once(error::for_engine(error)));
        self.engine.tick(self);
    }

    /// Stores everything and gives up the volume. After an error it is still open, and this can be tried again.
    pub fn close(&self) -> Result<()> {
        if self.engine.log.is_writable() {
            self.settle_all()?;
            self.watch_clock()?;
        }
        Ok(self.engine.close(self)?)
    }

    /// Stops all work at once, for another server to go on. What has not been synced is lost, as in a crash.
    pub fn abandon(&self) {
        self.engine.abandon();
    }

    /// Runs a read. If it fails in a volume that follows a writer, which may have moved what it wanted, it catches up
    /// and tries once more.
    fn reading<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        match read() {
            Err(Error::Storage(_)) if self.engine.log.epoch() == 0 && self.engine.follow(self).is_ok() => read(),
            result => result,
        }
    }

    /// Never waits for a store.
    pub fn status(&self) -> Status {
        Status { retention_paused: self.retention_pause(), ..self.engine.status() }
    }

    fn now(&self) -> annal_fs::Time {
        annal_fs::Time::from_nanos(self.engine.log.env().wall())
    }
}

impl engine::Source for Volume {
    fn at_rest(&self, cut: &mut dyn FnMut()) {
        let mut state = self.state.lock();
        state.save(&self.tables);
        cut();
    }

    fn replace_rows(&self, change: &mut dyn FnMut() -> annal_log::Result<()>) -> annal_log::Result<()> {
        let mut state = self.state.lock();
        change().and_then(|()| state.reload(&self.tables))?;
        // The writer may have forgotten versions.
        self.lineages.clear();
        self.followed.fetch_add(1, Ordering::Relaxed);
        self.load_catalog(state.counters.any_off)
    }
}
