//! The health of a volume, and its stores.

use annal_api::commands::{ChangeStores, Check, ShowStatus, StatusReply, StoreOrder};
use annal_api::{DaemonInfo, Failure, Result, stores};
use annal_volume::{StoreChange, Volume};

use crate::{Context, Handle, Replies};

impl Handle for ShowStatus {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        if context.has_daemon() {
            let points = context.mounts.iter().map(|(point, _)| point.clone());
            replies.send(StatusReply::Daemon(DaemonInfo::of_this_process(points)));
        }
        if let Some(served) = context.served {
            replies.send(StatusReply::Clients(served.clients()));
        }
        replies.send(StatusReply::Volume(context.volume.status()));
        Ok(())
    }
}

impl Handle for Check {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let report = context.volume.check(self.repair, &mut |done, total| {
            replies.progress(done, total)
        })?;
        replies.send(report);
        Ok(())
    }
}

impl Handle for ChangeStores {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        if let Some(new) = self.0.new_location()
            && let Some((point, _)) = context
                .mounts
                .iter()
                .find(|(point, _)| stores::overlap(new, point))
        {
            return Err(stores::overlap_failure(new, point));
        }
        let change = store_change(context.volume, self.0)?;
        context
            .volume
            .writer()?
            .change_stores(change, &mut replies.progress_bar())?;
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
        StoreOrder::AddCopy(location) => StoreChange::AddCopy(log.connect(&location)?),
        StoreOrder::Remove { location, need } => StoreChange::Remove { location, need },
        StoreOrder::Replace { old, new } => StoreChange::Replace {
            location: old,
            store: log.connect(&new)?,
        },
        StoreOrder::Need(need) => StoreChange::Need(need),
    })
}
