//! A run: one sealed object of sorted rows. Its frames are blocks of rows, then a summary that
//! finds the right block.

use std::sync::Arc;

use annal_log::codec::{decode, encode};
use annal_log::{Error, Result, Spread};
use annal_seal::{Header, Kind, Segment};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::block::{Block, put_row};
use crate::shelf::RunShelf;
use crate::{Key, filter};

const BLOCK_BYTES: usize = 4 << 10;
/// Small enough that a summary is cheap to load, and that a compaction can keep most runs as they
/// are.
const RUN_BYTES: usize = 4 << 20;
const PLAIN: u8 = 0;
const ZSTD: u8 = 1;
/// A larger block is stored plain, so that unpacking has a bound.
const MAX_BLOCK_BYTES: usize = 16 << 20;

/// Runs in key order that do not overlap.
pub(crate) type Level = Vec<Arc<Run>>;

/// What the manifest says about a run.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunInfo {
    pub spread: Spread,
    pub header: Header,
    pub summary_offset: u32,
    pub rows: u32,
    pub tombstones: u32,
    #[serde(with = "serde_bytes")]
    pub first: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub last: Vec<u8>,
}

pub(crate) struct Run {
    pub info: RunInfo,
    pub segment: Segment,
}

pub(crate) struct Summary {
    /// For each block, its last key and the frame's offset and length.
    blocks: Block,
    pub filter: Vec<u8>,
}

impl Summary {
    pub fn parse(plain: &[u8]) -> Result<Self> {
        let (blocks, filter): (&[u8], &[u8]) = decode(plain)?;
        Ok(Self {
            blocks: Block::parse(Bytes::copy_from_slice(blocks))?,
            filter: filter.to_vec(),
        })
    }

    pub fn weight(&self) -> usize {
        self.blocks.weight() + self.filter.len()
    }

    /// The number of the only block that can hold `key`.
    pub fn seek(&self, key: &[u8]) -> usize {
        self.blocks.seek(key)
    }

    /// The offset and length of a block's frame.
    pub fn frame(&self, block: usize) -> Option<(u32, u32)> {
        decode(self.blocks.row(block)?.1?).ok()
    }
}

impl Run {
    pub fn is_authentic(&self, object: &[u8]) -> bool {
        let open = |offset: u32, end: usize| {
            self.segment
                .open(offset.into(), object.get(offset as usize..end)?)
                .ok()
        };
        let summary = open(self.info.summary_offset, object.len())
            .and_then(|plain| Summary::parse(&plain).ok());
        let blocks_open = |summary: Summary| {
            (0..)
                .map_while(|block| summary.frame(block))
                .all(|(at, size)| open(at, (at + size) as usize).is_some())
        };
        object.starts_with(self.info.header.as_bytes()) && summary.is_some_and(blocks_open)
    }
}

pub(crate) fn unpack_block(plain: Vec<u8>) -> Result<Block> {
    thread_local!(static ZSTD_STATE: std::cell::RefCell<zstd::bulk::Decompressor<'static>> = Default::default());
    let inflate = |packed: &[u8]| {
        let size = usize::try_from(zstd::zstd_safe::get_frame_content_size(packed).ok()??).ok()?;
        ZSTD_STATE
            .with_borrow_mut(|zstd| zstd.decompress(packed, size.min(MAX_BLOCK_BYTES)))
            .ok()
    };
    let rows = match plain.first() {
        Some(&PLAIN) => Some(Bytes::from(plain).slice(1..)),
        Some(&ZSTD) => inflate(&plain[1..]).map(Bytes::from),
        _ => None,
    };
    Block::parse(rows.ok_or_else(|| Error::Damaged("a block of rows does not unpack".into()))?)
}

/// Turns rows, given in key order, into a level.
pub(crate) struct LevelWriter<'a> {
    shelf: &'a RunShelf,
    suffix_bytes: usize,
    zstd: zstd::bulk::Compressor<'static>,
    run: Option<OpenRun>,
    level: Level,
    /// Deleted if the writer is dropped unfinished.
    written: Vec<Arc<Run>>,
}

struct OpenRun {
    segment: Segment,
    object: Vec<u8>,
    block: Vec<u8>,
    block_table: Vec<u8>,
    hashes: Vec<u64>,
    first: Key,
    last: Key,
    rows: u32,
    tombstones: u32,
    plain_bytes: usize,
}

impl<'a> LevelWriter<'a> {
    pub fn new(shelf: &'a RunShelf, suffix_bytes: usize) -> Self {
        let zstd = zstd::bulk::Compressor::new(1).expect("a legal level");
        Self {
            shelf,
            suffix_bytes,
            zstd,
            run: None,
            level: Vec::new(),
            written: Vec::new(),
        }
    }

    pub fn add(&mut self, key: Key, value: Option<&[u8]>) -> Result<()> {
        let run = self
            .run
            .get_or_insert_with(|| OpenRun::new(self.shelf.log.keys().begin(Kind::Run), &key));
        put_row(&mut run.block, &key, value);
        let hash = filter::hash(&key, self.suffix_bytes);
        if run.hashes.last() != Some(&hash) {
            run.hashes.push(hash);
        }
        run.rows += 1;
        run.tombstones += u32::from(value.is_none());
        run.last = key;
        if run.block.len() >= BLOCK_BYTES {
            run.end_block(&mut self.zstd);
            self.shelf.log.env().rest();
        }
        if run.plain_bytes >= RUN_BYTES {
            self.end_run()
        } else {
            Ok(())
        }
    }

    /// Adds an existing run, all of whose keys follow those added so far.
    pub fn keep(&mut self, run: Arc<Run>) -> Result<()> {
        self.end_run()?;
        self.level.push(run);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Level> {
        self.end_run()?;
        self.written.clear();
        Ok(std::mem::take(&mut self.level))
    }

    fn end_run(&mut self) -> Result<()> {
        let Some(mut run) = self.run.take() else {
            return Ok(());
        };
        run.end_block(&mut self.zstd);
        let summary_offset = run.object.len() as u32;
        let summary = (
            serde_bytes::Bytes::new(&run.block_table),
            serde_bytes::ByteBuf::from(filter::build(&run.hashes)),
        );
        run.segment.seal(&encode(&summary), &mut run.object);
        let info = RunInfo {
            spread: self.shelf.store(&run.object.into())?,
            header: run.segment.header(),
            summary_offset,
            rows: run.rows,
            tombstones: run.tombstones,
            first: run.first.to_vec(),
            last: run.last.to_vec(),
        };
        let run = Arc::new(Run {
            info,
            segment: run.segment,
        });
        self.written.push(run.clone());
        self.level.push(run);
        Ok(())
    }
}

impl Drop for LevelWriter<'_> {
    fn drop(&mut self) {
        for run in self.written.iter() {
            self.shelf.delete(run);
        }
    }
}

impl OpenRun {
    fn new(segment: Segment, first: &Key) -> Self {
        Self {
            object: segment.header().as_bytes().to_vec(),
            segment,
            block: vec![PLAIN],
            block_table: Vec::new(),
            hashes: Vec::new(),
            first: first.clone(),
            last: Key::new(),
            rows: 0,
            tombstones: 0,
            plain_bytes: 0,
        }
    }

    fn end_block(&mut self, zstd: &mut zstd::bulk::Compressor) {
        if self.block.len() == 1 {
            return;
        }
        let offset = self.object.len();
        // Unpacking is paid at every cold read, so it must save a good part.
        let packed = (self.block.len() <= MAX_BLOCK_BYTES)
            .then(|| zstd.compress(&self.block[1..]).ok())
            .flatten();
        match packed.filter(|packed| packed.len() < self.block.len() * 2 / 3) {
            Some(packed) => self
                .segment
                .seal(&[&[ZSTD], &packed[..]].concat(), &mut self.object),
            None => self.segment.seal(&self.block, &mut self.object),
        }
        let frame = (offset as u32, (self.object.len() - offset) as u32);
        put_row(&mut self.block_table, &self.last, Some(&encode(&frame)));
        self.plain_bytes += self.block.len();
        self.block.truncate(1);
    }
}
