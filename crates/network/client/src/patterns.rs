//! How files and folders have lately been used.

use std::time::Duration;

use annal_fs::NodeId;

/// A pause this long ends a pattern.
const PAUSE: Duration = Duration::from_secs(2);

/// Something that has been happening without a pause.
#[derive(Default)]
pub(crate) struct Streak {
    pub amount: u64,
    pub last: Duration,
}

impl Streak {
    pub fn add(&mut self, amount: u64, now: Duration) -> u64 {
        self.amount = amount
            + if now < self.last + PAUSE {
                self.amount
            } else {
                0
            };
        self.last = now;
        self.amount
    }
}

#[derive(Default)]
pub(crate) struct Walk {
    pub folders: Streak,
    pub recent_folders: [Option<NodeId>; 4],
    pub read_bytes: Streak,
    pub last_file: Option<NodeId>,
    /// Fetched, or at least looked for, and not yet read.
    pub ahead_bytes: u64,
    pub claims: Streak,
}

/// How one open file is being read.
#[derive(Default)]
pub(crate) struct Ahead {
    pub next_block: u64,
    pub run_blocks: u64,
    pub asked_to_block: u64,
}
