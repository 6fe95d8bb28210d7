//! When a recall is answered.
//!
//! A lease that was asked for is used before it is given back, or two clients could pass it to and fro for ever. One
//! system call is several calls here, so some leases are also kept for a moment. That only saves round trips: each call
//! gets all that it needs in one answer.

use std::time::Duration;

use annal_fs::NodeId;
use annal_wire::Change;
use foldhash::HashMap;

use crate::state::State;

/// However its nodes are kept, a recall waits no longer than this for them.
const MAX_DELAY: Duration = Duration::from_millis(250);

pub(crate) struct Recall {
    pub id: u64,
    pub nodes: Option<Vec<NodeId>>,
    pub stays_shared: bool,
    pub names_changed: u64,
}

struct Waiting {
    recall: Recall,
    arrived: Duration,
    /// The groups that had been answered when it arrived, and whose callers had not yet run.
    unused_answers: Vec<u64>,
}

#[derive(Default)]
pub(crate) struct Recalls {
    waiting: Vec<Waiting>,
    kept_until: HashMap<NodeId, Duration>,
}

impl Recalls {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn keep(&mut self, node: NodeId, until: Duration) {
        self.kept_until.insert(node, until);
    }

    pub fn let_go(&mut self, node: NodeId) {
        self.kept_until.remove(&node);
    }

    pub fn tick(&mut self, now: Duration) {
        self.kept_until.retain(|_, until| now < *until);
    }

    fn due_at(&self, waiting: &Waiting) -> Duration {
        let until = match &waiting.recall.nodes {
            Some(nodes) => nodes.iter().filter_map(|node| self.kept_until.get(node)).max(),
            None => self.kept_until.values().max(),
        };
        until.map_or(Duration::ZERO, |until| (*until).min(waiting.arrived + MAX_DELAY))
    }

    /// How long it is until the clock makes the next one due.
    pub fn time_to_next(&self, now: Duration) -> Option<Duration> {
        self.waiting.iter().map(|waiting| self.due_at(waiting)).filter(|due| *due > now).min().map(|due| due - now)
    }
}

impl State {
    pub fn note_recall(&mut self, recall: Recall) {
        // It was sent before the server knew that every lease had been given up, so it is about none that counts.
        if self.queue.applied < self.floor && self.cache.nodes.is_empty() {
            return self.answer(recall);
        }
        let answered = self.link.awaited.iter().filter(|(_, ending)| ending.is_some());
        let unused_answers = answered.map(|(tag, _)| *tag).collect();
        self.link.recalls.waiting.push(Waiting { recall, arrived: self.env.uptime(), unused_answers });
        self.answer_recalls();
    }

    /// Answers those that are due, and without a connection all.
    pub fn answer_recalls(&mut self) {
        if self.link.recalls.is_empty() {
            return;
        }
        let now = self.env.uptime();
        for waiting in std::mem::take(&mut self.link.recalls.waiting) {
            let is_unused = waiting.unused_answers.iter().any(|tag| self.link.awaited.contains_key(tag));
            if self.link.is_up && (is_unused || now < self.link.recalls.due_at(&waiting)) {
                self.link.recalls.waiting.push(waiting);
            } else {
                self.answer(waiting.recall);
            }
        }
    }

    fn answer(&mut self, Recall { id, nodes, stays_shared, names_changed }: Recall) {
        self.habit = Default::default();
        for node in nodes.iter().flatten() {
            self.end_turn(*node, stays_shared, names_changed);
        }
        self.release(nodes.as_deref(), stays_shared);
        let number = self.tell(Change::Return(id));
        if nodes.is_none() && !stays_shared {
            self.floor = number;
        }
    }
}
