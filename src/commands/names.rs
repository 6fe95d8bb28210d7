//! `annal snapshot` and `annal branch`.

use annal_api::text::printable;
use annal_api::{Result, commands as api};
use annal_volume::{BranchInfo, SnapshotInfo};
use serde_json::json;

use crate::cli::{BranchCommand, Global, SnapshotCommand};
use crate::output::{local_time, say, timestamp};
use crate::target::Target;

pub fn snapshot(flags: &Global, command: &SnapshotCommand) -> Result<()> {
    match command {
        SnapshotCommand::List(of) => Target::volume(flags, &of.target)?
            .ask(api::ListSnapshots, |snapshot| {
                show_snapshot(flags, snapshot)
            }),
        SnapshotCommand::Create { target, name } => {
            let chosen = name.clone().unwrap_or_else(|| {
                jiff::Timestamp::now()
                    .strftime("snap-%Y%m%dT%H%M%S%.3fZ")
                    .to_string()
            });
            Target::volume(flags, target)?.run(api::CreateSnapshot {
                name: chosen.clone(),
            })?;
            match name {
                _ if flags.json => say(json!({ "name": chosen })),
                None => say(chosen),
                Some(_) => {}
            }
            Ok(())
        }
        SnapshotCommand::Delete(named) => {
            let target = Target::volume(flags, &named.target)?;
            let proof = target.confirmed_proof(&format!(
                "What only the snapshot {:?} keeps will be lost.",
                named.name
            ))?;
            target.run(api::DeleteSnapshot {
                name: named.name.clone(),
                proof,
            })
        }
    }
}

pub fn branch(flags: &Global, command: &BranchCommand) -> Result<()> {
    match command {
        BranchCommand::List(of) => Target::volume(flags, &of.target)?
            .ask(api::ListBranches, |branch| show_branch(flags, branch)),
        BranchCommand::Create { named, from, lasts } => {
            Target::volume(flags, &named.target)?.run(api::CreateBranch {
                name: named.name.clone(),
                from: from.clone(),
                lasts: *lasts,
            })?;
            if flags.json {
                say(json!({ "name": named.name }));
            }
            Ok(())
        }
        BranchCommand::Delete(named) => {
            let target = Target::volume(flags, &named.target)?;
            let proof = target.confirmed_proof(&format!(
                "The changes on the branch {:?} that have not been merged will be lost.",
                named.name
            ))?;
            target.run(api::DeleteBranch {
                name: named.name.clone(),
                proof,
            })
        }
    }
}

fn show_snapshot(flags: &Global, SnapshotInfo { name, time, branch }: SnapshotInfo) {
    if flags.json {
        return say(json!({ "name": name, "time": timestamp(time).to_string(), "branch": branch }));
    }
    let line = format!(
        "{name:<24}  {}  of {}",
        local_time(time),
        branch.as_deref().unwrap_or("a deleted branch")
    );
    say(printable(line.as_bytes()));
}

fn show_branch(
    flags: &Global,
    BranchInfo {
        name,
        from,
        time,
        expires,
        mounted,
    }: BranchInfo,
) {
    if flags.json {
        let expires = expires.map(|time| timestamp(time).to_string());
        return say(
            json!({ "name": name, "time": timestamp(time).to_string(), "from": from, "expires": expires, "mounted": mounted }),
        );
    }
    let remarks = [
        from.map(|from| format!("from {from}")),
        expires.map(|time| format!("until {}", local_time(time))),
        mounted.then(|| "mounted".into()),
    ];
    let line = format!(
        "{name:<24}  {}  {}",
        local_time(time),
        remarks.into_iter().flatten().collect::<Vec<_>>().join(", ")
    );
    say(printable(line.trim_end().as_bytes()));
}
