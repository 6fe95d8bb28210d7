//! `annal diff`.

use std::io::IsTerminal;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annal_api::commands::DiffReply;
use annal_api::text::printable;
use annal_api::{Failure, Result, commands as api};
use annal_volume::Patch;

use super::Answer;
use crate::cli::{Diff, Global};
use crate::notes::Listener;
use crate::output::{emit, say};
use crate::target::Target;

pub fn run(flags: &Global, diff: &Diff) -> Result<Answer> {
    let (target, old) = Target::path(flags, &diff.old)?;
    let new = diff
        .new
        .as_ref()
        .map(|typed| target.beside(typed).map(|(other, path)| other.spot(path)))
        .transpose()?;
    let name = Path::new(diff.new.as_ref().unwrap_or(&diff.old))
        .file_name()
        .map_or(&b"."[..], OsStrExt::as_bytes);
    let mut listener = Listener::new(flags, name);
    let with_patches = !diff.name_status && !flags.json;
    target.ask(
        api::Diff {
            old,
            new,
            with_patches,
        },
        |reply| match reply {
            DiffReply::Marker(None) => {}
            DiffReply::Marker(Some(marker)) => {
                let end = name
                    .windows(marker.len())
                    .rposition(|part| part == marker)
                    .filter(|end| *end > 0);
                listener = Listener::new(flags, &name[..end.unwrap_or(name.len())]);
            }
            DiffReply::Note(note) => listener.hear(note),
            DiffReply::Patch(patch) => {
                listener.has_differences = true;
                show(&listener, patch);
            }
        },
    )?;
    match listener {
        Listener {
            has_unreadable: true,
            ..
        } => Err(Failure::new(
            "not everything could be read",
            "the past needs the permissions of both then and now",
        )),
        Listener {
            has_differences: true,
            ..
        } => Ok(Answer::No),
        _ => Ok(Answer::Yes),
    }
}

fn show(listener: &Listener, patch: Patch) {
    let (status, from, path) = listener.parts(&patch.difference);
    let old = format!("a/{}", printable(from.as_ref().unwrap_or(&path)));
    let new = format!("b/{}", printable(&path));
    say(format!("diff {old} {new}"));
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
        say(line);
    }
    let old = if status == "A" { "/dev/null" } else { &old };
    let new = if status == "D" { "/dev/null" } else { &new };
    let Some(hunks) = patch.hunks else {
        return say(format!("Binary files {old} and {new} differ"));
    };
    if !is_bare {
        // The tab tells `patch` where a name with spaces ends.
        let end = |name: &str| if name.contains(' ') { "\t" } else { "" };
        say(format!("--- {old}{}\n+++ {new}{}", end(old), end(new)));
    }
    if !std::io::stdout().is_terminal() {
        return emit(&hunks);
    }
    for line in hunks.split_inclusive(|byte| *byte == b'\n') {
        say(line
            .strip_suffix(b"\n")
            .unwrap_or(line)
            .split(|byte| *byte == b'\t')
            .map(printable)
            .collect::<Vec<_>>()
            .join("\t"));
    }
}
