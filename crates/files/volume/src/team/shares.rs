//! Tokens, which lend a part of what their issuer may do.
//!
//! A token only names a share that the volume keeps, so that it can be listed and revoked. One that carried its own
//! rights was rejected: revoking it needs the same list.

use std::time::Duration;

use annal_env::WallNanos;
use annal_fs::{Caller, Guest, NodeId, Rights};
use data_encoding::BASE32_NOPAD_NOCASE as BASE32;
use serde::{Deserialize, Serialize};

use crate::catalog::{Share, Team};
use crate::error::{declined, unless};
use crate::{Files, Result, Volume};

const PREFIX: &str = "annal-share-";
const SHARES_PER_ISSUER: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareOrder {
    pub may_write: bool,
    pub lasts: Duration,
    /// The only branch that it opens. Without all of the past that is always one, since another would show what is gone.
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
        [&self.id.to_le_bytes()[..], &self.expires.to_le_bytes(), &self.salt].concat()
    }

    fn salt_hash(&self, volume: &Volume) -> [u8; 16] {
        *volume.token_key().hash(&self.salt).first_chunk().expect("a hash is longer")
    }

    fn text(&self) -> String {
        PREFIX.to_owned() + &BASE32.encode(&[&self.signed_part()[..], &self.signature].concat()).to_lowercase()
    }

    /// Mail may have wrapped it.
    fn parse(text: &str) -> Option<Self> {
        let text: String = text.get(..text.len().min(1024))?.split_whitespace().collect();
        let bytes = BASE32.decode(text.to_lowercase().strip_prefix(PREFIX)?.as_bytes()).ok()?;
        let (id, rest) = bytes.split_first_chunk()?;
        let (expires, rest) = rest.split_first_chunk()?;
        let (salt, signature) = rest.split_first_chunk()?;
        let (id, expires) = (u32::from_le_bytes(*id), WallNanos::from_le_bytes(*expires));
        Some(Self { id, expires, salt: *salt, signature: signature.try_into().ok()? })
    }
}

impl Volume {
    fn token_key(&self) -> annal_seal::Secret {
        self.log().keys().naming_key("annal 1 share tokens")
    }

    fn genuine(&self, text: &str) -> Result<Token> {
        let token = Token::parse(text).ok_or_else(|| declined("the token is not whole", "copy all of it again"))?;
        if !self.token_key().verifies(&token.signed_part(), &token.signature) {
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
    pub(super) fn redeem(&self, team: &Team, text: &str) -> Result<(Guest, u32, (WallNanos, String))> {
        let (token, hint) = (self.genuine(text)?, "ask whoever gave it to you for a new one");
        if self.log().env().wall() >= token.expires {
            let ended = jiff::Timestamp::from_nanosecond(token.expires.into()).unwrap_or_default();
            return Err(declined(format!("the token expired at {ended:.0}"), hint));
        }
        let share = team.shares.get(&token.id).filter(|share| share.salt_hash == token.salt_hash(self));
        let share = share.ok_or_else(|| declined("the token has been revoked", hint))?;
        let (branch, issuer) = (self.catalog.read().name_of(share.branch.0), team.guest(share.issuer));
        let guest = Guest {
            ignores_rules: issuer.ignores_rules || share.issuer.is_none(),
            most: share.rights,
            root: NodeId(share.root),
            branch: share.branch.1.then_some(share.branch.0),
            sees_past: share.sees_past,
            past_starts: team.past_starts.get(&token.id).map_or(0, |(moment, _)| *moment),
            ..issuer
        };
        Ok((
            guest,
            token.id,
            (token.expires, branch.ok_or_else(|| declined("the token's branch has been deleted", hint))?),
        ))
    }

    /// An admin sees all that have not expired, and a user their own.
    pub fn shares(&self, caller: &Caller) -> Result<Vec<ShareInfo>> {
        let (team, now) = (self.team(), self.log().env().wall());
        let is_shown =
            |(_, share): &(&u32, &Share)| share.expires > now && (caller.is_root() || share.issuer == Some(caller.uid));
        let describe = |(id, share): (&u32, &Share)| {
            Ok(ShareInfo {
                id: id - Team::STRANGER,
                path: self.visible_path(caller, share.branch.0, share.root)?,
                issuer: share.issuer.and_then(|issuer| team.name_of(issuer)),
                may_write: share.rights.has(Rights::WRITE),
                expires: share.expires,
                branch: share.branch.1.then(|| self.catalog.read().name_of(share.branch.0)).flatten(),
                sees_past: share.sees_past,
                past_starts: team.past_starts.get(id).map(|(_, time)| *time).filter(|_| share.sees_past),
            })
        };
        team.shares.iter().filter(is_shown).map(describe).collect()
    }

    /// Where an inode is on a branch, or last was.
    pub fn visible_path(&self, caller: &Caller, branch: u32, ino: u64) -> Result<Option<Vec<u8>>> {
        let view = self.present_of(branch);
        let path = view.require_reach(caller, ino, 0).and_then(|()| view.path_of(ino));
        Ok(unless(annal_fs::Errno::ACCESS, unless(annal_fs::Errno::NOENT, path))?.flatten())
    }

    /// `which` is its number or its token.
    pub fn revoke_share(&self, caller: &Caller, which: &str) -> Result<()> {
        let number = which.trim().trim_start_matches("share:").parse::<u32>();
        let id = number.map_or_else(
            |_| self.genuine(which).map(|token| token.id),
            |number| Ok(number.saturating_add(Team::STRANGER)),
        )?;
        self.edit_team(caller.uid, |team| {
            let removed = team.shares.remove(&id).filter(|share| caller.is_root() || share.issuer == Some(caller.uid));
            removed.ok_or_else(|| declined("you have no such share", "`annal share list` shows their numbers"))?;
            Ok(((), format!("share revoke {}", id - Team::STRANGER)))
        })
    }
}

impl Files {
    /// Returns its number and its token.
    pub fn share(&self, caller: &Caller, path: &[u8], order: &ShareOrder) -> Result<(u32, String)> {
        let volume = self.volume();
        if let Some(branch) =
            order.branch.as_ref().filter(|name| volume.catalog.read().branch_named(name) != Some(self.branch()))
        {
            let there = crate::FilesOptions { branch: Some(branch.clone()), ..Default::default() };
            return Self::new(volume.clone(), there)?.share(caller, path, order);
        }
        self.require_present(path)?;
        let root = self.subject(caller, path)?.root;
        if !root.is_folder() {
            return Err(declined("it is not a folder", "share the folder that it is in, or move it to one of its own"));
        }
        let rights = Rights::READ | Rights::PASS | if order.may_write { Rights::WRITE } else { Rights::NONE };
        self.require_rights(caller, root.ino, rights)?;
        let (env, lasts) = (volume.log().env(), order.lasts.as_nanos().try_into().unwrap_or(WallNanos::MAX));
        let (salt, expires) = (env.random(), env.wall().saturating_add(lasts));
        let sees_all = order.sees_past && order.sees_earlier;
        let issued = (volume.state.lock().seal(), env.wall());
        volume.edit_team(caller.uid, |team| {
            team.shares.retain(|_, share| share.expires > env.wall());
            team.past_starts.retain(|id, _| team.shares.contains_key(id));
            let issuer = team.names.contains_key(&caller.uid).then_some(caller.uid);
            if issuer.is_some_and(|issuer| !team.users.contains_key(&issuer)) {
                return Err(declined("your user has been removed", "ask an admin"));
            }
            if team.shares.values().filter(|share| share.issuer == issuer).count() >= SHARES_PER_ISSUER {
                return Err(declined(format!("you have {SHARES_PER_ISSUER} shares already"), "revoke some"));
            }
            let (id, branch) = (team.new_id()?, (self.branch(), order.branch.is_some() || !sees_all));
            let mut token = Token { id, expires, salt, signature: [0; 32] };
            let (salt_hash, root, sees_past) = (token.salt_hash(volume), root.ino, order.sees_past);
            team.shares.insert(id, Share { salt_hash, issuer, root, rights, expires, branch, sees_past });
            if !sees_all {
                team.past_starts.insert(id, issued);
            }
            token.signature = volume.token_key().hash(&token.signed_part());
            Ok(((id - Team::STRANGER, token.text()), format!("share {} {rights}", id - Team::STRANGER)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mangled_token_is_refused_or_reads_as_another() {
        let token = Token { id: 7, expires: 1 << 60, salt: [3; 16], signature: [9; 32] };
        let (text, mut random) = (token.text(), fastrand::Rng::with_seed(1));
        assert_eq!(
            Token::parse(&format!(" {}\r\n {}\n", &text[..40], text[40..].to_uppercase())).as_ref(),
            Some(&token)
        );
        for _ in 0..50_000 {
            let mut mangled: Vec<char> = text.chars().collect();
            for _ in 0..random.usize(1..4) {
                let (at, any) =
                    (random.usize(..mangled.len()), if random.bool() { random.char(..) } else { random.lowercase() });
                let removed = at..mangled.len().min(at + random.usize(..3));
                mangled.splice(removed, std::iter::repeat_n(any, [0, 1, 1, 700][random.usize(..4)]));
            }
            let mangled: String = mangled.into_iter().collect();
            let is_same = mangled.split_whitespace().collect::<String>().to_lowercase() == text;
            assert!(is_same || Token::parse(&mangled).as_ref() != Some(&token), "{mangled}");
        }
    }
}
