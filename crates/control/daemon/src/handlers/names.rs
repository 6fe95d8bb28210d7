//! Snapshots and branches.

use annal_api::Result;
use annal_api::commands::{
    CreateBranch, CreateSnapshot, DeleteBranch, DeleteSnapshot, ListBranches, ListSnapshots,
};

use crate::{Context, Handle, Replies};

impl Handle for ListSnapshots {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        replies.send_all(context.volume.snapshots());
        Ok(())
    }
}

impl Handle for CreateSnapshot {
    fn handle(self, context: &Context, _: &Replies<Self::Reply>) -> Result<()> {
        Ok(context.files()?.tools().create_snapshot(&self.name)?)
    }
}

impl Handle for DeleteSnapshot {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let trashed = context
            .volume
            .writer()?
            .delete_snapshot(&self.name, context.authority(&self.proof))?;
        context.tell_of_trash(trashed, replies)
    }
}

impl Handle for ListBranches {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        let caller = &context.caller;
        for mut branch in context.volume.branches()? {
            let is_own = caller.is_root()
                || context.volume.owner_of_branch(&branch.name) == Some(context.author());
            if self.counts_changes && is_own {
                branch.unmerged = files.tools().count_unmerged(caller, &branch.name);
            }
            if !replies.send(branch) {
                break;
            }
        }
        Ok(())
    }
}

impl Handle for CreateBranch {
    fn handle(self, context: &Context, _: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        Ok(files.tools().create_branch(
            &context.caller,
            &self.name,
            self.from.as_deref(),
            self.lasts,
        )?)
    }
}

impl Handle for DeleteBranch {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let trashed = context
            .volume
            .writer()?
            .delete_branch(&self.name, context.authority(&self.proof))?;
        context.tell_of_trash(trashed, replies)
    }
}
