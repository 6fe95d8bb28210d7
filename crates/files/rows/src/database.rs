//! An open volume's rows: reading them consistently, and committing to them.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use annal_engine::{Batch, Engine, Need, Resources};
use annal_env::Env;
use annal_env::sync::atomic::Ordering;
use annal_env::sync::{Mutex, RwLock, RwLockReadGuard};
use annal_fs::Errno;
use annal_log::{Log, Recovered};

use crate::readers::Readers;
use crate::watchers::Watchers;
use crate::{
    Catalog, Error, INO_BITS, Ino, Ledger, NOW, Result, Seq, Tables, View, require_wanted,
};

/// Work that needs more blocks than this waits for them under its lock, so that it ends even if the
/// cache is small.
const FETCHES_UNLOCKED: usize = 64;

pub struct Database {
    pub engine: Arc<Engine<Ledger>>,
    pub tables: Tables,
    /// It changes only within a commit.
    pub(crate) catalog: Arc<RwLock<Catalog>>,
    /// Its lock comes before the ledger's.
    pub watchers: Mutex<Watchers>,
    /// Held by a collection, and by whoever needs all rows and objects to stay.
    pub collecting: Mutex<()>,
    /// Held for writing while a path is forgotten, which is the one way in which a held moment can
    /// change.
    pub erasing: RwLock<()>,
    /// Held for writing while changes move from one moment to another.
    pub folding: RwLock<()>,
    pub readers: Readers,
    pub memory_bytes: usize,
}

impl Database {
    /// Replays the journal. A writer migrates an older format.
    pub fn open(log: Arc<Log>, recovered: Recovered, resources: Resources) -> Result<Arc<Self>> {
        let memory_bytes = resources.memory_bytes;
        let keys = log.keys().clone();
        let engine = Engine::open(log, recovered, resources, |tables| {
            Ledger::load(Tables::new(tables, &keys))
        })?;
        let (tables, catalog) =
            engine.read_ledger(|ledger| (ledger.tables.clone(), ledger.catalog.clone()));
        let db = Self {
            engine,
            tables,
            catalog,
            watchers: Mutex::default(),
            collecting: Mutex::default(),
            erasing: RwLock::default(),
            folding: RwLock::default(),
            readers: Readers::default(),
            memory_bytes,
        };
        if !db.log().is_follower() {
            db.migrate();
        }
        Ok(Arc::new(db))
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.engine.log
    }

    pub fn env(&self) -> &Env {
        self.engine.log.env()
    }

    pub fn now(&self) -> annal_fs::Time {
        annal_fs::Time::from_nanos(self.env().wall())
    }

    /// Do not commit, or take the ledger's lock in any other way, while this is held.
    pub fn catalog(&self) -> RwLockReadGuard<'_, Catalog> {
        self.catalog.read()
    }

    /// For rows that have no history, and for the ledger. Files change through [`Self::publish`].
    pub fn commit<T>(&self, build: impl FnOnce(&mut Ledger, &mut Batch) -> T) -> T {
        let Ok((result, _)) = self
            .engine
            .commit(|ledger, batch| Ok::<_, Infallible>(build(ledger, batch)));
        result
    }

    pub fn read_ledger<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        self.engine.read_ledger(read)
    }

    /// Returns once every change so far is in the stores.
    pub fn sync(&self) -> Result<()> {
        Ok(self.engine.sync()?)
    }

    /// The last number that was given to a transaction. That moment may still grow.
    pub fn newest(&self) -> Seq {
        Seq(self.tables.shared.head.newest.load(Ordering::Acquire))
    }

    /// The newest moment. From now on no small change joins it. This takes no lock unless something
    /// has changed.
    pub fn close_moment(&self) -> Seq {
        let newest = self.newest();
        if self.tables.shared.head.closed.load(Ordering::Acquire) == newest.0 {
            return newest;
        }
        self.read_ledger(Ledger::close_moment)
    }

    /// A view's own moment, or for the present, the newest that stays as it is on its branch.
    pub fn end_of(&self, view: &View) -> Seq {
        // A large transaction sets the ceiling before its number shows, so they are read in the
        // other order.
        let newest = self.close_moment();
        newest.min(view.until()).min(view.latch.ceiling())
    }

    /// Grows whenever versions may have been taken out of the past, so that what was worked out
    /// from them is stale.
    pub fn rewrites(&self) -> u64 {
        self.tables.shared.head.rewrites.load(Ordering::Acquire)
    }

    pub fn note_rewrite(&self) {
        self.tables
            .shared
            .head
            .rewrites
            .fetch_add(1, Ordering::Release);
    }

    pub fn last_ino(&self) -> Ino {
        Ino(self.tables.shared.head.last_ino.load(Ordering::Relaxed))
    }

    pub fn new_ino(&self) -> Result<Ino> {
        Ok(Ino(self.new_inos(1)?.start))
    }

    /// They are known to be used once any later commit is durable.
    pub fn new_inos(&self, count: u64) -> Result<Range<u64>> {
        let first = self
            .tables
            .shared
            .head
            .last_ino
            .fetch_add(count, Ordering::Relaxed)
            .saturating_add(1);
        let end = first.saturating_add(count);
        if end >> INO_BITS != 0 {
            return Err(Errno::NOSPC.into());
        }
        Ok(first..end)
    }

    /// Called for each row of a long pass. One that has changed something waits for memory.
    pub fn pace(&self, has_changed: bool) -> Result<()> {
        if has_changed {
            self.engine.admit_step(Need::Nothing)?;
        }
        self.env().give_way();
        require_wanted()?;
        Ok(self.engine.require_open()?)
    }

    /// Runs a read that spans rows, so that it meets no transaction half done. It may be run more
    /// than once.
    pub fn read<T>(&self, view: &View, mut read: impl FnMut(&View) -> Result<T>) -> Result<T> {
        if view.until() != NOW && !self.log().is_follower() {
            return read(view);
        }
        let local = view.local();
        self.retry_locally(|may_wait| {
            let _unchanging = self.lock_to_read(view)?;
            read(if may_wait { view } else { &local })
        })
    }

    /// Keeps a view as it is, if it could change at all. [`Self::read`] is better, since it waits
    /// for no store meanwhile.
    pub fn lock_to_read<'a>(&'a self, view: &'a View) -> Result<Option<RwLockReadGuard<'a, ()>>> {
        if !self.log().is_follower() {
            return Ok((view.until() == NOW).then(|| view.latch.rows.read()));
        }
        let no_replay = self.tables.shared.replaying.read();
        // A writer elsewhere knows nothing of holds, and may have thinned it since.
        self.require_kept(view)?;
        Ok(Some(no_replay))
    }

    /// Runs `attempt`, which takes a lock and reads [`View::local`] under it. What it lacks is
    /// fetched with the lock let go, and it is then run again. In the end it is told that it may
    /// wait.
    pub fn retry_locally<T>(&self, mut attempt: impl FnMut(bool) -> Result<T>) -> Result<T> {
        for _ in 0..FETCHES_UNLOCKED {
            match attempt(false) {
                Err(Error::Storage(annal_log::Error::WouldWait { run, frame })) => {
                    self.engine.fetch(run, frame)?
                }
                result => return result,
            }
        }
        attempt(true)
    }

    /// Runs a read. If it fails in a follower, whose writer may have moved what it wanted, it
    /// catches up and tries once more.
    pub fn following<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        match read() {
            Err(Error::Storage(_)) if self.log().is_follower() && self.engine.follow().is_ok() => {
                read()
            }
            result => result,
        }
    }
}
