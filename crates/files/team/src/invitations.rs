//! Invitations: a user who is there with all their rights, and has no key yet.

use std::time::Duration;

use annal_env::WallNanos;
use annal_fs::{Caller, Rights};
use annal_rows::{Invitation, Judge, Result, Roster, User, declined, path};

use crate::{Sharing, Team};

/// The key of a user who has not joined. Anyone can sign with it, so it must match nobody.
pub(crate) const NO_KEY: [u8; 32] = [0; 32];

impl Team {
    fn hash_of_secret(&self, secret: &[u8; 16]) -> [u8; 32] {
        self.db
            .log()
            .keys()
            .naming_key("annal 2 invitations")
            .hash(secret)
    }

    /// Gives the invited user this key. It may be repeated with the same one, in case the answer was
    /// lost.
    pub fn join(&self, secret: &[u8; 16], key: [u8; 32]) -> Result<()> {
        let hash = self.hash_of_secret(secret);
        let again = "ask whoever invited you for a new code";
        let find = |roster: &Roster| {
            let found = roster
                .invitations
                .iter()
                .find(|(_, own)| own.secret_hash == hash);
            let (id, invitation) = found.ok_or_else(|| {
                declined(
                    "the code has been withdrawn or replaced, or is another volume's",
                    again,
                )
            })?;
            let own = roster.users[id].key;
            if own != NO_KEY && own != key {
                return Err(declined("the code has been used", again));
            } else if own == NO_KEY && self.db.env().wall() >= invitation.expires {
                let ended =
                    jiff::Timestamp::from_nanosecond(invitation.expires.into()).unwrap_or_default();
                return Err(declined(format!("the code expired at {ended:.0}"), again));
            }
            match roster
                .users
                .iter()
                .find(|(other, user)| *other != id && user.key == key)
            {
                Some((other, _)) => Err(declined(
                    format!(
                        "you are a user of this volume already, as {}",
                        roster.names[other]
                    ),
                    "mount it with `annal mount`, and ask for more rights with `annal acl set`",
                )),
                None => Ok(*id),
            }
        };
        let id = find(&self.roster())?;
        self.edit_roster(id, |roster| {
            let id = find(roster)?;
            roster.users.entry(id).and_modify(|user| user.key = key);
            Ok(((), "join".into()))
        })
    }
}

impl Sharing<'_> {
    /// Only for an admin. Makes a user with these rights on a folder, and returns the secret by which
    /// they join. For one who has not joined yet, it replaces the last.
    pub fn invite(
        &self,
        caller: &Caller,
        (folder, name): (&[u8], &str),
        may_write: bool,
        lasts: Duration,
    ) -> Result<[u8; 16]> {
        let team = self.team;
        self.names.require_present(folder)?;
        if !self.names.subject(caller, folder)?.root.is_folder() {
            return Err(declined(
                "it is not a folder",
                "invite to the folder that it is in",
            ));
        }
        let env = team.db.env();
        let secret = env.random();
        let invitation = Invitation {
            secret_hash: team.hash_of_secret(&secret),
            expires: env
                .wall()
                .saturating_add(lasts.as_nanos().try_into().unwrap_or(WallNanos::MAX)),
        };
        let id = team.edit_roster(caller.uid, |roster| {
            let is_invited = |id: &u32| roster.users.get(id).is_some_and(|user| user.key == NO_KEY);
            let id = match roster.find(name).filter(is_invited) {
                Some(id) => id,
                None => roster.add_name(name)?,
            };
            roster.users.entry(id).or_insert(User {
                key: NO_KEY,
                is_admin: false,
                quota_bytes: None,
            });
            roster.invitations.insert(id, invitation);
            Ok((id, format!("invite {name}")))
        })?;

        // A rule is inherited, so the one that lets them pass is set from the root down, and only
        // where they cannot.
        let guest = team.roster().guest(Some(id));
        let mut above = Vec::new();
        for next in path::names(folder) {
            let ino = self.names.subject(caller, &above)?.root.ino;
            let held = Judge::new(&guest)
                .rights(&self.names.base, ino)?
                .unwrap_or(Rights::NONE);
            if !held.has(Rights::PASS) {
                self.set_rule(caller, &above, name, Some(held | Rights::PASS), false)?;
            }
            above = path::join(&above, next);
        }
        let write = if may_write {
            Rights::WRITE
        } else {
            Rights::NONE
        };
        self.set_rule(
            caller,
            folder,
            name,
            Some(Rights::READ | Rights::PASS | write),
            false,
        )?;
        Ok(secret)
    }
}
