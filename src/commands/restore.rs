//! `annal restore`, `annal merge` and `annal undo`.

use std::io::IsTerminal;

use annal_api::commands::{ChangeReply, LogFilter, LogForm, LogReply};
use annal_api::text::{printable, show_size};
use annal_api::{Failure, Result, commands as api};
use annal_daemon::Handle;
use annal_volume::{ActionId, Note, Outcome, Selection, Undone};
use serde_json::{Value, json};

use super::Answer;
use crate::cli::{Global, Merge, Restore, Undo};
use crate::notes::{COUNTED, Listener, describe_counts};
use crate::output::{ask, confirm, decline, quoted, say, warn};
use crate::target::Target;
use crate::units::count;

/// Before it asks whether to undo an action.
const ENTRIES_SHOWN: usize = 12;

pub fn restore(flags: &Global, restore: &Restore) -> Result<Answer> {
    let (from, path) = Target::path(flags, &restore.source)?;
    let beside = restore
        .destination
        .as_ref()
        .map(|typed| from.beside(typed))
        .transpose()?;
    let target = beside.as_ref().map_or(&from, |(target, _)| target);
    let command = |selection| api::Restore {
        source: from.spot(path.clone()),
        destination: beside.as_ref().map(|(_, path)| path.clone()),
        needs_folder: flags.volume.is_some(),
        selection,
    };
    let selection = restore.times.apply(restore.selection.with(flags));
    if !flags.yes && !selection.dry_run && std::io::stdin().is_terminal() {
        confirm_deletions(
            flags,
            target,
            command(Selection {
                dry_run: true,
                ..selection.clone()
            }),
        )?;
    }
    change_tree(
        flags,
        target,
        command(selection.clone()),
        &selection,
        Done::Restored,
    )
}

/// Someone who wants a file back seldom means to lose more than they gain.
fn confirm_deletions(flags: &Global, target: &Target, rehearsal: api::Restore) -> Result<()> {
    let mut outcome = Outcome::default();
    target.ask(rehearsal, |reply| {
        if let ChangeReply::Outcome(last) = reply {
            outcome = last;
        }
    })?;
    let brought_back = outcome.added + outcome.modified;
    if outcome.deleted <= brought_back {
        return Ok(());
    }
    let entries = if outcome.deleted == 1 {
        "1 entry".into()
    } else {
        format!("{} entries", outcome.deleted)
    };
    confirm(
        flags,
        &format!("This will delete {entries} and bring back {brought_back}; --dry-run lists them."),
    )
}

pub fn merge(flags: &Global, merge: &Merge) -> Result<Answer> {
    let (target, path) = Target::tree(flags, merge.named.target())?;
    let selection = Selection {
        writes_markers: merge.markers,
        ..merge.times.apply(merge.selection.with(flags))
    };
    let prefer = merge.prefer.map(Into::into);
    let command = api::Merge {
        path,
        branch: merge.named.name()?,
        prefer,
        selection: selection.clone(),
    };
    change_tree(flags, &target, command, &selection, Done::Merged)
}

pub fn undo(flags: &Global, undo: &Undo) -> Result<Answer> {
    let (typed, undone) = undo.path_and_action();
    let (target, path) = Target::path(flags, typed)?;
    let selection = Selection {
        writes_markers: undo.markers,
        ..undo.times.apply(undo.selection.with(flags))
    };
    let command = |undone, selection| api::Undo {
        path: path.clone(),
        undone,
        prefer: undo.prefer.map(Into::into),
        selection,
    };
    let undone = match undone {
        Some(undone) => undone,
        None => {
            let last = Undone::Action(show_last_action(flags, &target, &path)?);
            if !flags.yes && !selection.dry_run {
                let rehearsal = Selection {
                    dry_run: true,
                    ..selection.clone()
                };
                confirm_undo(flags, &target, command(last, rehearsal))?;
            }
            last
        }
    };
    change_tree(
        flags,
        &target,
        command(undone, selection.clone()),
        &selection,
        Done::Undone,
    )
}

/// The user's own, below a path.
fn show_last_action(flags: &Global, target: &Target, path: &[u8]) -> Result<ActionId> {
    let log = api::Log {
        path: path.to_vec(),
        form: LogForm::Actions,
        limit: Some(1),
        filter: LogFilter {
            is_own: true,
            ..LogFilter::default()
        },
        ..api::Log::default()
    };
    let mut last = None;
    target.ask(log, |reply| {
        if let LogReply::Action(action) = reply {
            if !flags.json {
                super::log::show_action(flags, target, &action);
            }
            last = action.by.action;
        }
    })?;
    last.ok_or_else(|| {
        Failure::new(
            "no action of yours there is recent enough to be undone",
            "`annal log --actions` lists everyone's, and `annal restore PATH@@TIME` goes further back",
        )
    })
}

/// Shows what undoing would do, and asks. What has conflicts changes nothing, and needs no question.
fn confirm_undo(flags: &Global, target: &Target, rehearsal: api::Undo) -> Result<()> {
    let undone = rehearsal.undone;
    let mut listener = Listener::new(flags, b".");
    let mut differences = Vec::new();
    let mut outcome = Outcome::default();
    target.ask(rehearsal, |reply| match reply {
        ChangeReply::Note(Note::Differs(difference)) => differences.push(difference),
        ChangeReply::Outcome(last) => outcome = last,
        _ => {}
    })?;
    if outcome.conflicts > 0 || differences.is_empty() {
        return Ok(());
    }
    if !flags.json {
        let counts = [
            outcome.added,
            outcome.modified,
            outcome.deleted,
            outcome.renamed,
        ];
        say(format!(
            "To undo it would leave {}:",
            describe_counts(counts)
        ));
        let is_gits = |path: &[u8]| path.split(|byte| *byte == b'/').any(|name| name == b".git");
        differences.sort_by_key(|difference| is_gits(difference.path()));
        let more = differences.len().saturating_sub(ENTRIES_SHOWN);
        for difference in differences.into_iter().take(ENTRIES_SHOWN) {
            listener.hear(Note::Differs(difference));
        }
        if more > 0 {
            say(format!("and {more} more"));
        }
    }
    match ask("Undo it?") {
        Some(true) => Ok(()),
        Some(false) => decline(),
        None => Err(Failure::new(
            format!("there is no terminal on which to ask whether {undone} is meant"),
            "name the action, or pass --yes",
        )),
    }
}

/// The word that starts the report.
#[derive(Clone, Copy, Debug)]
pub enum Done {
    Restored,
    Merged,
    Undone,
    Imported,
}

/// Asks for a change to a tree, and says what it did and how to undo that.
fn change_tree(
    flags: &Global,
    target: &Target,
    command: impl Handle<Reply = ChangeReply>,
    selection: &Selection,
    done: Done,
) -> Result<Answer> {
    let outcome = change_and_report(flags, target, command, selection, done)?.outcome;
    Ok(
        if outcome.conflicts + outcome.marked + outcome.unreadable > 0 {
            Answer::No
        } else {
            Answer::Yes
        },
    )
}

pub struct Changed {
    pub outcome: Outcome,
    /// Why the collection that follows an import has failed.
    pub unfreed: Option<String>,
}

pub fn change_and_report(
    flags: &Global,
    target: &Target,
    command: impl Handle<Reply = ChangeReply>,
    selection: &Selection,
    done: Done,
) -> Result<Changed> {
    let Selection {
        dry_run,
        keeps_times,
        ..
    } = *selection;
    let mut listener = Listener::new(flags, b".");
    let mut outcome = Outcome::default();
    let mut unfreed = None;
    target.ask(command, |reply| match reply {
        ChangeReply::Note(note) => listener.hear(note),
        ChangeReply::Outcome(last) => outcome = last,
        ChangeReply::NothingFreed(cause) => unfreed = Some(cause),
    })?;
    if let Some(cause) = &unfreed {
        warn(&format!(
            "warning: no space was freed: {}",
            printable(cause.as_bytes())
        ));
    }
    let Outcome {
        added,
        modified,
        deleted,
        renamed,
        conflicts,
        unreadable,
        ..
    } = outcome;
    let undo = undoing(flags, target, &outcome, keeps_times);
    let counts = [added, modified, deleted, renamed];
    let changes = describe_counts(counts);
    if !matches!(done, Done::Imported) {
        crate::watchers::tell_of(target, &outcome);
    }
    if flags.json {
        let mut object = json!({ "conflicts": conflicts, "unreadable": unreadable, "dry_run": dry_run, "undo": undo });
        object["marked"] = json!(outcome.marked);
        object["skipped"] = json!(outcome.skipped);
        if matches!(done, Done::Imported) {
            object["read_bytes"] = json!(outcome.read_bytes);
            object["stored_bytes"] = json!(outcome.stored_bytes);
        }
        object["action"] = json!(outcome.action.map(|id| id.to_string()));
        for (number, what) in counts.into_iter().zip(COUNTED) {
            object[what] = Value::from(number);
        }
        say(object);
    } else if conflicts > 0 {
        let advice = match done {
            Done::Undone => {
                "Add --prefer ours to keep the later changes there, --prefer theirs to take them \
                 back too, or --markers to settle lines by hand."
            }
            Done::Restored | Done::Merged | Done::Imported => {
                "Make the two sides agree, or merge with --prefer ours, --prefer theirs or, for lines, --markers."
            }
        };
        say(format!(
            "Nothing was changed, because of {}. {advice}",
            count(conflicts, "conflict")
        ));
    } else if changes.is_empty() {
        warn(match done {
            Done::Undone => "Nothing differs: it changed nothing there, or that is undone already.",
            _ => "Nothing differs.",
        });
    } else if dry_run {
        warn(&format!("That would be {changes}."));
    } else {
        say(format!("{done:?}: {changes}."));
        if outcome.stored_bytes >= 1 << 20 {
            let [read, stored] = [outcome.read_bytes, outcome.stored_bytes].map(show_size);
            say(format!("Read {read}, and stored {stored}."));
        }
        if outcome.marked > 0 {
            say(format!(
                "Settle what is between the markers in {}.",
                count(outcome.marked, "file")
            ));
        }
        if let Some(command) = &undo {
            say(format!("To undo it:\n  {command}"));
        }
    }
    Ok(Changed { outcome, unfreed })
}

fn undoing(
    flags: &Global,
    target: &Target,
    outcome: &Outcome,
    keeps_times: bool,
) -> Option<String> {
    let action = outcome.action?;
    let mut words = vec!["annal".to_owned()];
    if let Some(volume) = target.unmounted_volume() {
        words.extend(["--volume".into(), quoted(volume.as_bytes())]);
    }
    if let Some(branch) = &flags.branch {
        words.extend(["--branch".into(), quoted(branch.as_bytes())]);
    }
    words.extend([
        "undo".into(),
        quoted(&target.show_whole(&outcome.path)),
        action.to_string(),
    ]);
    if keeps_times {
        words.push("--times".into());
    }
    Some(words.join(" "))
}
