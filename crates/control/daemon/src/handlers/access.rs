//! Access rules and tokens.

use annal_api::commands::{
    ExplainRights, Invite, Invited, IssueLink, IssueToken, IssuedToken, ListRules, ListShares,
    RevokeShare, SetRule,
};
use annal_api::{Failure, Result};

use crate::{Context, Handle, Replies};

impl Handle for SetRule {
    fn handle(self, context: &Context, _: &Replies<Self::Reply>) -> Result<()> {
        let Self {
            path,
            who,
            rights,
            is_ceiling,
        } = self;
        let files = context.files()?;
        // Someone who is refused must not be able to empty everyone's caches.
        files.sharing().require_ownership(&context.caller, &path)?;
        let _paused = context.pause_clients()?;
        let existed = files
            .sharing()
            .set_rule(&context.caller, &path, &who, rights, is_ceiling)?;
        if !existed && rights.is_none() {
            let kind = if is_ceiling { "ceiling" } else { "rule" };
            return Err(Failure::new(
                format!("it has no {kind} of its own for {who}"),
                "`annal acl show` tells where each is set",
            ));
        }
        Ok(())
    }
}

impl Handle for ListRules {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        replies.send_all(
            context
                .files()?
                .sharing()
                .rules(&context.caller, &self.path)?,
        );
        Ok(())
    }
}

impl Handle for ExplainRights {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        replies.send(context.files()?.sharing().explain_rights(
            &context.caller,
            &self.path,
            &self.user,
        )?);
        Ok(())
    }
}

impl Handle for IssueToken {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let (id, token) =
            context
                .files()?
                .sharing()
                .share(&context.caller, &self.path, &self.order)?;
        replies.send(IssuedToken { id, token });
        Ok(())
    }
}

impl Handle for IssueLink {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let order = annal_volume::ShareOrder {
            may_write: self.may_write,
            lasts: self.lasts,
            branch: None,
            sees_past: false,
            sees_earlier: false,
        };
        let path = self.path;
        IssueToken { path, order }.handle(context, replies)
    }
}

impl Handle for ListShares {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        replies.send_all(context.volume.team().shares(&context.caller)?);
        Ok(())
    }
}

impl Handle for RevokeShare {
    fn handle(self, context: &Context, _: &Replies<Self::Reply>) -> Result<()> {
        context
            .volume
            .team()
            .revoke_share(&context.caller, &self.which)?;
        // This empties the caches of whoever used it. It is revoked even if the caller has been
        // removed meanwhile.
        drop(context.pause_clients());
        Ok(())
    }
}

impl Handle for Invite {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        let invited = (&self.path[..], &self.name[..]);
        replies.send(Invited(files.sharing().invite(
            &context.caller,
            invited,
            self.may_write,
            self.lasts,
        )?));
        Ok(())
    }
}
