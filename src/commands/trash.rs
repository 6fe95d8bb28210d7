//! `annal trash`.

use annal_api::Result;
use annal_api::commands::{self as api, TrashEntry};
use annal_api::text::{printable, show_size};
use annal_volume::TrashInfo;
use annal_volume::TrashKind;
use serde_json::{Value, json};

use crate::cli::{Global, TrashCommand};
use crate::output::{confirm, local_minute, say, timestamp};
use crate::target::Target;
use crate::units::count;

pub fn run(flags: &Global, command: &TrashCommand) -> Result<()> {
    match command {
        TrashCommand::List(of) => {
            Target::volume(flags, &of.target)?.ask(api::ListTrash, |entry| show(flags, entry))
        }
        TrashCommand::Restore {
            target,
            name,
            new_name,
        } => {
            let target = Target::volume(flags, &target.target)?;
            let command = api::RestoreFromTrash {
                name: name.clone(),
                new_name: new_name.clone(),
                proof: target.offered_proof()?,
            };
            target.ask(command, |info| {
                show_restored(flags, &info, new_name.as_ref().unwrap_or(&info.name))
            })
        }
        TrashCommand::Empty { target, name } => {
            let target = Target::volume(flags, &target.target)?;
            confirm(flags, "What only the trash keeps will be lost.")?;
            let mut destroyed = 0;
            target.ask(
                api::EmptyTrash {
                    name: name.clone(),
                    proof: target.proof()?,
                },
                |info| {
                    destroyed += 1;
                    if flags.json {
                        say(as_json(&info));
                    }
                },
            )?;
            if !flags.json {
                say(format!(
                    "Took {} out of the trash for good. `annal gc` frees the space now.",
                    count(destroyed, "thing")
                ));
            }
            Ok(())
        }
    }
}

fn as_json(info: &TrashInfo) -> Value {
    json!({ "number": info.id, "name": info.name, "kind": info.kind, "expires": timestamp(info.expires).to_string() })
}

fn show(flags: &Global, TrashEntry { info, bytes }: TrashEntry) {
    if flags.json {
        let mut object = as_json(&info);
        object["bytes"] = json!(bytes);
        return say(object);
    }
    let TrashInfo {
        id,
        name,
        kind,
        expires,
    } = info;
    let line = format!(
        "#{:<4} {:<8}  until {}  {:>10}  {name}",
        id.0,
        kind.to_string(),
        local_minute(expires),
        show_size(bytes)
    );
    say(printable(line.as_bytes()));
}

fn show_restored(flags: &Global, info: &TrashInfo, name: &str) {
    if flags.json {
        return say(as_json(info));
    }
    let done = match info.kind {
        TrashKind::Alarm => "The alarm is up again.".into(),
        TrashKind::History => format!("History stays on for {name}."),
        TrashKind::Need => "As many stores stay needed as now.".into(),
        kind => format!("Restored the {kind} {name}."),
    };
    say(printable(done.as_bytes()));
}
