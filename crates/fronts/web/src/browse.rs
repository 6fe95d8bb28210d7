//! What the page asks. An answer is lines of JSON, and ends with `{"end":true}` or an error.

use std::sync::Arc;

use annal_fs::{Attributes, Kind, NodeId};
use serde_json::{Value, json};

use crate::message::{Parameters, Reply, Request, Result, encode_path};
use crate::{Door, dav};

const MAX_ENTRIES: usize = 20_000;
const LINES: &str = "application/x-ndjson";

pub fn answer(door: Arc<dyn Door>, question: &str, parameters: Parameters) -> Result<Reply> {
    let lines = match question {
        "about" => vec![about(&*door)?],
        "stat" | "list" => list(&*door, &parameters.path("path")?, question == "list")?,
        _ => {
            let question = question.to_owned();
            return Ok(Reply::new(200).stream(LINES, move |sink| {
                let last = match door.answer(&question, &parameters, sink) {
                    Ok(()) => json!({ "end": true }),
                    Err(problem) => {
                        json!({ "error": { "cause": problem.cause, "hint": problem.hint } })
                    }
                };
                sink(format!("{last}\n").into());
                Ok(())
            }));
        }
    };
    let text: String = lines
        .iter()
        .chain([&json!({ "end": true })])
        .map(|line| format!("{line}\n"))
        .collect();
    Ok(Reply::new(200).whole(LINES, text))
}

fn millis(time: annal_fs::Time) -> i64 {
    (time.as_nanos() / 1_000_000) as i64
}

fn about(door: &dyn Door) -> Result<Value> {
    let tree = door.tree();
    Ok(json!({
        "volume": door.volume(),
        "user": door.user(),
        "reach": format!("{:?}", door.reach()).to_lowercase(),
        "may_share": door.may_share(),
        "writable": !door.is_read_only(),
        "sees_past": tree.find(NodeId::ROOT, b".@@all").is_ok_and(|all| all.is_some()),
        "born": millis(tree.root()?.attributes.born),
        "now": millis(annal_fs::Time::from_nanos(annal_env::Env::system().wall())),
    }))
}

/// First what is at the path itself, and then what is in it.
fn list(door: &dyn Door, path: &[u8], with_entries: bool) -> Result<Vec<Value>> {
    let tree = door.tree();
    let describe = |name: &[u8], of: &Attributes| {
        let target = (of.kind == Kind::Symlink)
            .then(|| tree.files.read_link(of.node).ok())
            .flatten();
        let target = target.map(|target| encode_path(&target));
        json!({ "name": encode_path(name), "kind": of.kind, "size": of.size, "modified": millis(of.modified), "target": target, "is_past": of.node.is_past() })
    };
    let found = tree.walk(path)?;
    let mut lines = vec![describe(b"", &found.attributes)];
    if with_entries && found.attributes.kind == Kind::Folder {
        tree.each_entry(found.node(), |name, of| {
            let has_room = lines.len() <= MAX_ENTRIES;
            if has_room {
                lines.push(describe(name, of))
            } else {
                lines[0]["has_more"] = true.into()
            }
            Ok(has_room)
        })?;
    }
    Ok(lines)
}

/// A file, or a folder as a tar.
pub fn content(door: Arc<dyn Door>, request: &Request, path: Vec<u8>) -> Result<Reply> {
    let tree = door.tree();
    let found = tree.walk(&path)?;
    // The page names a download itself, and a name in the header would win over that.
    let reply = match found.attributes.kind {
        Kind::Folder => {
            let parameters = Parameters(format!("path={}", encode_path(&path)));
            Reply::new(200).stream("application/x-tar", move |sink| {
                door.answer("tar", &parameters, sink)
            })
        }
        _ => dav::get(&tree, request, &path, found)?,
    };
    Ok(reply.with("content-disposition", "attachment"))
}
