//! Changes that were set aside, and for which the server has no room even on their branch.
//!
//! They wait beside the queue. In it they would hold up the removals that could make room.

use std::collections::VecDeque;
use std::time::Duration;

use annal_wire::{Change, Numbered};

use crate::queue::Queue;

const RETRY_AFTER: Duration = Duration::from_secs(2);
/// How much goes back into the queue at once, so that a try that fails sends little in vain.
const BATCH_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub(crate) struct Parked {
    changes: VecDeque<Numbered>,
    pub bytes: u64,
    /// The number in the queue of the last that has gone back.
    retried_until: u64,
    retry_at: Duration,
}

impl Parked {
    /// Takes the changes that are set aside out of the queue, from `number` on.
    pub fn park(&mut self, queue: &mut Queue, number: u64, now: Duration) {
        let mut retried = 0;
        for queued in queue.from(number) {
            if queued.aside.is_none() || queued.change.nodes().next().is_none() {
                continue;
            }
            let change = std::mem::replace(&mut queued.change, Change::Nothing);
            self.bytes += change.weight();
            let parked = Numbered {
                change,
                ..queued.clone()
            };
            if parked.number <= self.retried_until {
                self.changes.insert(retried, parked);
                retried += 1;
            } else {
                self.changes.push_back(parked);
            }
        }
        self.retry_at = now + RETRY_AFTER;
    }

    /// Puts the next of them back, once those before have been made.
    pub fn retry(&mut self, queue: &mut Queue, now: Duration) {
        if now < self.retry_at || queue.applied < self.retried_until {
            return;
        }
        let mut bytes = 0;
        while bytes < BATCH_BYTES
            && let Some(next) = self.changes.pop_front()
        {
            bytes += next.change.weight();
            self.retried_until = queue.push(next, false);
        }
        self.bytes -= bytes;
    }

    pub fn changes(&self) -> impl Iterator<Item = &Numbered> {
        self.changes.iter()
    }

    /// For those of an earlier mount.
    pub fn resume(&mut self, changes: Vec<Numbered>) {
        self.bytes = changes.iter().map(|parked| parked.change.weight()).sum();
        self.changes = changes.into();
    }

    pub fn is_waiting(&self, queue: &Queue) -> bool {
        !self.changes.is_empty() || queue.applied < self.retried_until
    }
}
