//! Checking packs, and the chunks that files refer to.

use std::collections::HashSet;
use std::ops::Range;

use annal_log::Result;
use annal_log::codec::decode;

use crate::rows::{ChunkName, Coding, PackId, PackRow, Place, StreamId};
use crate::{Content, pack};

impl Content {
    /// The packs in the stores, oldest first.
    pub fn packs(&self, after: Option<PackId>) -> impl Iterator<Item = Result<PackRow>> + use<> {
        let from = after.map_or(vec![PackId::TABLE], |id| [id.key(), vec![0]].concat());
        self.tables
            .packs
            .sweep(&from, 1)
            .map(|row| decode(&row?.value))
    }

    /// Whether every byte of `object` is as it was sealed, and every chunk has the content that its
    /// name says.
    pub fn is_authentic(&self, row: &PackRow, object: &[u8]) -> bool {
        let keys = self.log.keys();
        let (Ok(segment), Some(listing)) = (keys.reopen(row.header), pack::listing(keys, object))
        else {
            return false;
        };
        let mut zstd = zstd::bulk::Decompressor::default();
        let max_bytes = self.log.settings().chunking.max_bytes as usize;
        let is_sound = |(name, place): &(ChunkName, Place)| {
            self.log.env().rest();
            let Some(coded) = place.open_in(&segment, object) else {
                return false;
            };
            match place.coding {
                Coding::Plain | Coding::PlainInLargeFrames => self.naming_key.hash(&coded) == *name,
                Coding::Zstd | Coding::ZstdPages(_) => zstd
                    .decompress(&coded, max_bytes)
                    .is_ok_and(|plain| self.naming_key.hash(&plain) == *name),
            }
        };
        object.starts_with(row.header.as_bytes()) && listing.iter().all(is_sound)
    }

    /// Checks that a range of a stream leads to stored chunks, and reads those that are in
    /// `doubtful` packs.
    pub fn verify_range(
        &self,
        stream: StreamId,
        mut range: Range<u64>,
        doubtful: &HashSet<PackId>,
    ) -> Result<()> {
        let mut byte = [0];
        // What is still in memory has no rows yet, and is the stream's end.
        while !range.is_empty() && self.streams.read(stream, range.start, &mut byte) == 0 {
            range.start = self.visit_row(stream, range.clone(), |chunk, part| {
                let place = self.place(&chunk.name)?;
                if doubtful.contains(&place.pack) {
                    self.read_chunk(chunk, part.start, &mut vec![0; part.len()])?;
                } else if self
                    .packer
                    .lock()
                    .with_pack(place.pack, |_, _| ())
                    .is_none()
                {
                    self.stored_pack(place.pack)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
