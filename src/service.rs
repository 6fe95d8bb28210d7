//! Answering a query, in a daemon or in the command's own process.

use annal_fs::Caller;
use annal_log::Cost;
use annal_volume::{Files, StoreChange, Volume};

use crate::control::{KeyOrder, Query, Replies, Reply, StoreOrder};
use crate::failure::{Failure, Result};
use crate::stores;

pub const RECOVERY_SLOT: &str = "recovery";

pub fn answer(files: &Files, caller: &Caller, query: Query, replies: Replies) -> Result<()> {
    let volume = files.volume();
    match query {
        Query::Status => replies(Reply::Status(volume.status())),
        Query::Versions { path } => {
            files.versions(caller, &path)?.into_iter().rev().all(|version| replies(Reply::Version(version)))
        }
        Query::Check { repair } => {
            let report = volume.check(repair, &mut |done, total| replies(Reply::Progress { done, total }))?;
            replies(Reply::Report(report))
        }
        Query::Stores(order) => {
            volume.change_stores(store_change(volume, order)?, &mut |done, total| {
                _ = replies(Reply::Progress { done, total })
            })?;
            replies(Reply::Status(volume.status()))
        }
        Query::Keys { passphrase, order } => return change_keys(volume, &passphrase, order, replies),
    };
    Ok(())
}

fn store_change(volume: &Volume, order: StoreOrder) -> Result<StoreChange> {
    let log = volume.log();
    let nested =
        |new: &&str| log.stores().iter().any(|store| store.location != *new && stores::overlap(&store.location, new));
    if let Some(new) = order.new_location().filter(nested) {
        return Err(Failure::new(
            format!("{new} and one of the volume's stores are inside one another"),
            "give each store a place of its own",
        ));
    }
    Ok(match order {
        StoreOrder::Add { location, need } => StoreChange::Add { store: log.connect(&location)?, need },
        StoreOrder::AddCopy(location) => StoreChange::AddCopy(log.connect(&location)?),
        StoreOrder::Remove { location, need } => StoreChange::Remove { location, need },
        StoreOrder::Replace { old, new } => StoreChange::Replace { location: old, store: log.connect(&new)? },
        StoreOrder::Need(need) => StoreChange::Need(need),
    })
}

fn change_keys(volume: &Volume, passphrase: &[u8], order: KeyOrder, replies: Replies) -> Result<()> {
    let log = volume.log();
    // Being at a mounted volume's keyboard must not be enough to take it over.
    let own_slot = log.slot_of(passphrase)?;
    let generation = log.key_generation();
    match &order {
        KeyOrder::List => {}
        KeyOrder::Add { name, new } => volume.change_slots(None, Some((name, new, Cost::DEFAULT)))?,
        KeyOrder::Change { name, new } => {
            let name = name.as_ref().unwrap_or(&own_slot);
            volume.change_slots(Some(name), Some((name, new, Cost::DEFAULT)))?;
        }
        KeyOrder::Remove(name) => volume.change_slots(Some(name), None)?,
        KeyOrder::Recovery(code) => {
            let earlier = log.slot_names().iter().any(|name| name == RECOVERY_SLOT).then_some(RECOVERY_SLOT);
            volume.change_slots(earlier, Some((RECOVERY_SLOT, code, Cost::LEAST)))?;
        }
        KeyOrder::Destroy => {
            log.destroy()?.into_iter().for_each(|store| _ = replies(Reply::KeepsOldKeys(store)));
            return Ok(());
        }
    }
    replies(Reply::Slots { names: log.slot_names(), generation: log.key_generation() });
    let missed = log.stores().into_iter().filter(|store| !store.answering && log.key_generation() > generation);
    missed.for_each(|store| _ = replies(Reply::KeepsOldKeys(store.location)));
    Ok(())
}
