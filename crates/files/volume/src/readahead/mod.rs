//! Fetching content before it is asked for: along a file, or through the small files of a folder.
//!
//! It starts only when reads are found to wait for a store. Where the content is in this machine's
//! memory, it would only add a copy, and take a core from the reader.

mod pattern;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use annal_env::sync::Mutex;
use annal_fs::Kind;
use annal_rows::{Database, Seq, View};

use self::pattern::Pattern;
use crate::{BranchId, Ino, Result};

/// A read that takes this much longer than decoding would has waited.
const SLOW: Duration = Duration::from_micros(400);
const DECODED_BYTES_PER_MICRO: u64 = 400;
/// One slow read may be chance. This many, among the last 64, is the store.
const SLOW_READS: u32 = 4;
const FILES_FOLLOWED: usize = 32;
const FETCHERS: usize = 8;
const JOBS_QUEUED: usize = 256;
const JOB_BYTES: u64 = 512 << 10;
/// A walk fetches the start of each file, up to this size.
const SMALL_FILE_BYTES: u64 = 128 << 10;
const MAX_FILES_AHEAD: usize = 64;

type File = (BranchId, Seq, Ino);

/// For one mount, so that reads through others do not share its lock.
pub(crate) struct Readahead {
    db: Arc<Database>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// A bit for each recent read that was slow. Reads that found their content fetched add none.
    slow: u64,
    /// The most recent first.
    files: VecDeque<(File, Pattern)>,
    walk: Walk,
    jobs: VecDeque<(View, Ino, Range<u64>)>,
    fetchers: usize,
}

/// Files of one folder that have been read from their start, one after the other.
#[derive(Default)]
struct Walk {
    folder: File,
    files: usize,
    /// The place in the listing of the last that was read, and of the last that was fetched.
    cookies: (u64, u64),
    /// How many have been fetched and not reached.
    ahead: usize,
}

impl Readahead {
    pub fn new(db: Arc<Database>) -> Arc<Self> {
        Arc::new(Self {
            db,
            state: Mutex::default(),
        })
    }

    /// Reads for a program, and gets ready for its next read.
    pub fn read(
        self: &Arc<Self>,
        view: &View,
        ino: Ino,
        offset: u64,
        out: &mut [u8],
    ) -> Result<usize> {
        let env = self.db.env();
        let began = env.steady();
        let fetched = self.db.engine.content.readahead_hits();
        let bytes = self.db.read_at(view, ino, offset, out)?;
        let is_slow = env.steady() - began
            > SLOW + Duration::from_micros(bytes as u64 / DECODED_BYTES_PER_MICRO);
        let mut state = self.state.lock();
        if is_slow || self.db.engine.content.readahead_hits() == fetched {
            state.slow = state.slow << 1 | u64::from(is_slow);
        }
        if state.slow.count_ones() < SLOW_READS || bytes == 0 {
            return Ok(bytes);
        }
        let file = (view.branch(), view.until(), ino);
        let known = state
            .files
            .iter()
            .position(|(known, _)| *known == file)
            .and_then(|at| state.files.remove(at));
        let (_, mut pattern) = known.unwrap_or((file, Pattern::default()));

        let ranges = if offset == 0 {
            pattern.restart(bytes as u64)
        } else {
            pattern.follow(
                offset..offset + bytes as u64,
                self.db.memory_bytes as u64 / 64,
            )
        };
        state.files.truncate(FILES_FOLLOWED - 1);
        state.files.push_front((file, pattern));
        drop(state);
        let parts = |range: Range<u64>| {
            range
                .clone()
                .step_by(JOB_BYTES as usize)
                .map(move |start| (ino, start..range.end.min(start + JOB_BYTES)))
        };
        let neighbours = if offset == 0 {
            self.next_in_walk(view, ino).unwrap_or_default()
        } else {
            Vec::new()
        };
        self.fetch(
            view,
            ranges
                .into_iter()
                .flat_map(parts)
                .chain(neighbours.into_iter().map(|ino| (ino, 0..SMALL_FILE_BYTES))),
        );
        Ok(bytes)
    }

    /// The files to fetch, once a few of a folder's have been read. A program that goes by the
    /// listing is kept ahead of. For one that sorts, the folder is fetched from its start.
    fn next_in_walk(&self, view: &View, ino: Ino) -> Result<Vec<Ino>> {
        let home = view.inode(ino)?.home;
        let folder = (view.branch(), view.until(), home.folder);
        let cookie = view.tables.cookie(&home.name);
        let mut state = self.state.lock();
        if state.walk.folder != folder {
            state.walk = Walk {
                folder,
                files: usize::from(state.walk.files > 1),
                ..Walk::default()
            };
        }
        let walk = &mut state.walk;
        let is_in_order = cookie > std::mem::replace(&mut walk.cookies.0, cookie);
        walk.files += 1;
        walk.ahead = walk.ahead.saturating_sub(1);
        let window = (2usize << walk.files.min(8)).min(MAX_FILES_AHEAD);
        if walk.files < 2 || walk.ahead > window / 2 {
            return Ok(Vec::new());
        }
        let after = if is_in_order && walk.cookies.1 == 0 {
            cookie
        } else {
            walk.cookies.1
        };
        let count = window - walk.ahead;
        drop(state);
        let page = self.db.page(view, home.folder, after, count)?;
        let walk = &mut self.state.lock().walk;
        if walk.folder == folder {
            walk.cookies.1 = page.last().map_or(after, |(last, ..)| *last);
            walk.ahead += count;
        }
        Ok(page
            .into_iter()
            .filter(|(.., entry)| entry.kind == Kind::File && entry.ino != ino)
            .map(|(.., entry)| entry.ino)
            .collect())
    }

    fn fetch(self: &Arc<Self>, view: &View, wanted: impl Iterator<Item = (Ino, Range<u64>)>) {
        let mut state = self.state.lock();
        let room = JOBS_QUEUED - state.jobs.len();
        state.jobs.extend(
            wanted
                .take(room)
                .map(|(ino, range)| (view.clone(), ino, range)),
        );
        let more = state.jobs.len().min(FETCHERS - state.fetchers);
        state.fetchers += more;
        drop(state);
        for readahead in std::iter::repeat_n(self.clone(), more) {
            self.db.env().spawn(move || readahead.run_fetcher());
        }
    }

    fn run_fetcher(&self) {
        loop {
            let mut state = self.state.lock();
            let Some((view, ino, range)) = state.jobs.pop_front() else {
                return state.fetchers -= 1;
            };
            drop(state);
            // Whoever reads it in earnest will meet the error.
            for placed in self
                .db
                .plan_read(&view, ino, range.start, (range.end - range.start) as usize)
                .map_or(Vec::new(), |reading| reading.extents)
            {
                let _ = self.db.engine.content.fetch_ahead(
                    placed.extent.stream,
                    placed.extent.offset..placed.extent.offset + placed.extent.bytes,
                );
            }
        }
    }
}
