//! The health of a volume, and its stores.

use annal_api::commands::{ChangeStores, Check, ShowStatus, StatusReply, StoreOrder};
use annal_api::{DaemonInfo, Failure, Result, stores};
use annal_volume::{StoreChange, Volume};
use std::time::Duration;

use crate::{Context, Handle, Replies};

const LOCK_SPANS: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(3660 * 86_400);

impl Handle for ShowStatus {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        if context.has_daemon() {
            let points = context.mounts.iter().map(|(point, _)| point.clone());
            replies.send(StatusReply::Daemon(DaemonInfo::of_this_process(points)));
        }
        if let Some(served) = context.served {
            replies.send(StatusReply::Clients(served.clients()));
        }
        // Damage that stops this must not hide the status that tells of it.
        let conflicts = context
            .volume
            .conflicts(&context.caller)
            .unwrap_or_default();
        replies.send_all(conflicts.into_iter().map(StatusReply::Conflict));
        replies.send(StatusReply::Outlook(context.volume.outlook()));
        replies.send(StatusReply::Volume(context.volume.status()));
        Ok(())
    }
}

impl Handle for Check {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let report =
            context
                .volume
                .check_sample(self.repair, self.sample, &mut |done, total| {
                    replies.progress(done, total)
                })?;
        replies.send(report);
        Ok(())
    }
}

impl Handle for ChangeStores {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        if let Some(new) = self.order.new_location()
            && let Some((point, _)) = context
                .mounts
                .iter()
                .find(|(point, _)| stores::overlap(new, point))
        {
            return Err(stores::overlap_failure(new, point));
        }
        let change = store_change(context.volume, self.order)?;
        let authority = context.authority(&self.proof);
        let trashed = context.volume.writer()?.change_stores(
            change,
            authority,
            &mut replies.progress_bar(),
        )?;
        context.tell_of_trash(trashed, replies)?;
        replies.send(context.volume.status());
        Ok(())
    }
}

fn store_change(volume: &Volume, order: StoreOrder) -> Result<StoreChange> {
    let log = volume.log();
    let nested = |new: &&str| {
        log.stores()
            .iter()
            .any(|store| store.location != *new && stores::overlap(&store.location, new))
    };
    if let Some(new) = order.new_location().filter(nested) {
        return Err(Failure::new(
            format!("{new} and one of the volume's stores are inside one another"),
            "give each store a place of its own",
        ));
    }
    Ok(match order {
        StoreOrder::Add { location, need } => StoreChange::Add {
            store: log.connect(&location)?,
            need,
        },
        StoreOrder::AddCopy {
            location,
            lock: None,
        } => StoreChange::AddCopy(log.connect(&location)?),
        StoreOrder::AddCopy {
            location,
            lock: Some(span),
        } => {
            if !stores::is_remote(location.as_ref()) {
                return Err(Failure::new(
                    "only a bucket can lock what it holds",
                    "give s3://bucket/prefix, of a bucket that has Object Lock",
                ));
            }
            if !LOCK_SPANS.contains(&span) {
                return Err(Failure::new(
                    "a lock lasts from a second to ten years",
                    "give a span like 30d",
                ));
            }
            StoreChange::AddCopy(log.connect(&annal_store::with_lock(&location, span))?)
        }
        StoreOrder::Remove { location, need } => StoreChange::Remove { location, need },
        StoreOrder::Replace { old, new } => {
            if log.store_at(&old).is_some_and(|old| old.lock.is_some()) {
                return Err(Failure::new(
                    "it is a locked copy, and its replacement would not be",
                    "add the new one with --copy --lock, and then remove the old",
                ));
            }
            StoreChange::Replace {
                location: old,
                store: log.connect(&new)?,
            }
        }
        StoreOrder::Need(need) => StoreChange::Need(need),
    })
}
