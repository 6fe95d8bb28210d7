//! Listing, making, removing and renaming.

use annal_fs::{Errno, Kind, NewNode, Result};

use crate::codec::{KINDS, Reader, Writer, mode_bits};
use crate::fids::{Fid, Fids};

/// An entry of a listing, without its name.
const ENTRY_BYTES: usize = 24;
const AT_REMOVEDIR: u32 = 0x200;

pub fn list(fid: &Fid, mut input: Reader, room: usize, out: &mut Writer) -> Result<()> {
    let cookie = input.long()?;
    let mut room = room.min(input.word()? as usize);
    let page = fid.tree.page(fid.node(), cookie, room / ENTRY_BYTES + 1)?;
    // An empty reply would pass for the end.
    if page
        .first()
        .is_some_and(|first| ENTRY_BYTES + first.name.len() > room)
    {
        return Err(Errno::INVAL);
    }
    out.counted(|out| {
        for entry in page {
            let Some(left) = room.checked_sub(ENTRY_BYTES + entry.name.len()) else {
                break;
            };
            out.qid(entry.node, entry.kind)
                .longs(&[entry.cookie])
                .raw(&[(mode_bits(entry.kind) >> 12) as u8])
                .text(&entry.name);
            room = left;
        }
        Ok(())
    })
}

fn make(fid: &Fid, name: &[u8], new: &NewNode, out: &mut Writer) -> Result<()> {
    let made = fid.tree.make(fid.node(), name, new)?;
    out.qid(made.node, made.kind);
    Ok(())
}

pub fn make_folder(fid: &Fid, mut input: Reader, out: &mut Writer) -> Result<()> {
    make(
        fid,
        input.text()?,
        &NewNode::new(Kind::Folder, (input.word()? & 0o7777) as u16),
        out,
    )
}

pub fn make_link(fid: &Fid, mut input: Reader, out: &mut Writer) -> Result<()> {
    make(
        fid,
        input.text()?,
        &NewNode {
            target: input.text()?,
            ..NewNode::new(Kind::Symlink, 0o777)
        },
        out,
    )
}

pub fn make_special(fid: &Fid, mut input: Reader, out: &mut Writer) -> Result<()> {
    let name = input.text()?;
    let mode = input.word()?;
    let device = rustix::fs::makedev(input.word()?, input.word()?);
    let kind = KINDS.iter().find(|(kind, bits)| {
        *bits == mode & 0o170000 && !matches!(kind, Kind::Folder | Kind::Symlink)
    });
    let new = NewNode::new(kind.ok_or(Errno::INVAL)?.0, (mode & 0o7777) as u16);
    make(
        fid,
        name,
        &NewNode {
            device: device.try_into().map_err(|_| Errno::INVAL)?,
            ..new
        },
        out,
    )
}

pub fn link(fids: &mut Fids, folder: u32, mut input: Reader) -> Result<()> {
    let (tree, folder) = fids.get(folder).map(|fid| (fid.tree, fid.node()))?;
    tree.files
        .link(
            &tree.caller,
            fids.beside(input.word()?, tree)?,
            folder,
            annal_gate::require_name(input.text()?)?,
        )
        .map(drop)
}

pub fn remove_at(fid: &Fid, mut input: Reader) -> Result<()> {
    fid.tree
        .remove(fid.node(), input.text()?, input.word()? & AT_REMOVEDIR != 0)
}

pub fn rename_at(fids: &mut Fids, folder: u32, mut input: Reader) -> Result<()> {
    let (tree, folder) = fids.get(folder).map(|fid| (fid.tree, fid.node()))?;
    tree.rename(
        (folder, input.text()?),
        (fids.beside(input.word()?, tree)?, input.text()?),
    )
}

pub fn rename(fids: &mut Fids, moved: u32, mut input: Reader) -> Result<()> {
    let tree = fids.get(moved)?.tree;
    let target = input.word()?;
    let name = input.text()?;
    let folder = fids.beside(target, tree)?;
    let place = fids.get(target)?.place.clone();
    let fid = fids.get(moved)?;
    tree.rename(fid.name()?, (folder, name))?;
    place
        .below(name, tree.hold(fid.place.held.attributes))
        .map(|place| fid.place = place)
}
