//! Names, attributes and history.
//!
//! Every change is a transaction with a sequence number. It moves the rows that it replaces from the present table to
//! the history table, so the present never steps over the past and any moment can be read as a whole tree. A
//! copy-on-write tree was rejected: a version for each save would copy a path of nodes for each save.
//!
//! From the bottom up: `engine` makes rows durable, `rows` versions them, `present` changes files, `history` says what
//! a name meant when, `past` makes nodes of that, and [`Files`] joins the present and the past into one file system.

mod admin;
mod check;
mod engine;
mod error;
mod files;
mod history;
mod past;
mod path;
mod present;
mod query;
mod rows;

use std::sync::Arc;

use annal_log::{Log, Recovered};
use annal_store::Store;
use parking_lot::Mutex;

pub use admin::StoreChange;
pub use check::{Damage, Report};
pub use engine::{Health, Status};
pub use error::{Error, Result};
pub use files::{Files, FilesOptions};
pub use query::VersionInfo;

/// An open volume. Call [`Self::tick`] every second, and [`Self::close`] at the end.
pub struct Volume {
    engine: Arc<engine::Engine>,
    tables: rows::Tables,
    /// Held for each transaction, and for each read that spans rows. Never held while waiting for a flush.
    state: Mutex<present::State>,
    lineages: history::LineageCache,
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
            lineages: history::LineageCache::new(memory_bytes / 32),
            memory_bytes,
        });
        if volume.engine.log.is_writable() {
            volume.resume(founder)?;
            // A full disk must not stop a mount. What could not be stored stays queued.
            let _ = volume.sync();
        }
        Ok(volume)
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.engine.log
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
        self.engine.tick(self);
    }

    /// Stores everything and gives up the volume. After an error it is still open, and this can be tried again.
    pub fn close(&self) -> Result<()> {
        if self.engine.log.is_writable() {
            self.settle_all()?;
        }
        Ok(self.engine.close(self)?)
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
        self.engine.status()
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
        change().and_then(|()| state.reload(&self.tables))
    }
}
