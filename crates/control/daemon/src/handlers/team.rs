//! Users, groups, their quotas and the audit.

use annal_api::Result;
use annal_api::commands::{ChangeTeam, ListAudit, ListGroups, ListUsers, ShowUserQuota, UserQuota};
use annal_volume::AuditEntry;

use crate::{Context, Handle, Replies};

impl Handle for ListUsers {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        replies.send_all(context.volume.team().users());
        Ok(())
    }
}

impl Handle for ListGroups {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        replies.send_all(context.volume.team().groups());
        Ok(())
    }
}

impl Handle for ChangeTeam {
    fn handle(self, context: &Context, _: &Replies<Self::Reply>) -> Result<()> {
        let _paused = context.pause_clients()?;
        Ok(context
            .volume
            .team()
            .change_team(&context.caller, &self.0)?)
    }
}

impl Handle for ShowUserQuota {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let (quota_bytes, used_bytes) = context.volume.team().usage_of(&self.user)?;
        replies.send(UserQuota {
            quota_bytes,
            used_bytes,
        });
        Ok(())
    }
}

impl Handle for ListAudit {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let wanted = self.user.map(|user| user.to_lowercase());
        let mut left = self.limit.unwrap_or(u64::MAX);
        let mut accept = |entry: AuditEntry| {
            if wanted
                .as_ref()
                .is_some_and(|wanted| *wanted != context.name_of(entry.user).to_lowercase())
            {
                return true;
            }
            if left == 0 {
                return false;
            }
            left -= 1;
            replies.send(entry)
        };
        Ok(context
            .files()?
            .sharing()
            .audit(&context.caller, self.since.as_deref(), &mut accept)?)
    }
}
