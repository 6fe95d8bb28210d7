//! What is on its way to the server, or awaited from it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use annal_fs::NodeId;
use annal_wire::{Ending, Owner, Refusal, Step, ToServer};
use foldhash::HashSet;

use crate::blocks::BlockId;
use crate::recalls::Recalls;

#[derive(Default)]
pub(crate) struct Link {
    /// Counts connections.
    pub number: u64,
    pub is_up: bool,
    pub is_leaving: bool,
    pub refusal: Option<Refusal>,
    /// By the clock that runs during sleep.
    pub leases_end: Duration,
    pub has_lapsed: bool,
    pub pinged_at: Duration,
    /// The shortest on this connection.
    pub round_trip: Duration,
    pub round_trips: u64,
    pub frames: VecDeque<ToServer>,
    /// They go after the frames.
    pub hints: VecDeque<ToServer>,
    pub last_tag: u64,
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
    pub yielded: Vec<NodeId>,
    /// The number of the change at which one of those was wanted again.
    pub since: Option<u64>,
}

impl Habit {
    pub fn note_wanted(&mut self, node: NodeId, last_change: u64) {
        self.since = self
            .since
            .or(self.yielded.contains(&node).then_some(last_change));
    }
}

impl Link {
    pub fn send_group(
        &mut self,
        owner: Option<Owner>,
        steps: Vec<Step>,
        blocks: Vec<BlockId>,
        is_hint: bool,
    ) -> u64 {
        self.last_tag += 1;
        self.fetching.extend(&blocks);
        self.groups.insert(self.last_tag, blocks);
        if is_hint {
            &mut self.hints
        } else {
            &mut self.frames
        }
        .push_back(ToServer::Group {
            tag: self.last_tag,
            owner,
            steps,
        });
        self.last_tag
    }

    pub fn ping(&mut self, now: Duration) {
        self.pinged_at = now;
        self.frames
            .push_back(ToServer::Ping(now.as_micros() as u64));
    }

    pub fn end(&mut self) {
        self.is_up = false;
        self.frames = VecDeque::new();
        self.hints = VecDeque::new();
        (self.groups, self.fetching, self.awaited) = Default::default();
    }
}
