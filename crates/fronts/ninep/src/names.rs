//! Listing, making, removing and renaming.

use annal_fs::{Errno, Kind, NewNode, Result};

use crate::codec::{KINDS, Reader, Writer, mode_bits};
use crate::fids::{Fid, Fids};

/// An entry of a listing, without its name.
const ENTRY_BYTES: usize = 24;
const AT_REMOVEDIR: u32 = 0x200;

pub fn list(fid: &Fid, mut input: Reader, room: usize, out: &mut Writer) -> Result<()> {
    let (cookie, mut room) = (input.long()?, room.min(input.word()? as usize));
    let page = fid.tree.page(fid.node(), cookie, room / ENTRY_BYTES + 1)?;
    // An empty reply would pass for the end.
    if page.first().is_some_and(|first| ENTRY_BYTES + first.name.len() > room) {
        return Err(Errno::INVAL);
    }
    out.counted(|out| {
        for entry in page {
            let Some(left) = room.checked_sub(ENTRY_BYTES + entry.name.len()) else { break };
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
    fid.tree.make(fid.node(), name, new).map(|made| _ = out.qid(made.node, made.kind))
}

pub fn make_folder(fid: &Fid, mut input: Reader, out: &mut Writer) -> Result<()> {
    make(fid, input.text()?, &NewNode::new(Kind::Folder, (input.word()? & 0o7777) as u16), out)
}

pub fn make_link(fid: &Fid, mut input: Reader, out: &mut Writer) -> Result<()> {
    make(fid, input.text()?, &NewNode { target: input.text()?, ..NewNode::new(Kind::Symlink, 0o777) }, out)
}

pub fn make_special(fid: &Fid, mut input: Reader, out: &mut Writer) -> Result<()> {
    let (name, mode, device) = (input.text()?, input.word()?, rustix::fs::makedev(input.word()?, input.word()?));
    let kind =
        KINDS.iter().find(|(kind, bits)| *bits == mode & 0o170000 && !matches!(kind, Kind::Folder | Kind::Symlink));
    let new = NewNode::new(kind.ok_or(Errno::INVAL)?.0, (mode & 0o7777) as u16);
    make(fid, name, &NewNode { device: device.try_into().map_err(|_| Errno::INVAL)?, ..new }, out)
}

pub fn link(fids: &mut Fids, folder: u32, mut input: Reader) -> Result<()> {
    let (tree, folder) = fids.get(folder).map(|fid| (fid.tree, fid.node()))?;
    tree.files
        .link(&tree.caller, fids.beside(input.word()?, tree)?, folder, annal_gate::require_name(input.text()?)?)
        .map(drop)
}

pub fn remove_at(fid: &Fid, mut input: Reader) -> Result<()> {
    fid.tree.remove(fid.node(), input.text()?, input.word()? & AT_REMOVEDIR != 0)
}

pub fn rename_at(fids: &mut Fids, folder: u32, mut input: Reader) -> Result<()> {
    let (tree, folder) = fids.get(folder).map(|fid| (fid.tree, fid.node()))?;
    tree.rename((folder, input.text()?), (fids.beside(input.word()?, tree)?, input.text()?))
}

pub fn rename(fids: &mut Fids, moved: u32, mut input: Reader) -> Result<()> {
    let (tree, target, name) = (fids.get(moved)?.tree, input.word()?, input.text()?);
    let (folder, place) = (fids.beside(target, tree)?, fids.get(target)?.place.clone());
    let fid = fids.get(moved)?;
    tree.rename(fid.name()?, (folder, name))?;
    place.below(name, tree.hold(fid.place.held.attributes)).map(|place| fid.place = place)
}
