//! What has changed: a file's versions, a folder's actions, two moments, or a branch.

use annal_api::commands::{Diff, DiffReply, Log, LogFilter, LogForm, LogReply, Review};
use annal_volume::{ActionId, ActionInfo, Finding, Note, Patch};
use annal_web::{Parameters, Problem, encode_path};
use serde_json::json;

use super::{Entrance, Lines, Result, describe, left_out, millis, required, spot};

const MAX_VERSIONS: u64 = 2000;
const MAX_ACTIONS: u64 = 2000;
const MAX_DIFF_BYTES: usize = 1 << 20;
/// What a patch counts as, beyond its hunks.
const PATCH_BYTES: usize = 512;

/// An instant, as it is written after the marker.
pub fn spell(nanos: i64) -> String {
    jiff::Timestamp::from_nanosecond(nanos.into())
        .unwrap_or_default()
        .to_string()
}

pub fn action_named(parameters: &Parameters) -> Result<ActionId> {
    let id = ActionId::parse(&required(parameters, "action")?);
    id.ok_or_else(|| Problem::new(400, "that is not an action", "reload the page"))
}

pub fn actions_below(path: Vec<u8>, limit: u64) -> Log {
    Log {
        path,
        form: LogForm::Actions,
        limit: Some(limit),
        ..Log::default()
    }
}

/// Passes on patches until they are too much.
struct Patches<'a> {
    lines: Lines<'a>,
    bytes: usize,
}

impl Patches<'_> {
    fn add(&mut self, patch: Patch) -> bool {
        let mut line = describe(&patch.difference);
        let hunks = patch.hunks.as_deref();
        let shown = hunks.map(|hunks| &hunks[..hunks.len().min(MAX_DIFF_BYTES - self.bytes)]);
        line["hunks"] = json!(shown.map(String::from_utf8_lossy));
        line["remarks"] = json!(patch.remarks);
        line["is_of_document"] = json!(patch.is_of_document);
        self.bytes += PATCH_BYTES + hunks.map_or(0, <[u8]>::len);
        let is_wanted = (self.lines)(line);
        if self.bytes >= MAX_DIFF_BYTES {
            (self.lines)(json!({ "is_cut": true }));
        }
        is_wanted && self.bytes < MAX_DIFF_BYTES
    }

    fn note(&mut self, note: &Note) -> bool {
        left_out(note).is_none_or(|text| (self.lines)(json!({ "left_out": text })))
    }
}

pub fn versions(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let log = Log {
        path: parameters.path("path")?,
        limit: Some(MAX_VERSIONS),
        ..Log::default()
    };
    entrance.ask_with_names(log, |reply, names| match reply {
        LogReply::Version(own) => lines(json!({
            "version": own.number, "time": millis(own.time), "kind": own.kind, "size": own.size,
            "user": names.get(&own.user), "program": own.by.program,
            "path": own.path.as_deref().map(encode_path),
        })),
        _ => true,
    })
}

pub fn diff(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let new = parameters
        .text("new")
        .map(|_| parameters.path("new").map(spot));
    let diff = Diff {
        old: parameters.path("old")?,
        new: new.transpose()?,
        exclude: Vec::new(),
        with_patches: true,
    };
    let mut patches = Patches { lines, bytes: 0 };
    entrance.ask(diff, |reply| match reply {
        DiffReply::Patch(patch) => patches.add(patch),
        DiffReply::Note(note) => patches.note(&note),
        DiffReply::Marker(_) => true,
    })
}

pub fn actions(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let most = parameters.number::<u64>("most")?.min(MAX_ACTIONS);
    entrance.ask_with_names(actions_below(parameters.path("path")?, most), |reply, names| {
        let LogReply::Action(action) = reply else {
            return true;
        };
        lines(json!({
            "action": action.by.action.map(|id| id.to_string()), "program": action.by.program,
            "user": names.get(&action.user), "time": millis(action.time), "at": spell(action.time),
            "added": action.added, "modified": action.modified, "deleted": action.deleted,
            "renamed": action.renamed, "has_more": action.has_more,
            "sole": action.sole.as_deref().map(encode_path),
        }))
    })
}

pub fn action(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let log = Log {
        filter: LogFilter {
            action: Some(action_named(parameters)?),
            ..LogFilter::default()
        },
        with_patches: true,
        ..actions_below(parameters.path("path")?, 1)
    };
    let mut patches = Patches { lines, bytes: 0 };
    entrance.ask(log, |reply| match reply {
        LogReply::Patch(patch) => patches.add(patch),
        _ => true,
    })
}

pub fn review(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let review = Review {
        path: Vec::new(),
        branch: required(parameters, "branch")?,
        exclude: Vec::new(),
        with_patches: true,
    };
    let mut patches = Patches { lines, bytes: 0 };
    entrance.ask(review, |finding| match finding {
        Finding::Patch(patch) => patches.add(patch),
        Finding::Note(note) => patches.note(&note),
        Finding::Commit { id, subject, .. } => {
            (patches.lines)(json!({ "commit": id, "subject": subject }))
        }
    })
}

/// The moment that shows a deleted folder before the deletions that emptied it. There is none if only
/// the saves of some of its files are kept.
pub fn last_moment(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let path = parameters.path("path")?;
    let only_deletes = |action: &ActionInfo| action.added + action.modified + action.renamed == 0;
    let mut began = None;
    let listed = entrance.ask(
        actions_below(path.clone(), MAX_ACTIONS),
        |reply| match reply {
            LogReply::Action(action) if only_deletes(&action) => {
                began = Some(action.began.min(began.unwrap_or(i64::MAX)));
                true
            }
            _ => false,
        },
    );
    let by_actions = began
        .filter(|_| listed.is_ok())
        .map(|began| spell(began - 1));
    let has_it = |moment: &String| {
        entrance
            .tree
            .walk(&[b"/.@@", moment.as_bytes(), &path].concat())
            .is_ok()
    };
    if let Some(moment) = by_actions
        .filter(has_it)
        .or_else(|| moment_of_latest(entrance, &path))
    {
        lines(json!({ "at": moment }));
    }
    Ok(())
}

fn moment_of_latest(entrance: &Entrance, path: &[u8]) -> Option<String> {
    let described = entrance
        .tree
        .walk(&[b"/.@@all", path, b"@@latest,stat"].concat())
        .ok()?;
    let mut text = [0; 1024];
    let bytes = entrance
        .tree
        .open(described.node(), false)
        .ok()?
        .read(0, &mut text)
        .ok()?;
    let mut lines = str::from_utf8(&text[..bytes]).ok()?.lines();
    lines.find_map(|line| Some(line.strip_prefix("moment: ")?.to_owned()))
}
