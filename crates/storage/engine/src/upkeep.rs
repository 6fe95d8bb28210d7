//! The work that nobody waits for, and when it is done; and closing.

use annal_log::Recipients;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use annal_env::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use annal_log::Result;

use crate::{Engine, Ledger};

/// With a tick each second, this leaves a flush 2 s to finish within the 5 s that a crash may lose.
const FLUSH_EVERY: Duration = Duration::from_millis(1900);
const STORES_EVERY_TICKS: u64 = 3;
/// For a follower, while nothing changes and nothing is read. Each look is two listings, which S3
/// charges for: at this rate, $0.29 a month.
const IDLE_EVERY_TICKS: u64 = 90;
const COPIES_EVERY_TICKS: u64 = 10;
/// How long a survey that failed is left before it is tried again.
const RETRY_TICKS: u64 = 15;
/// Bounds the time that recovery takes: a folder is read by the byte, and S3 by the record.
const RECORDS_PER_CHECKPOINT: [usize; 2] = [100_000, 1000];
/// A compaction up to this size is not worth leaving to the next mount.
const ROWS_COMPACTED_AT_CLOSE: u64 = 50_000;

/// Each kind of chore runs once at a time, on a thread of its own, so that a slow one holds up no
/// other.
#[derive(Default)]
pub(super) struct Chores {
    flush: AtomicBool,
    checkpoint: AtomicBool,
    compaction: AtomicBool,
    stores: AtomicBool,
    mending: AtomicBool,
    copies: AtomicBool,
    collection: AtomicBool,
    watch: AtomicBool,
    ticks: AtomicU64,
    /// The tick from which the stores are to be surveyed. It starts at 0, since much may have
    /// happened unseen.
    survey_from: AtomicU64,
    /// For a follower: when it last found a change or was read, and when it last looked.
    active_at: AtomicU64,
    followed_at: AtomicU64,
    is_standby: AtomicBool,
    /// The position at the last look for a pause in them, and at the last flush that a pause began.
    seen_at_last_look: AtomicU64,
    flushed_in_pause: AtomicU64,
}

impl<L: Ledger> Engine<L> {
    fn start<E: Display>(
        self: &Arc<Self>,
        busy: fn(&Chores) -> &AtomicBool,
        chore: impl FnOnce(&Self) -> std::result::Result<(), E> + Send + 'static,
    ) {
        if self.require_open().is_err() || busy(&self.chores).swap(true, Ordering::Acquire) {
            return;
        }
        let engine = self.clone();
        self.log.env().spawn(move || {
            if let Err(error) = engine.log.env().in_background(|| chore(&engine))
                && engine.log.is_writable()
                && engine.require_open().is_ok()
            {
                engine.warn_once(error);
            }
            busy(&engine.chores).store(false, Ordering::Release);
        });
    }

    /// Runs it in the background, unless the last is still running.
    pub fn start_collection<E: Display>(
        self: &Arc<Self>,
        collect: impl FnOnce() -> std::result::Result<(), E> + Send + 'static,
    ) {
        self.start(|chores| &chores.collection, |_| collect());
    }

    /// The same, for a look at what has been written, which must not wait for a collection.
    pub fn start_watch<E: Display>(
        self: &Arc<Self>,
        watch: impl FnOnce() -> std::result::Result<(), E> + Send + 'static,
    ) {
        self.start(|chores| &chores.watch, |_| watch());
    }

    /// A chore that keeps failing must not fill the log.
    pub fn warn_once(&self, error: impl Display) {
        let text = error.to_string();
        if self.last_warning.lock().replace(text.clone()) != Some(text) {
            tracing::warn!("{error}");
        }
    }

    /// Copies the index to this machine in the background, if it lacks any of it.
    pub fn start_mirroring(self: &Arc<Self>) {
        if self.index.mirror_is_stale() {
            self.start(
                |chores| &chores.compaction,
                |engine| -> Result<()> {
                    engine.index.refresh_mirror();
                    Ok(())
                },
            );
        }
    }

    pub fn tick(self: &Arc<Self>) {
        let ticks = self.chores.ticks.fetch_add(1, Ordering::Relaxed);
        self.content.release_spare_memory();
        self.start_mirroring();
        if self.log.is_follower() && (self.log.is_local() || self.should_follow(ticks)) {
            self.start(
                |chores| &chores.stores,
                move |engine| engine.follow_and_rest(ticks),
            );
        }
        if !self.log.is_writable() {
            return;
        }
        if ticks.is_multiple_of(STORES_EVERY_TICKS) {
            self.start(
                |chores| &chores.stores,
                |engine| -> Result<()> {
                    engine.log.recall_stores();
                    engine.log.beat();
                    engine.renew_credit();
                    engine.log.mark();
                    Ok(())
                },
            );
        }
        // If the flusher is busy, a flush is under way.
        let is_due = |flusher: annal_env::sync::MutexGuard<super::flush::Flusher>| {
            self.log.env().steady() >= flusher.last_flush + FLUSH_EVERY
                && (self.is_dirty() || flusher.needs_closing || self.failure.lock().is_some())
        };
        if self.flusher.try_lock().is_some_and(is_due) {
            self.start(
                |chores| &chores.flush,
                move |engine| engine.flush_or_close(),
            );
        }
        if self.needs_checkpoint() {
            self.start_checkpoint();
        }
        if self.index.wants_compaction() || self.index.has_retired() {
            self.start(
                |chores| &chores.compaction,
                |engine| {
                    engine
                        .index
                        .compact(u64::MAX)
                        .and_then(|()| engine.index.delete_retired())
                },
            );
        }
        let survey_from = self.chores.survey_from.load(Ordering::Relaxed);
        let survey =
            ticks >= survey_from || (survey_from == u64::MAX && self.log.has_returned_store());
        if survey || self.log.has_suspects() || self.scrub_is_due() {
            self.start(|chores| &chores.mending, move |engine| engine.tend(survey));
        }
        let is_trailing =
            ticks.is_multiple_of(COPIES_EVERY_TICKS) && self.log.has_trailing_unlocked_copy();
        if self.log.has_due_locked_copy() {
            self.start(
                |chores| &chores.copies,
                |engine| engine.ship(&mut |_, _| {}),
            );
        } else if self.log.has_due_renewal() {
            self.start(
                |chores| &chores.copies,
                |engine| -> Result<()> {
                    engine.log.renew_locks();
                    Ok(())
                },
            );
        } else if is_trailing {
            self.start(
                |chores| &chores.copies,
                |engine| engine.ship_to(Recipients::Unlocked, &mut |_, _| {}),
            );
        }
    }

    /// Flushes if nothing has changed since the last call. Most kernels keep `sync` from a daemon,
    /// so this is what stores the changes before one. Only folders get it, since S3 charges for
    /// each request.
    pub fn flush_if_quiet(self: &Arc<Self>) {
        let applied = self.applied.load(Ordering::Acquire);
        let is_quiet = self
            .chores
            .seen_at_last_look
            .swap(applied, Ordering::Relaxed)
            == applied;
        // One that has failed is left to the ticks.
        let was_tried = self.chores.flushed_in_pause.load(Ordering::Relaxed) == applied;
        if !is_quiet
            || was_tried
            || !self.is_dirty()
            || !self.log.is_writable()
            || !self.log.is_local()
        {
            return;
        }
        self.start(
            |chores| &chores.flush,
            move |engine| {
                engine
                    .chores
                    .flushed_in_pause
                    .store(applied, Ordering::Relaxed);
                engine.sync()
            },
        );
    }

    /// The longer a follower has been idle, the less often it looks.
    fn should_follow(&self, ticks: u64) -> bool {
        let chores = &self.chores;
        if !chores.is_standby.load(Ordering::Relaxed)
            && self.log.env().had_request_within(Duration::from_secs(2))
        {
            chores.active_at.store(ticks, Ordering::Relaxed);
        }
        let followed_at = chores.followed_at.load(Ordering::Relaxed);
        let idle_ticks = followed_at.saturating_sub(chores.active_at.load(Ordering::Relaxed));
        ticks >= followed_at + (idle_ticks / 2).clamp(STORES_EVERY_TICKS, IDLE_EVERY_TICKS)
    }

    fn follow_and_rest(&self, ticks: u64) -> Result<()> {
        let followed = self
            .follow()
            .inspect_err(|error| self.warn_once(error.clone()));
        if followed != Ok(false) {
            self.chores.active_at.store(ticks, Ordering::Relaxed);
        }
        self.chores.followed_at.store(ticks, Ordering::Relaxed);
        followed.map(drop)
    }

    pub fn stand_by(&self) {
        self.chores.is_standby.store(true, Ordering::Relaxed);
    }

    fn flush_or_close(&self) -> Result<()> {
        let mut flusher = self.flusher.lock();
        let idle = !self.is_dirty();
        self.flush(&mut flusher, false)?;
        if idle && std::mem::take(&mut flusher.needs_closing) {
            self.log.append(&[])?;
            self.flush(&mut flusher, false)?;
        }
        drop(flusher);
        self.log.mark();
        Ok(())
    }

    fn tend(&self, survey: bool) -> Result<()> {
        if survey {
            let done = self
                .catch_up(&mut |_, _| {})
                .and_then(|()| self.respread(&mut |_, _| {}));
            let retry = self.chores.ticks.load(Ordering::Relaxed) + RETRY_TICKS;
            self.chores.survey_from.store(
                if done.is_ok() { u64::MAX } else { retry },
                Ordering::Relaxed,
            );
            done.unwrap_or_else(|error| self.warn_once(error));
        }
        // A pack that is deleted meanwhile would look lost.
        let _no_deletion = self.mending.lock();
        self.mend_suspects()?;
        if self.scrub_is_due() && self.scrub_step()? {
            self.renew_journal()
        } else {
            Ok(())
        }
    }

    /// Has the stores surveyed soon, in case a change to them is not finished.
    pub fn survey_later(&self) {
        self.chores.survey_from.store(
            self.chores.ticks.load(Ordering::Relaxed) + RETRY_TICKS,
            Ordering::Relaxed,
        );
    }

    /// Writes the labels again, and makes the old records needless, which is simpler than copying
    /// them.
    pub fn renew_journal(&self) -> Result<()> {
        self.log
            .rewrite_labels()
            .and_then(|()| self.checkpoint_all())
    }

    pub(super) fn needs_checkpoint(&self) -> bool {
        self.index.is_frozen()
            || self.journal_bytes.load(Ordering::Relaxed) > self.fresh_budget_bytes
            || self.journal_records.load(Ordering::Relaxed)
                > RECORDS_PER_CHECKPOINT[usize::from(!self.log.is_local())]
            || self.index.fresh_bytes() > self.fresh_budget_bytes / 4 * 3
            || self.index.wants_checkpoint()
    }

    pub(super) fn start_checkpoint(self: &Arc<Self>) {
        self.start(
            |chores| &chores.checkpoint,
            move |engine| engine.checkpoint(|| engine.needs_checkpoint()),
        );
    }

    /// Waits for a checkpoint that is running, and then makes one if it is still `wanted`.
    pub(super) fn checkpoint(&self, wanted: impl Fn() -> bool) -> Result<()> {
        let _one_at_a_time = self.checkpointing.lock();
        if !wanted() {
            return Ok(());
        }
        let mut flusher = self.flusher.lock();
        self.flush(&mut flusher, true)?;
        let cut = flusher
            .frozen_at
            .expect("the flush froze the trees, or they were frozen");
        drop(flusher);
        let result = self.index.checkpoint(cut);
        if !self.index.is_frozen() {
            self.flusher.lock().frozen_at = None;
        }
        self.count_stored_bytes();
        result.inspect_err(|error| *self.failure.lock() = Some(error.clone()))
    }

    /// Makes a checkpoint that leaves nothing so far to the journal.
    pub fn checkpoint_all(&self) -> Result<()> {
        self.checkpoint(|| self.index.is_frozen())?;
        self.checkpoint(|| true)
    }

    pub fn abandon(&self) {
        self.closing.store(true, Ordering::Relaxed);
        self.index.interrupt_compaction(true);
        self.log.abandon();
    }

    pub fn close(&self) -> Result<()> {
        self.sync()?;
        self.closing.store(true, Ordering::Relaxed);
        self.index.interrupt_compaction(true);
        if !self.log.is_writable() {
            return Ok(());
        }
        // From here on everything is durable, and a failure only makes the next mount slower.
        drop((self.mending.lock(), self.relocating.lock()));
        let unchanged = self.index.fresh_bytes() == 0 && !self.index.is_frozen();
        let checkpointed = if unchanged {
            Ok(())
        } else {
            self.checkpoint_all()
        };
        let tidied = checkpointed.and_then(|()| {
            self.index.await_compaction();
            self.index.interrupt_compaction(false);
            let compacted = self.index.compact(ROWS_COMPACTED_AT_CLOSE);
            self.index.interrupt_compaction(true);
            compacted.and_then(|()| self.index.delete_retired())
        });
        if self.log.has_trailing_copy() {
            self.ship(&mut |_, _| {})
                .unwrap_or_else(|error| tracing::warn!("a copy is left behind: {error}"));
        }
        let _no_checkpoint = self.checkpointing.lock();
        let _no_flush = self.flusher.lock();
        let covers_all = tidied.is_ok() && self.index.fresh_bytes() == 0;
        if let Err(error) = tidied.and(self.index.close_log(covers_all)) {
            tracing::warn!("everything is stored, but the volume was not closed tidily: {error}");
        }
        Ok(())
    }
}
