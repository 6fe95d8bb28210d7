//! Listing and changing key slots.

use std::time::Duration;

use annal_api::commands::{KeyOrder, KeyTried, KeysReply, ManageKeys, RECOVERY_SLOT, TryKey};
use annal_api::{Failure, Result};
use annal_volume::Volume;

use crate::{Context, Handle, Replies};

impl Handle for TryKey {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let mut tried = KeyTried::default();
        if context.caller.is_root() {
            tried.stretchings = context.volume.log().stretchings();
            tried.opens = context.slot_of(&self.0).is_ok();
        }
        replies.send(tried);
        Ok(())
    }
}

impl Handle for ManageKeys {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let destroys = matches!(self.order, KeyOrder::Destroy);
        let is_in_cluster = context.served.is_some_and(|served| served.is_in_cluster());
        let own_slot = context.slot_of(&self.proof)?;
        manage(context.volume, own_slot, self.order, is_in_cluster, replies)?;
        if destroys && let Some(served) = context.served {
            served.close(Duration::ZERO);
        }
        Ok(())
    }
}

fn manage(
    volume: &Volume,
    own_slot: String,
    order: KeyOrder,
    is_in_cluster: bool,
    replies: &Replies<KeysReply>,
) -> Result<()> {
    let log = volume.log();

    let slots = || (log.slot_names(), log.key_generation());
    let before = slots();
    let ended = match &order {
        KeyOrder::Change { name, .. } => Some(name.as_deref().unwrap_or(&own_slot)),
        KeyOrder::Remove(name) => Some(&name[..]),
        KeyOrder::Recovery(_) => Some(RECOVERY_SLOT),
        _ => None,
    };
    if let Some(name) =
        ended.filter(|name| is_in_cluster && log.own_slot().is_ok_and(|own| own == *name))
    {
        return Err(Failure::new(
            format!("the cluster's servers open the volume with the slot {name}"),
            "add a slot to each volume with `annal key add`, restart the servers with its \
             passphrase, and then remove this one",
        ));
    }
    let is_given_a_passphrase = match &order {
        KeyOrder::Add { name, .. } => name == RECOVERY_SLOT,
        KeyOrder::Change { .. } => ended == Some(RECOVERY_SLOT),
        _ => false,
    };
    if is_given_a_passphrase {
        return Err(Failure::new(
            "the slot `recovery` is for the code, and `annal key recovery` would replace a \
             passphrase in it",
            "name another slot, as in `annal key change TARGET default`",
        ));
    }
    let tell_of_locks = || {
        for store in log
            .stores()
            .into_iter()
            .filter(|store| store.lock.is_some())
        {
            replies.send(KeysReply::Locked(store.location));
        }
    };
    let changed = match &order {
        KeyOrder::List => Ok(()),
        KeyOrder::Add { name, new } => volume.writer()?.change_slots(None, Some((name, new))),
        KeyOrder::Change { name, new } => {
            let name = name.as_ref().unwrap_or(&own_slot);
            volume.writer()?.change_slots(Some(name), Some((name, new)))
        }
        KeyOrder::Remove(name) => volume.writer()?.change_slots(Some(name), None),
        KeyOrder::Recovery(code) => {
            let earlier = before
                .0
                .iter()
                .any(|name| name == RECOVERY_SLOT)
                .then_some(RECOVERY_SLOT);
            volume
                .writer()?
                .change_slots(earlier, Some((RECOVERY_SLOT, code)))
        }
        KeyOrder::Destroy => {
            for store in log.destroy()? {
                replies.send(KeysReply::KeepsOldKeys(
                    annal_store::split_lock(&store).0.into(),
                ));
            }
            tell_of_locks();
            return Ok(());
        }
    };
    let has_changed = slots() != before;
    let changed = match changed {
        Err(error) if !has_changed => return Err(error.into()),
        changed => changed,
    };
    replies.send(KeysReply::Slots {
        names: log.slot_names(),
        generation: log.key_generation(),
    });
    if log.key_generation() > before.1 {
        tell_of_locks();
    }
    let missed = log
        .stores()
        .into_iter()
        .filter(|store| !store.answering && has_changed);
    for store in missed {
        replies.send(KeysReply::KeepsOldKeys(store.location));
    }
    changed.map_err(|error| {
        Failure::new(
            error,
            "keep both the old passphrase or code and the new one, until `annal status` says ok",
        )
        .during("the keys have been changed, but perhaps not in the stores")
    })
}
