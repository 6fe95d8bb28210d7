//! The page's questions, as commands. Times are milliseconds, and paths are percent-encoded.

mod changes;
mod past;
mod search;
mod tar;
mod timeline;
mod volume;

use std::collections::HashMap;
use std::time::Duration;

use annal_api::commands::{IssueLink, ShowStatus, StatusReply, Watch, WatchReply};
use annal_api::text::printable;
use annal_api::{Message, MountPoint, Notice, Spot, Viewpoint};
use annal_volume::{Difference, Note, Status};
use annal_web::{Door, Parameters, Problem, Sink, encode_path};
use serde_json::{Value, json};

use super::{Entrance, metrics};
use crate::Handle;

type Result<T> = std::result::Result<T, Problem>;
/// Takes each line of an answer, and returns whether more are wanted.
type Lines<'a> = &'a mut dyn FnMut(Value) -> bool;
/// Of the users that an answer has named so far.
type Names = HashMap<u32, String>;

fn millis(nanos: i64) -> i64 {
    nanos / 1_000_000
}

/// Words for a part of the tree that an answer does not cover.
fn left_out(note: &Note) -> Option<String> {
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

fn required(parameters: &Parameters, name: &str) -> Result<String> {
    let missing = || Problem::new(400, format!("it names no {name}"), "reload the page");
    parameters.text(name).ok_or_else(missing)
}

fn describe(difference: &Difference) -> Value {
    let (status, from) = match difference {
        Difference::Added(_) => ("added", None),
        Difference::Modified(_) => ("modified", None),
        Difference::Deleted(_) => ("deleted", None),
        Difference::Renamed(from, _) => ("renamed", Some(encode_path(from))),
    };
    json!({ "status": status, "from": from, "path": encode_path(difference.path()) })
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

    fn ask<C: Handle>(&self, command: C, mut accept: impl FnMut(C::Reply) -> bool) -> Result<()> {
        self.stream(command, |message| match message {
            Message::Reply(reply) => accept(reply),
            Message::Notice(_) | Message::Output(_) => true,
        })
    }

    /// The same, for replies that have a user.
    fn ask_with_names<C: Handle>(
        &self,
        command: C,
        mut accept: impl FnMut(C::Reply, &Names) -> bool,
    ) -> Result<()> {
        let mut names = Names::new();
        self.stream(command, |message| {
            match message {
                Message::Reply(reply) => return accept(reply, &names),
                Message::Notice(Notice::Name(user, name)) => names.extend([(user, name)]),
                Message::Notice(_) | Message::Output(_) => {}
            }
            true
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
    if question == "tar" {
        return tar::send(entrance, parameters.path("path")?, sink);
    } else if question == "metrics" {
        let free_bytes = entrance.tree.files.usage().free_bytes;
        sink(metrics::describe(entrance.volume(), &entrance.status()?, free_bytes).into());
        return Ok(());
    }
    let lines = &mut |line: Value| sink(format!("{line}\n").into());
    if matches!(question, "lines" | "markdown" | "table") {
        lines(annal_web::read_as(question, &entrance.tree, parameters)?);
        return Ok(());
    } else if question.starts_with("do/") && question != "do/share" && entrance.is_read_only() {
        return Err(Problem::new(
            403,
            "this page is read-only",
            "open one that may write",
        ));
    }
    let answer = match question {
        "versions" => past::versions,
        "diff" => past::diff,
        "actions" => past::actions,
        "action" => past::action,
        "review" => past::review,
        "last" => past::last_moment,
        "bars" => timeline::bars,
        "step" => timeline::step,
        "find" => search::find,
        "grep" => search::grep,
        "watch" => watch,
        "status" => volume::status,
        "kept" => volume::kept,
        "branches" => volume::branches,
        "alarm" => volume::alarm,
        "trash" => volume::trash,
        "space" => volume::space,
        "do/restore" => changes::restore,
        "do/undo" => changes::undo,
        "do/merge" => changes::merge,
        "do/discard" => volume::discard,
        "do/clear-alarm" => volume::clear_alarm,
        "do/untrash" => volume::restore_from_trash,
        "do/share" => share,
        _ => {
            return Err(Problem::new(
                404,
                "the server knows no such question",
                "reload the page",
            ));
        }
    };
    answer(entrance, parameters, lines)
}

/// It also gives a line every few seconds while nothing changes.
fn watch(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let watch = Watch {
        path: parameters.path("path")?,
        cursor: None,
        existing: false,
    };
    let mut has_changed = false;
    entrance.ask(watch, |reply| {
        has_changed |= matches!(reply, WatchReply::Event(..));
        !matches!(reply, WatchReply::Pause)
            || lines(json!({ "changed": std::mem::take(&mut has_changed) }))
    })
}

fn share(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let days: u16 = parameters.number("days")?;
    let link = IssueLink {
        path: parameters.path("path")?,
        may_write: parameters.text("write").is_some(),
        lasts: Duration::from_secs(u64::from(days) * 24 * 3600),
    };
    entrance.ask(link, |issued| {
        lines(json!({ "id": issued.id, "token": issued.token }))
    })
}
