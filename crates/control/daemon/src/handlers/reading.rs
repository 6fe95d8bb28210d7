//! Listing a folder and reading a file, with no mount.

use std::sync::Arc;

use annal_api::commands::{Cat, List, Listed};
use annal_api::text::printable;
use annal_api::{Failure, Result};
use annal_fs::{Attributes, Errno, FileSystem, Kind, Member, Rights};
use annal_gate::Tree;
use annal_volume::{Error, Exported, Note};

use crate::{Context, Handle, Replies};

const PART_BYTES: usize = 1 << 20;

impl Handle for Cat {
    fn handle(self, context: &Context, replies: &Replies<Note>) -> Result<()> {
        let files = context.files()?;
        let mut refusal = None;
        let accept = &mut |file: Exported| {
            refusal = match file.member.kind {
                Kind::File => None,
                Kind::Folder => Some(Failure::new("it is a folder", "`annal ls` lists it")),
                Kind::Symlink => Some(Failure::new(
                    format!("it is a link to {}", printable(&file.member.target)),
                    "name the file that it leads to",
                )),
                _ => Some(Failure::new("it has no content", "name a regular file")),
            };
            for offset in (0..file.member.size).step_by(PART_BYTES) {
                let mut part = vec![0; (file.member.size - offset).min(PART_BYTES as u64) as usize];
                file.data.read_at(offset, &mut part)?;
                if !replies.output(part) {
                    return Ok(false);
                }
            }
            Ok(refusal.is_none())
        };
        let notes = &mut |note| replies.send(note);
        let read = files
            .tools()
            .export(&context.caller, &self.path, accept, notes);
        refusal.map_or(read.map_err(Failure::from), Err)
    }
}

fn listed(files: &dyn FileSystem, name: &[u8], found: &Attributes) -> annal_fs::Result<Listed> {
    let target = match found.kind {
        Kind::Symlink => files.read_link(found.node)?,
        _ => Vec::new(),
    };
    Ok(Listed(Member {
        path: name.to_vec(),
        kind: found.kind,
        mode: found.mode,
        uid: found.uid,
        gid: found.gid,
        device: found.device,
        size: found.size,
        modified: found.modified,
        target,
        same_as: None,
        unchanged_from: None,
        stamp: 0,
    }))
}

impl Handle for List {
    fn handle(self, context: &Context, replies: &Replies<Listed>) -> Result<()> {
        let files = context.files()?;
        let caller = &context.caller;
        let names = files.names();
        let walk = names.walk(caller, &self.path);
        let walk = walk.map_err(|error| names.explain(&self.path, error))?;
        let refused = |errno: Errno| names.explain(&self.path, Error::from(errno));
        let own = files.attributes(walk.end()).map_err(refused)?;
        if own.kind != Kind::Folder {
            let name = annal_gate::names(&self.path)
                .next_back()
                .unwrap_or_default();
            replies.send(listed(&*files, name, &own).map_err(refused)?);
            return Ok(());
        }
        names.require(caller, own.node, Rights::READ.0.into())?;
        let tree = Tree {
            files: files.clone(),
            caller: caller.clone(),
            shortcuts: Arc::new(()),
        };
        // The past also obeys the rights of now.
        let _opened = tree.open(own.node, false).map_err(refused)?;
        let sent = tree.each_entry(own.node, |name, found| {
            Ok(replies.send(listed(&*files, name, found)?))
        });
        Ok(sent.map_err(refused)?)
    }
}
