//! Giving a transaction its number and its time, and putting its rows in place.
//!
//! A small transaction does all of that in one commit. A large one is *staged*: it takes its number
//! first, and its steps are committed as they come, while its branch is read as of the moment
//! before. Other branches go on meanwhile. Its last commit shows it. Without that, its rows are
//! found by their number and taken back.

use annal_engine::{Batch, Need};
use annal_env::WallNanos;
use annal_env::sync::atomic::Ordering;
use annal_fs::{Errno, WriteBehind};
use annal_log::codec::{decode, encode_exactly};

use crate::ledger::Joinable;
use crate::transaction::Prepared;
use crate::view::born_at;
use crate::{
    ActionId, CatalogEdit, Change, Database, Ino, Ledger, MAIN, Moment, NOW, OpenAction, Result,
    RowKey, Seq, Table, Transaction, Unsaved, View,
};

/// Changes to one open file that follow each other this closely are one moment. Without this, a
/// file that is written in small pieces would leave more history than content.
const MOMENT_NANOS: WallNanos = 1_000_000;
/// A clock that steps back by less than this is held still until it has caught up.
const CLOCK_SLACK_NANOS: WallNanos = 2_000_000_000;

/// When a transaction took effect.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub seq: Seq,
    pub time: WallNanos,
}

/// How a small transaction relates to those around it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// It is a moment of its own.
    Alone,
    /// It changes only this open file, or creates it, and so leaves it with no version.
    Within(Ino),
    /// It records a version of this file, and changes nothing that a moment sees.
    Settles(Ino),
    /// A moment of its own, which only follows from other changes.
    Upkeep,
}

impl Scope {
    pub fn is_callers(self) -> bool {
        matches!(self, Self::Alone | Self::Within(_))
    }
}

/// What goes with a small transaction.
#[derive(Clone, Copy)]
pub struct Publication<'a> {
    /// The action that it adds to.
    pub action: Option<&'a OpenAction>,
    pub scope: Scope,
    /// The client's change that it makes.
    pub acknowledges: Option<WriteBehind>,
    /// Whether clients may hold leases that no server has recalled.
    pub lapses_sessions: bool,
}

/// The time for a transaction that follows one at `last`, and whether the clock has been set back.
fn next_time(last: WallNanos, clock: WallNanos) -> (WallNanos, bool) {
    let is_set_back = clock < last.saturating_sub(CLOCK_SLACK_NANOS);
    (
        if is_set_back { clock } else { clock.max(last) },
        is_set_back,
    )
}

fn put_moment(batch: &mut Batch, seq: Seq, part: u64, moment: &Moment) {
    batch.put_history(&RowKey::moment(seq, part), Some(encode_exactly(moment)));
}

fn put_era(batch: &mut Batch, stamp: Stamp) {
    batch.put_history(
        &RowKey::new(Table::Era).number(stamp.seq),
        Some(encode_exactly(&stamp.time)),
    );
}

impl Ledger {
    /// The newest transaction, if this change belongs to the same moment.
    fn take_joinable(
        &mut self,
        moment: &Moment,
        scope: Scope,
        is_set_back: bool,
    ) -> Option<Joinable> {
        let last = self
            .joinable
            .take()
            .filter(|last| last.moment.branch == moment.branch)?;
        let is_in_time = !is_set_back
            && moment.time - last.began < MOMENT_NANOS
            && (last.moment.user, last.moment.action) == (moment.user, moment.action);
        let joins =
            scope == Scope::Settles(last.ino) || (scope == Scope::Within(last.ino) && is_in_time);
        (joins && !self.is_moment_closed()).then_some(last)
    }
}

impl Database {
    /// The time that a transaction which starts now is likely to get.
    pub fn next_time(&self) -> WallNanos {
        next_time(
            self.tables.shared.head.time.load(Ordering::Relaxed),
            self.env().wall(),
        )
        .0
    }

    /// Makes a small transaction take effect. Its branch must have been locked since it began.
    pub fn publish(&self, transaction: Transaction, how: Publication) -> Result<Stamp> {
        let Transaction {
            view,
            time,
            user,
            action,
            added_inodes,
            ..
        } = transaction;
        let branch = view.branch();
        let prepared = transaction.prepare()?;
        let _no_reading = view.latch.rows.write();
        let (stamp, _) = self.engine.commit(|ledger, batch| {
            // A copy of an ended mount can live on in another namespace, while its branch is
            // deleted.
            if branch != MAIN && how.scope.is_callers() && !self.catalog().takes_changes(branch) {
                return Err(Errno::STALE);
            }
            if how.lapses_sessions {
                ledger.lapse_sessions();
            }
            if let Some(change) = &how.acknowledges {
                ledger.sessions.acknowledge(change);
            }
            ledger.add_inodes(branch, added_inodes);
            let moment = Moment {
                time,
                branch,
                user,
                changes: Vec::new(),
                action,
            };
            let stamp = self.number_and_write(ledger, batch, prepared, moment, how.scope);
            if let Some(action) = how.action {
                ledger.extend_action(branch, action, stamp);
            }
            Ok(stamp)
        })?;
        Ok(stamp)
    }

    fn number_and_write(
        &self,
        ledger: &mut Ledger,
        batch: &mut Batch,
        prepared: Prepared,
        mut own: Moment,
        scope: Scope,
    ) -> Stamp {
        let branch = own.branch;
        let mut is_set_back = false;
        // Either another branch has published since this began, or the clock has gone back.
        if own.time < ledger.counters.time {
            (own.time, is_set_back) = next_time(ledger.counters.time, self.env().wall());
        }
        let joined = ledger.take_joinable(&own, scope, is_set_back);
        let stamp = Stamp {
            seq: ledger.counters.seq + u64::from(joined.is_none()),
            time: own.time,
        };
        if is_set_back && joined.is_none() {
            put_era(batch, stamp);
        }

        ledger.note_inodes(branch, &prepared);
        let pinned = if prepared.omits_history() {
            self.catalog().pins.last(branch, NOW)
        } else {
            None
        };
        let changes = prepared.write(stamp, pinned.unwrap_or(Seq::ZERO), batch);
        let unsaved = Unsaved {
            at: stamp.seq,
            time: stamp.time,
            user: own.user,
            action: own.action,
        };
        let (began, mut moment) = match joined {
            Some(Joinable {
                began, mut moment, ..
            }) => {
                for change in changes {
                    if !moment.changes.contains(&change) {
                        moment.changes.push(change);
                    }
                }
                (began, moment)
            }
            None => (own.time, Moment { changes, ..own }),
        };
        if let Scope::Within(_) = scope {
            moment.time = stamp.time;
        }
        put_moment(batch, stamp.seq, 0, &moment);
        ledger.advance_to(Stamp {
            time: moment.time,
            ..stamp
        });

        match scope {
            Scope::Within(ino) => {
                ledger
                    .counters
                    .unfinished
                    .entry((branch, ino))
                    .or_default()
                    .unsaved = Some(unsaved);
                ledger.joinable = Some(Joinable { ino, began, moment });
            }
            Scope::Settles(ino) => ledger.drop_unfinished(branch, ino),
            Scope::Alone | Scope::Upkeep => {}
        }
        stamp
    }

    /// Begins a large transaction. Nothing else may change its branch until it has been shown or
    /// taken back.
    pub fn stage(&self, view: &View, user: u32) -> Stamp {
        let _no_reading = view.latch.rows.write();
        self.commit(|ledger, batch| {
            let (time, is_set_back) = next_time(ledger.counters.time, self.env().wall());
            let stamp = Stamp {
                seq: ledger.counters.seq + 1,
                time,
            };
            let earlier = ledger.counters.staged.insert(view.branch(), stamp.seq);
            assert!(
                earlier.is_none(),
                "a branch has one large transaction at a time"
            );
            view.latch.set_ceiling(stamp.seq - 1);
            ledger.joinable = None;
            ledger.advance_to(stamp);
            if is_set_back {
                put_era(batch, stamp);
            }
            // Other branches have this moment at once, and every moment has a row.
            put_moment(
                batch,
                stamp.seq,
                0,
                &Moment {
                    time,
                    branch: view.branch(),
                    user,
                    changes: Vec::new(),
                    action: ActionId::NONE,
                },
            );
            stamp
        })
    }

    /// Writes a step of a large transaction or of a draft, with its branch locked. Returns its
    /// changes.
    pub fn write_step(&self, step: Transaction) -> Result<Vec<Change>> {
        let stamp = Stamp {
            seq: step.seq,
            time: step.time,
        };
        assert_ne!(
            stamp.seq,
            Seq::PENDING,
            "a step has its number from the start"
        );
        let branch = step.view.branch();
        let prepared = step.prepare()?;
        Ok(self.commit(|ledger, batch| {
            ledger.note_inodes(branch, &prepared);
            prepared.write(stamp, Seq::ZERO, batch)
        }))
    }

    /// Records some of a large transaction's changes.
    pub fn write_part(&self, seq: Seq, part: u64, moment: &Moment) {
        self.commit(|_, batch| put_moment(batch, seq, part, moment));
    }

    /// Shows a large transaction, together with a change to the catalog if there is one.
    pub fn show_staged(
        &self,
        view: &View,
        added_inodes: i64,
        finish: Option<impl FnOnce(&mut CatalogEdit)>,
    ) -> Result<()> {
        self.log().require_writable()?;
        let _no_reading = view.latch.rows.write();
        self.commit(|ledger, batch| {
            if let Some(finish) = finish {
                CatalogEdit::run(ledger, batch, |catalog| {
                    finish(catalog);
                    Ok(())
                })
                .expect("it does not fail");
            }
            ledger.add_inodes(view.branch(), added_inodes);
            unstage(ledger, view);
        });
        Ok(())
    }

    /// Takes back a branch's large transaction, if it has one. This can be cut short and begun
    /// again.
    ///
    /// A row that goes back to the present stays in the history too, as if it had died and been
    /// born again. A pass over the present and then the history would otherwise miss it in both.
    pub fn take_back_staged(&self, view: &View) -> Result<()> {
        let Some(seq) = view.staged() else {
            return Ok(());
        };
        let history = &self.tables.history;
        let paced = |change: &dyn Fn(&mut Batch)| -> Result<()> {
            self.engine.admit_step(Need::Nothing)?;
            self.commit(|_, batch| change(batch));
            Ok(())
        };
        for row in self.tables.sweep(&RowKey::of_branch(view.branch())) {
            let row = row?;
            if row.born == seq && row.died == NOW {
                paced(&|batch| batch.put_present(&row.key, None))?;
            } else if row.died == seq {
                paced(&|batch| batch.put_present(&row.key, Some(born_at(row.born, &row.payload))))?;
            }
        }
        for row in history.sweep(
            &RowKey::new(Table::Event).on(view.branch()),
            RowKey::prefix_bytes(0),
        ) {
            let key = row?.key;
            if key.ends_with(&seq.0.to_be_bytes()) {
                paced(&|batch| batch.put_history(&key, None))?;
            }
        }
        for row in history.scan_prefix(&RowKey::moment(seq, 1), RowKey::prefix_bytes(1)) {
            let key = row?.key;
            paced(&|batch| batch.put_history(&key, None))?;
        }
        // Its number has been used, so it stays as a moment at which nothing happened. Format 1 may
        // have left it no row.
        let mut empty = match history.get(&RowKey::moment(seq, 0))? {
            Some(row) => decode(&row)?,
            None => Moment {
                time: self.read_ledger(|ledger| ledger.counters.time),
                branch: view.branch(),
                user: 0,
                action: ActionId::NONE,
                changes: Vec::new(),
            },
        };
        empty.changes.clear();
        let _no_reading = view.latch.rows.write();
        self.commit(|ledger, batch| {
            batch.put_history(&RowKey::new(Table::Move).number(seq), None);
            put_moment(batch, seq, 0, &empty);
            unstage(ledger, view);
        });
        Ok(())
    }
}

fn unstage(ledger: &mut Ledger, view: &View) {
    let staged = ledger.counters.staged.remove(&view.branch());
    assert!(
        staged.is_some(),
        "only a large transaction's own thread ends it"
    );
    view.latch.set_ceiling(NOW);
}
