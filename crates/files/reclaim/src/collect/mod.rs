//! Letting go of the past.
//!
//! Retention first records which moments are kept. Only then are the rows that none of them sees
//! deleted, and only once that is durable, the content that no row refers to. Each stage can be cut
//! short, and leaves garbage at worst.

mod bill;
mod budget;
mod clock;
mod defragment;
mod events;
mod forecast;
mod moments;
mod retention;
mod saves;
mod thin;

use crate::Watchman;
use annal_rows::SECOND;
use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use annal_branch::Branches;
use annal_engine::{Progress, Thoroughness};
use annal_env::WallNanos;
use annal_env::sync::Mutex;
use annal_env::sync::atomic::AtomicBool;
use annal_rows::{BranchId, BranchState, Catalog, Database, Error, Hold, Result, RowKey, Seq};
use annal_team::{AuditResult, Team};
use serde::{Deserialize, Serialize};

pub use clock::retention_pause;
pub use forecast::{Forecast, forecast};
pub use retention::{aging_time, next_kept};
pub use saves::is_passed_over;
pub use thin::Lifetimes;

/// A collection that nobody asked for waits this many times as long as the last one took, unless
/// the volume has grown since by as much as was in use, is about to be full, or has got back a
/// store that it had to do without.
const REST_PER_WORK: u32 = 10;
/// Growth by this much, and by a quarter, starts one early if some folder keeps no history.
const GROWTH_BYTES: u64 = 256 << 20;
/// So many deleted branches and snapshots slow each change to the catalog, as a sweep of jobs leaves.
const MUCH_GARBAGE: u64 = 256;
/// How many events a routine collection goes through at least, for each transaction since the last
/// one.
const EVENTS_PER_TRANSACTION: u64 = 2;
/// With fewer transactions than this meanwhile, it goes through them all.
const BUSY_TRANSACTIONS: u64 = 256;
/// Longer than a tick, which renews it.
const HURRY_FOR: Duration = Duration::from_secs(2);

/// Lets go of the past of a volume that is open for writing.
pub struct Collector {
    pub(crate) db: Arc<Database>,
    pub(crate) branches: Arc<Branches>,
    team: Arc<Team>,
    pub watchman: Watchman,
    /// Whether all that is left of a purge is to reach the stores that are absent.
    pub(crate) purge_awaits_stores: AtomicBool,
    clock: Mutex<clock::Anchor>,
    last: Mutex<LastRun>,
    /// Where the thinning of events is to go on, if it was cut short.
    next_name: Mutex<Option<RowKey>>,
}

#[derive(Clone, Copy, Default)]
struct LastRun {
    /// When there was last found to be nothing to do.
    looked: WallNanos,
    rests_until: Duration,
    rests_when_pressed_until: Duration,
    /// While one runs that nobody asked for, the fewest bytes that have been stored since its
    /// start.
    began_with: Option<u64>,
    seq: Seq,
    stored_bytes: u64,
    /// The rows and content that the last sweep found in use, which is what the cost of the next
    /// follows.
    live_bytes: Option<u64>,
    /// By how much the volume can grow before it may be over its budget.
    room_bytes: Option<u64>,
    /// When it was last found to be within it.
    within_budget: Option<budget::Circumstances>,
}

impl LastRun {
    fn size(&self) -> u64 {
        let stored_bytes = self.began_with.unwrap_or(self.stored_bytes);
        self.live_bytes
            .map_or(stored_bytes, |live| live.min(stored_bytes))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Collected {
    pub freed_bytes: u64,
    pub stored_bytes: u64,
    /// Why retention was not applied.
    pub paused: Option<String>,
    /// Why some space could not be freed.
    pub unfinished: Option<String>,
}

/// One collection's pass over the rows.
struct Pass<'a> {
    db: &'a Database,
    collector: &'a Collector,
    /// As it was at the start. Whatever has been pinned since is something that this keeps too.
    catalog: Catalog,
    /// The newest moment at the start that no large transaction could still change. Later rows are
    /// left alone.
    newest: Seq,
}

fn stored_bytes(db: &Database) -> Result<u64> {
    db.sync()?;
    db.engine.count_stored_bytes();
    Ok(db.engine.status().stored_bytes)
}

impl Collector {
    /// Finishes what the last writer left of its own work.
    pub fn open(branches: Arc<Branches>, team: Arc<Team>) -> Result<Arc<Self>> {
        let last = LastRun {
            stored_bytes: branches.db.engine.used_bytes(),
            ..LastRun::default()
        };
        let collector = Self {
            db: branches.db.clone(),
            watchman: Watchman::new(branches.clone(), team.clone()),
            branches,
            team,
            purge_awaits_stores: AtomicBool::new(false),
            clock: Mutex::default(),
            last: Mutex::new(last),
            next_name: Mutex::default(),
        };
        collector
            .db
            .end_branches(|branch| branch.state == BranchState::Draft)?;
        collector.end_expired_branches()?;
        if let Err(error) = collector.resume_forgetting(false) {
            tracing::warn!("cannot finish forgetting yet: {error}");
        }
        Ok(Arc::new(collector))
    }

    /// Applies retention and frees space now.
    pub fn collect(&self, progress: Progress) -> Result<Collected> {
        let db = &self.db;
        for watcher in db.all_watchers() {
            watcher.release_idle();
        }
        db.log().recall_stores();
        let unforgotten = self.resume_forgetting(true).err();
        let _one_at_a_time = db.collecting.lock();
        let before = stored_bytes(db)?;
        self.apply_retention()?;
        // The open pack and the journal may hold garbage too.
        db.engine.checkpoint_all()?;
        let left = self.sweep(Thoroughness::Asked, progress)?;
        db.engine.checkpoint_all()?;
        db.engine.compact()?;
        db.engine.count_stored_bytes();
        let stored_bytes = db.engine.status().stored_bytes;
        Ok(Collected {
            freed_bytes: before.saturating_sub(stored_bytes),
            stored_bytes,
            paused: retention_pause(db),
            unfinished: left
                .map(Error::from)
                .or(unforgotten)
                .map(|error| error.to_string()),
        })
    }

    /// Collects if that is due. [`Self::tick`] calls it, and so should a command that does not stay
    /// for a tick.
    pub fn collect_if_due(&self) -> Result<()> {
        let (Some(_one_at_a_time), env) = (self.db.collecting.try_lock(), self.db.env()) else {
            return Ok(());
        };
        if !self.collection_is_due() {
            return Ok(());
        }
        let began = env.steady();
        let used_before = self.db.engine.used_bytes();
        self.last.lock().began_with = Some(used_before);
        let result = self.apply_retention().and_then(|()| {
            let has_unkept = self.db.tables.any_off() && self.db.newest() != self.last.lock().seq;
            let has_garbage = has_unkept || self.db.catalog().kept.unswept > 0;
            // A sweep would take what an import that was cut short has stored.
            if (has_garbage && !self.db.awaits_import()) || self.db.engine.can_resume_reclaiming() {
                self.sweep(Thoroughness::Routine, &mut |_, _| {}).map(drop)
            } else {
                Ok(())
            }
        });
        let rest = |times| {
            env.steady()
                + ((env.steady() - began) * times).max(Duration::from_secs(if result.is_ok() {
                    1
                } else {
                    30
                }))
        };
        let mut last = self.last.lock();
        last.rests_until = rest(REST_PER_WORK);
        last.rests_when_pressed_until = rest(0);
        last.began_with = None;
        // What was written meanwhile counts as growth.
        last.looked = env.wall();
        last.stored_bytes = used_before.min(self.db.engine.used_bytes());
        result
    }

    fn collection_is_due(&self) -> bool {
        let env = self.db.env();
        let last = *self.last.lock();
        if env.steady() >= last.rests_when_pressed_until && self.db.engine.can_resume_reclaiming() {
            return true;
        }
        let catalog = self.db.catalog();
        let every = (catalog.retention().spans.all_nanos() / 8).clamp(5 * SECOND, 3600 * SECOND);
        let waited = env
            .wall()
            .abs_diff(last.looked.max(catalog.kept.collected))
            .try_into()
            .unwrap_or(WallNanos::MAX);
        let has_grown_by = |bytes| self.has_grown(last.stored_bytes, bytes);
        let has_garbage = catalog.kept.unswept >= MUCH_GARBAGE
            || (catalog.kept.unswept > 0 && waited >= 60 * SECOND);
        let may_have_garbage = catalog.kept.unswept > 0 || self.db.tables.any_off();
        let size = last.size();
        let growth = self
            .db
            .engine
            .used_bytes()
            .saturating_sub(last.stored_bytes);
        let room = last
            .room_bytes
            .or_else(|| Some(self.db.budget_bytes(&catalog)? / 8));
        let may_be_over_budget =
            room.is_some_and(|room| growth > room) && catalog.pausing_alarm().is_none();
        if may_be_over_budget && env.steady() >= last.rests_when_pressed_until {
            return true;
        }
        let has_rested = env.steady() >= last.rests_until
            || (env.steady() >= last.rests_when_pressed_until && has_grown_by(size));
        has_rested
            && (waited >= every || has_garbage || (may_have_garbage && has_grown_by(size / 4)))
    }

    /// Whether the volume has grown by `bytes`, and by an amount that matters.
    fn has_grown(&self, from_bytes: u64, bytes: u64) -> bool {
        let growth = self.db.engine.used_bytes().saturating_sub(from_bytes);
        growth > GROWTH_BYTES.max(bytes) || growth > self.db.engine.free_bytes()
    }

    /// Starts what is due. Call it every second.
    pub fn tick(self: &Arc<Self>) -> Result<()> {
        self.end_expired_branches()?;
        let collector = self.clone();
        if self.watchman.has_news() {
            self.db
                .engine
                .start_watch(move || collector.watchman.look());
        }
        // Growth counts from the lowest point, since the index shrinks only some time after a
        // collection.
        let used = self.db.engine.used_bytes();
        let mut last = self.last.lock();
        last.stored_bytes = last.stored_bytes.min(used);
        last.began_with = last.began_with.map(|bytes| bytes.min(used));
        let began_with = last.began_with;
        let size = last.size();
        drop(last);
        // If it went on giving way to writers that outrun it, each collection would take longer
        // than the last.
        if began_with.is_some_and(|bytes| self.has_grown(bytes, size / 4)) {
            self.db.env().hurry(HURRY_FOR);
        }
        if self.branches.has_abandoned() || self.collection_is_due() {
            let collector = self.clone();
            self.db.engine.start_collection(move || {
                let unfinished = collector
                    .branches
                    .take_back_abandoned()
                    .and_then(|()| collector.resume_forgetting(false));
                // A purge counts as a collection, so it would put retention off if it came first.
                unfinished
                    .and(collector.collect_if_due())
                    .and(collector.resume_purging())
            });
        }
        Ok(())
    }

    pub fn end_expired_branches(&self) -> Result<()> {
        let clock = self.db.env().wall();
        self.watch_clock()?; // It may have jumped just before that read it.
        let catalog = self.db.catalog();
        let now = catalog
            .kept
            .trusted_time(clock)
            .filter(|_| catalog.pausing_alarm().is_none());
        drop(catalog);
        if let Some(now) = now {
            self.db.expire_replicas(now)?;
        }
        for name in self.db.end_branches(|branch| {
            branch
                .expires
                .zip(now)
                .is_some_and(|(expires, now)| expires <= now)
        })? {
            self.team
                .note_command(AuditResult::Ok, 0, ("branch expire", &name), None);
        }
        Ok(())
    }

    /// Deletes all that no kept moment sees. Call it with collections excluded. Returns why some of
    /// that is left.
    pub(crate) fn sweep(
        &self,
        how: Thoroughness,
        progress: Progress,
    ) -> Result<Option<annal_log::Error>> {
        let db = &*self.db;
        db.log().require_writable()?;
        let (newest, catalog) =
            db.read_ledger(|ledger| (ledger.close_settled_moment(), db.catalog().clone()));
        let pass = Pass {
            db,
            collector: self,
            catalog,
            newest,
        };
        for branch in self.branches.in_use() {
            if pass.catalog.branches.contains_key(&branch.id())
                && !pass.catalog.is_live(branch.id())
            {
                branch.drop_open_files();
            }
        }
        if how != Thoroughness::Erasing {
            pass.defragment()?;
        }
        pass.thin_rows()?;
        pass.fold_moments()?;
        pass.drop_old_actions()?;
        let left = self.sweep_content(how, progress)?;

        let is_gone = |id: &BranchId| pass.catalog.reach(*id).is_none();
        let gone: Vec<BranchId> = pass
            .catalog
            .branches
            .keys()
            .copied()
            .filter(is_gone)
            .collect();
        for branch in &gone {
            pass.drop_events_of(*branch)?;
            self.drop_saves_of(*branch, |_| Ok(true))?;
        }
        pass.thin_events(self.enough_events(how, pass.newest))?;
        for branch in pass.catalog.branches.keys() {
            self.branches.get(*branch).drop_stale_vacancies()?;
        }
        self.branches.drop_branches(&gone)?;
        db.edit_catalog(|catalog| {
            catalog.change_kept(|kept| {
                kept.collected = db.env().wall();
                kept.unswept -= pass.catalog.kept.unswept;
            });
            Ok(())
        })?;
        self.last.lock().seq = pass.newest;
        db.sync()?;
        Ok(left)
    }

    /// Each name that has ever existed has events, so a whole pass over them would put the next
    /// collection off for ever longer. Beside busy writers a routine one goes through a number that
    /// keeps step with their work.
    fn enough_events(&self, how: Thoroughness, newest: Seq) -> impl Fn(u64) -> bool {
        let share = EVENTS_PER_TRANSACTION * newest.0.saturating_sub(self.last.lock().seq.0);
        let transactions = || self.db.newest();
        let seq = transactions();
        let used = self.db.engine.used_bytes();
        let is_busy = move || transactions() > seq + BUSY_TRANSACTIONS || self.has_grown(used, 0);
        move |count| how == Thoroughness::Routine && count >= share && is_busy()
    }

    fn sweep_content(
        &self,
        how: Thoroughness,
        progress: Progress,
    ) -> Result<Option<annal_log::Error>> {
        let db = &self.db;
        let frontier = db.engine.content.frontier(&self.branches.settled_streams());
        // While these are held no row vanishes, so whatever a later row copies from an earlier one
        // is met there. They come after the frontier, so that every byte before that which a row
        // needs has a row that is held.
        let held: Vec<Hold> = db.read_ledger(|ledger| {
            let newest = ledger.close_moment();
            let branches: Vec<BranchId> = db.catalog().branches.keys().copied().collect();
            branches
                .into_iter()
                .flat_map(|branch| db.hold(&db.present_of(branch).at(newest)))
                .collect()
        });
        let row_bytes = Cell::new(0);
        let roots = |mark: &mut dyn FnMut(_, _)| {
            row_bytes.set(0);
            for row in db.tables.sweep(&[]) {
                let row = row?;
                row_bytes.update(|bytes| bytes + (row.key.len() + row.payload.len()) as u64);
                if let Some(extent) = row.extent()? {
                    mark(extent.stream, extent.offset..extent.offset + extent.bytes);
                }
                db.pace(false)?;
            }
            Ok(())
        };
        let effort = (how, db.memory_bytes / 8);
        let reclaimed = db.engine.collect_content(
            (frontier, held),
            &roots,
            &|| db.pace(false),
            effort,
            progress,
        )?;
        self.last.lock().live_bytes = Some(row_bytes.get() + reclaimed.live_bytes);
        Ok(reclaimed.left)
    }
}
