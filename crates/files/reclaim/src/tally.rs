//! Adding up content, so that what is shared counts once.

use std::collections::HashMap;
use std::hash::Hash;

use annal_content::StreamId;
use annal_rows::{Database, Extent, Result};

use crate::visited::Visited;

/// Each chunk counts for the least `Rank` that it is added with, and for the `Detail` that first
/// came with that.
pub struct Tally<'a, Rank, Detail = ()> {
    db: &'a Database,
    /// With its size.
    chunks: HashMap<u64, (Rank, Detail, u32)>,
    /// When they are too many to hold, only the chunks whose fingerprints end in this many zero
    /// bits are counted.
    sampled_bits: u32,
    visited: Visited<(Rank, StreamId)>,
}

impl<'a, Rank: Copy + Ord + Hash, Detail: Copy> Tally<'a, Rank, Detail> {
    pub fn new(db: &'a Database) -> Self {
        Self {
            db,
            chunks: HashMap::new(),
            sampled_bits: 0,
            visited: Visited::new(),
        }
    }

    pub fn add(&mut self, extent: Extent, rank: Rank, detail: Detail) -> Result<()> {
        let content = &self.db.engine.content;
        // A table that is growing has its old and its new slots at once.
        let limit = self.db.memory_bytes / 8 / (3 * size_of::<(u64, Rank, Detail, u32)>());
        let mut count = |chunk: annal_content::Chunk| {
            match self.chunks.get_mut(&chunk.fingerprint) {
                _ if chunk.fingerprint.trailing_zeros() < self.sampled_bits => {}
                Some(known) if known.0 <= rank => {}
                Some(known) => *known = (rank, detail, known.2),
                None => {
                    let bytes = content.packed_bytes(&chunk)? as u32;
                    self.chunks.insert(chunk.fingerprint, (rank, detail, bytes));
                }
            }
            if self.chunks.len() > limit {
                self.sampled_bits += 1;
                self.chunks
                    .retain(|fingerprint, _| fingerprint.trailing_zeros() >= self.sampled_bits);
            }
            Ok(())
        };
        let Extent {
            stream,
            offset,
            bytes,
        } = extent;
        let visit = |range| content.visit_chunks(stream, range, &mut count);
        Ok(self
            .visited
            .visit_rest((rank, stream), (offset, bytes), visit)?)
    }

    pub fn is_estimate(&self) -> bool {
        self.sampled_bits > 0
    }

    /// The bytes that each counted chunk stands for.
    pub fn finish(self) -> impl Iterator<Item = (Rank, Detail, u64)> {
        let bits = self.sampled_bits;
        self.chunks
            .into_values()
            .map(move |(rank, detail, bytes)| (rank, detail, u64::from(bytes) << bits))
    }
}
