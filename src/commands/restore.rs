//! `annal restore`, `annal merge` and `annal undo`.

use std::io::IsTerminal;

use annal_api::commands::ChangeReply;
use annal_api::text::printable;
use annal_api::{Result, commands as api};
use annal_daemon::Handle;
use annal_volume::{Outcome, Selection};
use serde_json::{Value, json};

use super::Answer;
use crate::cli::{Global, Merge, Restore, Undo};
use crate::notes::Listener;
use crate::output::{confirm, quoted, say, warn};
use crate::target::Target;
use crate::units::count;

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
    let (target, path) = Target::tree(flags, &merge.target)?;
    let selection = merge.times.apply(merge.selection.with(flags));
    let prefer = merge.prefer.map(Into::into);
    let command = api::Merge {
        path,
        branch: merge.branch.clone(),
        prefer,
        selection: selection.clone(),
    };
    change_tree(flags, &target, command, &selection, Done::Merged)
}

pub fn undo(flags: &Global, undo: &Undo) -> Result<Answer> {
    let (target, path) = Target::path(flags, &undo.path)?;
    let selection = undo.times.apply(undo.selection.with(flags));
    let command = api::Undo {
        path,
        change: undo.change,
        prefer: undo.prefer.map(Into::into),
        selection: selection.clone(),
    };
    change_tree(flags, &target, command, &selection, Done::Undone)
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
pub fn change_tree(
    flags: &Global,
    target: &Target,
    command: impl Handle<Reply = ChangeReply>,
    selection: &Selection,
    done: Done,
) -> Result<Answer> {
    let Selection {
        dry_run,
        keeps_times,
        ..
    } = *selection;
    let mut listener = Listener::new(flags, b".");
    let mut outcome = Outcome::default();
    target.ask(command, |reply| match reply {
        ChangeReply::Note(note) => listener.hear(note),
        ChangeReply::Outcome(last) => outcome = last,
        ChangeReply::NothingFreed(cause) => warn(&format!(
            "warning: no space was freed: {}",
            printable(cause.as_bytes())
        )),
    })?;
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
    let counts = [
        (added, "added"),
        (modified, "modified"),
        (deleted, "deleted"),
        (renamed, "renamed"),
    ];
    let changes: Vec<String> = counts
        .iter()
        .filter(|(number, _)| *number > 0)
        .map(|(number, what)| format!("{number} {what}"))
        .collect();
    if flags.json {
        let mut object = json!({ "conflicts": conflicts, "unreadable": unreadable, "dry_run": dry_run, "undo": undo });
        for (number, what) in counts.iter() {
            object[what] = Value::from(*number);
        }
        say(object);
    } else if conflicts > 0 {
        let advice = match done {
            Done::Undone => {
                "Add --prefer ours to keep the later changes there, or --prefer theirs to take \
                 them back too."
            }
            Done::Restored | Done::Merged | Done::Imported => {
                "Make the two sides agree, or add --prefer ours or --prefer theirs."
            }
        };
        say(format!(
            "Nothing was changed, because of {}. {advice}",
            count(conflicts, "conflict")
        ));
    } else if changes.is_empty() {
        warn("Nothing differs.");
    } else if dry_run {
        warn(&format!("That would be {}.", changes.join(", ")));
    } else {
        say(format!("{done:?}: {}.", changes.join(", ")));
        if let Some(command) = &undo {
            say(format!("To undo it:\n  {command}"));
        }
    }
    Ok(if conflicts + unreadable > 0 {
        Answer::No
    } else {
        Answer::Yes
    })
}

fn undoing(
    flags: &Global,
    target: &Target,
    outcome: &Outcome,
    keeps_times: bool,
) -> Option<String> {
    let change = outcome.change?;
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
        change.to_string(),
    ]);
    if keeps_times {
        words.push("--times".into());
    }
    Some(words.join(" "))
}
