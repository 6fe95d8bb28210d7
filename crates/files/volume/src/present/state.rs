//! What the volume remembers between transactions, and how a transaction gets its number and time.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::thread::ThreadId;

use annal_env::WallNanos;
use annal_log::codec::{decode, encode};
use serde::{Deserialize, Serialize};

use super::Writer;
use super::census::Census;
use super::open_files::{OpenFile, Unsaved};
use super::vacated::Vacated;
use crate::Result;
use crate::rows::{BranchId, Change, Ino, Moment, NOW, OffFolders, ROOT, RowKey, Seq, Table, Tables, Transaction};

/// Changes to one open file that follow each other this closely are one moment. Without this, a file that is written in
/// small pieces would leave more history than content.
const MOMENT_NANOS: WallNanos = 1_000_000;
/// A clock that steps back by less than this is held still until it has caught up.
const CLOCK_SLACK_NANOS: WallNanos = 2_000_000_000;

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub seq: Seq,
    pub time: WallNanos,
    pub last_ino: Ino,
    /// Of the first branch.
    pub inodes: u64,
    /// The files that were open and unsaved or nameless, for the next writer to finish after a crash.
    pub left_open: Vec<(BranchId, Ino, Option<Unsaved>)>,
    /// The branch on which a large transaction, numbered one more than `seq`, has been written in part.
    pub staged: Option<BranchId>,
    /// Whether history has ever been turned off anywhere.
    pub any_off: bool,
    /// How many acts and how many refusals have been put in the audit table.
    pub audited: [u64; 2],
    /// How often followers have had to recall what their clients know of the past.
    pub upheavals: u64,
}

pub(crate) struct State {
    pub counters: Counters,
    saved: Counters,
    pub(super) census: Census,
    pub(super) vacated: Vacated,
    pub(super) open: BTreeMap<(BranchId, Ino), OpenFile>,
    /// The newest transaction, while later changes to the same file may still join it.
    joinable: Option<Joinable>,
    /// The thread that is writing a large transaction. Other changes wait for it.
    pub gate: Option<ThreadId>,
    pub off_folders: OffFolders,
    pub(super) sessions: super::sessions::Sessions,
}

struct Joinable {
    ino: Ino,
    began: WallNanos,
    moment: Moment,
}

/// How a transaction relates to those around it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// It is a moment of its own.
    Alone,
    /// It changes only this open file, or creates it.
    Within(Ino),
    /// It records a version of this file, and changes nothing that a moment sees.
    Settles(Ino),
}

impl State {
    pub fn load(tables: &Tables) -> Result<Self> {
        let new = Counters { last_ino: ROOT, ..Counters::default() };
        let mut state = Self {
            saved: new.clone(),
            counters: new,
            census: Census::default(),
            vacated: Vacated::load(tables)?,
            open: BTreeMap::new(),
            joinable: None,
            gate: None,
            off_folders: OffFolders::default(),
            sessions: super::sessions::Sessions::load(tables)?,
        };
        state.reload(tables)?;
        Ok(state)
    }

    pub fn reload(&mut self, tables: &Tables) -> annal_log::Result<()> {
        if let Some(row) = tables.present.get(&RowKey::new(Table::Counters))? {
            self.saved = decode(&row)?;
            self.counters = self.saved.clone();
        }
        self.census = Census::load(tables)?;
        self.stage(tables, self.counters.staged);
        Ok(())
    }

    /// Hides the next transaction from readers, or shows it.
    pub fn stage(&mut self, tables: &Tables, branch: Option<BranchId>) {
        self.counters.staged = branch;
        tables.ceiling.store(branch.map_or(NOW, |_| self.counters.seq), Ordering::Release);
    }

    /// The time for a transaction, and whether the clock has been set back.
    pub fn next_time(&self, clock: WallNanos) -> (WallNanos, bool) {
        let set_back = clock < self.counters.time.saturating_sub(CLOCK_SLACK_NANOS);
        (if set_back { clock } else { clock.max(self.counters.time) }, set_back)
    }

    pub fn new_ino(&mut self) -> Result<Ino> {
        self.counters.last_ino =
            Some(self.counters.last_ino + 1).filter(|ino| ino >> super::INO_BITS == 0).ok_or(annal_fs::Errno::NOSPC)?;
        Ok(self.counters.last_ino)
    }

    /// Puts the counters in their row, just before a cut.
    pub fn save(&mut self, tables: &Tables) {
        self.sessions.save(tables);
        self.census.save(tables);
        self.vacated.save(tables);
        let unfinished = self.open.iter().filter(|(_, file)| file.unsaved.is_some() || file.nameless);
        let open = unfinished.map(|((branch, ino), file)| (*branch, *ino, file.unsaved));
        let counters = Counters {
            left_open: self.counters.left_open.iter().copied().chain(open).collect(),
            any_off: tables.any_off.load(Ordering::Relaxed),
            ..self.counters
        };
        if counters != self.saved {
            tables.present.put(&RowKey::new(Table::Counters), Some(encode(&counters).into()));
            self.saved = counters;
        }
    }

    /// The newest moment. From now on it stays as it is.
    pub fn seal(&mut self) -> Seq {
        self.joinable = None;
        self.counters.seq
    }
}

impl Writer<'_> {
    /// Runs `change` as a transaction. If it fails or does nothing, nothing has changed.
    pub(crate) fn transact<T>(
        &mut self,
        user: u32,
        scope: Scope,
        change: impl FnOnce(&mut Transaction, &mut State) -> Result<T>,
    ) -> Result<T> {
        let (state, tables, branch) = (&mut *self.state, &self.view.tables, self.view.branch());
        if state.counters.staged.is_some() {
            return Err(crate::error::declined(
                "a large change that failed has not been taken back yet",
                "run `annal status`",
            ));
        }
        let (time, set_back) = state.next_time(self.volume.engine.log.env().wall());
        // A version that is recorded on the way is still that of whoever wrote it.
        let user = self.behind.filter(|_| !matches!(scope, Scope::Settles(_))).map_or(user, |behind| behind.author);
        let joins = state.joinable.as_ref().is_some_and(|last| {
            let in_time = !set_back && time - last.began < MOMENT_NANOS && last.moment.user == user;
            last.moment.branch == branch
                && (scope == Scope::Settles(last.ino) || (scope == Scope::Within(last.ino) && in_time))
        });
        let seq = state.counters.seq + u64::from(!joins);
        let mut transaction = Transaction::new(self.view, seq, time, user);
        transaction.shown_time = self.behind.map_or(transaction.shown_time, |behind| behind.time);
        let result = change(&mut transaction, state)?;
        if transaction.is_empty() {
            return Ok(result);
        }
        if tables.any_off.load(Ordering::Relaxed) {
            let pinned = self.volume.catalog.read().pins.last(branch, NOW).unwrap_or(0);
            transaction.omit_history(&mut state.off_folders, pinned)?;
        }
        let moves_folder = transaction.moves_folder;
        let changes = transaction.apply()?;
        self.volume.engine.index.end_haste();
        if moves_folder {
            state.off_folders.clear();
        }

        let fresh = Joinable { ino: 0, began: time, moment: Moment { time, branch, user, changes: Vec::new() } };
        let mut last = state.joinable.take().filter(|_| joins).unwrap_or(fresh);
        if joins {
            let new: Vec<Change> = changes.into_iter().filter(|change| !last.moment.changes.contains(change)).collect();
            last.moment.changes.extend(new);
        } else {
            last.moment.changes = changes;
        }
        if let Scope::Within(_) = scope {
            last.moment.time = time;
        }
        if set_back && !joins {
            tables.history.put(&RowKey::new(Table::Era).number(seq), Some(encode(&time).into()));
        }
        tables.history.put(&RowKey::moment(seq, 0), Some(encode(&last.moment).into()));
        (state.counters.seq, state.counters.time) = (seq, last.moment.time);
        if let Scope::Within(ino) = scope {
            state.joinable = Some(Joinable { ino, ..last });
        }
        self.volume.engine.note_transaction();
        Ok(result)
    }
}
