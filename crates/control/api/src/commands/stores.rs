//! Commands for the health, stores and keys of a volume.

use annal_log::{Stretched, Stretching};
use annal_volume::Outlook;
use annal_volume::{Report, Status};
use serde::{Deserialize, Serialize};

use crate::{Audit, Command, Concern, DaemonInfo, Needs, Permission, Reply, Viewer};

#[derive(Serialize, Deserialize)]
pub struct ShowStatus;

impl Command for ShowStatus {
    type Reply = StatusReply;

    fn name(&self) -> &'static str {
        "status"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Anyone
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Stores)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}

#[derive(Serialize, Deserialize)]
pub enum StatusReply {
    Daemon(DaemonInfo),
    /// From the daemon of a remote mount: its URL, and how it is doing.
    Link(String, annal_client::Report),
    /// From the same.
    Pins(annal_offline::PinsReport),
    /// Between a pinned folder and the volume.
    Conflict(annal_volume::ConflictInfo),
    /// The users who have a served volume mounted.
    Clients(Vec<String>),
    Outlook(Outlook),
    Volume(Status),
}

impl Reply for StatusReply {
    fn shown_to(self, viewer: &Viewer) -> Option<Self> {
        match self {
            Self::Daemon(_) | Self::Link(..) | Self::Pins(_) => None,
            Self::Conflict(_) => viewer.is_user.then_some(self),
            Self::Clients(_) => viewer.is_user.then_some(self),
            Self::Outlook(mut outlook) => {
                if let Some(alarm) = outlook.alarm.as_mut().filter(|_| !viewer.is_admin) {
                    alarm.program = None;
                    alarm.user = 0;
                }
                viewer.is_user.then_some(Self::Outlook(outlook))
            }
            Self::Volume(status) => status.shown_to(viewer).map(Self::Volume),
        }
    }

    fn user(&self) -> Option<u32> {
        match self {
            Self::Conflict(conflict) => Some(conflict.user),
            _ => None,
        }
    }
}

/// Reads and verifies everything.
#[derive(Serialize, Deserialize)]
pub struct Check {
    pub repair: bool,
    pub sample: annal_volume::Sample,
}

impl Command for Check {
    type Reply = Report;

    fn name(&self) -> &'static str {
        "check"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs {
            writes: self.repair,
            concern: Concern::Stores,
        }
    }

    fn audit(&self) -> Audit {
        if self.repair {
            Audit::always("--repair")
        } else {
            Audit::Never
        }
    }
}

/// Returns once the data is spread.
#[derive(Serialize, Deserialize)]
pub struct ChangeStores {
    pub order: StoreOrder,
    pub proof: Proof,
}

impl Command for ChangeStores {
    type Reply = Status;

    fn name(&self) -> &'static str {
        "store"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Stores)
    }

    fn audit(&self) -> Audit {
        Audit::always(match &self.order {
            StoreOrder::Add { location, .. } => format!("add {location}"),
            StoreOrder::AddCopy {
                location,
                lock: None,
            } => format!("add --copy {location}"),
            StoreOrder::AddCopy {
                location,
                lock: Some(span),
            } => format!("add --copy --lock {}s {location}", span.as_secs()),
            StoreOrder::Remove { location, .. } => format!("remove {location}"),
            StoreOrder::Replace { old, new } => format!("replace {old} {new}"),
            StoreOrder::Need(need) => format!("need {need}"),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub enum StoreOrder {
    Add {
        location: String,
        need: Option<usize>,
    },
    AddCopy {
        location: String,
        lock: Option<std::time::Duration>,
    },
    Remove {
        location: String,
        need: Option<usize>,
    },
    Replace {
        old: String,
        new: String,
    },
    Need(usize),
}

impl StoreOrder {
    pub fn new_location(&self) -> Option<&str> {
        match self {
            Self::Add { location, .. }
            | Self::AddCopy { location, .. }
            | Self::Replace { new: location, .. } => Some(location),
            Self::Remove { .. } | Self::Need(_) => None,
        }
    }
}

/// That the caller has a passphrase of the volume. One who has just opened the volume with it needs
/// none. Without it, what a command takes from history goes in the trash.
pub type Proof = Option<Stretched>;

/// The steps to a [`Proof`]: how to stretch a passphrase, and whether that opens a slot.
#[derive(Serialize, Deserialize)]
pub struct TryKey(pub Proof);

impl Command for TryKey {
    type Reply = KeyTried;

    fn name(&self) -> &'static str {
        "key"
    }

    /// Only an admin is told anything. It is the command that follows which refuses the others.
    fn permission(&self) -> Permission<'_> {
        Permission::Anyone
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Stores)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct KeyTried {
    pub stretchings: Vec<Stretching>,
    pub opens: bool,
}

impl Reply for KeyTried {
    fn shown_to(self, viewer: &Viewer) -> Option<Self> {
        Some(if viewer.is_admin {
            self
        } else {
            Self::default()
        })
    }

    fn user(&self) -> Option<u32> {
        None
    }
}

#[derive(Serialize, Deserialize)]
pub struct ManageKeys {
    /// Being at a mounted volume's keyboard must not be enough to take it over.
    pub proof: Proof,
    pub order: KeyOrder,
}

impl Command for ManageKeys {
    type Reply = KeysReply;

    fn name(&self) -> &'static str {
        "key"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs {
            writes: !matches!(self.order, KeyOrder::List),
            concern: Concern::Stores,
        }
    }

    fn audit(&self) -> Audit {
        match &self.order {
            KeyOrder::List => Audit::Never,
            KeyOrder::Add { name, .. } => Audit::always(format!("add {name}")),
            KeyOrder::Change { name, .. } => {
                Audit::always(format!("change {}", name.as_deref().unwrap_or_default()))
            }
            KeyOrder::Remove(name) => Audit::always(format!("remove {name}")),
            KeyOrder::Recovery(_) => Audit::always("recovery"),
            KeyOrder::Destroy => Audit::always("destroy"),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum KeyOrder {
    List,
    Add {
        name: String,
        new: Stretched,
    },
    Change {
        name: Option<String>,
        new: Stretched,
    },
    Remove(String),
    Recovery(Stretched),
    Destroy,
}

#[derive(Serialize, Deserialize)]
pub enum KeysReply {
    Slots {
        names: Vec<String>,
        generation: usize,
    },
    /// A store that a change of keys did not reach.
    KeepsOldKeys(String),
    /// A copy that keeps the old ones until its lock ends.
    Locked(String),
}

/// The key slot of the recovery code.
pub const RECOVERY_SLOT: &str = "recovery";
