//! Answering about who may do what.

use annal_volume::AuditEntry;

use super::{Asker, name_of};
use crate::control::{Replies, Reply, TeamQuery, Viewpoint};
use crate::failure::{Failure, Result};

pub fn answer(asker: &Asker, through: &Viewpoint, query: TeamQuery, replies: Replies) -> Result<()> {
    let (volume, caller, files) = (asker.volume, &asker.caller, asker.files(through)?);
    let answers = match query {
        TeamQuery::Users => volume.team().users().into_iter().map(Reply::User).collect(),
        TeamQuery::Groups => volume.team().groups().into_iter().map(Reply::Group).collect(),
        TeamQuery::Change(change) => {
            let _paused = asker.pause_clients()?;
            return Ok(volume.team().change_team(caller, &change)?);
        }
        TeamQuery::Usage { user } => {
            let (quota_bytes, used_bytes) = volume.team().usage_of(&user)?;
            vec![Reply::Usage { quota_bytes, used_bytes }]
        }
        TeamQuery::SetRule { path, who, rights, is_ceiling } => {
            // Someone who is refused must not be able to empty everyone's caches.
            files.sharing().require_ownership(caller, &path)?;
            let _paused = asker.pause_clients()?;
            if !files.sharing().set_rule(caller, &path, &who, rights, is_ceiling)? && rights.is_none() {
                let kind = if is_ceiling { "ceiling" } else { "rule" };
                return Err(Failure::new(
                    format!("it has no {kind} of its own for {who}"),
                    "`annal acl show` tells where each is set",
                ));
            }
            Vec::new()
        }
        TeamQuery::Rules { path } => files.sharing().rules(caller, &path)?.into_iter().map(Reply::Rule).collect(),
        TeamQuery::Explain { path, user } => {
            vec![Reply::Explanation(files.sharing().explain_rights(caller, &path, &user)?)]
        }
        TeamQuery::Share { path, order } => {
            let (id, token) = files.sharing().share(caller, &path, &order)?;
            vec![Reply::Token { id, token }]
        }
        TeamQuery::Shares => volume.team().shares(caller)?.into_iter().map(Reply::Share).collect(),
        TeamQuery::Revoke(which) => {
            return Ok(volume.team().revoke_share(caller, &which).map(|()| drop(asker.pause_clients()))?);
        }
        TeamQuery::Audit { user, since, limit } => {
            let (wanted, mut left) = (user.map(|user| user.to_lowercase()), limit.unwrap_or(u64::MAX));
            return Ok(files.sharing().audit(caller, since.as_deref(), &mut |entry: AuditEntry| {
                if wanted.as_ref().is_some_and(|wanted| *wanted != name_of(volume, entry.user).to_lowercase()) {
                    return true;
                }
                left.checked_sub(1).inspect(|fewer| left = *fewer).is_some() && replies(Reply::Audit(entry))
            })?);
        }
    };
    answers.into_iter().all(replies);
    Ok(())
}
