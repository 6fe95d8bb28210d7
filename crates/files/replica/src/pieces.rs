//! Which parts of a file another has too. Both are in one volume, so it takes no reading: they share
//! extents where it was written in place, and chunks where it was written anew.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use annal_rows::{Body, Database, Extent, INLINE_BYTES, Placed, Result, Seen};

/// Of the other file's extents, and of its chunks.
const MAX_REMEMBERED: usize = 1 << 18;
/// A shorter stretch has no whole chunk.
const LEAST_CHUNKED_BYTES: u64 = 4096;

pub enum Piece {
    /// The other file has these bytes at `from`.
    Shared {
        offset: u64,
        bytes: u64,
        from: u64,
    },
    New(Range<u64>),
}

fn for_extents(
    db: &Database,
    (view, side): Seen,
    mut visit: impl FnMut(Placed) -> Result<bool>,
) -> Result<()> {
    let mut offset = 0;
    loop {
        let extents = db.extents_after(view, side.ino, &side.inode, offset)?;
        let Some(last) = extents.last() else {
            return Ok(());
        };
        offset = last.end();
        for placed in extents {
            if !visit(placed)? {
                return Ok(());
            }
        }
    }
}

/// Gives each chunk's identity with its range in the file. The end may not have been cut yet.
fn for_chunks(
    db: &Database,
    placed: Placed,
    mut visit: impl FnMut(u128, Range<u64>),
) -> Result<()> {
    let Extent {
        stream,
        offset,
        bytes,
    } = placed.extent;
    let mut start = placed.start;
    Ok(db
        .engine
        .content
        .visit_chunks(stream, offset..offset + bytes, &mut |chunk| {
            let end = start + chunk.part.len() as u64;
            visit(chunk.identity(), start..end);
            start = end;
            Ok(())
        })?)
}

/// Joins the pieces that follow each other.
struct Joiner<'a> {
    last: Option<Piece>,
    take: &'a mut dyn FnMut(Piece) -> Result<()>,
}

impl Joiner<'_> {
    fn add(&mut self, piece: Piece) -> Result<()> {
        match (&mut self.last, &piece) {
            (_, Piece::New(next)) if next.is_empty() => {}
            (Some(Piece::New(last)), Piece::New(next)) if last.end == next.start => {
                last.end = next.end
            }
            (
                Some(Piece::Shared {
                    offset,
                    bytes,
                    from,
                }),
                Piece::Shared {
                    offset: next,
                    bytes: more,
                    from: next_from,
                },
            ) if (*offset + *bytes, *from + *bytes) == (*next, *next_from) => *bytes += more,
            _ => return self.last.replace(piece).map_or(Ok(()), &mut *self.take),
        }
        Ok(())
    }
}

/// In order, and without the holes.
pub fn pieces(
    db: &Database,
    other: Option<Seen>,
    file: Seen,
    take: &mut dyn FnMut(Piece) -> Result<()>,
) -> Result<()> {
    let inode = &file.1.inode;
    if let Body::Inline(start) = &inode.body {
        return take(Piece::New(0..inode.size.min(start.len() as u64)));
    }
    let other = other.filter(|_| inode.size > INLINE_BYTES);
    // By stream, and by where in that they end.
    let mut extents = BTreeMap::new();
    if let Some(other) = other {
        for_extents(db, other, |placed| {
            let Extent {
                stream,
                offset,
                bytes,
            } = placed.extent;
            extents.insert((stream, offset + bytes), placed);
            Ok(extents.len() < MAX_REMEMBERED)
        })?;
    }
    let mut chunks: Option<HashMap<u128, u64>> = None;
    let mut joiner = Joiner { last: None, take };
    for_extents(db, file, |placed| {
        let mut rest = placed.clip(0, inode.size);
        while let Some(own) = rest {
            let Extent {
                stream,
                offset,
                bytes,
            } = own.extent;
            let next = extents
                .range((stream, offset + 1)..=(stream, u64::MAX))
                .next();
            let done = match next.map(|(_, old)| old) {
                Some(old) if old.extent.offset <= offset => {
                    let skipped = offset - old.extent.offset;
                    let bytes = bytes.min(old.extent.bytes - skipped);
                    joiner.add(Piece::Shared {
                        offset: own.start,
                        bytes,
                        from: old.start + skipped,
                    })?;
                    bytes
                }
                next => {
                    let bytes = next.map_or(bytes, |old| bytes.min(old.extent.offset - offset));
                    let unshared = own.clip(0, own.start + bytes).expect("it is not empty");
                    if chunks.is_none() && bytes >= LEAST_CHUNKED_BYTES {
                        chunks = Some(chunks_of(db, extents.values())?);
                    }
                    by_chunks(db, unshared, chunks.as_ref(), &mut joiner)?;
                    bytes
                }
            };
            rest = own.clip(own.start + done, u64::MAX);
        }
        Ok(true)
    })?;
    joiner.last.map_or(Ok(()), joiner.take)
}

fn chunks_of<'a>(
    db: &Database,
    extents: impl Iterator<Item = &'a Placed>,
) -> Result<HashMap<u128, u64>> {
    let mut chunks = HashMap::new();
    for placed in extents.filter(|placed| placed.extent.bytes >= LEAST_CHUNKED_BYTES) {
        for_chunks(db, *placed, |identity, range| {
            if chunks.len() < MAX_REMEMBERED {
                chunks.insert(identity, range.start);
            }
        })?;
    }
    Ok(chunks)
}

fn by_chunks(
    db: &Database,
    placed: Placed,
    known: Option<&HashMap<u128, u64>>,
    joiner: &mut Joiner,
) -> Result<()> {
    let mut shared = Vec::new();
    if let Some(known) = known.filter(|known| !known.is_empty()) {
        for_chunks(db, placed, |identity, range| {
            shared.extend(known.get(&identity).map(|from| (range, *from)));
        })?;
    }
    let mut done = placed.start;
    for (range, from) in shared {
        joiner.add(Piece::New(done..range.start))?;
        joiner.add(Piece::Shared {
            offset: range.start,
            bytes: range.end - range.start,
            from,
        })?;
        done = range.end;
    }
    joiner.add(Piece::New(done..placed.end()))
}
