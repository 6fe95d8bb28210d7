//! The volume as a whole: its health, branches, alarm, trash and space.

use annal_api::commands::{
    AlarmReply, ClearAlarm, DeleteBranch, ListBranches, ListSnapshots, ListTrash, MeasureSpace,
    Measured, RestoreFromTrash, ShowAlarm, ShowLimits, ShowStatus, StatusReply, TrashEntry,
};
use annal_volume::Holder;
use annal_web::{Parameters, encode_path};
use serde_json::{Value, json};

use super::{Entrance, Lines, Result, millis, required};

const MAX_RUINED_FILES: usize = 500;
const MAX_HOLDERS: usize = 20;

pub fn status(entrance: &Entrance, _: &Parameters, lines: Lines) -> Result<()> {
    let mut conflicts = Vec::new();
    let mut alarm = Value::Null;
    entrance.ask_with_names(ShowStatus, |reply, names| {
        match reply {
            StatusReply::Conflict(own) => conflicts.push(json!({
                "path": encode_path(&own.path), "user": names.get(&own.user),
                "time": millis(own.time), "reason": own.reason,
            })),
            StatusReply::Outlook(outlook) => {
                alarm = json!(outlook.alarm.map(|own| json!({
                    "time": millis(own.time), "program": own.program, "snapshot": own.snapshot,
                })));
            }
            StatusReply::Volume(mut status) => {
                for store in &mut status.stores {
                    store.last_scrub = store.last_scrub.map(millis);
                }
                let mut line = json!(status);
                line["free_bytes"] = entrance.tree.files.usage().free_bytes.into();
                line["conflicts"] = std::mem::take(&mut conflicts).into();
                line["alarm"] = alarm.take();
                return lines(line);
            }
            _ => {}
        }
        true
    })
}

pub fn kept(entrance: &Entrance, _: &Parameters, lines: Lines) -> Result<()> {
    let limits = entrance
        .ask_all(ShowLimits)?
        .pop()
        .ok_or(annal_fs::Errno::IO)?;
    let snapshots = entrance.ask_all(ListSnapshots)?.into_iter();
    let snapshots = snapshots
        .map(|own| json!({ "name": own.name, "time": millis(own.time), "from": own.branch }));
    lines(json!({
        "policy": limits.policy.to_string(),
        "quota_bytes": limits.quota_bytes,
        "snapshots": snapshots.collect::<Value>(),
    }));
    Ok(())
}

pub fn branches(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let counts_changes = parameters.text("count").is_some();
    entrance.ask(ListBranches { counts_changes }, |own| {
        lines(json!({
            "name": own.name, "from": own.from, "time": millis(own.time),
            "expires": own.expires.map(millis), "is_in_use": own.mounted, "unmerged": own.unmerged,
        }))
    })
}

/// The files that it is about.
pub fn alarm(entrance: &Entrance, _: &Parameters, lines: Lines) -> Result<()> {
    let mut files = 0;
    entrance.ask(ShowAlarm, |reply| match reply {
        AlarmReply::Ruined(_) if files == MAX_RUINED_FILES => {
            lines(json!({ "is_cut": true }));
            false
        }
        AlarmReply::Ruined(file) => {
            files += 1;
            lines(json!({
                "path": encode_path(&file.path), "branch": file.branch, "version": file.version,
                "time": millis(file.time),
            }))
        }
        AlarmReply::Alarm(_) | AlarmReply::Decoy(_) => true,
    })
}

pub fn trash(entrance: &Entrance, _: &Parameters, lines: Lines) -> Result<()> {
    entrance.ask(ListTrash, |TrashEntry { info, bytes }| {
        lines(json!({
            "id": format!("#{}", info.id.0), "name": info.name, "kind": info.kind.to_string(),
            "expires": millis(info.expires), "bytes": bytes,
        }))
    })
}

pub fn space(entrance: &Entrance, _: &Parameters, lines: Lines) -> Result<()> {
    entrance.ask(
        MeasureSpace { path: Vec::new() },
        |Measured { used, trash }| {
            let describe = |(holder, bytes): &(Holder, u64)| {
                let (kind, name) = match holder {
                    Holder::Name(path) => ("history", encode_path(path)),
                    Holder::Snapshot(name) => ("snapshot", name.clone()),
                    Holder::Branch(name) => ("branch", name.clone()),
                    Holder::Trash(id) => {
                        let info = trash.iter().find(|info| info.id == *id);
                        (
                            "trash",
                            info.map_or(String::new(), |info| info.name.clone()),
                        )
                    }
                };
                json!({ "kind": kind, "name": name, "bytes": bytes })
            };
            let holders: Vec<_> = used
                .holders
                .iter()
                .take(MAX_HOLDERS)
                .map(describe)
                .collect();
            lines(json!({ "total": used.total, "holders": holders }))
        },
    )
}

/// The page has no passphrase, so what these take goes in the trash.
pub fn discard(entrance: &Entrance, parameters: &Parameters, _: Lines) -> Result<()> {
    let name = required(parameters, "branch")?;
    entrance.ask(DeleteBranch { name, proof: None }, |()| true)
}

pub fn clear_alarm(entrance: &Entrance, _: &Parameters, _: Lines) -> Result<()> {
    entrance.ask(ClearAlarm { proof: None }, |()| true)
}

pub fn restore_from_trash(entrance: &Entrance, parameters: &Parameters, _: Lines) -> Result<()> {
    let restore = RestoreFromTrash {
        name: Some(required(parameters, "id")?),
        new_name: None,
        proof: None,
    };
    entrance.ask(restore, |_| true)
}
