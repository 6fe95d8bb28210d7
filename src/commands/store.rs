//! `annal store`.

use annal_api::commands::{StatusReply, StoreOrder};
use annal_api::text::{printable, show_size};
use annal_api::{Result, commands as api};
use annal_log::{StoreRole, StoreStatus};
use annal_volume::Status;
use serde_json::{Value, json};

use crate::cli::{Global, StoreCommand};
use crate::output::{local_time, say, timestamp};
use crate::stores::locate;
use crate::target::Target;
use crate::units::count;

pub fn run(flags: &Global, command: &StoreCommand) -> Result<()> {
    let (target, order) = match command {
        StoreCommand::List(of) => (&of.target, None),
        StoreCommand::Add {
            target,
            store,
            copy: true,
            ..
        } => (target, Some(StoreOrder::AddCopy(locate(store)?))),
        StoreCommand::Add {
            target,
            store,
            need,
            ..
        } => (
            target,
            Some(StoreOrder::Add {
                location: locate(store)?,
                need: *need,
            }),
        ),
        StoreCommand::Remove {
            target,
            store,
            need,
        } => (
            target,
            Some(StoreOrder::Remove {
                location: locate(store)?,
                need: *need,
            }),
        ),
        StoreCommand::Replace { target, old, new } => (
            target,
            Some(StoreOrder::Replace {
                old: locate(old)?,
                new: locate(new)?,
            }),
        ),
        StoreCommand::Need { target, need } => (target, Some(StoreOrder::Need(*need))),
    };
    let target = Target::volume(flags, target)?;
    let Some(order) = order else {
        return target.ask(api::ShowStatus, |reply| {
            if let StatusReply::Volume(status) = reply {
                list(flags, &status);
            }
        });
    };
    let added = order.new_location().map(str::to_owned);
    let status = target.get(api::ChangeStores(order))?;
    if let Some(added) = added
        && status
            .stores
            .iter()
            .any(|store| store.versioned && store.location == added)
    {
        warn_of_versions(&added);
    }
    list(flags, &status);
    Ok(())
}

fn list(flags: &Global, status: &Status) {
    if flags.json {
        for store in &status.stores {
            say(as_json(store));
        }
        return;
    }
    if status.stores.is_empty() {
        return crate::output::warn("Only an admin is shown the stores.");
    }
    for store in &status.stores {
        say(describe(store));
    }
    let members = status
        .stores
        .iter()
        .filter(|store| store.role == StoreRole::Member)
        .count();
    say(super::init::survival(members, status.need));
    if status
        .stores
        .iter()
        .any(|store| store.role == StoreRole::Copy)
    {
        say("After a worse loss, a copy has all but its last seconds, unless it is behind.");
    }
}

pub fn warn_of_versions(location: &str) {
    crate::output::warn(&format!(
        "warning: the bucket of {} is versioned, so it keeps, and charges for, all that annal \
         deletes, even by `forget` or `key destroy`; give it a lifecycle rule that expires old \
         versions",
        printable(location.as_bytes())
    ));
}

pub fn as_json(store: &StoreStatus) -> Value {
    let mut object = json!(store);
    object["last_scrub"] = json!(store.last_scrub.map(|time| timestamp(time).to_string()));
    object
}

pub fn describe(store: &StoreStatus) -> String {
    let state = match (store.role, store.answering, store.behind) {
        (StoreRole::Evicted, ..) => "evicted",
        (_, false, _) => "away",
        (StoreRole::Leaving, ..) => "leaving",
        (_, _, true) => "catching up",
        _ => "ok",
    };
    let notes = [
        (store.role == StoreRole::Copy).then(|| "a copy".to_owned()),
        store.versioned.then(|| "versioned".to_owned()),
        (store.lag_bytes > 0).then(|| format!("{} behind", show_size(store.lag_bytes))),
        (store.errors > 0).then(|| count(store.errors, "error")),
        store
            .last_scrub
            .map(|time| format!("scrubbed {}", &local_time(time)[..10])),
    ];
    format!(
        "{}: {}",
        printable(store.location.as_bytes()),
        [state.to_owned()]
            .into_iter()
            .chain(notes.into_iter().flatten())
            .collect::<Vec<_>>()
            .join(", ")
    )
}
