//! Commands for snapshots and branches.

use super::Proof;
use std::time::Duration;

use annal_volume::{BranchInfo, SnapshotInfo};
use serde::{Deserialize, Serialize};

use crate::{Audit, Command, Concern, Needs, Permission};

/// Oldest first.
#[derive(Serialize, Deserialize)]
pub struct ListSnapshots;

impl Command for ListSnapshots {
    type Reply = SnapshotInfo;

    fn name(&self) -> &'static str {
        "snapshot list"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::WholeVolume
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
pub struct CreateSnapshot {
    pub name: String,
}

impl Command for CreateSnapshot {
    type Reply = ();

    fn name(&self) -> &'static str {
        "snapshot create"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::MemberAtRoot
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Content)
    }

    fn audit(&self) -> Audit {
        Audit::always(&self.name)
    }
}

#[derive(Serialize, Deserialize)]
pub struct DeleteSnapshot {
    pub name: String,
    pub proof: Proof,
}

impl Command for DeleteSnapshot {
    type Reply = ();

    fn name(&self) -> &'static str {
        "snapshot delete"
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
        Audit::durably(&self.name)
    }
}

/// Oldest first.
#[derive(Serialize, Deserialize)]
pub struct ListBranches {
    /// It takes a look at each.
    pub counts_changes: bool,
}

impl Command for ListBranches {
    type Reply = BranchInfo;

    fn name(&self) -> &'static str {
        "branch list"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::WholeVolume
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
pub struct CreateBranch {
    pub name: String,
    /// A moment. Without it, the present of the branch that is asked.
    pub from: Option<String>,
    pub lasts: Option<Duration>,
}

impl Command for CreateBranch {
    type Reply = ();

    fn name(&self) -> &'static str {
        "branch create"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::MemberAtRoot
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Content)
    }

    fn audit(&self) -> Audit {
        Audit::always(&self.name)
    }
}

#[derive(Serialize, Deserialize)]
pub struct DeleteBranch {
    pub name: String,
    pub proof: Proof,
}

impl Command for DeleteBranch {
    type Reply = ();

    fn name(&self) -> &'static str {
        "branch delete"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::OwnerOfBranch(&self.name)
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::durably(&self.name)
    }
}
