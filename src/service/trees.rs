//! Answering about what is at a path.

use annal_volume::{Files, Note, Patch};

use super::{Asker, exchange};
use crate::control::{Replies, Reply, TreeQuery};
use crate::failure::Result;

/// Of a folder's changes, unless more are asked for.
const CHANGES_LISTED: u64 = 100;

pub fn answer(asker: &Asker, files: &Files, query: TreeQuery, replies: Replies) -> Result<()> {
    let caller = &asker.caller;
    replies(Reply::Marker(files.names().marker().map(<[u8]>::to_vec)));
    let replies = std::cell::RefCell::new(replies);
    let reply = |reply| replies.borrow_mut()(reply);
    let notes = &mut |note: Note| reply(Reply::Note(note));
    let outcome = match query {
        TreeQuery::Log { path, deleted, limit } => return log(asker, files, (&path, deleted, limit), &reply),
        TreeQuery::Diff { old, new, with_patches } => {
            let new = new.map(|new| asker.files(&new.through).map(|files| (files, new.path))).transpose()?;
            let patches = &mut |patch: Patch| reply(Reply::Patch(patch));
            let new = new.as_ref().map(|(files, path)| (files.names(), &path[..]));
            return Ok(files.names().diff(caller, &old, new, with_patches.then_some(patches), notes)?);
        }
        TreeQuery::Export { path, sparse } => return exchange::export(caller, files, &path, sparse, &reply),
        TreeQuery::Restore { source, destination, needs_folder, selection } => {
            if let Some(destination) = destination.as_ref().filter(|_| needs_folder) {
                files.tools().require_folder_of(caller, destination)?;
            }
            let from = asker.files(&source.through)?;
            files.tools().restore(caller, (from.names(), &source.path), destination.as_deref(), &selection, notes)?
        }
        TreeQuery::Merge { path, branch, prefer, selection } => {
            files.tools().merge(caller, (&path, &branch), prefer, &selection, notes)?
        }
        TreeQuery::Undo { path, change, prefer, selection } => {
            files.tools().undo(caller, (&path, change), prefer, &selection, notes)?
        }
        TreeQuery::Import { source, path, selection } => {
            exchange::import(asker, files, &source, (&path, &selection), &reply)?
        }
    };
    reply(Reply::Outcome(outcome));
    Ok(())
}

fn log(
    asker: &Asker,
    files: &Files,
    (path, deleted, limit): (&[u8], bool, Option<u64>),
    reply: &dyn Fn(Reply) -> bool,
) -> Result<()> {
    let (caller, is_folder) = (&asker.caller, files.names().is_folder(&asker.caller, path));
    let mut left = limit.unwrap_or(if is_folder && !deleted { CHANGES_LISTED } else { u64::MAX });
    let mut offer = |line| {
        let is_taken = left > 0 && reply(line);
        left = left.saturating_sub(1);
        is_taken && left > 0
    };
    match (deleted, is_folder) {
        (true, _) => files.names().deleted(caller, path, &mut |gone, version| offer(Reply::Deleted(gone, version)))?,
        (_, true) => files.names().changes(caller, path, &mut |change| offer(Reply::Change(change)))?,
        _ => _ = files.names().versions(caller, path)?.into_iter().rev().all(|version| offer(Reply::Version(version))),
    }
    Ok(())
}
