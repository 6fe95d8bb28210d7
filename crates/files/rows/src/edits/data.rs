//! Changing which bytes of a file are where.

use std::ops::Range;

use crate::{Body, Extent, Ino, Inode, Placed, Result, RowKey, Transaction};

/// Up to this size, content costs less in the inode than the rows that would lead to it.
pub const INLINE_BYTES: u64 = 256;

impl Transaction<'_> {
    /// Makes a range a hole.
    pub fn punch(&mut self, ino: Ino, inode: &mut Inode, range: Range<u64>) -> Result<()> {
        let Body::Inline(held) = &mut inode.body else {
            return self.replace_range(ino, inode, range, &[]);
        };
        if range.end >= held.len() as u64 {
            held.truncate(range.start.min(INLINE_BYTES) as usize);
        } else {
            held[range.start as usize..range.end as usize].fill(0);
        }
        inode.allocated = held.len() as u64;
        Ok(())
    }

    /// Makes `range` of a file hold `new`, which is in order and within it, and holes. The body
    /// must not be inline, unless it is empty. Call it once for a file in a transaction.
    pub fn replace_range(
        &mut self,
        ino: Ino,
        inode: &mut Inode,
        range: Range<u64>,
        new: &[Placed],
    ) -> Result<()> {
        if range.start == 0 && range.end >= inode.size {
            inode.body = Body::Inline(Vec::new());
            inode.allocated = 0;
        }
        // The extent that ends where the range starts is taken too, in case the new one continues
        // it.
        let mut old = Vec::new();
        for placed in self.view.extents(ino, inode, range.start.saturating_sub(1)) {
            let placed = placed?;
            if placed.start < range.end {
                old.push(placed);
            }
            if placed.end() >= range.end {
                break;
            }
        }
        let before = old.iter().filter_map(|placed| placed.clip(0, range.start));
        let after = old
            .iter()
            .filter_map(|placed| placed.clip(range.end, u64::MAX));
        let kept = coalesce(before.chain(new.iter().copied()).chain(after));
        let bytes = |extents: &[Placed]| {
            extents
                .iter()
                .map(|placed| placed.extent.bytes)
                .sum::<u64>()
        };
        inode.allocated = inode.allocated - bytes(&old) + bytes(&kept);

        match (&inode.body, &kept[..]) {
            (Body::Extents, _) => {
                for placed in old.iter() {
                    self.delete(RowKey::extent(ino, inode.layouts, placed.end()));
                }
            }
            (Body::Single(_), []) if old.is_empty() => return Ok(()),
            (Body::Single(untouched), _) if old.is_empty() => {
                inode.layouts += 1;
                self.put(
                    RowKey::extent(ino, inode.layouts, untouched.bytes),
                    untouched,
                );
            }
            (_, [] | [Placed { start: 0, .. }]) => {
                inode.body = kept
                    .first()
                    .map_or(Body::Inline(Vec::new()), |only| Body::Single(only.extent));
                return Ok(());
            }
            _ => inode.layouts += 1,
        }
        inode.body = Body::Extents;
        for placed in kept.iter() {
            self.put(
                RowKey::extent(ino, inode.layouts, placed.end()),
                &placed.extent,
            );
        }
        Ok(())
    }
}

fn coalesce(extents: impl Iterator<Item = Placed>) -> Vec<Placed> {
    let mut joined: Vec<Placed> = Vec::new();
    for next in extents {
        let Extent {
            stream,
            offset,
            bytes,
        } = next.extent;
        match joined.last_mut() {
            Some(last)
                if last.end() == next.start
                    && (last.extent.stream, last.extent.offset + last.extent.bytes)
                        == (stream, offset) =>
            {
                last.extent.bytes += bytes;
            }
            _ => joined.push(next),
        }
    }
    joined
}
