//! Bytes that have been written and not yet chunked, the queue of jobs, and the bound on both.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use annal_log::Result;
use parking_lot::MutexGuard;

use crate::chunker::{Job, PIECE_BYTES, Piece};
use crate::{Content, StreamId};

/// Waking a worker costs more than a small file does, so jobs gather first.
const WAKE_BYTES: usize = 1 << 20;
/// What a job costs beyond its bytes.
const JOB_BYTES: usize = 512;

/// Stands for all bytes that had been appended when it was given out.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

/// Parts the bytes that rows may refer to at one instant from those that only later rows can.
pub struct Frontier {
    newest: StreamId,
    open: BTreeMap<StreamId, u64>,
}

impl Frontier {
    /// The offset from which a stream is beyond it.
    pub(crate) fn of(&self, stream: StreamId) -> u64 {
        if stream > self.newest { 0 } else { self.open.get(&stream).copied().unwrap_or(u64::MAX) }
    }
}

#[derive(Default)]
pub(crate) struct Intake {
    stream_count: u64,
    open: BTreeMap<StreamId, Tail>,
    /// Each piece with the number of unfinished jobs that use it. Until that is 0, reads are served from here.
    pieces: BTreeMap<(StreamId, u64), (Arc<Piece>, u8)>,
    queue: VecDeque<Job>,
    queued_bytes: usize,
    /// Jobs are numbered in the order that they start.
    started: u64,
    running: BTreeSet<u64>,
    workers: usize,
    /// In tails and pieces.
    held_bytes: usize,
    /// In packs that are full and not yet in the stores.
    pub closed_bytes: usize,
    /// Why the last pack could not be written.
    pub failure: Option<annal_log::Error>,
}

#[derive(Default)]
struct Tail {
    offset: u64,
    bytes: Vec<u8>,
    previous: Option<Arc<Piece>>,
}

impl Intake {
    fn submit(&mut self, stream: StreamId, last: bool) {
        let tail = self.open.get_mut(&stream).expect("the stream is open");
        if tail.bytes.is_empty() && tail.previous.is_none() {
            return;
        }
        let piece = Arc::new(Piece {
            stream,
            offset: tail.offset,
            bytes: std::mem::take(&mut tail.bytes),
            cut_to: Default::default(),
        });
        tail.offset += piece.bytes.len() as u64;
        let previous = std::mem::replace(&mut tail.previous, (!last).then(|| piece.clone()));
        if !piece.bytes.is_empty() {
            self.pieces.insert((stream, piece.offset), (piece.clone(), if last { 1 } else { 2 }));
            self.held_bytes += JOB_BYTES;
        }
        self.queued_bytes += piece.bytes.len() + JOB_BYTES;
        self.queue.push_back(Job { piece, previous, last });
    }

    fn submit_all(&mut self) {
        for stream in self.open.keys().copied().collect::<Vec<_>>() {
            self.submit(stream, true);
        }
    }

    fn release(&mut self, piece: &Piece) {
        let key = (piece.stream, piece.offset);
        if let Some((_, users)) = self.pieces.get_mut(&key).filter(|_| !piece.bytes.is_empty()) {
            *users -= 1;
            if *users == 0 {
                self.pieces.remove(&key);
                self.held_bytes -= piece.bytes.capacity() + JOB_BYTES;
            }
        }
    }

    /// Copies what is still here of the stream from `offset`, and returns how much that is.
    pub fn read(&self, stream: StreamId, offset: u64, out: &mut [u8]) -> usize {
        let tail = self.open.get(&stream).filter(|tail| tail.offset <= offset).map(|tail| (tail.offset, &tail.bytes));
        let piece = || {
            self.pieces
                .range((stream, 0)..=(stream, offset))
                .next_back()
                .map(|(_, (piece, _))| (piece.offset, &piece.bytes))
        };
        let held =
            tail.or_else(piece).and_then(|(start, bytes)| bytes.get((offset - start) as usize..)).unwrap_or_default();
        let size = held.len().min(out.len());
        out[..size].copy_from_slice(&held[..size]);
        size
    }
}

impl Content {
    pub fn begin_stream(&self) -> StreamId {
        let mut intake = self.intake.lock();
        intake.stream_count += 1;
        let stream = StreamId { epoch: self.log.epoch(), number: intake.stream_count };
        intake.open.insert(stream, Tail::default());
        stream
    }

    /// Adds to an open stream and returns the offset in it. Never waits: call [`Self::wait_for_room`] first.
    pub fn append(self: &Arc<Self>, stream: StreamId, mut bytes: &[u8]) -> u64 {
        let mut intake = self.intake.lock();
        let mut start = None;
        loop {
            let tail = intake.open.get_mut(&stream).expect("the stream is open");
            start.get_or_insert(tail.offset + tail.bytes.len() as u64);
            let part = bytes.split_off(..bytes.len().min(PIECE_BYTES - tail.bytes.len())).expect("it was limited");
            let before = tail.bytes.capacity();
            let is_long = tail.previous.is_some() || (before > 0 && tail.bytes.len() + part.len() > PIECE_BYTES / 8);
            if is_long && before < PIECE_BYTES {
                let short = std::mem::replace(&mut tail.bytes, self.spare_pieces.take());
                tail.bytes.extend_from_slice(&short);
            }
            tail.bytes.extend_from_slice(part);
            let (grown, full) = (tail.bytes.capacity() - before, tail.bytes.len() == PIECE_BYTES);
            intake.held_bytes += grown;
            if full {
                intake.submit(stream, false);
            }
            if bytes.is_empty() {
                self.wake_worker(intake);
                return start.expect("it was set");
            }
        }
    }

    pub fn end_stream(self: &Arc<Self>, stream: StreamId) {
        let mut intake = self.intake.lock();
        intake.submit(stream, true);
        let tail = intake.open.remove(&stream).expect("the stream is open");
        intake.held_bytes -= tail.bytes.capacity();
        self.wake_worker(intake);
    }

    /// Whatever is appended to a stream that `is_current` is given its rows at once. Any other open stream may be
    /// referred to later from its start.
    pub fn frontier(&self, is_current: impl Fn(StreamId) -> bool) -> Frontier {
        let intake = self.intake.lock();
        let end = |(stream, tail): (&StreamId, &Tail)| {
            (*stream, if is_current(*stream) { tail.offset + tail.bytes.len() as u64 } else { 0 })
        };
        Frontier {
            newest: StreamId { epoch: self.log.epoch(), number: intake.stream_count },
            open: intake.open.iter().map(end).collect(),
        }
    }

    /// Ends a chunk at the present end of every open stream.
    pub fn ticket(&self) -> Ticket {
        let mut intake = self.intake.lock();
        intake.submit_all();
        Ticket(intake.started + intake.queue.len() as u64)
    }

    /// Returns once all that the ticket stands for is in packs. The caller helps, which is quicker than a wake-up.
    pub(crate) fn redeem(self: &Arc<Self>, Ticket(ticket): Ticket) {
        let mut intake = self.intake.lock();
        while intake.started < ticket {
            self.run_next(&mut intake);
        }
        self.progress.wait_while(&mut intake, |intake| intake.running.first().is_some_and(|job| *job < ticket));
    }

    /// The bytes that have been appended and are not yet in a pack in the stores, apart from the open pack.
    pub fn writing_bytes(&self) -> usize {
        let intake = self.intake.lock();
        intake.held_bytes + intake.closed_bytes
    }

    fn is_congested(&self, intake: &Intake) -> bool {
        // Bytes that wait for a worker only grow cold, whereas packs that wait for a store keep it busy.
        intake.held_bytes > self.budget.writing_bytes / 4
            || intake.held_bytes + intake.closed_bytes > self.budget.writing_bytes
    }

    /// Waits until the budget has room. Fails if it has none because the stores are failing.
    pub fn wait_for_room(self: &Arc<Self>) -> Result<()> {
        let mut intake = self.intake.lock();
        while self.is_congested(&intake) {
            if !intake.queue.is_empty() {
                self.run_next(&mut intake);
            } else if let Some(failure) = &intake.failure {
                return Err(failure.clone());
            } else if intake.running.is_empty() && intake.held_bytes > self.budget.writing_bytes / 4 {
                intake.submit_all();
            } else {
                self.progress.wait(&mut intake);
            }
        }
        Ok(())
    }

    fn wake_worker(self: &Arc<Self>, mut intake: MutexGuard<Intake>) {
        if intake.queued_bytes < WAKE_BYTES * (1 + 4 * intake.workers) || intake.workers >= self.max_workers {
            return;
        }
        intake.workers += 1;
        drop(intake);
        let content = self.clone();
        self.log.env().spawn(move || {
            let mut intake = content.intake.lock();
            while !intake.queue.is_empty() {
                content.run_next(&mut intake);
            }
            intake.workers -= 1;
        });
    }

    fn run_next(self: &Arc<Self>, intake: &mut MutexGuard<Intake>) {
        let (job, number) = (intake.queue.pop_front().expect("a job is queued"), intake.started);
        intake.started += 1;
        intake.queued_bytes -= job.piece.bytes.len() + JOB_BYTES;
        intake.running.insert(number);
        MutexGuard::unlocked(intake, || self.run(&job));
        intake.running.remove(&number);
        for piece in [job.piece].into_iter().chain(job.previous) {
            intake.release(&piece);
            Arc::into_inner(piece).into_iter().for_each(|piece| self.spare_pieces.give(piece.bytes));
        }
        self.progress.notify_all();
    }
}
