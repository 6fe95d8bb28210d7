//! Chunks that were fetched before anyone asked for them.
//!
//! They are kept apart from the cache, first in and first out, so that a long scan pushes out
//! nothing else.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use annal_env::sync::Mutex;
use annal_env::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use annal_log::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::rows::{ChunkName, ChunkRef};
use crate::{Content, StreamId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadaheadCounts {
    pub fetched_bytes: u64,
    /// Of those, the bytes of chunks that no read has touched, so far or at all.
    pub wasted_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Ahead {
    /// Spares reads the lock while nothing has been fetched.
    is_used: AtomicBool,
    hits: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with whether it has been read.
    chunks: HashMap<ChunkName, (Bytes, bool)>,
    order: VecDeque<ChunkName>,
    bytes: usize,
    counts: ReadaheadCounts,
}

impl Ahead {
    pub fn get(&self, name: &ChunkName) -> Option<Bytes> {
        let state = &mut *self
            .is_used
            .load(Ordering::Relaxed)
            .then(|| self.state.lock())?;
        let (chunk, was_read) = state.chunks.get_mut(name)?;
        if !std::mem::replace(was_read, true) {
            state.counts.wasted_bytes -= chunk.len() as u64;
        }
        self.hits.fetch_add(1, Ordering::Relaxed);
        Some(chunk.clone())
    }

    fn insert(&self, name: ChunkName, chunk: Bytes, budget_bytes: usize) {
        let mut state = self.state.lock();
        let bytes = chunk.len();
        self.is_used.store(true, Ordering::Relaxed);
        state.counts.fetched_bytes += bytes as u64;
        state.counts.wasted_bytes += bytes as u64;
        if state.chunks.insert(name, (chunk, false)).is_none() {
            state.order.push_back(name);
            state.bytes += weight(bytes);
        }
        while state.bytes > budget_bytes
            && let Some(oldest) = state.order.pop_front()
        {
            state.bytes -= state
                .chunks
                .remove(&oldest)
                .map_or(0, |(chunk, _)| weight(chunk.len()));
        }
    }

    pub fn clear(&self) {
        let mut state = self.state.lock();
        *state = State {
            counts: state.counts,
            ..State::default()
        };
    }
}

fn weight(bytes: usize) -> usize {
    bytes + 160
}

impl Content {
    /// Reads the chunks of a range into memory.
    pub fn fetch_ahead(&self, stream: StreamId, mut range: Range<u64>) -> Result<()> {
        while !range.is_empty() && self.streams.read(stream, range.start, &mut [0]) == 0 {
            range.start = self.visit_row(stream, range.clone(), |chunk: ChunkRef, _| {
                if !self
                    .caches
                    .ahead
                    .state
                    .lock()
                    .chunks
                    .contains_key(&chunk.name)
                {
                    let mut plain = vec![0; chunk.bytes as usize];
                    self.read_chunk(chunk, 0, &mut plain)?;
                    self.caches
                        .ahead
                        .insert(chunk.name, plain.into(), self.budget.cache_bytes);
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Rises whenever a read finds a chunk fetched.
    pub fn readahead_hits(&self) -> u64 {
        self.caches.ahead.hits.load(Ordering::Relaxed)
    }

    pub fn readahead_counts(&self) -> ReadaheadCounts {
        self.caches.ahead.state.lock().counts
    }
}
