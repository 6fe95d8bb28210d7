//! The changes that the server has not made durable. They are kept until it has, so that they can
//! be sent again.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use annal_fs::{Errno, Result};
use annal_wire::{Change, MAX_CHANGES_PER_FRAME, Numbered, ToServer};

pub(crate) const PIECE_BYTES: usize = 256 << 10;
/// While a frame is unanswered, smaller ones wait to grow.
const WORTH_A_FRAME_BYTES: u64 = 64 << 10;
/// A server holds a frame twice over for each client that it keeps waiting.
const FRAME_BYTES: u64 = PIECE_BYTES as u64 + 4096;
/// No more may wait to be made than the server took in the last second or two, so that a recall is
/// answered soon.
const WINDOW_BYTES: (u64, u64) = (1 << 20, 32 << 20);
const SYNC_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Queue {
    /// Numbered without a gap, each with the weight of all that has been queued up to it.
    items: VecDeque<(Numbered, u64)>,
    total: u64,
    dropped: u64,
    pub budget_bytes: u64,
    /// Changes are dropped once they have been made, and a sync is asked for only when a caller
    /// wants one.
    pub is_resident: bool,
    pub last: u64,
    /// The last that changes a file, as against a lease.
    pub last_change: u64,
    sent: u64,
    /// The server may have these as they are, so they must stay so.
    ever_sent: u64,
    pub applied: u64,
    pub durable: u64,
    resumes: bool,
    /// Nothing is sent until the next tick.
    pub is_stalled: bool,
    pub is_urgent: bool,
    sync_wanted: u64,
    sync_sent: u64,
    pub sync_failures: (u64, Option<Errno>),
    /// Those whose callers wait, each with its result once there is one.
    pub awaited: BTreeMap<u64, Option<Result<()>>>,
    taken: [u64; 2],
    last_second: Duration,
    last_sync: Duration,
}

impl Queue {
    fn position(&self, number: u64) -> usize {
        (number.saturating_sub(self.last + 1 - self.items.len() as u64) as usize)
            .min(self.items.len())
    }

    fn bytes_after(&self, number: u64) -> u64 {
        let before = self.position(number + 1).checked_sub(1);
        self.total - before.map_or(self.dropped, |at| self.items[at].1)
    }

    pub fn unapplied_bytes(&self) -> u64 {
        self.bytes_after(self.applied)
    }

    pub fn pending_bytes(&self) -> u64 {
        if self.durable < self.last_change {
            self.total - self.dropped
        } else {
            0
        }
    }

    pub fn first_pending(&self) -> Option<&Numbered> {
        let mut changes = self.items.iter().map(|(numbered, _)| numbered);
        changes.find(|numbered| numbered.change.nodes().next().is_some())
    }

    /// Starts from the changes of an earlier mount, which follow `durable`.
    pub fn resume(&mut self, durable: u64, changes: Vec<Numbered>) {
        self.last = durable;
        self.note_durable(durable);
        for numbered in changes {
            self.push(numbered, false);
        }
        self.ever_sent = self.last;
    }

    /// That mount may have sent more than it had put on disk. The server would take new changes with
    /// those numbers for the ones that it has made.
    pub fn skip_to(&mut self, applied: u64) {
        if applied > self.last {
            self.note_durable(self.last);
            self.resume(applied, Vec::new());
        }
    }

    pub fn is_full(&self) -> bool {
        let window = self
            .taken
            .iter()
            .sum::<u64>()
            .clamp(WINDOW_BYTES.0, WINDOW_BYTES.1);
        self.unapplied_bytes() > window || self.total - self.dropped > self.budget_bytes
    }

    pub fn from(&mut self, number: u64) -> impl Iterator<Item = &mut Numbered> {
        let at = self.position(number);
        self.items.range_mut(at..).map(|(numbered, _)| numbered)
    }

    /// Returns its number, which is the last one's if it continues that and `may_join`.
    pub fn push(&mut self, mut new: Numbered, may_join: bool) -> u64 {
        let is_open =
            may_join && !self.awaited.contains_key(&self.last) && self.last > self.ever_sent;
        if let Some((last, end)) = self.items.back_mut().filter(|(last, _)| {
            is_open
                && last.aside.is_none()
                && (&last.owner, &last.program) == (&new.owner, &new.program)
        }) && let (
            Change::Write {
                node,
                offset,
                how,
                bytes,
            },
            Change::Write {
                node: same,
                offset: next,
                how: like,
                bytes: more,
            },
        ) = (&mut last.change, &new.change)
            && (*node, *offset + bytes.len() as u64, *how) == (*same, *next, *like)
            && bytes.len() + more.len() <= PIECE_BYTES
        {
            bytes.extend_from_slice(more);
            self.total += more.len() as u64;
            last.time = new.time;
            *end = self.total;
            return self.last;
        }
        self.last += 1;
        self.total += new.change.weight();
        new.number = self.last;
        if new.change.nodes().next().is_some() {
            self.last_change = self.last;
        }
        self.items.push_back((new, self.total));
        if !self.is_resident && self.bytes_after(self.sync_wanted) > self.budget_bytes / 3 {
            self.want_sync();
        }
        self.last
    }

    pub fn want_sync(&mut self) {
        self.sync_wanted = self.last;
    }

    fn is_sync_due(&self) -> bool {
        self.sync_wanted > self.sync_sent.max(self.durable)
    }

    pub fn has_frame(&self) -> bool {
        let is_worth_it = || {
            self.is_urgent
                || self.sent <= self.applied
                || self.bytes_after(self.sent) >= WORTH_A_FRAME_BYTES
        };
        !self.is_stalled && (self.is_sync_due() || (self.sent < self.last && is_worth_it()))
    }

    pub fn take_frame(&mut self) -> ToServer {
        let start = self.position(self.sent + 1);
        let mut bytes = 0;
        let fits = |(numbered, _): &&(Numbered, u64)| {
            let groups = numbered
                .owner
                .as_ref()
                .map_or(0, |owner| 5 * owner.groups.len() as u64);
            let is_first = bytes == 0;
            bytes += numbered.change.weight() + groups;
            is_first || bytes <= FRAME_BYTES
        };
        let changes: Vec<_> = self
            .items
            .range(start..)
            .take(MAX_CHANGES_PER_FRAME)
            .take_while(fits)
            .map(|(numbered, _)| numbered.clone())
            .collect();
        self.sent = changes.last().map_or(self.last, |last| last.number);
        self.ever_sent = self.ever_sent.max(self.sent);
        self.is_urgent &= self.sent < self.last;
        let sync = self.is_sync_due() && self.sent >= self.sync_wanted;
        self.sync_sent = if sync { self.sent } else { self.sync_sent };
        ToServer::Changes {
            resumes: std::mem::take(&mut self.resumes),
            sync,
            changes,
        }
    }

    pub fn note_applied(&mut self, number: u64) {
        let before = self.unapplied_bytes();
        let number = number.min(self.last);
        self.applied = self.applied.max(number);
        self.taken[0] += before - self.unapplied_bytes();
        for (_, result) in self.awaited.range_mut(..=number) {
            result.get_or_insert(Ok(()));
        }
        self.drop_settled();
    }

    /// No change up to this one will be sent again.
    fn settled(&self) -> u64 {
        if self.is_resident {
            self.applied
        } else {
            self.durable
        }
    }

    fn drop_settled(&mut self) {
        let done = self.position(self.settled() + 1);
        self.dropped = self
            .items
            .drain(..done)
            .next_back()
            .map_or(self.dropped, |(_, end)| end);
    }

    pub fn note_durable(&mut self, number: u64) {
        self.note_applied(number);
        self.durable = self.durable.max(number.min(self.last));
        self.drop_settled();
    }

    pub fn note_sync_failed(&mut self, errno: Errno) {
        self.sync_failures = (self.sync_failures.0 + 1, Some(errno));
        self.sync_wanted = 0;
        self.sync_sent = 0;
    }

    /// Sends again all that follows `applied`.
    pub fn rewind(&mut self, applied: u64) {
        self.note_applied(applied);
        self.applied = applied.clamp(self.settled(), self.last);
        self.sent = self.applied;
        self.sync_sent = 0;
        self.resumes = true;
    }

    pub fn tick(&mut self, now: Duration) {
        self.is_stalled = false;
        if now >= self.last_second + Duration::from_secs(1) {
            self.last_second = now;
            self.taken = [0, self.taken[0]];
        }
        if !self.is_resident && (self.items.is_empty() || now >= self.last_sync + SYNC_AFTER) {
            self.last_sync = now;
            self.want_sync();
        }
    }
}
