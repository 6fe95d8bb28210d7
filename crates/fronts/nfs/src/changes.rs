//! The procedures that change something. All but an unstable write are durable before they are
//! answered.

use annal_fs::{
    AttributeChange, Attributes, Errno, Kind, NewNode, NodeId, Result, SetTime, Time, Write,
};

use crate::attributes::{KINDS, time_words};
use crate::call::Call;
use crate::xdr::{GARBAGE, NOT_IN_SYNC, Reader};

const UNSTABLE: u32 = 0;
const FILE_SYNC: u32 = 2;
const UNCHECKED: u32 = 0;
const GUARDED: u32 = 1;
const EXCLUSIVE: u32 = 2;

impl Call<'_> {
    fn change(&self, of: &Attributes, change: AttributeChange) -> Result<Attributes> {
        if change.mode.is_none()
            && change.size.is_none()
            && change.accessed.is_none()
            && change.modified.is_none()
        {
            return Ok(*of);
        }
        // Emptying a file begins a new save, however soon after the last.
        if change.size == Some(0) && of.size > 0 {
            self.share.open_files.close(of.node, true);
        }
        let file = change
            .size
            .map(|_| self.share.open_files.get(self.tree, of.node, true))
            .transpose()?;
        self.tree.files.set_attributes(
            &self.tree.caller,
            of.node,
            &AttributeChange {
                through_open_file: file.is_some(),
                ..change
            },
        )
    }

    fn put_made(&mut self, made: &Attributes) -> Result<()> {
        self.out.word(true).bytes(&self.share.handle(made.node));
        self.put_optional(Some(made));
        self.put_changed(self.node.node);
        Ok(())
    }

    fn make(&mut self, name: &[u8], new: NewNode, change: AttributeChange) -> Result<()> {
        let mode = change
            .mode
            .filter(|_| new.kind != Kind::Symlink)
            .unwrap_or(new.mode);
        let made = self
            .tree
            .make(self.node.node, name, &NewNode { mode, ..new })?;
        let made = self.change(
            &made,
            AttributeChange {
                mode: None,
                size: None,
                ..change
            },
        )?;
        self.put_made(&made)
    }

    fn second_folder(&mut self) -> Result<NodeId> {
        Ok(self.share.resolve(self.tree, self.input.bytes()?)?.node)
    }
}

pub fn set_attributes(call: &mut Call) -> Result<()> {
    let change = call.input.change()?;
    let guard = call
        .input
        .optional(|input| Ok([input.word()?, input.word()?]))?;
    if guard.is_some_and(|changed| changed != time_words(call.node.changed)) {
        return Err(NOT_IN_SYNC);
    }
    call.change(&call.node, change)?;
    call.put_changed(call.node.node);
    Ok(())
}

pub fn write(call: &mut Call) -> Result<()> {
    let offset = call.input.long()?;
    let count = call.input.word()?;
    let stability = call.input.word()?;
    let bytes = call.input.bytes()?;
    // It is read first, so that it has changed if this write is lost.
    let bytes = bytes.get(..count as usize).ok_or(GARBAGE)?;
    let verifier = call.share.verifier(call.tree);
    let file = call.share.open_files.get(call.tree, call.node.node, true)?;
    call.tree.files.write(
        &call.tree.caller,
        file.node,
        offset,
        bytes,
        Write::default(),
    )?;
    call.needs_sync = stability != UNSTABLE;
    call.put_changed(file.node);
    call.out
        .words(&[count, if call.needs_sync { FILE_SYNC } else { UNSTABLE }])
        .long(verifier);
    Ok(())
}

pub fn commit(call: &mut Call) -> Result<()> {
    call.put_changed(call.node.node);
    call.out.long(call.share.verifier(call.tree));
    Ok(())
}

/// An exclusive creation is recognised by its token, which is kept in the file's times until the
/// client sets them.
fn token_as_times(input: &mut Reader) -> Result<[Time; 2]> {
    Ok([input.word()?, input.word()?].map(|half| Time {
        seconds: (half >> 1).into(),
        nanos: half & 1,
    }))
}

pub fn create(call: &mut Call) -> Result<()> {
    let folder = call.node.node;
    let name = call.input.bytes()?;
    let how = call.input.word()?;
    let token = (how == EXCLUSIVE)
        .then(|| token_as_times(&mut call.input))
        .transpose()?;
    let change = match token.map(|times| times.map(|time| Some(SetTime::To(time)))) {
        Some([accessed, modified]) => AttributeChange {
            accessed,
            modified,
            ..AttributeChange::default()
        },
        None if matches!(how, UNCHECKED | GUARDED) => call.input.change()?,
        None => return Err(GARBAGE),
    };
    let made = match call
        .tree
        .create(folder, Some(name), change.mode.unwrap_or(0o644))
    {
        Ok((made, file)) => {
            call.share.open_files.add(file);
            call.change(
                &made,
                AttributeChange {
                    mode: None,
                    size: change.size.filter(|size| *size > 0),
                    ..change
                },
            )?
        }
        Err(Errno::EXIST) => match call.tree.entry(folder, name)?.attributes {
            old if old.kind == Kind::File && token == Some([old.accessed, old.modified]) => old,
            old if old.kind == Kind::File && how == UNCHECKED => call.change(
                &old,
                AttributeChange {
                    size: change.size,
                    ..AttributeChange::default()
                },
            )?,
            _ => return Err(Errno::EXIST),
        },
        Err(errno) => return Err(errno),
    };
    call.put_made(&made)
}

pub fn make_folder(call: &mut Call) -> Result<()> {
    let name = call.input.bytes()?;
    let change = call.input.change()?;
    call.make(name, NewNode::new(Kind::Folder, 0o755), change)
}

pub fn make_link(call: &mut Call) -> Result<()> {
    let name = call.input.bytes()?;
    let change = call.input.change()?;
    let target = call.input.bytes()?;
    call.make(
        name,
        NewNode {
            target,
            ..NewNode::new(Kind::Symlink, 0o777)
        },
        change,
    )
}

pub fn make_special(call: &mut Call) -> Result<()> {
    let name = call.input.bytes()?;
    let kind = call.input.word()?;
    let kind = KINDS
        .get((kind as usize).wrapping_sub(1))
        .filter(|kind| !matches!(kind, Kind::File | Kind::Folder | Kind::Symlink));
    let kind = *kind.ok_or(Errno::INVAL)?;
    let change = call.input.change()?;
    let device = match kind {
        Kind::BlockDevice | Kind::CharacterDevice => {
            rustix::fs::makedev(call.input.word()?, call.input.word()?)
        }
        _ => 0,
    };
    call.make(
        name,
        NewNode {
            device: device.try_into().map_err(|_| Errno::INVAL)?,
            ..NewNode::new(kind, 0o644)
        },
        change,
    )
}

pub fn remove(call: &mut Call, is_folder: bool) -> Result<()> {
    call.tree
        .remove(call.node.node, call.input.bytes()?, is_folder)?;
    call.put_changed(call.node.node);
    Ok(())
}

pub fn rename(call: &mut Call) -> Result<()> {
    let from = (call.node.node, call.input.bytes()?);
    let to = (call.second_folder()?, call.input.bytes()?);
    call.tree.rename(from, to)?;
    call.put_changed(from.0);
    call.put_changed(to.0);
    Ok(())
}

pub fn link(call: &mut Call) -> Result<()> {
    let folder = call.second_folder()?;
    let name = call.input.bytes()?;
    let linked = call.tree.files.link(
        &call.tree.caller,
        call.node.node,
        folder,
        annal_gate::require_name(name)?,
    )?;
    call.put_optional(Some(&linked));
    call.put_changed(folder);
    Ok(())
}
