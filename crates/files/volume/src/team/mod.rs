//! Users, groups, their rules, shares and quotas, and the account of what they did.

mod acl;
mod audit;
mod quota;
mod shares;
mod unsent;

use std::sync::Arc;

use annal_env::WallNanos;
use annal_fs::{Caller, Guest, NodeId, Rights};
use serde::{Deserialize, Serialize};

pub use acl::{Explanation, RuleInfo};
pub use audit::{AuditEntry, AuditResult, Place};
pub(crate) use quota::UsageByOwner;
pub use shares::{ShareInfo, ShareOrder};

use crate::catalog::{Group, Team, User};
use crate::error::declined;
use crate::{Result, Volume};

/// Who a client is, for as long as the team stays as it is.
#[derive(Clone)]
pub struct Standing {
    pub caller: Caller,
    /// Who is named in the history.
    pub author: u32,
    pub name: String,
    /// Whether it is a user, and neither a stranger nor the holder of a token.
    pub is_user: bool,
    /// For a token: when it ends, and the branch that it was issued on.
    pub share: Option<(WallNanos, String)>,
    team: Arc<Team>,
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

impl Team {
    /// A user, or else a stranger, under the rules alone.
    fn guest(&self, user: Option<u32>) -> Guest {
        Guest {
            user,
            groups: user.map_or(Vec::new(), |user| self.groups_of(user)),
            ignores_rules: user.and_then(|user| self.users.get(&user)).is_some_and(|user| user.is_admin),
            most: Rights::ALL,
            root: NodeId::ROOT,
            branch: None,
            sees_past: true,
            past_starts: 0,
        }
    }

    fn remove(&mut self, id: u32) {
        self.users.remove(&id);
        self.groups.remove(&id);
        self.groups.values_mut().for_each(|group| _ = group.remove(&id));
        self.shares.retain(|_, share| share.issuer != Some(id));
    }

    fn require_group(&self, name: &str) -> Result<u32> {
        let missing = || declined(format!("there is no group named {name:?}"), "`annal group list` shows the groups");
        self.find(name).filter(|id| self.groups.contains_key(id)).ok_or_else(missing)
    }

    /// Returns what to call it in the audit.
    fn apply(&mut self, change: &TeamChange) -> Result<String> {
        Ok(match change {
            TeamChange::AddUser { name, key, is_admin } => {
                let holder = self.users.iter().find(|(_, user)| user.key == *key).map(|(id, _)| *id);
                let id = match holder {
                    Some(id) if self.find(name) == Some(id) => id,
                    Some(id) => {
                        let cause = format!("that key is already {}'s", self.names[&id]);
                        return Err(declined(cause, "each user needs a key of their own, from `annal identity`"));
                    }
                    None => self.add_name(name)?,
                };
                let quota_bytes = self.users.get(&id).and_then(|user| user.quota_bytes);
                self.users.insert(id, User { key: *key, is_admin: *is_admin, quota_bytes });
                format!("user add {name}{}", if *is_admin { " --admin" } else { "" })
            }
            TeamChange::RemoveUser(name) => {
                self.remove(self.require_user(name)?);
                format!("user remove {name}")
            }
            TeamChange::AddToGroup { group, members } => {
                let id = self.require_group(group).or_else(|_| self.add_name(group))?;
                self.groups.entry(id).or_default();
                let added = members.iter().map(|name| self.require(name)).collect::<Result<Group>>()?;
                self.groups.entry(id).or_default().extend(added);
                format!("group add {group} {}", members.join(" "))
            }
            TeamChange::RemoveFromGroup { group, members } => {
                let id = self.require_group(group)?;
                for name in members {
                    let member = self.require(name)?;
                    if !self.groups.entry(id).or_default().remove(&member) {
                        let cause = format!("{name} is not itself a member of {group}");
                        return Err(declined(cause, "`annal group list` shows the members"));
                    }
                }
                if members.is_empty() {
                    self.remove(id);
                }
                format!("group remove {group} {}", members.join(" "))
            }
            TeamChange::SetQuota { user, bytes } => {
                self.users.entry(self.require_user(user)?).and_modify(|user| user.quota_bytes = *bytes);
                format!("quota --user {user} {}", bytes.map_or("none".into(), |bytes| bytes.to_string()))
            }
        })
    }
}

impl Volume {
    /// The author who stands for everyone without a name.
    pub const STRANGER: u32 = Team::STRANGER;

    fn team(&self) -> Arc<Team> {
        self.catalog.read().team.clone()
    }

    /// Whether it has ever had a user, a group or a share.
    pub fn has_team(&self) -> bool {
        self.team().count > 0
    }

    /// `edit` returns its result, and what to call it in the audit.
    fn edit_team<T>(&self, author: u32, edit: impl FnOnce(&mut Team) -> Result<(T, String)>) -> Result<T> {
        let at_rest = self.state.lock();
        let (result, act) = self.edit_catalog(|catalog| {
            let mut team = Team::clone(&catalog.team);
            edit(&mut team).inspect(|_| catalog.set_team(team))
        })?;
        drop(at_rest);
        self.doubt_usage();
        self.note_act(author, &act, None);
        self.sync().map(|()| result)
    }

    /// Only for an admin.
    pub fn change_team(&self, caller: &Caller, change: &TeamChange) -> Result<()> {
        self.edit_team(caller.uid, |team| team.apply(change).map(|act| ((), act)))
    }

    pub fn users(&self) -> Vec<UserInfo> {
        let team = self.team();
        let describe = |(id, user): (&u32, &User)| UserInfo {
            name: team.names[id].clone(),
            key: user.key,
            is_admin: user.is_admin,
            quota_bytes: user.quota_bytes,
            groups: team.groups_of(*id).iter().map(|(group, _)| team.names[group].clone()).collect(),
        };
        team.users.iter().map(describe).collect()
    }

    pub fn groups(&self) -> Vec<GroupInfo> {
        let team = self.team();
        let name = |id: &u32| team.names[id].clone();
        team.groups
            .iter()
            .map(|(id, group)| GroupInfo { name: name(id), members: group.iter().map(name).collect() })
            .collect()
    }

    /// The name for an author or owner who came through a server.
    pub fn name_of(&self, id: u32) -> Option<String> {
        self.team().name_of(id)
    }

    /// Who the holder of a key is, or of a token if one is given.
    pub fn standing(&self, key: &[u8; 32], token: Option<&str>) -> Result<Standing> {
        let team = self.team();
        let user = team.users.iter().find(|(_, user)| user.key == *key).map(|(id, _)| *id);
        self.standing_in(team, user, token)
    }

    /// For someone who is taken at their word. Without a name it is a stranger.
    pub fn standing_of(&self, name: Option<&str>) -> Result<Standing> {
        let team = self.team();
        name.map(|name| team.require_user(name)).transpose().and_then(|user| self.standing_in(team, user, None))
    }

    /// For a user of this machine who holds the volume's key.
    pub fn standing_of_keeper(&self, (uid, gid): (u32, u32), name: &str) -> Standing {
        let caller = Caller::new(uid, gid, Vec::new()).as_admin();
        Standing { caller, author: uid, name: name.into(), is_user: true, share: None, team: self.team() }
    }

    fn standing_in(&self, team: Arc<Team>, user: Option<u32>, token: Option<&str>) -> Result<Standing> {
        let (guest, author, share) = match token {
            Some(token) => self.redeem(&team, token).map(|(guest, id, share)| (guest, id, Some(share)))?,
            None => (team.guest(user), user.unwrap_or(Team::STRANGER), None),
        };
        let owner = guest.user.unwrap_or(author);
        let mut caller = Caller::new(owner, owner, Vec::new());
        match guest.ignores_rules && share.is_none() {
            true => caller = caller.as_admin(),
            false => caller.guest = Some(Arc::new(guest)),
        }
        let (name, is_user) = (team.name_of(author).unwrap_or_default(), user.is_some() && share.is_none());
        Ok(Standing { caller, author, name, is_user, share, team })
    }

    pub fn still_stands(&self, standing: &Standing) -> bool {
        Arc::ptr_eq(&standing.team, &self.catalog.read().team)
            && standing.share.as_ref().is_none_or(|(expires, _)| self.log().env().wall() < *expires)
    }
}
