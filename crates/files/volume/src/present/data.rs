//! Reading and changing the bytes of files.

use std::ops::Range;

use annal_content::Content;
use annal_fs::{Allocate, Caller, Errno, Kind, MAX_FILE_BYTES, NodeId, Seek, Stale, Write};

use super::{Scope, Writer};
use crate::Result;
use crate::rows::{Body, Change, Extent, Ino, Inode, Placed, Transaction, View};

/// Up to this size, content costs less in the inode than the rows that would lead to it.
pub(crate) const INLINE_BYTES: u64 = 256;
/// Bounds the size of one transaction.
const EXTENTS_PER_COPY: usize = 4096;

/// Where some bytes of a file are. It is made with the volume locked, and read without.
pub(crate) struct Reading {
    offset: u64,
    pub bytes: u64,
    inline: Vec<u8>,
    pub extents: Vec<Placed>,
}

impl Reading {
    /// Covers less than `bytes` at the end of the file, or after `max_extents`.
    pub fn plan(view: &View, ino: Ino, offset: u64, bytes: u64, max_extents: usize) -> Result<Self> {
        let inode = regular(view.inode(ino)?)?;
        let mut end = offset.saturating_add(bytes).min(inode.size).max(offset);
        let mut extents = Vec::new();
        for placed in view.extents(ino, &inode, offset).take(if end > offset { max_extents } else { 0 }) {
            let placed = placed?;
            extents.extend(placed.clip(offset, end));
            if extents.len() == max_extents {
                end = end.min(placed.end());
            }
            if placed.end() >= end {
                break;
            }
        }
        let inline = match &inode.body {
            Body::Inline(held) => {
                held[offset.min(held.len() as u64) as usize..end.min(held.len() as u64) as usize].to_vec()
            }
            _ => Vec::new(),
        };
        Ok(Self { offset, bytes: end - offset, inline, extents })
    }

    pub fn has_no_hole(&self) -> bool {
        self.inline.len() as u64 + self.extents.iter().map(|placed| placed.extent.bytes).sum::<u64>() == self.bytes
    }

    pub fn read(&self, content: &Content, out: &mut [u8]) -> Result<usize> {
        let out = &mut out[..self.bytes as usize];
        out[..self.inline.len()].copy_from_slice(&self.inline);
        let mut filled = self.inline.len();
        for placed in &self.extents {
            let (start, end) = ((placed.start - self.offset) as usize, (placed.end() - self.offset) as usize);
            out[filled..start].fill(0);
            content.read(placed.extent.stream, placed.extent.offset, &mut out[start..end])?;
            filled = end;
        }
        out[filled..].fill(0);
        Ok(out.len())
    }
}

pub(super) fn regular(inode: Inode) -> Result<Inode> {
    match inode.kind {
        Kind::File => Ok(inode),
        Kind::Folder => Err(Errno::ISDIR.into()),
        _ => Err(Errno::INVAL.into()),
    }
}

pub(crate) fn seek(view: &View, ino: Ino, offset: u64, to: Seek) -> Result<u64> {
    let inode = regular(view.inode(ino)?)?;
    let inline = if let Body::Inline(held) = &inode.body { held.len() as u64 } else { 0 };
    let mut extents = view.extents(ino, &inode, offset.min(inode.size));
    match to {
        _ if offset >= inode.size => Err(Errno::NXIO.into()),
        Seek::Data if offset < inline => Ok(offset),
        Seek::Data => Ok(extents.next().ok_or(Errno::NXIO)??.start.max(offset)),
        Seek::Hole if inode.allocated == inode.size => Ok(inode.size),
        Seek::Hole => {
            let mut hole = offset.max(inline);
            while let Some(placed) = extents.next().transpose()?.filter(|placed| placed.start <= hole) {
                hole = placed.end();
            }
            Ok(hole)
        }
    }
}

fn checked_range(offset: u64, bytes: u64) -> Result<Range<u64>> {
    Ok(offset..offset.checked_add(bytes).filter(|end| *end <= MAX_FILE_BYTES).ok_or(Errno::FBIG)?)
}

impl Transaction<'_> {
    /// Makes a range a hole.
    pub(super) fn punch(&mut self, ino: Ino, inode: &mut Inode, range: Range<u64>) -> Result<()> {
        let Body::Inline(held) = &mut inode.body else { return self.replace_range(ino, inode, range, &[]) };
        if range.end >= held.len() as u64 {
            held.truncate(range.start.min(INLINE_BYTES) as usize);
        } else {
            held[range.start as usize..range.end as usize].fill(0);
        }
        inode.allocated = held.len() as u64;
        Ok(())
    }
}

impl Writer<'_> {
    /// Runs a change to a file's content, and does what every such change entails.
    fn change_content(
        &mut self,
        caller: &Caller,
        (ino, mut inode): (Ino, Inode),
        how: Write,
        change: impl FnOnce(&mut Transaction, &mut Inode) -> Result<()>,
    ) -> Result<()> {
        let keep_times = self.open_file(ino).is_some_and(|file| {
            file.times_were_set &= how.from_mapping;
            file.times_were_set
        });
        let old_mode = inode.mode;
        self.transact(caller.uid, Scope::Within(ino), |transaction, _| {
            change(transaction, &mut inode)?;
            (inode.changed, inode.written, inode.origin) = (transaction.now(), transaction.seq, 0);
            if !keep_times {
                inode.modified = transaction.now();
            }
            transaction.drop_privileges(caller, ino, &mut inode, how.drop_privileges)?;
            transaction.put_inode(ino, &inode);
            transaction.changes.push(Change::Written(ino));
            Ok(())
        })?;
        if inode.mode != old_mode {
            self.stale.push(Stale::Attributes(NodeId(ino)));
        }
        self.note_unsaved(ino, caller.uid);
        Ok(())
    }

    /// Appends to the file's stream. If the transaction then fails, nothing refers to the bytes.
    fn append(&mut self, ino: Ino, start: u64, bytes: &[u8]) -> Placed {
        let content = &self.volume.engine.content;
        let file = self.state.open.entry((self.view.branch(), ino)).or_default();
        let stream = *file.stream.get_or_insert_with(|| content.begin_stream());
        Placed { start, extent: Extent { stream, offset: content.append(stream, bytes), bytes: bytes.len() as u64 } }
    }

    /// Moves an inline body to the stream, so that the file can have extents.
    fn spill(&mut self, ino: Ino, inode: &mut Inode) {
        if let Body::Inline(held) = &inode.body
            && !held.is_empty()
        {
            inode.body = Body::Single(self.append(ino, 0, held).extent);
        }
    }

    pub fn write(&mut self, caller: &Caller, ino: Ino, mut offset: u64, bytes: &[u8], how: Write) -> Result<()> {
        let mut inode = regular(self.view.inode(ino)?)?;
        if how.appends && offset != inode.size && self.open_file(ino).is_some_and(|file| file.was_replaced) {
            offset = inode.size;
            self.stale.extend([Stale::Attributes(NodeId(ino)), Stale::Node(NodeId(ino))]);
        }
        let range = checked_range(offset, bytes.len() as u64)?;
        if bytes.is_empty() {
            return Ok(());
        }
        let mut placed = None;
        match &mut inode.body {
            Body::Inline(held) if range.end <= INLINE_BYTES => {
                held.resize(held.len().max(range.end as usize), 0);
                held[offset as usize..range.end as usize].copy_from_slice(bytes);
                inode.allocated = held.len() as u64;
            }
            _ => {
                self.spill(ino, &mut inode);
                placed = Some(self.append(ino, offset, bytes));
            }
        }
        self.change_content(caller, (ino, inode), how, |transaction, inode| {
            placed.map_or(Ok(()), |placed| transaction.replace_range(ino, inode, range.clone(), &[placed]))?;
            inode.size = inode.size.max(range.end);
            Ok(())
        })
    }

    /// Every write takes new space, so none can be set aside: this only changes the size, or makes a hole.
    pub fn allocate(&mut self, caller: &Caller, ino: Ino, offset: u64, bytes: u64, how: Allocate) -> Result<()> {
        let (inode, range) = (regular(self.view.inode(ino)?)?, checked_range(offset, bytes)?);
        let size = if how.keep_size { inode.size } else { inode.size.max(range.end) };
        if !how.zero && size - inode.size > self.volume.engine.free_bytes() {
            return Err(Errno::NOSPC.into());
        }
        if bytes == 0 || (!how.zero && size == inode.size) {
            return Ok(());
        }
        let write = Write { drop_privileges: !caller.is_root(), ..Write::default() };
        self.change_content(caller, (ino, inode), write, |transaction, inode| {
            if how.zero {
                transaction.punch(ino, inode, range)?;
            }
            inode.size = size;
            Ok(())
        })
    }

    /// Makes a range of a file share the content of a range of another, which may be in the past.
    pub fn copy(
        &mut self,
        caller: &Caller,
        from: (&View, Ino, u64),
        (ino, offset): (Ino, u64),
        bytes: u64,
    ) -> Result<u64> {
        let source = Reading::plan(from.0, from.1, from.2, bytes, EXTENTS_PER_COPY)?;
        let write = Write { drop_privileges: !caller.is_root(), ..Write::default() };
        let (mut inode, range) = (regular(self.view.inode(ino)?)?, checked_range(offset, source.bytes)?);
        if source.bytes == source.inline.len() as u64 {
            return self.write(caller, ino, offset, &source.inline, write).map(|()| source.bytes);
        }
        self.spill(ino, &mut inode);
        let inline = (!source.inline.is_empty()).then(|| self.append(ino, offset, &source.inline));
        let shared = source.extents.iter().map(|placed| Placed { start: placed.start - from.2 + offset, ..*placed });
        let moved: Vec<Placed> = inline.into_iter().chain(shared).collect();
        self.change_content(caller, (ino, inode), write, |transaction, inode| {
            transaction.replace_range(ino, inode, range.clone(), &moved)?;
            inode.size = inode.size.max(range.end);
            Ok(())
        })?;
        Ok(source.bytes)
    }
}
