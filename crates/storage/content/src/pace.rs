//! How much may be on its way to the stores.
//!
//! A flush stores everything that was written before it, so a save waits for the backlog of a copy
//! beside it. That is therefore bounded by the time that the stores need for it. Letting the save
//! overtake was rejected: a crash would then leave a state that never was.

use std::time::Duration;

use annal_env::Env;

use crate::chunker::PIECE_BYTES;

const BACKLOG_TIME: Duration = Duration::from_millis(800);
/// The same while a program syncs beside a copy. It costs the copy speed, and leaves it in small
/// packs.
const SHORT_BACKLOG_TIME: Duration = Duration::from_millis(4);
/// A program that has done so is expected to do it again for this long.
const SHORT_FOR: Duration = Duration::from_secs(2);
/// Several packs in flight hide the stores' latency.
const PACKS_IN_FLIGHT: usize = 3;
/// In bytes a second.
const GUESSED_DISK_RATE: f64 = 500e6;
/// Each pack costs a request and a row.
const LEAST_PACK_BYTES: usize = 1 << 20;
/// More than this is cheaper to write once, as a small pack, than twice.
const MOST_INLINED_BYTES: usize = 4 << 20;
/// A write of this size is taken for part of a copy.
pub(crate) const BULK_BYTES: usize = 64 << 10;

pub(crate) struct Pace {
    bytes_per_second: f64,
    /// How many programs are waiting for a sync.
    pub syncing: usize,
    /// Until when the backlog is kept short.
    short_until: Option<Duration>,
    /// Of all packs so far.
    stored_bytes: u64,
}

/// When the writing of a pack began.
pub(crate) struct Start {
    time: Duration,
    stored_bytes: u64,
}

impl Pace {
    /// Until a pack has been timed, a disk is taken to be fast and a link to be slow.
    pub fn new(is_local: bool) -> Self {
        Self {
            bytes_per_second: if is_local { GUESSED_DISK_RATE } else { 0.0 },
            syncing: 0,
            short_until: None,
            stored_bytes: 0,
        }
    }

    pub fn start(&self, now: Duration) -> Start {
        Start {
            time: now,
            stored_bytes: self.stored_bytes,
        }
    }

    pub fn finish(&mut self, start: Start, pack_bytes: usize, now: Duration) {
        self.stored_bytes += pack_bytes as u64;
        // Packs in flight share the link, so all that arrived meanwhile counts.
        let arrived_bytes = self.stored_bytes - start.stored_bytes;
        let took = now.saturating_sub(start.time).max(Duration::from_micros(1));
        let rate = arrived_bytes as f64 / took.as_secs_f64();
        // The time of a small pack is mostly latency, and does not show that the stores are slow.
        if pack_bytes >= LEAST_PACK_BYTES / 2 || rate > self.bytes_per_second {
            self.bytes_per_second = rate;
        }
    }

    pub fn note_write(&mut self, write_bytes: usize, env: &Env) {
        // A copy's own sync comes after its writes, and does not count.
        if write_bytes >= BULK_BYTES && self.syncing > 0 {
            self.short_until = Some(env.steady() + SHORT_FOR);
        }
        self.short_until.take_if(|until| *until < env.steady());
    }

    /// What the stores take in the time that a sync may have to wait.
    fn window_bytes(&self) -> usize {
        let time = match self.short_until {
            Some(_) => SHORT_BACKLOG_TIME,
            None => BACKLOG_TIME,
        };
        ((self.bytes_per_second * time.as_secs_f64()) as usize).max(PIECE_BYTES)
    }

    /// The size at which a pack is closed, if memory allows it.
    pub fn pack_bytes(&self) -> usize {
        (self.window_bytes() / PACKS_IN_FLIGHT).max(LEAST_PACK_BYTES)
    }

    /// The most that a flush puts in the journal instead of closing the open pack.
    pub fn inlined_bytes(&self) -> usize {
        (self.window_bytes() / 4).min(MOST_INLINED_BYTES)
    }

    /// The backlog beyond which a write of this size waits.
    pub fn backlog_bytes(&self, write_bytes: usize) -> usize {
        if write_bytes >= BULK_BYTES {
            // It may complete a piece, which joins the backlog all at once.
            self.window_bytes() - PIECE_BYTES
        } else {
            // That is more than a copy leaves there, so a save does not queue with it.
            self.window_bytes().saturating_add(LEAST_PACK_BYTES)
        }
    }
}
