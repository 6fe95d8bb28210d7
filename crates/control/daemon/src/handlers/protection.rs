//! The trash and the alarm.

use annal_volume::TrashKind;
use std::collections::BTreeMap;

use annal_api::commands::{
    AlarmReply, ClearAlarm, EmptyTrash, ListTrash, RestoreFromTrash, SetDecoy, ShowAlarm,
    TrashEntry,
};
use annal_api::{Failure, Result};
use annal_volume::{Holder, TrashId};

use crate::{Context, Handle, Replies};

impl Handle for ListTrash {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let trash = context.volume.trash()?;
        if trash.is_empty() {
            return Ok(());
        }
        let used = context.volume.space_use()?;
        let holders: BTreeMap<Holder, u64> = used.holders.into_iter().collect();
        replies.send_all(trash.into_iter().map(|info| TrashEntry {
            bytes: holders.get(&Holder::Trash(info.id)).copied().unwrap_or(0),
            info,
        }));
        Ok(())
    }
}

impl Handle for RestoreFromTrash {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let volume = context.volume;
        let mut found = self
            .name
            .as_deref()
            .map_or_else(|| volume.trash(), |name| volume.find_in_trash(name))?;
        if found.is_empty() {
            return Err(Failure::new(
                "the trash is empty",
                "what was there has expired, or was deleted with the passphrase",
            ));
        }
        // Whoever deleted a snapshot can make and delete another of its name, so there is no safe
        // guess.
        if found.len() > 1 && (self.name.is_some() || self.new_name.is_some()) {
            let cause = format!("{} things in the trash could be meant", found.len());
            return Err(Failure::new(
                cause,
                "give the number that `annal trash list` shows, as in '#12'",
            ));
        }
        // What was there first prevails: a name goes to the oldest, and the oldest setting is made
        // last.
        found.sort_by_key(|info| match info.kind {
            TrashKind::Snapshot | TrashKind::Branch => info.id.0,
            _ => u64::MAX - info.id.0,
        });
        let authority = context.authority(&self.proof);
        let mut result = Ok(());
        for info in found {
            // A policy that a restore has displaced may be the one that did the harm.
            if self.name.is_none() && volume.would_only_shorten(info.id) {
                continue;
            }
            // Clients queue changes by the quota that they know of.
            let _paused = (info.kind == TrashKind::Quota)
                .then(|| context.pause_clients())
                .transpose()?;
            match volume.writer()?.restore_from_trash(
                info.id,
                self.new_name.as_deref(),
                authority,
                &mut replies.progress_bar(),
            ) {
                Ok(displaced) => {
                    replies.send(info);
                    context.tell_of_trash(displaced, replies)?;
                }
                Err(error) => result = result.and(Err(error)),
            }
        }
        Ok(result?)
    }
}

impl Handle for EmptyTrash {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        context.slot_of(&self.proof)?;
        let volume = context.volume;
        let found = self
            .name
            .as_deref()
            .map_or_else(|| volume.trash(), |name| volume.find_in_trash(name))?;
        let ids: Vec<TrashId> = found.iter().map(|info| info.id).collect();
        volume.writer()?.empty_trash(
            self.name.is_some().then_some(&ids),
            &mut replies.progress_bar(),
        )?;
        replies.send_all(found);
        Ok(())
    }
}

impl Handle for ShowAlarm {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let volume = context.volume;
        if let Ok(writer) = volume.writer() {
            writer.look_for_damage()?;
        }
        replies.send_all(volume.outlook().alarm.map(AlarmReply::Alarm));
        volume.ruined_files(&mut |file| replies.send(AlarmReply::Ruined(file)))?;
        replies.send_all(volume.decoys()?.into_iter().map(AlarmReply::Decoy));
        Ok(())
    }
}

impl Handle for ClearAlarm {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let trashed = context
            .volume
            .writer()?
            .clear_alarm(context.authority(&self.proof))?;
        context.tell_of_trash(trashed, replies)
    }
}

impl Handle for SetDecoy {
    fn handle(self, context: &Context, _: &Replies<Self::Reply>) -> Result<()> {
        Ok(context.files()?.set_decoy(&self.path, self.is_decoy)?)
    }
}
