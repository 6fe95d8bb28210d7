//! The branches of a volume that is open for writing, and each one's lock.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use annal_content::StreamId;
use annal_engine::Need;
use annal_env::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use annal_env::sync::{Condvar, Mutex, RwLock};
use annal_fs::{Caller, Stale};
use annal_rows::{
    BranchId, Database, Ino, Ledger, MAIN, NOW, OffFolders, Result, RowKey, Seq, Swept, Table, View,
};

use crate::Writer;
use crate::actions::Actions;
use crate::activity::{Act, Activity};
use crate::open_files::OpenFile;

/// Called with a branch before a command changes many of its files. What it returns is dropped
/// afterwards.
pub type Quiesce = Box<dyn Fn(BranchId) -> Box<dyn Any> + Send + Sync>;

pub struct Branches {
    pub db: Arc<Database>,
    shared: Arc<Shared>,
    /// Those that have been used.
    known: RwLock<BTreeMap<BranchId, Arc<Branch>>>,
    /// The branches whose merge bases are being chosen or moved.
    merging: Mutex<BTreeSet<BranchId>>,
    merge_ended: Condvar,
}

#[derive(Default)]
pub(crate) struct Shared {
    /// Set by a server, which then also recalls its clients' leases itself.
    pub quiesce: OnceLock<Quiesce>,
    pub large_transactions: AtomicU64,
    /// Whether some branch has acts that have not been taken.
    pub has_acts: AtomicBool,
}

pub struct Branch {
    pub db: Arc<Database>,
    /// Its present.
    pub view: View,
    /// The same, for reading under the lock.
    pub(crate) local_view: View,
    pub(crate) shared: Arc<Shared>,
    /// Held for each transaction, and never while a flush is waited for.
    pub(crate) state: Mutex<State>,
    /// Whether a large transaction is under way, for which other changes wait. It changes only with
    /// `state` locked.
    pub(crate) is_gated: AtomicBool,
    pub(crate) gate_opened: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    pub open: BTreeMap<Ino, OpenFile>,
    pub off_folders: OffFolders,
    pub activity: Activity,
    pub actions: Actions,
}

impl Branches {
    /// Finishes what the last writer left open, or makes the root of a new volume.
    pub fn open(db: Arc<Database>, founder: &Caller) -> Result<Arc<Self>> {
        let branches = Self {
            db,
            shared: Arc::default(),
            known: RwLock::default(),
            merging: Mutex::default(),
            merge_ended: Condvar::new(),
        };
        branches.take_back_abandoned()?;
        if branches.db.newest() == Seq::ZERO {
            branches.get(MAIN).lock().make_root(founder)?;
        }
        for (branch, ino, unsaved) in branches.db.read_ledger(Ledger::unfinished) {
            branches.get(branch).lock().reopen_abandoned(ino, unsaved)?;
        }
        branches.settle_all()?;
        Ok(Arc::new(branches))
    }

    pub fn get(&self, id: BranchId) -> Arc<Branch> {
        if let Some(branch) = self.known.read().get(&id) {
            return branch.clone();
        }
        let view = self.db.present_of(id);
        let new = Branch {
            db: self.db.clone(),
            local_view: view.local(),
            view,
            shared: self.shared.clone(),
            state: Mutex::default(),
            is_gated: AtomicBool::new(false),
            gate_opened: Condvar::new(),
        };
        self.known
            .write()
            .entry(id)
            .or_insert_with(|| Arc::new(new))
            .clone()
    }

    pub fn in_use(&self) -> Vec<Arc<Branch>> {
        self.known.read().values().cloned().collect()
    }

    /// For deleted branches that nothing needs, once their rows are gone.
    pub fn drop_branches(&self, gone: &[BranchId]) -> Result<()> {
        self.db.edit_catalog(|catalog| {
            catalog.drop_branches(gone);
            Ok(())
        })?;
        self.known.write().retain(|id, _| !gone.contains(id));
        Ok(())
    }

    pub fn set_quiesce(&self, quiesce: Quiesce) {
        assert!(
            self.shared.quiesce.set(quiesce).is_ok(),
            "a volume has one server"
        );
    }

    /// Whether any have been noted since the last call.
    pub fn has_new_acts(&self) -> bool {
        self.shared.has_acts.swap(false, Ordering::Relaxed)
    }

    /// How many have ended since the volume was opened.
    pub fn large_transactions(&self) -> u64 {
        self.shared.large_transactions.load(Ordering::Relaxed)
    }

    /// Gives every open file's changes a version. A large transaction has done that for its branch,
    /// and is not waited for.
    pub fn settle_all(&self) -> Result<()> {
        self.for_each_ungated(|writer| writer.settle_everything())
    }

    /// The same, for the files that have gone without one for too long. Call it every second.
    pub fn settle_overdue(&self) -> Result<()> {
        self.for_each_ungated(|writer| writer.settle_overdue())
    }

    fn for_each_ungated(&self, work: impl Fn(&mut Writer) -> Result<()>) -> Result<()> {
        let mut result = Ok(());
        for branch in self.in_use() {
            // A draft has no open file, and its lock may be held while a store is waited for.
            if !self.db.catalog().is_draft(branch.id())
                && let Some(mut writer) = branch.lock_unless_gated()
            {
                result = result.and(work(&mut writer));
            }
        }
        result
    }

    /// For each stream that an open file is writing, up to where it has all the rows that it will
    /// get. This also waits for each transaction that was being built when it was called.
    pub fn settled_streams(&self) -> BTreeMap<StreamId, u64> {
        let mut settled = BTreeMap::new();
        for branch in self.in_use() {
            for stream in branch
                .state
                .lock()
                .open
                .values()
                .filter_map(|file| file.stream)
            {
                settled.insert(stream, self.db.engine.content.stream_end(stream));
            }
        }
        settled
    }

    /// While it lasts, no other merge or undo involves either of the two.
    pub fn exclude_merges(&self, branches: [BranchId; 2]) -> impl Drop {
        let mut merging = self.merging.lock();
        self.merge_ended.wait_while(&mut merging, |merging| {
            branches.iter().any(|id| merging.contains(id))
        });
        merging.extend(branches);
        Merging {
            all: self,
            branches,
        }
    }
}

struct Merging<'a> {
    all: &'a Branches,
    branches: [BranchId; 2],
}

impl Drop for Merging<'_> {
    fn drop(&mut self) {
        self.all
            .merging
            .lock()
            .retain(|id| !self.branches.contains(id));
        self.all.merge_ended.notify_all();
    }
}

impl Branch {
    pub fn id(&self) -> BranchId {
        self.view.branch()
    }

    /// Whether changes are waiting for a large transaction to end.
    pub fn is_gated(&self) -> bool {
        self.is_gated.load(Ordering::Acquire)
    }

    /// For changes that must not fail, and so are small and few. It waits only for a large
    /// transaction to end.
    pub fn lock(&self) -> Writer<'_> {
        let mut state = self.state.lock();
        self.gate_opened.wait_while(&mut state, |_| self.is_gated());
        Writer::new(self, state)
    }

    /// Waits until there is room for a change, and then for the branch.
    pub fn writer(&self, need: Need) -> Result<Writer<'_>> {
        self.db.engine.admit(need)?;
        Ok(self.lock())
    }

    /// Gives every open file's changes a version, unless a large transaction has done that.
    pub fn settle(&self) -> Result<()> {
        self.lock_unless_gated()
            .map_or(Ok(()), |mut writer| writer.settle_everything())
    }

    pub fn lock_unless_gated(&self) -> Option<Writer<'_>> {
        if self.is_gated() {
            return None;
        }
        let state = self.state.lock();
        (!self.is_gated() && self.view.staged().is_none()).then(|| Writer::new(self, state))
    }

    /// Makes one call's change. Rows that it needs from a store are fetched with the lock let go,
    /// and it is then run again. Whatever it makes stale beyond what the call implies is added to
    /// `stale`.
    pub fn change<T>(
        &self,
        caller: &Caller,
        need: Need,
        stale: &mut Vec<Stale>,
        mut change: impl FnMut(&mut Writer) -> Result<T>,
    ) -> Result<T> {
        self.db.engine.admit(need)?;
        self.db.retry_locally(|may_wait| {
            let mut writer = self.lock();
            writer.act_for(caller, may_wait);
            let result = change(&mut writer);
            stale.append(&mut writer.stale);
            if result.is_ok() {
                writer.acknowledge();
            }
            result
        })
    }

    pub fn create_snapshot(&self, name: String) -> Result<()> {
        self.db.log().require_writable()?;
        let mut writer = self.lock();
        writer.settle_everything()?;
        self.db.add_snapshot(&self.view, name)?;
        drop(writer);
        self.db.sync()
    }

    /// See [`Database::amend`].
    pub fn amend(&self, row: &Swept, payload: Option<&[u8]>) -> Result<()> {
        let _no_transaction = (row.died == NOW).then(|| self.state.lock());
        self.db.amend(row, payload)
    }

    pub fn drop_stale_vacancies(&self) -> Result<()> {
        let table = RowKey::new(Table::Vacated).on(self.id());
        for row in self
            .db
            .tables
            .present
            .sweep(&table, RowKey::prefix_bytes(0))
        {
            let key = RowKey(row?.key);
            let no_transaction = self.state.lock();
            self.db.drop_stale_vacancy(&key)?;
            drop(no_transaction);
            self.db.pace(true)?;
        }
        Ok(())
    }

    /// What has been done since the last call, oldest first.
    pub fn take_acts(&self) -> Vec<Act> {
        std::mem::take(&mut self.state.lock().activity.acts)
    }

    pub fn open_files(&self) -> Vec<Ino> {
        self.state.lock().open.keys().copied().collect()
    }

    /// Whether a file is open for writing.
    pub fn is_being_written(&self, ino: Ino) -> bool {
        self.state
            .lock()
            .open
            .get(&ino)
            .is_some_and(OpenFile::is_written)
    }

    /// The stream that an open file is writing, unless that would take waiting to find out.
    pub fn stream_of(&self, ino: Ino) -> Option<StreamId> {
        self.state.try_lock()?.open.get(&ino)?.stream
    }

    /// Notes that a file has been changed other than through the mount that has it open.
    pub fn note_replaced(&self, ino: Ino) {
        if let Some(file) = self.state.lock().open.get_mut(&ino) {
            file.was_replaced = true;
        }
    }

    /// For a branch that has been deleted. A mount can end without closing its files.
    pub fn drop_open_files(&self) {
        let open = std::mem::take(&mut self.state.lock().open);
        for stream in open.into_values().filter_map(|file| file.stream) {
            self.db.engine.content.end_stream(stream);
        }
    }
}
