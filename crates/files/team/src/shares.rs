//! Tokens, which lend a part of what their issuer may do.
//!
//! A token only names a share that the volume keeps, so that it can be listed and revoked. One that
//! carried its own rights was rejected: revoking it needs the same list.

use std::time::Duration;

use annal_env::WallNanos;
use annal_fs::{Caller, Guest, Rights};
use annal_history::{FilesOptions, Namespace};
use annal_rows::{BranchId, Ino, Result, Roster, Share, declined, unless};
use data_encoding::BASE32_NOPAD_NOCASE as BASE32;
use serde::{Deserialize, Serialize};

use crate::{Sharing, Team};

const PREFIX: &str = "annal-share-";
const SHARES_PER_ISSUER: usize = 1000;
const SHARES_PER_TOKEN: usize = 100;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareOrder {
    pub may_write: bool,
    pub lasts: Duration,
    /// The only branch that it opens. Without all of the past that is always one, since another
    /// would show what is gone.
    pub branch: Option<String>,
    pub sees_past: bool,
    /// Whether its past includes what came before it was issued.
    pub sees_earlier: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareInfo {
    pub id: u32,
    /// `None` if what it shared is gone.
    pub path: Option<Vec<u8>>,
    /// `None` for a holder of the passphrase.
    pub issuer: Option<String>,
    pub may_write: bool,
    pub expires: WallNanos,
    pub branch: Option<String>,
    pub sees_past: bool,
    /// When its past starts, unless it has all or none of it.
    pub past_starts: Option<WallNanos>,
}

#[derive(Debug, PartialEq)]
struct Token {
    id: u32,
    expires: WallNanos,
    salt: [u8; 16],
    signature: [u8; 32],
}

impl Token {
    fn signed_part(&self) -> Vec<u8> {
        [
            &self.id.to_le_bytes()[..],
            &self.expires.to_le_bytes(),
            &self.salt,
        ]
        .concat()
    }

    fn salt_hash(&self, team: &Team) -> [u8; 16] {
        *team
            .token_key()
            .hash(&self.salt)
            .first_chunk()
            .expect("a hash is longer")
    }

    fn text(&self) -> String {
        PREFIX.to_owned()
            + &BASE32
                .encode(&[&self.signed_part()[..], &self.signature].concat())
                .to_lowercase()
    }

    /// Mail may have wrapped it.
    fn parse(text: &str) -> Option<Self> {
        let text: String = text
            .get(..text.len().min(1024))?
            .split_whitespace()
            .collect();
        let bytes = BASE32
            .decode(text.to_lowercase().strip_prefix(PREFIX)?.as_bytes())
            .ok()?;
        let (id, rest) = bytes.split_first_chunk()?;
        let (expires, rest) = rest.split_first_chunk()?;
        let (salt, signature) = rest.split_first_chunk()?;
        let id = u32::from_le_bytes(*id);
        let expires = WallNanos::from_le_bytes(*expires);
        Some(Self {
            id,
            expires,
            salt: *salt,
            signature: signature.try_into().ok()?,
        })
    }
}

impl Team {
    fn token_key(&self) -> annal_seal::Secret {
        self.db.log().keys().naming_key("annal 1 share tokens")
    }

    fn genuine(&self, text: &str) -> Result<Token> {
        let token = Token::parse(text)
            .ok_or_else(|| declined("the token is not whole", "copy all of it again"))?;
        if !self
            .token_key()
            .verifies(&token.signed_part(), &token.signature)
        {
            return Err(declined(
                "the token is not one of this volume's",
                "check the volume's name, and copy it again",
            ));
        }
        Ok(token)
    }

    /// The author who stands for a token, if it is one of this volume's. It may have ended.
    pub fn author_of_token(&self, text: &str) -> Option<u32> {
        self.genuine(text).ok().map(|token| token.id)
    }

    /// The guest that a token makes, the share's number, and its end and branch.
    pub(super) fn redeem(
        &self,
        roster: &Roster,
        text: &str,
    ) -> Result<(Guest, u32, (WallNanos, String))> {
        let token = self.genuine(text)?;
        let hint = "ask whoever gave it to you for a new one";
        if self.db.env().wall() >= token.expires {
            let ended = jiff::Timestamp::from_nanosecond(token.expires.into()).unwrap_or_default();
            return Err(declined(format!("the token expired at {ended:.0}"), hint));
        }
        let share = roster
            .shares
            .get(&token.id)
            .filter(|share| share.salt_hash == token.salt_hash(self));
        let share = share.ok_or_else(|| declined("the token has been revoked", hint))?;
        let branch = self.db.catalog().name_of(share.branch.0);
        let parent = match roster.parents.get(&token.id) {
            Some(parent) => roster.shares.get(parent),
            None => Some(share),
        };
        let parent = parent.ok_or_else(|| declined("the token has been revoked", hint))?;
        let issuer = roster.guest(share.issuer);
        let guest = Guest {
            ignores_rules: issuer.ignores_rules || share.issuer.is_none(),
            share: Some(token.id),
            most: share.rights,
            root: share.root.node(),
            bound: parent.root.node(),
            branch: share.branch.1.then_some(share.branch.0.0),
            sees_past: share.sees_past,
            past_starts: roster
                .past_starts
                .get(&token.id)
                .map_or(0, |(moment, _)| moment.0),
            ..issuer
        };
        Ok((
            guest,
            token.id,
            (
                token.expires,
                branch.ok_or_else(|| declined("the token's branch has been deleted", hint))?,
            ),
        ))
    }

    /// Whether it was made with another token.
    pub fn is_link(&self, share: u32) -> bool {
        self.roster().parents.contains_key(&share)
    }

    /// An admin sees all that have not expired, and a user their own.
    pub fn shares(&self, caller: &Caller) -> Result<Vec<ShareInfo>> {
        let roster = self.roster();
        let now = self.db.env().wall();
        let is_shown = |(_, share): &(&u32, &Share)| {
            share.expires > now && (caller.is_root() || share.issuer == Some(caller.uid))
        };
        let describe = |(id, share): (&u32, &Share)| {
            Ok(ShareInfo {
                id: id - Roster::STRANGER,
                path: self.visible_path(caller, share.branch.0, share.root)?,
                issuer: share.issuer.and_then(|issuer| roster.name_of(issuer)),
                may_write: share.rights.has(Rights::WRITE),
                expires: share.expires,
                branch: share
                    .branch
                    .1
                    .then(|| self.db.catalog().name_of(share.branch.0))
                    .flatten(),
                sees_past: share.sees_past,
                past_starts: roster
                    .past_starts
                    .get(id)
                    .map(|(_, time)| *time)
                    .filter(|_| share.sees_past),
            })
        };
        roster
            .shares
            .iter()
            .filter(is_shown)
            .map(describe)
            .collect()
    }

    /// Where an inode is on a branch, or last was.
    pub fn visible_path(
        &self,
        caller: &Caller,
        branch: BranchId,
        ino: Ino,
    ) -> Result<Option<Vec<u8>>> {
        let view = self.db.present_of(branch);
        let path = view
            .require_reach(caller, ino, 0)
            .and_then(|()| view.path_of(ino));
        Ok(unless(
            annal_fs::Errno::ACCESS,
            unless(annal_fs::Errno::NOENT, path),
        )?
        .flatten())
    }

    /// `which` is its number or its token.
    pub fn revoke_share(&self, caller: &Caller, which: &str) -> Result<()> {
        let number = which.trim().trim_start_matches("share:").parse::<u32>();
        let id = number.map_or_else(
            |_| self.genuine(which).map(|token| token.id),
            |number| Ok(number.saturating_add(Roster::STRANGER)),
        )?;
        self.edit_roster(caller.uid, |roster| {
            let removed = roster
                .shares
                .remove(&id)
                .filter(|share| caller.is_root() || share.issuer == Some(caller.uid));
            removed.ok_or_else(|| {
                declined(
                    "you have no such share",
                    "`annal share list` shows their numbers",
                )
            })?;
            roster
                .shares
                .retain(|own, _| roster.parents.get(own) != Some(&id));
            Ok(((), format!("share revoke {}", id - Roster::STRANGER)))
        })
    }
}

/// The share of a token whose holder wants to share a part of it.
fn lender_of(roster: &Roster, id: u32) -> Result<&Share> {
    let hint = "ask whoever gave you the token";
    if roster.parents.contains_key(&id) {
        return Err(declined("a link cannot be used to make another", hint));
    } else if roster
        .parents
        .values()
        .filter(|parent| **parent == id)
        .count()
        >= SHARES_PER_TOKEN
    {
        return Err(declined(
            format!("{SHARES_PER_TOKEN} links have been made with this token"),
            hint,
        ));
    }
    roster
        .shares
        .get(&id)
        .ok_or_else(|| declined("the token has been revoked", hint))
}

impl Sharing<'_> {
    /// Returns its number and its token.
    pub fn share(&self, caller: &Caller, path: &[u8], order: &ShareOrder) -> Result<(u32, String)> {
        let team = self.team;
        if let Some(branch) = order
            .branch
            .as_ref()
            .filter(|name| team.db.catalog().branch_named(name) != Some(self.names.base.branch()))
        {
            let there = FilesOptions {
                branch: Some(branch.clone()),
                ..Default::default()
            };
            let names = &Namespace::new(&self.names.history, there)?;
            return Sharing { team, names }.share(caller, path, order);
        }
        self.names.require_present(path)?;
        let root = self.names.subject(caller, path)?.root;
        if !root.is_folder() {
            return Err(declined(
                "it is not a folder",
                "share the folder that it is in, or move it to one of its own",
            ));
        }
        let rights = Rights::READ
            | Rights::PASS
            | if order.may_write {
                Rights::WRITE
            } else {
                Rights::NONE
            };
        self.require_rights(caller, root.ino, rights)?;
        let env = team.db.env();
        let lasts = order.lasts.as_nanos().try_into().unwrap_or(WallNanos::MAX);
        let salt = env.random();
        let expires = env.wall().saturating_add(lasts);
        let sees_all = order.sees_past && order.sees_earlier;
        let issued = (team.db.close_moment(), env.wall());
        team.edit_roster(caller.uid, |roster| {
            roster.shares.retain(|_, share| share.expires > env.wall());
            roster
                .past_starts
                .retain(|id, _| roster.shares.contains_key(id));
            roster
                .parents
                .retain(|id, _| roster.shares.contains_key(id));
            let lender = caller.guest.as_ref().and_then(|guest| guest.share);
            let (issuer, expires) = match lender {
                Some(lender) => {
                    let parent = lender_of(roster, lender)?;
                    (parent.issuer, expires.min(parent.expires))
                }
                None => (
                    roster.names.contains_key(&caller.uid).then_some(caller.uid),
                    expires,
                ),
            };
            if issuer.is_some_and(|issuer| !roster.users.contains_key(&issuer)) {
                return Err(declined("your user has been removed", "ask an admin"));
            }
            if roster
                .shares
                .values()
                .filter(|share| share.issuer == issuer)
                .count()
                >= SHARES_PER_ISSUER
            {
                return Err(declined(
                    format!("you have {SHARES_PER_ISSUER} shares already"),
                    "revoke some",
                ));
            }
            let id = roster.new_id()?;
            roster.parents.extend(lender.map(|lender| (id, lender)));
            let branch = (
                self.names.base.branch(),
                order.branch.is_some() || !sees_all,
            );
            let mut token = Token {
                id,
                expires,
                salt,
                signature: [0; 32],
            };
            let salt_hash = token.salt_hash(team);
            let root = root.ino;
            let sees_past = order.sees_past;
            roster.shares.insert(
                id,
                Share {
                    salt_hash,
                    issuer,
                    root,
                    rights,
                    expires,
                    branch,
                    sees_past,
                },
            );
            if !sees_all {
                roster.past_starts.insert(id, issued);
            }
            token.signature = team.token_key().hash(&token.signed_part());
            Ok((
                (id - Roster::STRANGER, token.text()),
                format!("share {} {rights}", id - Roster::STRANGER),
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mangled_token_is_refused_or_reads_as_another() {
        let token = Token {
            id: 7,
            expires: 1 << 60,
            salt: [3; 16],
            signature: [9; 32],
        };
        let text = token.text();
        let mut random = fastrand::Rng::with_seed(1);
        assert_eq!(
            Token::parse(&format!(
                " {}\r\n {}\n",
                &text[..40],
                text[40..].to_uppercase()
            ))
            .as_ref(),
            Some(&token)
        );
        for _ in 0..50_000 {
            let mut mangled: Vec<char> = text.chars().collect();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..mangled.len());
                let any = if random.bool() {
                    random.char(..)
                } else {
                    random.lowercase()
                };
                let removed = at..mangled.len().min(at + random.usize(..3));
                mangled.splice(
                    removed,
                    std::iter::repeat_n(any, [0, 1, 1, 700][random.usize(..4)]),
                );
            }
            let mangled: String = mangled.into_iter().collect();
            let is_same = mangled
                .split_whitespace()
                .collect::<String>()
                .to_lowercase()
                == text;
            assert!(
                is_same || Token::parse(&mangled).as_ref() != Some(&token),
                "{mangled}"
            );
        }
    }
}
