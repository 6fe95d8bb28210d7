//! Looking at what is at a path, or was.

use annal_api::Result;
use annal_api::commands::{Blame, Diff, DiffReply};
use annal_volume::{DiffOrder, Excludes, Note};

use crate::{Context, Handle, Replies};

impl Handle for Blame {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        Ok(files
            .names()
            .blame(&context.caller, &self.path, &mut |line| replies.send(line))?)
    }
}

impl Handle for Diff {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        replies.send(DiffReply::Marker(
            files.names().marker().map(<[u8]>::to_vec),
        ));
        let names = files.names();
        let caller = &context.caller;
        if self.new.is_none()
            && names.marker().is_some()
            && names.is_present_file(caller, &self.old)
        {
            let previous = names.with_moment(&self.old, "prev")?;
            let patch = names.patch_between(caller, b"", [Some(&previous), Some(&self.old)])?;
            let patch = patch.ok_or(annal_volume::Error::from(annal_fs::Errno::ACCESS))?;
            if !patch.is_empty() {
                replies.send(if self.with_patches {
                    DiffReply::Patch(patch)
                } else {
                    DiffReply::Note(Note::Differs(patch.difference))
                });
            }
            return Ok(());
        }
        let excludes = Excludes::new(&self.exclude)?;
        let other = match self.new {
            Some(spot) => Some((context.files_through(&spot.through)?, spot.path)),
            None => None,
        };
        let new = other
            .as_ref()
            .map(|(files, path)| (files.names(), &path[..]));
        let patches = &mut |patch| replies.send(DiffReply::Patch(patch));
        let notes = &mut |note| replies.send(DiffReply::Note(note));
        let order = DiffOrder {
            old: &self.old,
            new,
            is_excluded: &|path| excludes.covers(path),
        };
        Ok(names.diff(caller, order, self.with_patches.then_some(patches), notes)?)
    }
}
