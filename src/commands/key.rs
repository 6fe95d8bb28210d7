//! `annal key`.

use annal_api::commands::{KeyOrder, KeysReply};
use annal_api::text::printable;
use annal_api::{Result, commands as api};
use annal_log::Cost;
use serde_json::json;

use super::Answer;
use crate::cli::{Global, KeyCommand};
use crate::output::{confirm, say, warn};
use crate::passphrase;
use crate::target::Target;

pub fn run(flags: &Global, command: &KeyCommand) -> Result<Answer> {
    let (KeyCommand::List { target }
    | KeyCommand::Add { target, .. }
    | KeyCommand::Change { target, .. }
    | KeyCommand::Remove { target, .. }
    | KeyCommand::Recovery { target }
    | KeyCommand::Destroy { target }) = command;
    let target = Target::volume(flags, target)?;
    let mut code = None;
    match command {
        KeyCommand::Remove { name, .. } => confirm(
            flags,
            &format!("The passphrase of the slot {name:?} will no longer open the volume."),
        )?,
        KeyCommand::Destroy { .. } => confirm(
            flags,
            "Nobody will ever be able to read the volume or its history again.",
        )?,
        _ => {}
    }
    // Destroying has its own way to the stores.
    let proof = match command {
        KeyCommand::Destroy { .. } => None,
        _ => target.proof()?,
    };
    let stretch_new =
        |new| passphrase::get_new(new).map(|new| passphrase::stretch(&new, Cost::DEFAULT));
    let order = match command {
        KeyCommand::List { .. } => KeyOrder::List,
        KeyCommand::Add { name, new, .. } => KeyOrder::Add {
            name: name.clone(),
            new: stretch_new(new)?,
        },
        KeyCommand::Change { name, new, .. } => KeyOrder::Change {
            name: name.clone(),
            new: stretch_new(new)?,
        },
        KeyCommand::Remove { name, .. } => KeyOrder::Remove(name.clone()),
        KeyCommand::Recovery { .. } => KeyOrder::Recovery(passphrase::stretch(
            code.insert(passphrase::recovery_code()),
            Cost::LEAST,
        )),
        KeyCommand::Destroy { .. } => KeyOrder::Destroy,
    };
    let mut answer = Answer::Yes;
    let take = |reply| match (reply, &code) {
        (KeysReply::Slots { .. }, Some(code)) => show_code(flags, code),
        (KeysReply::Slots { names, generation }, None) => {
            for name in names {
                if flags.json {
                    say(json!({ "name": name, "generation": generation }))
                } else {
                    say(printable(name.as_bytes()))
                }
            }
        }
        (KeysReply::Locked(store), _) => {
            warn(&format!(
                "warning: {} keeps the old key slots until its lock ends",
                printable(store.as_bytes())
            ));
            if matches!(command, KeyCommand::Destroy { .. }) {
                answer = Answer::No;
            }
        }
        (KeysReply::KeepsOldKeys(store), _) => {
            warn(&format!(
                "warning: {} was not reached, and still has the old key slots",
                printable(store.as_bytes())
            ));
            if !matches!(command, KeyCommand::Add { .. }) {
                answer = Answer::No;
            }
        }
    };
    match order {
        KeyOrder::Destroy => target.destroy_keys(take)?,
        order => target.ask(api::ManageKeys { proof, order }, take)?,
    }
    Ok(answer)
}

pub fn show_code(flags: &Global, code: &[u8]) {
    let code = String::from_utf8_lossy(code);
    if flags.json {
        return say(json!({ "code": code }));
    }
    warn(
        "This code works as a passphrase, and is not shown again. Keep it away from this machine.",
    );
    say(code);
}
