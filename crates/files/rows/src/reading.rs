//! Finding where a file's bytes are.

use annal_content::Content;
use annal_fs::{Errno, Kind, Seek};

use crate::{Body, Ino, Inode, NOW, Placed, Result, View};

/// Where some bytes of a file are. It is made under a lock where the view needs one, and read
/// without.
pub struct Reading {
    offset: u64,
    pub bytes: u64,
    pub inline: Vec<u8>,
    pub extents: Vec<Placed>,
}

impl Reading {
    /// Covers less than `bytes` at the end of the file, or after `max_extents`.
    pub fn plan(
        view: &View,
        ino: Ino,
        offset: u64,
        bytes: u64,
        max_extents: usize,
    ) -> Result<Self> {
        let inode = regular(view.inode(ino)?)?;
        let mut end = offset.saturating_add(bytes).min(inode.size).max(offset);
        let mut extents = Vec::new();
        for placed in
            view.extents(ino, &inode, offset)
                .take(if end > offset { max_extents } else { 0 })
        {
            let placed = placed?;
            extents.extend(placed.clip(offset, end));
            if extents.len() == max_extents {
                end = end.min(placed.end());
            }
            if placed.end() >= end {
                break;
            }
        }
        // The past is read with no lock, and `forget` erases an inode before its extents. A gap
        // must not pass for a hole.
        if view.until() != NOW
            && (inode.is_erased() || (inode.body == Body::Extents && view.inode(ino)?.is_erased()))
        {
            return Err(Errno::STALE.into());
        }
        let inline = match &inode.body {
            Body::Inline(held) => held
                [offset.min(held.len() as u64) as usize..end.min(held.len() as u64) as usize]
                .to_vec(),
            _ => Vec::new(),
        };
        Ok(Self {
            offset,
            bytes: end - offset,
            inline,
            extents,
        })
    }

    pub fn has_no_hole(&self) -> bool {
        self.inline.len() as u64
            + self
                .extents
                .iter()
                .map(|placed| placed.extent.bytes)
                .sum::<u64>()
            == self.bytes
    }

    pub fn read(&self, content: &Content, out: &mut [u8]) -> Result<usize> {
        let out = &mut out[..self.bytes as usize];
        out[..self.inline.len()].copy_from_slice(&self.inline);
        let mut filled = self.inline.len();
        for placed in &self.extents {
            let start = (placed.start - self.offset) as usize;
            let end = (placed.end() - self.offset) as usize;
            out[filled..start].fill(0);
            content.read(
                placed.extent.stream,
                placed.extent.offset,
                &mut out[start..end],
            )?;
            filled = end;
        }
        out[filled..].fill(0);
        Ok(out.len())
    }
}

pub fn regular(inode: Inode) -> Result<Inode> {
    match inode.kind {
        Kind::File => Ok(inode),
        Kind::Folder => Err(Errno::ISDIR.into()),
        _ => Err(Errno::INVAL.into()),
    }
}

pub fn seek(view: &View, ino: Ino, offset: u64, to: Seek) -> Result<u64> {
    let inode = regular(view.inode(ino)?)?;
    let inline = if let Body::Inline(held) = &inode.body {
        held.len() as u64
    } else {
        0
    };
    let mut extents = view.extents(ino, &inode, offset.min(inode.size));
    match to {
        _ if offset >= inode.size => Err(Errno::NXIO.into()),
        Seek::Data if offset < inline => Ok(offset),
        Seek::Data => Ok(extents.next().ok_or(Errno::NXIO)??.start.max(offset)),
        Seek::Hole if inode.allocated == inode.size => Ok(inode.size),
        Seek::Hole => {
            let mut hole = offset.max(inline);
            while let Some(placed) = extents
                .next()
                .transpose()?
                .filter(|placed| placed.start <= hole)
            {
                hole = placed.end();
            }
            Ok(hole)
        }
    }
}
