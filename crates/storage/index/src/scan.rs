//! Reading rows in order from memtables and levels at once.

use std::ops::Bound;
use std::sync::Arc;

use annal_env::sync::atomic::{AtomicU64, Ordering};
use annal_log::Result;
use bytes::Bytes;

use crate::block::Block;
use crate::memtable::{Entry, Memtable};
use crate::run::{Run, Summary};
use crate::shelf::RunShelf;
use crate::tree::END;
use crate::{Key, filter};

const LARGEST_BATCH: usize = 256;

/// How far a read may go for a block that is not in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// To the state directory.
    Local,
    Stores,
}

pub struct Row {
    pub key: Key,
    pub value: Bytes,
}

/// Rows in key order. It ends after the first error.
pub struct Scan {
    interleaved: Interleaved,
    wasted_steps: Arc<AtomicU64>,
}

impl Scan {
    pub(crate) fn new(interleaved: Interleaved, wasted_steps: Arc<AtomicU64>) -> Self {
        Self {
            interleaved,
            wasted_steps,
        }
    }

    /// Lends each key and value for as long as `take` returns true, which is several times as fast
    /// as iterating.
    pub fn visit(mut self, mut take: impl FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
        while let Some(row) = self.next().transpose()? {
            if !take(&row.key, &row.value) || !self.interleaved.visit_block(&mut take) {
                break;
            }
        }
        Ok(())
    }
}

impl Iterator for Scan {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        loop {
            match self.interleaved.next() {
                Ok(Some((key, Some(value)))) => return Some(Ok(Row { key, value })),
                Ok(Some((_, None))) => _ = self.wasted_steps.fetch_add(1, Ordering::Relaxed),
                Ok(None) => return None,
                Err(error) => {
                    self.interleaved.sources.clear();
                    return Some(Err(error));
                }
            }
        }
    }
}

/// The first key after all that start with `prefix`.
pub fn after_prefix(prefix: &[u8]) -> Key {
    let Some(last) = prefix.iter().rposition(|byte| *byte != 0xff) else {
        return Key::from_slice(END);
    };
    let mut key = Key::from_slice(&prefix[..=last]);
    key[last] += 1;
    key
}

/// The newest entry for each key, tombstones included.
pub(crate) struct Interleaved {
    pub range: Range,
    /// Newest first, each with its next entry once that has been read.
    sources: Vec<(Source, Option<Entry>)>,
}

pub(crate) struct Range {
    pub reach: Reach,
    shelf: Arc<RunShelf>,
    from: Key,
    to: Key,
    /// Set if all keys in the range have this hash in the filters.
    hash: Option<u64>,
    remember: bool,
}

enum Source {
    Memtable {
        table: Arc<Memtable>,
        batch: Vec<Entry>,
        resume: Option<Bound<Key>>,
        limit: usize,
    },
    /// The runs still to read, last first.
    Level {
        runs: Vec<Arc<Run>>,
        at: Option<InRun>,
    },
}

struct InRun {
    run: Arc<Run>,
    summary: Arc<Summary>,
    next_block: usize,
    block: Option<(Arc<Block>, usize)>,
}

impl Interleaved {
    pub fn new(
        shelf: Arc<RunShelf>,
        from: &[u8],
        to: &[u8],
        hash: Option<u64>,
        remember: bool,
    ) -> Self {
        let range = Range {
            shelf,
            from: Key::from_slice(from),
            to: Key::from_slice(to),
            hash,
            remember,
            reach: Reach::Stores,
        };
        Self {
            range,
            sources: Vec::new(),
        }
    }

    pub fn add_memtable(&mut self, table: Arc<Memtable>) {
        let resume = Some(Bound::Included(self.range.from.clone()));
        self.sources.push((
            Source::Memtable {
                table,
                batch: Vec::new(),
                resume,
                limit: 2,
            },
            None,
        ));
    }

    pub fn add_level(&mut self, level: &[Arc<Run>]) {
        let level = &level[level.partition_point(|run| run.info.last[..] < self.range.from[..])..];
        let level = &level[..level.partition_point(|run| run.info.first[..] < self.range.to[..])];
        if !level.is_empty() {
            self.sources.push((
                Source::Level {
                    runs: level.iter().rev().cloned().collect(),
                    at: None,
                },
                None,
            ));
        }
    }

    pub fn next(&mut self) -> Result<Option<Entry>> {
        for (source, head) in &mut self.sources {
            if head.is_none() {
                *head = source.next(&self.range)?;
            }
        }
        self.sources.retain(|(_, head)| head.is_some());
        let heads = self.sources.iter_mut().map(|(_, head)| head);
        let least = heads
            .min_by(|a, b| key_of(a).cmp(key_of(b)))
            .and_then(Option::take);
        if let Some((key, _)) = &least {
            for (_, head) in self.sources.iter_mut() {
                head.take_if(|(older, _)| older == key);
            }
        }
        Ok(least)
    }

    /// If only the last row's source has moved on, goes on in its block up to a tombstone or
    /// another source's next row.
    fn visit_block(&mut self, take: &mut impl FnMut(&[u8], &[u8]) -> bool) -> bool {
        let mut moved = None;
        let mut end = &self.range.to[..];
        for (source, head) in &mut self.sources {
            if let Some((key, _)) = head {
                end = end.min(key);
            } else if moved.replace(source).is_some() {
                return true;
            }
        }
        let Some(Source::Level {
            at:
                Some(InRun {
                    block: Some((block, position)),
                    ..
                }),
            ..
        }) = moved
        else {
            return true;
        };
        while let Some((key, Some(value))) = block.row(*position).filter(|(key, _)| *key < end) {
            *position += 1;
            if !take(key, value) {
                return false;
            }
        }
        true
    }
}

fn key_of(head: &Option<Entry>) -> &[u8] {
    head.as_ref().map_or(END, |(key, _)| key)
}

impl Source {
    fn next(&mut self, range: &Range) -> Result<Option<Entry>> {
        match self {
            Self::Memtable {
                table,
                batch,
                resume,
                limit,
            } => {
                if batch.is_empty()
                    && let Some(from) = resume.take()
                {
                    *batch = table.batch(from.as_ref().map(Key::as_slice), &range.to, *limit);
                    *resume = (batch.len() == *limit).then(|| Bound::Excluded(batch[0].0.clone()));
                    *limit = (*limit * 4).min(LARGEST_BATCH);
                }
                Ok(batch.pop())
            }
            Self::Level { runs, at } => loop {
                if let Some(run) = at
                    && let Some(entry) = run.next(range)?
                {
                    return Ok((entry.0 < range.to).then_some(entry));
                }
                let Some(run) = runs.pop() else {
                    return Ok(None);
                };
                let summary = range.shelf.summary(&run, range.reach)?;
                let wanted = range
                    .hash
                    .is_none_or(|hash| filter::may_hold(&summary.filter, hash));
                *at = wanted.then(|| InRun {
                    next_block: summary.seek(&range.from),
                    run,
                    summary,
                    block: None,
                });
            },
        }
    }
}

impl InRun {
    fn next(&mut self, range: &Range) -> Result<Option<Entry>> {
        loop {
            if let Some((block, position)) = &mut self.block
                && let Some((key, value)) = block.row(*position)
            {
                *position += 1;
                return Ok(Some((
                    Key::from_slice(key),
                    value.map(|value| block.share(value)),
                )));
            }
            let Some(frame) = self.summary.frame(self.next_block) else {
                return Ok(None);
            };
            let block = range
                .shelf
                .block(&self.run, frame, range.remember, range.reach)?;
            let position = if self.block.is_none() {
                block.seek(&range.from)
            } else {
                0
            };
            self.block = Some((block, position));
            self.next_block += 1;
        }
    }
}
