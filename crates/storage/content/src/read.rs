//! From a range of a stream to its bytes.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use annal_env::sync::thread_local;
use annal_log::codec::{decode, encode};
use annal_log::{Error, Result};
use annal_seal::Segment;
use bytes::Bytes;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use crate::Content;
use crate::rows::{ChunkName, ChunkRef, Coding, PAGE_BYTES, PackId, PackRow, Place, StreamId};

/// A chunk that a range of a stream lies in.
pub struct Chunk {
    /// The same for chunks with the same bytes.
    pub fingerprint: u64,
    /// Whether the range covers all of it.
    pub is_whole: bool,
    /// The part that it covers.
    pub part: Range<usize>,
    name: ChunkName,
}

impl Chunk {
    /// The same for the same part of chunks with the same bytes, and otherwise as good as never.
    pub fn identity(&self) -> u128 {
        let name = u128::from_le_bytes(*self.name.first_chunk().expect("a name is longer"));
        name ^ ((self.part.start as u128) << 64 | self.part.end as u128)
    }
}

pub(crate) struct Caches {
    packs: Cache<PackId, Arc<(PackRow, Segment)>>,
    /// Compressed chunks of which only a part was asked for. The kernel caches the rest.
    chunks: Cache<ChunkName, Bytes, ByLength>,
    pub ahead: crate::ahead::Ahead,
}

#[derive(Clone)]
struct ByLength;

impl Weighter<ChunkName, Bytes> for ByLength {
    fn weight(&self, _: &ChunkName, chunk: &Bytes) -> u64 {
        chunk.len() as u64 + 128
    }
}

impl Caches {
    pub fn new(bytes: usize) -> Self {
        Self {
            ahead: Default::default(),
            packs: Cache::new(512),
            chunks: Cache::with_weighter(bytes / (64 << 10) + 1, bytes as u64, ByLength),
        }
    }

    pub fn forget_chunks(&self) {
        self.chunks.clear();
        self.ahead.clear();
    }

    pub fn forget_pack(&self, id: PackId) {
        self.packs.remove(&id);
    }
}

thread_local! {
    static SEALED: RefCell<Vec<u8>> = RefCell::default();
    static ZSTD: RefCell<(zstd::bulk::Decompressor<'static>, Vec<u8>)> = RefCell::default();
}

/// The first `size` bytes of a buffer that is reused, and so is zeroed only once.
fn room(buffer: &mut Vec<u8>, size: usize) -> &mut [u8] {
    if buffer.len() < size {
        buffer.resize(size, 0);
    }
    &mut buffer[..size]
}

impl Content {
    /// Fills `out` with the bytes that were appended, or fails.
    pub fn read(&self, stream: StreamId, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            let mut size = if stream.epoch == self.log.epoch() {
                self.streams.read(stream, offset, out)
            } else {
                0
            };
            if size == 0 {
                self.visit_row(stream, offset..offset + out.len() as u64, |chunk, part| {
                    let into = &mut out[size..size + part.len()];
                    size += part.len();
                    self.read_chunk(chunk, part.start, into)
                })?;
            }
            offset += size as u64;
            out = &mut out[size..];
        }
        Ok(())
    }

    /// Visits the chunks of a range, apart from its end if that has not been cut yet.
    pub fn visit_chunks(
        &self,
        stream: StreamId,
        mut range: Range<u64>,
        visit: &mut dyn FnMut(Chunk) -> Result<()>,
    ) -> Result<()> {
        while !range.is_empty() && self.streams.read(stream, range.start, &mut [0]) == 0 {
            range.start =
                self.visit_row(stream, range.clone(), |ChunkRef { name, bytes }, part| {
                    visit(Chunk {
                        fingerprint: crate::rows::fingerprint(&name),
                        is_whole: part.len() == bytes as usize,
                        part,
                        name,
                    })
                })?;
        }
        Ok(())
    }

    /// What a chunk takes in its pack.
    pub fn packed_bytes(&self, chunk: &Chunk) -> Result<u64> {
        Ok(self.place(&chunk.name)?.packed_bytes())
    }

    /// Visits the chunks of the row that holds `range.start`, each with its part that is in the
    /// range. Returns where the row ends.
    pub(crate) fn visit_row(
        &self,
        stream: StreamId,
        range: Range<u64>,
        mut visit: impl FnMut(ChunkRef, Range<usize>) -> Result<()>,
    ) -> Result<u64> {
        let missing = || Error::Damaged("a file refers to content that is not listed".into());
        let mut rows = self
            .tables
            .streams
            .scan_family(&stream.key(range.start + 1));
        let row = rows.next().ok_or_else(missing)??;
        let end = u64::from_be_bytes(*row.key.last_chunk().ok_or_else(missing)?);
        let chunks = ChunkRef::parse(&row.value);
        let start = end.checked_sub(chunks.clone().map(|chunk| u64::from(chunk.bytes)).sum());
        let mut at = start
            .filter(|start| *start <= range.start)
            .ok_or_else(missing)?;
        for chunk in chunks {
            let from = range.start.max(at);
            let to = range.end.min(at + u64::from(chunk.bytes));
            if from < to {
                visit(chunk, (from - at) as usize..(to - at) as usize)?;
            }
            at += u64::from(chunk.bytes);
        }
        Ok(end)
    }

    pub(crate) fn place(&self, name: &ChunkName) -> Result<Place> {
        decode(
            &self
                .tables
                .places
                .get(name)?
                .ok_or_else(|| Error::Damaged("a chunk has no place".into()))?,
        )
    }

    pub(crate) fn read_chunk(&self, chunk: ChunkRef, start: usize, out: &mut [u8]) -> Result<()> {
        let whole = out.len() == chunk.bytes as usize;
        if let Some(cached) = self
            .caches
            .ahead
            .get(&chunk.name)
            .or_else(|| (!whole).then(|| self.caches.chunks.get(&chunk.name))?)
        {
            out.copy_from_slice(&cached[start..start + out.len()]);
            return Ok(());
        }
        let place = self.place(&chunk.name)?;
        self.read_from(place, chunk, start, out).or_else(|error| {
            // A repack may have moved it meanwhile.
            let moved = self
                .place(&chunk.name)
                .ok()
                .filter(|now| now.pack != place.pack);
            moved.map_or(Err(error), |now| self.read_from(now, chunk, start, out))
        })
    }

    fn read_from(&self, place: Place, chunk: ChunkRef, start: usize, out: &mut [u8]) -> Result<()> {
        let whole = out.len() == chunk.bytes as usize;
        let result = match place.coding {
            Coding::Plain | Coding::PlainInLargeFrames => self.read_coded(&place, start, out),
            Coding::Zstd if whole => self.unpack(&place, 0..place.coded_bytes as usize, out),
            Coding::Zstd => {
                let mut plain = vec![0; chunk.bytes as usize];
                self.unpack(&place, 0..place.coded_bytes as usize, &mut plain)
                    .map(|()| {
                        out.copy_from_slice(&plain[start..start + out.len()]);
                        self.caches.chunks.insert(chunk.name, plain.into());
                    })
            }
            Coding::ZstdPages(lengths) => self.read_pages(&place, &lengths, chunk, start, out),
        };
        // A bad sector gives the same error as a store that is away, and storing a chunk twice does
        // no harm.
        if result.is_err() && !place.damaged && self.log.is_writable() {
            let _no_new_place = self.packer.lock();
            if self.place(&chunk.name) == Ok(place) {
                self.tables.places.put(
                    &chunk.name,
                    Some(
                        encode(&Place {
                            damaged: true,
                            ..place
                        })
                        .into(),
                    ),
                );
            }
        }
        result
    }

    fn read_pages(
        &self,
        place: &Place,
        lengths: &[u16],
        chunk: ChunkRef,
        start: usize,
        out: &mut [u8],
    ) -> Result<()> {
        let pages = start / PAGE_BYTES..(start + out.len()).div_ceil(PAGE_BYTES);
        let coded_before = |page: usize| {
            lengths
                .iter()
                .take(page)
                .map(|bytes| usize::from(*bytes))
                .sum()
        };
        let coded = coded_before(pages.start)..coded_before(pages.end);
        let plain_bytes =
            (pages.end * PAGE_BYTES).min(chunk.bytes as usize) - pages.start * PAGE_BYTES;
        if plain_bytes == out.len() {
            return self.unpack(place, coded, out);
        }
        let mut plain = vec![0; plain_bytes];
        self.unpack(place, coded, &mut plain)?;
        out.copy_from_slice(&plain[start % PAGE_BYTES..][..out.len()]);
        Ok(())
    }

    /// Decompresses a part of the coded chunk that is whole zstd frames.
    fn unpack(&self, place: &Place, part: Range<usize>, out: &mut [u8]) -> Result<()> {
        ZSTD.with(|state| {
            let (zstd, coded) = &mut *state.borrow_mut();
            let coded = room(coded, part.len());
            self.read_coded(place, part.start, coded)?;
            let whole = zstd
                .decompress_to_buffer(coded, out)
                .is_ok_and(|size| size == out.len());
            if whole {
                Ok(())
            } else {
                Err(Error::Damaged("a chunk does not decompress".into()))
            }
        })
    }

    fn read_coded(&self, place: &Place, start: usize, out: &mut [u8]) -> Result<()> {
        let frames = place.span(start..start + out.len());
        let mut open = |segment: &Segment, sealed: &[u8]| place.open(segment, sealed, start, out);
        let pack = match self.caches.packs.get(&place.pack) {
            Some(pack) => pack,
            None => {
                let from_memory = |segment: &Segment, pack: &[u8]| {
                    pack.get(frames.clone())
                        .is_some_and(|sealed| open(segment, sealed))
                };
                if let Some(opened) = self.packer.lock().with_pack(place.pack, from_memory) {
                    return if opened {
                        Ok(())
                    } else {
                        Err(Error::Damaged("a pack in memory is damaged".into()))
                    };
                }
                self.stored_pack(place.pack)?
            }
        };
        let mut read = |pack: &(PackRow, Segment)| {
            SEALED.with(|sealed| {
                let sealed = &mut *sealed.borrow_mut();
                self.log.read_object(
                    &pack.0.spread,
                    frames.start,
                    room(sealed, frames.len()),
                    &mut |sealed| open(&pack.1, sealed),
                )
            })
        };
        read(&pack).or_else(|error| {
            // The pack may have moved to another object meanwhile.
            self.caches.forget_pack(place.pack);
            Some(self.stored_pack(place.pack)?)
                .filter(|now| now.0.spread != pack.0.spread)
                .map_or(Err(error), |now| read(&now))
        })
    }

    pub(crate) fn stored_pack(&self, id: PackId) -> Result<Arc<(PackRow, Segment)>> {
        self.caches.packs.get_or_insert_with(&id, || {
            let row = self
                .tables
                .packs
                .get(&id.key())?
                .ok_or_else(|| Error::Damaged("a pack is not listed".into()))?;
            let row: PackRow = decode(&row)?;
            let segment = self.log.keys().reopen(row.header);
            let segment = segment
                .map_err(|error| Error::Damaged(format!("{}: {error}", row.spread.id.name())))?;
            Ok(Arc::new((row, segment)))
        })
    }
}
