//! The commands that limit, measure and free space: `retain`, `quota`, `history`, `forget`, `gc` and `du`.

use std::ffi::OsStr;

use annal_volume::{Collected, Forgotten, Policy, Remnant, Space};
use serde_json::json;

use super::Answer;
use crate::cli::{Global, Limit, Switch, Switching};
use crate::control::{PastQuery, Query, Reply};
use crate::failure::{Failure, Result};
use crate::output::{confirm, printable, progress_bar, say, show_progress, warn, with_path};
use crate::target::Target;
use crate::units::{count, show_size};

const ENTRIES_SHOWN: usize = 20;

/// Shows progress, and returns the answer that `pick` takes.
fn ask<T>(target: &Target, query: PastQuery, pick: impl Fn(Reply) -> Option<T>) -> Result<T> {
    let (bar, mut answer) = (progress_bar(), None);
    target.ask(Query::Past(query), &mut |reply| {
        match reply {
            Reply::Progress { done, total } => show_progress(&bar, done, total),
            reply => answer = pick(reply).or(answer.take()),
        }
        true
    })?;
    answer.ok_or_else(|| Failure::new("the daemon gave no answer", "if annal was upgraded, unmount and mount again"))
}

fn limits(target: &Target, query: PastQuery) -> Result<(Policy, Option<u64>, u64)> {
    ask(target, query, |reply| {
        if let Reply::Limits { policy, quota_bytes, stored_bytes } = reply {
            Some((policy, quota_bytes, stored_bytes))
        } else {
            None
        }
    })
}

pub fn retain(flags: &Global, typed: &OsStr, new: Option<&Policy>) -> Result<()> {
    let target = if new.is_some() { Target::whole_volume(flags, typed)? } else { Target::volume(flags, typed)? };
    if let Some(new) = new.filter(|_| !flags.yes) {
        let old = limits(&target, PastQuery::Limits)?.0;
        if new.is_shorter_than(&old) {
            confirm(flags, &format!("History that {old} keeps and {new} does not will be lost."))?;
        }
    }
    let policy = limits(&target, new.cloned().map_or(PastQuery::Limits, PastQuery::SetPolicy))?.0.to_string();
    say(if flags.json { json!({ "policy": policy }).to_string() } else { policy });
    Ok(())
}

pub fn quota(flags: &Global, typed: &OsStr, new: Option<Limit>) -> Result<()> {
    let query = new.map_or(PastQuery::Limits, |Limit(bytes)| PastQuery::SetQuota(bytes));
    let target = if new.is_some() { Target::whole_volume(flags, typed)? } else { Target::volume(flags, typed)? };
    let (_, quota, stored) = limits(&target, query)?;
    if flags.json {
        say(json!({ "quota_bytes": quota, "stored_bytes": stored }))
    } else {
        show_quota(quota, stored)
    }
    Ok(())
}

pub fn show_quota(quota: Option<u64>, used: u64) {
    match quota {
        Some(quota) => say(format!("{} of {} is used.", show_size(used), show_size(quota))),
        None => say(format!("{} is used, and there is no quota.", show_size(used))),
    }
}

pub fn switch(flags: &Global, Switching { switch, path, glob }: &Switching) -> Result<()> {
    let ((target, path), off) = (Target::path(flags, path)?, *switch == Switch::Off);
    let query = PastQuery::SetHistory { path, off, glob: glob.clone() };
    let folders = ask(&target, query, |reply| if let Reply::Switched(folders) = reply { Some(folders) } else { None })?;
    let (state, later) =
        (if off { "off" } else { "on" }, if glob.is_some() { ", and for later ones of that name" } else { "" });
    say(if flags.json {
        json!({ "history": state, "folders": folders }).to_string()
    } else {
        format!("Turned history {state} for {}{later}.", count(folders, "folder"))
    });
    Ok(())
}

pub fn forget(flags: &Global, typed: &OsStr, keeps_present: bool) -> Result<Answer> {
    let (target, path) = Target::path(flags, typed)?;
    let what = if keeps_present { "Every earlier version of" } else { "The present and all the past of" };
    confirm(
        flags,
        &format!("{what} {} will be erased, from snapshots and branches too.", printable(&target.show(&path))),
    )?;
    let query = PastQuery::Forget { path, keeps_present, passphrase: target.passphrase()? };
    let Forgotten { erased, copies, unfinished } =
        ask(&target, query, |reply| if let Reply::Forgotten(done) = reply { Some(done) } else { None })?;
    for Remnant { path, branch, is_present } in &copies {
        let (path, place) = (target.show(path), if *is_present { "" } else { "the history of " });
        let on = match branch.as_deref() {
            Some("main") => String::new(),
            branch => format!(
                ", on {}",
                branch.map_or("a deleted branch".into(), |name| format!("the branch {}", printable(name.as_bytes())))
            ),
        };
        match flags.json {
            true => say(with_path(json!({ "kind": "copy", "branch": branch, "present": is_present }), "path", &path)),
            false => say(format!("Some of it remains in {place}{}{on}", printable(&path))),
        }
    }
    match &unfinished {
        _ if flags.json => {
            say(json!({ "kind": "summary", "erased": erased, "copies": copies.len(), "unfinished": unfinished }))
        }
        Some(why) => warn(&format!(
            "It can no longer be opened, but the stores may still hold it: {}.\nA mount or `annal gc` finishes this once every store is there.",
            printable(why.as_bytes())
        )),
        None if copies.is_empty() => say("It is erased from the stores."),
        None => say("The path is erased. What is listed above is still in the stores; forget that too if it must go."),
    }
    Ok(if unfinished.is_some() { Answer::No } else { Answer::Yes })
}

pub fn collect(flags: &Global, typed: &OsStr, dry_run: bool, trusts_clock: bool) -> Result<()> {
    let target = Target::volume(flags, typed)?;
    if trusts_clock {
        confirm(flags, "If the clock is wrong, history will be thinned too early.")?;
    }
    let collected = ask(&target, PastQuery::Collect { dry_run, trusts_clock }, |reply| {
        if let Reply::Collected(done) = reply { Some(done) } else { None }
    })?;
    let Collected { freed_bytes, stored_bytes, paused, unfinished } = &collected;
    paused.iter().for_each(|why| warn(&format!("warning: no history was thinned: {why}")));
    unfinished
        .iter()
        .for_each(|why| warn(&format!("warning: some space was not freed: {}", printable(why.as_bytes()))));
    let (freed, stored) = (show_size(*freed_bytes), show_size(*stored_bytes));
    match dry_run {
        _ if flags.json => say(json!(collected)),
        true => say(format!("About {freed} can be freed, which would leave {stored}.")),
        false => say(format!("Freed {freed}, which leaves {stored}.")),
    }
    Ok(())
}

pub fn measure(flags: &Global, typed: &OsStr) -> Result<()> {
    let (target, path) = Target::path(flags, typed)?;
    let used = ask(&target, PastQuery::SpaceUse { path: path.clone() }, |reply| {
        if let Reply::SpaceUse(used) = reply { Some(used) } else { None }
    })?;
    if !flags.json {
        say(["present", "history", "snapshots", "branches", "total"].map(|title| format!("{title:>10}")).join("  "));
    }
    let entries = used.entries.iter().take(if flags.json { usize::MAX } else { ENTRIES_SHOWN });
    for (path, space) in [(path.clone(), &used.total)]
        .into_iter()
        .chain(entries.map(|(name, space)| ([&path[..], b"/", name].concat(), space)))
    {
        let (Space { present, history, snapshots, branches }, path) = (*space, target.show(&path));
        if flags.json {
            let sizes = json!({ "present_bytes": present, "history_bytes": history, "snapshot_bytes": snapshots, "branch_bytes": branches, "estimate": used.is_estimate });
            say(with_path(sizes, "path", &path));
        } else {
            let sizes =
                [present, history, snapshots, branches, space.sum()].map(|bytes| format!("{:>10}", show_size(bytes)));
            say(format!("{}  {}", sizes.join("  "), printable(if path.is_empty() { b"/" } else { &path })));
        }
    }
    if used.is_estimate && !flags.json {
        warn("These are estimates, from a sample of the content.");
    }
    Ok(())
}
