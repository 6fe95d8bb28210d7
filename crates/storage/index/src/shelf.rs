//! Where runs are read from: memory, then the mirror in the state directory, then the stores.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use annal_env::sync::atomic::{AtomicBool, Ordering};
use annal_log::{Error, Log, ObjectId, Result, Shelf, Spread};
use annal_seal::TAG_BYTES;
use annal_store::Store;
use bytes::Bytes;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use crate::block::Block;
use crate::run::{Run, RunInfo, Summary, unpack_block};
use crate::scan::Reach;

/// A scan uses each block many times in a row. Only a use later than this shows that a block is
/// worth keeping.
const ONE_VISIT: Duration = Duration::from_secs(1);

/// Of runs that are read from a distant store, written to it or deleted there.
const RUNS_AT_ONCE: usize = 6;
/// A run up to this size costs no more to fetch whole than one of its blocks.
const SMALL_RUN_BYTES: u32 = 64 << 10;
/// The most that a new machine fetches before its first lookup.
const PREFETCHED_BYTES: u32 = 2 << 20;
const PREFETCHED_RUNS: usize = 48;

pub(crate) struct RunShelf {
    pub log: Arc<Log>,
    /// Sealed like the originals, so a damaged or stale copy fails to open and costs only time.
    mirror: Arc<dyn Store>,
    mirror_is_stale: AtomicBool,
    /// Whether the mirror has had all runs. After that it lacks few, and not for long.
    mirror_is_filled: AtomicBool,
    /// Apart from the blocks, so that no scan can push out what every lookup needs.
    summaries: Cache<[u8; 8], Arc<Summary>, ByBytes>,
    blocks: Cache<([u8; 8], u32), Loaded, ByBytes>,
}

/// A block, and when it was loaded.
type Loaded = (Arc<Block>, Duration);

#[derive(Clone)]
struct ByBytes;

impl<K> Weighter<K, Arc<Summary>> for ByBytes {
    fn weight(&self, _: &K, summary: &Arc<Summary>) -> u64 {
        summary.weight() as u64
    }
}

impl<K> Weighter<K, Loaded> for ByBytes {
    fn weight(&self, _: &K, (block, _): &Loaded) -> u64 {
        block.weight() as u64
    }
}

impl RunShelf {
    pub fn new(log: Arc<Log>, mirror: Arc<dyn Store>, cache_bytes: usize) -> Self {
        let summary_bytes = cache_bytes / 3;
        let block_bytes = cache_bytes / 3 * 2;
        // A quarter is for newcomers, so that a scan is done with a block before it is pushed out.
        let mut options = quick_cache::OptionsBuilder::new();
        let options = options
            .estimated_items_capacity(block_bytes / 5000 + 1)
            .weight_capacity(block_bytes as u64)
            .hot_allocation(0.75)
            .build()
            .expect("they are valid");
        Self {
            log,
            mirror,
            mirror_is_stale: true.into(),
            mirror_is_filled: false.into(),
            summaries: Cache::with_weighter(32, summary_bytes as u64, ByBytes),
            blocks: Cache::with_options(options, ByBytes, Default::default(), Default::default()),
        }
    }

    /// Works on several at a time, if each waits for round trips.
    pub fn overlapping<I: Sync, T: Send>(
        &self,
        items: &[I],
        work: impl Fn(&I) -> T + Sync,
    ) -> Vec<T> {
        if self.log.is_local() {
            return items.iter().map(work).collect();
        }
        let at_once = |some: &[I]| self.log.env().map_in_parallel(some.iter().collect(), &work);
        items.chunks(RUNS_AT_ONCE).flat_map(at_once).collect()
    }

    pub fn open(&self, info: RunInfo) -> Result<Arc<Run>> {
        let segment = self.log.keys().reopen(info.header);
        let segment = segment
            .map_err(|error| Error::Damaged(format!("{}: {error}", info.spread.id.name())))?;
        Ok(Arc::new(Run { info, segment }))
    }

    pub fn store(&self, object: &Bytes) -> Result<Spread> {
        let spread = self.log.put_object(Shelf::Run, object)?;
        let _ = self.mirror.put(&spread.id.name(), &[object]);
        Ok(spread)
    }

    pub fn delete(&self, run: &Run) {
        self.summaries.remove(&run.info.spread.id.random);
        self.log.delete_object(run.info.spread.id);
        let _ = self.mirror.delete(&run.info.spread.id.name());
    }

    /// Reads nothing: without the run's summary at hand, it may.
    pub fn may_hold(&self, run: &Run, hash: u64) -> bool {
        self.summaries
            .peek(&run.info.spread.id.random)
            .is_none_or(|summary| crate::filter::may_hold(&summary.filter, hash))
    }

    pub fn summary(&self, run: &Run, reach: Reach) -> Result<Arc<Summary>> {
        let info = &run.info;
        // Two threads may load it at once. Waiting for the other could be waiting for a store.
        if let Some(summary) = self.summaries.get(&info.spread.id.random) {
            return Ok(summary);
        }
        let size = info.spread.bytes.saturating_sub(info.summary_offset);
        let summary = Arc::new(Summary::parse(&self.frame(
            run,
            info.summary_offset,
            size,
            reach,
        )?)?);
        self.summaries
            .insert(info.spread.id.random, summary.clone());
        Ok(summary)
    }

    pub fn block(
        &self,
        run: &Run,
        (offset, size): (u32, u32),
        remember: bool,
        reach: Reach,
    ) -> Result<Arc<Block>> {
        let key = (run.info.spread.id.random, offset);
        let now = self.log.env().steady();
        if let Some((block, loaded)) = self.blocks.peek(&key) {
            if remember && now >= loaded + ONE_VISIT {
                self.blocks.get(&key);
            }
            return Ok(block);
        }
        let block = Arc::new(unpack_block(self.frame(run, offset, size, reach)?)?);
        if remember {
            self.blocks.insert(key, (block.clone(), now));
        }
        Ok(block)
    }

    fn frame(&self, run: &Run, offset: u32, size: u32, reach: Reach) -> Result<Vec<u8>> {
        let mut sealed = vec![0; size as usize];
        let mut plain = vec![0; (size as usize).saturating_sub(TAG_BYTES)];
        let mut open = |sealed: &[u8]| {
            run.segment
                .open_into(offset.into(), sealed, &mut plain)
                .is_ok()
        };
        let name = run.info.spread.id.name();
        let found = self.mirror.read_at(
            &name,
            offset.into(),
            &mut sealed,
            annal_store::Reading::Direct,
        );
        if found.is_err() || !open(&sealed) {
            if found != Err(annal_store::Error::NotFound) && self.mirror.delete(&name).is_ok() {
                self.doubt_mirror();
            }
            if reach == Reach::Local {
                return Err(Error::WouldWait {
                    run: run.info.spread.id,
                    frame: (offset, size),
                });
            }
            self.log
                .read_object(&run.info.spread, offset as usize, &mut sealed, &mut open)?;
        }
        Ok(plain)
    }

    pub fn mirrored(&self, run: &Run) -> Option<Bytes> {
        self.mirror
            .get(&run.info.spread.id.name())
            .ok()
            .map(Bytes::from)
    }

    pub fn doubt_mirror(&self) {
        self.mirror_is_stale.store(true, Ordering::Relaxed);
    }

    pub fn mirror_is_stale(&self) -> bool {
        self.mirror_is_stale.load(Ordering::Relaxed)
    }

    fn list_mirror(&self) -> Option<HashSet<ObjectId>> {
        Some(
            self.mirror
                .list("run")
                .ok()?
                .iter()
                .filter_map(|object| ObjectId::parse(&object.name))
                .collect(),
        )
    }

    pub fn is_at_hand(&self) -> bool {
        self.log.is_local() || self.mirror_is_filled.load(Ordering::Relaxed)
    }

    pub fn survey_mirror(&self, runs: &[Arc<Run>]) {
        let has_all =
            |held: HashSet<ObjectId>| runs.iter().all(|run| held.contains(&run.info.spread.id));
        if !self.is_at_hand() && self.list_mirror().is_some_and(has_all) {
            self.mirror_is_filled.store(true, Ordering::Relaxed);
        }
    }

    /// Fetches in one round trip what the first lookups would fetch one after another.
    pub fn prefetch(&self, runs: &[Arc<Run>]) {
        let is_small = |run: &Run| run.info.spread.bytes <= SMALL_RUN_BYTES;
        let bytes = |run: &Arc<Run>| {
            let start = if is_small(run) {
                0
            } else {
                run.info.summary_offset
            };
            run.info.spread.bytes.saturating_sub(start)
        };
        if self.is_at_hand()
            || runs.len() > PREFETCHED_RUNS
            || runs.iter().map(bytes).fold(0, u32::saturating_add) > PREFETCHED_BYTES
        {
            return;
        }
        self.log
            .env()
            .map_in_parallel(runs.iter().collect(), |run| {
                if self.summary(run, Reach::Local).is_ok() {
                    return;
                }
                // If this fails, whoever needs the run tries again and is told why.
                if is_small(run) {
                    let _ = self.copy_to_mirror(run);
                } else {
                    let _ = self.summary(run, Reach::Stores);
                }
            });
    }

    /// Fails only if the mirror does. What the stores cannot give is left for the next time.
    fn copy_to_mirror(&self, run: &Run) -> annal_store::Result<()> {
        let spread = &run.info.spread;
        let mut object = vec![0; spread.bytes as usize];
        match self
            .log
            .read_object(spread, 0, &mut object, &mut |bytes| run.is_authentic(bytes))
        {
            Ok(()) => self.mirror.put(&spread.id.name(), &[&object]),
            Err(_) => Ok(()),
        }
    }

    pub fn refresh_mirror(&self, runs: impl Fn() -> Vec<Arc<Run>>, stop: &AtomicBool) {
        if !self.mirror_is_stale.swap(false, Ordering::Relaxed) {
            return;
        }
        let Some(held) = self.list_mirror() else {
            return;
        };
        let runs = runs();
        let wanted: HashSet<ObjectId> = runs.iter().map(|run| run.info.spread.id).collect();
        // A run of this epoch may belong to a checkpoint that is being written.
        for id in held
            .difference(&wanted)
            .filter(|id| id.epoch != self.log.epoch())
        {
            let _ = self.mirror.delete(&id.name());
        }
        let lacking: Vec<_> = runs
            .iter()
            .filter(|run| !held.contains(&run.info.spread.id))
            .collect();
        for some in lacking
            .chunks(RUNS_AT_ONCE)
            .take_while(|_| !stop.load(Ordering::Relaxed))
        {
            let copied = self.overlapping(some, |run| self.copy_to_mirror(run));
            if let Some(cause) = copied.into_iter().find_map(|result| result.err()) {
                return tracing::warn!(
                    "the index is read from the stores, as the state directory failed: {cause}"
                );
            }
        }
        self.survey_mirror(&runs);
    }
}
