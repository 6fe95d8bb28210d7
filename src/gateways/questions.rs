//! The page's questions, as the queries that commands ask. Times are milliseconds, and paths are percent-encoded.

use annal_volume::{Difference, Note, Selection, Status};
use annal_web::{Door, Parameters, Problem, Sink, encode_path};
use serde_json::{Value, json};

use super::{Entrance, metrics, search};
use crate::control::{MountPoint, PastQuery, Query, Reply, SearchQuery, Spot, TreeQuery, Viewpoint};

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
pub(super) fn left_out(reply: &Reply) -> Option<String> {
    let Reply::Note(Note::Unreadable { path, reason } | Note::Skipped { path, reason }) = reply else { return None };
    Some(format!("{}: {reason}", crate::output::printable(path.get(1..).unwrap_or(b"."))))
}

/// An entrance sees the volume from one place only.
fn spot(path: Vec<u8>) -> Spot {
    Spot { through: Viewpoint::Mount(MountPoint(Default::default())), path }
}

impl Entrance {
    /// That `accept` has had enough is no error.
    pub(super) fn query(&self, query: Query, mut accept: impl FnMut(Reply) -> bool) -> Result<()> {
        let mut is_wanted = true;
        let asked = (self.ask)(query, &mut |reply| {
            is_wanted = is_wanted && accept(reply);
            is_wanted
        });
        if is_wanted { Ok(asked?) } else { Ok(()) }
    }

    fn replies(&self, query: Query) -> Result<Vec<Reply>> {
        let mut replies = Vec::new();
        self.query(query, |reply| {
            replies.push(reply);
            true
        })?;
        Ok(replies)
    }

    fn status(&self) -> Result<Status> {
        let status = self
            .replies(Query::Status)?
            .into_iter()
            .find_map(|reply| if let Reply::Status(status) = reply { Some(status) } else { None });
        status.ok_or_else(|| annal_fs::Errno::IO.into())
    }
}

pub fn answer(entrance: &Entrance, question: &str, parameters: &Parameters, sink: Sink) -> Result<()> {
    let (path, free_bytes) = (parameters.path("path")?, || entrance.tree.files.usage().free_bytes);
    if question == "tar" {
        return tar(entrance, path, sink);
    } else if question == "metrics" {
        return entrance
            .status()
            .map(|status| _ = sink(metrics::describe(entrance.volume(), &status, free_bytes()).into()));
    }
    let lines: Lines = &mut |line| sink(format!("{line}\n").into());
    match question {
        "versions" => versions(entrance, path, lines),
        "diff" => diff(entrance, parameters, lines),
        "activity" => activity(entrance, &path, parameters, lines),
        "find" => search::find(entrance, parameters, lines),
        "grep" => search::grep(entrance, parameters, lines),
        "restore" => restore(entrance, parameters).map(|outcome| _ = lines(outcome)),
        "undo" => undo(entrance, path, parameters).map(lines).map(drop),
        "kept" => kept(entrance).map(|kept| _ = lines(kept)),
        "status" => {
            let mut status = entrance.status()?;
            status.stores.iter_mut().for_each(|store| store.last_scrub = store.last_scrub.map(millis));
            let mut object = json!(status);
            object["free_bytes"] = free_bytes().into();
            lines(object);
            Ok(())
        }
        "watch" => {
            let mut has_changed = false;
            entrance.query(Query::Search(SearchQuery::Watch { path, cursor: None, existing: false }), |reply| {
                has_changed |= matches!(reply, Reply::Event(..));
                !matches!(reply, Reply::Pause) || lines(json!({ "changed": std::mem::take(&mut has_changed) }))
            })
        }
        _ => Err(Problem::new(404, "the server knows no such question", "reload the page")),
    }
}

/// A download has nowhere else to say what it lacks, so that goes in a last member.
fn tar(entrance: &Entrance, path: Vec<u8>, sink: Sink) -> Result<()> {
    let (mut end, mut lacks) = (Vec::new(), String::new());
    entrance.query(Query::Tree(TreeQuery::Export { path, sparse: annal_archive::Sparse::Auto }), |reply| {
        lacks.extend(left_out(&reply).filter(|_| lacks.len() < MAX_DIFF_BYTES).map(|line| line + "\n"));
        let Reply::Output(bytes) = reply else { return true };
        end.extend(bytes);
        let kept = end.split_off(end.len().saturating_sub(TAR_END_BYTES));
        sink(std::mem::replace(&mut end, kept))
    })?;
    if !lacks.is_empty() {
        let (size, modified) = (lacks.len() as u64, annal_fs::Time::from_nanos(annal_env::Env::system().wall()));
        let (path, kind) = (b"/LEFT-OUT-OF-THIS-DOWNLOAD.txt".to_vec(), annal_fs::Kind::File);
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
        let written =
            tar.begin(&member, &Vec::new(), std::slice::from_ref(&(0..size))).and_then(|_| tar.data(lacks.as_bytes()));
        written.and_then(|()| tar.finish()).expect("memory takes every write");
    }
    sink(end);
    Ok(())
}

fn versions(entrance: &Entrance, path: Vec<u8>, lines: Lines) -> Result<()> {
    let mut names = std::collections::HashMap::new();
    entrance.query(Query::Tree(TreeQuery::Log { path, deleted: false, limit: Some(MAX_VERSIONS) }), |reply| match reply
    {
        Reply::Name(user, name) => names.insert(user, name).is_none(),
        Reply::Version(own) => lines(json!({
            "version": own.number, "time": millis(own.time), "kind": own.kind, "size": own.size,
            "user": names.get(&own.user), "path": own.path.as_deref().map(encode_path),
        })),
        _ => true,
    })
}

fn diff(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let new = parameters.text("new").map(|_| parameters.path("new").map(spot)).transpose()?;
    let mut bytes = 0;
    entrance.query(Query::Tree(TreeQuery::Diff { old: parameters.path("old")?, new, with_patches: true }), |reply| {
        let Reply::Patch(patch) = reply else { return left_out(&reply).is_none_or(|text| lines(json!({ "left_out": text }))) };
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

/// How many names differ across each of some spans, newest first. A diff counts only what the user may see, and costs
/// the same in a thinned past.
fn activity(entrance: &Entrance, path: &[u8], parameters: &Parameters, lines: Lines) -> Result<()> {
    let (from, to, bars): (u64, u64, i64) =
        (parameters.number("from")?, parameters.number("to")?, parameters.number("bars")?);
    let (from, to, bars) = (from.min(1 << 47) as i64, to.min(1 << 47) as i64, bars.clamp(1, MAX_BARS));
    let at = |bar: i64| {
        let time = jiff::Timestamp::from_millisecond(from + (to - from) * bar / bars).unwrap_or_default();
        [format!("/.@@{time}").as_bytes(), path].concat()
    };
    for bar in (0..bars).rev() {
        let mut changes = 0;
        let mut count = |reply| {
            changes += match reply {
                Reply::Note(Note::Differs(_)) => 1,
                Reply::Found(found) => found.len(),
                _ => 0,
            };
            changes < CHANGES_PER_BAR
        };
        // If the folder is there at only one end, all that it holds has come or gone.
        let everything = |path| {
            let pattern = annal_matcher::Query {
                patterns: vec![b"*".into()],
                syntax: annal_matcher::Syntax::Glob,
                ..Default::default()
            };
            Query::Search(SearchQuery::Find { path, pattern, history: false })
        };
        let queries = [
            Query::Tree(TreeQuery::Diff { old: at(bar), new: Some(spot(at(bar + 1))), with_patches: false }),
            everything(at(bar + 1)),
            everything(at(bar)),
        ];
        queries.into_iter().any(|query| entrance.query(query, &mut count).is_ok());
        if !lines(json!({ "bar": bar, "changes": changes })) {
            break;
        }
    }
    Ok(())
}

fn restore(entrance: &Entrance, parameters: &Parameters) -> Result<Value> {
    let missing = || Problem::new(400, "it names no destination", "reload the page");
    let destination = Some(parameters.text("destination").ok_or_else(missing).and(parameters.path("destination"))?);
    let source = spot(parameters.path("source")?);
    change(entrance, TreeQuery::Restore { source, destination, needs_folder: false, selection: Selection::default() })
}

fn undo(entrance: &Entrance, path: Vec<u8>, parameters: &Parameters) -> Result<Value> {
    let number = parameters.number("change")?;
    let prefer = parameters.text("anyway").map(|_| annal_volume::Prefer::Theirs);
    change(entrance, TreeQuery::Undo { path, change: number, prefer, selection: Selection::default() })
}

fn change(entrance: &Entrance, query: TreeQuery) -> Result<Value> {
    let mut outcome = annal_volume::Outcome::default();
    let mut first_lack = None;
    entrance.query(Query::Tree(query), |reply| {
        first_lack = first_lack.take().or(left_out(&reply));
        if let Reply::Outcome(own) = reply {
            outcome = own;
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
    let (mut object, mut branches, mut snapshots) = (json!({}), Vec::new(), Vec::new());
    for query in [PastQuery::Limits, PastQuery::Branches, PastQuery::Snapshots] {
        for reply in entrance.replies(Query::Past(query))? {
            match reply {
                Reply::Limits { policy, quota_bytes, .. } => {
                    object = json!({ "policy": policy.to_string(), "quota_bytes": quota_bytes })
                }
                Reply::Branch(own) => {
                    branches.push(json!({ "name": own.name, "time": millis(own.time), "from": own.from }))
                }
                Reply::Snapshot(own) => {
                    snapshots.push(json!({ "name": own.name, "time": millis(own.time), "from": own.branch }))
                }
                _ => {}
            }
        }
    }
    (object["branches"], object["snapshots"]) = (branches.into(), snapshots.into());
    Ok(object)
}
