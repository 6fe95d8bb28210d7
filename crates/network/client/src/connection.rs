//! Connections coming and going, and keeping the leases alive.

use std::time::Duration;

use annal_wire::{Change, Holding, LEASE_TERM, Refusal, ToServer, Welcome, decode, encode};

use crate::Remote;
use crate::link::{Habit, Link};
use crate::state::State;

const PING_EVERY: Duration = Duration::from_millis(LEASE_TERM.as_millis() as u64 / 4);

/// Exclusive leases that have not been used for this long are given back, so that others can fetch
/// ahead past them.
const YIELD_AFTER: Duration = Duration::from_secs(3);

/// A few that were wanted again after that are kept for longer. `git status` makes a lock file each
/// time.
const HABIT: (usize, Duration) = (64, Duration::from_secs(300));

impl Remote {
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        self.changed.notify_all();
        if state.has_frame() || !state.link.is_up || !state.link.recalls.is_empty() {
            self.sendable.notify_all();
        }
    }

    /// Returns the connection's number. Nothing that was cached is kept, since a recall may have
    /// been missed.
    pub fn connected(&self, welcome: Welcome) -> Result<u64, Refusal> {
        let mut number = 0;
        if welcome.read_only
            && self.with_state(|state| !state.read_only && state.queue.pending_bytes() > 0)
        {
            let cause = "the server can only read the volume, so this mount keeps its last changes and \
                 waits";
            return Err(Refusal::for_now(
                cause,
                "bring the volume's stores back, and restart the server",
            ));
        }
        self.update(|state| {
            if state.queue.is_resident {
                // An NFS client goes on with a listing after a restart.
                state.cache.reseed(welcome.volume);
            }
            number = state.link.number + 1;
            let round_trips = state.link.round_trips;
            state.link = Link {
                number,
                is_up: true,
                is_leaving: state.link.is_leaving,
                round_trip: LEASE_TERM,
                round_trips,
                last_tag: state.link.last_tag,
                ..Link::default()
            };
            state.volume = Some(welcome.volume);
            state.user = welcome.user;
            state.is_admin = welcome.is_admin;
            state.read_only = welcome.read_only;
            state.usage = welcome.usage;
            if welcome.applied.is_none() {
                state.numbers = 0..0;
            }
            state.queue.skip_to(welcome.applied.unwrap_or(0));
            state
                .queue
                .rewind(welcome.applied.unwrap_or(state.queue.applied));
            if !welcome.keeps_locks {
                for (node, _) in std::mem::take(&mut state.locks).of(()) {
                    state
                        .open
                        .entry(node)
                        .and_modify(|file| file.is_spoilt = true);
                }
            }
            let held = state
                .open
                .iter()
                .filter(|(_, file)| file.held != Holding::Closed)
                .map(|(node, _)| *node);
            state.link.frames.push_back(ToServer::Reclaim {
                open: held.collect(),
                locks: state.locks.of(()).collect(),
            });
            state.link.ping(self.env.uptime());
            if state.link.is_leaving {
                state.link.frames.push_back(ToServer::Goodbye);
            }
            state.give_up();
        });
        Ok(number)
    }

    /// The cache goes on being used until its leases end.
    pub fn disconnected(&self, connection: u64) {
        self.update(|state| {
            if state.link.number == connection {
                state.link.end();
                state.answer_recalls();
            }
        });
    }

    pub fn refused(&self, refusal: Refusal) {
        self.update(|state| state.note_refusal(refusal));
    }

    /// Returns false if the frame does not parse.
    pub fn receive(&self, frame: &[u8]) -> bool {
        decode(frame)
            .map(|message| self.update(|state| state.hear(message)))
            .is_some()
    }

    /// With `wait`, gives `None` only once the connection is over.
    pub fn next_frame(&self, connection: u64, wait: bool) -> Option<Vec<u8>> {
        let mut state = self.state.lock();
        loop {
            if !state.link.is_up || state.link.number != connection {
                return None;
            }
            // This thread also keeps time for the recalls that wait.
            let now = self.env.uptime();
            state.answer_recalls();
            match state.link.recalls.time_to_next(now) {
                _ if state.has_frame() => break,
                _ if !wait => return None,
                Some(time) => _ = self.sendable.wait_for(&mut state, time),
                None => self.sendable.wait(&mut state),
            }
        }
        let State { link, queue, .. } = &mut *state;
        let message = link
            .frames
            .pop_front()
            .or_else(|| link.hints.pop_front())
            .unwrap_or_else(|| queue.take_frame());
        drop(state);
        Some(encode(&message))
    }

    pub fn tick(&self) {
        let now = self.env.uptime();
        self.update(|state| {
            state.queue.tick(now);
            // Before the first welcome it is not known which numbers an earlier mount has used.
            if state.link.number > 0 {
                state.parked.retry(&mut state.queue, now);
            }
            state.link.recalls.tick(now);
            state.contended.tick(now);
            if now >= state.link.leases_end && !std::mem::replace(&mut state.link.has_lapsed, true)
            {
                state.invalidate(None);
            }
            if state.link.is_up && now >= state.link.pinged_at + PING_EVERY {
                state.link.ping(now);
            }
            let is_habit = state
                .habit
                .since
                .is_some_and(|since| state.queue.last < since + 16 * HABIT.0 as u64);
            let patience = if is_habit { HABIT.1 } else { YIELD_AFTER };
            if state.wrote_at.is_some_and(|at| now >= at + patience) && state.link.groups.is_empty()
            {
                let owned = state
                    .cache
                    .nodes
                    .iter()
                    .filter(|(_, node)| node.is_exclusive);
                let folders = owned
                    .filter(|(_, node)| !node.entries.is_empty())
                    .map(|(node, _)| *node);
                let yielded = Some(folders.take(HABIT.0 + 1).collect::<Vec<_>>())
                    .filter(|few| few.len() <= HABIT.0);
                state.habit = Habit {
                    yielded: yielded.unwrap_or_default(),
                    since: None,
                };
                state.release(None, true);
                state.floor = state.tell(Change::Yield);
            }
        });
    }
}
