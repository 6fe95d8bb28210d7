//! What commands ask, and what they are told.

use std::path::PathBuf;

use annal_volume::{Report, Status, VersionInfo};
use serde::{Deserialize, Serialize};

use super::path_bytes;
use crate::passphrase::Passphrase;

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
    Stores(StoreOrder),
    Keys { passphrase: Passphrase, order: KeyOrder },
}

#[derive(Serialize, Deserialize)]
pub enum StoreOrder {
    Add { location: String, need: Option<usize> },
    AddCopy(String),
    Remove { location: String, need: Option<usize> },
    Replace { old: String, new: String },
    Need(usize),
}

impl StoreOrder {
    pub fn new_location(&self) -> Option<&str> {
        match self {
            Self::Add { location, .. } | Self::AddCopy(location) | Self::Replace { new: location, .. } => {
                Some(location)
            }
            Self::Remove { .. } | Self::Need(_) => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum KeyOrder {
    List,
    Add { name: String, new: Passphrase },
    Change { name: Option<String>, new: Passphrase },
    Remove(String),
    Recovery(Passphrase),
    Destroy,
}

impl Query {
    /// Whether an unmounted volume must be opened for writing.
    pub fn writes(&self) -> bool {
        !matches!(
            self,
            Self::Status
                | Self::Versions { .. }
                | Self::Check { repair: false }
                | Self::Keys { order: KeyOrder::List, .. }
        )
    }

    pub fn needs_admin(&self) -> bool {
        !matches!(self, Self::Status | Self::Versions { .. })
    }
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Progress {
        done: u64,
        total: u64,
    },
    Daemon {
        pid: u32,
        mounts: Vec<MountPoint>,
    },
    Status(Status),
    Version(VersionInfo),
    Report(Report),
    Slots {
        names: Vec<String>,
        generation: usize,
    },
    /// A store that a change of keys did not reach.
    KeepsOldKeys(String),
}
