//! The one way in which rows change.

use annal_env::sync::atomic::Ordering;
use annal_index::{Index, Key, Table};
use annal_log::Result;
use bytes::Bytes;

use crate::{Engine, HISTORY, PRESENT};

/// What the engine's user keeps in memory beside the rows, such as counters. Putting those in every
/// batch would cost more than the change itself, so they are saved only when a flush makes its cut.
pub trait Ledger: Send + 'static {
    /// Adds the rows for what has changed since the last call.
    fn save(&mut self, batch: &mut Batch);

    /// In a follower: runs `replay`, which brings in the writer's rows, and reads itself from them
    /// again.
    fn follow(&mut self, replay: &mut dyn FnMut() -> Result<()>) -> Result<()>;

    /// The limit on what the stores hold together.
    fn quota_bytes(&self) -> Option<u64>;
}

/// The two tables that commits change.
#[derive(Clone)]
pub struct Tables {
    pub present: Table,
    /// Its keys end in 8 bytes that a lookup need not know.
    pub history: Table,
}

impl Tables {
    pub(crate) fn of(index: &Index) -> Self {
        Self {
            present: Table::new(index.tree(PRESENT).clone()),
            history: Table::new(index.tree(HISTORY).clone()),
        }
    }
}

/// Rows that a crash keeps or loses together. A value of `None` deletes. Readers see them appear in
/// order.
#[derive(Default)]
pub struct Batch {
    rows: Vec<(usize, Key, Option<Bytes>)>,
}

impl Batch {
    pub fn put_present(&mut self, key: &[u8], value: Option<Bytes>) {
        self.rows.push((PRESENT, Key::from_slice(key), value));
    }

    pub fn put_history(&mut self, key: &[u8], value: Option<Bytes>) {
        self.rows.push((HISTORY, Key::from_slice(key), value));
    }

    fn apply(&mut self, index: &Index) {
        for (tree, key, value) in self.rows.drain(..) {
            index.tree(tree).put(&key, value);
        }
        self.rows.shrink_to(ROWS_KEPT);
    }
}

/// A batch keeps room for this many, so that a small commit allocates nothing for it.
const ROWS_KEPT: usize = 64;

/// A place in the order of commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub u64);

pub(crate) struct Books<L> {
    pub ledger: L,
    batch: Batch,
}

impl<L> Books<L> {
    pub fn new(ledger: L) -> Self {
        Self {
            ledger,
            batch: Batch::default(),
        }
    }
}

/// The changes to both tables since the last cut.
pub(crate) struct CutRows {
    pub position: Position,
    pub present: Vec<u8>,
    pub history: Vec<u8>,
}

impl<L: Ledger> Engine<L> {
    /// Applies the rows that `build` puts in the batch, with its changes to the ledger. Every
    /// writer waits meanwhile, so `build` reads no rows. If it fails the rows are dropped, and it
    /// must have left the ledger as it was.
    pub fn commit<T, E>(
        &self,
        build: impl FnOnce(&mut L, &mut Batch) -> std::result::Result<T, E>,
    ) -> std::result::Result<(T, Position), E> {
        let Books { ledger, batch } = &mut *self.ledger.lock();
        let _holding = self.lock_time.start(self.log.env());
        match build(ledger, batch) {
            Ok(result) => {
                batch.apply(&self.index);
                Ok((result, self.advance()))
            }
            Err(error) => {
                batch.rows.clear();
                Err(error)
            }
        }
    }

    /// Looks at the ledger between two commits.
    pub fn read_ledger<T>(&self, read: impl FnOnce(&L) -> T) -> T {
        read(&self.ledger.lock().ledger)
    }

    /// That of the last commit.
    pub fn position(&self) -> Position {
        Position(self.applied.load(Ordering::Acquire))
    }

    /// Gives a change its position. The engine's own changes to the tables of content get one after
    /// they are made.
    pub(crate) fn advance(&self) -> Position {
        Position(self.applied.fetch_add(1, Ordering::Release) + 1)
    }

    /// With `freeze`, every row so far is also set aside for a checkpoint.
    pub(crate) fn cut_rows(&self, freeze: bool) -> CutRows {
        let Books { ledger, batch } = &mut *self.ledger.lock();
        let _holding = self.lock_time.start(self.log.env());
        ledger.save(batch);
        batch.apply(&self.index);
        CutRows {
            position: self.position(),
            present: self.index.tree(PRESENT).cut(freeze),
            history: self.index.tree(HISTORY).cut(freeze),
        }
    }
}
