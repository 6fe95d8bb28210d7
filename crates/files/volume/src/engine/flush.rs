//! A flush: everything since the last one, as one record. A crash therefore leaves the volume as it was at a cut.

use std::sync::atomic::Ordering;
use std::time::Duration;

use annal_content::Cut;
use annal_log::codec::put_section;
use annal_log::{Error, Result};

use super::{Engine, HISTORY, PRESENT, Source};

/// Tags below this are a tree's number, and the section is a batch of its rows.
pub(super) const RIDE: u8 = 0x20;
/// Holds the sections of rows, compressed.
pub(super) const PACKED: u8 = 0x21;
/// Smaller batches are not worth delaying an `fsync` for.
const PACK_FROM_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Flusher {
    /// Taken from the trees, and not yet handed to the log.
    taken: Option<Taken>,
    /// The count of transactions that the log has been handed.
    handed_over: u64,
    /// Where the journal was cut for the rows that are frozen.
    pub frozen_at: Option<u64>,
    /// When the last one made its cut, or failed.
    pub last_flush: Duration,
    /// Whether the last record has changes, so that damage to it would look like a torn write.
    pub needs_closing: bool,
}

struct Taken {
    transactions: u64,
    present: Vec<u8>,
    history: Vec<u8>,
    content: Cut,
    freeze: bool,
}

impl Engine {
    pub fn sync(&self, source: &dyn Source) -> Result<()> {
        let wanted = self.applied.load(Ordering::Acquire);
        let is_durable = || self.durable.load(Ordering::Acquire) >= wanted;
        if is_durable() || self.log.epoch() == 0 {
            return Ok(());
        }
        // All who wait during one flush are served by the next, and none of them has to wait for a third.
        let mut is_led = self.sync_leader.lock();
        self.sync_ended.wait_while(&mut is_led, |is_led| *is_led && !is_durable());
        if is_durable() {
            return Ok(());
        }
        *is_led = true;
        let result = parking_lot::MutexGuard::unlocked(&mut is_led, || {
            let mut flusher = self.flusher.lock();
            if is_durable() { Ok(()) } else { self.flush(&mut flusher, source, false) }
        });
        *is_led = false;
        self.sync_ended.notify_all();
        result
    }

    /// With `freeze`, also sets every row aside for a checkpoint, unless some already are.
    pub(super) fn flush(&self, flusher: &mut Flusher, source: &dyn Source, freeze: bool) -> Result<()> {
        // What an earlier flush could not store goes first, so at most one cut is ever waiting.
        let result = self.store_taken(flusher).and_then(|()| {
            flusher.last_flush = self.log.env().steady();
            flusher.taken = Some(self.take(source, freeze && flusher.frozen_at.is_none()));
            self.store_taken(flusher)
        });
        if result.is_err() {
            flusher.last_flush = self.log.env().steady();
        }
        *self.failure.lock() = result.clone().err();
        result
    }

    fn take(&self, source: &dyn Source, freeze: bool) -> Taken {
        let mut taken = None;
        source.at_rest(&mut || {
            let rows = [PRESENT, HISTORY].map(|tree| self.index.tree(tree).cut(freeze));
            taken = Some((self.applied.load(Ordering::Acquire), rows, self.content.ticket()));
        });
        let (transactions, [present, history], ticket) = taken.expect("the source made the cut");
        Taken { transactions, present, history, content: self.content.cut(ticket, freeze), freeze }
    }

    fn store_taken(&self, flusher: &mut Flusher) -> Result<()> {
        if let Some(taken) = &flusher.taken {
            if !self.log.is_writable() {
                return Err(Error::Replaced);
            }
            let packs = self.content.complete(&taken.content, taken.freeze)?; // Content is durable before its record.
            let trees = [&taken.present, &taken.history, &taken.content.streams, &taken.content.places, &packs];
            let body = encode_record(trees, &taken.content.ride);
            if !body.is_empty() {
                self.log.append(&body)?;
                self.journal_bytes.fetch_add(body.len(), Ordering::Relaxed);
                self.journal_records.fetch_add(1, Ordering::Relaxed);
                flusher.needs_closing = true;
            }
            if taken.freeze {
                flusher.frozen_at = Some(self.log.cut());
                [&self.journal_bytes, &self.journal_records].iter().for_each(|count| count.store(0, Ordering::Relaxed));
            }
            flusher.handed_over = taken.transactions;
            flusher.taken = None;
        }
        self.log.sync()?;
        self.durable.store(flusher.handed_over, Ordering::Release);
        Ok(())
    }
}

fn encode_record(trees: [&Vec<u8>; 5], ride: &[u8]) -> Vec<u8> {
    let mut body = Vec::with_capacity(trees.iter().map(|batch| batch.len()).sum::<usize>() + ride.len() + 64);
    // Rows refer to later trees, and a reader that follows applies them as they come.
    for (tag, batch) in (0..5).zip(trees).rev().filter(|(_, batch)| !batch.is_empty()) {
        put_section(&mut body, tag, batch);
    }
    if body.len() >= PACK_FROM_BYTES
        && let Ok(packed) = zstd::bulk::compress(&body, -1)
    {
        body.clear();
        put_section(&mut body, PACKED, &packed);
    }
    if !ride.is_empty() {
        put_section(&mut body, RIDE, ride);
    }
    body
}
