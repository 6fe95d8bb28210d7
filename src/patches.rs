//! Showing how files differ: as a patch, or as counts of lines.

use annal_api::text::printable;
use annal_volume::Patch;
use serde_json::json;

use crate::cli::Global;
use crate::notes::Listener;
use crate::output::{emit, say, with_path};
use crate::terminal::{Style, is_terminal, paint};
use crate::units::count;

/// The widest bar of `+` and `-`.
const BAR_COLUMNS: u64 = 40;
/// A longer path pushes its own counts out, and no others.
const MAX_PATH_COLUMNS: usize = 60;

/// A line of a user's file, with its tabs and no other control character.
pub fn show_line(line: &[u8]) -> String {
    let parts: Vec<String> = line.split(|byte| *byte == b'\t').map(printable).collect();
    parts.join("\t")
}

fn as_json(listener: &Listener, patch: &Patch) -> serde_json::Value {
    let (status, from, path) = listener.parts(&patch.difference);
    let (added, removed) = patch.line_counts().unzip();
    let object = json!({ "status": status, "added_lines": added, "removed_lines": removed, "document": patch.is_of_document });
    let object = with_path(object, "path", &path);
    match from {
        Some(from) => with_path(object, "from", &from),
        None => object,
    }
}

pub fn show_patch(flags: &Global, listener: &Listener, patch: Patch) {
    if flags.json {
        return say(with_path(
            as_json(listener, &patch),
            "patch",
            &patch.hunks.unwrap_or_default(),
        ));
    }
    let (status, from, path) = listener.parts(&patch.difference);
    let old = format!("a/{}", printable(from.as_ref().unwrap_or(&path)));
    let new = format!("b/{}", printable(&path));
    say(paint(Style::Heading, format!("diff {old} {new}")));
    let is_bare = patch.hunks.as_ref().is_some_and(Vec::is_empty);
    let event = match status {
        "A" if is_bare => Some("added"),
        "D" if is_bare => Some("deleted"),
        "R" => Some("renamed"),
        _ => None,
    };
    for line in event
        .into_iter()
        .chain(patch.remarks.iter().map(String::as_str))
    {
        say(printable(line.as_bytes()));
    }
    let old = if status == "A" { "/dev/null" } else { &old };
    let new = if status == "D" { "/dev/null" } else { &new };
    let Some(hunks) = patch.hunks else {
        return say(format!("Binary files {old} and {new} differ"));
    };
    // `patch` must not take a document's text for the file's own.
    let margin = if patch.is_of_document { "| " } else { "" };
    if patch.is_of_document {
        say(paint(
            Style::Heading,
            format!("The text of {old} and {new} differs:"),
        ));
    } else if !is_bare {
        // The tab tells `patch` where a name with spaces ends.
        let end = |name: &str| if name.contains(' ') { "\t" } else { "" };
        say(paint(Style::Heading, format!("--- {old}{}", end(old))));
        say(paint(Style::Heading, format!("+++ {new}{}", end(new))));
    }
    if !is_terminal() && !patch.is_of_document {
        return emit(&hunks);
    }
    for line in hunks.split_inclusive(|byte| *byte == b'\n') {
        let shown = margin.to_owned() + &show_line(line.strip_suffix(b"\n").unwrap_or(line));
        say(match line[0] {
            b'+' => paint(Style::Added, shown),
            b'-' => paint(Style::Removed, shown),
            b'@' => paint(Style::Place, shown),
            _ => shown,
        });
    }
}

/// For each entry, its name and the lines that it adds and removes, if it is text.
#[derive(Default)]
pub struct Statistics(Vec<(String, Option<(u64, u64)>)>);

impl Statistics {
    pub fn add(&mut self, flags: &Global, listener: &Listener, patch: &Patch) {
        if flags.json {
            return say(as_json(listener, patch));
        }
        let (_, from, path) = listener.parts(&patch.difference);
        let from = from.map_or(String::new(), |from| format!("{} -> ", printable(&from)));
        self.0.push((from + &printable(&path), patch.line_counts()));
    }

    pub fn show(self) {
        let counts = self.0.iter().filter_map(|(_, counts)| *counts);
        let most = counts
            .clone()
            .map(|(added, removed)| added + removed)
            .max()
            .unwrap_or(0);
        let Some(width) = self.0.iter().map(|(name, _)| name.chars().count()).max() else {
            return;
        };
        let width = width.min(MAX_PATH_COLUMNS);
        let bar = |sign: &str, lines: u64| {
            sign.repeat((lines * BAR_COLUMNS).div_ceil(most.max(BAR_COLUMNS)) as usize)
        };
        for (name, counts) in &self.0 {
            let line = match *counts {
                Some((added, removed)) => format!(
                    "{:>5} {}{}",
                    added + removed,
                    paint(Style::Added, bar("+", added)),
                    paint(Style::Removed, bar("-", removed))
                ),
                None => "binary".into(),
            };
            say(format!(" {name:<width$} | {line}").trim_end());
        }
        let (added, removed) = counts.fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
        say(format!(
            " {} changed, {} added, {removed} removed",
            count(self.0.len() as u64, "file"),
            count(added, "line")
        ));
    }
}
