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
    rows: RwLock<BTreeMap<Key, Option<Bytes>>>,
    bytes: AtomicUsize,
}

/// What a row costs, with a tree node that is two thirds full and the allocator's rounding.
fn weight(key: &[u8], value: &Option<Bytes>) -> usize {
    let spilled = if key.len() > Key::new().inline_size() {
        key.len()
    } else {
        0
    };
    size_of::<Entry>() * 2 + spilled + value.as_ref().map_or(0, |value| value.len() + 32)
}

impl Memtable {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        self.rows.read().is_empty()
    }

    pub fn get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.rows.read().get(key).cloned()
    }

    pub fn insert(&self, key: &[u8], value: Option<Bytes>) {
        self.bytes.fetch_add(weight(key, &value), Ordering::Relaxed);
        if let Some(old) = self.rows.write().insert(Key::from_slice(key), value) {
            self.bytes.fetch_sub(weight(key, &old), Ordering::Relaxed);
        }
    }

    /// Leaves no tombstone.
    pub fn erase(&self, key: &[u8]) {
        if let Some(old) = self.rows.write().remove(key) {
            self.bytes.fetch_sub(weight(key, &old), Ordering::Relaxed);
        }
    }

    /// Up to `limit` entries from `from` that are before `to`, last first.
    pub fn batch(&self, from: Bound<&[u8]>, to: &[u8], limit: usize) -> Vec<Entry> {
        let rows = self.rows.read();
        let within = rows
            .range::<[u8], _>((from, Bound::Unbounded))
            .take(limit)
            .take_while(|(key, _)| &key[..] < to);
        let mut batch: Vec<Entry> = within
            .map(|(key, value)| (Key::from_slice(key), value.clone()))
            .collect();
        batch.reverse();
        batch
    }
}
