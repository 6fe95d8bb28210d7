//! `MKCOL`, `DELETE`, `COPY` and `MOVE`. Work on a tree stops at its first error, and is answered
//! with that.

use annal_fs::{Attributes, Errno, Kind, NewNode, NodeId, SetTime};
use annal_gate::Tree;

use super::locks::Reach;
use super::upload::{Content, fill};
use super::{Call, announce, is_shown, is_within, not_allowed, path_of, properties};
use crate::message::{Problem, Reply, Result};

const MAX_DEPTH: usize = 256;

fn deeper(depth: usize) -> Result<usize> {
    let too_deep = || {
        Problem::new(
            403,
            format!("the tree is more than {MAX_DEPTH} folders deep"),
            "use a mount for it",
        )
    };
    Some(depth + 1)
        .filter(|depth| *depth <= MAX_DEPTH)
        .ok_or_else(too_deep)
}

pub fn make_folder(call: &mut Call) -> Result<Reply> {
    if call.request.whole_body(0).is_err() {
        return Err(Problem::new(415, "MKCOL takes no body", "send none"));
    }
    let slot = Some(call.slot(&call.path)?)
        .filter(|slot| slot.found.is_none())
        .ok_or_else(|| not_allowed("it exists already"))?;
    call.require_unlocked(&call.path, Reach::Name, &call.require_conditions(None)?)?;
    match call.tree.make(
        slot.folder.node(),
        &slot.name,
        &NewNode::new(Kind::Folder, 0o755),
    ) {
        Err(Errno::EXIST) => return Err(not_allowed("it exists already")),
        made => made?,
    };
    announce(&call.tree, slot.folder.node(), &slot.name);
    Ok(Reply::new(201))
}

fn remove(
    tree: &Tree,
    (folder, name): (NodeId, &[u8]),
    found: &Attributes,
    depth: usize,
) -> Result<()> {
    let is_folder = found.kind == Kind::Folder;
    // Trying first finds a lack of rights before anything below is gone.
    match tree.remove(folder, name, is_folder) {
        Err(Errno::NOTEMPTY) => {
            each_below(tree, found.node, |name, below| {
                remove(tree, (found.node, name), below, deeper(depth)?)
            })?;
            tree.remove(folder, name, is_folder)?
        }
        removed => removed?,
    }
    announce(tree, folder, name);
    tree.shortcuts.announce(annal_fs::Stale::Node(found.node));
    Ok(())
}

fn each_below(
    tree: &Tree,
    folder: NodeId,
    mut work: impl FnMut(&[u8], &Attributes) -> Result<()>,
) -> Result<()> {
    let mut result = Ok(());
    tree.each_entry(folder, |name, found| {
        result = work(name, found);
        Ok(result.is_ok())
    })?;
    result
}

fn has_entries(tree: &Tree, folder: NodeId) -> Result<bool> {
    let mut has_any = false;
    tree.each_entry(folder, |_, _| {
        has_any = true;
        Ok(false)
    })?;
    Ok(has_any)
}

pub fn delete(call: &mut Call) -> Result<Reply> {
    let _turn = call.take_turn(&call.path);
    let found = call.tree.walk(&call.path)?;
    let slot = call.slot(&call.path)?;
    // Whoever names another depth does not mean what is in it.
    if found.attributes.kind == Kind::Folder
        && !call.is_deep()?
        && has_entries(&call.tree, found.node())?
    {
        return Err(Problem::malformed(
            "a folder is deleted with all that is in it, so the depth must be infinity",
        ));
    }
    call.require_unlocked(
        &call.path,
        Reach::Name,
        &call.require_conditions(Some(&found.attributes))?,
    )?;
    remove(
        &call.tree,
        (slot.folder.node(), &slot.name),
        &found.attributes,
        0,
    )?;
    call.shared.locks.lock().end_within(&call.place(&call.path));
    Ok(Reply::new(204))
}

fn copy_content(tree: &Tree, source: &Attributes, target: &annal_gate::Opened) -> Result<()> {
    fill(
        tree,
        target,
        &Content::Of(source.node, source.size),
        SetTime::To(source.modified),
    )?;
    properties::copy(tree, source.node, target.node)
}

/// Without a depth, a folder is copied empty.
fn copy(
    tree: &Tree,
    source: &Attributes,
    (folder, name): (NodeId, &[u8]),
    depth: Option<usize>,
) -> Result<()> {
    let mode = source.mode & 0o777;
    match source.kind {
        Kind::File => {
            let _readable = tree.open(source.node, false)?;
            copy_content(tree, source, &tree.create(folder, Some(name), mode)?.1)?
        }
        Kind::Folder => {
            let made = tree
                .make(folder, name, &NewNode::new(Kind::Folder, mode | 0o700))?
                .node;
            announce(tree, folder, name);
            properties::copy(tree, source.node, made)?;
            if let Some(depth) = depth {
                each_below(tree, source.node, |name, below| {
                    copy(tree, below, (made, name), Some(deeper(depth)?))
                })?;
            }
        }
        kind => {
            let target = if kind == Kind::Symlink {
                tree.files.read_link(source.node)?
            } else {
                Vec::new()
            };
            tree.make(
                folder,
                name,
                &NewNode {
                    target: &target,
                    device: source.device,
                    ..NewNode::new(kind, mode)
                },
            )?;
        }
    }
    announce(tree, folder, name);
    Ok(())
}

pub fn transfer(call: &mut Call) -> Result<Reply> {
    let tree = &call.tree;
    let request = &*call.request;
    let moves = call.request.method() == "MOVE";
    let destination = path_of(
        call.door,
        request
            .header("destination")
            .ok_or_else(|| Problem::malformed("it names no destination"))?,
    )?;
    let _turn = call.take_turn(&destination);
    // The page lists links too, and moves them.
    let held = if moves {
        tree.walk(&call.path)?
    } else {
        call.target()?
    };
    let source = held.attributes;
    let depth = (moves || source.kind != Kind::Folder || call.is_deep()?).then_some(0);
    let overwrites = match request.header("overwrite") {
        None | Some("T" | "t") => true,
        Some("F" | "f") => false,
        Some(_) => return Err(Problem::malformed("Overwrite must be T or F")),
    };
    if is_within(&destination, &call.path) || is_within(&call.path, &destination) {
        return Err(Problem::new(
            403,
            "the source and the destination are inside one another",
            "choose another destination",
        ));
    }
    let target = call.slot(&destination)?;
    let tokens = call.require_conditions(Some(&source))?;
    let to = (target.folder.node(), &target.name[..]);
    let old = target.found.as_ref().map(|old| old.attributes);
    if old.is_some_and(|old| !is_shown(old.kind) || !overwrites) {
        return Err(Problem::new(
            412,
            "the destination exists",
            "choose another, or allow overwriting",
        ));
    }
    call.require_unlocked(&destination, Reach::Name, &tokens)?;
    let clear = || match old {
        Some(old) => remove(tree, to, &old, 0),
        None => Ok(()),
    };
    // Nothing is overwritten before it is known that the source can be read.
    let copy_over = || match (tree.open(source.node, false)?, old) {
        (_, Some(old)) if old.node == source.node => Ok(()),
        (_open, Some(old)) if (source.kind, old.kind) == (Kind::File, Kind::File) => {
            copy_content(tree, &source, &tree.open(old.node, true)?)
        }
        _ => clear().and_then(|()| copy(tree, &source, to, depth)),
    };
    if moves {
        let slot = Some(call.slot(&call.path)?)
            .filter(|_| !source.node.is_past())
            .ok_or(Errno::ROFS)?;
        let from = (slot.folder.node(), &slot.name[..]);
        call.require_unlocked(&call.path, Reach::Name, &tokens)?;
        let (renamed, is_cleared) = match tree.rename(from, to) {
            Err(Errno::NOTEMPTY | Errno::ISDIR | Errno::NOTDIR) => {
                for of in [&slot.folder.attributes, &source] {
                    tree.require_writable(of)?;
                }
                drop(tree.open(source.node, false)?);
                (clear().map(|()| tree.rename(from, to))?, true)
            }
            renamed => (renamed, false),
        };
        match renamed {
            // The rules do not let it take its inode there.
            Err(Errno::XDEV) => {
                if is_cleared {
                    copy(tree, &source, to, depth)
                } else {
                    copy_over()
                }?;
                remove(tree, from, &source, 0)?
            }
            renamed => renamed?,
        }
        for (folder, name) in [from, to] {
            announce(tree, folder, name);
        }
        call.shared.locks.lock().end_within(&call.place(&call.path));
    } else {
        copy_over()?;
    }
    Ok(Reply::new(if old.is_some() { 204 } else { 201 }))
}
