//! One ordered table.

use std::sync::Arc;

use annal_env::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use annal_env::sync::{Mutex, RwLock};
use annal_log::Result;
use bytes::Bytes;

use crate::block::{put_row, take_row};
use crate::filter;
use crate::memtable::Memtable;
use crate::run::{Level, Run};
use crate::scan::{Interleaved, Reach, Scan};
use crate::shelf::RunShelf;

/// Keys are not empty, and do not start with 40 bytes of 0xff.
pub struct Tree {
    pub(crate) shelf: Arc<RunShelf>,
    pub(crate) suffix_bytes: usize,
    version: RwLock<Arc<Version>>,
    /// The changes since the last cut, as the journal will hold them. Its lock orders writers.
    batch: Mutex<Vec<u8>>,
    batch_bytes: AtomicUsize,
    /// How many tombstones scans have stepped over since the tree was last compacted whole.
    pub(crate) wasted_steps: Arc<AtomicU64>,
}

const BATCH_BYTES_FORESEEN: usize = 256 << 10;

/// Later than every key.
pub(crate) const END: &[u8] = &[0xff; 40];

/// Where the rows are, newest first.
#[derive(Clone, Default)]
pub(crate) struct Version {
    pub active: Arc<Memtable>,
    /// Being written to a run.
    pub frozen: Option<Arc<Memtable>>,
    pub levels: Vec<Level>,
}

impl Version {
    /// The runs whose range covers `key`, newest first.
    fn covering<'a>(&'a self, key: &'a [u8]) -> impl Iterator<Item = &'a Arc<Run>> {
        let candidates = self.levels.iter().filter_map(move |level| {
            level.get(level.partition_point(|run| &run.info.last[..] < key))
        });
        candidates.filter(move |run| &run.info.first[..] <= key)
    }
}

impl Tree {
    pub(crate) fn new(shelf: Arc<RunShelf>, suffix_bytes: usize) -> Self {
        Self {
            shelf,
            suffix_bytes,
            version: RwLock::default(),
            batch: Mutex::default(),
            batch_bytes: 0.into(),
            wasted_steps: Arc::default(),
        }
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.get_within(key, Reach::Stores)
    }

    pub(crate) fn get_within(&self, key: &[u8], reach: Reach) -> Result<Option<Bytes>> {
        let version = self.version();
        if let Some(value) = version
            .active
            .get(key)
            .or_else(|| version.frozen.as_ref()?.get(key))
        {
            return Ok(value);
        }
        let hash = filter::hash(key, self.suffix_bytes);
        for run in version.covering(key) {
            let summary = self.shelf.summary(run, reach)?;
            if filter::may_hold(&summary.filter, hash)
                && let Some(frame) = summary.frame(summary.seek(key))
            {
                let block = self.shelf.block(run, frame, true, reach)?;
                if let Some((_, value)) = block
                    .row(block.seek(key))
                    .filter(|(found, _)| *found == key)
                {
                    return Ok(value.map(|value| block.share(value)));
                }
            }
        }
        Ok(None)
    }

    /// The rows from `from` whose keys start with its first `prefix_bytes`.
    pub fn scan_prefix(&self, from: &[u8], prefix_bytes: usize) -> Scan {
        self.scan_with(
            from,
            &crate::scan::after_prefix(&from[..prefix_bytes]),
            None,
            true,
            Reach::Stores,
        )
    }

    /// The rows from `from` whose keys differ from it only in the suffix. The filters rule out most
    /// runs.
    pub fn scan_family(&self, from: &[u8]) -> Scan {
        self.scan_family_within(from, Reach::Stores)
    }

    pub(crate) fn scan_family_within(&self, from: &[u8], reach: Reach) -> Scan {
        let to = crate::scan::after_prefix(&from[..from.len() - self.suffix_bytes]);
        self.scan_with(
            from,
            &to,
            Some(filter::hash(from, self.suffix_bytes)),
            true,
            reach,
        )
    }

    /// Like [`Self::scan_prefix`], for a long pass that should leave the cache as it is.
    pub fn sweep(&self, from: &[u8], prefix_bytes: usize) -> Scan {
        self.scan_with(
            from,
            &crate::scan::after_prefix(&from[..prefix_bytes]),
            None,
            false,
            Reach::Stores,
        )
    }

    pub(crate) fn scan_with(
        &self,
        from: &[u8],
        to: &[u8],
        hash: Option<u64>,
        remember: bool,
        reach: Reach,
    ) -> Scan {
        let version = self.version();
        let mut interleaved = Interleaved::new(self.shelf.clone(), from, to, hash, remember);
        interleaved.range.reach = reach;
        for memtable in [&version.active].into_iter().chain(&version.frozen) {
            interleaved.add_memtable(memtable.clone());
        }
        for level in version.levels.iter() {
            interleaved.add_level(level);
        }
        Scan::new(interleaved, self.wasted_steps.clone())
    }

    /// Sets or deletes a row. It is durable once the batch that holds it is.
    pub fn put(&self, key: &[u8], value: Option<Bytes>) {
        let mut batch = self.batch.lock();
        put_row(&mut batch, key, value.as_deref());
        self.batch_bytes.store(batch.len(), Ordering::Relaxed);
        self.apply(key, value);
    }

    /// Applies a batch from the journal.
    pub fn replay(&self, mut batch: &[u8]) -> Result<()> {
        while !batch.is_empty() {
            let (key, value) = take_row(&mut batch)?;
            self.apply(key, value.map(Bytes::copy_from_slice));
        }
        Ok(())
    }

    fn apply(&self, key: &[u8], value: Option<Bytes>) {
        let version = self.version.read();
        // A row that came and went since the last checkpoint needs no tombstone for scans to step
        // over.
        let shadows = || {
            let hash = filter::hash(key, self.suffix_bytes);
            version
                .frozen
                .as_ref()
                .is_some_and(|frozen| frozen.get(key).is_some())
                || version
                    .covering(key)
                    .any(|run| self.shelf.may_hold(run, hash))
        };
        if value.is_some() || shadows() {
            version.active.insert(key, value)
        } else {
            version.active.erase(key)
        }
    }

    /// Takes the changes since the last cut. With `freeze`, every row so far is set aside for the
    /// next checkpoint.
    pub fn cut(&self, freeze: bool) -> Vec<u8> {
        let mut batch = self.batch.lock();
        if freeze {
            self.change(|version| {
                let earlier = version.frozen.replace(std::mem::take(&mut version.active));
                assert!(earlier.is_none(), "one checkpoint at a time");
            });
        }
        self.batch_bytes.store(0, Ordering::Relaxed);
        // The next is likely to be as long, and would be copied as it grows.
        let next = Vec::with_capacity(batch.len().min(BATCH_BYTES_FORESEEN));
        std::mem::replace(&mut batch, next)
    }

    pub fn uncut_bytes(&self) -> usize {
        self.batch_bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn fresh_bytes(&self) -> usize {
        self.version.read().active.bytes() + self.uncut_bytes()
    }

    pub(crate) fn version(&self) -> Arc<Version> {
        self.version.read().clone()
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut Version)) {
        change(Arc::make_mut(&mut self.version.write()));
    }
}
