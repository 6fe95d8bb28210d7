//! The rows that no run holds yet.

use std::collections::BTreeMap;
use std::ops::Bound;

use annal_env::sync::RwLock;
use annal_env::sync::atomic::{AtomicUsize, Ordering};
use bytes::Bytes;

use crate::Key;

/// A key, and its value unless it was deleted.
pub(crate) type Entry = (Key, Option<Bytes>);

#[derive(Default)]
pub(crate) struct Memtable {
    rows: RwLock<BTreeMap<Sorted, Option<Bytes>>>,
    bytes: AtomicUsize,
}

/// A key that is quick to compare. Every writer waits while a row is put in place, and most of that
/// is comparing.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Sorted {
    /// Its first bytes, padded with zeros, which mostly decide.
    start: [u64; 2],
    key: Key,
}

impl Sorted {
    fn new(key: &[u8]) -> Self {
        let mut start = [0; 16];
        let known = key.len().min(start.len());
        start[..known].copy_from_slice(&key[..known]);
        let start = u128::from_be_bytes(start);
        Self {
            start: [(start >> 64) as u64, start as u64],
            key: Key::from_slice(key),
        }
    }
}

/// What a row costs, with a tree node that is two thirds full and the allocator's rounding.
fn weight(key: &[u8], value: &Option<Bytes>) -> usize {
    let spilled = if key.len() > Key::new().inline_size() {
        key.len()
    } else {
        0
    };
    size_of::<(Sorted, Option<Bytes>)>() * 2
        + spilled
        + value.as_ref().map_or(0, |value| value.len() + 32)
}

impl Memtable {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        self.rows.read().is_empty()
    }

    pub fn get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.rows.read().get(&Sorted::new(key)).cloned()
    }

    pub fn insert(&self, key: &[u8], value: Option<Bytes>) {
        self.bytes.fetch_add(weight(key, &value), Ordering::Relaxed);
        if let Some(old) = self.rows.write().insert(Sorted::new(key), value) {
            self.bytes.fetch_sub(weight(key, &old), Ordering::Relaxed);
        }
    }

    /// Leaves no tombstone.
    pub fn erase(&self, key: &[u8]) {
        if let Some(old) = self.rows.write().remove(&Sorted::new(key)) {
            self.bytes.fetch_sub(weight(key, &old), Ordering::Relaxed);
        }
    }

    /// Up to `limit` entries from `from` that are before `to`, last first.
    pub fn batch(&self, from: Bound<&[u8]>, to: &[u8], limit: usize) -> Vec<Entry> {
        let rows = self.rows.read();
        let within = rows
            .range((from.map(Sorted::new), Bound::Unbounded))
            .take(limit)
            .take_while(|(sorted, _)| &sorted.key[..] < to);
        let mut batch: Vec<Entry> = within
            .map(|(sorted, value)| (Key::from_slice(&sorted.key), value.clone()))
            .collect();
        batch.reverse();
        batch
    }
}
