//! Erasing a path from everything.
//!
//! The order is recorded before anything is touched, and each stage can be done twice, so the next
//! writer finishes one that was cut short.

mod bases;
mod copies;
mod erase;

mod older;
mod scope;
mod traces;

use annal_rows::Database;
use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::time::Duration;

use annal_engine::{Progress, Thoroughness};
use annal_env::sync::RwLockWriteGuard;
use annal_env::sync::atomic::Ordering;
use annal_fs::Errno;
use annal_log::codec::{decode, encode};
use annal_rows::{BranchId, Ino, Result, RowKey, Seq, Table, declined, require_wanted};
use serde::{Deserialize, Serialize};

use self::copies::Prints;
use self::scope::Erasure;
use crate::Collector;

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

impl Order {
    fn new(branch: BranchId, path: &[u8], depth: Depth, user: u32) -> Result<Self> {
        if path.is_empty() && depth == Depth::Everything {
            return Err(declined(
                "the root cannot be forgotten",
                "use --past, or `annal key destroy` for the whole volume",
            ));
        }
        Ok(Self {
            branch,
            path: path.to_vec(),
            keeps_present: depth != Depth::Everything,
            user,
        })
    }
}

/// About what forgetting would free, before redundancy.
pub fn estimate_forgetting(
    db: &Database,
    branch: BranchId,
    path: &[u8],
    depth: Depth,
) -> Result<u64> {
    let order = Order::new(branch, path, depth, 0)?;
    let _no_collection = db.collecting.lock();
    db.sync()?;
    let scope = Erasure::find(db, &order, true)?;
    if scope.is_empty() {
        return Err(Errno::NOENT.into());
    }
    older::measure(db, &scope, branch, depth)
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
    Erasing(Erasure, Until),
    /// No row names it any more, and the stores are to be rid of the bytes.
    Purging,
    /// The versions of these files that were replaced by then are to be emptied.
    ErasingOlder(BTreeSet<Ino>, Seq),
}

/// How much of a path is forgotten.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Everything,
    /// What is there now stays.
    Past,
    /// So do the versions that were still there at this moment, and all names.
    Before(Seq),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Forgotten {
    /// How many files and folders, counting those that replaced one another.
    pub erased: u64,
    /// What still has some of the content.
    pub copies: Vec<Remnant>,
    /// Why the stores may still hold the bytes. It is finished by itself when it can be.
    pub unfinished: Option<String>,
    /// The copies that keep it until their locks end.
    pub locked: Vec<String>,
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

impl Collector {
    pub fn forget(
        &self,
        (branch, path): (BranchId, &[u8]),
        depth: Depth,
        user: u32,
        progress: Progress,
    ) -> Result<Forgotten> {
        let order = Order::new(branch, path, depth, user)?;
        self.resume_forgetting(false)?;
        let _no_collection = self.db.collecting.lock();
        let alone = self.exclude_readers()?;
        self.db.log().require_writable()?;
        self.branches.settle_all()?;
        self.db.sync()?;

        let scope = Erasure::find(&self.db, &order, true)?;
        if scope.is_empty() {
            return Err(Errno::NOENT.into());
        }
        let inodes: Vec<Ino> = scope.inodes.union(&scope.spared).copied().collect();
        self.db.readers.require_none_with(&inodes, self.db.env())?;
        self.db.warn_replicas_of_forgetting(&scope.inodes)?;
        let stores = self.db.log().stores().into_iter();
        let locked = stores
            .filter(|store| store.lock.is_some())
            .map(|store| store.location)
            .collect();
        if let Depth::Before(before) = depth {
            return annal_env::uninterruptible(|| {
                self.or_cancel(
                    self.record_stage(Some(&Stage::ErasingOlder(scope.inodes.clone(), before))),
                )?;
                let erased = self.erase_older(&scope.inodes, before)?;
                self.record_stage(Some(&Stage::Purging))?;
                drop(alone);
                Ok(Forgotten {
                    erased,
                    copies: Vec::new(),
                    unfinished: self.purge(progress)?,
                    locked,
                })
            });
        }
        let prints = Prints::of(&self.db, &scope)?;
        if order.keeps_present {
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
        Ok(Forgotten {
            erased: scope.inodes.len() as u64,
            copies: prints.remnants(&self.db, &scope)?,
            unfinished,
            locked,
        })
    }

    /// Finishes an order that was cut short. Without `purges`, only so far that nothing of it can
    /// be seen.
    pub(crate) fn resume_forgetting(&self, purges: bool) -> Result<()> {
        // This look is made without the lock, which a long collection may hold. It may meet a stage
        // that is half written.
        let has_work = match self.stage() {
            Ok(None) => false,
            Ok(Some(Stage::Purging)) => purges && self.db.engine.has_every_store(),
            _ => true,
        };
        if !has_work {
            return Ok(());
        }
        let _no_collection = self.db.collecting.lock();
        annal_env::uninterruptible(|| self.finish_stage(purges))
    }

    fn finish_stage(&self, purges: bool) -> Result<()> {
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
            Some(Stage::ErasingOlder(inodes, before)) => {
                let _alone = self.exclude_readers()?;
                self.erase_older(&inodes, before)?;
                self.record_stage(Some(&Stage::Purging))?;
            }
            // No row names it any more, so no command can be reading it.
            Some(Stage::Purging) => {}
        }
        if purges {
            self.purge(&mut |_, _| {}).map(drop)
        } else {
            Ok(())
        }
    }

    /// Waits for the commands that must not see rows vanish. One whose output sits in a pager may
    /// never end, and new commands queue behind a waiting writer, so this waits in short turns and
    /// then gives up.
    fn exclude_readers(&self) -> Result<RwLockWriteGuard<'_, ()>> {
        for _ in 0..READER_TURNS {
            if let Some(alone) = self.db.erasing.try_write_for(READER_TURN) {
                return Ok(alone);
            }
            require_wanted()?;
        }
        Err(declined(
            "a search, import, merge or restore is still running",
            "let it finish or end it, and try again",
        ))
    }

    /// Does not rewrite the index again for as long as that cannot finish the work.
    pub fn resume_purging(&self) -> Result<()> {
        let is_in_vain =
            self.purge_awaits_stores.load(Ordering::Relaxed) && self.absent_store().is_some();
        self.resume_forgetting(!is_in_vain)
    }

    fn absent_store(&self) -> Option<String> {
        let is_unreached = |store: &annal_log::StoreStatus| {
            !store.answering || store.role == annal_log::StoreRole::Evicted
        };
        self.db
            .log()
            .stores()
            .into_iter()
            .find(is_unreached)
            .map(|store| store.location)
    }

    /// An order that has failed before it erased anything must not come back later, and take what
    /// is newer than it.
    fn or_cancel<T>(&self, result: Result<T>) -> Result<T> {
        if result.is_err() {
            let _ = self.record_stage(None);
        }
        result
    }

    fn stage(&self) -> Result<Option<Stage>> {
        let parts = self
            .db
            .tables
            .present
            .scan_prefix(&RowKey::new(Table::Forgetting), RowKey::prefix_bytes(0));
        let bytes = parts
            .map(|row| Ok(row?.value))
            .collect::<Result<Vec<_>>>()?
            .concat();
        Ok((!bytes.is_empty()).then(|| decode(&bytes)).transpose()?)
    }

    fn record_stage(&self, stage: Option<&Stage>) -> Result<()> {
        let table = RowKey::new(Table::Forgetting);
        let old = self
            .db
            .tables
            .present
            .scan_prefix(&table, RowKey::prefix_bytes(0))
            .collect::<annal_log::Result<Vec<_>>>()?;
        let bytes = stage.map(encode).unwrap_or_default();
        self.db.commit(|_, batch| {
            for row in &old {
                batch.put_present(&row.key, None);
            }
            for (number, part) in (0u64..).zip(bytes.chunks(PART_BYTES)) {
                batch.put_present(&table.clone().number(number), Some(part.to_vec().into()));
            }
        });
        self.db.sync()
    }

    /// Returns why the stores may still hold something.
    fn purge(&self, progress: Progress) -> Result<Option<String>> {
        let engine = &self.db.engine;
        let mut left = None;
        engine.log.recall_stores();
        self.purge_awaits_stores.store(false, Ordering::Relaxed);
        for _ in 0..PURGE_ATTEMPTS {
            engine.checkpoint_all()?; // This closes the open pack, so that it can be rewritten.
            left = self.sweep(Thoroughness::Erasing, progress)?;
            if left.is_none() || !engine.has_every_store() {
                break;
            }
        }
        engine.purge_index()?;
        self.purge_awaits_stores
            .store(left.is_none(), Ordering::Relaxed);
        // A store that was away may still have what was deleted meanwhile, and so may a copy.
        left = left.or(engine.catch_up(&mut |_, _| {}).err());
        left = left.or(engine
            .log
            .has_trailing_copy()
            .then(|| engine.ship(progress).err())
            .flatten());
        let absent = self
            .absent_store()
            .map(|location| format!("store {location} is absent"));
        let unfinished = absent.or(left.map(|error| error.to_string()));
        if unfinished.is_none() {
            self.record_stage(None)?;
        }
        Ok(unfinished)
    }
}
