//! The commands that limit and free space: `retain`, `quota`, `history`, `forget` and `gc`.

use crate::cli::Forget;
use crate::output::{local_minute, timestamp};
use annal_volume::{Forecast, Forgetting};
use std::ffi::OsStr;

use annal_api::commands::Limits;
use annal_api::text::{printable, show_size};
use annal_api::{Result, commands as api};
use annal_volume::{Collected, Forgotten, Policy, Remnant};
use serde_json::json;

use super::Answer;
use crate::cli::{Global, Limit, Switch, Switching};
use crate::output::{confirm, say, warn, with_path};
use crate::target::Target;
use crate::units::count;

pub fn retain(flags: &Global, typed: &OsStr, new: Option<&Policy>) -> Result<()> {
    let limits = match new {
        Some(new) => set_policy(flags, &Target::whole_volume(flags, typed)?, new)?,
        None => Target::volume(flags, typed)?.get(api::ShowLimits)?,
    };
    let policy = limits.policy.to_string();
    if flags.json {
        say(json!({ "policy": policy, "budget_bytes": limits.budget_bytes }));
    } else {
        say(policy);
    }
    Ok(())
}

fn set_policy(flags: &Global, target: &Target, new: &Policy) -> Result<Limits> {
    let old = (!flags.yes)
        .then(|| target.get(api::ShowLimits))
        .transpose()?;
    let proof = match old
        .map(|limits| limits.policy)
        .filter(|old| new.is_shorter_than(old))
    {
        Some(old) => target.confirmed_proof(&format!(
            "History that {old} keeps and {new} does not will be lost."
        ))?,
        None => target.offered_proof()?,
    };
    target.get(api::SetPolicy {
        policy: new.clone(),
        proof,
    })
}

pub fn forecast(flags: &Global, typed: &OsStr, new: Option<&Policy>) -> Result<()> {
    let forecast = Target::whole_volume(flags, typed)?.get(api::ForecastPolicy(new.cloned()))?;
    let Forecast {
        collected,
        moments_since,
        lost_moments,
        lost_saves,
        over_budget_bytes,
    } = forecast;
    if flags.json {
        say(json!({
            "dry_run": true,
            "freed_bytes": collected.freed_bytes,
            "stored_bytes": collected.stored_bytes,
            "moments_since": moments_since.map(|time| timestamp(time).to_string()),
            "lost_moments": lost_moments,
            "lost_saves": lost_saves,
            "over_budget_bytes": over_budget_bytes,
            "paused": collected.paused,
        }));
        return Ok(());
    }
    if let Some(why) = &collected.paused {
        warn(&format!("warning: no history is being thinned: {why}"));
    }
    if let Some(time) = moments_since {
        say(format!(
            "The moments before {} would be thinned.",
            local_minute(time)
        ));
    }
    if lost_moments + lost_saves > 0 {
        say(format!(
            "Of what was thinned before, {} and {} would go.",
            count(lost_moments, "moment"),
            count(lost_saves, "save")
        ));
    }
    if over_budget_bytes > 0 {
        say(format!(
            "The budget would take {} more, from the oldest moments first.",
            show_size(over_budget_bytes)
        ));
    }
    say(format!(
        "About {} would be freed, which would leave {}.",
        show_size(collected.freed_bytes),
        show_size(collected.stored_bytes)
    ));
    Ok(())
}

pub fn quota(flags: &Global, typed: &OsStr, new: Option<Limit>) -> Result<()> {
    let Limits {
        quota_bytes: quota,
        stored_bytes: stored,
        ..
    } = match new {
        Some(Limit(bytes)) => {
            let target = Target::whole_volume(flags, typed)?;
            target.get(api::SetQuota {
                bytes,
                proof: target.offered_proof()?,
            })?
        }
        None => Target::volume(flags, typed)?.get(api::ShowLimits)?,
    };
    if flags.json {
        say(json!({ "quota_bytes": quota, "stored_bytes": stored }))
    } else {
        show_quota(quota, stored)
    }
    Ok(())
}

pub fn show_quota(quota: Option<u64>, used: u64) {
    match quota {
        Some(quota) => say(format!(
            "{} of {} is used.",
            show_size(used),
            show_size(quota)
        )),
        None => say(format!(
            "{} is used, and there is no quota.",
            show_size(used)
        )),
    }
}

pub fn switch(flags: &Global, Switching { switch, path, glob }: &Switching) -> Result<()> {
    let (target, path) = Target::path(flags, path)?;
    let off = *switch == Switch::Off;
    let proof = if off { target.offered_proof()? } else { None };
    let api::Switched {
        folders,
        is_put_off,
    } = target.get(api::SetHistory {
        path,
        off,
        glob: glob.clone(),
        proof,
    })?;
    let verb = if is_put_off { "Will turn" } else { "Turned" };
    let state = if off { "off" } else { "on" };
    let later = if glob.is_some() {
        ", and for later ones of that name"
    } else {
        ""
    };
    say(if flags.json {
        json!({ "history": state, "folders": folders }).to_string()
    } else {
        format!(
            "{verb} history {state} for {}{later}.",
            count(folders, "folder")
        )
    });
    Ok(())
}

pub fn forget(flags: &Global, forget: &Forget) -> Result<Answer> {
    let (target, path) = Target::path(flags, &forget.path)?;
    let shown = printable(&target.show_whole(&path));
    let (what, part) = match &forget.before {
        Some(moment) => (
            Forgetting::Before(moment.clone()),
            format!(
                "Each version of {shown} that was gone by {}",
                printable(moment.as_bytes())
            ),
        ),
        None if forget.past => (
            Forgetting::Past,
            format!("Every earlier version of {shown}"),
        ),
        None => (
            Forgetting::Everything,
            format!("The present and all the past of {shown}"),
        ),
    };
    if forget.dry_run {
        let bytes = target.get(api::EstimateForgetting { path, what })?.bytes;
        if flags.json {
            say(json!({ "kind": "summary", "dry_run": true, "freed_bytes": bytes }));
        } else {
            say(format!(
                "{part} would be erased. That would free about {}.",
                show_size(bytes)
            ));
        }
        return Ok(Answer::Yes);
    }
    let reach = if forget.before.is_some() {
        "snapshots"
    } else {
        "snapshots and branches"
    };
    confirm(flags, &format!("{part} will be erased, from {reach} too."))?;
    let proof = target.proof()?;
    let Forgotten {
        erased,
        copies,
        unfinished,
        locked,
    } = target.get(api::Forget { path, what, proof })?;
    for location in &locked {
        warn(&format!(
            "warning: {} keeps it until its lock ends",
            printable(location.as_bytes())
        ));
    }
    for Remnant {
        path,
        branch,
        is_present,
    } in &copies
    {
        let path = target.show(path);
        let place = if *is_present { "" } else { "the history of " };
        let on = match branch.as_deref() {
            Some("main") => String::new(),
            branch => format!(
                ", on {}",
                branch.map_or("a deleted branch".into(), |name| format!(
                    "the branch {}",
                    printable(name.as_bytes())
                ))
            ),
        };
        if flags.json {
            say(with_path(
                json!({ "kind": "copy", "branch": branch, "present": is_present }),
                "path",
                &path,
            ))
        } else {
            say(format!(
                "Some of it remains in {place}{}{on}",
                printable(&path)
            ))
        }
    }
    match &unfinished {
        _ if flags.json => say(
            json!({ "kind": "summary", "erased": erased, "copies": copies.len(), "unfinished": unfinished, "locked": locked }),
        ),
        Some(why) => warn(&format!(
            "It can no longer be opened, but the stores may still hold it: {}.\n\
             A mount or `annal gc` finishes this once every store is there.",
            printable(why.as_bytes())
        )),
        None if forget.before.is_some() => say(format!(
            "Erased the older versions of {}.",
            count(erased, "file")
        )),
        None if copies.is_empty() && !locked.is_empty() => {
            say("It is erased from the other stores.")
        }
        None if copies.is_empty() => say("It is erased from the stores."),
        None => say(
            "The path is erased. What is listed above is still in the stores; forget that too \
             if it must go.",
        ),
    }
    Ok(if unfinished.is_some() || !locked.is_empty() {
        Answer::No
    } else {
        Answer::Yes
    })
}

pub fn collect(flags: &Global, typed: &OsStr, dry_run: bool, trusts_clock: bool) -> Result<()> {
    let target = Target::volume(flags, typed)?;
    if trusts_clock {
        confirm(
            flags,
            "If the clock is wrong, history will be thinned too early.",
        )?;
    }
    let proof = if trusts_clock { target.proof()? } else { None };
    let collected = target.get(api::Collect {
        dry_run,
        trusts_clock,
        proof,
    })?;
    let Collected {
        freed_bytes,
        stored_bytes,
        paused,
        unfinished,
    } = &collected;
    for why in paused.iter() {
        warn(&format!("warning: no history was thinned: {why}"));
    }
    for why in unfinished.iter() {
        warn(&format!(
            "warning: some space was not freed: {}",
            printable(why.as_bytes())
        ));
    }
    let freed = show_size(*freed_bytes);
    let stored = show_size(*stored_bytes);
    match dry_run {
        _ if flags.json => say(json!(collected)),
        true => say(format!(
            "About {freed} can be freed, which would leave {stored}."
        )),
        false => say(format!("Freed {freed}, which leaves {stored}.")),
    }
    Ok(())
}
