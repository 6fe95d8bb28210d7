//! Transactions too large for memory.
//!
//! One is written in steps that all carry its sequence number, and that flushes store as they come. Readers meanwhile
//! see the moment before, and other changes wait. Its last step makes it visible. Without that, its rows are found by
//! their number and taken back. Staging it elsewhere and copying it in was rejected: the copy has the same problem.
//!
//! Slow work, such as reading an import, is first done on a *draft*: a hidden branch, which holds up nobody.

mod edits;
mod stream;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use annal_env::WallNanos;
use annal_fs::{NodeId, Stale};
use annal_log::codec::encode;

pub(crate) use edits::{Blueprint, Data, LAYOUTS_PER_SEQ};
pub(crate) use stream::NewStream;

use crate::catalog::{CatalogEdit, Standing};
use crate::engine::Need;
use crate::error::{declined, require_wanted};
use crate::present::State;
use crate::rows::{BranchId, Change, Ino, Moment, NOW, RowKey, Seq, Table, Transaction, View};
use crate::{Result, Volume};

const CHANGES_PER_PART: usize = 512;

type Finish = Box<dyn FnOnce(&mut CatalogEdit, Seq)>;

/// Writes a large transaction, or a draft.
pub(crate) struct Editor<'a> {
    pub volume: &'a Arc<Volume>,
    /// With the steps so far.
    pub view: View,
    /// Without them.
    pub before: View,
    seq: Seq,
    time: WallNanos,
    user: u32,
    need: Need,
    is_draft: bool,
    changes: Vec<Change>,
    parts: u64,
    /// Open files that have lost their last name.
    nameless: Vec<Ino>,
    /// Files that were being read, and the new inodes that have taken their names.
    replaced: HashMap<Ino, Ino>,
    added_inodes: i64,
    /// A change to the catalog that takes effect together with it.
    pub finish: Option<Finish>,
}

impl<'a> Editor<'a> {
    fn new(volume: &'a Arc<Volume>, view: &View, before: View, user: u32, need: Need) -> Self {
        Self {
            seq: before.until() + 1,
            time: volume.engine.log.env().wall(),
            view: View { sees_staged: true, ..view.clone() },
            volume,
            before,
            user,
            need,
            is_draft: false,
            changes: Vec::new(),
            parts: 0,
            nameless: Vec::new(),
            replaced: HashMap::new(),
            added_inodes: 0,
            finish: None,
        }
    }

    pub fn now(&self) -> annal_fs::Time {
        annal_fs::Time::from_nanos(self.time)
    }

    /// The number that the transaction will have.
    pub fn seq(&self) -> Seq {
        self.seq
    }

    pub fn has_changes(&self) -> bool {
        self.volume.state.lock().counters.staged.is_some()
    }

    /// Later steps see what it has done.
    pub fn step<T>(&mut self, change: impl FnOnce(&mut Transaction, &mut State) -> Result<T>) -> Result<T> {
        self.volume.engine.admit(self.volume, self.need)?;
        let mut state = self.volume.state.lock();
        let mut transaction = Transaction::new(&self.view, self.seq, self.time, self.user);
        transaction.keeps_folders = self.is_draft;
        let result = change(&mut transaction, &mut state)?;
        if self.is_draft {
            transaction.drop_events();
            transaction.apply()?;
        } else if !transaction.is_empty() {
            state.stage(&self.volume.tables, Some(self.view.branch()));
            self.changes.extend(transaction.apply()?);
            if self.changes.len() >= CHANGES_PER_PART {
                self.write_part();
            }
        }
        self.volume.engine.note_transaction();
        Ok(result)
    }

    fn write_part(&mut self) {
        let moment = Moment {
            time: self.time,
            branch: self.view.branch(),
            user: self.user,
            changes: std::mem::take(&mut self.changes),
        };
        self.volume.tables.history.put(&RowKey::moment(self.seq, self.parts), Some(encode(&moment).into()));
        self.parts += 1;
    }

    /// Returns whether any row has changed.
    fn commit(&mut self, set_back: bool) -> Result<bool> {
        let (volume, view) = (self.volume, self.view.clone());
        let mut writer = volume.lock(&view);
        let has_rows = writer.state.counters.staged.is_some();
        // Even with no rows it takes a number, so that two merges are always in some order.
        match self.finish.take() {
            Some(finish) => volume.edit_catalog(|catalog| {
                finish(catalog, self.seq);
                Ok(())
            })?,
            None if !has_rows => return Ok(false),
            None => {}
        }
        self.write_part();
        if set_back {
            volume.tables.history.put(&RowKey::new(Table::Era).number(self.seq), Some(encode(&self.time).into()));
        }
        self.nameless.iter().for_each(|ino| writer.note_nameless(*ino));
        let counters = &mut writer.state.counters;
        (counters.seq, counters.time) = (self.seq, self.time);
        writer.state.count_inodes(view.branch(), self.added_inodes);
        writer.state.stage(&volume.tables, None);
        writer.state.off_folders.clear();
        volume.engine.note_transaction();
        Ok(has_rows)
    }
}

impl Volume {
    /// Runs `work` as one transaction, which is durable and seen by every mount when this returns. It comes with the
    /// moments before and after it, unless it changed nothing.
    pub(crate) fn bulk<T>(
        self: &Arc<Self>,
        view: &View,
        user: u32,
        need: Need,
        work: impl FnOnce(&mut Editor) -> Result<T>,
    ) -> Result<(T, Option<[View; 2]>)> {
        let _clients_are_told_at_the_end = self.hush.get().map(|hush| hush(view.branch()));
        let mut writer = self.writer(view, need)?;
        if writer.state.counters.staged.is_some() {
            return Err(declined("a large change that failed has not been taken back yet", "run `annal status`"));
        }
        if self.hush.get().is_none() {
            writer.state.lapse_sessions();
        }
        writer.state.gate = Some(std::thread::current().id());
        drop(writer);
        let result = self.settle_all().and_then(|()| {
            let (before, _held) = self.freeze(view)?;
            let mut editor = Editor::new(self, view, before, user, need);
            let state = self.state.lock();
            let (set_back, last_ino);
            ((editor.time, set_back), last_ino) = (state.next_time(editor.time), state.counters.last_ino);
            drop(state);
            let result = work(&mut editor)?;
            require_wanted()?;
            let is_changed = editor.commit(set_back)?;
            // Holding its moment keeps its changes where they are until they have been announced.
            Ok((result, is_changed.then_some((editor.before, last_ino, self.freeze(view)?))))
        });
        if result.is_err() {
            self.take_back().unwrap_or_else(|error| tracing::warn!("cannot take back a change yet: {error}"));
        }
        self.open_gate();
        self.doubt_usage();
        let (result, committed) = result?;
        let announced = committed.as_ref().map_or(Ok(()), |(before, last_ino, _)| self.announce(before, *last_ino));
        self.sync().and(announced)?;
        Ok((result, committed.map(|(before, _, (after, _))| [before, after])))
    }

    fn open_gate(&self) {
        self.state.lock().gate = None;
        self.gate_opened.notify_all();
    }

    /// Tells the mounts of a branch what the transaction after `before` did. Inodes after `last_ino` are new to them.
    fn announce(&self, before: &View, last_ino: Ino) -> Result<()> {
        let watchers = self.watchers_of(before.branch());

        for row in self.tables.moments(before.until() + 1).take(if watchers.is_empty() { 0 } else { usize::MAX }) {
            let (_, part) = match row? {
                (seq, _) if seq > before.until() + 1 => break,
                row => row,
            };
            let mut nodes = std::collections::BTreeSet::new();
            for change in &part.changes {
                for name in change.names().filter(|name| name.folder <= last_ino) {
                    watchers
                        .iter()
                        .for_each(|watcher| watcher.invalidate(Stale::Name(NodeId(name.folder), name.name.clone())));
                    nodes.insert(name.folder);
                }
                nodes.extend(Some(change.ino()).filter(|ino| *ino <= last_ino));
            }
            nodes
                .into_iter()
                .for_each(|ino| watchers.iter().for_each(|watcher| watcher.invalidate(Stale::Node(NodeId(ino)))));
        }
        Ok(())
    }

    /// Takes back a large transaction that a failure or a crash cut short, unless one is under way.
    pub(crate) fn take_back_abandoned(self: &Arc<Self>) -> Result<()> {
        let mut state = self.state.lock();
        if state.counters.staged.is_none() || state.gate.is_some() {
            return Ok(());
        }
        state.gate = Some(std::thread::current().id());
        drop(state);
        let result = self.take_back();
        self.open_gate();
        result
    }

    /// It can be cut short and begun again.
    fn take_back(self: &Arc<Self>) -> Result<()> {
        let state = self.state.lock();
        let (Some(branch), seq) = (state.counters.staged, state.counters.seq + 1) else { return Ok(()) };
        drop(state);
        let (tables, prefix) = (&self.tables, RowKey::of_branch(branch));
        let paced = |change: &dyn Fn()| {
            self.engine.make_room(self)?;
            let _at_rest = self.state.lock();
            self.collector.rows_moved_back.fetch_add(1, Ordering::Relaxed);
            change();
            self.engine.note_transaction();
            Ok::<_, crate::Error>(())
        };
        for row in tables.sweep(&prefix) {
            let row = row?;
            if row.born == seq && row.died == NOW {
                paced(&|| tables.present.put(&row.key, None))?;
            } else if row.died == seq {
                paced(&|| {
                    tables.present.put(&row.key, Some([&encode(&row.born)[..], &row.payload].concat().into()));
                    tables.history.put(&row.key.clone().number(seq), None);
                })?;
            }
        }
        let events = tables.history.sweep(&RowKey::new(Table::Event).on(branch), RowKey::prefix_bytes(0));
        let events = events.filter(|row| row.as_ref().map_or(true, |row| row.key.ends_with(&seq.to_be_bytes())));
        let own = [Table::Moment, Table::Move]
            .map(|table| tables.history.scan_prefix(&RowKey::new(table).number(seq), RowKey::prefix_bytes(1)));
        for row in events.chain(own.into_iter().flatten()) {
            let key = row?.key;
            paced(&|| tables.history.put(&key, None))?;
        }
        self.state.lock().stage(tables, None);
        self.engine.note_transaction();
        Ok(())
    }

    /// Runs `work` on a hidden branch of the present, which is then deleted.
    pub(crate) fn draft<T>(self: &Arc<Self>, view: &View, work: impl FnOnce(&mut Editor) -> Result<T>) -> Result<T> {
        let (before, held) = self.freeze(view)?;
        let at_rest = self.state.lock();
        let id = self.edit_catalog(|catalog| catalog.add_branch(&before, Standing::Draft, (0, None)))?;
        drop((at_rest, held));
        // Its rows are all born at its start, so none leaves history.
        let editor = Editor::new(self, &self.present_of(id), before, 0, Need::Rows);
        let result = work(&mut Editor { is_draft: true, seq: editor.seq - 1, ..editor });
        self.drop_draft(id).unwrap_or_else(|error| tracing::warn!("a draft is left to a later collection: {error}"));
        result
    }

    fn drop_draft(self: &Arc<Self>, id: BranchId) -> Result<()> {
        let delete = |edit: &dyn Fn(&mut CatalogEdit)| {
            let _at_rest = self.state.lock();
            self.edit_catalog(|catalog| {
                edit(catalog);
                Ok(())
            })
        };
        delete(&|catalog| catalog.delete_branch(id))?;
        // A collection that is marking may count on meeting these rows.
        let Some(_no_collection) = self.collector.try_exclude() else { return Ok(()) };
        for row in self.tables.present.sweep(&RowKey::of_branch(id), size_of::<BranchId>()) {
            self.engine.make_room(self)?;
            self.tables.present.put(&row?.key, None);
        }
        delete(&|catalog| catalog.drop_branches(&[id]))
    }
}
