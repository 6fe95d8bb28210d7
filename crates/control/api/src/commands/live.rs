//! Commands whose answers go on until nobody listens.

use std::time::Duration;

use annal_volume::{FolderChange, Operation};
use serde::{Deserialize, Serialize};

use crate::{Audit, Command, Concern, Needs, Permission, Reply, Viewer};

/// The changes below a path, in order.
#[derive(Serialize, Deserialize)]
pub struct Watch {
    pub path: Vec<u8>,
    /// Where to go on.
    pub cursor: Option<String>,
    /// Without a cursor, whether to tell of all that is there first.
    pub existing: bool,
}

impl Command for Watch {
    type Reply = WatchReply;

    fn name(&self) -> &'static str {
        "watch"
    }

    fn permission(&self) -> Permission<'_> {
        if self.cursor.is_some() {
            Permission::AnyoneWithPast
        } else {
            Permission::Anyone
        }
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}

#[derive(Serialize, Deserialize)]
pub enum WatchReply {
    /// A change, whose paths start at what is watched, and the cursor after it.
    Event(FolderChange, String),
    /// The cursor that it has come to, though it had nothing to tell.
    Reached(String),
    /// All that there is for now has been told. It also finds out whether anyone is still
    /// listening.
    Pause,
}

impl Reply for WatchReply {
    fn shown_to(self, _: &Viewer) -> Option<Self> {
        Some(self)
    }

    fn user(&self) -> Option<u32> {
        match self {
            Self::Event(change, _) => Some(change.user),
            Self::Reached(_) | Self::Pause => None,
        }
    }
}

/// Each operation on the volume.
#[derive(Serialize, Deserialize)]
pub struct Trace;

impl Command for Trace {
    type Reply = Sample<Operation>;

    fn name(&self) -> &'static str {
        "trace"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AnyUser
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}

/// After each period: the load of each user, then of the busiest files, and then how many
/// operations were missed.
#[derive(Serialize, Deserialize)]
pub struct Top {
    pub period: Duration,
}

impl Command for Top {
    type Reply = Sample<Load>;

    fn name(&self) -> &'static str {
        "trace"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AnyUser
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}

/// What one user has done to one file in a period, or without a path to all.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Load {
    pub user: u32,
    pub program: Option<std::sync::Arc<str>>,
    pub path: Option<Vec<u8>>,
    pub operations: u64,
    pub errors: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub working: Duration,
    pub waiting: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum Sample<T> {
    Taken(T),
    /// How many operations came too fast to be recorded.
    Missed(u64),
    /// All that there is for now has been told. It also finds out whether anyone is still
    /// listening.
    Pause,
}

impl Reply for Sample<Operation> {
    fn shown_to(self, viewer: &Viewer) -> Option<Self> {
        viewer.if_at_root(self)
    }

    fn user(&self) -> Option<u32> {
        match self {
            Self::Taken(operation) => Some(operation.user),
            Self::Missed(_) | Self::Pause => None,
        }
    }
}

impl Reply for Sample<Load> {
    fn shown_to(self, viewer: &Viewer) -> Option<Self> {
        viewer.if_at_root(self)
    }

    fn user(&self) -> Option<u32> {
        match self {
            Self::Taken(load) => Some(load.user),
            Self::Missed(_) | Self::Pause => None,
        }
    }
}
