//! Restoring, undoing and merging.
//!
//! Each is asked for twice. Without `plan`, it only lists what it would do, and ends with a digest of
//! that. With that digest as `plan`, it is done, unless it would by now do something else.

use annal_api::commands::{ChangeReply, LogReply, Merge, Restore, Undo};
use annal_volume::{Note, Outcome, Prefer, Selection, Undone};
use annal_web::{Parameters, Problem, encode_path};
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3Default;

use super::past::{action_named, actions_below};
use super::{Entrance, Lines, Result, describe, left_out, required, spot};
use crate::Handle;

/// Of each kind, so that a deletion is never hidden behind many additions.
const ENTRIES_LISTED: usize = 200;

fn preference(parameters: &Parameters) -> Option<Prefer> {
    match parameters.text("prefer").as_deref() {
        Some("ours") => Some(Prefer::Ours),
        Some("theirs") => Some(Prefer::Theirs),
        _ => None,
    }
}

pub fn restore(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    required(parameters, "destination")?;
    let source = parameters.path("source")?;
    let destination = parameters.path("destination")?;
    change(entrance, parameters, lines, "", |selection| Restore {
        source: spot(source.clone()),
        destination: Some(destination.clone()),
        needs_folder: false,
        selection,
    })
}

pub fn undo(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let path = parameters.path("path")?;
    let undone = Undone::Action(action_named(parameters)?);
    change(entrance, parameters, lines, "", |selection| Undo {
        path: path.clone(),
        undone,
        prefer: preference(parameters),
        selection,
    })
}

pub fn merge(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let branch = required(parameters, "branch")?;
    // A job that is still running could put other content under the names that were reviewed.
    let mut state = String::new();
    entrance.ask(actions_below(format!("/.@@{branch}").into(), 1), |reply| {
        if let LogReply::Action(last) = reply {
            state = last.time.to_string();
        }
        true
    })?;
    change(entrance, parameters, lines, &state, |selection| Merge {
        path: Vec::new(),
        branch: branch.clone(),
        prefer: preference(parameters),
        selection,
    })
}

/// `state` stands for whatever else must be as it was for the plan to hold.
fn change<C: Handle<Reply = ChangeReply>>(
    entrance: &Entrance,
    parameters: &Parameters,
    lines: Lines,
    state: &str,
    command: impl Fn(Selection) -> C,
) -> Result<()> {
    let rehearsal = command(Selection {
        dry_run: true,
        ..Selection::default()
    });
    let Some(agreed) = parameters.text("plan") else {
        let summary = run(entrance, state, rehearsal, lines)?;
        lines(summary);
        return Ok(());
    };
    if run(entrance, state, rehearsal, &mut |_| true)?["plan"] != agreed {
        return Err(Problem::new(
            409,
            "nothing was done, because the files have changed since you were shown them",
            "try again",
        ));
    }
    let summary = run(entrance, state, command(Selection::default()), lines)?;
    lines(summary);
    Ok(())
}

/// Passes on what it tells, and returns the summary.
fn run(
    entrance: &Entrance,
    state: &str,
    command: impl Handle<Reply = ChangeReply>,
    lines: Lines,
) -> Result<Value> {
    let mut outcome = Outcome::default();
    let mut digest = Xxh3Default::new();
    digest.update(state.as_bytes());
    let mut counts = std::collections::HashMap::<String, usize>::new();
    entrance.ask(command, |reply| {
        let line = match reply {
            ChangeReply::Note(Note::Differs(difference)) => describe(&difference),
            ChangeReply::Note(Note::Conflict {
                path,
                reason,
                lines,
            }) => json!({
                "status": "conflict", "path": encode_path(&path), "reason": reason,
                "lines": String::from_utf8_lossy(&lines),
            }),
            ChangeReply::Note(note) => json!({ "left_out": left_out(&note) }),
            ChangeReply::Outcome(own) => {
                outcome = own;
                return true;
            }
            ChangeReply::NothingFreed(_) => return true,
        };
        digest.update(line.to_string().as_bytes());
        let count = counts.entry(line["status"].to_string()).or_default();
        *count += 1;
        // A change goes on to its end, whether or not anyone listens.
        if *count <= ENTRIES_LISTED {
            lines(line);
        }
        true
    })?;
    Ok(json!({
        "plan": format!("{:x}", digest.digest()), "root": encode_path(&outcome.path),
        "added": outcome.added, "modified": outcome.modified, "deleted": outcome.deleted,
        "renamed": outcome.renamed, "conflict": outcome.conflicts,
        "action": outcome.action.map(|id| id.to_string()),
    }))
}
