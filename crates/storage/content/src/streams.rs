//! The bytes of each stream that have not been chunked yet.
//!
//! Streams are spread over several locks, so that copying bytes into one seldom holds up a reader
//! of another.

use std::collections::BTreeMap;
use std::sync::Arc;

use annal_env::sync::{Mutex, MutexGuard};

use crate::chunker::{Job, Piece};
use crate::{Effort, StreamId};

const SHARDS: usize = 16;

#[derive(Default)]
pub(crate) struct Streams([Mutex<Shard>; SHARDS]);

/// Its lock comes before the intake's.
#[derive(Default)]
pub(crate) struct Shard {
    pub open: BTreeMap<StreamId, Tail>,
    /// Each piece with the number of unfinished jobs that use it. Until that is 0, reads are served
    /// from here.
    pieces: BTreeMap<(StreamId, u64), (Arc<Piece>, u8)>,
}

pub(crate) struct Tail {
    effort: Effort,
    offset: u64,
    pub bytes: Vec<u8>,
    pub jumps: usize,
    pub previous: Option<Arc<Piece>>,
}

impl Tail {
    pub fn new(effort: Effort) -> Self {
        Self {
            effort,
            offset: 0,
            bytes: Vec::new(),
            jumps: 0,
            previous: None,
        }
    }

    pub fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

impl Streams {
    pub fn of(&self, stream: StreamId) -> MutexGuard<'_, Shard> {
        self.0[stream.number as usize % SHARDS].lock()
    }

    /// Locks one at a time.
    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.0.iter().map(Mutex::lock)
    }

    /// Copies what is still here of the stream from `offset`, and returns how much that is.
    pub fn read(&self, stream: StreamId, offset: u64, out: &mut [u8]) -> usize {
        let shard = self.of(stream);
        let (start, bytes) = match shard.open.get(&stream) {
            Some(tail) if tail.offset <= offset => (tail.offset, &tail.bytes),
            _ => match shard
                .pieces
                .range((stream, 0)..=(stream, offset))
                .next_back()
            {
                Some((_, (piece, _))) => (piece.offset, &piece.bytes),
                None => return 0,
            },
        };
        let held = bytes.get((offset - start) as usize..).unwrap_or_default();
        let size = held.len().min(out.len());
        out[..size].copy_from_slice(&held[..size]);
        size
    }
}

impl Shard {
    pub fn tail(&mut self, stream: StreamId) -> &mut Tail {
        self.open.get_mut(&stream).expect("the stream is open")
    }

    /// Makes a job of a stream's tail, unless there is nothing to cut. With `last`, a chunk ends
    /// where the tail does.
    pub fn take_job(&mut self, stream: StreamId, last: bool) -> Option<Job> {
        let tail = self.tail(stream);
        if tail.bytes.is_empty() && tail.previous.is_none() {
            return None;
        }
        let bytes = std::mem::take(&mut tail.bytes);
        let piece = Arc::new(Piece {
            stream,
            effort: tail.effort,
            offset: tail.offset,
            bytes,
            jumps: std::mem::take(&mut tail.jumps),
            chunked_to: Default::default(),
        });
        tail.offset += piece.bytes.len() as u64;
        let previous = std::mem::replace(&mut tail.previous, (!last).then(|| piece.clone()));
        if !piece.bytes.is_empty() {
            // The next job starts with what this one leaves uncut.
            let users = if last { 1 } else { 2 };
            self.pieces
                .insert((stream, piece.offset), (piece.clone(), users));
        }
        Some(Job {
            piece,
            previous,
            last,
        })
    }

    /// For when a job is done with a piece. Returns whether that was the last, so that its bytes
    /// are no longer held.
    pub fn release(&mut self, piece: &Piece) -> bool {
        if piece.bytes.is_empty() {
            return false;
        }
        let key = (piece.stream, piece.offset);
        let (_, users) = self
            .pieces
            .get_mut(&key)
            .expect("a piece stays until its jobs have ended");
        *users -= 1;
        *users == 0 && self.pieces.remove(&key).is_some()
    }
}
