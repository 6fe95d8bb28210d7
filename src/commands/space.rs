//! The commands that limit, measure and free space: `retain`, `quota`, `history`, `forget`, `gc`
//! and `du`.

use std::ffi::OsStr;

use annal_api::commands::Limits;
use annal_api::text::{printable, show_size};
use annal_api::{Result, commands as api};
use annal_volume::{Collected, Forgotten, Policy, Remnant, Space};
use serde_json::json;

use super::Answer;
use crate::cli::{Global, Limit, Switch, Switching};
use crate::output::{confirm, say, warn, with_path};
use crate::target::Target;
use crate::units::count;

const ENTRIES_SHOWN: usize = 20;

pub fn retain(flags: &Global, typed: &OsStr, new: Option<&Policy>) -> Result<()> {
    let target = if new.is_some() {
        Target::whole_volume(flags, typed)?
    } else {
        Target::volume(flags, typed)?
    };
    if let Some(new) = new.filter(|_| !flags.yes) {
        let old = target.get(api::ShowLimits)?.policy;
        if new.is_shorter_than(&old) {
            confirm(
                flags,
                &format!("History that {old} keeps and {new} does not will be lost."),
            )?;
        }
    }
    let limits = match new {
        Some(policy) => target.get(api::SetPolicy {
            policy: policy.clone(),
        })?,
        None => target.get(api::ShowLimits)?,
    };
    let policy = limits.policy.to_string();
    say(if flags.json {
        json!({ "policy": policy }).to_string()
    } else {
        policy
    });
    Ok(())
}

pub fn quota(flags: &Global, typed: &OsStr, new: Option<Limit>) -> Result<()> {
    let Limits {
        quota_bytes: quota,
        stored_bytes: stored,
        ..
    } = match new {
        Some(Limit(bytes)) => Target::whole_volume(flags, typed)?.get(api::SetQuota { bytes })?,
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
    let folders = target
        .get(api::SetHistory {
            path,
            off,
            glob: glob.clone(),
        })?
        .folders;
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
            "Turned history {state} for {}{later}.",
            count(folders, "folder")
        )
    });
    Ok(())
}

pub fn forget(flags: &Global, typed: &OsStr, keeps_present: bool) -> Result<Answer> {
    let (target, path) = Target::path(flags, typed)?;
    let what = if keeps_present {
        "Every earlier version of"
    } else {
        "The present and all the past of"
    };
    confirm(
        flags,
        &format!(
            "{what} {} will be erased, from snapshots and branches too.",
            printable(&target.show(&path))
        ),
    )?;
    let proof = target.proof()?;
    let Forgotten {
        erased,
        copies,
        unfinished,
    } = target.get(api::Forget {
        path,
        keeps_present,
        proof,
    })?;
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
            json!({ "kind": "summary", "erased": erased, "copies": copies.len(), "unfinished": unfinished }),
        ),
        Some(why) => warn(&format!(
            "It can no longer be opened, but the stores may still hold it: {}.\n\
             A mount or `annal gc` finishes this once every store is there.",
            printable(why.as_bytes())
        )),
        None if copies.is_empty() => say("It is erased from the stores."),
        None => say(
            "The path is erased. What is listed above is still in the stores; forget that too \
             if it must go.",
        ),
    }
    Ok(if unfinished.is_some() {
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
    let collected = target.get(api::Collect {
        dry_run,
        trusts_clock,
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

pub fn measure(flags: &Global, typed: &OsStr) -> Result<()> {
    let (target, path) = Target::path(flags, typed)?;
    let used = target.get(api::MeasureSpace { path: path.clone() })?;
    if !flags.json {
        say(["present", "history", "snapshots", "branches", "total"]
            .map(|title| format!("{title:>10}"))
            .join("  "));
    }
    let entries = used.entries.iter().take(if flags.json {
        usize::MAX
    } else {
        ENTRIES_SHOWN
    });
    for (path, space) in [(path.clone(), &used.total)]
        .into_iter()
        .chain(entries.map(|(name, space)| ([&path[..], b"/", name].concat(), space)))
    {
        let Space {
            present,
            history,
            snapshots,
            branches,
        } = *space;
        let path = target.show(&path);
        if flags.json {
            let sizes = json!({ "present_bytes": present, "history_bytes": history, "snapshot_bytes": snapshots, "branch_bytes": branches, "estimate": used.is_estimate });
            say(with_path(sizes, "path", &path));
        } else {
            let sizes = [present, history, snapshots, branches, space.sum()]
                .map(|bytes| format!("{:>10}", show_size(bytes)));
            say(format!(
                "{}  {}",
                sizes.join("  "),
                printable(if path.is_empty() { b"/" } else { &path })
            ));
        }
    }
    if used.is_estimate && !flags.json {
        warn("These are estimates, from a sample of the content.");
    }
    Ok(())
}
