//! Commands for users, groups, their quotas and the audit.

use annal_volume::{AuditEntry, GroupInfo, TeamChange, UserInfo};
use serde::{Deserialize, Serialize};

use crate::{Audit, Command, Concern, Needs, Permission};

#[derive(Serialize, Deserialize)]
pub struct ListUsers;

impl Command for ListUsers {
    type Reply = UserInfo;

    fn name(&self) -> &'static str {
        "user"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Member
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
pub struct ListGroups;

impl Command for ListGroups {
    type Reply = GroupInfo;

    fn name(&self) -> &'static str {
        "group"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Member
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
pub struct ChangeTeam(pub TeamChange);

impl Command for ChangeTeam {
    type Reply = ();

    fn name(&self) -> &'static str {
        match self.0 {
            TeamChange::AddUser { .. } | TeamChange::RemoveUser(_) => "user",
            TeamChange::AddToGroup { .. } | TeamChange::RemoveFromGroup { .. } => "group",
            TeamChange::SetQuota { .. } => "quota",
        }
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
        Audit::IfItFails
    }
}

#[derive(Serialize, Deserialize)]
pub struct ShowUserQuota {
    pub user: String,
}

impl Command for ShowUserQuota {
    type Reply = UserQuota;

    fn name(&self) -> &'static str {
        "quota"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::MemberNamed(&self.user)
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
pub struct UserQuota {
    pub quota_bytes: Option<u64>,
    pub used_bytes: u64,
}

/// Newest first.
#[derive(Serialize, Deserialize)]
pub struct ListAudit {
    pub user: Option<String>,
    pub since: Option<String>,
    pub limit: Option<u64>,
}

impl Command for ListAudit {
    type Reply = AuditEntry;

    fn name(&self) -> &'static str {
        "audit"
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
