//! The page's questions, as commands. Times are milliseconds, and paths are percent-encoded.

use annal_api::commands::{
    ChangeReply, Diff, DiffReply, Export, Find, Found, ListBranches, ListSnapshots, Log, LogReply,
    Restore, ShowLimits, ShowStatus, StatusReply, Undo, Watch, WatchReply,
};
use annal_api::text::printable;
use annal_api::{Message, MountPoint, Notice, Spot, Viewpoint};
use annal_volume::{Difference, Note, Selection, Status};
use annal_web::{Door, Parameters, Problem, Sink, encode_path};
use serde_json::{Value, json};

use super::{Entrance, metrics, search};
use crate::Handle;

pub(super) type Result<T> = std::result::Result<T, Problem>;
pub(super) type Lines<'a> = &'a mut dyn FnMut(Value) -> bool;

const MAX_VERSIONS: u64 = 2000;
const MAX_DIFF_BYTES: usize = 1 << 20;
const TAR_END_BYTES: usize = 1024;
const MAX_BARS: i64 = 120;
/// A bar is no taller for more.
const CHANGES_PER_BAR: usize = 2000;

pub(super) fn millis(nanos: i64) -> i64 {
    nanos / 1_000_000
}

/// Words for a part of the tree that an answer does not cover.
pub(super) fn left_out(note: &Note) -> Option<String> {
    let (Note::Unreadable { path, reason } | Note::Skipped { path, reason }) = note else {
        return None;
    };
    Some(format!(
        "{}: {reason}",
        printable(path.get(1..).unwrap_or(b"."))
    ))
}

/// An entrance sees the volume from one place only.
fn spot(path: Vec<u8>) -> Spot {
    Spot {
        through: Viewpoint::Mount(MountPoint(Default::default())),
        path,
    }
}

impl Entrance {
    /// That `accept` has had enough is no error.
    fn stream<C: Handle>(
        &self,
        command: C,
        mut accept: impl FnMut(Message<C::Reply>) -> bool,
    ) -> Result<()> {
        let mut is_wanted = true;
        let asked = self.send(command, &mut |message| {
            is_wanted = is_wanted && accept(message);
            is_wanted
        });
        if is_wanted { Ok(asked?) } else { Ok(()) }
    }

    pub(super) fn ask<C: Handle>(
        &self,
        command: C,
        mut accept: impl FnMut(C::Reply) -> bool,
    ) -> Result<()> {
        self.stream(command, |message| match message {
            Message::Reply(reply) => accept(reply),
            Message::Notice(_) | Message::Output(_) => true,
        })
    }

    fn ask_all<C: Handle>(&self, command: C) -> Result<Vec<C::Reply>> {
        let mut replies = Vec::new();
        self.ask(command, |reply| {
            replies.push(reply);
            true
        })?;
        Ok(replies)
    }

    pub(super) fn status(&self) -> Result<Status> {
        match self.ask_all(ShowStatus)?.pop() {
            Some(StatusReply::Volume(status)) => Ok(status),
            _ => Err(annal_fs::Errno::IO.into()),
        }
    }
}

pub fn answer(
    entrance: &Entrance,
    question: &str,
    parameters: &Parameters,
    sink: Sink,
) -> Result<()> {
    let path = parameters.path("path")?;
    let free_bytes = || entrance.tree.files.usage().free_bytes;
    if question == "tar" {
        return tar(entrance, path, sink);
    } else if question == "metrics" {
        let status = entrance.status()?;
        sink(metrics::describe(entrance.volume(), &status, free_bytes()).into());
        return Ok(());
    }
    let lines: Lines = &mut |line| sink(format!("{line}\n").into());
    match question {
        "versions" => versions(entrance, path, lines),
        "diff" => diff(entrance, parameters, lines),
        "activity" => activity(entrance, &path, parameters, lines),
        "find" => search::find(entrance, parameters, lines),
        "grep" => search::grep(entrance, parameters, lines),
        "restore" => {
            lines(restore(entrance, parameters)?);
            Ok(())
        }
        "undo" => undo(entrance, path, parameters).map(lines).map(drop),
        "kept" => {
            lines(kept(entrance)?);
            Ok(())
        }
        "status" => {
            let mut status = entrance.status()?;
            for store in status.stores.iter_mut() {
                store.last_scrub = store.last_scrub.map(millis);
            }
            let mut object = json!(status);
            object["free_bytes"] = free_bytes().into();
            lines(object);
            Ok(())
        }
        "watch" => {
            let mut has_changed = false;
            entrance.ask(
                Watch {
                    path,
                    cursor: None,
                    existing: false,
                },
                |reply| {
                    has_changed |= matches!(reply, WatchReply::Event(..));
                    !matches!(reply, WatchReply::Pause)
                        || lines(json!({ "changed": std::mem::take(&mut has_changed) }))
                },
            )
        }
        _ => Err(Problem::new(
            404,
            "the server knows no such question",
            "reload the page",
        )),
    }
}

/// A download has nowhere else to say what it lacks, so that goes in a last member.
fn tar(entrance: &Entrance, path: Vec<u8>, sink: Sink) -> Result<()> {
    let mut end = Vec::new();
    let mut lacks = String::new();
    entrance.stream(
        Export {
            path,
            sparse: annal_archive::Sparse::Auto,
        },
        |message| {
            if let Message::Reply(note) = &message
                && lacks.len() < MAX_DIFF_BYTES
            {
                lacks.extend(left_out(note).map(|line| line + "\n"));
            }
            let Message::Output(bytes) = message else {
                return true;
            };
            end.extend(bytes);
            let kept = end.split_off(end.len().saturating_sub(TAR_END_BYTES));
            sink(std::mem::replace(&mut end, kept))
        },
    )?;
    if !lacks.is_empty() {
        let size = lacks.len() as u64;
        let modified = annal_fs::Time::from_nanos(annal_env::Env::system().wall());
        let path = b"/LEFT-OUT-OF-THIS-DOWNLOAD.txt".to_vec();
        let kind = annal_fs::Kind::File;
        let member = annal_fs::Member {
            path,
            kind,
            mode: 0o644,
            uid: 0,
            gid: 0,
            device: 0,
            size,
            modified,
            target: Vec::new(),
            same_as: None,
            unchanged_from: None,
            stamp: 0,
        };
        end.clear();
        let mut tar = annal_archive::TarWriter::new(&mut end, annal_archive::Sparse::Auto);
        let written = tar
            .begin(&member, &Vec::new(), std::slice::from_ref(&(0..size)))
            .and_then(|_| tar.data(lacks.as_bytes()));
        written
            .and_then(|()| tar.finish())
            .expect("memory takes every write");
    }
    sink(end);
    Ok(())
}

fn versions(entrance: &Entrance, path: Vec<u8>, lines: Lines) -> Result<()> {
    let mut names = std::collections::HashMap::new();
    entrance.stream(
        Log {
            path,
            limit: Some(MAX_VERSIONS),
            ..Log::default()
        },
        |message| match message {
            Message::Notice(Notice::Name(user, name)) => names.insert(user, name).is_none(),
            Message::Reply(LogReply::Version(own)) => lines(json!({
                "version": own.number, "time": millis(own.time), "kind": own.kind, "size": own.size,
                "user": names.get(&own.user), "path": own.path.as_deref().map(encode_path),
            })),
            _ => true,
        },
    )
}

fn diff(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let new = parameters
        .text("new")
        .map(|_| parameters.path("new").map(spot))
        .transpose()?;
    let mut bytes = 0;
    entrance.ask(Diff { old: parameters.path("old")?, new, exclude: Vec::new(), with_patches: true }, |reply| {
let patch = match reply {
 DiffReply::Patch(patch) => patch,
 DiffReply::Note(note) => return left_out(&note).is_none_or(|text| lines(json!({ "left_out": text }))),
 DiffReply::Marker(_) => return true,
};
let (status, from, path) = match &patch.difference {
            Difference::Added(path) => ("added", None, path),
            Difference::Modified(path) => ("modified", None, path),
            Difference::Deleted(path) => ("deleted", None, path),
            Difference::Renamed(from, path) => ("renamed", Some(encode_path(from)), path),
        };
        let hunks = patch.hunks.as_ref().map(|hunks| String::from_utf8_lossy(&hunks[..hunks.len().min(MAX_DIFF_BYTES - bytes)]));
        bytes += 2048 + patch.hunks.as_ref().map_or(0, Vec::len);
        let line = json!({ "status": status, "from": from, "path": encode_path(path), "remarks": patch.remarks, "hunks": hunks });
        let is_wanted = lines(line);
        if bytes >= MAX_DIFF_BYTES {
            lines(json!({ "is_cut": true }));
        }
        is_wanted && bytes < MAX_DIFF_BYTES
    })
}

/// How many names differ across each of some spans, newest first. A diff counts only what the user
/// may see, and costs the same in a thinned past.
fn activity(entrance: &Entrance, path: &[u8], parameters: &Parameters, lines: Lines) -> Result<()> {
    let from: u64 = parameters.number("from")?;
    let to: u64 = parameters.number("to")?;
    let bars: i64 = parameters.number("bars")?;
    let from = from.min(1 << 47) as i64;
    let to = to.min(1 << 47) as i64;
    let bars = bars.clamp(1, MAX_BARS);
    let at = |bar: i64| {
        let time =
            jiff::Timestamp::from_millisecond(from + (to - from) * bar / bars).unwrap_or_default();
        [format!("/.@@{time}").as_bytes(), path].concat()
    };
    for bar in (0..bars).rev() {
        let changes = count_changes(entrance, at(bar), at(bar + 1));
        if !lines(json!({ "bar": bar, "changes": changes })) {
            break;
        }
    }
    Ok(())
}

fn count_changes(entrance: &Entrance, old: Vec<u8>, new: Vec<u8>) -> usize {
    let mut changes = 0;
    let diff = Diff {
        old: old.clone(),
        new: Some(spot(new.clone())),
        exclude: Vec::new(),
        with_patches: false,
    };
    let compared = entrance.ask(diff, |reply| {
        changes += usize::from(matches!(reply, DiffReply::Note(Note::Differs(_))));
        changes < CHANGES_PER_BAR
    });
    if compared.is_ok() {
        return changes;
    }
    // If the folder is there at only one end, all that it holds has come or gone.
    for path in [new, old] {
        let pattern = annal_matcher::Query {
            patterns: vec![b"*".into()],
            syntax: annal_matcher::Syntax::Glob,
            ..Default::default()
        };
        let listed = entrance.ask(
            Find {
                path,
                pattern,
                history: false,
            },
            |Found(found)| {
                changes += found.len();
                changes < CHANGES_PER_BAR
            },
        );
        if listed.is_ok() {
            break;
        }
    }
    changes
}

fn restore(entrance: &Entrance, parameters: &Parameters) -> Result<Value> {
    let missing = || Problem::new(400, "it names no destination", "reload the page");
    let destination = Some(
        parameters
            .text("destination")
            .ok_or_else(missing)
            .and(parameters.path("destination"))?,
    );
    let source = spot(parameters.path("source")?);
    change(
        entrance,
        Restore {
            source,
            destination,
            needs_folder: false,
            selection: Selection::default(),
        },
    )
}

fn undo(entrance: &Entrance, path: Vec<u8>, parameters: &Parameters) -> Result<Value> {
    let number = parameters.number("change")?;
    let prefer = parameters
        .text("anyway")
        .map(|_| annal_volume::Prefer::Theirs);
    change(
        entrance,
        Undo {
            path,
            undone: annal_volume::Undone::Change(number),
            prefer,
            selection: Selection::default(),
        },
    )
}

fn change(entrance: &Entrance, command: impl Handle<Reply = ChangeReply>) -> Result<Value> {
    let mut outcome = annal_volume::Outcome::default();
    let mut first_lack = None;
    entrance.ask(command, |reply| {
        match reply {
            ChangeReply::Note(note) if first_lack.is_none() => first_lack = left_out(&note),
            ChangeReply::Outcome(own) => outcome = own,
            ChangeReply::Note(_) | ChangeReply::NothingFreed(_) => {}
        }
        true
    })?;
    Ok(json!({
        "changes": outcome.added + outcome.modified + outcome.deleted + outcome.renamed,
        "path": encode_path(&outcome.path),
        "change": outcome.change,
        "conflicts": outcome.conflicts,
        "left_out": first_lack,
    }))
}

fn kept(entrance: &Entrance) -> Result<Value> {
    let limits = entrance
        .ask_all(ShowLimits)?
        .pop()
        .ok_or(annal_fs::Errno::IO)?;
    let describe = |name, time, from| json!({ "name": name, "time": millis(time), "from": from });
    let branches = entrance
        .ask_all(ListBranches {
            counts_changes: false,
        })?
        .into_iter()
        .map(|own| describe(own.name, own.time, own.from));
    let snapshots = entrance
        .ask_all(ListSnapshots)?
        .into_iter()
        .map(|own| describe(own.name, own.time, own.branch));
    Ok(json!({
        "policy": limits.policy.to_string(),
        "quota_bytes": limits.quota_bytes,
        "branches": branches.collect::<Value>(),
        "snapshots": snapshots.collect::<Value>(),
    }))
}
