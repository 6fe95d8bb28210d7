//! `annal store`.

use crate::output::local_minute;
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
            lock,
            ..
        } => (
            target,
            Some(StoreOrder::AddCopy {
                location: locate(store)?,
                lock: *lock,
            }),
        ),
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
    if let StoreOrder::AddCopy {
        lock: Some(span), ..
    } = &order
    {
        confirm_lock(flags, &target, *span)?;
    }
    let status = target.get(api::ChangeStores {
        order,
        proof: target.offered_proof()?,
    })?;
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

fn confirm_lock(flags: &Global, target: &Target, span: std::time::Duration) -> Result<()> {
    let mut bytes = 0;
    target.ask(api::ShowStatus, |reply| {
        if let StatusReply::Volume(status) = reply {
            let members = status
                .stores
                .iter()
                .filter(|store| store.role == StoreRole::Member)
                .count();
            bytes = status.stored_bytes / members.max(1) as u64 * status.need as u64;
        }
    })?;
    let until = jiff::Timestamp::now().as_nanosecond() + (span + span / 4).as_nanos() as i128;
    crate::output::warn(&format!(
        "About {} will be locked in at once, until {}, and after that whatever the volume holds \
         at each hour. Locks are renewed for as long as the volume needs what they are on. Until \
         one ends, nobody can delete that or stop paying for it, and neither `forget` nor `key \
         destroy` will reach it.",
        show_size(bytes),
        local_minute(until.try_into().unwrap_or(i64::MAX))
    ));
    crate::output::confirm(flags, "A lock cannot be lifted.")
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
    let copies = || {
        status
            .stores
            .iter()
            .filter(|store| store.role == StoreRole::Copy)
    };
    if copies().any(|copy| copy.lock.is_none()) {
        say("After a worse loss, a copy has all but its last seconds, unless it is behind.");
    }
    if copies().any(|copy| copy.lock.is_some()) {
        say(
            "A locked copy has all but the last hour, and opens with --as-of as it was at any \
             time.",
        );
    }
}

pub fn warn_of_versions(location: &str) {
    let rule = json!({ "Rules": [{
        "ID": "annal",
        "Status": "Enabled",
        "Filter": { "Prefix": annal_store::S3Address::parse(location).unwrap_or_default().key_prefix() },
        "NoncurrentVersionExpiration": { "NoncurrentDays": 7 },
        "Expiration": { "ExpiredObjectDeleteMarker": true },
    }] });
    crate::output::warn(&format!(
        "warning: the bucket of {} is versioned, so it keeps, and charges for, all that annal \
         deletes, even by `forget` or `key destroy`; add this to its lifecycle rules:\n  {}",
        printable(location.as_bytes()),
        printable(rule.to_string().as_bytes())
    ));
}

pub fn as_json(store: &StoreStatus) -> Value {
    let mut object = json!(store);
    object["last_scrub"] = json!(store.last_scrub.map(|time| timestamp(time).to_string()));
    object["lock"] = json!(store.lock.map(|lock| json!({ "seconds": lock.span_nanos / 1_000_000_000, "until": lock.until.map(|time| timestamp(time).to_string()) })));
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
        store.lock.map(|lock| {
            lock.until.map_or("locked".into(), |time| {
                format!("locked until {}", local_minute(time))
            })
        }),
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
