//! Commands for access rules and tokens.

use annal_fs::Rights;
use annal_volume::{Explanation, RuleInfo, ShareInfo, ShareOrder};
use serde::{Deserialize, Serialize};

use crate::{Audit, Command, Concern, Needs, Permission, Reply, Viewer};

#[derive(Serialize, Deserialize)]
pub struct SetRule {
    pub path: Vec<u8>,
    pub who: String,
    /// With none, the rule is removed.
    pub rights: Option<Rights>,
    pub is_ceiling: bool,
}

impl Command for SetRule {
    type Reply = ();

    fn name(&self) -> &'static str {
        "acl"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Member
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::IfItFails
    }
}

/// Those on a path and on the folders above it.
#[derive(Serialize, Deserialize)]
pub struct ListRules {
    pub path: Vec<u8>,
}

impl Command for ListRules {
    type Reply = RuleInfo;

    fn name(&self) -> &'static str {
        "acl"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Member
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
pub struct ExplainRights {
    pub path: Vec<u8>,
    pub user: String,
}

impl Command for ExplainRights {
    type Reply = Explanation;

    fn name(&self) -> &'static str {
        "acl"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Member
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
pub struct IssueToken {
    pub path: Vec<u8>,
    pub order: ShareOrder,
}

impl Command for IssueToken {
    type Reply = IssuedToken;

    fn name(&self) -> &'static str {
        "share"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Member
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::IfItFails
    }
}

#[derive(Serialize, Deserialize)]
pub struct IssuedToken {
    pub id: u32,
    pub token: String,
}

/// A token for a link to a folder as it is now. The holder of a token may ask too, and gets one that
/// opens no more than theirs and ends with it.
#[derive(Serialize, Deserialize)]
pub struct IssueLink {
    pub path: Vec<u8>,
    pub may_write: bool,
    pub lasts: std::time::Duration,
}

impl Command for IssueLink {
    type Reply = IssuedToken;

    fn name(&self) -> &'static str {
        "share"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::MemberOrToken
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::IfItFails
    }
}

impl Reply for IssuedToken {
    fn shown_to(self, _: &Viewer) -> Option<Self> {
        Some(self)
    }

    fn user(&self) -> Option<u32> {
        None
    }
}

#[derive(Serialize, Deserialize)]
pub struct ListShares;

impl Command for ListShares {
    type Reply = ShareInfo;

    fn name(&self) -> &'static str {
        "share"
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
pub struct RevokeShare {
    /// Its number or its token.
    pub which: String,
}

impl Command for RevokeShare {
    type Reply = ();

    fn name(&self) -> &'static str {
        "share"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Member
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

/// Makes a user who has rights on a folder, and no key yet.
#[derive(Serialize, Deserialize)]
pub struct Invite {
    pub path: Vec<u8>,
    pub name: String,
    pub may_write: bool,
    pub lasts: std::time::Duration,
}

impl Command for Invite {
    type Reply = Invited;

    fn name(&self) -> &'static str {
        "invite"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::IfItFails
    }
}

/// The secret by which they join.
#[derive(Serialize, Deserialize)]
pub struct Invited(pub [u8; 16]);
