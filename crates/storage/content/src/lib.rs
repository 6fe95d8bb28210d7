//! File content as deduplicated chunks in packs.
//!
//! Written bytes go to the end of a *stream*, and a file points at a range of one. That range is
//! known at once, so a write is a finished transaction while workers still cut, name, compress and
//! seal its bytes. Pointing files straight at chunks was rejected: their rows, and the history of
//! those rows, would have to be patched behind the reply.

mod ahead;
mod chunker;
mod collect;
mod filling;
mod intake;
mod marks;
mod pace;
mod pack;
mod packer;
mod read;
mod rows;
mod spares;
mod streams;
mod verify;

use std::sync::Arc;

use annal_env::Stopwatch;
use annal_env::sync::{Condvar, Mutex};
use annal_index::Tree;
use annal_log::{Log, Result};
use annal_seal::Secret;

pub use ahead::ReadaheadCounts;
pub use chunker::Effort;
pub use collect::{Collection, PackUse, Roots};
pub use intake::{Frontier, Ticket};
pub use packer::Cut;
pub use read::Chunk;
pub use rows::{PackId, PackRow, StreamId};

/// The tables that content is kept in.
pub struct Tables {
    /// From a range of a stream to its chunks. Keys end in 8 bytes that filters must leave out.
    pub streams: Arc<Tree>,
    /// From a chunk's name to its place in a pack.
    pub places: Arc<Tree>,
    /// From a pack to its object.
    pub packs: Arc<Tree>,
}

/// How much memory content may take.
#[derive(Clone, Copy)]
pub struct Budget {
    /// Packs for slow stores are smaller.
    pub pack_bytes: usize,
    /// For bytes on their way to the stores, apart from the open pack.
    pub writing_bytes: usize,
    /// For the cache, and as much again for what is read ahead.
    pub cache_bytes: usize,
}

pub struct Content {
    log: Arc<Log>,
    tables: Tables,
    budget: Budget,
    max_workers: usize,
    naming_key: Secret,
    chunker: chunker::Chunker,
    /// How many streams have been begun. Its lock comes before theirs.
    stream_count: Mutex<u64>,
    streams: streams::Streams,
    intake: Mutex<intake::Intake>,
    /// Signalled, with `intake`, when a job or the writing of a pack ends.
    progress: Condvar,
    packer: Mutex<packer::Packer>,
    /// These two are signalled with `packer`.
    pack_written: Condvar,
    span_returned: Condvar,
    /// How long `packer` has been held for packing chunks.
    pub lock_time: Stopwatch,
    /// Those that no job is using.
    compressors: Mutex<Vec<chunker::Compressor>>,
    spare_pieces: spares::Spares,
    spare_packs: spares::Spares,
    caches: read::Caches,
    /// While a collection runs, the chunks that new data has used.
    reused: Mutex<Option<collect::Reused>>,
}

impl Content {
    pub fn new(log: Arc<Log>, tables: Tables, budget: Budget) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            naming_key: log.keys().naming_key("annal 1 chunk names"),
            chunker: chunker::Chunker::new(
                log.settings().chunking,
                &log.keys().naming_key("annal 1 chunk boundaries"),
            )?,
            max_workers: std::thread::available_parallelism().map_or(1, usize::from),
            stream_count: Mutex::default(),
            streams: streams::Streams::default(),
            intake: Mutex::new(intake::Intake::new(pace::Pace::new(log.is_local()))),
            progress: Condvar::new(),
            packer: Mutex::default(),
            pack_written: Condvar::new(),
            span_returned: Condvar::new(),
            lock_time: Stopwatch::default(),
            compressors: Mutex::default(),
            spare_pieces: spares::Spares::new(
                chunker::PIECE_BYTES,
                1 + budget.writing_bytes / 4 / chunker::PIECE_BYTES,
            ),
            // A pack that is not full has room for any chunk. Memory that is never touched costs
            // nothing.
            spare_packs: spares::Spares::new(
                budget.pack_bytes + 2 * log.settings().chunking.max_bytes as usize,
                2,
            ),
            caches: read::Caches::new(budget.cache_bytes),
            reused: Mutex::default(),
            log,
            tables,
            budget,
        }))
    }

    /// Frees the spare buffers that have not been used since the last call.
    pub fn release_spare_memory(&self) {
        self.spare_pieces.trim();
        self.spare_packs.trim();
    }
}
