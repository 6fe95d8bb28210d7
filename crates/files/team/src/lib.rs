//! Users and groups, their rules, tokens and quotas, their sessions, and the account of what they
//! did.
//!
//! Who belongs to the team is one row, kept in memory. A row for each user was rejected: every
//! request needs a user's groups, and a volume has at most some thousands.

mod audit;
mod invitations;
mod quota;
mod rules;
mod sessions;
mod shares;
mod unsent;

use std::sync::Arc;

use annal_branch::Branches;
use annal_env::WallNanos;
use annal_env::sync::Mutex;
use annal_fs::Caller;
use annal_history::Namespace;
use annal_rows::{Database, Group, Result, Roster, User, declined};
use serde::{Deserialize, Serialize};

pub use audit::{AuditEntry, AuditResult, AuditSubject};
pub use rules::{Explanation, RuleInfo};
pub use shares::{ShareInfo, ShareOrder};

pub struct Team {
    db: Arc<Database>,
    /// `None` in a follower.
    branches: Option<Arc<Branches>>,
    usage: Mutex<quota::UsageByOwner>,
}

/// What the team's commands do through one mount.
pub struct Sharing<'a> {
    pub team: &'a Team,
    pub names: &'a Namespace,
}

/// Who a client is, for as long as the team stays as it is.
#[derive(Clone)]
pub struct Principal {
    pub caller: Caller,
    /// Who is named in the history.
    pub author: u32,
    pub name: String,
    /// Whether it is a user, and neither a stranger nor the holder of a token.
    pub is_user: bool,
    /// For a token: when it ends, and the branch that it was issued on.
    pub share: Option<(WallNanos, String)>,
    roster: Arc<Roster>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TeamChange {
    AddUser {
        name: String,
        key: [u8; 32],
        is_admin: bool,
    },
    RemoveUser(String),
    AddToGroup {
        group: String,
        members: Vec<String>,
    },
    /// With no members, the group itself.
    RemoveFromGroup {
        group: String,
        members: Vec<String>,
    },
    SetQuota {
        user: String,
        bytes: Option<u64>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UserInfo {
    pub name: String,
    pub key: [u8; 32],
    pub is_admin: bool,
    pub quota_bytes: Option<u64>,
    /// Directly or through other groups.
    pub groups: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupInfo {
    pub name: String,
    pub members: Vec<String>,
}

/// Returns what to call it in the audit.
fn apply(roster: &mut Roster, change: &TeamChange) -> Result<String> {
    Ok(match change {
        TeamChange::AddUser {
            name,
            key,
            is_admin,
        } => {
            let holder = roster
                .users
                .iter()
                .find(|(_, user)| user.key == *key)
                .map(|(id, _)| *id);
            let id = match holder {
                Some(id) if roster.find(name) == Some(id) => id,
                Some(id) => {
                    let cause = format!("that key is already {}'s", roster.names[&id]);
                    return Err(declined(
                        cause,
                        "each user needs a key of their own, from `annal identity`",
                    ));
                }
                None => roster.add_name(name)?,
            };
            let quota_bytes = roster.users.get(&id).and_then(|user| user.quota_bytes);
            roster.users.insert(
                id,
                User {
                    key: *key,
                    is_admin: *is_admin,
                    quota_bytes,
                },
            );
            format!("user add {name}{}", if *is_admin { " --admin" } else { "" })
        }
        TeamChange::RemoveUser(name) => {
            roster.remove(roster.require_user(name)?);
            format!("user remove {name}")
        }
        TeamChange::AddToGroup { group, members } => {
            let id = roster
                .require_group(group)
                .or_else(|_| roster.add_name(group))?;
            roster.groups.entry(id).or_default();
            let added = members
                .iter()
                .map(|name| roster.require(name))
                .collect::<Result<Group>>()?;
            roster.groups.entry(id).or_default().extend(added);
            format!("group add {group} {}", members.join(" "))
        }
        TeamChange::RemoveFromGroup { group, members } => {
            let id = roster.require_group(group)?;
            for name in members {
                let member = roster.require(name)?;
                if !roster.groups.entry(id).or_default().remove(&member) {
                    let cause = format!("{name} is not itself a member of {group}");
                    return Err(declined(cause, "`annal group list` shows the members"));
                }
            }
            if members.is_empty() {
                roster.remove(id);
            }
            format!("group remove {group} {}", members.join(" "))
        }
        TeamChange::SetQuota { user, bytes } => {
            roster
                .users
                .entry(roster.require_user(user)?)
                .and_modify(|user| user.quota_bytes = *bytes);
            format!(
                "quota --user {user} {}",
                bytes.map_or("none".into(), |bytes| bytes.to_string())
            )
        }
    })
}

impl Team {
    pub fn new(db: Arc<Database>, branches: Option<Arc<Branches>>) -> Self {
        Self {
            db,
            branches,
            usage: Mutex::default(),
        }
    }

    /// The author who stands for everyone without a name.
    pub const STRANGER: u32 = Roster::STRANGER;

    fn roster(&self) -> Arc<Roster> {
        self.db.catalog().roster.clone()
    }

    /// `edit` returns its result, and what to call it in the audit.
    fn edit_roster<T>(
        &self,
        author: u32,
        edit: impl FnOnce(&mut Roster) -> Result<(T, String)>,
    ) -> Result<T> {
        let (result, act) = self.db.edit_catalog(|catalog| {
            let mut roster = Roster::clone(&catalog.roster);
            let result = edit(&mut roster)?;
            catalog.set_roster(roster);
            Ok(result)
        })?;
        self.doubt_usage();
        self.note_act(author, &act, None);
        self.db.sync().map(|()| result)
    }

    /// Only for an admin.
    pub fn change_team(&self, caller: &Caller, change: &TeamChange) -> Result<()> {
        self.edit_roster(caller.uid, |roster| {
            apply(roster, change).map(|act| ((), act))
        })
    }

    pub fn users(&self) -> Vec<UserInfo> {
        let roster = self.roster();
        let describe = |(id, user): (&u32, &User)| UserInfo {
            name: roster.names[id].clone(),
            key: user.key,
            is_admin: user.is_admin,
            quota_bytes: user.quota_bytes,
            groups: roster
                .groups_of(*id)
                .iter()
                .map(|(group, _)| roster.names[group].clone())
                .collect(),
        };
        roster.users.iter().map(describe).collect()
    }

    pub fn groups(&self) -> Vec<GroupInfo> {
        let roster = self.roster();
        let name = |id: &u32| roster.names[id].clone();
        roster
            .groups
            .iter()
            .map(|(id, group)| GroupInfo {
                name: name(id),
                members: group.iter().map(name).collect(),
            })
            .collect()
    }

    /// The name for an author or owner who came through a server.
    pub fn name_of(&self, id: u32) -> Option<String> {
        self.roster().name_of(id)
    }

    /// Who the holder of a key is, or of a token if one is given.
    pub fn principal(&self, key: &[u8; 32], token: Option<&str>) -> Result<Principal> {
        let roster = self.roster();
        let user = roster
            .users
            .iter()
            .find(|(_, user)| user.key == *key && *key != invitations::NO_KEY)
            .map(|(id, _)| *id);
        self.principal_in(roster, user, token)
    }

    /// For someone who is taken at their word. Without a name it is a stranger.
    pub fn principal_of(&self, name: Option<&str>) -> Result<Principal> {
        let roster = self.roster();
        name.map(|name| roster.require_user(name))
            .transpose()
            .and_then(|user| self.principal_in(roster, user, None))
    }

    /// For a user of this machine who holds the volume's key.
    pub fn principal_of_keeper(&self, (uid, gid): (u32, u32), name: &str) -> Principal {
        let caller = Caller::new(uid, gid, Vec::new()).as_admin();
        Principal {
            caller,
            author: uid,
            name: name.into(),
            is_user: true,
            share: None,
            roster: self.roster(),
        }
    }

    fn principal_in(
        &self,
        roster: Arc<Roster>,
        user: Option<u32>,
        token: Option<&str>,
    ) -> Result<Principal> {
        let (guest, author, share) = match token {
            Some(token) => self
                .redeem(&roster, token)
                .map(|(guest, id, share)| (guest, id, Some(share)))?,
            None => (roster.guest(user), user.unwrap_or(Roster::STRANGER), None),
        };
        let owner = guest.user.unwrap_or(author);
        let mut caller = Caller::new(owner, owner, Vec::new());
        if guest.ignores_rules && share.is_none() {
            caller = caller.as_admin()
        } else {
            caller.guest = Some(Arc::new(guest))
        }
        let name = roster.name_of(author).unwrap_or_default();
        let is_user = user.is_some() && share.is_none();
        Ok(Principal {
            caller,
            author,
            name,
            is_user,
            share,
            roster,
        })
    }

    pub fn is_current(&self, principal: &Principal) -> bool {
        Arc::ptr_eq(&principal.roster, &self.db.catalog().roster)
            && principal
                .share
                .as_ref()
                .is_none_or(|(expires, _)| self.db.env().wall() < *expires)
    }
}
