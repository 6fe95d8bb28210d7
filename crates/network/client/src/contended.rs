//! What is remembered of folders that other clients keep taking.

use std::time::Duration;

use annal_fs::NodeId;
use foldhash::HashMap;

use crate::cache::Entries;

/// A folder that has not been wanted for this long is no longer contended.
const FORGET_AFTER: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Contended(pub HashMap<NodeId, Folder>);

pub(crate) struct Folder {
    pub lost_at: Duration,
    pub size: u64,
    /// The server's count of changed names then.
    pub names_changed: u64,
    /// All its entries, as they were then or later.
    pub listing: Option<Entries>,
    pub turn: Option<Turn>,
}

pub(crate) struct Turn {
    pub began: Duration,
    pub first_change: Option<Duration>,
}

impl Contended {
    pub fn tick(&mut self, now: Duration) {
        self.0
            .retain(|_, folder| now < folder.lost_at + FORGET_AFTER);
    }
}
