//! `annal pin` and `annal sync`, and how pinned folders and their conflicts are shown.

use std::ffi::OsStr;

use annal_api::commands::{ShowStatus, StatusReply};
use annal_api::text::{printable, show_size};
use annal_api::{DaemonReply, Failure, PinOrder, Request, Result};
use annal_offline::PinsReport;
use annal_volume::ConflictInfo;
use serde_json::{Value, json};

use super::Answer;
use crate::cli::{Global, Pin};
use crate::output::{
    Progress, announce, confirm, local_minute, quoted, say, timestamp, warn, with_path,
};
use crate::target::Target;
use crate::units::count;

/// Returns how many conflicts the daemon has told of.
fn order(target: &Target, order: PinOrder) -> Result<u64> {
    let daemon = target.daemon().ok_or_else(|| {
        Failure::new(
            "it is not in a mount",
            "mount annal://HOST:PORT/NAME, and name a folder there",
        )
    })?;
    let mut progress = Progress::default();
    let mut conflicts = 0;
    daemon.request(&Request::Pins(order), |reply| {
        match reply {
            DaemonReply::Fetched { done, total } => progress.set(done, total),
            DaemonReply::Settled(count) => conflicts = count,
            _ => {}
        }
        true
    })?;
    Ok(conflicts)
}

fn report(target: &Target) -> Result<Option<PinsReport>> {
    let mut report = None;
    target.ask_while(ShowStatus, |reply| {
        if let StatusReply::Pins(own) = reply {
            report = Some(own);
        }
        report.is_none()
    })?;
    Ok(report)
}

pub fn run(flags: &Global, pin: &Pin) -> Result<()> {
    let (target, path) = Target::followed_path(flags, &pin.path)?;
    if pin.list {
        for pin in report(&target)?.iter().flat_map(|report| &report.pins) {
            match (&pin.path, flags.json) {
                (Some(path), true) => say(with_path(json!({}), "path", &target.show_whole(path))),
                (Some(path), false) => say(printable(&target.show_whole(path))),
                (None, _) => {
                    warn("A pinned folder has been deleted, or is no longer yours to reach.")
                }
            }
        }
        return Ok(());
    }
    let shown = target.show_whole(&path);
    let done = if pin.remove {
        if pin.discard
            && let Some(report) = report(&target)?
        {
            let unsent = describe_unsent(&report).unwrap_or("nothing".into());
            let pins = count(report.pins.len() as u64, "pin");
            confirm(
                flags,
                &format!("This removes {pins}, and drops what is unsent: {unsent}."),
            )?;
        }
        order(
            &target,
            PinOrder::Remove {
                path,
                discards: pin.discard,
            },
        )?;
        "is no longer pinned"
    } else {
        order(&target, PinOrder::Add(path))?;
        "is all on this machine, and works with no server"
    };
    // The kernel has been told to drop its names, and a shell in the folder needs them.
    let _ = std::fs::metadata(OsStr::new(&std::env::var_os("PWD").unwrap_or_default()));
    if flags.json {
        say(with_path(json!({ "pinned": !pin.remove }), "path", &shown));
    }
    announce(flags, &format!("{} {done}.", quoted(&shown)));
    Ok(())
}

pub fn sync(flags: &Global, typed: &OsStr, only_latest: bool) -> Result<Answer> {
    let target = Target::volume(flags, typed)?;
    let count_told = order(&target, PinOrder::Settle { only_latest }).map_err(|failure| {
        let is_stuck = report(&target)
            .ok()
            .flatten()
            .is_some_and(|report| report.refusal.is_some() && report.unsent_bytes > 0);
        if is_stuck {
            Failure::new(failure.cause(), way_out(failure.hint()))
        } else {
            failure
        }
    })?;
    let mut conflicts = Vec::new();
    let mut user = None;
    if count_told > 0 {
        target.ask(ShowStatus, |reply| match reply {
            StatusReply::Conflict(conflict) => conflicts.push(conflict),
            StatusReply::Link(_, link) => user = Some(link.user),
            _ => {}
        })?;
    }
    conflicts.retain(|conflict| Some(target.user_name(conflict.user)) == user);
    let newest = &conflicts[conflicts.len().saturating_sub(count_told as usize)..];
    if flags.json {
        let listed: Vec<_> = newest
            .iter()
            .map(|conflict| conflict_as_json(&target, conflict))
            .collect();
        say(json!({ "conflicts": listed }));
    } else {
        for conflict in newest {
            say(describe_conflict(&target, conflict));
        }
    }
    if count_told == 0 {
        announce(flags, "Nothing is unsent or unfetched.");
        return Ok(Answer::Yes);
    }
    warn(
        &format!(
            "Nothing is unsent or unfetched. There were {}, and nothing was lost.",
            count(count_told, "conflict")
        )
        .replace("were 1 ", "was 1 "),
    );
    Ok(Answer::No)
}

/// For changes that the server refuses.
pub fn way_out(remedy: &str) -> String {
    let rescue = "copy what you need out of the pinned folders, and start afresh with `annal pin --remove --discard`";
    match remedy {
        "" => format!("your work is still on this machine: {rescue}"),
        _ => format!(
            "your work is still on this machine: {remedy}, and it is then sent; or take back what is refused, and run `annal sync --only-latest`; or {rescue}"
        ),
    }
}

pub fn describe_conflict(target: &Target, conflict: &ConflictInfo) -> String {
    let path = printable(&target.show_whole(&conflict.path));
    let user = target.user_name(conflict.user);
    let whose = if conflict.is_copy {
        format!("it is {user}'s side")
    } else {
        format!("{user}'s side came later")
    };
    format!(
        "{path}: {}",
        printable(format!("{}; {whose}", in_plain_words(&conflict.reason, &user)).as_bytes())
    )
}

/// A merge speaks of a branch and a target.
fn in_plain_words(reason: &str, user: &str) -> String {
    reason
        .replace("the branch", user)
        .replace("the target", "someone else")
}

pub fn conflict_as_json(target: &Target, conflict: &ConflictInfo) -> Value {
    let user = target.user_name(conflict.user);
    let object = json!({
        "reason": in_plain_words(&conflict.reason, &user),
        "user": user,
        "time": timestamp(conflict.time).to_string(),
        "copy": conflict.is_copy,
    });
    with_path(object, "path", &target.show_whole(&conflict.path))
}

pub fn describe_unsent(report: &PinsReport) -> Option<String> {
    let since = local_minute(report.unsent_since?);
    Some(format!(
        "{} in pinned folders, since {since}",
        show_size(report.unsent_bytes)
    ))
}
