//! `PUT`. An upload that is cut short changes nothing.
//!
//! A file that exists keeps its inode, and with that its rules, mode, properties and other names.

use annal_fs::{AttributeChange, Errno, Kind, NodeId, SetTime, Stale, Time, Write};
use annal_gate::{Opened, Tree};

use super::conditions::tag_of;
use super::locks::Reach;
use super::{Call, Slot, announce, not_allowed};
use crate::message::{Problem, Reply, Result};

/// More than this waits in a file without a name.
const BUFFER_BYTES: usize = 256 << 10;

/// What a file is to hold.
pub enum Content<'a> {
    Bytes(&'a [u8]),
    /// It is shared, and not copied.
    Of(NodeId, u64),
}

fn append(tree: &Tree, file: &Opened, offset: u64, bytes: &[u8]) -> annal_fs::Result<()> {
    if bytes.is_empty() {
        Ok(())
    } else {
        tree.files
            .write(&tree.caller, file.node, offset, bytes, Write::default())
    }
}

/// Makes one version. The old content is cut off last, so that a refusal for lack of space leaves
/// it.
pub fn fill(
    tree: &Tree,
    file: &Opened,
    content: &Content,
    modified: SetTime,
) -> annal_fs::Result<()> {
    let size = match *content {
        Content::Bytes(bytes) => append(tree, file, 0, bytes).map(|()| bytes.len() as u64)?,
        Content::Of(source, size) => {
            let mut done = 0;
            while done < size {
                match tree.files.copy(
                    &tree.caller,
                    (source, done),
                    (file.node, done),
                    size - done,
                )? {
                    0 => return Err(Errno::IO),
                    copied => done += copied,
                }
            }
            done
        }
    };
    let end = AttributeChange {
        size: Some(size),
        modified: Some(modified),
        through_open_file: true,
        ..Default::default()
    };
    tree.files
        .set_attributes(&tree.caller, file.node, &end)
        .map(|_| tree.shortcuts.announce(Stale::Node(file.node)))
}

impl Call<'_, '_> {
    fn slot_to_write(&self) -> Result<Slot> {
        let slot = self.slot(&self.path)?;
        let found = slot.found.as_ref().map(|found| &found.attributes);
        if found.is_some_and(|found| found.kind != Kind::File) {
            return Err(not_allowed("something that is not a file has that name"));
        }
        let reach = if found.is_some() {
            Reach::Itself
        } else {
            Reach::Name
        };
        self.require_unlocked(&self.path, reach, &self.require_conditions(found)?)
            .map(|()| slot)
    }
}

pub fn put(call: &mut Call) -> Result<Reply> {
    if call.request.header("content-range").is_some() {
        return Err(Problem::new(
            400,
            "a part of a file cannot be put",
            "send the whole file",
        ));
    }
    let slot = call.slot_to_write()?;
    let tree = call.tree.clone();
    let mut buffer = Vec::new();
    let mut staged = None::<Opened>;
    let mut size = 0;
    for part in &mut *call.request.body {
        let part = part?;
        match &staged {
            Some(file) => append(&tree, file, size, &part)?,
            None => buffer.extend_from_slice(&part),
        }
        size += part.len() as u64;
        if staged.is_none() && buffer.len() > BUFFER_BYTES {
            let (_, file) = tree.create(slot.folder.node(), None, 0o644)?;
            append(&tree, staged.insert(file), 0, &std::mem::take(&mut buffer))?;
        }
    }
    // macOS sends chunks, and says the length in this.
    if call
        .request
        .header("x-expected-entity-length")
        .is_some_and(|expected| expected.parse() != Ok(size))
    {
        return Err(Problem::new(
            400,
            "the request was cut short",
            "send it again",
        ));
    }
    if staged.as_ref().is_some() {
        tree.sync_since(call.losses)?;
    }
    let seconds = call
        .request
        .header("x-oc-mtime")
        .and_then(|seconds| seconds.split('.').next()?.parse().ok());
    let modified = seconds.map_or(SetTime::Now, |seconds| {
        SetTime::To(Time { seconds, nanos: 0 })
    });

    let _turn = call.take_turn(&call.path);
    let Slot {
        folder,
        name,
        found,
    } = call.slot_to_write()?;
    let content = staged
        .as_ref()
        .map_or(Content::Bytes(&buffer), |file| Content::Of(file.node, size));
    let node = match (&found, &staged) {
        (Some(old), _) => {
            fill(&tree, &tree.open(old.node(), true)?, &content, modified).map(|()| old.node())?
        }
        (None, Some(file)) => {
            tree.files.set_attributes(
                &tree.caller,
                file.node,
                &AttributeChange {
                    modified: Some(modified),
                    ..Default::default()
                },
            )?;
            tree.files
                .link(&tree.caller, file.node, folder.node(), &name)?
                .node
        }
        (None, None) => {
            let (_, file) = tree.create(folder.node(), Some(&name), 0o644)?;
            let undo = |_: &Errno| _ = tree.remove(folder.node(), &name, false);
            fill(&tree, &file, &content, modified)
                .inspect_err(undo)
                .map(|()| file.node)?
        }
    };
    drop(staged);
    announce(&tree, folder.node(), &name);
    let reply = Reply::new(if found.is_some() { 204 } else { 201 })
        .with("etag", tag_of(&tree, &tree.files.attributes(node)?));
    Ok(if seconds.is_some() {
        reply.with("x-oc-mtime", "accepted")
    } else {
        reply
    })
}
