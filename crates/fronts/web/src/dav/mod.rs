//! WebDAV (RFC 4918), classes 1 and 2.
//!
//! Symbolic links are never followed or listed. A change is durable before it is answered.

mod conditions;
mod download;
mod locks;
mod names;
mod properties;
mod upload;
mod xml;

use annal_fs::{Errno, Kind, NodeId, Stale};
use annal_gate::{Held, Tree};
pub use download::get;
use parking_lot::{Mutex, MutexGuard};

use crate::Door;
use crate::message::{Problem, Reply, Request, Result, decode_path, encode_path, split_url};

const METHODS: &str =
    "OPTIONS, GET, HEAD, PUT, DELETE, MKCOL, COPY, MOVE, PROPFIND, PROPPATCH, LOCK, UNLOCK";

#[derive(Default)]
pub struct Shared {
    locks: Mutex<locks::Locks>,
    /// By the hash of a path. One is held from checking a change's conditions until it has been
    /// made.
    turns: [Mutex<()>; 32],
}

/// One request about a path.
struct Call<'a, 'b> {
    shared: &'a Shared,
    door: &'a dyn Door,
    tree: Tree,
    request: &'a mut Request<'b>,
    path: Vec<u8>,
    /// As counted before it began.
    losses: u64,
}

/// A name in a folder that exists, and what has it.
struct Slot {
    folder: Held,
    name: Vec<u8>,
    found: Option<Held>,
}

pub fn options() -> Reply {
    Reply::new(200)
        .with("dav", "1, 2")
        .with("allow", METHODS)
        .with("ms-author-via", "DAV")
}

fn not_allowed(cause: &str) -> Problem {
    Problem::new(405, cause, "name something else")
}

/// Whether a path is another, or below it.
fn is_within(path: &[u8], above: &[u8]) -> bool {
    matches!(path.strip_prefix(above), Some([] | [b'/', ..]))
}

/// A change to what comes before an unescaped `?` would be to another file.
fn has_query() -> Problem {
    Problem::new(400, "a URL in it has a ?", "write it as %3F")
}

/// The path in the volume that a URL names.
fn path_of(door: &dyn Door, url: &str) -> Result<Vec<u8>> {
    let (_, path) = split_url(url);
    if path.contains('?') {
        return Err(has_query());
    }
    let path = decode_path(path)?;
    let start = format!("/dav/{}", door.volume());
    let elsewhere = || {
        Problem::new(
            403,
            "the token is for another volume",
            format!("it opens {start}"),
        )
    };
    if is_within(&path, start.as_bytes()) {
        Ok(path[start.len()..].to_vec())
    } else {
        Err(elsewhere())
    }
}

pub fn answer(shared: &Shared, door: &dyn Door, request: &mut Request) -> Result<Reply> {
    let method = request.head.method.clone();
    let url = request.head.uri.clone();
    if url.path().trim_end_matches('/') == "/dav" && method == "PROPFIND" {
        return properties::above_volume(shared, door, request);
    }
    let tree = door.tree().used_by("WebDAV");
    let mut call = Call {
        shared,
        door,
        losses: tree.shortcuts.losses(),
        tree,
        path: path_of(door, url.path())?,
        request,
    };
    let change = match method.as_str() {
        "GET" | "HEAD" => return get(&call.tree, call.request, &call.path, call.target()?),
        "PROPFIND" => return properties::find(&mut call),
        "UNLOCK" => return locks::unlock(&call),
        "LOCK" => locks::lock,
        "PUT" => upload::put,
        "MKCOL" => names::make_folder,
        "DELETE" => names::delete,
        "COPY" | "MOVE" => names::transfer,
        "PROPPATCH" => properties::patch,
        _ => {
            return Ok(Reply::from(not_allowed("WebDAV has no such method")).with("allow", METHODS));
        }
    };
    if url.query().is_some() {
        return Err(has_query());
    }
    let reply = change(&mut call)?;
    call.tree.sync_since(call.losses)?;
    Ok(reply)
}

impl<'a> Call<'a, '_> {
    fn target(&self) -> Result<Held> {
        Ok(Some(self.tree.walk(&self.path)?)
            .filter(|found| is_shown(found.attributes.kind))
            .ok_or(Errno::NOENT)?)
    }

    fn slot(&self, path: &[u8]) -> Result<Slot> {
        let at = path
            .iter()
            .rposition(|byte| *byte == b'/')
            .ok_or_else(|| not_allowed("it is the root"))?;
        let folder = match self.tree.walk(&path[..at]) {
            Ok(folder) if folder.attributes.kind == Kind::Folder => folder,
            Ok(_) | Err(Errno::NOENT | Errno::NOTDIR) => {
                return Err(Problem::new(
                    409,
                    "its folder does not exist",
                    "make that first",
                ));
            }
            Err(errno) => return Err(errno.into()),
        };
        Ok(Slot {
            found: self.tree.find(folder.node(), &path[at + 1..])?,
            folder,
            name: path[at + 1..].to_vec(),
        })
    }

    /// Whether the request is about a folder's content too, for a method that knows no depth
    /// between 0 and all.
    fn is_deep(&self) -> Result<bool> {
        match self.request.header("depth") {
            Some("0") => Ok(false),
            depth if depth.is_none_or(|depth| depth.eq_ignore_ascii_case("infinity")) => Ok(true),
            _ => Err(Problem::malformed("the depth must be 0 or infinity")),
        }
    }

    fn href(&self, path: &[u8], is_folder: bool) -> String {
        href(self.door.volume(), path, is_folder)
    }

    fn take_turn(&self, path: &[u8]) -> MutexGuard<'a, ()> {
        self.shared.turns
            [xxhash_rust::xxh3::xxh3_64(&self.place(path)) as usize % self.shared.turns.len()]
        .lock()
    }

    /// The path that locks know it by.
    fn place(&self, path: &[u8]) -> Vec<u8> {
        [&self.door.place(), path].concat()
    }
}

fn href(volume: &str, path: &[u8], is_folder: bool) -> String {
    format!(
        "/dav/{volume}{}{}",
        encode_path(path),
        if is_folder { "/" } else { "" }
    )
}

fn is_shown(kind: Kind) -> bool {
    matches!(kind, Kind::File | Kind::Folder)
}

/// For after a name has been made or removed.
fn announce(tree: &Tree, folder: NodeId, name: &[u8]) {
    tree.shortcuts.announce(Stale::Name(folder, name.to_vec()));
    tree.shortcuts.announce(Stale::Node(folder));
}
