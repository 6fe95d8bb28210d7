//! What goes to the server and comes from it, and keeping the leases alive.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use annal_fs::{Errno, NodeId, Stale};
use annal_wire::{
    Change, Ending, Fact, Holding, LEASE_TERM, Owner, Refusal, Step, ToClient, ToServer, Welcome, decode, encode,
};
use foldhash::HashSet;

use crate::Remote;
use crate::blocks::{BLOCK_BYTES, BlockId};
use crate::recalls::{Recall, Recalls};
use crate::state::State;

const PING_EVERY: Duration = Duration::from_millis(LEASE_TERM.as_millis() as u64 / 4);
/// Exclusive leases that have not been used for this long are given back, so that others can fetch ahead past them.
const YIELD_AFTER: Duration = Duration::from_secs(3);
/// A few that were wanted again after that are kept for longer. `git status` makes a lock file each time.
const HABIT: (usize, Duration) = (64, Duration::from_secs(300));
/// A change that the server's stores fail is tried for this long.
const RETRY_FOR: Duration = Duration::from_secs(60);
/// Over a link quicker than this, only the start of a file is worth keeping on the disk.
const NEAR: (Duration, u64) = (Duration::from_millis(3), 8);

#[derive(Default)]
pub(crate) struct Link {
    /// Counts connections.
    pub number: u64,
    pub is_up: bool,
    pub is_leaving: bool,
    pub refusal: Option<Refusal>,
    /// By the clock that runs during sleep.
    pub leases_end: Duration,
    has_lapsed: bool,
    pinged_at: Duration,
    /// The shortest on this connection.
    pub round_trip: Duration,
    pub round_trips: u64,
    pub frames: VecDeque<ToServer>,
    /// They go after the frames.
    hints: VecDeque<ToServer>,
    last_tag: u64,
    /// Each group that is in flight, with the blocks that it is to bring.
    pub groups: BTreeMap<u64, Vec<BlockId>>,
    pub fetching: HashSet<BlockId>,
    /// Those that a call waits for.
    pub awaited: BTreeMap<u64, Option<Ending>>,
    pub recalls: Recalls,
    /// Others may still have rights cached that a change of this client's has taken from them.
    pub has_caused_recalls: bool,
}

#[derive(Default)]
pub(crate) struct Habit {
    yielded: Vec<NodeId>,
    /// The number of the change at which one of those was wanted again.
    since: Option<u64>,
}

impl Habit {
    pub fn note_wanted(&mut self, node: NodeId, last_change: u64) {
        self.since = self.since.or(self.yielded.contains(&node).then_some(last_change));
    }
}

impl Link {
    pub fn send_group(&mut self, owner: Option<Owner>, steps: Vec<Step>, blocks: Vec<BlockId>, is_hint: bool) -> u64 {
        self.last_tag += 1;
        self.fetching.extend(&blocks);
        self.groups.insert(self.last_tag, blocks);
        if is_hint { &mut self.hints } else { &mut self.frames }.push_back(ToServer::Group {
            tag: self.last_tag,
            owner,
            steps,
        });
        self.last_tag
    }

    fn ping(&mut self, now: Duration) {
        self.pinged_at = now;
        self.frames.push_back(ToServer::Ping(now.as_micros() as u64));
    }

    fn end(&mut self) {
        (self.is_up, self.frames, self.hints) = (false, VecDeque::new(), VecDeque::new());
        (self.groups, self.fetching, self.awaited) = Default::default();
    }
}

impl State {
    pub fn has_frame(&self) -> bool {
        !self.link.frames.is_empty() || !self.link.hints.is_empty() || self.queue.has_frame()
    }

    fn learn(&mut self, fact: Fact, after: u64) {
        match fact {
            Fact::Node(fact) => {
                self.wrote_at = fact.is_exclusive.then(|| self.env.uptime()).or(self.wrote_at);
                if fact.is_exclusive {
                    self.begin_turn(fact.attributes.node);
                }
                self.cache.learn_node(*fact, after);
            }
            Fact::Entry { folder, name, found } => self.cache.learn_entry(folder, &name, found, after),
            Fact::Listed(folder) => self.cache.learn_listed(folder, after),
            Fact::CaughtUp { folder, since, entries } => {
                let changed = entries.into_iter().map(|(name, found)| (name.into_vec(), found)).collect();
                self.catch_up(folder, since, changed, after);
            }
            Fact::Outlined(folder) => _ = self.cache.outlined.insert(folder),
            Fact::Data { node, offset, bytes } => {
                let Some(node) = self.cache.nodes.get(&node).filter(|node| after >= node.changed_at) else { return };
                let Some(fact) = node.fact.as_ref().filter(|_| offset.is_multiple_of(BLOCK_BYTES)) else { return };
                for (number, block) in (offset / BLOCK_BYTES..).zip(bytes.chunks(BLOCK_BYTES as usize)) {
                    if block.len() as u64 != fact.attributes.size.saturating_sub(number * BLOCK_BYTES).min(BLOCK_BYTES)
                    {
                        return;
                    }
                    let tag = fact.content_tag.filter(|_| number < NEAR.1 || self.link.round_trip > NEAR.0);
                    self.disk.as_ref().zip(tag).inspect(|(disk, tag)| disk.put((*tag, number), block));
                    self.blocks.insert((node.generation, number), block.to_vec());
                }
            }
        }
    }

    fn note_failure(&mut self, number: u64, errno: Errno) {
        let now = self.env.uptime();
        let Some(failed) = self.queue.from(number).next().filter(|failed| failed.number == number) else { return };
        let (is_aside, is_of_a_file) = (failed.aside.is_some(), failed.change.nodes().next().is_some());
        let is_hopeless = now > *self.losses.failing_since.get_or_insert(now) + RETRY_FOR;
        if self.queue.awaited.contains_key(&number) && errno != Errno::STALE {
            self.withdraw(number, errno);
        } else if is_aside && is_of_a_file && errno == Errno::NOSPC {
            self.parked.park(&mut self.queue, number, now);
            // A new file must not use up the inode numbers of those that wait.
            self.numbers = 0..0;
        } else if !is_of_a_file || errno == Errno::AGAIN || ((is_aside || errno == Errno::IO) && !is_hopeless) {
            self.queue.is_stalled = true;
        } else if is_aside {
            self.withdraw(number, errno);
            self.losses.withdrawn += 1;
        } else {
            tracing::warn!("a change was refused ({errno}), so it and those after it go to a branch");
            self.set_aside(number);
        }
        self.queue.rewind(number - 1);
    }

    fn hear(&mut self, message: ToClient) {
        match message {
            ToClient::Pong { clock, term_millis, usage, room_bytes } => {
                let (now, term) = (self.env.uptime(), Duration::from_millis(term_millis).min(LEASE_TERM));
                let sent = Duration::from_micros(clock).min(now);
                // The fifth that is left covers a clock that runs slow, and the time that it takes to notice.
                (self.link.leases_end, self.link.has_lapsed) = (sent + term * 4 / 5, false);
                (self.link.round_trip, self.usage) = (self.link.round_trip.min(now - sent), usage);
                self.room_bytes = room_bytes;
            }
            ToClient::Answer { after, facts, end } => {
                if after >= self.floor {
                    facts.into_iter().for_each(|fact| self.learn(fact, after));
                }
                let Some(end) = end else { return };
                self.link
                    .groups
                    .remove(&end.tag)
                    .iter()
                    .flatten()
                    .for_each(|block| _ = self.link.fetching.remove(block));
                self.link.awaited.entry(end.tag).and_modify(|answer| *answer = Some(end));
            }
            ToClient::Applied { number, room_bytes, failed, has_recalls } => {
                self.link.has_caused_recalls = has_recalls;
                self.room_bytes = room_bytes;
                if number > self.queue.applied && failed.is_none() {
                    self.losses.failing_since = None;
                }
                self.queue.note_applied(number);
                failed.inspect(|(number, failure)| self.note_failure(*number, (*failure).into()));
            }
            ToClient::Durable(Ok(number)) => self.queue.note_durable(number),
            ToClient::Durable(Err(failure)) => self.queue.note_sync_failed(failure.into()),
            ToClient::Recall { id, nodes, stays_shared, names_changed } => {
                self.note_recall(Recall { id, nodes, stays_shared, names_changed });
            }
            ToClient::SetAside { branches, dropped } => {
                (self.losses.branches, self.losses.dropped) = (branches, dropped)
            }
            ToClient::Surplus(folder, name) => self.report(Stale::Name(folder, name.into_vec())),
            ToClient::Refused(refusal) => self.note_refusal(refusal),
            ToClient::NotReclaimed(nodes) => {
                let made = |numbered: &mut annal_wire::Numbered| match numbered.change {
                    Change::Make { node, .. } => Some(node),
                    _ => None,
                };
                let to_be_made: HashSet<NodeId> = self.queue.from(self.queue.applied + 1).filter_map(made).collect();
                for node in nodes.into_iter().filter(|node| !to_be_made.contains(node)) {
                    let Some(file) = self.open.get_mut(&node) else { continue };
                    file.is_spoilt = true;
                    self.losses.nodes.insert(node);
                    self.report(Stale::Node(node));
                }
            }
        }
    }

    fn note_refusal(&mut self, refusal: Refusal) {
        if self.link.refusal.as_ref() != Some(&refusal) && !self.queue.is_resident {
            tracing::warn!("{}", refusal.cause);
        }
        if refusal.is_denial && !self.cache.nodes.is_empty() {
            self.give_up();
        }
        self.link.refusal = Some(refusal);
    }
}

impl Remote {
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        self.changed.notify_all();
        if state.has_frame() || !state.link.is_up || !state.link.recalls.is_empty() {
            self.sendable.notify_all();
        }
    }

    /// Returns the connection's number. Nothing that was cached is kept, since a recall may have been missed.
    pub fn connected(&self, welcome: Welcome) -> Result<u64, Refusal> {
        let mut number = 0;
        if welcome.read_only && self.with_state(|state| !state.read_only && state.queue.pending_bytes() > 0) {
            let cause = "the server can only read the volume, so this mount keeps its last changes and waits";
            return Err(Refusal::for_now(cause, "bring the volume's stores back, and restart the server"));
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
            (state.user, state.is_admin, state.read_only) = (welcome.user, welcome.is_admin, welcome.read_only);
            state.usage = welcome.usage;
            if welcome.applied.is_none() {
                state.numbers = 0..0;
            }
            state.queue.rewind(welcome.applied.unwrap_or(state.queue.applied));
            if !welcome.keeps_locks {
                for (node, _) in std::mem::take(&mut state.locks).of(()) {
                    state.open.entry(node).and_modify(|file| file.is_spoilt = true);
                }
            }
            let held = state.open.iter().filter(|(_, file)| file.held != Holding::Closed).map(|(node, _)| *node);
            state
                .link
                .frames
                .push_back(ToServer::Reclaim { open: held.collect(), locks: state.locks.of(()).collect() });
            state.link.ping(self.env.uptime());
            state.link.frames.extend(state.link.is_leaving.then_some(ToServer::Goodbye));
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
        decode(frame).map(|message| self.update(|state| state.hear(message))).is_some()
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
        let message = link.frames.pop_front().or_else(|| link.hints.pop_front()).unwrap_or_else(|| queue.take_frame());
        drop(state);
        Some(encode(&message))
    }

    pub fn tick(&self) {
        let now = self.env.uptime();
        self.update(|state| {
            state.queue.tick(now);
            state.parked.retry(&mut state.queue, now);
            state.link.recalls.tick(now);
            state.contended.tick(now);
            if now >= state.link.leases_end && !std::mem::replace(&mut state.link.has_lapsed, true) {
                state.invalidate(None);
            }
            if state.link.is_up && now >= state.link.pinged_at + PING_EVERY {
                state.link.ping(now);
            }
            let is_habit = state.habit.since.is_some_and(|since| state.queue.last < since + 16 * HABIT.0 as u64);
            let patience = if is_habit { HABIT.1 } else { YIELD_AFTER };
            if state.wrote_at.is_some_and(|at| now >= at + patience) && state.link.groups.is_empty() {
                let owned = state.cache.nodes.iter().filter(|(_, node)| node.is_exclusive);
                let folders = owned.filter(|(_, node)| !node.entries.is_empty()).map(|(node, _)| *node);
                let yielded = Some(folders.take(HABIT.0 + 1).collect::<Vec<_>>()).filter(|few| few.len() <= HABIT.0);
                state.habit = Habit { yielded: yielded.unwrap_or_default(), since: None };
                state.release(None, true);
                state.floor = state.tell(Change::Yield);
            }
        });
    }
}
