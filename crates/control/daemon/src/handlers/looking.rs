//! Looking at what is at a path, or was.

use annal_api::Result;
use annal_api::commands::{Diff, DiffReply, Log, LogReply};

use crate::{Context, Handle, Replies};

/// Of a folder's changes, unless more are asked for.
const CHANGES_LISTED: u64 = 100;

impl Handle for Log {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        let names = files.names();
        let caller = &context.caller;
        let is_folder = names.is_folder(caller, &self.path);
        let usual_limit = if is_folder && !self.deleted {
            CHANGES_LISTED
        } else {
            u64::MAX
        };
        let mut left = self.limit.unwrap_or(usual_limit);
        let mut offer = |reply| {
            let is_taken = left > 0 && replies.send(reply);
            left = left.saturating_sub(1);
            is_taken && left > 0
        };
        if self.deleted {
            names.deleted(caller, &self.path, &mut |gone, version| {
                offer(LogReply::Deleted(gone, version))
            })?;
        } else if is_folder {
            names.changes(caller, &self.path, &mut |change| {
                offer(LogReply::Change(change))
            })?;
        } else {
            for version in names.versions(caller, &self.path)?.into_iter().rev() {
                if !offer(LogReply::Version(version)) {
                    break;
                }
            }
        }
        Ok(())
    }
}

impl Handle for Diff {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        replies.send(DiffReply::Marker(
            files.names().marker().map(<[u8]>::to_vec),
        ));
        let other = match self.new {
            Some(spot) => Some((context.files_through(&spot.through)?, spot.path)),
            None => None,
        };
        let new = other
            .as_ref()
            .map(|(files, path)| (files.names(), &path[..]));
        let patches = &mut |patch| replies.send(DiffReply::Patch(patch));
        let notes = &mut |note| replies.send(DiffReply::Note(note));
        Ok(files.names().diff(
            &context.caller,
            &self.old,
            new,
            self.with_patches.then_some(patches),
            notes,
        )?)
    }
}
