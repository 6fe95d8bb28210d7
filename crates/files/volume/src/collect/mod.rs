//! Letting go of the past.
//!
//! Retention first records which moments are kept. Only then are the rows that none of them sees deleted, and only
//! once that is durable, the content that no row refers to. Each stage can be cut short, and leaves garbage at worst.

mod clock;
mod defragment;
mod events;
mod moments;
mod retention;
mod thin;
mod usage;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use annal_env::WallNanos;
use parking_lot::{Mutex, MutexGuard, RwLock};
use serde::{Deserialize, Serialize};

pub use usage::{Space, SpaceUse};

use crate::catalog::Catalog;
use crate::engine::{Progress, Thoroughness};
use crate::error::{declined, for_engine, require_wanted};
use crate::rows::{RowKey, Seq};
use crate::{AuditResult, Result, Volume};

const SECOND: WallNanos = 1_000_000_000;
/// A collection that nobody asked for waits this many times as long as the last one took, unless the volume has
/// grown since by as much as was in use, is about to be full, or has got back a store that it had to do without.
const REST_PER_WORK: u32 = 10;
/// Growth by this much, and by a quarter, starts one early if some folder keeps no history.
const GROWTH_BYTES: u64 = 256 << 20;
/// How many events a routine collection goes through at least, for each transaction since the last one.
const EVENTS_PER_TRANSACTION: u64 = 2;
/// With fewer transactions than this meanwhile, it goes through them all.
const BUSY_TRANSACTIONS: u64 = 256;
/// Longer than a tick, which renews it.
const HURRY_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Collector {
    running: Mutex<()>,
    /// Held for writing while changes move from one moment to another.
    pub folding: RwLock<()>,
    /// Counts rows that have gone from the history back to the present, which a pass over both can miss.
    pub rows_moved_back: AtomicU64,
    /// Whether all that is left of a purge is to reach the stores that are absent.
    pub purge_awaits_stores: AtomicBool,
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
    /// While one runs that nobody asked for, the fewest bytes that have been stored since its start.
    began_with: Option<u64>,
    seq: Seq,
    stored_bytes: u64,
    /// The rows and content that the last sweep found in use, which is what the cost of the next follows.
    live_bytes: Option<u64>,
}

impl LastRun {
    fn size(&self) -> u64 {
        let stored_bytes = self.began_with.unwrap_or(self.stored_bytes);
        self.live_bytes.map_or(stored_bytes, |live| live.min(stored_bytes))
    }
}

impl Collector {
    pub fn exclude(&self) -> MutexGuard<'_, ()> {
        self.running.lock()
    }

    /// Call it with the state locked, before acting on what a pass has not met.
    fn require_none_moved_back(&self, count: u64) -> Result<()> {
        if self.rows_moved_back.load(Ordering::Relaxed) != count {
            return Err(declined("a change was taken back while the collection ran", "run it again"));
        }
        Ok(())
    }

    pub fn try_exclude(&self) -> Option<MutexGuard<'_, ()>> {
        self.running.try_lock()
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
pub(crate) struct Pass<'a> {
    volume: &'a Arc<Volume>,
    /// As it was at the start. Whatever has been pinned since is something that this keeps too.
    catalog: Catalog,
    /// The newest moment at the start. Later rows are left alone.
    newest: Seq,
    moved_back: u64,
}

impl Volume {
    /// Applies retention and frees space now. With `dry_run` it only estimates.
    pub fn collect(self: &Arc<Self>, dry_run: bool, progress: Progress) -> Result<Collected> {
        self.all_watchers().iter().for_each(|watcher| watcher.release_idle());
        self.engine.log.recall_stores();
        let unforgotten = (!dry_run).then(|| self.resume_forgetting(true).err()).flatten();
        let _one_at_a_time = self.collector.exclude();
        self.sync()?;
        self.engine.count_stored_bytes();
        let before = self.engine.status().stored_bytes;
        if dry_run {
            let freed_bytes = self.reclaimable_bytes()?.min(before);
            return Ok(Collected {
                freed_bytes,
                stored_bytes: before - freed_bytes,
                paused: self.retention_pause(),
                unfinished: None,
            });
        }
        self.apply_retention()?;
        // The open pack and the journal may hold garbage too.
        self.engine.checkpoint_all(&**self)?;
        let unfinished =
            self.sweep(Thoroughness::Asked, progress)?.map(Into::into).or(unforgotten).map(|error| error.to_string());
        self.engine.checkpoint_all(&**self)?;
        self.engine.index.merge(u64::MAX)?;
        self.engine.count_stored_bytes();
        let stored_bytes = self.engine.status().stored_bytes;
        Ok(Collected {
            freed_bytes: before.saturating_sub(stored_bytes),
            stored_bytes,
            paused: self.retention_pause(),
            unfinished,
        })
    }

    /// Collects if that is due. [`Self::tick`] calls it, and so should a command that does not stay for a tick.
    pub fn collect_if_due(self: &Arc<Self>) -> Result<()> {
        let (Some(_one_at_a_time), env) = (self.collector.try_exclude(), self.engine.log.env()) else { return Ok(()) };
        if !self.collection_is_due() {
            return Ok(());
        }
        let (began, used_before) = (env.steady(), self.engine.used_bytes());
        self.collector.last.lock().began_with = Some(used_before);
        let result = self.apply_retention().and_then(|()| {
            let has_unkept = self.tables.any_off.load(Ordering::Relaxed)
                && self.state.lock().counters.seq != self.collector.last.lock().seq;
            let has_garbage = has_unkept || self.engine.can_resume_reclaiming() || self.catalog.read().kept.unswept > 0;
            if has_garbage { self.sweep(Thoroughness::Routine, &mut |_, _| {}).map(drop) } else { Ok(()) }
        });
        let rest = |times| {
            env.steady()
                + ((env.steady() - began) * times).max(Duration::from_secs(if result.is_ok() { 1 } else { 30 }))
        };
        let mut last = self.collector.last.lock();
        (last.rests_until, last.rests_when_pressed_until, last.began_with) = (rest(REST_PER_WORK), rest(0), None);
        // What was written meanwhile counts as growth.
        (last.looked, last.stored_bytes) = (env.wall(), used_before.min(self.engine.used_bytes()));
        result
    }

    fn collection_is_due(&self) -> bool {
        let (env, last) = (self.engine.log.env(), *self.collector.last.lock());
        if env.steady() >= last.rests_when_pressed_until && self.engine.can_resume_reclaiming() {
            return true;
        }
        let catalog = self.catalog.read();
        let every = (catalog.settings.policy.all_nanos() / 8).clamp(5 * SECOND, 3600 * SECOND);
        let waited = env.wall().abs_diff(last.looked.max(catalog.kept.collected)).try_into().unwrap_or(WallNanos::MAX);
        let has_grown_by = |bytes| self.has_grown(last.stored_bytes, bytes);
        let has_garbage = catalog.kept.unswept > 0 && waited >= 60 * SECOND;
        let may_have_garbage = catalog.kept.unswept > 0 || self.tables.any_off.load(Ordering::Relaxed);
        let size = last.size();
        let has_rested =
            env.steady() >= last.rests_until || (env.steady() >= last.rests_when_pressed_until && has_grown_by(size));
        has_rested && (waited >= every || has_garbage || (may_have_garbage && has_grown_by(size / 4)))
    }

    /// Whether the volume has grown by `bytes`, and by an amount that matters.
    fn has_grown(&self, from_bytes: u64, bytes: u64) -> bool {
        let growth = self.engine.used_bytes().saturating_sub(from_bytes);
        growth > GROWTH_BYTES.max(bytes) || growth > self.engine.free_bytes()
    }

    /// Does the part of a tick that concerns the past.
    pub(crate) fn tend_history(self: &Arc<Self>) -> Result<()> {
        self.all_watchers().iter().for_each(|watcher| watcher.release_idle());
        self.lineages.release_idle();
        if !self.engine.log.is_writable() {
            return Ok(());
        }
        self.end_expired_branches()?;
        // Growth counts from the lowest point, since the index shrinks only some time after a collection.
        let (used, mut last) = (self.engine.used_bytes(), self.collector.last.lock());
        (last.stored_bytes, last.began_with) =
            (last.stored_bytes.min(used), last.began_with.map(|bytes| bytes.min(used)));
        let (began_with, size) = (last.began_with, last.size());
        drop(last);
        // If it went on giving way to writers that outrun it, each collection would take longer than the last.
        if began_with.is_some_and(|bytes| self.has_grown(bytes, size / 4)) {
            self.engine.log.env().hurry(HURRY_FOR);
        }
        let state = self.state.lock();
        let is_stuck = state.counters.staged.is_some() && state.gate.is_none();
        drop(state);
        if is_stuck || self.collection_is_due() {
            let volume = self.clone();
            self.engine.start_collection(move || {
                let unfinished = volume.take_back_abandoned().and_then(|()| volume.resume_forgetting(false));
                // A purge counts as a collection, so it would put retention off if it came first.
                unfinished.and(volume.collect_if_due()).and(volume.resume_purging()).map_err(for_engine)
            });
        }
        Ok(())
    }

    pub(crate) fn end_expired_branches(&self) -> Result<()> {
        let clock = self.engine.log.env().wall();
        self.watch_clock()?; // It may have jumped just before that read it.
        let now = self.catalog.read().kept.trusted_time(clock);
        for name in self.end_branches(|branch| branch.expires.zip(now).is_some_and(|(expires, now)| expires <= now))? {
            self.note_command(AuditResult::Ok, 0, ("branch expire", &name), None);
        }
        Ok(())
    }

    /// Called for each row of a long pass. One that has changed something waits for memory.
    pub(crate) fn pace(self: &Arc<Self>, changed: bool) -> annal_log::Result<()> {
        if changed {
            self.engine.note_transaction();
            self.engine.make_room(self)?;
        }
        self.engine.log.env().give_way();
        require_wanted().map_err(for_engine)?;
        self.engine.require_open()
    }

    /// Deletes all that no kept moment sees. Call it with collections excluded. Returns why some of that is left.
    pub(crate) fn sweep(self: &Arc<Self>, how: Thoroughness, progress: Progress) -> Result<Option<annal_log::Error>> {
        self.engine.log.require_writable()?;
        let mut state = self.state.lock();
        let moved_back = self.collector.rows_moved_back.load(Ordering::Relaxed);
        let pass = Pass { volume: self, newest: state.seal(), catalog: self.catalog.read().clone(), moved_back };
        // A mount can end without closing its files.
        let streams = state.drop_open(|branch| !pass.catalog.is_live(branch));
        streams.into_iter().for_each(|stream| self.engine.content.end_stream(stream));
        drop(state);
        if how != Thoroughness::Erasing {
            pass.defragment()?;
        }
        pass.thin_rows()?;
        pass.fold_moments()?;
        let left = self.sweep_content(how, progress)?;
        let gone: Vec<_> =
            pass.catalog.branches.keys().copied().filter(|id| pass.catalog.reach(*id).is_none()).collect();
        gone.iter().try_for_each(|branch| pass.drop_events_of(*branch))?;
        pass.thin_events(self.enough_events(how, pass.newest))?;
        let mut at_rest = self.state.lock();
        for branch in &gone {
            at_rest.end_census(*branch);
        }
        self.edit_catalog(|catalog| {
            catalog.drop_branches(&gone);
            catalog.change_kept(|kept| {
                (kept.collected, kept.unswept) =
                    (self.engine.log.env().wall(), kept.unswept - pass.catalog.kept.unswept)
            });
            Ok(())
        })?;
        drop(at_rest);
        self.collector.last.lock().seq = pass.newest;
        self.sync().map(|()| left)
    }

    /// Each name that has ever existed has events, so a whole pass over them would put the next collection off for ever
    /// longer. Beside busy writers a routine one goes through a number that keeps step with their work.
    fn enough_events(&self, how: Thoroughness, newest: Seq) -> impl Fn(u64) -> bool {
        let share = EVENTS_PER_TRANSACTION * newest.saturating_sub(self.collector.last.lock().seq);
        let transactions = || self.state.lock().counters.seq;
        let (seq, used) = (transactions(), self.engine.used_bytes());
        let is_busy = move || transactions() > seq + BUSY_TRANSACTIONS || self.has_grown(used, 0);
        move |count| how == Thoroughness::Routine && count >= share && is_busy()
    }

    fn sweep_content(self: &Arc<Self>, how: Thoroughness, progress: Progress) -> Result<Option<annal_log::Error>> {
        let (engine, mut state) = (&self.engine, self.state.lock());
        // While these are held no row vanishes, so whatever a later row copies from an earlier one is met there.
        let newest = state.seal();
        let branches: Vec<_> = self.catalog.read().branches.keys().copied().collect();
        let held: Vec<_> =
            branches.into_iter().flat_map(|branch| self.hold(&self.present_of(branch).at(newest))).collect();
        let current = state.streams();
        let frontier = engine.content.frontier(|stream| current.contains(&stream));
        let moved_back = self.collector.rows_moved_back.load(Ordering::Relaxed);
        drop(state);
        let mut collection = engine.content.begin_collection(self.memory_bytes / 8)?;
        self.sync()?; // No crash brings back a row that the marking does not meet.
        let row_bytes = Cell::new(0);
        let roots = |mark: &mut dyn FnMut(_, _)| {
            row_bytes.set(0);
            for row in self.tables.sweep(&[]) {
                let row = row?;
                row_bytes.update(|bytes| bytes + (row.key.len() + row.payload.len()) as u64);
                row.extent()?
                    .into_iter()
                    .for_each(|extent| mark(extent.stream, extent.offset..extent.offset + extent.bytes));
                self.pace(false)?;
            }
            let _at_rest = self.state.lock();
            self.collector.require_none_moved_back(moved_back)
        };
        collection.trim_streams(&frontier, &|mark| roots(mark).map_err(for_engine), &|changed| self.pace(changed))?;
        drop(held);
        collection.drop_chunks(&|changed| self.pace(changed))?;
        let is_short = how == Thoroughness::Erasing && collection.spared_chunks > 0;
        let packs = collection.into_packs();
        let content_bytes: u64 = packs.iter().map(|pack| pack.live_bytes).sum();
        self.collector.last.lock().live_bytes = Some(row_bytes.get() + content_bytes);
        let left = engine.reclaim(&**self, packs, how, progress)?;
        Ok(left.or_else(|| {
            is_short.then(|| annal_log::Error::Invalid("files that were being written held up some of it".into()))
        }))
    }
}
