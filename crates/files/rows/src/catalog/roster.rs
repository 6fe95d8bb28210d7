//! Who a volume is shared with.

use std::collections::{BTreeMap, BTreeSet};

use annal_env::WallNanos;
use annal_fs::{Guest, NodeId, Rights};
use serde::{Deserialize, Serialize};

use super::normal_name;
use crate::{BranchId, Ino, Result, Rule, STRANGER, Seq, Who, declined};

const MAX_MEMBERS: usize = 10_000;

#[derive(Clone, Serialize, Deserialize)]
pub struct User {
    pub key: [u8; 32],
    pub is_admin: bool,
    pub quota_bytes: Option<u64>,
}

/// Its members are users and groups.
pub type Group = BTreeSet<u32>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Share {
    /// Of a part of its token, which therefore cannot be made from the volume's key and rows.
    pub salt_hash: [u8; 16],
    /// `None` for a holder of the passphrase.
    pub issuer: Option<u32>,
    pub root: Ino,
    pub rights: Rights,
    pub expires: WallNanos,
    /// Where it was issued, and whether it is confined to that.
    pub branch: (BranchId, bool),
    pub sees_past: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Roster {
    /// How many numbers have been given out. None is reused, since rules and history hold them.
    pub count: u32,
    /// Of users and groups, including those that have been removed.
    pub names: BTreeMap<u32, String>,
    pub users: BTreeMap<u32, User>,
    pub groups: BTreeMap<u32, Group>,
    pub shares: BTreeMap<u32, Share>,
    /// For each share whose past starts when it was issued: that moment, and its time.
    pub past_starts: BTreeMap<u32, (Seq, WallNanos)>,
    /// The user or share whose unsent changes each of these branches has.
    pub unsent_owners: BTreeMap<BranchId, u32>,
    /// By user. One stays after its use, so that a second use is told that.
    pub invitations: BTreeMap<u32, Invitation>,
    /// For each share that the holder of a token has made: that token's share, with which it ends.
    pub parents: BTreeMap<u32, u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    pub secret_hash: [u8; 32],
    pub expires: WallNanos,
}

impl Roster {
    pub const STRANGER: u32 = STRANGER;

    pub fn new_id(&mut self) -> Result<u32> {
        if self.users.len() + self.groups.len() + self.shares.len() >= MAX_MEMBERS
            || self.count >= STRANGER
        {
            return Err(declined(
                format!("a volume has at most {MAX_MEMBERS} users, groups and shares"),
                "remove some",
            ));
        }
        self.count += 1;
        Ok(STRANGER + self.count)
    }

    pub fn is_sound(&self) -> bool {
        let members = self.groups.values().flatten();
        self.users
            .keys()
            .chain(self.groups.keys())
            .chain(members)
            .all(|id| self.names.contains_key(id))
            && self
                .invitations
                .keys()
                .all(|id| self.users.contains_key(id))
            && self
                .names
                .keys()
                .chain(self.shares.keys())
                .all(|id| *id > STRANGER)
    }

    /// A user or a group. Case does not matter.
    pub fn find(&self, name: &str) -> Option<u32> {
        let name = normal_name(name).to_lowercase();
        self.users
            .keys()
            .chain(self.groups.keys())
            .copied()
            .find(|id| self.names[id].to_lowercase() == name)
    }

    pub fn require(&self, name: &str) -> Result<u32> {
        let hint = "`annal user list` and `annal group list` show the names";
        self.find(name)
            .ok_or_else(|| declined(format!("there is no user or group named {name:?}"), hint))
    }

    pub fn require_user(&self, name: &str) -> Result<u32> {
        let missing = || {
            declined(
                format!("there is no user named {name:?}"),
                "`annal user list` shows the users",
            )
        };
        self.find(name)
            .filter(|id| self.users.contains_key(id))
            .ok_or_else(missing)
    }

    /// Gives a number to a new user or group.
    pub fn add_name(&mut self, name: &str) -> Result<u32> {
        let name = normal_name(name);
        let is_plain = |character: char| character.is_alphanumeric() || "._-@".contains(character);
        let problem = match name.to_lowercase().as_str() {
            _ if name.len() > 64
                || !name.starts_with(char::is_alphanumeric)
                || !name.chars().all(is_plain) =>
            {
                "is not up to 64 bytes of letters, digits and . _ - @"
            }
            "others" | "anyone" | "stranger" => "has a meaning of its own",
            _ if self.find(&name).is_some() => "is taken",
            _ => {
                let id = self.new_id()?;
                self.names.insert(id, name);
                return Ok(id);
            }
        };
        Err(declined(
            format!("the name {name:?} {problem}"),
            "choose another; users and groups share their names",
        ))
    }

    /// `None` for a number that is a machine's own.
    pub fn name_of(&self, id: u32) -> Option<String> {
        match self.names.get(&id) {
            None if id == STRANGER => Some("stranger".into()),
            None if (STRANGER..=STRANGER + self.count).contains(&id) => {
                Some(format!("share:{}", id - STRANGER))
            }
            name => name.cloned(),
        }
    }

    /// The groups that someone is in, each with how many memberships away it is.
    pub fn groups_of(&self, member: u32) -> Vec<(u32, u32)> {
        let mut found = BTreeMap::new();
        let mut last = BTreeSet::from([member]);
        for distance in 1.. {
            let is_next = |(id, group): &(&u32, &Group)| {
                !found.contains_key(*id) && !group.is_disjoint(&last)
            };
            last = self
                .groups
                .iter()
                .filter(is_next)
                .map(|(id, _)| *id)
                .collect();
            if last.is_empty() {
                break;
            }
            found.extend(last.iter().map(|id| (*id, distance)));
        }
        found.into_iter().collect()
    }
}

impl Roster {
    /// A user, or else a stranger, under the rules alone.
    pub fn guest(&self, user: Option<u32>) -> Guest {
        Guest {
            user,
            groups: user.map_or(Vec::new(), |user| self.groups_of(user)),
            ignores_rules: user
                .and_then(|user| self.users.get(&user))
                .is_some_and(|user| user.is_admin),
            share: None,
            most: Rights::ALL,
            root: NodeId::ROOT,
            bound: NodeId::ROOT,
            branch: None,
            sees_past: true,
            past_starts: 0,
        }
    }

    pub fn remove(&mut self, id: u32) {
        self.users.remove(&id);
        self.invitations.remove(&id);
        self.groups.remove(&id);
        for group in self.groups.values_mut() {
            group.remove(&id);
        }
        self.shares.retain(|_, share| share.issuer != Some(id));
    }

    pub fn require_group(&self, name: &str) -> Result<u32> {
        let missing = || {
            declined(
                format!("there is no group named {name:?}"),
                "`annal group list` shows the groups",
            )
        };
        self.find(name)
            .filter(|id| self.groups.contains_key(id))
            .ok_or_else(missing)
    }

    pub fn who(&self, name: &str) -> Result<Who> {
        Ok(match name.to_lowercase().as_str() {
            "others" => Who::Others,
            "anyone" => Who::Anyone,
            _ => Who::Member(self.require(name)?),
        })
    }

    pub fn is_in_force(&self, rule: &Rule) -> bool {
        !matches!(rule.who, Who::Member(id) if !self.users.contains_key(&id) && !self.groups.contains_key(&id))
    }
}
