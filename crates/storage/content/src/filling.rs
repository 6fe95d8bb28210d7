//! The pack that is being filled, by several workers at once.
//!
//! A worker takes its chunk's span of the pack under the packer's lock, seals into it without, and
//! gives it back. A chunk is listed once all before it are, so the listed part never has a gap.

use std::collections::BTreeMap;
use std::sync::Arc;

use annal_seal::Segment;
use bytes::BytesMut;

use crate::pack::Listing;
use crate::rows::{ChunkName, Coding, PackId, Place};

pub(crate) struct OpenPack {
    pub id: PackId,
    pub segment: Arc<Segment>,
    /// The header, and the chunks that are listed.
    pub bytes: BytesMut,
    pub listing: Listing,
    /// How many of the bytes and of the listing's entries have been inlined in the journal.
    pub journaled: (usize, usize),
    /// The end of the buffer, which no chunk has taken.
    free: BytesMut,
    /// Where that starts.
    taken_bytes: usize,
    /// By offset, the chunks that were sealed sooner than one before them.
    early: BTreeMap<u32, Span>,
}

/// One chunk's part of the buffer.
pub(crate) struct Span {
    pub name: ChunkName,
    pub place: Place,
    pub bytes: BytesMut,
}

impl OpenPack {
    /// What the buffer holds is written over.
    pub fn new(id: PackId, segment: Segment, buffer: Vec<u8>) -> Self {
        let header = segment.header();
        let mut free = BytesMut::from(bytes::Bytes::from(buffer));
        let mut bytes = free.split_to(header.as_bytes().len());
        bytes.copy_from_slice(header.as_bytes());
        Self {
            id,
            segment: Arc::new(segment),
            taken_bytes: bytes.len(),
            bytes,
            listing: Vec::new(),
            journaled: (0, 0),
            free,
            early: BTreeMap::new(),
        }
    }

    /// What it takes in memory once every span is back.
    pub fn weight(&self) -> usize {
        self.taken_bytes + self.listing.len() * size_of::<(ChunkName, Place)>()
    }

    pub fn is_being_sealed(&self) -> bool {
        self.bytes.len() < self.taken_bytes
    }

    pub fn take_span(&mut self, name: ChunkName, coding: Coding, coded_bytes: usize) -> Span {
        let place = Place {
            pack: self.id,
            offset: self.taken_bytes as u32,
            coded_bytes: coded_bytes as u32,
            coding,
            damaged: false,
        };
        let bytes = self.free.split_to(place.whole_span().len());
        self.taken_bytes += bytes.len();
        Span { name, place, bytes }
    }

    /// Returns the entries that the listing has gained.
    pub fn give_back(&mut self, span: Span) -> &[(ChunkName, Place)] {
        let listed = self.listing.len();
        self.early.insert(span.place.offset, span);
        while let Some(next) = self.early.remove(&(self.bytes.len() as u32)) {
            self.bytes.unsplit(next.bytes);
            self.listing.push((next.name, next.place));
        }
        &self.listing[listed..]
    }

    /// Returns the whole buffer, and the length of the pack at its start.
    pub fn finish(mut self, ending: &[u8]) -> (BytesMut, usize) {
        assert!(
            !self.is_being_sealed(),
            "a pack is closed with every span back"
        );
        let pack_bytes = self.bytes.len() + ending.len();
        self.bytes.unsplit(self.free);
        self.bytes.resize(self.bytes.len().max(pack_bytes), 0);
        self.bytes[self.taken_bytes..pack_bytes].copy_from_slice(ending);
        (self.bytes, pack_bytes)
    }
}

#[cfg(test)]
mod tests {
    use annal_env::Env;
    use annal_seal::{Keyring, Kind, Secret, VolumeId};

    use super::*;

    #[test]
    fn chunks_are_listed_in_order_however_they_come_back() {
        let env = Env::system();
        let keys = Keyring::new(VolumeId([1; 16]), vec![Secret::random(&env)], env);
        let id = PackId {
            epoch: 1,
            number: 1,
        };
        let mut pack = OpenPack::new(id, keys.begin(Kind::Pack), vec![7; 1 << 16]);
        let segment = pack.segment.clone();
        let chunks = [vec![1; 10], vec![2; 9000], vec![3; 4096]];
        let [first, second, third] = chunks.each_ref().map(|chunk| {
            let mut span = pack.take_span([chunk[0]; 32], Coding::Plain, chunk.len());
            span.place.seal(&segment, chunk, &mut span.bytes);
            span
        });
        assert_eq!(pack.give_back(third).len(), 0);
        assert_eq!(pack.give_back(first).len(), 1);
        assert!(pack.is_being_sealed());
        assert_eq!(pack.give_back(second).len(), 2);
        let listing = pack.listing.clone();
        let (buffer, pack_bytes) = pack.finish(b"end");
        assert!(buffer[..pack_bytes].ends_with(b"end"));
        for ((name, place), chunk) in listing.iter().zip(chunks) {
            assert_eq!(name[0], chunk[0]);
            assert_eq!(place.open_in(&segment, &buffer[..pack_bytes]), Some(chunk));
        }
    }
}
