//! A worker's job: cut a piece of a stream by content, and name, compress and pack each chunk that
//! is new.

use std::borrow::Cow;
use std::sync::Arc;

use annal_env::sync::Promise;
use annal_log::codec::decode;
use annal_log::{Chunking, Error, Result};
use annal_seal::Secret;
use fastcdc::v2020 as cdc;

use crate::Content;
use crate::rows::{ChunkName, ChunkRef, Coding, MAX_PAGES, PAGE_BYTES, Place, StreamId};

/// Larger than any chunk, so that what one piece leaves uncut lies within it.
pub(crate) const PIECE_BYTES: usize = 2 << 20;
const SAMPLE_BYTES: usize = 2 << 10;
/// A chunk up to this size is quick to decompress whole.
const LEAST_PAGED_BYTES: usize = 16 << 10;

/// How hard a stream is compressed. Each is a level of zstd.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    Quick = 1,
    Thorough = 3,
}

/// Consecutive bytes of a stream.
pub(crate) struct Piece {
    pub stream: StreamId,
    pub effort: Effort,
    pub offset: u64,
    pub bytes: Vec<u8>,
    /// How many of its writes did not follow the one before in the file.
    pub jumps: usize,
    /// Where the last chunk that ends in this piece ends. The next piece's job starts from there.
    pub chunked_to: Promise<usize>,
}

impl Piece {
    /// Whether it is mostly small writes to different places, as from a database or a disk image.
    /// Those are read back one by one, and their sequence is not going to come again.
    fn is_scattered(&self) -> bool {
        self.jumps > 2 && self.bytes.len() / self.jumps < MAX_PAGES * PAGE_BYTES / 2
    }
}

pub(crate) struct Job {
    pub piece: Arc<Piece>,
    pub previous: Option<Arc<Piece>>,
    /// Nothing follows for now, so the end of the piece ends a chunk.
    pub last: bool,
}

pub(crate) struct Chunker {
    sizes: [usize; 3],
    masks: (u64, u64),
    /// Seeded by a secret, so that the lengths of chunks do not reveal known files.
    gear: (Cow<'static, [u64]>, Cow<'static, [u64]>),
}

impl Chunker {
    pub fn new(chunking: Chunking, key: &Secret) -> Result<Self> {
        let sizes = [
            chunking.min_bytes,
            chunking.average_bytes,
            chunking.max_bytes,
        ]
        .map(|bytes| bytes as usize);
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
    fn chunk_bytes(&self, bytes: &[u8]) -> usize {
        let [min, average, max] = self.sizes;
        let (small, large) = self.masks;
        cdc::cut_gear(
            bytes,
            min,
            average,
            max,
            small,
            large,
            small << 1,
            large << 1,
            &self.gear.0,
            &self.gear.1,
        )
        .1
    }

    /// The chunks that end in this job's piece, and where the last of them ends.
    fn split<'a>(&self, job: &'a Job) -> (Vec<Cow<'a, [u8]>>, usize) {
        let bytes = &job.piece.bytes[..];
        let max = self.sizes[2];
        let mut chunks = Vec::new();
        let mut at = 0;
        // Jobs start in order, so this waits at most for another worker to finish cutting.
        let left_over = match &job.previous {
            Some(previous) => &previous.bytes[previous.chunked_to.take()..],
            None => &[],
        };
        if job.piece.is_scattered() {
            // Counted from the start of the piece, pages are those that were written.
            let size = max.min(MAX_PAGES * PAGE_BYTES);
            chunks.extend(
                left_over
                    .chunks(size)
                    .chain(bytes.chunks(size))
                    .map(Cow::Borrowed),
            );
            return (chunks, bytes.len());
        }
        if !left_over.is_empty() {
            let mut joined = [left_over, &bytes[..bytes.len().min(max - left_over.len())]].concat();
            joined.truncate(self.chunk_bytes(&joined).max(left_over.len()));
            at = joined.len() - left_over.len();
            chunks.push(Cow::Owned(joined));
        }
        while at < bytes.len() {
            let size = self.chunk_bytes(&bytes[at..]);
            if at + size == bytes.len() && size < max && !job.last {
                break;
            }
            chunks.push(Cow::Borrowed(&bytes[at..at + size]));
            at += size;
        }
        (chunks, at)
    }
}

pub(crate) struct Compressor {
    zstd: zstd::bulk::Compressor<'static>,
    packed: Vec<u8>,
}

impl Compressor {
    fn new() -> Self {
        Self {
            zstd: zstd::bulk::Compressor::new(1).expect("a legal level"),
            packed: Vec::new(),
        }
    }

    /// Adds a zstd frame to `packed`, and returns its length.
    fn compress(&mut self, bytes: &[u8]) -> usize {
        self.packed
            .reserve(zstd::zstd_safe::compress_bound(bytes.len()));
        let start = self.packed.len();
        let mut end = std::io::Cursor::new(&mut self.packed);
        end.set_position(start as u64);
        self.zstd
            .compress_to_buffer(bytes, &mut end)
            .expect("it has room")
    }

    fn has_shrunk(&self, bytes: &[u8]) -> bool {
        self.packed.len() < bytes.len() - bytes.len() / 16
    }

    /// After a chunk that did not shrink, the next is tried whole only if a sample of it does.
    fn code<'a>(
        &'a mut self,
        chunk: &'a [u8],
        doubtful: bool,
        in_pages: bool,
    ) -> (Coding, &'a [u8]) {
        if doubtful && let Some(sample) = chunk.get(chunk.len() / 2..chunk.len() / 2 + SAMPLE_BYTES)
        {
            self.packed.clear();
            self.compress(sample);
            if !self.has_shrunk(sample) {
                return (Coding::Plain, chunk);
            }
        }
        self.packed.clear();
        let coding = if in_pages && chunk.len() > LEAST_PAGED_BYTES {
            let mut lengths = [0; MAX_PAGES];
            for (length, page) in lengths.iter_mut().zip(chunk.chunks(PAGE_BYTES)) {
                *length = self.compress(page) as u16;
            }
            Coding::ZstdPages(lengths)
        } else {
            self.compress(chunk);
            Coding::Zstd
        };
        if self.has_shrunk(chunk) {
            (coding, &self.packed)
        } else {
            (Coding::Plain, chunk)
        }
    }
}

impl Content {
    pub(crate) fn run(self: &Arc<Self>, job: &Job) {
        let (chunks, chunked_to) = self.chunker.split(job);
        job.piece.chunked_to.fulfil(chunked_to);
        let mut row = Vec::new();
        let mut doubtful = false;
        let mut last_packed = None;
        let mut compressor = self.take_compressor(job.piece.effort);
        for chunk in &chunks {
            let name = self.naming_key.hash(chunk);
            ChunkRef {
                name,
                bytes: chunk.len() as u32,
            }
            .put(&mut row);
            if !self.is_stored(&name) {
                let (coding, coded) = compressor.code(chunk, doubtful, job.piece.is_scattered());
                doubtful = coding == Coding::Plain;
                last_packed = Some(self.pack_chunk(name, coding, coded));
            }
        }
        self.compressors.lock().push(compressor);
        if let Some(place) = last_packed {
            self.await_listing(place);
        }

        // This row follows the places that it names, so no cut of the tables holds it without them.
        if !row.is_empty() {
            self.tables.streams.put(
                &job.piece.stream.key(job.piece.offset + chunked_to as u64),
                Some(row.into()),
            );
        }
    }

    fn take_compressor(&self, effort: Effort) -> Compressor {
        let idle = self.compressors.lock().pop();
        let mut compressor = idle.unwrap_or_else(Compressor::new);
        let level = zstd::zstd_safe::CParameter::CompressionLevel(effort as i32);
        compressor.zstd.set_parameter(level).expect("a legal level");
        compressor
    }

    /// In doubt, a chunk is stored again.
    fn is_stored(&self, name: &ChunkName) -> bool {
        for reused in self.reused.lock().iter_mut() {
            reused.note(name);
        }
        let place = self.tables.places.get(name).ok().flatten();
        // A pack that is still in memory has no row.
        let is_lost = |pack| self.stored_pack(pack).is_ok_and(|pack| pack.0.is_lost);
        place
            .and_then(|place| decode::<Place>(&place).ok())
            .is_some_and(|place| !place.damaged && !is_lost(place.pack))
    }
}
