//! Which inodes a branch has rows for, so that a read passes over the ancestors that have none.

use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use crate::{BranchId, Layer, MAIN, Result, RowKey, Seq, Tables};

/// A branch with more rows than this is always looked at.
const MAX_ROWS: usize = 1 << 16;
const BITS_PER_OWNER: usize = 32;

pub(crate) struct Footprints(Cache<BranchId, Footprint, ByBytes>);

#[derive(Clone)]
struct Footprint {
    /// It stands for the rows that were born up to this moment.
    until: Seq,
    bits: Option<Arc<[u64]>>,
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<BranchId, Footprint> for ByBytes {
    fn weight(&self, _: &BranchId, footprint: &Footprint) -> u64 {
        64 + footprint.bits.as_deref().map_or(0, size_of_val) as u64
    }
}

impl Default for Footprints {
    fn default() -> Self {
        Self(Cache::with_weighter(256, 4 << 20, ByBytes))
    }
}

fn bit(owner: u64, words: usize) -> (usize, u64) {
    let hash = (owner.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
    (hash / 64 % words, 1 << (hash % 64))
}

impl Tables {
    /// For a layer below the first, whose moment has been closed, and a key or the start of some.
    pub(crate) fn may_have(&self, layer: Layer, key: &[u8]) -> bool {
        let (Some(owner), true) = (
            key.get(RowKey::prefix_bytes(0)..)
                .and_then(<[u8]>::first_chunk),
            layer.branch != MAIN,
        ) else {
            return true;
        };
        let known = self
            .shared
            .footprints
            .0
            .get(&layer.branch)
            .filter(|known| known.until >= layer.until || known.bits.is_none());
        let footprint = known.unwrap_or_else(|| self.measure(layer));
        footprint.bits.is_none_or(|bits| {
            let (word, bit) = bit(u64::from_be_bytes(*owner), bits.len());
            bits[word] & bit != 0
        })
    }

    fn measure(&self, Layer { branch, until }: Layer) -> Footprint {
        let rows = self
            .sweep(&RowKey::of_branch(branch))
            .take(MAX_ROWS)
            .map(|row| row.map(|row| row.key.number_at(0)));
        let owners = rows
            .collect::<Result<Vec<u64>>>()
            .ok()
            .filter(|owners| owners.len() < MAX_ROWS);
        let bits = owners.map(|owners| {
            let mut bits = vec![0; 8 + owners.len() * BITS_PER_OWNER / 64];
            let words = bits.len();
            for (word, bit) in owners.into_iter().map(|owner| bit(owner, words)) {
                bits[word] |= bit;
            }
            bits.into()
        });
        let footprint = Footprint { until, bits };
        self.shared.footprints.0.insert(branch, footprint.clone());
        footprint
    }
}
