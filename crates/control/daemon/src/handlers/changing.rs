//! Restoring, merging and undoing.

use annal_api::Result;
use annal_api::commands::{ChangeReply, Merge, Restore, Undo};
use annal_volume::{Note, Notes, Outcome};

use crate::{Context, Handle, Replies};

/// Passes on what a change tells as it goes, and then what it has done.
pub(super) fn report(
    replies: &Replies<ChangeReply>,
    change: impl FnOnce(Notes) -> Result<Outcome>,
) -> Result<()> {
    let outcome = change(&mut |note| match note {
        Note::Progress { done, total } => replies.progress(done, total),
        note => replies.send(ChangeReply::Note(note)),
    })?;
    if outcome.conflicts > 0 {
        replies.mark_failed();
    }
    replies.send(ChangeReply::Outcome(outcome));
    Ok(())
}

impl Handle for Restore {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        let caller = &context.caller;
        let destination = self.destination.as_deref();
        if self.needs_folder
            && let Some(destination) = destination
        {
            files.tools().require_folder_of(caller, destination)?;
        }
        let from = context.files_through(&self.source.through)?;
        let source = (from.names(), &self.source.path[..]);
        report(replies, |notes| {
            Ok(files
                .tools()
                .restore(caller, source, destination, &self.selection, notes)?)
        })
    }
}

impl Handle for Merge {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let Self {
            path,
            branch,
            prefer,
            selection,
        } = self;
        let files = context.files()?;
        report(replies, |notes| {
            Ok(files
                .tools()
                .merge(&context.caller, (&path, &branch), prefer, &selection, notes)?)
        })
    }
}

impl Handle for Undo {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let Self {
            path,
            undone,
            prefer,
            selection,
        } = self;
        let files = context.files()?;
        report(replies, |notes| {
            Ok(files
                .tools()
                .undo(&context.caller, (&path, undone), prefer, &selection, notes)?)
        })
    }
}
