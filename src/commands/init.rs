//! `annal init`.

use annal_api::commands::RECOVERY_SLOT;
use annal_api::text::printable;
use annal_api::{Failure, Passphrase, Result, stores};
use annal_daemon::Plan;
use annal_env::Env;
use annal_log::{Cost, Settings};
use serde_json::json;

use crate::cli::{Global, Init};
use crate::output::{ask, quoted, say};
use crate::passphrase;

pub fn run(flags: &Global, init: &Init) -> Result<()> {
    let locations: Vec<String> = init
        .stores
        .iter()
        .map(|store| stores::locate(store))
        .collect::<Result<_>>()?;
    create(flags, &locations, init.need)?;
    if !flags.json {
        say(format!(
            "To use it:\n  annal mount {} DIR",
            quoted(locations[0].as_bytes())
        ));
    }
    Ok(())
}

/// Returns the passphrase, for a mount that follows.
pub fn create(flags: &Global, locations: &[String], need: Option<usize>) -> Result<Passphrase> {
    for (at, location) in locations.iter().enumerate() {
        if let Some(other) = locations[..at]
            .iter()
            .find(|other| stores::overlap(other, location))
        {
            return Err(Failure::new(
                format!("{other} and {location} are the same store, or one is inside the other"),
                "give each store a place of its own",
            ));
        }
    }
    let stores: Vec<_> = locations
        .iter()
        .map(|location| stores::connect(location))
        .collect();
    let count = stores.len();
    let need = need.unwrap_or(stores.len().max(2) - 1);
    annal_log::check_fit(&stores, need)?;
    let plan = Plan::new(locations[0].clone(), true)?;
    let passphrase = passphrase::get(flags, true)?;
    annal_log::create(
        &Env::system(),
        &stores,
        need,
        Settings::default(),
        &passphrase,
        Cost::DEFAULT,
    )?;
    // Opening it makes the root folder, and shows that it can be opened.
    let session = plan.open(&passphrase)?;
    let wants_code = !flags.json
        && !flags.yes
        && ask("Make a recovery code, in case the passphrase is forgotten?") == Some(true);
    let code = wants_code.then(passphrase::recovery_code);
    if let Some(code) = &code {
        session.volume.writer()?.change_slots(
            None,
            Some((RECOVERY_SLOT, &passphrase::stretch(code, Cost::LEAST))),
        )?;
    }
    session.volume.close()?;
    for store in stores.iter().filter(|store| store.is_versioned()) {
        super::store::warn_of_versions(store.location());
    }
    if flags.json {
        say(
            json!({ "volume": session.volume.log().keys().volume().to_string(), "stores": locations, "need": need }),
        );
        return Ok(passphrase);
    }
    say(format!(
        "Made a volume in {}.",
        printable(locations.join(", ").as_bytes())
    ));
    say(survival(count, need));
    say(format!(
        "History is kept by the policy {}, which `annal retain` changes.",
        session.volume.policy()
    ));
    say("Without the passphrase, nothing can be read.");
    if let Some(code) = code {
        super::key::show_code(flags, &code);
    }
    Ok(passphrase)
}

pub fn survival(stores: usize, need: usize) -> String {
    match stores - need {
        0 if stores == 1 => "The volume has one store, and does not survive the loss of it.".into(),
        0 => format!("The volume needs all {stores} stores, and does not survive the loss of any."),
        spare => format!("The volume survives the loss of any {spare} of its {stores} stores."),
    }
}
