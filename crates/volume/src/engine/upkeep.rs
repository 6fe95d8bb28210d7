//! The work that nobody waits for: timed flushes, checkpoints, merges and tidying.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use annal_log::{ObjectId, Result};
use parking_lot::Mutex;

use super::flush::Flusher;
use super::{Engine, Source};

/// With a tick each second, this leaves a flush 2 s to finish within the 5 s that a crash may lose.
const FLUSH_EVERY: Duration = Duration::from_millis(1900);
const RECALL_EVERY_TICKS: u64 = 3;
/// Bounds the time that recovery takes: a folder is read by the byte, and S3 by the record.
const RECORDS_PER_CHECKPOINT: [usize; 2] = [100_000, 1000];
/// A merge up to this size is not worth leaving to the next mount.
const ROWS_MERGED_AT_CLOSE: u64 = 50_000;

/// Each kind of chore runs once at a time, on a thread of its own, so that a slow one holds up no other.
#[derive(Default)]
pub(super) struct Chores {
    flush: AtomicBool,
    checkpoint: AtomicBool,
    merge: AtomicBool,
    stores: AtomicBool,
    ticks: AtomicU64,
    /// The runs that were live at the start, until stray objects have been removed.
    opening_runs: Mutex<Option<HashSet<ObjectId>>>,
}

impl Engine {
    fn start(
        self: &Arc<Self>,
        busy: fn(&Chores) -> &AtomicBool,
        chore: impl FnOnce(&Self) -> Result<()> + Send + 'static,
    ) {
        if busy(&self.chores).swap(true, Ordering::Acquire) {
            return;
        }
        let engine = self.clone();
        self.log.env().spawn(move || {
            if let Err(error) = chore(&engine)
                && engine.log.is_writable()
            {
                tracing::warn!("{error}");
            }
            busy(&engine.chores).store(false, Ordering::Release);
        });
    }

    pub fn tick<S: Source>(self: &Arc<Self>, source: Arc<S>) {
        let ticks = self.chores.ticks.fetch_add(1, Ordering::Relaxed);
        if ticks.is_multiple_of(RECALL_EVERY_TICKS) {
            self.start(|chores| &chores.stores, Self::tend_stores);
        }
        if self.index.mirror_is_stale() {
            self.start(
                |chores| &chores.merge,
                |engine| {
                    engine.index.refresh_mirror();
                    Ok(())
                },
            );
        }
        if !self.log.is_writable() {
            return;
        }
        let Some(flusher) = self.flusher.try_lock() else { return };
        let flush_is_due = self.log.env().steady() >= flusher.last_flush + FLUSH_EVERY;
        let flush_is_due = flush_is_due && (self.is_dirty() || flusher.needs_closing || self.failure.lock().is_some());
        let checkpoint_is_due = self.needs_checkpoint(&flusher);
        drop(flusher);
        if flush_is_due {
            let source = source.clone();
            self.start(|chores| &chores.flush, move |engine| engine.flush_or_close(&*source));
        }
        if checkpoint_is_due {
            self.start_checkpoint(source);
        }
        if self.index.wants_merge() || self.index.has_retired() {
            self.start(
                |chores| &chores.merge,
                |engine| engine.index.merge(u64::MAX).and_then(|()| engine.index.delete_retired()),
            );
        }
    }

    fn flush_or_close(&self, source: &dyn Source) -> Result<()> {
        let mut flusher = self.flusher.lock();
        let idle = !self.is_dirty();
        self.flush(&mut flusher, source, false)?;
        if idle && std::mem::take(&mut flusher.needs_closing) {
            self.log.append(&[])?;
            self.flush(&mut flusher, source, false)?;
        }
        drop(flusher);
        self.log.mark();
        self.count_stored_bytes();
        Ok(())
    }

    fn tend_stores(&self) -> Result<()> {
        self.log.recall_stores();
        self.renew_credit();
        let opening_runs = self.chores.opening_runs.lock().clone();
        if let Some(mut live) = opening_runs.filter(|_| self.log.is_writable()) {
            for pack in self.content.packs() {
                live.insert(pack?.spread.id); // A scan that fails must not be taken for a complete one.
            }
            self.log.remove_strays(&live)?;
            self.chores.opening_runs.lock().take();
        }
        Ok(())
    }

    pub(super) fn note_strays(&self) {
        *self.chores.opening_runs.lock() = Some(self.index.objects().iter().map(|run| run.id).collect());
    }

    fn needs_checkpoint(&self, flusher: &Flusher) -> bool {
        flusher.frozen_at.is_some()
            || flusher.journal_bytes > self.fresh_budget_bytes
            || flusher.journal_records > RECORDS_PER_CHECKPOINT[usize::from(!self.log.can_append())]
            || self.index.fresh_bytes() > self.fresh_budget_bytes / 4 * 3
            || self.index.wants_checkpoint()
    }

    pub(super) fn start_checkpoint<S: Source>(self: &Arc<Self>, source: Arc<S>) {
        self.start(
            |chores| &chores.checkpoint,
            move |engine| engine.checkpoint(&*source, |flusher| engine.needs_checkpoint(flusher)),
        );
    }

    /// Waits for a checkpoint that is running, and then makes one if it is still `wanted`.
    pub(super) fn checkpoint(&self, source: &dyn Source, wanted: impl Fn(&Flusher) -> bool) -> Result<()> {
        let _one_at_a_time = self.checkpointing.lock();
        let mut flusher = self.flusher.lock();
        if !wanted(&flusher) {
            return Ok(());
        }
        self.flush(&mut flusher, source, true)?;
        let cut = flusher.frozen_at.expect("the flush froze the trees, or they were frozen");
        drop(flusher);
        let result = self.index.checkpoint(cut);
        if !self.index.is_frozen() {
            self.flusher.lock().frozen_at = None;
        }
        self.count_stored_bytes();
        result.inspect_err(|error| *self.failure.lock() = Some(error.clone()))
    }

    /// Makes a checkpoint that leaves nothing so far to the journal.
    pub fn checkpoint_all(&self, source: &dyn Source) -> Result<()> {
        self.checkpoint(source, |flusher| flusher.frozen_at.is_some() || self.index.is_frozen())?;
        self.checkpoint(source, |_| true)
    }

    pub fn close(&self, source: &dyn Source) -> Result<()> {
        self.index.interrupt_merges(true);
        self.sync(source)?;
        if !self.log.is_writable() {
            return Ok(());
        }
        // From here on everything is durable, and a failure only makes the next mount slower.
        let unchanged = self.index.fresh_bytes() == 0 && !self.index.is_frozen();
        let checkpointed = if unchanged { Ok(()) } else { self.checkpoint_all(source) };
        let tidied = checkpointed.and_then(|()| {
            self.index.await_merge();
            self.index.interrupt_merges(false);
            let merged = self.index.merge(ROWS_MERGED_AT_CLOSE);
            self.index.interrupt_merges(true);
            merged.and_then(|()| self.index.delete_retired())
        });
        let _no_checkpoint = self.checkpointing.lock();
        let _no_flush = self.flusher.lock();
        let covers_all = tidied.is_ok() && self.index.fresh_bytes() == 0;
        if let Err(error) = tidied.and(self.log.close(covers_all.then(|| self.index.manifest()))) {
            tracing::warn!("everything is stored, but the volume was not closed tidily: {error}");
        }
        Ok(())
    }
}
