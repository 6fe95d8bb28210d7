//! Erasing a path from everything.
//!
//! The order is recorded before anything is touched, and each stage can be done twice, so the next writer finishes one
//! that was cut short.

mod bases;
mod copies;
mod erase;
mod readers;
mod scope;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use annal_fs::Errno;
use annal_log::codec::{decode, encode};
use parking_lot::RwLockWriteGuard;
use serde::{Deserialize, Serialize};

use self::copies::Prints;
pub(crate) use self::readers::Readers;
use self::scope::Scope;
use crate::engine::{Progress, Thoroughness};
use crate::error::{declined, require_wanted};
use crate::rows::{BranchId, RowKey, Seq, Table};
use crate::{Result, Volume};

const PART_BYTES: usize = 32 << 10;
/// Writers can hold up the last chunks by chance, and the next attempt has other chances.
const PURGE_ATTEMPTS: usize = 3;
const READER_TURN: Duration = Duration::from_millis(500);
const READER_TURNS: usize = 20;

#[derive(Clone, Serialize, Deserialize)]
struct Order {
    branch: BranchId,
    #[serde(with = "serde_bytes")]
    path: Vec<u8>,
    keeps_present: bool,
    user: u32,
}

/// A moment, and a later one for each branch whose present was cut loose from its past after that.
#[derive(Clone, Serialize, Deserialize)]
struct Until(Seq, BTreeMap<BranchId, Seq>);

impl Until {
    fn on(&self, branch: BranchId) -> Seq {
        self.1.get(&branch).copied().unwrap_or(self.0)
    }
}

#[derive(Serialize, Deserialize)]
enum Stage {
    /// It is to be taken out of the present of each branch, or cut loose from its past.
    Detaching(Order),
    /// The rows in the scope that were born up to then are to be deleted.
    Erasing(Scope, Until),
    /// No row names it any more, and the stores are to be rid of the bytes.
    Purging,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Forgotten {
    /// How many files and folders, counting those that replaced one another.
    pub erased: u64,
    /// What still has some of the content.
    pub copies: Vec<Remnant>,
    /// Why the stores may still hold the bytes. It is finished by itself when it can be.
    pub unfinished: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Remnant {
    /// From the volume's root.
    pub path: Vec<u8>,
    /// `None` if it has been deleted.
    pub branch: Option<String>,
    /// Otherwise it is only in the history.
    pub is_present: bool,
}

impl Volume {
    pub(crate) fn forget(
        self: &Arc<Self>,
        (branch, path): (BranchId, &[u8]),
        keeps_present: bool,
        user: u32,
        progress: Progress,
    ) -> Result<Forgotten> {
        if path.is_empty() && !keeps_present {
            return Err(declined(
                "the root cannot be forgotten",
                "use --past, or `annal key destroy` for the whole volume",
            ));
        }
        self.resume_forgetting(false)?;
        let _no_collection = self.collector.exclude();
        let alone = self.exclude_readers()?;
        self.engine.log.require_writable()?;
        self.settle_all()?;
        self.sync()?;
        let order = Order { branch, path: path.to_vec(), keeps_present, user };
        let scope = Scope::find(self, &order, true)?;
        if scope.is_empty() {
            return Err(Errno::NOENT.into());
        }
        self.readers.require_none_in(&scope)?;
        let prints = Prints::of(self, &scope)?;
        if keeps_present {
            self.shed_old_bytes(&scope)?;
        }
        // From here on it is the volume's order, and no longer the command's.
        let (scope, unfinished) = annal_env::uninterruptible(|| {
            let recorded = self.record_stage(Some(&Stage::Detaching(order.clone())));
            let (scope, until) = self.or_cancel(recorded.and_then(|()| self.detach(&order)))?;
            self.erase(&scope, until)?;
            drop(alone);
            self.purge(progress).map(|unfinished| (scope, unfinished))
        })?;
        Ok(Forgotten { erased: scope.inodes.len() as u64, copies: prints.remnants(self, &scope)?, unfinished })
    }

    /// Finishes an order that was cut short. Without `purges`, only so far that nothing of it can be seen.
    pub(crate) fn resume_forgetting(self: &Arc<Self>, purges: bool) -> Result<()> {
        if self
            .stage()?
            .is_none_or(|stage| matches!(stage, Stage::Purging) && !(purges && self.engine.has_every_store()))
        {
            return Ok(());
        }
        let _no_collection = self.collector.exclude();
        annal_env::uninterruptible(|| self.finish_stage(purges))
    }

    fn finish_stage(self: &Arc<Self>, purges: bool) -> Result<()> {
        match self.stage()? {
            None => return Ok(()),
            Some(Stage::Detaching(order)) => {
                let _alone = self.exclude_readers()?;
                let (scope, until) = self.or_cancel(self.detach(&order))?;
                self.erase(&scope, until)?
            }
            Some(Stage::Erasing(scope, until)) => {
                let _alone = self.exclude_readers()?;
                self.erase(&scope, until)?
            }
            // No row names it any more, so no command can be reading it.
            Some(Stage::Purging) => {}
        }
        if purges { self.purge(&mut |_, _| {}).map(drop) } else { Ok(()) }
    }

    /// Waits for the commands that must not see rows vanish. One whose output sits in a pager may never end, and new
    /// commands queue behind a waiting writer, so this waits in short turns and then gives up.
    fn exclude_readers(&self) -> Result<RwLockWriteGuard<'_, ()>> {
        for _ in 0..READER_TURNS {
            if let Some(alone) = self.erasing.try_write_for(READER_TURN) {
                return Ok(alone);
            }
            require_wanted()?;
        }
        Err(declined("a search, import, merge or restore is still running", "let it finish or end it, and try again"))
    }

    /// Does not rewrite the index again for as long as that cannot finish the work.
    pub(crate) fn resume_purging(self: &Arc<Self>) -> Result<()> {
        let is_in_vain = self.collector.purge_awaits_stores.load(Ordering::Relaxed) && self.absent_store().is_some();
        self.resume_forgetting(!is_in_vain)
    }

    fn absent_store(&self) -> Option<String> {
        let is_unreached =
            |store: &annal_log::StoreStatus| !store.answering || store.role == annal_log::StoreRole::Evicted;
        self.engine.log.stores().into_iter().find(is_unreached).map(|store| store.location)
    }

    /// An order that has failed before it erased anything must not come back later, and take what is newer than it.
    fn or_cancel<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| _ = self.record_stage(None))
    }

    fn stage(&self) -> Result<Option<Stage>> {
        let _at_rest = self.state.lock();
        let parts = self.tables.present.scan_prefix(&RowKey::new(Table::Forgetting), RowKey::prefix_bytes(0));
        let bytes = parts.map(|row| Ok(row?.value)).collect::<Result<Vec<_>>>()?.concat();
        Ok((!bytes.is_empty()).then(|| decode(&bytes)).transpose()?)
    }

    fn record_stage(&self, stage: Option<&Stage>) -> Result<()> {
        let (present, start, at_rest) = (&self.tables.present, RowKey::new(Table::Forgetting), self.state.lock());
        let old = present.scan_prefix(&start, RowKey::prefix_bytes(0)).collect::<annal_log::Result<Vec<_>>>()?;
        old.iter().for_each(|row| present.put(&row.key, None));
        for (number, part) in (0..).zip(stage.map(encode).unwrap_or_default().chunks(PART_BYTES)) {
            present.put(&start.clone().number(number), Some(part.to_vec().into()));
        }
        self.engine.note_transaction();
        drop(at_rest);
        self.sync()
    }

    /// Returns why the stores may still hold something.
    fn purge(self: &Arc<Self>, progress: Progress) -> Result<Option<String>> {
        let (engine, mut left) = (&self.engine, None);
        engine.log.recall_stores();
        self.collector.purge_awaits_stores.store(false, Ordering::Relaxed);
        for _ in 0..PURGE_ATTEMPTS {
            engine.checkpoint_all(&**self)?; // This closes the open pack, so that it can be rewritten.
            left = self.sweep(Thoroughness::Erasing, progress)?;
            if left.is_none() || !engine.has_every_store() {
                break;
            }
        }
        engine.purge_index(&**self)?;
        self.collector.purge_awaits_stores.store(left.is_none(), Ordering::Relaxed);
        // A store that was away may still have what was deleted meanwhile, and so may a copy.
        left = left.or(engine.catch_up(&**self, &mut |_, _| {}).err());
        left = left.or(engine.log.has_trailing_copy().then(|| engine.ship(progress).err()).flatten());
        let absent = self.absent_store().map(|location| format!("store {location} is absent"));
        let unfinished = absent.or(left.map(|error| error.to_string()));
        if unfinished.is_none() {
            self.record_stage(None)?;
        }
        Ok(unfinished)
    }
}
