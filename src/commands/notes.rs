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
    let (mut listener, mut outcome, mut marker) = (Listener::new(flags, b"."), Outcome::default(), None);
    target.ask(Query::Tree(query), &mut |reply| {
        match reply {
            Reply::Note(note) => listener.hear(note),
            Reply::Marker(own) => marker = own,
            Reply::Outcome(last) => outcome = last,
            _ => {}
        }
        true
    })?;
    drop(listener);
    let Outcome { added, modified, deleted, renamed, conflicts, unreadable, .. } = outcome;
    let undo = undoing(flags, target, &outcome, marker.as_deref());
    let counts = [(added, "added"), (modified, "modified"), (deleted, "deleted"), (renamed, "renamed")];
    let changes: Vec<String> =
        counts.iter().filter(|(number, _)| *number > 0).map(|(number, what)| format!("{number} {what}")).collect();
    if flags.json {
        let mut object = json!({ "conflicts": conflicts, "unreadable": unreadable, "dry_run": dry_run, "undo": undo });
        counts.iter().for_each(|(number, what)| object[what] = Value::from(*number));
        say(object);
    } else if conflicts > 0 {
        say(format!(
            "Nothing was changed, because of {}. Make the two sides agree, or add --prefer ours or --prefer theirs.",
            count(conflicts, "conflict")
        ));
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

fn undoing(flags: &Global, target: &Target, outcome: &Outcome, marker: Option<&[u8]>) -> Option<String> {
    let (before, path) = (outcome.before.as_ref()?, target.show(&outcome.path));
    let path = path.strip_suffix(b"/").unwrap_or(&path);
    let flag =
        |name: &str, value: Option<&[u8]>| value.map_or(String::new(), |value| format!(" --{name} {}", quoted(value)));
    let volume = target.unmounted_volume();
    let program = format!(
        "annal{}{}",
        flag("volume", volume.map(str::as_bytes)),
        flag("branch", flags.branch.as_deref().map(str::as_bytes))
    );
    if !outcome.existed {
        return volume.is_none().then(|| format!("rm -r {}", quoted(path)));
    }
    let own = if outcome.path.is_empty() { &b"/."[..] } else { b"" };
    Some(format!("{program} restore {}", quoted(&[path, own, marker?, before.as_bytes()].concat())))
}
