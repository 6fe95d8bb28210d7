//! Commands for the trash and the alarm.

use annal_volume::{Alarm, DecoyInfo, RuinedFile, TrashInfo};
use serde::{Deserialize, Serialize};

use super::Proof;
use crate::{Audit, Command, Concern, Needs, Permission, Reply, Viewer};

/// Oldest first.
#[derive(Serialize, Deserialize)]
pub struct ListTrash;

impl Command for ListTrash {
    type Reply = TrashEntry;

    fn name(&self) -> &'static str {
        "trash list"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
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

#[derive(Serialize, Deserialize)]
pub struct TrashEntry {
    pub info: TrashInfo,
    /// The content that it keeps, before redundancy.
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct RestoreFromTrash {
    /// Without it, everything.
    pub name: Option<String>,
    pub new_name: Option<String>,
    pub proof: Proof,
}

impl Command for RestoreFromTrash {
    type Reply = TrashInfo;

    fn name(&self) -> &'static str {
        "trash restore"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::always("")
    }
}

/// It tells of each thing that it destroys.
#[derive(Serialize, Deserialize)]
pub struct EmptyTrash {
    /// Without it, everything.
    pub name: Option<String>,
    pub proof: Proof,
}

impl Command for EmptyTrash {
    type Reply = TrashInfo;

    fn name(&self) -> &'static str {
        "trash empty"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Names)
    }

    fn audit(&self) -> Audit {
        // A name there may be a path.
        Audit::durably(if self.name.is_some() { "one name" } else { "" })
    }
}

#[derive(Serialize, Deserialize)]
pub struct ShowAlarm;

impl Command for ShowAlarm {
    type Reply = AlarmReply;

    fn name(&self) -> &'static str {
        "alarm"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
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

#[derive(Serialize, Deserialize)]
pub enum AlarmReply {
    /// It comes first, if it is up.
    Alarm(Alarm),
    Ruined(RuinedFile),
    Decoy(DecoyInfo),
}

impl Reply for AlarmReply {
    fn shown_to(self, viewer: &Viewer) -> Option<Self> {
        viewer.if_at_root(self)
    }

    fn user(&self) -> Option<u32> {
        match self {
            Self::Alarm(alarm) => Some(alarm.user),
            Self::Ruined(_) | Self::Decoy(_) => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct ClearAlarm {
    pub proof: Proof,
}

impl Command for ClearAlarm {
    type Reply = ();

    fn name(&self) -> &'static str {
        "alarm"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::durably("--clear")
    }
}

#[derive(Serialize, Deserialize)]
pub struct SetDecoy {
    pub path: Vec<u8>,
    pub is_decoy: bool,
}

impl Command for SetDecoy {
    type Reply = ();

    fn name(&self) -> &'static str {
        "alarm"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Content)
    }

    fn audit(&self) -> Audit {
        let detail = if self.is_decoy {
            "--decoy"
        } else {
            "--decoy --remove"
        };
        Audit::Durably {
            detail: detail.into(),
            about: Some(self.path.clone()),
        }
    }
}
