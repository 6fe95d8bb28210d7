//! What the volume remembers between transactions, beside the rows. The engine's lock guards it.

mod sessions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use annal_engine::Batch;
use annal_env::WallNanos;
use annal_env::sync::RwLock;
use annal_env::sync::atomic::Ordering;
use annal_fs::Kind;
use annal_log::codec::{decode, encode_exactly};
use serde::{Deserialize, Serialize};

use crate::transaction::Prepared;
use crate::{
    Action, ActionId, BranchId, Catalog, Ino, MAIN, Moment, NOW, ROOT, RowKey, Seq, Stamp, Table,
    Tables, format1,
};

pub use sessions::SessionRecord;

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub seq: Seq,
    pub time: WallNanos,
    pub last_ino: Ino,
    /// The files that are open and unsaved or nameless, for the next writer to finish after a
    /// crash.
    pub unfinished: BTreeMap<(BranchId, Ino), Unfinished>,
    /// For each branch on which a large transaction has been written in part, its number.
    pub staged: BTreeMap<BranchId, Seq>,
    /// Whether history has ever been turned off anywhere.
    pub any_off: bool,
    /// How many acts and how many refusals have been put in the audit table.
    pub audited: [u64; 2],
    /// How often followers have had to recall what their clients know of the past.
    pub upheavals: u64,
    pub last_action: ActionId,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Unfinished {
    pub unsaved: Option<Unsaved>,
    pub is_nameless: bool,
}

/// The last change to a file that is in no version yet.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unsaved {
    pub at: Seq,
    pub time: WallNanos,
    pub user: u32,
    pub action: ActionId,
}

pub struct Ledger {
    pub(crate) tables: Tables,
    pub(crate) catalog: Arc<RwLock<Catalog>>,
    pub(crate) counters: Counters,
    /// As their row has them.
    saved: Counters,
    /// Only until a writer has migrated it.
    pub(crate) is_format_1: bool,
    /// How many inodes each branch has, for `df -i`.
    census: BTreeMap<BranchId, u64>,
    unsaved_census: BTreeSet<BranchId>,
    pub sessions: sessions::Sessions,
    pub(crate) unsaved_actions: BTreeMap<ActionId, Action>,
    /// The newest transaction, if later changes to the same file may join it until it is closed.
    pub(crate) joinable: Option<Joinable>,
    /// How often a writer elsewhere has changed the rows.
    followed: u64,
}

pub(crate) struct Joinable {
    pub ino: Ino,
    pub began: WallNanos,
    pub moment: Moment,
}

impl Ledger {
    pub(crate) fn load(tables: Tables) -> annal_log::Result<Self> {
        let mut ledger = Self {
            sessions: sessions::Sessions::load(&tables)?,
            tables,
            catalog: Arc::default(),
            counters: Counters::default(),
            saved: Counters::default(),
            is_format_1: false,
            census: BTreeMap::new(),
            unsaved_census: BTreeSet::new(),
            unsaved_actions: BTreeMap::new(),
            joinable: None,
            followed: 0,
        };
        ledger.reload()?;
        Ok(ledger)
    }

    fn reload(&mut self) -> annal_log::Result<()> {
        let present = &self.tables.present;
        self.census.clear();
        for row in present.scan_prefix(&RowKey::new(Table::Census), RowKey::prefix_bytes(0)) {
            let row = row?;
            self.census.insert(
                BranchId(RowKey(row.key).number_at(0) as u32),
                decode(&row.value)?,
            );
        }
        let old = present.get(&RowKey::new(Table::Format1Counters))?;
        self.is_format_1 = old.is_some();
        let counters = if let Some(row) = old {
            let (counters, inodes) = format1::counters(&row)?;
            self.census.insert(MAIN, inodes);
            counters
        } else if let Some(row) = present.get(&RowKey::new(Table::Counters))? {
            decode(&row)?
        } else {
            Counters {
                last_ino: ROOT,
                ..Counters::default()
            }
        };
        for branch in self.counters.staged.keys().chain(counters.staged.keys()) {
            let ceiling = counters
                .staged
                .get(branch)
                .map_or(NOW, |seq| seq.saturating_sub(1));
            self.tables.latch(*branch).set_ceiling(ceiling);
        }
        self.catalog
            .write()
            .reload(&self.tables, self.is_format_1)?;

        let shared = &self.tables.shared;
        shared.any_off.store(counters.any_off, Ordering::Relaxed);
        shared
            .head
            .last_ino
            .store(counters.last_ino.0, Ordering::Relaxed);
        shared
            .head
            .last_action
            .store(counters.last_action.0, Ordering::Relaxed);
        shared.head.time.store(counters.time, Ordering::Relaxed);
        shared.head.closed.store(counters.seq.0, Ordering::Release);
        shared.head.newest.store(counters.seq.0, Ordering::Release);
        self.saved = counters.clone();
        self.counters = counters;
        Ok(())
    }

    /// Puts everything in its row of format 2 at the next cut.
    pub(crate) fn leave_format_1(&mut self) {
        self.is_format_1 = false;
        self.saved = Counters::default();
        self.unsaved_census.insert(MAIN);
    }

    /// The newest moment. From now on no change joins it.
    pub fn close_moment(&self) -> Seq {
        self.tables
            .shared
            .head
            .closed
            .store(self.counters.seq.0, Ordering::Release);
        self.counters.seq
    }

    pub(crate) fn is_moment_closed(&self) -> bool {
        self.tables.shared.head.closed.load(Ordering::Relaxed) == self.counters.seq.0
    }

    /// Closes the newest moment, and returns the newest moment that no large transaction, on any
    /// branch, can still change.
    pub fn close_settled_moment(&self) -> Seq {
        self.counters
            .staged
            .values()
            .fold(self.close_moment(), |settled, staged| {
                settled.min(staged.saturating_sub(1))
            })
    }

    pub(crate) fn advance_to(&mut self, stamp: Stamp) {
        self.counters.seq = stamp.seq;
        self.counters.time = stamp.time;
        let head = &self.tables.shared.head;
        head.time.store(stamp.time, Ordering::Relaxed);
        head.newest.store(stamp.seq.0, Ordering::Release);
    }

    /// A branch that has no count of its own yet goes by the first.
    pub fn inodes_on(&self, branch: BranchId) -> u64 {
        self.census
            .get(&branch)
            .or(self.census.get(&MAIN))
            .copied()
            .unwrap_or(0)
    }

    pub(crate) fn add_inodes(&mut self, branch: BranchId, added: i64) {
        if added != 0 {
            self.set_inodes(branch, self.inodes_on(branch).saturating_add_signed(added));
        }
    }

    pub fn set_inodes(&mut self, branch: BranchId, count: u64) {
        self.census.insert(branch, count);
        self.unsaved_census.insert(branch);
    }

    /// For a branch whose rows are gone.
    pub(crate) fn drop_branch(&mut self, branch: BranchId) {
        if self.census.remove(&branch).is_some() {
            self.unsaved_census.insert(branch);
        }
        self.counters
            .unfinished
            .retain(|(own, _), _| *own != branch);
        if !self.counters.staged.contains_key(&branch) {
            self.tables.drop_latch(branch);
        }
    }

    /// Notes which of the inodes that a transaction changes are left without a name, and so are
    /// open.
    pub(crate) fn note_inodes(&mut self, branch: BranchId, prepared: &Prepared) {
        let unfinished = &mut self.counters.unfinished;
        for (ino, inode) in prepared.inodes() {
            let key = (branch, ino);
            match inode {
                Some(inode) if inode.links == 0 && inode.kind != Kind::Folder => {
                    unfinished.entry(key).or_default().is_nameless = true;
                }
                Some(_) if unfinished.get(&key).is_none_or(|file| !file.is_nameless) => {}
                // It is gone, or has been given a name and with that a version.
                _ => {
                    unfinished.remove(&key);
                }
            }
        }
    }

    /// The files that a crash left open, each with its change that has no version.
    pub fn unfinished(&self) -> Vec<(BranchId, Ino, Option<Unsaved>)> {
        self.counters
            .unfinished
            .iter()
            .map(|((branch, ino), file)| (*branch, *ino, file.unsaved))
            .collect()
    }

    /// For a file that turns out to need no finishing.
    pub fn drop_unfinished(&mut self, branch: BranchId, ino: Ino) {
        self.counters.unfinished.remove(&(branch, ino));
    }

    /// The branches on which a large transaction has been written in part.
    pub fn staged_branches(&self) -> Vec<BranchId> {
        self.counters.staged.keys().copied().collect()
    }

    /// Gives a row of the audit its number. Acts and refusals are counted apart.
    pub fn count_audited(&mut self, was_refused: bool) -> u64 {
        let count = &mut self.counters.audited[usize::from(was_refused)];
        *count += 1;
        *count - 1
    }

    /// Tells followers that the past has changed, or who may see it.
    pub fn note_upheaval(&mut self) {
        self.counters.upheavals += 1;
    }

    pub fn upheavals(&self) -> u64 {
        self.counters.upheavals
    }

    /// Grows whenever a writer elsewhere may have changed anything.
    pub fn followed(&self) -> u64 {
        self.followed
    }
}

impl annal_engine::Ledger for Ledger {
    fn save(&mut self, batch: &mut Batch) {
        assert!(!self.is_format_1, "a writer migrates before it flushes");
        self.sessions.save(batch);
        self.save_actions(batch);
        for branch in std::mem::take(&mut self.unsaved_census) {
            batch.put_present(
                &RowKey::new(Table::Census).number(branch),
                self.census.get(&branch).map(encode_exactly),
            );
        }
        self.counters.any_off = self.tables.any_off();
        self.counters.last_ino = Ino(self.tables.shared.head.last_ino.load(Ordering::Relaxed));
        self.counters.last_action =
            ActionId(self.tables.shared.head.last_action.load(Ordering::Relaxed));
        if self.counters != self.saved {
            batch.put_present(
                &RowKey::new(Table::Counters),
                Some(encode_exactly(&self.counters)),
            );
            self.saved = self.counters.clone();
        }
    }

    fn follow(
        &mut self,
        replay: &mut dyn FnMut() -> annal_log::Result<()>,
    ) -> annal_log::Result<()> {
        let tables = self.tables.clone();
        let _no_reading = tables.shared.replaying.write();
        self.followed += 1;
        tables.shared.head.rewrites.fetch_add(1, Ordering::Release);
        replay()?;
        self.reload()
    }

    fn quota_bytes(&self) -> Option<u64> {
        self.catalog.read().settings.quota_bytes
    }
}
