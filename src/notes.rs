//! Showing what the commands that work on trees tell as they go.

use annal_api::text::printable;
use annal_volume::{Difference, Note, TrashInfo, TrashKind};
use serde_json::json;

use crate::cli::Global;
use crate::output::{say, warn, with_path};
use crate::terminal::{Style, paint};

pub struct Listener<'a> {
    flags: &'a Global,
    /// What stands for the root of the tree.
    root_name: Vec<u8>,

    pub has_differences: bool,
    pub has_unreadable: bool,
}

impl<'a> Listener<'a> {
    pub fn new(flags: &'a Global, root_name: &[u8]) -> Self {
        Self {
            flags,
            root_name: root_name.to_vec(),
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
            Difference::Renamed(from, path) => {
                ("R", Some(self.relative(from)), self.relative(path))
            }
        }
    }

    pub fn hear(&mut self, note: Note) {
        match note {
            Note::Progress { .. } => {}
            Note::Differs(difference) => {
                let (status, from, path) = self.parts(&difference);
                self.has_differences = true;
                let object = with_path(json!({ "status": status }), "path", &path);
                match (self.flags.json, from) {
                    (true, from) => {
                        say(from.map_or(object.clone(), |from| with_path(object, "from", &from)))
                    }
                    (false, Some(from)) => {
                        say(format!("R\t{}\t{}", printable(&from), printable(&path)))
                    }
                    (false, None) => {
                        let status = match difference {
                            Difference::Added(_) => paint(Style::Added, status),
                            Difference::Deleted(_) => paint(Style::Removed, status),
                            _ => status.into(),
                        };
                        say(format!("{status}\t{}", printable(&path)))
                    }
                }
            }
            Note::Conflict {
                path,
                reason,
                lines,
            } if self.flags.json => {
                let object =
                    with_path(json!({ "conflict": reason }), "path", &self.relative(&path));
                say(if lines.is_empty() {
                    object
                } else {
                    with_path(object, "lines", &lines)
                });
            }
            Note::Conflict {
                path,
                reason,
                lines,
            } => {
                say(format!(
                    "conflict: {}: {reason}",
                    printable(&self.relative(&path))
                ));
                for line in lines.split_inclusive(|byte| *byte == b'\n') {
                    say(format!(
                        "    {}",
                        crate::patches::show_line(line.trim_ascii_end())
                    ));
                }
            }
            Note::Skipped { path, reason } => {
                warn(&format!(
                    "skipped {}: {}",
                    printable(&self.relative(&path)),
                    printable(reason.as_bytes())
                ));
            }
            Note::Unreadable { path, reason } => {
                self.has_unreadable = true;
                warn(&format!(
                    "cannot read {}: {}",
                    printable(&self.relative(&path)),
                    printable(reason.as_bytes())
                ));
            }
        }
    }
}

pub const COUNTED: [&str; 4] = ["added", "modified", "deleted", "renamed"];

/// Such as `2 added, 1 deleted`. The counts are in the order of [`COUNTED`].
pub fn describe_counts(counts: [u64; 4]) -> String {
    let some = counts.iter().zip(COUNTED).filter(|(count, _)| **count > 0);
    let parts: Vec<String> = some
        .map(|(count, what)| format!("{count} {what}"))
        .collect();
    parts.join(", ")
}

/// For a command that has had no passphrase.
pub fn of_trashed(info: &TrashInfo) -> String {
    let name = &info.name;
    let until = crate::output::local_minute(info.expires);
    let fate = match info.kind {
        TrashKind::Snapshot | TrashKind::Branch => format!("the {} {name} is kept", info.kind),
        TrashKind::Policy => format!("what {name} keeps is still kept"),
        TrashKind::Quota => "the budget stays as it was".into(),
        TrashKind::History => format!("history stays on for {name}"),
        TrashKind::Store => format!("{name} is left as it is, and opens alone. It is listed"),
        TrashKind::Need => format!("fewer than {name} stores are needed"),
        TrashKind::Alarm => "no history is thinned".into(),
    };
    printable(
        format!("note: without the passphrase, {fate} until {until}; see `annal trash list`")
            .as_bytes(),
    )
}
