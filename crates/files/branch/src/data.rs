//! Reading and changing the bytes of files.

use std::ops::Range;

use annal_fs::{Allocate, Caller, Errno, MAX_FILE_BYTES, Stale, Write};
use annal_rows::{
    Body, Change, Extent, INLINE_BYTES, Ino, Inode, Placed, Reading, Result, Scope, Transaction,
    View, regular,
};

use crate::Writer;

/// Bounds the size of one transaction.
const EXTENTS_PER_COPY: usize = 4096;

fn checked_range(offset: u64, bytes: u64) -> Result<Range<u64>> {
    Ok(offset
        ..offset
            .checked_add(bytes)
            .filter(|end| *end <= MAX_FILE_BYTES)
            .ok_or(Errno::FBIG)?)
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
        self.note_overwrite(ino, &inode);
        self.transact(caller.uid, Scope::Within(ino), |transaction| {
            change(transaction, &mut inode)?;
            inode.changed = transaction.now();
            inode.written = transaction.seq;
            inode.origin = 0;
            if !keep_times {
                inode.modified = transaction.now();
            }
            transaction.drop_privileges(caller, ino, &mut inode, how.drop_privileges)?;
            transaction.put_inode(ino, &inode);
            transaction.changes.push(Change::Written(ino));
            Ok(())
        })?;
        if inode.mode != old_mode {
            self.stale.push(Stale::Attributes(ino.node()));
        }
        self.settle_unless_open(ino);
        Ok(())
    }

    /// Appends to the file's stream. If the transaction then fails, nothing refers to the bytes.
    fn append(&mut self, ino: Ino, start: u64, bytes: &[u8]) -> Placed {
        let content = &self.db.engine.content;
        let file = self.state.open.entry(ino).or_default();
        let stream = *file.stream.get_or_insert_with(|| content.begin_stream());
        if file.written_to != start {
            content.note_jump(stream);
        }
        file.written_to = start + bytes.len() as u64;
        Placed {
            start,
            extent: Extent {
                stream,
                offset: content.append(stream, bytes),
                bytes: bytes.len() as u64,
            },
        }
    }

    /// Moves an inline body to the stream, so that the file can have extents.
    fn spill(&mut self, ino: Ino, inode: &mut Inode) {
        if let Body::Inline(held) = &inode.body
            && !held.is_empty()
        {
            inode.body = Body::Single(self.append(ino, 0, held).extent);
        }
    }

    pub fn write(
        &mut self,
        caller: &Caller,
        ino: Ino,
        mut offset: u64,
        bytes: &[u8],
        how: Write,
    ) -> Result<()> {
        let mut inode = regular(self.view.inode(ino)?)?;
        if how.appends
            && offset != inode.size
            && self.open_file(ino).is_some_and(|file| file.was_replaced)
        {
            offset = inode.size;
            self.stale
                .extend([Stale::Attributes(ino.node()), Stale::Node(ino.node())]);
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
            if let Some(placed) = placed {
                transaction.replace_range(ino, inode, range.clone(), &[placed])?;
            }
            inode.size = inode.size.max(range.end);
            Ok(())
        })
    }

    /// Every write takes new space, so none can be set aside: this only changes the size, or makes
    /// a hole.
    pub fn allocate(
        &mut self,
        caller: &Caller,
        ino: Ino,
        offset: u64,
        bytes: u64,
        how: Allocate,
    ) -> Result<()> {
        let inode = regular(self.view.inode(ino)?)?;
        let range = checked_range(offset, bytes)?;
        let size = if how.keep_size {
            inode.size
        } else {
            inode.size.max(range.end)
        };
        if !how.zero && size - inode.size > self.db.engine.free_bytes() {
            return Err(Errno::NOSPC.into());
        }
        if bytes == 0 || (!how.zero && size == inode.size) {
            return Ok(());
        }
        let write = Write {
            drop_privileges: !caller.is_root(),
            ..Write::default()
        };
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
        let write = Write {
            drop_privileges: !caller.is_root(),
            ..Write::default()
        };
        let mut inode = regular(self.view.inode(ino)?)?;
        let range = checked_range(offset, source.bytes)?;
        if source.bytes == source.inline.len() as u64 {
            return self
                .write(caller, ino, offset, &source.inline, write)
                .map(|()| source.bytes);
        }
        self.spill(ino, &mut inode);
        let inline = (!source.inline.is_empty()).then(|| self.append(ino, offset, &source.inline));
        let shared = source.extents.iter().map(|placed| Placed {
            start: placed.start - from.2 + offset,
            ..*placed
        });
        let moved: Vec<Placed> = inline.into_iter().chain(shared).collect();
        self.change_content(caller, (ino, inode), write, |transaction, inode| {
            transaction.replace_range(ino, inode, range.clone(), &moved)?;
            inode.size = inode.size.max(range.end);
            Ok(())
        })?;
        Ok(source.bytes)
    }
}
