//! What has recently been worked out about the past. The kernel asks again for each path that leads through a moment.

use std::sync::Arc;

use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::Lineage;
use crate::Result;
use crate::rows::{BranchId, Ino, Seq, View};

const REMOVALS_KEPT: usize = 1024;
/// A lineage that is too large for the cache is kept until it has not been used for this many ticks.
const IDLE_TICKS: u32 = 3;

type Key = (BranchId, Seq, Vec<u8>);
/// With the moment up to which it was worked out.
type Traced = (Seq, Arc<Lineage>);

pub(crate) struct LineageCache {
    recent: Cache<Key, Traced, ByVersions>,
    /// Working it out again for each entry of a listing would take the square of its length.
    oversized: Mutex<Option<Oversized>>,
    /// For a folder and when it was deleted, the moment before the deletions that emptied it.
    removals: Cache<(BranchId, Ino, Seq), Seq>,
}

struct Oversized {
    key: Key,
    traced: Traced,
    idle_ticks: u32,
}

#[derive(Clone)]
struct ByVersions;

impl Weighter<Key, Traced> for ByVersions {
    fn weight(&self, key: &Key, (_, lineage): &Traced) -> u64 {
        (256 + key.2.len() + size_of_val(&lineage.versions[..]) + size_of_val(&lineage.tenures[..])) as u64
    }
}

impl LineageCache {
    pub fn new(bytes: usize) -> Self {
        Self {
            recent: Cache::with_weighter(32, bytes as u64, ByVersions),
            oversized: Mutex::default(),
            removals: Cache::new(REMOVALS_KEPT),
        }
    }

    /// For when versions have been taken away.
    pub fn clear(&self) {
        self.recent.clear();
        self.removals.clear();
        *self.oversized.lock() = None;
    }

    /// Call it at each tick.
    pub fn release_idle(&self) {
        self.oversized.lock().take_if(|oversized| {
            oversized.idle_ticks += 1;
            oversized.idle_ticks > IDLE_TICKS
        });
    }

    /// `now` is the newest sealed moment. A path's versions are only ever added to, so an old lineage can be
    /// `good_enough` to answer for the versions that it has.
    pub fn get(
        &self,
        view: &View,
        path: &[u8],
        now: Seq,
        horizon: impl Fn() -> Seq,
        good_enough: impl Fn(&Lineage) -> bool,
    ) -> Result<Arc<Lineage>> {
        let key = (view.branch(), view.until(), path.to_vec());
        let until = view.until().min(now);
        let mut extended = None;
        if let Some((traced, lineage)) = self.find(&key) {
            if traced == until || good_enough(&lineage) {
                return Ok(lineage);
            }
            // Behind the horizon, events may have been joined with ones that it has already counted.
            if traced < until {
                extended = view.at(until).extend_lineage(&lineage, path, traced)?.filter(|_| traced >= horizon());
            }
        }
        let lineage = extended.map_or_else(|| view.at(until).lineage(path), Ok)?;
        let traced = (until, lineage.clone());
        if ByVersions.weight(&key, &traced) < self.recent.capacity() / 4 {
            self.recent.insert(key, traced);
        } else {
            self.recent.remove(&key);
            *self.oversized.lock() = Some(Oversized { key, traced, idle_ticks: 0 });
        }
        Ok(lineage)
    }

    fn find(&self, key: &Key) -> Option<Traced> {
        self.recent.get(key).or_else(|| {
            let mut oversized = self.oversized.lock();
            let oversized = oversized.as_mut().filter(|oversized| oversized.key == *key)?;
            oversized.idle_ticks = 0;
            Some(oversized.traced.clone())
        })
    }

    pub fn removal(&self, key: (BranchId, Ino, Seq), work_out: impl FnOnce() -> Result<Seq>) -> Result<Seq> {
        self.removals.get_or_insert_with(&key, work_out)
    }
}
