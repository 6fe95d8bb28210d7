//! Searching many sources on several threads, with the results in order.
//!
//! A thread reads the next block of the earliest source that has one to give, or else opens the
//! next source, and then scans what it has read while that is still in its cache. Whoever finishes
//! the block that is due reports it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::blocks::{BLOCK_BYTES, Block, Blocks};
use crate::report::{Reporter, Scanned};
use crate::{Event, Matcher};

/// For each thread, how many blocks may wait for an earlier one.
const BLOCKS_AHEAD: usize = 16;
/// The same for sources. Most have nothing to report, and then hold no block.
const SOURCES_AHEAD: usize = 256;

/// Work usually comes sooner than a thread could sleep and wake.
const TURNS_BEFORE_SLEEP: u32 = 200;

pub type Flow = ControlFlow<Stop>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Source,
    All,
}

pub enum Source<'a> {
    /// A regular file that is at its start, and its size.
    File(File, u64),
    Reader(Box<dyn Read + Send + 'a>),
    /// A pipe or the like, whose records are wanted as they come. It is not read ahead.
    Live(Box<dyn Read + Send + 'a>),
}

#[derive(Clone, Copy)]
pub struct Search<'a> {
    pub matcher: &'a Matcher,
    /// Selects the records that do not match.
    pub inverts: bool,
    /// How many records of context to report.
    pub before: usize,
    pub after: usize,
    /// How many records to select in one source.
    pub most: u64,
    pub counts_lines: bool,
    /// Takes a zero byte for a character like any other.
    pub is_text: bool,
    pub max_record_bytes: usize,
    pub threads: usize,
    /// Once this is set, the search ends soon and may report anything.
    pub abandoned: Option<&'a AtomicBool>,
}

/// A source that has been opened and not yet reported in full.
struct Job<'a, T> {
    number: usize,
    input: Arc<T>,
    /// `None` while it is being read, and at its end.
    blocks: Option<Blocks<'a>>,
    /// A place for each block that has been begun and not reported.
    results: VecDeque<Option<io::Result<Scanned>>>,
    reported: usize,
    /// How many of those count towards what may wait. The last of a source does not, if it has given
    /// back its buffer.
    blocks_held: usize,
}

struct Shared<'a, T, I, S> {
    /// Each is taken out by the thread that is using it.
    inputs: Option<I>,
    sink: Option<(S, Reporter)>,
    jobs: VecDeque<Job<'a, T>>,
    opened: usize,
    /// Sources before this number are done with.
    due: usize,
    /// The sum of the jobs' `blocks_held`.
    blocks_held: usize,
    has_all: bool,
    is_stopped: bool,
    /// Those that are not in use, the warmest last.
    buffers: Vec<Vec<u8>>,
}

struct Pool<'a, T, I, S, O> {
    search: Search<'a>,
    shared: Mutex<Shared<'a, T, I, S>>,
    changed: Condvar,
    open: O,
}

impl<'a> Search<'a> {
    pub fn new(matcher: &'a Matcher) -> Self {
        let threads = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(8);
        Self {
            matcher,
            inverts: false,
            before: 0,
            after: 0,
            most: u64::MAX,
            counts_lines: false,
            is_text: false,
            max_record_bytes: 1 << 30,
            abandoned: None,
            threads,
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned
            .is_some_and(|abandoned| abandoned.load(Ordering::Relaxed))
    }

    pub fn run<T: Send + Sync>(
        self,
        inputs: impl Iterator<Item = T> + Send,
        open: impl Fn(&T) -> io::Result<Source<'a>> + Sync,
        sink: impl FnMut(&T, Event) -> Flow + Send,
    ) {
        let shared = Shared {
            inputs: Some(inputs),
            sink: Some((sink, Reporter::default())),
            jobs: VecDeque::new(),
            opened: 0,
            due: 0,
            blocks_held: 0,
            has_all: false,
            is_stopped: false,
            buffers: Vec::new(),
        };
        let pool = Pool {
            search: self,
            shared: Mutex::new(shared),
            changed: Condvar::new(),
            open,
        };
        std::thread::scope(|scope| {
            for _ in 1..self.threads {
                let _ = std::thread::Builder::new().spawn_scoped(scope, || pool.work());
            }
            pool.work();
        });
    }
}

impl<'a, T, I, S> Shared<'a, T, I, S> {
    fn job(&mut self, number: usize) -> Option<&mut Job<'a, T>> {
        self.jobs.get_mut(number.checked_sub(self.due)?)
    }

    fn keep(&mut self, buffer: Vec<u8>) {
        if (1..=2 * BLOCK_BYTES).contains(&buffer.len()) {
            self.buffers.push(buffer);
        }
    }
}

impl<'a, T, I, S, O> Pool<'a, T, I, S, O>
where
    I: Iterator<Item = T>,
    S: FnMut(&T, Event) -> Flow,
    O: Fn(&T) -> io::Result<Source<'a>>,
{
    fn work(&self) {
        let shared = &mut self.shared.lock();
        let mut idle_turns = 0;
        while !(shared.is_stopped
            || self.search.is_abandoned()
            || shared.has_all && shared.jobs.is_empty())
        {
            if self.report(shared) || self.read_on(shared) || self.open_next(shared) {
                self.changed.notify_all();
                idle_turns = 0;
            } else if idle_turns < TURNS_BEFORE_SLEEP {
                idle_turns += 1;
                MutexGuard::unlocked(shared, std::thread::yield_now);
            } else {
                self.changed.wait(shared);
            }
        }
    }

    fn has_room(&self, shared: &Shared<'a, T, I, S>) -> bool {
        shared.blocks_held < BLOCKS_AHEAD * self.search.threads
    }

    fn report(&self, shared: &mut MutexGuard<Shared<'a, T, I, S>>) -> bool {
        let is_ready = shared
            .jobs
            .front()
            .is_some_and(|job| matches!(job.results.front(), Some(Some(_))));
        let Some((mut sink, mut reporter)) = shared.sink.take_if(|_| is_ready) else {
            return false;
        };
        let input = shared.jobs[0].input.clone();
        let result = shared.jobs[0].results[0].take().expect("it is ready");
        let (flow, buffer) = MutexGuard::unlocked(shared, || {
            let (end, buffer) = match result {
                Err(error) => (Err(error), Vec::new()),
                Ok(scanned) => {
                    let mut report = || {
                        reporter.report(&self.search, &scanned, &mut |record| {
                            sink(&input, Event::Record(record))
                        })?;
                        if scanned.block.is_last {
                            Flow::Break(Stop::Source)
                        } else {
                            sink(&input, Event::Pause)
                        }
                    };
                    match report() {
                        Flow::Break(Stop::Source) => (Ok(()), scanned.block.buffer),
                        flow => return (flow, scanned.block.buffer),
                    }
                }
            };
            (
                Flow::Break(
                    sink(&input, Event::End(end))
                        .break_value()
                        .unwrap_or(Stop::Source),
                ),
                buffer,
            )
        });
        shared.jobs[0].results.pop_front();
        shared.jobs[0].reported += 1;
        let freed = if flow.is_break() {
            shared.jobs[0].blocks_held
        } else {
            1
        };
        shared.jobs[0].blocks_held -= freed;
        shared.blocks_held -= freed;
        if let Flow::Break(stop) = flow {
            shared.jobs.pop_front();
            shared.due += 1;
            shared.is_stopped = stop == Stop::All;
            reporter = Reporter::default();
        }
        shared.keep(buffer);
        shared.sink = Some((sink, reporter));
        true
    }

    fn read_on(&self, shared: &mut MutexGuard<Shared<'a, T, I, S>>) -> bool {
        let has_room = self.has_room(shared);
        let due = shared.due;
        let Some((number, mut blocks)) = shared.jobs.iter_mut().find_map(|job| {
            let is_awaited = job.number == due && job.results.is_empty();
            Some((
                job.number,
                job.blocks
                    .take_if(|blocks| is_awaited || (has_room && !blocks.is_live))?,
            ))
        }) else {
            return false;
        };
        let search = &self.search;
        match blocks.next_part() {
            Some(part) => {
                shared.job(number).expect("it was just seen").blocks =
                    Some(blocks).filter(|_| !part.is_last);
                self.take_block(shared, number, |buffer| {
                    Ok((part.read(search, buffer)?, None))
                });
            }
            None => self.take_block(shared, number, |buffer| {
                Ok((blocks.next(buffer)?, Some(blocks)))
            }),
        }
        true
    }

    fn open_next(&self, shared: &mut MutexGuard<Shared<'a, T, I, S>>) -> bool {
        let has_room =
            self.has_room(shared) && shared.jobs.len() < SOURCES_AHEAD * self.search.threads;
        let Some(mut inputs) = shared.inputs.take_if(|_| has_room) else {
            return false;
        };
        let Some(input) = MutexGuard::unlocked(shared, || inputs.next()).map(Arc::new) else {
            shared.has_all = true;
            return true;
        };
        let number = shared.opened;
        shared.inputs = Some(inputs);
        shared.opened = number + 1;
        shared.jobs.push_back(Job {
            number,
            input: input.clone(),
            blocks: None,
            results: VecDeque::new(),
            reported: 0,
            blocks_held: 0,
        });
        self.take_block(shared, number, |buffer| {
            let (reader, is_live, file): (Box<dyn Read + Send>, _, _) = match (self.open)(&input)? {
                Source::Reader(reader) => (reader, false, None),
                Source::Live(reader) => (reader, true, None),
                Source::File(file, size) => {
                    let file = Arc::new(file);
                    // Some, like those in /proc, have more than their size.
                    (
                        Box::new(file.clone()),
                        false,
                        (size > BLOCK_BYTES as u64).then_some((file, size)),
                    )
                }
            };
            let mut blocks = Blocks {
                search: self.search,
                reader,
                is_live,
                file,
                state: Default::default(),
            };
            Ok((blocks.next(buffer)?, Some(blocks)))
        });
        true
    }

    /// The job may end at any time while the lock is let go.
    fn take_block(
        &self,
        shared: &mut MutexGuard<Shared<'a, T, I, S>>,
        number: usize,
        read: impl FnOnce(Vec<u8>) -> io::Result<(Block, Option<Blocks<'a>>)>,
    ) {
        let buffer = shared.buffers.pop().unwrap_or_default();
        let job = shared.job(number).expect("it was just seen");
        let place = job.reported + job.results.len();
        job.results.push_back(None);
        job.blocks_held += 1;
        shared.blocks_held += 1;
        self.changed.notify_all();
        let mut scanned = MutexGuard::unlocked(shared, || read(buffer)).map(|(block, blocks)| {
            if let Some((job, blocks)) = shared.job(number).zip(blocks).filter(|_| !block.is_last) {
                job.blocks = Some(blocks);
                self.changed.notify_all();
            }
            MutexGuard::unlocked(shared, || self.search.scan(block))
        });
        let mut is_freed = false;
        if let Ok(Scanned {
            block, selected, ..
        }) = &mut scanned
            && selected.is_empty()
            && (self.search.before, self.search.after) == (0, 0)
        {
            block.records = 0..0;
            shared.keep(std::mem::take(&mut block.buffer));
            is_freed = block.is_last;
        }
        if let Some(job) = shared.job(number) {
            job.results[place - job.reported] = Some(scanned);
            job.blocks_held -= usize::from(is_freed);
            shared.blocks_held -= usize::from(is_freed);
        }
    }
}
