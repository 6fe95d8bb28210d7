//! The keys and values of the three content tables.

use annal_index::Key;
use annal_log::Spread;
use annal_seal::Header;
use serde::{Deserialize, Serialize};

/// A keyed hash of a chunk's bytes.
pub(crate) type ChunkName = [u8; 32];

/// The name that a stream's row has for a chunk that no file uses any more.
pub(crate) const UNUSED: ChunkName = [0; 32];

/// Stands for a chunk's name where a rare collision only keeps a chunk for longer. It sorts as the
/// name does.
pub(crate) fn fingerprint(name: &[u8]) -> u64 {
    name.first_chunk()
        .map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

/// Never reused: a writer numbers its streams within its own epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StreamId {
    pub(crate) epoch: u32,
    pub(crate) number: u64,
}

impl StreamId {
    /// Rows are keyed by where they end, so that the first key after an offset is the row that
    /// holds it.
    pub(crate) fn key(self, end: u64) -> Key {
        let mut key = Key::from_slice(&self.epoch.to_be_bytes());
        key.extend_from_slice(&self.number.to_be_bytes());
        key.extend_from_slice(&end.to_be_bytes());
        key
    }

    /// The stream and the end that a key was made of.
    pub(crate) fn parse_key(key: &[u8]) -> Option<(Self, u64)> {
        let (epoch, rest) = key.split_first_chunk()?;
        let (number, end) = rest.split_first_chunk()?;
        let stream = Self {
            epoch: u32::from_be_bytes(*epoch),
            number: u64::from_be_bytes(*number),
        };
        Some((stream, u64::from_be_bytes(end.try_into().ok()?)))
    }
}

/// One chunk of a stream.
#[derive(Clone, Copy)]
pub(crate) struct ChunkRef {
    pub name: ChunkName,
    pub bytes: u32,
}

impl ChunkRef {
    const ROW_BYTES: usize = 36;

    pub fn put(&self, row: &mut Vec<u8>) {
        row.extend(self.name);
        row.extend(self.bytes.to_le_bytes());
    }

    pub fn parse(row: &[u8]) -> impl Iterator<Item = Self> + Clone {
        row.as_chunks::<{ Self::ROW_BYTES }>()
            .0
            .iter()
            .map(|entry| Self {
                name: *entry.first_chunk().expect("an entry holds a name"),
                bytes: u32::from_le_bytes(*entry.last_chunk().expect("an entry holds a length")),
            })
    }
}

/// Names a pack's sealed bytes. The object that holds them can be replaced without touching any
/// place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PackId {
    pub(crate) epoch: u32,
    pub(crate) number: u32,
}

impl PackId {
    pub(crate) const TABLE: u8 = b'p';

    pub(crate) fn key(self) -> Vec<u8> {
        [
            &[Self::TABLE][..],
            &self.epoch.to_be_bytes(),
            &self.number.to_be_bytes(),
        ]
        .concat()
    }
}

/// The row of the packs table that holds the space taken by all packs.
pub(crate) const TOTAL_KEY: &[u8] = b"t";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PackRow {
    pub id: PackId,
    pub spread: Spread,
    pub(crate) header: Header,
    /// How many chunks it was stored with.
    pub(crate) chunks: u32,
    /// It was found past repair, so new data does not count on any chunk in it.
    pub(crate) is_lost: bool,
}

pub(crate) const PAGE_BYTES: usize = 4 << 10;
/// The most pages in a chunk whose pages are compressed one by one.
pub(crate) const MAX_PAGES: usize = 16;

/// How a chunk is compressed, and where its frames end. A read opens whole frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Coding {
    /// Format 1 has this for [`Self::Plain`], with frames of 16 KiB.
    PlainInLargeFrames,
    /// In one frame.
    Zstd,
    /// With a frame for each page.
    Plain,
    /// Each page is compressed alone, to this length, and is a frame. Zeros follow the last.
    ZstdPages([u16; MAX_PAGES]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub pack: PackId,
    pub offset: u32,
    /// After compression, before sealing.
    pub coded_bytes: u32,
    pub coding: Coding,
    /// A read of it failed, so new data with the same name is stored again, which heals the old
    /// files too.
    pub damaged: bool,
}
