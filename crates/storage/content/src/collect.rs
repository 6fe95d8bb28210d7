//! Finding the content that nothing refers to, while writers go on.
//!
//! Three steps each follow one kind of reference: from files to streams, from streams to chunks,
//! and from chunks to packs. Each deletes only after its marking has reached the end without an
//! error.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use annal_log::codec::decode;
use annal_log::{Error, Result};

use crate::marks::Marks;
use crate::rows::{ChunkName, ChunkRef, PackId, PackRow, Place, StreamId, UNUSED, fingerprint};
use crate::{Content, Frontier, pack};

/// Visits every range of a stream that a row refers to.
pub type Roots<'a, E> =
    &'a dyn Fn(&mut dyn FnMut(StreamId, Range<u64>)) -> std::result::Result<(), E>;
/// Called for each row, with whether it was changed. It may wait, or end the collection.
type Pace<'a, E> = &'a dyn Fn(bool) -> std::result::Result<(), E>;

/// The chunks that writers have looked for since a collection began, and may have chosen not to
/// store again.
pub(crate) struct Reused(Box<[u64]>);

impl Reused {
    /// A bit for each. Chunks that share a bit are spared together, until a collection with fewer
    /// writes beside it.
    fn bit(&self, name: &[u8]) -> (usize, u64) {
        let bit = fingerprint(name) as usize % (self.0.len() * 64);
        (bit / 64, 1 << (bit % 64))
    }

    pub fn note(&mut self, name: &ChunkName) {
        let (word, bit) = self.bit(name);
        self.0[word] |= bit;
    }

    fn may_hold(&self, name: &[u8]) -> bool {
        let (word, bit) = self.bit(name);
        self.0[word] & bit != 0
    }
}

pub struct PackUse {
    pub row: PackRow,
    pub live_bytes: u64,
    live_chunks: u32,
}

impl PackUse {
    pub fn has_garbage(&self) -> bool {
        self.live_chunks < self.row.chunks
    }
}

/// One at a time.
pub struct Collection<'a> {
    content: &'a Content,
    budget_bytes: usize,
    /// Those that were stored at the start. No chunk gets a place in them again.
    packs: BTreeMap<PackId, PackUse>,
    /// How many chunks were kept only because a writer may have been using them.
    pub spared_chunks: u64,
}

impl Content {
    pub fn begin_collection(self: &Arc<Self>, budget_bytes: usize) -> Result<Collection<'_>> {
        // An odd length that varies, so that the same chunks do not share a bit the next time.
        let words = budget_bytes / 64 + usize::from(self.log.env().random::<1>()[0]) * 2 + 1;
        *self.reused.lock() = Some(Reused(vec![0; words].into()));
        let mut collection = Collection {
            content: self,
            budget_bytes,
            packs: BTreeMap::new(),
            spared_chunks: 0,
        };
        // After this, every chunk that was looked for earlier is in a stream's row.
        self.redeem(self.ticket());
        for row in self.packs(None) {
            let row = row?;
            collection.packs.insert(
                row.id,
                PackUse {
                    row,
                    live_bytes: 0,
                    live_chunks: 0,
                },
            );
        }
        Ok(collection)
    }

    /// Gives the chunks that have their place in a pack a new one. `object` is the pack's bytes.
    pub fn repack(self: &Arc<Self>, row: &PackRow, object: &[u8]) -> Result<()> {
        let damaged = || Error::Damaged(format!("{} does not open", row.spread.id.name()));
        let keys = self.log.keys();
        let pack = self.stored_pack(row.id)?;
        for (name, listed) in pack::listing(keys, object).ok_or_else(damaged)? {
            let place = self
                .tables
                .places
                .get(&name)?
                .map(|place| decode::<Place>(&place))
                .transpose()?;
            if place.is_some_and(|place| (place.pack, place.offset) == (row.id, listed.offset)) {
                let coded = listed.open_in(&pack.1, object).ok_or_else(damaged)?;
                self.log.env().rest();
                self.wait_for_room(crate::pace::BULK_BYTES)?;
                self.await_listing(self.pack_chunk(name, listed.coding, &coded));
            }
        }
        Ok(())
    }

    /// A pack's row as it is now, since the pack may have been spread anew.
    pub fn current_row(&self, row: &PackRow) -> Result<PackRow> {
        decode(
            &self
                .tables
                .packs
                .get(&row.id.key())?
                .ok_or_else(|| Error::Damaged("a pack is not listed".into()))?,
        )
    }

    /// Those of `fingerprints` that a stored chunk has.
    pub fn still_stored(&self, fingerprints: &HashSet<u64>) -> Result<HashSet<u64>> {
        let stored = fingerprints.iter().filter_map(|print| {
            self.tables
                .places
                .scan_prefix(&print.to_be_bytes(), 8)
                .next()
                .map(|row| row.map(|_| *print))
        });
        stored.collect()
    }
}

impl Collection<'_> {
    /// Takes the chunks that no root covers out of the streams. `frontier` must be older than the
    /// pass over the roots.
    pub fn trim_streams<E: From<Error>>(
        &self,
        frontier: &Frontier,
        roots: Roots<E>,
        pace: Pace<E>,
    ) -> std::result::Result<(), E> {
        let streams = &self.content.tables.streams;
        let mut next = Some(StreamId {
            epoch: 0,
            number: 0,
        });
        while let Some(from) = next {
            let mut marks = Marks::new(from, self.budget_bytes);
            roots(&mut |stream, range| marks.insert(stream, (range.start, range.end)))?;
            marks.sort();
            // The stream's marks that start beyond the chunks so far, and how far the others reach.
            let mut current = None;
            let mut ahead = &[][..];
            let mut reach = 0;
            for row in streams.sweep(&from.key(0), 0) {
                let row = row?;
                let malformed = || Error::Damaged("a stream's row does not parse".into());
                let (stream, end) = StreamId::parse_key(&row.key).ok_or_else(malformed)?;
                if !marks.covers(stream) {
                    break;
                }
                if current.replace(stream) != Some(stream) {
                    ahead = marks.of(stream);
                    reach = 0;
                }
                let chunks = ChunkRef::parse(&row.value);
                let bytes = chunks.clone().map(|chunk| u64::from(chunk.bytes)).sum();
                let mut at = end.checked_sub(bytes).ok_or_else(malformed)?;
                let mut kept = Vec::new();
                let mut is_used = false;
                for chunk in chunks {
                    let end = at + u64::from(chunk.bytes);
                    while let Some(((_, (_, to)), rest)) = ahead
                        .split_first()
                        .filter(|((_, (from, _)), _)| *from < end)
                    {
                        ahead = rest;
                        reach = reach.max(*to);
                    }
                    let used = reach > at || end > frontier.of(stream);
                    ChunkRef {
                        name: if used { chunk.name } else { UNUSED },
                        ..chunk
                    }
                    .put(&mut kept);
                    at = end;
                    is_used = is_used || used;
                }
                let changes = kept != row.value;
                if changes {
                    streams.put(&row.key, is_used.then(|| kept.into()));
                }
                pace(changes)?;
            }
            next = marks.until;
        }
        Ok(())
    }

    /// Takes away the places of the chunks that no stream lists, and counts what is left in each
    /// pack.
    pub fn drop_chunks<E: From<Error>>(&mut self, pace: Pace<E>) -> std::result::Result<(), E> {
        let tables = &self.content.tables;
        let mut next = Some(0u64);
        while let Some(from) = next {
            let mut marks = Marks::new(from, self.budget_bytes);
            for row in tables.streams.sweep(&[], 0) {
                for chunk in ChunkRef::parse(&row?.value) {
                    marks.insert(fingerprint(&chunk.name), ());
                }
                pace(false)?;
            }
            marks.sort();
            for row in tables.places.sweep(&from.to_be_bytes(), 0) {
                let row = row?;
                if !marks.covers(fingerprint(&row.key)) {
                    break;
                }
                let dropped =
                    marks.of(fingerprint(&row.key)).is_empty() && self.drop_unless_reused(&row.key);
                let place: Place = decode(&row.value)?;
                if let Some(pack) = self.packs.get_mut(&place.pack).filter(|_| !dropped) {
                    pack.live_bytes += place.packed_bytes();
                    pack.live_chunks += 1;
                }
                pace(dropped)?;
            }
            next = marks.until;
        }
        self.content.caches.forget_chunks();
        Ok(())
    }

    fn drop_unless_reused(&mut self, name: &[u8]) -> bool {
        let _no_new_place = self.content.packer.lock();
        let reused = self.content.reused.lock();
        let is_reused = reused.as_ref().is_none_or(|reused| reused.may_hold(name));
        if is_reused {
            self.spared_chunks += 1;
        } else {
            self.content.tables.places.put(name, None);
        }
        !is_reused
    }

    /// After [`Self::drop_chunks`] has succeeded.
    pub fn into_packs(mut self) -> Vec<PackUse> {
        std::mem::take(&mut self.packs).into_values().collect()
    }
}

impl Drop for Collection<'_> {
    fn drop(&mut self) {
        self.content.reused.lock().take();
    }
}
