//! What has recently been worked out about the past. The kernel asks again for each path that leads
//! through a moment.

use std::sync::Arc;

use annal_env::sync::Mutex;
use annal_rows::{BranchId, Database, Ino, Result, Seq, View};
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use crate::Lineages;
use crate::lineage::{Lineage, extend_lineage};

const REMOVALS_KEPT: usize = 1024;
/// A lineage that is too large for the cache is kept until it has not been used for this many
/// ticks.
const IDLE_TICKS: u32 = 3;

/// It ends with the count of rewrites, after which what was worked out earlier is never found
/// again.
type Key = (BranchId, Seq, Vec<u8>, u64);
/// With the moment up to which it was worked out.
type Traced = (Seq, Arc<Lineage>);

pub struct LineageCache {
    recent: Cache<Key, Traced, ByVersions>,
    /// Working it out again for each entry of a listing would take the square of its length.
    oversized: Mutex<Option<Oversized>>,
    /// For a folder and when it was deleted, the moment before the deletions that emptied it.
    removals: Cache<(BranchId, Ino, Seq, u64), Seq>,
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
        (256 + key.2.len() + size_of_val(&lineage.versions[..]) + size_of_val(&lineage.tenures[..]))
            as u64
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

    /// Call it at each tick.
    pub fn release_idle(&self) {
        self.oversized.lock().take_if(|oversized| {
            oversized.idle_ticks += 1;
            oversized.idle_ticks > IDLE_TICKS
        });
    }

    ///  A path's versions are only ever added to, so an old lineage can be
    /// `good_enough` to answer for the versions that it has.
    pub fn get(
        &self,
        db: &Database,
        view: &View,
        path: &[u8],
        good_enough: impl Fn(&Lineage) -> bool,
    ) -> Result<Arc<Lineage>> {
        let key = (view.branch(), view.until(), path.to_vec(), db.rewrites());
        let until = db.end_of(view);
        let mut extended = None;
        if let Some((traced, lineage)) = self.find(&key) {
            if traced == until || good_enough(&lineage) {
                return Ok(lineage);
            }
            // Behind the horizon, events may have been joined with ones that it has already
            // counted.
            if traced < until {
                extended = extend_lineage(&view.at(until), &lineage, path, traced)?
                    .filter(|_| traced >= db.catalog().kept.horizon);
            }
        }
        let lineage = extended.map_or_else(|| view.at(until).lineage(path), Ok)?;
        let traced = (until, lineage.clone());
        if ByVersions.weight(&key, &traced) < self.recent.capacity() / 4 {
            self.recent.insert(key, traced);
        } else {
            self.recent.remove(&key);
            *self.oversized.lock() = Some(Oversized {
                key,
                traced,
                idle_ticks: 0,
            });
        }
        Ok(lineage)
    }

    fn find(&self, key: &Key) -> Option<Traced> {
        self.recent.get(key).or_else(|| {
            let mut oversized = self.oversized.lock();
            let oversized = oversized
                .as_mut()
                .filter(|oversized| oversized.key == *key)?;
            oversized.idle_ticks = 0;
            Some(oversized.traced.clone())
        })
    }

    pub fn removal(
        &self,
        key: (BranchId, Ino, Seq, u64),
        work_out: impl FnOnce() -> Result<Seq>,
    ) -> Result<Seq> {
        self.removals.get_or_insert_with(&key, work_out)
    }
}
