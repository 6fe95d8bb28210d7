//! Showing what the commands that work on trees tell as they go.

use annal_volume::{Difference, Note, Outcome};
use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::Answer;
use crate::cli::Global;
use crate::control::{Query, Reply, TreeQuery};
use crate::failure::Result;
use crate::output::{printable, progress_bar, quoted, say, show_progress, warn, with_path};
use crate::target::Target;
use crate::units::count;

pub struct Listener<'a> {
    flags: &'a Global,
    /// What stands for the root of the tree.
    root_name: Vec<u8>,
    pub bar: ProgressBar,
    pub has_differences: bool,
    pub has_unreadable: bool,
}

impl<'a> Listener<'a> {
    pub fn new(flags: &'a Global, root_name: &[u8]) -> Self {
        Self {
            flags,
            root_name: root_name.to_vec(),
            bar: progress_bar(),
            has_differences: false,
            has_unreadable: false,
        }
    }

    pub fn relative(&self, path: &[u8]) -> Vec<u8> {
        path.get(1..).unwrap_or(&self.root_name).to_vec()
    }

    /// Its letter, its old path if it has another, and its path.
    pub fn parts(&self, difference: &Difference) -> (&'static str, Option<Vec<u8>>, Vec<u8>) {
        match difference {
            Difference::Added(path) => ("A", None, self.relative(path)),
            Difference::Modified(path) => ("M", None, self.relative(path)),
            Difference::Deleted(path) => ("D", None, self.relative(path)),
            Difference::Renamed(from, path) => ("R", Some(self.relative(from)), self.relative(path)),
        }
    }

    pub fn hear(&mut self, note: Note) {
        match note {
            Note::Progress { done, total } => show_progress(&self.bar, done, total),
            Note::Differs(difference) => {
                let (status, from, path) = self.parts(&difference);
                self.has_differences = true;
                let object = with_path(json!({ "status": status }), "path", &path);
                match (self.flags.json, from) {
                    (true, from) => say(from.map_or(object.clone(), |from| with_path(object, "from", &from))),
                    (false, Some(from)) => say(format!("R\t{}\t{}", printable(&from), printable(&path))),
                    (false, None) => say(format!("{status}\t{}", printable(&path))),
                }
            }
            Note::Conflict { path, reason } if self.flags.json => {
                say(with_path(json!({ "conflict": reason }), "path", &self.relative(&path)))
            }
            Note::Conflict { path, reason } => say(format!("conflict: {}: {reason}", printable(&self.relative(&path)))),
            Note::Skipped { path, reason } => {
                self.bar.suspend(|| warn(&format!("skipped {}: {reason}", printable(&self.relative(&path)))))
            }
            Note::Unreadable { path, reason } => {
                self.has_unreadable = true;
                self.bar.suspend(|| {
                    warn(&format!("cannot read {}: {}", printable(&self.relative(&path)), printable(reason.as_bytes())))
                });
            }
        }
    }
}

/// Asks for a change to a tree, and says what it did and how to undo that.
pub fn change_tree(flags: &Global, target: &Target, query: TreeQuery, dry_run: bool, done: &str) -> Result<Answer> {
    let keeps_times = match &query {
        TreeQuery::Restore { selection, .. }
        | TreeQuery::Merge { selection, .. }
        | TreeQuery::Undo { selection, .. } => selection.keeps_times,
        _ => false,
    };
    let is_undo = matches!(query, TreeQuery::Undo { .. });
    let mut listener = Listener::new(flags, b".");
    let mut outcome = Outcome::default();
    target.ask(Query::Tree(query), &mut |reply| {
        match reply {
            Reply::Note(note) => listener.hear(note),
            Reply::Outcome(last) => outcome = last,
            _ => {}
        }
        true
    })?;
    drop(listener);
    let Outcome { added, modified, deleted, renamed, conflicts, unreadable, .. } = outcome;
    let undo = undoing(flags, target, &outcome, keeps_times);
    let counts = [(added, "added"), (modified, "modified"), (deleted, "deleted"), (renamed, "renamed")];
    let changes: Vec<String> =
        counts.iter().filter(|(number, _)| *number > 0).map(|(number, what)| format!("{number} {what}")).collect();
    if flags.json {
        let mut object = json!({ "conflicts": conflicts, "unreadable": unreadable, "dry_run": dry_run, "undo": undo });
        counts.iter().for_each(|(number, what)| object[what] = Value::from(*number));
        say(object);
    } else if conflicts > 0 {
        let advice = match is_undo {
            true => "Add --prefer ours to keep the later changes there, or --prefer theirs to take them back too.",
            false => "Make the two sides agree, or add --prefer ours or --prefer theirs.",
        };
        say(format!("Nothing was changed, because of {}. {advice}", count(conflicts, "conflict")));
    } else if changes.is_empty() {
        warn("Nothing differs.");
    } else if dry_run {
        warn(&format!("That would be {}.", changes.join(", ")));
    } else {
        say(format!("{done}: {}.", changes.join(", ")));
        undo.inspect(|command| say(format!("To undo it:\n  {command}")));
    }
    Ok(if conflicts + unreadable > 0 { Answer::No } else { Answer::Yes })
}

fn undoing(flags: &Global, target: &Target, outcome: &Outcome, keeps_times: bool) -> Option<String> {
    let change = outcome.change?;
    let mut words = vec!["annal".to_owned()];
    if let Some(volume) = target.unmounted_volume() {
        words.extend(["--volume".into(), quoted(volume.as_bytes())]);
    }
    if let Some(branch) = &flags.branch {
        words.extend(["--branch".into(), quoted(branch.as_bytes())]);
    }
    words.extend(["undo".into(), quoted(&target.show_whole(&outcome.path)), change.to_string()]);
    words.extend(keeps_times.then(|| "--times".into()));
    Some(words.join(" "))
}
