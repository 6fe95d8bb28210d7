//! A worker's job: cut a piece of a stream by content, and name, compress and pack each chunk that is new.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Arc;

use annal_env::sync::{Promise, thread_local};
use annal_log::codec::decode;
use annal_log::{Chunking, Error, Result};
use annal_seal::Secret;
use fastcdc::v2020 as cdc;

use crate::Content;
use crate::rows::{ChunkName, ChunkRef, Coding, Place, StreamId};

/// Larger than any chunk, so that what one piece leaves uncut lies within it.
pub(crate) const PIECE_BYTES: usize = 2 << 20;
const SAMPLE_BYTES: usize = 2 << 10;

/// Consecutive bytes of a stream.
pub(crate) struct Piece {
    pub stream: StreamId,
    pub offset: u64,
    pub bytes: Vec<u8>,
    /// Where the last chunk that ends in this piece ends. The next piece's job starts from there.
    pub cut_to: Promise<usize>,
}

pub(crate) struct Job {
    pub piece: Arc<Piece>,
    pub previous: Option<Arc<Piece>>,
    /// Nothing follows for now, so the end of the piece ends a chunk.
    pub last: bool,
}

pub(crate) struct Cutter {
    sizes: [usize; 3],
    masks: (u64, u64),
    /// Seeded by a secret, so that the lengths of chunks do not reveal known files.
    gear: (Cow<'static, [u64]>, Cow<'static, [u64]>),
}

impl Cutter {
    pub fn new(chunking: Chunking, key: &Secret) -> Result<Self> {
        let sizes = [chunking.min_bytes, chunking.average_bytes, chunking.max_bytes].map(|bytes| bytes as usize);
        if !(sizes.is_sorted() && sizes[0] >= cdc::AVERAGE_MIN && sizes[2] <= PIECE_BYTES / 2) {
            return Err(Error::Unsupported(format!("chunks of {sizes:?} bytes")));
        }
        let seed = u64::from_le_bytes(*key.hash(b"gear").first_chunk().expect("a hash is longer"));
        Ok(Self {
            sizes,
            masks: cdc::select_masks(sizes[1], cdc::Normalization::Level2),
            gear: cdc::get_gear_with_seed(seed),
        })
    }

    /// The length of the first chunk, or all of `bytes` if none ends in them.
    fn cut(&self, bytes: &[u8]) -> usize {
        let ([min, average, max], (small, large)) = (self.sizes, self.masks);
        cdc::cut_gear(bytes, min, average, max, small, large, small << 1, large << 1, &self.gear.0, &self.gear.1).1
    }

    /// The chunks that end in this job's piece, and where the last of them ends.
    fn split<'a>(&self, job: &'a Job) -> (Vec<Cow<'a, [u8]>>, usize) {
        let (bytes, max) = (&job.piece.bytes[..], self.sizes[2]);
        let (mut chunks, mut at) = (Vec::new(), 0);
        if let Some(previous) = &job.previous {
            // Jobs start in order, so this waits at most for another worker to finish cutting.
            let left_over = &previous.bytes[previous.cut_to.take()..];
            if !left_over.is_empty() {
                let mut joined = [left_over, &bytes[..bytes.len().min(max - left_over.len())]].concat();
                joined.truncate(self.cut(&joined).max(left_over.len()));
                at = joined.len() - left_over.len();
                chunks.push(Cow::Owned(joined));
            }
        }
        while at < bytes.len() {
            let size = self.cut(&bytes[at..]);
            if at + size == bytes.len() && size < max && !job.last {
                break;
            }
            chunks.push(Cow::Borrowed(&bytes[at..at + size]));
            at += size;
        }
        (chunks, at)
    }
}

struct Compressor {
    zstd: zstd::bulk::Compressor<'static>,
    packed: Vec<u8>,
}

impl Compressor {
    fn shrinks(&mut self, bytes: &[u8]) -> bool {
        self.packed.clear();
        self.packed.reserve(zstd::zstd_safe::compress_bound(bytes.len()));
        self.zstd.compress_to_buffer(bytes, &mut self.packed).is_ok_and(|size| size < bytes.len() - bytes.len() / 16)
    }

    /// After a chunk that did not shrink, the next is tried whole only if a sample of it does.
    fn code<'a>(&'a mut self, chunk: &'a [u8], doubtful: bool) -> (Coding, &'a [u8]) {
        let sample = chunk.get(chunk.len() / 2..chunk.len() / 2 + SAMPLE_BYTES).filter(|_| doubtful);
        if sample.is_none_or(|sample| self.shrinks(sample)) && self.shrinks(chunk) {
            (Coding::Zstd, &self.packed)
        } else {
            (Coding::Plain, chunk)
        }
    }
}

thread_local! {
    static COMPRESSOR: RefCell<Compressor> =
        RefCell::new(Compressor { zstd: zstd::bulk::Compressor::new(1).expect("a legal level"), packed: Vec::new() });
}

impl Content {
    pub(crate) fn run(self: &Arc<Self>, job: &Job) {
        let (chunks, cut_to) = self.cutter.split(job);
        job.piece.cut_to.fulfil(cut_to);
        let (mut row, mut doubtful) = (Vec::new(), false);
        for chunk in &chunks {
            let name = self.naming_key.hash(chunk);
            ChunkRef { name, bytes: chunk.len() as u32 }.put(&mut row);
            if !self.is_stored(&name) {
                COMPRESSOR.with(|compressor| {
                    let compressor = &mut *compressor.borrow_mut();
                    let (coding, coded) = compressor.code(chunk, doubtful);
                    doubtful = coding == Coding::Plain;
                    self.pack_chunk(name, coding, coded);
                });
            }
        }
        // This row follows the places that it names, so no cut of the tables holds it without them.
        if !row.is_empty() {
            self.tables.streams.put(&job.piece.stream.key(job.piece.offset + cut_to as u64), Some(row.into()));
        }
    }

    /// In doubt, a chunk is stored again.
    fn is_stored(&self, name: &ChunkName) -> bool {
        self.reused.lock().iter_mut().for_each(|reused| reused.note(name));
        let place = self.tables.places.get(name).ok().flatten();
        // A pack that is still in memory has no row.
        let is_lost = |pack| self.stored_pack(pack).is_ok_and(|pack| pack.0.is_lost);
        place.and_then(|place| decode::<Place>(&place).ok()).is_some_and(|place| !place.damaged && !is_lost(place.pack))
    }
}
