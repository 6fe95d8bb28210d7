//! Compaction: joining levels, so that their number grows with the logarithm of the rows and
//! tombstones go away.

use std::ops::Range;
use std::sync::Arc;

use annal_env::sync::atomic::Ordering;
use annal_log::Result;

use crate::Index;
use crate::run::{Level, LevelWriter, Run};
use crate::scan::Interleaved;
use crate::tree::{END, Tree, Version};

/// Levels are compacted once this many of like size have gathered.
const FAN_IN: usize = 3;
/// Levels below this size count as alike, and runs below it are rewritten with their neighbours.
const SMALL_ROWS: u64 = 8192;

fn rows(level: &[Arc<Run>]) -> u64 {
    level.iter().map(|run| u64::from(run.info.rows)).sum()
}

/// The first key that can follow a run.
fn after(run: &Run) -> Vec<u8> {
    [&run.info.last[..], &[0]].concat()
}

impl Tree {
    /// Whether scans have spent more on tombstones than removing them would cost.
    fn is_cluttered(&self) -> bool {
        let total: u64 = self.version().levels.iter().map(|level| rows(level)).sum();
        self.wasted_steps.load(Ordering::Relaxed) > 4 * SMALL_ROWS + total / 4
    }

    fn levels_to_compact(&self, version: &Version) -> Option<Range<usize>> {
        let levels = &version.levels;
        let sizes: Vec<u64> = levels.iter().map(|level| rows(level)).collect();
        let tombstones: u64 = levels
            .iter()
            .flatten()
            .map(|run| u64::from(run.info.tombstones))
            .sum();
        if tombstones > SMALL_ROWS.max(sizes.iter().sum::<u64>() / 4)
            || (tombstones > 0 && self.is_cluttered())
        {
            return Some(0..levels.len());
        }
        (0..sizes.len()).find_map(|start| {
            let mut newer = sizes[start];
            let alike = |size: &&u64| {
                let alike = **size <= (newer + newer / 2).max(SMALL_ROWS);
                newer += **size;
                alike
            };
            let count = 1 + sizes[start + 1..].iter().take_while(alike).count();
            (count >= FAN_IN).then_some(start..start + count)
        })
    }
}

impl Index {
    pub fn wants_compaction(&self) -> bool {
        self.trees
            .iter()
            .any(|tree| tree.levels_to_compact(&tree.version()).is_some())
    }

    /// Whether tombstones in memory are slowing scans, so that a checkpoint would pay.
    pub fn wants_checkpoint(&self) -> bool {
        self.trees
            .iter()
            .any(|tree| tree.is_cluttered() && !tree.version().active.is_empty())
    }

    /// Does every compaction that is due and has at most `max_rows`.
    pub fn compact(&self, max_rows: u64) -> Result<()> {
        let _one_at_a_time = self.compacting.lock();
        for (number, tree) in self.trees.iter().enumerate() {
            while let Some(inputs) = due(tree, max_rows) {
                if !self.replace(number, inputs)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Compacts each tree into one level, so that no run holds a row that was deleted before the
    /// last checkpoint.
    pub fn purge(&self) -> Result<()> {
        let _one_at_a_time = self.compacting.lock();
        for (number, tree) in self.trees.iter().enumerate() {
            let levels = tree.version().levels.clone();
            let is_pure =
                levels.len() <= 1 && levels.iter().flatten().all(|run| run.info.tombstones == 0);
            if !is_pure && !self.replace(number, Inputs { levels, older: 0 })? {
                return Err(annal_log::Error::Closing);
            }
        }
        Ok(())
    }

    /// Returns false if it was interrupted.
    fn replace(&self, tree: usize, inputs: Inputs) -> Result<bool> {
        let Some(output) = self.write_compacted(&self.trees[tree], &inputs)? else {
            return Ok(false);
        };
        let Inputs { levels, older } = inputs;
        let count = levels.len();
        drop(levels);
        // Checkpoints add levels at the front only, so positions counted from the back have not
        // moved.
        self.commit(None, |changed, version| {
            if changed == tree {
                let end = version.levels.len() - older;
                version.levels.splice(
                    end - count..end,
                    Some(output.clone()).filter(|level| !level.is_empty()),
                );
            }
        })?;
        Ok(true)
    }

    /// Makes compactions give up soon, or lets them run again.
    pub fn interrupt_compaction(&self, interrupt: bool) {
        self.stop_compacting.store(interrupt, Ordering::Relaxed);
    }

    pub fn await_compaction(&self) {
        drop(self.compacting.lock());
    }

    /// `None` if it was interrupted.
    fn write_compacted(&self, tree: &Tree, inputs: &Inputs) -> Result<Option<Level>> {
        let mut writer = LevelWriter::new(&self.shelf, tree.suffix_bytes);
        let mut from = Vec::new();
        for kept in self.reusable(inputs)?.into_iter().map(Some).chain([None]) {
            let to = kept.map_or(END, |run| &run.info.first);
            let mut entries = Interleaved::new(self.shelf.clone(), &from, to, None, false);
            for level in inputs.levels.iter() {
                entries.add_level(level);
            }
            while let Some((key, value)) = entries.next()? {
                if self.stop_compacting.load(Ordering::Relaxed) {
                    return Ok(None);
                }
                if value.is_some() || inputs.older > 0 {
                    writer.add(key, value.as_deref())?;
                }
            }
            if let Some(run) = kept {
                writer.keep(run.clone())?;
                from = after(run);
            }
        }
        self.shelf.log.sync()?;
        writer.finish().map(Some)
    }

    /// The runs that would come out of the compaction unchanged, in key order. Ranges alone would
    /// not do: one new run with rows at both ends of a table spans all that lies cold between them.
    fn reusable<'a>(&self, inputs: &'a Inputs) -> Result<Vec<&'a Arc<Run>>> {
        let is_sound = |run: &&Arc<Run>| {
            u64::from(run.info.rows) >= SMALL_ROWS && (inputs.older > 0 || run.info.tombstones == 0)
        };
        let mut kept = Vec::new();
        for (own, level) in inputs.levels.iter().enumerate() {
            for run in level
                .iter()
                .filter(is_sound)
                .take_while(|_| !self.stop_compacting.load(Ordering::Relaxed))
            {
                let mut within = Interleaved::new(
                    self.shelf.clone(),
                    &run.info.first,
                    &after(run),
                    None,
                    false,
                );
                let others = inputs
                    .levels
                    .iter()
                    .enumerate()
                    .filter(|(other, _)| *other != own);
                for (_, level) in others {
                    within.add_level(level);
                }
                if within.next()?.is_none() {
                    kept.push(run);
                }
                self.shelf.log.env().rest();
            }
        }
        kept.sort_by(|a, b| a.info.first.cmp(&b.info.first));
        Ok(kept)
    }
}

struct Inputs {
    levels: Vec<Level>,
    /// How many levels are older than these.
    older: usize,
}

fn due(tree: &Tree, max_rows: u64) -> Option<Inputs> {
    let version = tree.version();
    let range = tree.levels_to_compact(&version)?;
    let levels = version.levels[range.clone()].to_vec();
    let inputs = Inputs {
        levels,
        older: version.levels.len() - range.end,
    };
    (inputs.levels.iter().map(|level| rows(level)).sum::<u64>() <= max_rows).then_some(inputs)
}
