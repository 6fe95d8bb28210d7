//! Transactions too large for memory.
//!
//! One is written in steps that all carry its sequence number, and that flushes store as they come.
//! Readers meanwhile see its branch at the moment before, and other changes to that branch wait at
//! a *gate*. Its last step shows it. Staging it elsewhere and copying it in was rejected: the copy
//! has the same problem.
//!
//! Slow work, such as reading an import, is first done on a *draft*: a hidden branch, which holds
//! up nobody.

mod edits;
mod hidden;
mod stream;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use annal_engine::Need;
use annal_env::WallNanos;
use annal_env::sync::atomic::Ordering;
use annal_fs::Stale;
use annal_rows::{
    ActionId, CatalogEdit, Change, Database, Ino, Ledger, Moment, OpenAction, Result, Seq, Stamp,
    Transaction, View, require_wanted,
};

use crate::{Branch, Branches, Writer};

pub use edits::{Blueprint, Data, LAYOUTS_PER_SEQ};
pub use stream::NewStream;

const CHANGES_PER_PART: usize = 512;

type Finish = Box<dyn FnOnce(&mut CatalogEdit, Seq)>;

/// Writes a large transaction, or a draft.
pub struct Editor<'a> {
    pub db: &'a Arc<Database>,
    branch: &'a Branch,
    /// With the steps so far.
    pub view: View,
    /// Without them.
    pub before: View,
    /// It takes a number only once it needs one, so that a command which changes nothing leaves no
    /// moment.
    stamp: Option<Stamp>,
    began: WallNanos,
    user: u32,
    /// It has a row only if something changes.
    action: Option<OpenAction>,
    need: Need,
    is_draft: bool,
    has_changes: bool,
    changes: Vec<Change>,
    parts: u64,
    /// Open files that have lost their last name.
    nameless: Vec<Ino>,
    /// Files that were being read, and the new inodes that have taken their names.
    replaced: HashMap<Ino, Ino>,
    added_inodes: i64,
    /// Set where another volume knows the inodes by their numbers. None then gets a new one, and
    /// those that it makes may be known to a kernel.
    pub keeps_numbers: bool,
    /// A change to the catalog that takes effect together with it.
    pub finish: Option<Finish>,
}

impl<'a> Editor<'a> {
    fn new(branch: &'a Branch, before: View, user: u32, need: Need) -> Self {
        Self {
            db: &branch.db,
            branch,
            view: branch.view.with_staged(),
            before,
            stamp: None,
            began: branch.db.next_time(),
            user,
            action: None,
            need,
            is_draft: false,
            has_changes: false,
            changes: Vec::new(),
            parts: 0,
            nameless: Vec::new(),
            replaced: HashMap::new(),
            added_inodes: 0,
            keeps_numbers: false,
            finish: None,
        }
    }

    pub fn now(&self) -> annal_fs::Time {
        annal_fs::Time::from_nanos(self.began)
    }

    fn stamp(&mut self) -> Stamp {
        *self
            .stamp
            .get_or_insert_with(|| self.db.stage(&self.view, self.user))
    }

    /// The transaction's number.
    pub fn seq(&mut self) -> Seq {
        self.stamp().seq
    }

    /// Makes it an action, which `log` lists under this name. Call it before the first step.
    pub fn make_action(&mut self, program: &str) -> ActionId {
        self.action
            .insert(self.db.begin_action(self.user, Some(program.into())))
            .id
    }

    /// The same, for an action of several transactions.
    pub fn continue_action(&mut self, action: OpenAction) {
        self.action = Some(action);
    }

    fn action_id(&self) -> ActionId {
        self.action
            .as_ref()
            .map_or(ActionId::NONE, |action| action.id)
    }

    pub fn has_changes(&self) -> bool {
        self.has_changes
    }

    /// Later steps see what it has done.
    pub fn step<T>(&mut self, change: impl FnOnce(&mut Transaction) -> Result<T>) -> Result<T> {
        self.db.engine.admit_step(self.need)?;
        let stamp = self.stamp();
        let mut step = Transaction::step(&self.view, stamp, self.user);
        step.keeps_folders = self.is_draft;
        step.action = self.action_id();
        let result = change(&mut step)?;
        if self.is_draft {
            step.drop_events();
            step.changes.clear();
        }
        self.has_changes |= !step.is_empty();
        self.added_inodes += step.added_inodes;

        // The gate keeps other writers out, but not a collection.
        let no_amending = self.branch.state.lock();
        self.changes.extend(self.db.write_step(step)?);
        drop(no_amending);
        if self.changes.len() >= CHANGES_PER_PART {
            self.write_part(stamp);
        }
        Ok(result)
    }

    fn write_part(&mut self, Stamp { seq, time }: Stamp) {
        let changes = std::mem::take(&mut self.changes);
        self.db.write_part(
            seq,
            self.parts,
            &Moment {
                time,
                branch: self.branch.id(),
                user: self.user,
                changes,
                action: self.action_id(),
            },
        );
        self.parts += 1;
    }

    /// Returns its number, if any row has changed.
    fn commit(&mut self) -> Result<Option<Seq>> {
        if self.stamp.is_none() && self.finish.is_none() {
            return Ok(None);
        }
        // Even with no rows it takes a number, so that two merges are always in some order.
        let stamp = self.stamp();
        self.write_part(stamp);
        if let Some(action) = self.action.as_ref().filter(|_| self.has_changes) {
            self.db
                .commit(|ledger, _| ledger.extend_action(self.branch.id(), action, stamp));
        }
        let finish = self
            .finish
            .take()
            .map(|finish| move |catalog: &mut CatalogEdit| finish(catalog, stamp.seq));
        let mut writer = Writer::new(self.branch, self.branch.state.lock());
        self.db.show_staged(&self.view, self.added_inodes, finish)?;
        for ino in &self.nameless {
            writer.note_nameless(*ino);
        }
        writer.state.off_folders.clear();
        Ok(self.has_changes.then_some(stamp.seq))
    }
}

/// While it lasts, other changes to its branch wait.
struct Gate<'a>(&'a Branch);

impl<'a> Gate<'a> {
    fn close(writer: Writer<'a>) -> Self {
        writer.branch.is_gated.store(true, Ordering::Release);
        Self(writer.branch)
    }
}

impl Drop for Gate<'_> {
    fn drop(&mut self) {
        let _waiters_are_parked = self.0.state.lock();
        self.0.is_gated.store(false, Ordering::Release);
        self.0.gate_opened.notify_all();
    }
}

impl Branch {
    /// Runs `work` as one transaction, which is durable and seen by every mount when this returns.
    /// It comes with its number, unless it changed nothing.
    pub fn large_transaction<T>(
        &self,
        user: u32,
        need: Need,
        work: impl FnOnce(&mut Editor) -> Result<T>,
    ) -> Result<(T, Option<Seq>)> {
        let db = &self.db;
        let quiesced = self.shared.quiesce.get().map(|quiesce| quiesce(self.id()));
        let mut writer = self.writer(need)?;
        writer.require_nothing_staged()?;
        writer.settle_everything()?;
        let gate = Gate::close(writer);
        if quiesced.is_none() && db.read_ledger(|ledger| !ledger.sessions.all().is_empty()) {
            db.commit(|ledger, _| ledger.lapse_sessions());
        }

        let last_ino = db.last_ino();
        let (before, _before_is_held) = db.freeze(&self.view)?;
        let mut editor = Editor::new(self, before, user, need);
        let attempt = work(&mut editor).and_then(|result| {
            require_wanted()?;
            // Holding its moment keeps its changes where they are until they have been announced.
            let held = editor
                .stamp
                .map(|stamp| db.hold(&self.view.at(stamp.seq)))
                .transpose()?;
            Ok((result, editor.commit()?, held))
        });
        if attempt.is_err()
            && let Err(error) = annal_env::uninterruptible(|| db.take_back_staged(&self.view))
        {
            tracing::warn!("cannot take back a change yet: {error}");
        }
        drop(gate);
        let last_ino = if editor.keeps_numbers {
            Ino(u64::MAX)
        } else {
            last_ino
        };
        self.shared
            .large_transactions
            .fetch_add(1, Ordering::Relaxed);

        let (result, seq, _held) = attempt?;
        let announced = match seq {
            Some(seq) => self.announce(seq, last_ino),
            None => Ok(()),
        };
        db.sync()?;
        announced?;
        Ok((result, seq))
    }

    /// Tells the branch's mounts what a transaction did. Inodes after `last_ino` are new to them.
    fn announce(&self, seq: Seq, last_ino: Ino) -> Result<()> {
        let watchers = self.db.watchers_of(self.id());
        if watchers.is_empty() {
            return Ok(());
        }
        let invalidate = |stale: Stale| {
            for watcher in &watchers {
                watcher.invalidate(stale.clone());
            }
        };
        for row in self.db.tables.moments(seq) {
            let (own, part) = row?;
            if own > seq {
                break;
            }
            let mut inodes = BTreeSet::new();
            for change in &part.changes {
                for name in change.names().filter(|name| name.folder <= last_ino) {
                    invalidate(Stale::Name(name.folder.node(), name.name.clone()));
                    inodes.insert(name.folder);
                }
                inodes.insert(change.ino());
            }
            for ino in inodes.range(..=last_ino) {
                invalidate(Stale::Node(ino.node()));
            }
        }
        Ok(())
    }
}

impl Branches {
    /// The branches with a large transaction that a failure or a crash cut short.
    fn abandoned(&self) -> Vec<Arc<Branch>> {
        let staged = self.db.read_ledger(Ledger::staged_branches);
        staged
            .into_iter()
            .map(|id| self.get(id))
            .filter(|branch| !branch.is_gated())
            .collect()
    }

    pub fn has_abandoned(&self) -> bool {
        !self.abandoned().is_empty()
    }

    pub fn take_back_abandoned(&self) -> Result<()> {
        for branch in self.abandoned() {
            let _gate = Gate::close(branch.lock());
            self.db.take_back_staged(&branch.view)?;
        }
        Ok(())
    }
}
