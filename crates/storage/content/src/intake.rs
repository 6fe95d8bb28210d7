//! Taking bytes in: the queue of jobs that chunk them, and the bound on the memory that they hold.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use annal_env::sync::MutexGuard;
use annal_log::Result;

use crate::chunker::{Job, PIECE_BYTES};
use crate::pace::{BULK_BYTES, Pace};
use crate::streams::Tail;
use crate::{Content, Effort, StreamId};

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
        if stream > self.newest {
            0
        } else {
            self.open.get(&stream).copied().unwrap_or(u64::MAX)
        }
    }
}

pub(crate) struct Intake {
    queue: VecDeque<Job>,
    queued_bytes: usize,
    /// Jobs are numbered in the order that they start.
    started: u64,
    running: BTreeSet<u64>,
    running_bytes: usize,
    workers: usize,
    /// In tails and pieces.
    held_bytes: usize,
    /// In packs that are full and not yet in the stores.
    pub closed_bytes: usize,
    /// Why the last pack could not be written.
    pub failure: Option<annal_log::Error>,
    /// How many packs have a worker that stores them.
    pub sending: usize,
    pub pace: Pace,
}

impl Intake {
    pub fn new(pace: Pace) -> Self {
        Self {
            queue: VecDeque::new(),
            queued_bytes: 0,
            started: 0,
            running: BTreeSet::new(),
            running_bytes: 0,
            workers: 0,
            held_bytes: 0,
            closed_bytes: 0,
            failure: None,
            sending: 0,
            pace,
        }
    }

    /// Whether a write of this size should wait for the stores to catch up.
    fn is_ahead(&self, write_bytes: usize) -> bool {
        let backlog_bytes = self.queued_bytes + self.running_bytes + self.closed_bytes;
        // A closed pack without a worker waits for the next flush, which may be far off.
        let is_moving = self.sending > 0 || !self.running.is_empty() || !self.queue.is_empty();
        // While the stores fail, changes are kept for as long as there is memory.
        is_moving && self.failure.is_none() && backlog_bytes > self.pace.backlog_bytes(write_bytes)
    }

    /// Call it with the stream's shard locked, so that its jobs are queued in order.
    fn submit(&mut self, job: Job) {
        if !job.piece.bytes.is_empty() {
            self.held_bytes += JOB_BYTES;
        }
        self.queued_bytes += job.piece.bytes.len() + JOB_BYTES;
        self.queue.push_back(job);
    }
}

impl Content {
    pub fn begin_stream(&self) -> StreamId {
        self.begin_stream_with(Effort::Quick)
    }

    pub fn begin_stream_with(&self, effort: Effort) -> StreamId {
        // A frontier must not come between a stream's getting its number and its being open.
        let mut count = self.stream_count.lock();
        *count += 1;
        let stream = StreamId {
            epoch: self.log.epoch(),
            number: *count,
        };
        self.streams
            .of(stream)
            .open
            .insert(stream, Tail::new(effort));
        stream
    }

    /// Adds to an open stream and returns the offset in it. Never waits: call
    /// [`Self::wait_for_room`] first.
    pub fn append(self: &Arc<Self>, stream: StreamId, mut bytes: &[u8]) -> u64 {
        let mut shard = self.streams.of(stream);
        let start = shard.tail(stream).end();
        let mut needs_worker = false;
        while !bytes.is_empty() {
            let tail = shard.tail(stream);
            let room = PIECE_BYTES - tail.bytes.len();
            let part = bytes
                .split_off(..bytes.len().min(room))
                .expect("it was limited");
            let before = tail.bytes.capacity();
            let is_long = tail.previous.is_some()
                || (before > 0 && tail.bytes.len() + part.len() > PIECE_BYTES / 8);
            if is_long && before < PIECE_BYTES {
                let short = std::mem::replace(&mut tail.bytes, self.spare_pieces.take());
                tail.bytes.extend_from_slice(&short);
            }
            tail.bytes.extend_from_slice(part);
            let grown = tail.bytes.capacity() - before;
            let job = if part.len() == room {
                shard.take_job(stream, false)
            } else {
                None
            };
            if grown > 0 || job.is_some() {
                let mut intake = self.intake.lock();
                intake.held_bytes += grown;
                if let Some(job) = job {
                    intake.submit(job);
                    needs_worker = true;
                }
            }
        }
        drop(shard);
        if needs_worker {
            self.wake_worker(self.intake.lock());
        }
        start
    }

    /// Says that the next bytes of an open stream do not follow the last ones in their file.
    pub fn note_jump(&self, stream: StreamId) {
        self.streams.of(stream).tail(stream).jumps += 1;
    }

    pub fn end_stream(self: &Arc<Self>, stream: StreamId) {
        let mut shard = self.streams.of(stream);
        let job = shard.take_job(stream, true);
        let tail = shard.open.remove(&stream).expect("the stream is open");
        let mut intake = self.intake.lock();
        intake.held_bytes -= tail.bytes.capacity();
        if let Some(job) = job {
            intake.submit(job);
        }
        drop(shard);
        self.wake_worker(intake);
    }

    /// How many bytes an open stream has.
    pub fn stream_end(&self, stream: StreamId) -> u64 {
        self.streams.of(stream).tail(stream).end()
    }

    /// `settled` says for some streams up to where they have all the rows that they will get. Any
    /// other open stream may be referred to later from its start.
    pub fn frontier(&self, settled: &BTreeMap<StreamId, u64>) -> Frontier {
        let newest = StreamId {
            epoch: self.log.epoch(),
            number: *self.stream_count.lock(),
        };
        let mut open = BTreeMap::new();
        for shard in self.streams.each() {
            for stream in shard.open.keys() {
                open.insert(*stream, settled.get(stream).copied().unwrap_or(0));
            }
        }
        Frontier { newest, open }
    }

    /// Ends a chunk at the present end of every open stream.
    pub fn ticket(&self) -> Ticket {
        for mut shard in self.streams.each() {
            for stream in shard.open.keys().copied().collect::<Vec<_>>() {
                if let Some(job) = shard.take_job(stream, true) {
                    self.intake.lock().submit(job);
                }
            }
        }
        let intake = self.intake.lock();
        Ticket(intake.started + intake.queue.len() as u64)
    }

    /// Does now, for a stream with few new bytes, what the next flush would. It may have ended.
    pub fn pack_short_tail(self: &Arc<Self>, stream: StreamId) {
        let mut shard = self.streams.of(stream);
        let is_short = |tail: &Tail| tail.previous.is_none() && tail.bytes.len() < BULK_BYTES;
        if !shard.open.get(&stream).is_some_and(is_short) {
            return;
        }
        let mut intake = self.intake.lock();
        if intake.queue.is_empty()
            && let Some(job) = shard.take_job(stream, true)
        {
            intake.submit(job);
            drop(shard);
            self.run_next(&mut intake);
        }
    }

    /// Returns once all that the ticket stands for is in packs. The caller helps, which is quicker
    /// than a wake-up.
    pub(crate) fn redeem(self: &Arc<Self>, Ticket(ticket): Ticket) {
        let mut intake = self.intake.lock();
        while intake.started < ticket {
            self.run_next(&mut intake);
        }
        self.progress.wait_while(&mut intake, |intake| {
            intake.running.first().is_some_and(|job| *job < ticket)
        });
    }

    /// The bytes that have been appended and are not yet in a pack in the stores, apart from the
    /// open pack.
    pub fn writing_bytes(&self) -> usize {
        let intake = self.intake.lock();
        intake.held_bytes + intake.closed_bytes
    }

    fn is_congested(&self, intake: &Intake) -> bool {
        // Bytes that wait for a worker only grow cold, whereas packs that wait for a store keep it
        // busy.
        intake.held_bytes > self.budget.writing_bytes / 4
            || intake.held_bytes + intake.closed_bytes > self.budget.writing_bytes
    }

    /// Waits until memory has room for a write, and the stores are not far behind. Fails if there
    /// is no room because the stores are failing.
    pub fn wait_for_room(self: &Arc<Self>, write_bytes: usize) -> Result<()> {
        let mut intake = self.intake.lock();
        intake.pace.note_write(write_bytes, self.log.env());
        while self.is_congested(&intake) || intake.is_ahead(write_bytes) {
            // More jobs than cores would only take memory.
            if !intake.queue.is_empty() && intake.running.len() <= self.max_workers {
                self.run_next(&mut intake);
            } else if let Some(failure) = &intake.failure {
                return Err(failure.clone());
            } else if intake.running.is_empty() && intake.held_bytes > self.budget.writing_bytes / 4
            {
                MutexGuard::unlocked(&mut intake, || self.ticket());
            } else {
                self.progress.wait(&mut intake);
            }
        }
        Ok(())
    }

    /// Runs a sync that a program waits for. A copy that goes on meanwhile is held closer to the
    /// stores.
    pub fn for_a_program<T>(&self, sync: impl FnOnce() -> T) -> T {
        self.intake.lock().pace.syncing += 1;
        let result = sync();
        self.intake.lock().pace.syncing -= 1;
        result
    }

    fn wake_worker(self: &Arc<Self>, mut intake: MutexGuard<Intake>) {
        if intake.queued_bytes < WAKE_BYTES * (1 + 4 * intake.workers)
            || intake.workers >= self.max_workers
        {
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
        let job = intake.queue.pop_front().expect("a job is queued");
        let number = intake.started;
        intake.started += 1;
        intake.queued_bytes -= job.piece.bytes.len() + JOB_BYTES;
        intake.running.insert(number);
        let job_bytes = job.piece.bytes.len();
        intake.running_bytes += job_bytes;
        let freed_bytes = MutexGuard::unlocked(intake, || {
            self.run(&job);
            let mut freed_bytes = 0;
            for piece in [job.piece].into_iter().chain(job.previous) {
                if self.streams.of(piece.stream).release(&piece) {
                    freed_bytes += piece.bytes.capacity() + JOB_BYTES;
                }
                if let Some(piece) = Arc::into_inner(piece) {
                    self.spare_pieces.give(piece.bytes);
                }
            }
            freed_bytes
        });
        intake.held_bytes -= freed_bytes;
        intake.running.remove(&number);
        intake.running_bytes -= job_bytes;
        self.progress.notify_all();
    }
}
