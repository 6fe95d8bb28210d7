//! `annal snapshot` and `annal branch`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annal_api::text::printable;
use annal_api::{Result, commands as api};
use annal_volume::{BranchInfo, SnapshotInfo};
use serde_json::json;

use crate::cli::{BranchCommand, Global, SnapshotCommand};
use crate::output::{announce, local_time, quoted, say, timestamp};
use crate::target::Target;

pub fn snapshot(flags: &Global, command: &SnapshotCommand) -> Result<()> {
    match command {
        SnapshotCommand::List(of) => Target::volume(flags, &of.target)?
            .ask(api::ListSnapshots, |snapshot| {
                show_snapshot(flags, snapshot)
            }),
        SnapshotCommand::Create { target, name } => {
            let (typed, name) = match (target, name) {
                (Some(word), None) if is_a_name(flags, word) => (".".as_ref(), word.to_str()),
                (target, name) => (target.as_deref().unwrap_or(".".as_ref()), name.as_deref()),
            };
            let by_time = jiff::Timestamp::now()
                .strftime("snap-%Y%m%dT%H%M%S%.3fZ")
                .to_string();
            let chosen = name.unwrap_or(&by_time);
            let target = Target::volume(flags, typed)?;
            target.run(api::CreateSnapshot {
                name: chosen.into(),
            })?;
            match name {
                _ if flags.json => say(json!({ "name": chosen })),
                None => say(chosen),
                Some(_) => {}
            }
            let moment = quoted(&[&target.show(b"")[..], b"/.@@", chosen.as_bytes()].concat());
            let next = if target.is_in_a_mount() {
                format!("It is at {moment}")
            } else {
                format!(
                    "To get its files:\n  {} export {moment} --to DIR",
                    target.program()
                )
            };
            announce(
                flags,
                &format!("Made the snapshot {}. {next}", quoted(chosen.as_bytes())),
            );
            Ok(())
        }
        SnapshotCommand::Delete(named) => {
            let target = Target::volume(flags, named.target())?;
            let name = named.name()?;
            let proof = target.confirmed_proof(&format!(
                "What only the snapshot {name:?} keeps will be lost."
            ))?;
            target.run(api::DeleteSnapshot { name, proof })
        }
    }
}

/// Whether the only word after `snapshot create` is the snapshot's name. Anything that could be a
/// volume or a path is taken for the target.
fn is_a_name(flags: &Global, word: &OsStr) -> bool {
    let could_be_a_place = word.as_bytes().contains(&b'/')
        || flags.volume.as_deref() == Some(word)
        || matches!(word.as_bytes(), b"." | b"..")
        || (flags.volume.is_none() && Path::new(word).symlink_metadata().is_ok());
    word.to_str().is_some() && !could_be_a_place
}

pub fn branch(flags: &Global, command: &BranchCommand) -> Result<()> {
    match command {
        BranchCommand::List(of) => Target::volume(flags, &of.target)?.ask(
            api::ListBranches {
                counts_changes: true,
            },
            |branch| show_branch(flags, branch),
        ),
        BranchCommand::Create { named, from, lasts } => {
            let name = named.name()?;
            let target = Target::volume(flags, named.target())?;
            target.run(api::CreateBranch {
                name: name.clone(),
                from: from.clone(),
                lasts: *lasts,
            })?;
            if flags.json {
                say(json!({ "name": name }));
            }
            let name = quoted(name.as_bytes());
            let volume = match target.unmounted_volume() {
                Some(location) => quoted(location.as_bytes()),
                None => quoted(&target.show_whole(b"")),
            };
            announce(
                flags,
                &format!(
                    "Made the branch {name}. To work on it, and then bring that in:\n  \
                 annal mount --branch {name} {volume} DIR\n  annal merge {volume} {name}"
                ),
            );
            Ok(())
        }
        BranchCommand::Delete(named) => {
            let target = Target::volume(flags, named.target())?;
            let name = named.name()?;
            // One that cannot be reviewed can still be deleted.
            if let Ok(Some(summary)) = super::review::summary(&target, &name) {
                announce(
                    flags,
                    &format!("The branch {name:?} has what is not merged: {summary}."),
                );
            }
            let proof = target.confirmed_proof(&format!(
                "The changes on the branch {name:?} that have not been merged will be lost."
            ))?;
            target.run(api::DeleteBranch { name, proof })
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
        unmerged,
    }: BranchInfo,
) {
    if flags.json {
        let expires = expires.map(|time| timestamp(time).to_string());
        return say(
            json!({ "name": name, "time": timestamp(time).to_string(), "from": from, "expires": expires, "mounted": mounted, "unmerged": unmerged }),
        );
    }
    let remarks = [
        from.map(|from| format!("from {from}")),
        expires.map(|time| format!("until {}", local_time(time))),
        mounted.then(|| "mounted".into()),
        unmerged.map(|count| {
            if count == 0 {
                "all merged".into()
            } else {
                format!("{count} unmerged")
            }
        }),
    ];
    let line = format!(
        "{name:<24}  {}  {}",
        local_time(time),
        remarks.into_iter().flatten().collect::<Vec<_>>().join(", ")
    );
    say(printable(line.trim_end().as_bytes()));
}
