//! `annal key`.

use serde_json::json;

use super::Answer;
use crate::cli::{Global, KeyCommand};
use crate::control::{KeyOrder, Query, Reply};
use crate::failure::Result;
use crate::output::{confirm, printable, say, warn};
use crate::passphrase;
use crate::target::Target;

pub fn run(flags: &Global, command: &KeyCommand) -> Result<Answer> {
    let (KeyCommand::List { target }
    | KeyCommand::Add { target, .. }
    | KeyCommand::Change { target, .. }
    | KeyCommand::Remove { target, .. }
    | KeyCommand::Recovery { target }
    | KeyCommand::Destroy { target }) = command;
    let (target, mut code) = (Target::volume(flags, target)?, None);
    match command {
        KeyCommand::Remove { name, .. } => {
            confirm(flags, &format!("The passphrase of the slot {name:?} will no longer open the volume."))?
        }
        KeyCommand::Destroy { .. } => {
            confirm(flags, "Nobody will ever be able to read the volume or its history again.")?
        }
        _ => {}
    }
    let passphrase = target.passphrase()?;
    let order = match command {
        KeyCommand::List { .. } => KeyOrder::List,
        KeyCommand::Add { name, new, .. } => KeyOrder::Add { name: name.clone(), new: passphrase::get_new(new)? },
        KeyCommand::Change { name, new, .. } => KeyOrder::Change { name: name.clone(), new: passphrase::get_new(new)? },
        KeyCommand::Remove { name, .. } => KeyOrder::Remove(name.clone()),
        KeyCommand::Recovery { .. } => KeyOrder::Recovery(code.insert(passphrase::recovery_code()).clone()),
        KeyCommand::Destroy { .. } => KeyOrder::Destroy,
    };
    let mut answer = Answer::Yes;
    target.ask(Query::Keys { passphrase, order }, &mut |reply| {
        match (reply, &code) {
            (Reply::Slots { .. }, Some(code)) => show_code(flags, code),
            (Reply::Slots { names, generation }, None) => {
                names.iter().for_each(|name| {
                    if flags.json {
                        say(json!({ "name": name, "generation": generation }))
                    } else {
                        say(printable(name.as_bytes()))
                    }
                });
            }
            (Reply::KeepsOldKeys(store), _) => {
                warn(&format!(
                    "warning: {} was not reached, and still has the old key slots",
                    printable(store.as_bytes())
                ));
                if !matches!(command, KeyCommand::Add { .. }) {
                    answer = Answer::No;
                }
            }
            _ => {}
        }
        true
    })?;
    Ok(answer)
}

pub fn show_code(flags: &Global, code: &[u8]) {
    let code = String::from_utf8_lossy(code);
    if flags.json {
        return say(json!({ "code": code }));
    }
    warn("This code works as a passphrase, and is not shown again. Keep it away from this machine.");
    say(code);
}
