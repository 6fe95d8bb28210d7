//! The branches of jobs, and reviewing what a branch has changed.

use annal_api::Result;
use annal_api::commands::{BeginJob, EndJob, Fate, Review};
use annal_volume::ReviewOrder;

use crate::{Context, Handle, Replies};

impl Handle for BeginJob {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        replies.send(
            files
                .tools()
                .begin_job(&context.caller, context.author(), &self.0)?,
        );
        Ok(())
    }
}

impl Handle for EndJob {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let writer = context.volume.writer()?;
        match self.fate {
            Fate::Leave { has_succeeded } => Ok(writer.leave_job(&self.branch, has_succeeded)?),
            Fate::Discard(ticket) => {
                context.tell_of_trash(writer.discard_job(&self.branch, ticket)?, replies)
            }
        }
    }
}

impl Handle for Review {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let order = ReviewOrder {
            path: &self.path,
            branch: &self.branch,
            exclude: &self.exclude,
            with_patches: self.with_patches,
        };
        Ok(context
            .files()?
            .tools()
            .review(&context.caller, &order, &mut |finding| {
                replies.send(finding)
            })?)
    }
}
