//! Attributes.

use annal_fs::{AttributeChange, MAX_NAME_BYTES, Result, SetTime};

use crate::codec::{Reader, Writer, mode_bits};
use crate::fids::{Fid, Fids, Use};

const BLOCK_BYTES: u64 = 4096;
/// All of `stat`, and the time of birth.
const TOLD: u64 = 0xfff;
const MAGIC: u32 = 0x0102_1997;

/// Rules decide who may do what, so everything appears to be the caller's.
pub fn attributes(fid: &Fid, out: &mut Writer) -> Result<()> {
    let of = fid
        .tree
        .files
        .attributes(fid.node())?
        .unprivileged_if_past();
    // Linux checks every user against the root's owner as it last heard it.
    let mode = of.mode | if fid.place.above.is_none() { 0o777 } else { 0 };
    out.longs(&[TOLD])
        .qid(of.node, of.kind)
        .word(mode_bits(of.kind) | u32::from(mode))
        .word(fid.owner)
        .word(fid.owner);
    out.longs(&[
        of.links.into(),
        of.device.into(),
        of.size,
        BLOCK_BYTES,
        of.allocated.div_ceil(512),
    ]);
    out.longs(
        [of.accessed, of.modified, of.changed, of.born]
            .map(|time| [time.seconds as u64, time.nanos.into()])
            .as_flattened(),
    );
    out.longs(&[0, 0]);
    Ok(())
}

pub fn set_attributes(fids: &mut Fids, number: u32, mut input: Reader) -> Result<()> {
    let valid = input.word()?;
    let mode = input.word()?;
    let _owner = input.word()?;
    let _group = input.word()?;
    let size = input.long()?;
    let has = |bit: u32| valid & bit != 0;
    let time = |wanted, given, time| {
        has(wanted).then_some(if has(given) {
            SetTime::To(time)
        } else {
            SetTime::Now
        })
    };
    let accessed = time(0x10, 0x80, input.time()?);
    let modified = time(0x20, 0x100, input.time()?);
    let (tree, node) = fids.get(number).map(|fid| (fid.tree, fid.node()))?;
    // Linux empties a file that it has just opened through another fid, and that is not a save of
    // its own.
    let is_writing = |fid: &Fid| matches!(&fid.usage, Use::Open { file, .. } if file.is_writing && file.node == node);
    let through_open_file = has(0x8) && fids.0.values().any(is_writing);
    let mode = has(0x1).then_some((mode & 0o7777) as u16);
    let size = has(0x8).then_some(size);
    let change = AttributeChange {
        mode,
        size,
        accessed,
        modified,
        through_open_file,
        ..AttributeChange::default()
    };
    if has(0x39) {
        tree.files
            .set_attributes(&tree.caller, node, &change)
            .map(drop)
    } else {
        Ok(())
    }
}

pub fn usage(fid: &Fid, out: &mut Writer) -> Result<()> {
    let usage = fid.tree.files.usage();
    let free_nodes = u64::from(u32::MAX);
    let used = usage.used_bytes.div_ceil(BLOCK_BYTES);
    let free = usage.free_bytes / BLOCK_BYTES;
    out.word(MAGIC).word(BLOCK_BYTES as u32).longs(&[
        used + free,
        free,
        free,
        usage.nodes + free_nodes,
        free_nodes,
        0,
    ]);
    out.word(MAX_NAME_BYTES as u32);
    Ok(())
}
