//! A flush: everything since the last one, as one record. A crash therefore leaves the volume as it
//! was at a cut.

use std::time::Duration;

use annal_content::Cut;
use annal_env::sync::atomic::Ordering;
use annal_log::codec::put_section;
use annal_log::{Error, Result};

use crate::commit::CutRows;
use crate::{Engine, Ledger, Position};

/// Tags below this are a tree's number, and the section is a batch of its rows.
pub(super) const INLINED: u8 = 0x20;
/// Holds the sections of rows, compressed.
pub(super) const PACKED: u8 = 0x21;
/// Smaller batches are not worth delaying an `fsync` for.
const PACK_FROM_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Flusher {
    /// Taken from the trees, and not yet handed to the log.
    taken: Option<Taken>,
    /// The position up to which the log has been handed every change.
    handed_over: u64,
    /// Where the journal was cut for the rows that are frozen.
    pub frozen_at: Option<u64>,
    /// When the last one made its cut, or failed.
    pub last_flush: Duration,
    /// Whether the last record has changes, so that damage to it would look like a torn write.
    pub needs_closing: bool,
}

struct Taken {
    rows: CutRows,
    content: Cut,
    freeze: bool,
}

impl<L: Ledger> Engine<L> {
    /// Returns once every change so far is in the stores.
    pub fn sync(&self) -> Result<()> {
        self.wait(self.position())
    }

    /// Returns once a commit, and all before it, are in the stores.
    pub fn wait(&self, Position(wanted): Position) -> Result<()> {
        let is_durable = || self.durable.load(Ordering::Acquire) >= wanted;
        if is_durable() || self.log.is_follower() {
            return Ok(());
        }
        // All who wait during one flush are served by the next, and none of them has to wait for a
        // third.
        let mut is_led = self.sync_leader.lock();
        self.sync_ended
            .wait_while(&mut is_led, |is_led| *is_led && !is_durable());
        if is_durable() {
            return Ok(());
        }
        *is_led = true;
        let result = annal_env::sync::MutexGuard::unlocked(&mut is_led, || {
            let mut flusher = self.flusher.lock();
            if is_durable() {
                Ok(())
            } else {
                self.flush(&mut flusher, false)
            }
        });
        *is_led = false;
        self.sync_ended.notify_all();
        result
    }

    /// With `freeze`, also sets every row aside for a checkpoint, unless some already are.
    pub(super) fn flush(&self, flusher: &mut Flusher, freeze: bool) -> Result<()> {
        // What an earlier flush could not store goes first, so at most one cut is ever waiting.
        let result = self.store_taken(flusher).and_then(|()| {
            flusher.last_flush = self.log.env().steady();
            flusher.taken = Some(self.take(freeze && flusher.frozen_at.is_none()));
            self.store_taken(flusher)
        });
        if result.is_err() {
            flusher.last_flush = self.log.env().steady();
        }
        *self.failure.lock() = result.clone().err();
        result
    }

    fn take(&self, freeze: bool) -> Taken {
        let rows = self.cut_rows(freeze);
        // Bytes are appended before any row refers to them, so a later ticket covers all that these
        // rows need.
        let content = self.content.cut(self.content.ticket(), freeze);
        Taken {
            rows,
            content,
            freeze,
        }
    }

    fn store_taken(&self, flusher: &mut Flusher) -> Result<()> {
        if let Some(taken) = &flusher.taken {
            if !self.log.is_writable() {
                return Err(Error::Replaced);
            }
            let packs = self.content.complete(&taken.content, taken.freeze)?; // Content is durable before its record.
            let trees = [
                &taken.rows.present,
                &taken.rows.history,
                &taken.content.streams,
                &taken.content.places,
                &packs,
            ];
            let body = encode_record(trees, &taken.content.inlined);
            if !body.is_empty() {
                self.log.append(&body)?;
                self.journal_bytes.fetch_add(body.len(), Ordering::Relaxed);
                self.journal_records.fetch_add(1, Ordering::Relaxed);
                flusher.needs_closing = true;
            }
            if taken.freeze {
                flusher.frozen_at = Some(self.log.cut());
                for count in [&self.journal_bytes, &self.journal_records].iter() {
                    count.store(0, Ordering::Relaxed);
                }
            }
            flusher.handed_over = taken.rows.position.0;
            flusher.taken = None;
        }
        self.log.sync()?;
        self.durable.store(flusher.handed_over, Ordering::Release);
        Ok(())
    }
}

fn encode_record(trees: [&Vec<u8>; 5], inlined: &[u8]) -> Vec<u8> {
    let mut body = Vec::with_capacity(
        trees.iter().map(|batch| batch.len()).sum::<usize>() + inlined.len() + 64,
    );
    // Rows refer to later trees, and a reader that follows applies them as they come.
    for (tag, batch) in (0..5)
        .zip(trees)
        .rev()
        .filter(|(_, batch)| !batch.is_empty())
    {
        put_section(&mut body, tag, batch);
    }
    if body.len() >= PACK_FROM_BYTES
        && let Ok(packed) = zstd::bulk::compress(&body, -1)
    {
        body.clear();
        put_section(&mut body, PACKED, &packed);
    }
    if !inlined.is_empty() {
        put_section(&mut body, INLINED, inlined);
    }
    body
}
