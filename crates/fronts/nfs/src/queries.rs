//! The procedures that change nothing.

use annal_fs::{Errno, Kind, MAX_FILE_BYTES, MAX_NAME_BYTES, NodeId, Result, Rights};

use crate::call::{Call, MAX_DATA_BYTES};
use crate::xdr::{BAD_COOKIE, TOO_SMALL};

const MAY_READ: u32 = 0x01;
const MAY_LOOK_UP: u32 = 0x02;
const MAY_CHANGE: u32 = 0x1c;
const MAY_EXECUTE: u32 = 0x20;
/// The shortest that an entry of a listing can be.
const ENTRY_BYTES: usize = 28;

impl Call<'_> {
    fn put_own(&mut self) {
        self.put_optional(Some(&{ self.node }));
    }
}

pub fn attributes(call: &mut Call) -> Result<()> {
    call.put_attributes(&{ call.node });
    Ok(())
}

pub fn look_up(call: &mut Call) -> Result<()> {
    let folder = call.node.node;
    let tree = call.tree;
    let parent = || {
        Ok::<_, Errno>(
            tree.page(folder, 1, 1)?
                .first()
                .map_or(NodeId::ROOT, |dots| dots.node),
        )
    };
    let found = match call.input.bytes()? {
        _ if call.node.kind != Kind::Folder => return Err(Errno::NOTDIR),
        b"." => call.node,
        b".." => tree
            .files
            .attributes(call.share.parent_of_view(folder).map_or_else(parent, Ok)?)?,
        name => call.share.look_up(tree, folder, name)?,
    };
    call.out.bytes(&call.share.handle(found.node));
    call.put_optional(Some(&found));
    call.put_own();
    Ok(())
}

/// A client asks this when a file is opened. The rules are applied to each operation as well.
pub fn access(call: &mut Call) -> Result<()> {
    let asked = call.input.word()?;
    let of = call.node;
    let rights = call.tree.shortcuts.rights(of.node)?;
    let given = |is_allowed: bool, bits: u32| if is_allowed { bits } else { 0 };
    let search = match of.kind {
        Kind::Folder => given(rights.has(Rights::PASS), MAY_LOOK_UP),
        _ => given(
            of.mode & 0o111 != 0 && rights.has(Rights::READ),
            MAY_EXECUTE,
        ),
    };
    let change = given(
        !of.node.is_past() && of.mode & 0o222 != 0 && rights.has(Rights::WRITE),
        MAY_CHANGE,
    );
    call.put_own();
    call.out
        .word(asked & (given(rights.has(Rights::READ), MAY_READ) | search | change));
    Ok(())
}

pub fn read_link(call: &mut Call) -> Result<()> {
    call.put_own();
    call.out.bytes(&call.tree.files.read_link(call.node.node)?);
    Ok(())
}

pub fn read(call: &mut Call) -> Result<()> {
    let offset = call.input.long()?;
    let of = call.node;
    let wanted = (call.input.word()? as usize)
        .min(MAX_DATA_BYTES)
        .min(of.size.saturating_sub(offset) as usize);
    if of.kind != Kind::File {
        return Err(if of.kind == Kind::Folder {
            Errno::ISDIR
        } else {
            Errno::INVAL
        });
    }
    let file = call.share.open_files.get(call.tree, of.node, false)?;
    call.put_own();
    let out = &mut call.out.0;
    let start = 12;
    let counts = out.len();
    out.resize(counts + start + wanted, 0);
    let read = file.read(offset, &mut out[counts + start..])?;
    let is_end = read < wanted || offset.saturating_add(read as u64) >= of.size;
    out.truncate(counts + start + read);
    out[counts..][..start].copy_from_slice(
        [read as u32, is_end.into(), read as u32]
            .map(u32::to_be_bytes)
            .as_flattened(),
    );
    call.out.pad();
    if is_end {
        call.share.open_files.close(of.node, false);
    }
    Ok(())
}

pub fn list(call: &mut Call, is_plus: bool) -> Result<()> {
    let mut cookie = call.input.long()?;
    let verifier = call.input.long()?;
    let first_limit = call.input.word()?;
    let limit = (if is_plus {
        call.input.word()?
    } else {
        first_limit
    } as usize)
        .min(MAX_DATA_BYTES);
    // Some clients send no verifier.
    if cookie != 0 && verifier != 0 && verifier != call.share.export.identity {
        return Err(BAD_COOKIE);
    }
    let end = call.out.0.len() + limit.saturating_sub(12);
    call.put_own();
    let first = call.out.long(call.share.export.identity).0.len();
    loop {
        let room = end.saturating_sub(call.out.0.len())
            / if is_plus {
                5 * ENTRY_BYTES
            } else {
                ENTRY_BYTES
            };
        let page = call.tree.page(call.node.node, cookie, room + 1)?;
        let Some(last) = page.last() else {
            call.out.words(&[0, 1]);
            return Ok(());
        };
        cookie = last.cookie;
        for entry in page {
            let start = call.out.0.len();
            call.out
                .word(true)
                .long(entry.node.0)
                .bytes(&entry.name)
                .long(entry.cookie);
            if is_plus {
                call.put_optional(entry.attributes.as_ref());
                call.out.word(entry.attributes.is_some());
                if let Some(found) = &entry.attributes {
                    call.out.bytes(&call.share.handle(found.node));
                }
            }
            if call.out.0.len() > end {
                call.out.0.truncate(start);
                call.out.words(&[0, 0]);
                return if start == first {
                    Err(TOO_SMALL)
                } else {
                    Ok(())
                };
            }
        }
    }
}

pub fn usage(call: &mut Call) -> Result<()> {
    let usage = call.tree.files.usage();
    let free_nodes = u64::from(u32::MAX);
    call.put_own();
    call.out
        .long(usage.used_bytes.saturating_add(usage.free_bytes))
        .long(usage.free_bytes)
        .long(usage.free_bytes);
    call.out
        .long(usage.nodes + free_nodes)
        .long(free_nodes)
        .long(free_nodes)
        .word(0u32);
    Ok(())
}

pub fn features(call: &mut Call) -> Result<()> {
    let most = MAX_DATA_BYTES as u32;
    call.put_own();
    // Times are to the nanosecond. It has both kinds of link, the same limits everywhere, and times
    // that can be set.
    call.out
        .words(&[most, most, 4096, most, most, 4096, 64 << 10])
        .long(MAX_FILE_BYTES)
        .words(&[0, 1, 0x1b]);
    Ok(())
}

pub fn limits(call: &mut Call) -> Result<()> {
    call.put_own();
    // A client enforces the limit on names itself, so it must leave room for a moment.
    call.out
        .words(&[65_000, 2 * MAX_NAME_BYTES as u32, 1, 1, 0, 1]);
    Ok(())
}
