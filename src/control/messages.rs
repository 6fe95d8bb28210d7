//! What commands ask, and what they are told.

use std::path::PathBuf;

use annal_volume::{Report, Status, VersionInfo};
use serde::{Deserialize, Serialize};

use super::path_bytes;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Hello,
    Unmount {
        #[serde(with = "path_bytes")]
        point: PathBuf,
    },
    /// About the volume as it is seen through a mount, or with none, from its root.
    Ask {
        through: Option<MountPoint>,
        query: Query,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MountPoint(#[serde(with = "path_bytes")] pub PathBuf);

/// What works the same whether or not the volume is mounted. Paths start at the volume's root.
#[derive(Serialize, Deserialize)]
pub enum Query {
    Status,
    Versions { path: Vec<u8> },
    Check { repair: bool },
}

impl Query {
    /// Whether an unmounted volume must be opened for writing.
    pub fn writes(&self) -> bool {
        matches!(self, Self::Check { repair: true })
    }

    pub fn needs_admin(&self) -> bool {
        matches!(self, Self::Check { .. })
    }
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Progress { done: u64, total: u64 },
    Daemon { pid: u32, mounts: Vec<MountPoint> },
    Status(Status),
    Version(VersionInfo),
    Report(Report),
}
