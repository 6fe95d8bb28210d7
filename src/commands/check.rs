//! `annal check`.

use std::ffi::OsStr;

use annal_api::text::{printable, show_size};
use annal_api::{Result, commands as api};
use annal_volume::{Damage, Report};
use serde_json::json;

use super::Answer;
use crate::cli::Global;
use crate::output::{say, with_path};
use crate::target::Target;
use crate::units::count;

pub fn run(flags: &Global, typed: &OsStr, repair: bool) -> Result<Answer> {
    let target = Target::volume(flags, typed)?;
    let report = target.get(api::Check { repair })?;
    if flags.json {
        show_json(&target, &report)
    } else {
        show(&target, &report, repair)
    }
    Ok(if report.is_whole() {
        Answer::Yes
    } else {
        Answer::No
    })
}

fn show_json(target: &Target, report: &Report) {
    for (fault, repaired) in &report.faults {
        say(
            json!({ "kind": "fault", "store": fault.location, "object": fault.object, "problem": fault.problem, "repaired": repaired }),
        );
    }
    for Damage {
        path,
        branch,
        present,
        versions,
    } in &report.damage
    {
        say(with_path(
            json!({ "kind": "damage", "branch": branch, "present": present, "versions": versions }),
            "path",
            &target.show(path),
        ));
    }
    say(
        json!({ "kind": "summary", "whole": report.is_whole(), "objects": report.objects, "bytes": report.bytes, "incomplete": report.incomplete }),
    );
}

fn show(target: &Target, report: &Report, repair: bool) {
    for (fault, repaired) in &report.faults {
        let line = format!(
            "{}: {}: {}{}",
            fault.location,
            fault.object,
            fault.problem,
            if *repaired { " (repaired)" } else { "" }
        );
        say(printable(line.as_bytes()));
    }
    for Damage {
        path,
        branch,
        present,
        versions,
    } in &report.damage
    {
        let parts: Vec<String> = present
            .then(|| "now".into())
            .into_iter()
            .chain(versions.iter().map(|number| format!("v{number}")))
            .collect();
        let parts = if parts.is_empty() {
            "between two versions".into()
        } else {
            parts.join(", ")
        };
        let branch = branch.as_ref().map_or(String::new(), |branch| {
            format!(" on the branch {}", printable(branch.as_bytes()))
        });
        say(format!(
            "unreadable in part: {} ({parts}){branch}",
            printable(&target.show(path))
        ));
    }
    if let Some(reason) = &report.incomplete {
        say(format!(
            "not everything could be checked: {}",
            printable(reason.as_bytes())
        ));
    }
    let verdict = match report.damage.len() {
        _ if report.is_whole() => "The volume is whole.".into(),
        0 if report.incomplete.is_some() => "The volume is damaged.".into(),
        0 if repair => "Every file can be read, but not everything could be repaired.".into(),
        0 => "Every file can be read. Reconnect or replace any store that is away, and run \
             `annal check --repair`."
            .into(),
        files => format!(
            "Damage affects {}. Writing the same content again, from any copy, heals it.",
            count(files as u64, "file")
        ),
    };
    say(format!(
        "Checked {} in {}. {verdict}",
        show_size(report.bytes),
        count(report.objects, "object")
    ));
}
