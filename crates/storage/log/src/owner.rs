//! Who holds a volume.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Who a writer is, for the message that a second one gets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub host: String,
    pub pid: u32,
    /// The key that the servers of its cluster share. They agree elsewhere on who writes, so they
    /// replace each other.
    pub cluster: Option<[u8; 32]>,
}

impl fmt::Display for Owner {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let role = if self.cluster.is_some() {
            ", a server of a cluster"
        } else {
            ""
        };
        write!(
            out,
            "process {} on {}{role}",
            self.pid,
            self.host.escape_debug()
        )
    }
}
