//! A cache of S3's blocks on the local disk, with readahead.
//!
//! It holds the bytes as they are stored, so it is sealed like them, and whoever reads it
//! authenticates what it gets.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use annal_env::Env;
use bytes::Bytes;
use parking_lot::{Condvar, Mutex};

use crate::{Error, Reading, Result};

const BLOCK_BYTES: u64 = 1 << 20;
/// The most blocks that one request fetches, and the most requests that run ahead of the readers.
const BLOCKS_PER_REQUEST: u64 = 4;
const REQUESTS_AHEAD: usize = 6;
const STREAMS_KEPT: usize = 64;

/// An object, by a hash of its store and name, and a block of it.
type BlockId = (u64, u64);

pub struct Cache {
    folder: PathBuf,
    capacity_bytes: u64,
    env: Env,
    state: Mutex<State>,
    fetched: Condvar,
}

#[derive(Default)]
struct State {
    /// Each block's length and last use.
    blocks: BTreeMap<BlockId, (u64, u64)>,
    by_use: BTreeMap<u64, BlockId>,
    uses: u64,
    bytes: u64,
    fetching: HashSet<BlockId>,
    requests_ahead: usize,
    /// For each object that is being read: the furthest block so far, and how many in a row led to
    /// it.
    streams: HashMap<u64, (u64, u64)>,
}

/// Where blocks come from.
pub(crate) trait Origin: Send + Sync {
    /// What tells its objects from those of any other.
    fn cache_name(&self) -> &str;

    /// Shorter than asked if the object ends in the range.
    fn get_range(&self, name: &str, range: std::ops::Range<u64>) -> Result<Bytes>;
}

/// As [`crate::Store::read_at`].
pub(crate) fn read_through(
    cache: Option<&Arc<Cache>>,
    origin: Arc<dyn Origin>,
    name: &str,
    (offset, buffer): (u64, &mut [u8]),
    how: Reading,
) -> Result<()> {
    // Runs have a mirror of their own.
    match (cache.filter(|_| name.starts_with("pack/")), how) {
        (None, Reading::IfReady) => return Err(Error::NotFound),
        (Some(cache), Reading::Cached | Reading::IfReady) => {
            return cache.read(&origin, name, offset, buffer, how == Reading::Cached);
        }
        _ if buffer.is_empty() => return Ok(()),
        _ => {}
    }
    let bytes = origin.get_range(name, offset..offset + buffer.len() as u64)?;
    if bytes.len() != buffer.len() {
        return Err(Error::Short);
    }
    buffer.copy_from_slice(&bytes);
    Ok(())
}

fn object_id(origin: &dyn Origin, name: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    (origin.cache_name(), name).hash(&mut hasher);
    hasher.finish()
}

impl State {
    fn touch(&mut self, id: BlockId, size: u64) {
        self.forget(id);
        self.uses += 1;
        self.blocks.insert(id, (size, self.uses));
        self.by_use.insert(self.uses, id);
        self.bytes += size;
    }

    fn forget(&mut self, id: BlockId) {
        if let Some((size, used)) = self.blocks.remove(&id) {
            self.by_use.remove(&used);
            self.bytes -= size;
        }
    }

    fn lacks(&self, id: BlockId) -> bool {
        !self.blocks.contains_key(&id) && !self.fetching.contains(&id)
    }
}

impl Cache {
    /// Takes over what an earlier run left in `folder`. If that cannot be written, every read goes
    /// to the store.
    pub fn open(folder: &Path, capacity_bytes: u64, env: Env) -> Arc<Self> {
        let cache = Self {
            folder: folder.to_owned(),
            capacity_bytes,
            env,
            state: Mutex::default(),
            fetched: Condvar::new(),
        };
        let _ = fs::create_dir_all(folder);
        let block = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let metadata = entry.metadata().ok()?;
            let (object, block) = name.split_once('-')?;
            Some((
                metadata.modified().ok()?,
                (u64::from_str_radix(object, 16).ok()?, block.parse().ok()?),
                metadata.len(),
            ))
        };
        let mut found: Vec<_> = fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(block)
            .collect();
        found.sort();
        for (_, id, size) in found {
            cache.admit(id, size);
        }
        Arc::new(cache)
    }

    fn path(&self, (object, block): BlockId) -> PathBuf {
        self.folder.join(format!("{object:016x}-{block}"))
    }

    fn admit(&self, id: BlockId, size: u64) {
        let mut state = self.state.lock();
        let mut evicted = Vec::new();
        state.touch(id, size);
        while state.bytes > self.capacity_bytes
            && let Some((_, &oldest)) = state.by_use.first_key_value()
        {
            state.forget(oldest);
            evicted.push(oldest);
        }
        drop(state);
        for id in evicted {
            let _ = fs::remove_file(self.path(id));
        }
    }

    pub(crate) fn discard(&self, origin: &dyn Origin, name: &str) {
        let object = object_id(origin, name);
        let mut state = self.state.lock();
        for id in state
            .blocks
            .range((object, 0)..=(object, u64::MAX))
            .map(|(id, _)| *id)
            .collect::<Vec<_>>()
        {
            state.forget(id);
            let _ = fs::remove_file(self.path(id));
        }
    }

    /// Without `wait`, it gives [`Error::NotFound`] instead of asking the store for what it lacks.
    fn read(
        self: &Arc<Self>,
        origin: &Arc<dyn Origin>,
        name: &str,
        mut offset: u64,
        mut buffer: &mut [u8],
        wait: bool,
    ) -> Result<()> {
        let object = object_id(&**origin, name);
        while !buffer.is_empty() {
            let id = (object, offset / BLOCK_BYTES);
            let start = offset % BLOCK_BYTES;
            let part = buffer
                .split_off_mut(..buffer.len().min((BLOCK_BYTES - start) as usize))
                .expect("it was limited");
            self.read_ahead(origin, name, id);
            let mut state = self.state.lock();
            self.fetched
                .wait_while(&mut state, |state| wait && state.fetching.contains(&id));
            let held = state
                .blocks
                .get(&id)
                .map(|(size, _)| *size)
                .inspect(|size| state.touch(id, *size));
            drop(state);
            if held.is_none()
                || File::open(self.path(id))
                    .and_then(|file| file.read_exact_at(part, start))
                    .is_err()
            {
                if !wait {
                    return Err(Error::NotFound);
                }
                self.state.lock().fetching.insert(id);
                let block = self.fetch(&**origin, name, id, 1)?;
                part.copy_from_slice(
                    block
                        .get(start as usize..start as usize + part.len())
                        .ok_or(Error::Short)?,
                );
            }
            offset += part.len() as u64;
        }
        Ok(())
    }

    /// The window doubles with each block that follows the one before, so a random read fetches
    /// nothing extra.
    fn read_ahead(
        self: &Arc<Self>,
        origin: &Arc<dyn Origin>,
        name: &str,
        (object, block): BlockId,
    ) {
        let mut state = self.state.lock();
        if state.streams.len() > STREAMS_KEPT {
            state.streams.clear();
        }
        // A reader that comes to the start of a pack has usually just left another.
        let at_start = if block == 0 {
            state
                .streams
                .values()
                .map(|(_, run)| *run)
                .max()
                .unwrap_or(0)
        } else {
            0
        };
        let run = match state.streams.get(&object) {
            Some(&(furthest, _)) if block <= furthest && block + 2 > furthest => return,
            Some(&(furthest, run)) if block == furthest + 1 => run + 1,
            _ => at_start,
        };
        state.streams.insert(object, (block, run));
        let window = ((1u64 << run.min(5)) - 1).min(self.capacity_bytes / BLOCK_BYTES / 4);
        let end = state
            .blocks
            .range((object, block)..=(object, u64::MAX))
            .find(|(_, (size, _))| *size < BLOCK_BYTES)
            .map_or(u64::MAX, |(last, _)| last.1 + 1);
        let mut next = block + 1;
        let mut requests = Vec::new();
        while next <= block + window && next < end && state.requests_ahead < REQUESTS_AHEAD {
            let count = (0..BLOCKS_PER_REQUEST.min(window))
                .take_while(|ahead| state.lacks((object, next + ahead)))
                .count() as u64;
            if count > 0 {
                state
                    .fetching
                    .extend((next..next + count).map(|block| (object, block)));
                state.requests_ahead += 1;
                requests.push((next, count));
            }
            next += count.max(1);
        }
        drop(state);
        for (first, count) in requests {
            let cache = self.clone();
            let origin = origin.clone();
            let name = name.to_owned();
            self.env.spawn(move || {
                let _a_reader_that_needs_it_asks_again =
                    cache.fetch(&*origin, &name, (object, first), count);
                cache.state.lock().requests_ahead -= 1;
            });
        }
    }

    /// Fetches blocks that the caller has marked as being fetched.
    fn fetch(
        &self,
        origin: &dyn Origin,
        name: &str,
        (object, first): BlockId,
        count: u64,
    ) -> Result<Bytes> {
        let fetched = origin.get_range(name, first * BLOCK_BYTES..(first + count) * BLOCK_BYTES);
        let mut blocks = fetched
            .iter()
            .flat_map(|bytes| bytes.chunks(BLOCK_BYTES as usize));
        for id in (first..first + count).map(|block| (object, block)) {
            match blocks.next().filter(|_| self.capacity_bytes >= BLOCK_BYTES) {
                Some(bytes) if fs::write(self.path(id), bytes).is_ok() => {
                    self.admit(id, bytes.len() as u64)
                }
                Some(_) => _ = fs::remove_file(self.path(id)),
                None => {}
            }
            self.state.lock().fetching.remove(&id);
            self.fetched.notify_all();
        }
        fetched
    }
}
