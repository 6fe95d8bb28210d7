//! When a recall is answered.
//!
//! A lease that was asked for is used before it is given back, or two clients could pass it to and
//! fro for ever. One system call is several calls here, so some leases are also kept for a moment.
//! That only saves round trips: each call gets all that it needs in one answer.

use std::time::Duration;

use annal_fs::NodeId;
use foldhash::HashMap;

/// However its nodes are kept, a recall waits no longer than this for them.
const MAX_DELAY: Duration = Duration::from_millis(250);

pub(crate) struct Recall {
    pub id: u64,
    pub nodes: Option<Vec<NodeId>>,
    pub stays_shared: bool,
    pub names_changed: u64,
}

pub(crate) struct Waiting {
    pub recall: Recall,
    pub arrived: Duration,
    /// The groups that had been answered when it arrived, and whose callers had not yet run.
    pub unused_answers: Vec<u64>,
}

#[derive(Default)]
pub(crate) struct Recalls {
    pub waiting: Vec<Waiting>,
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

    pub fn due_at(&self, waiting: &Waiting) -> Duration {
        let until = match &waiting.recall.nodes {
            Some(nodes) => nodes
                .iter()
                .filter_map(|node| self.kept_until.get(node))
                .max(),
            None => self.kept_until.values().max(),
        };
        until.map_or(Duration::ZERO, |until| {
            (*until).min(waiting.arrived + MAX_DELAY)
        })
    }

    /// How long it is until the clock makes the next one due.
    pub fn time_to_next(&self, now: Duration) -> Option<Duration> {
        self.waiting
            .iter()
            .map(|waiting| self.due_at(waiting))
            .filter(|due| *due > now)
            .min()
            .map(|due| due - now)
    }
}
