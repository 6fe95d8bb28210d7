//! Writing frozen rows to runs, and recording the runs in the journal.

use std::collections::HashMap;
use std::sync::Arc;

use annal_env::sync::atomic::Ordering;
use annal_log::codec::encode;
use annal_log::{Result, Shelf, Spread};
use bytes::Bytes;

use crate::run::{Level, LevelWriter, RunInfo};
use crate::scan::Interleaved;
use crate::tree::{END, Tree, Version};
use crate::{HeldRuns, Index, Manifest};

impl Index {
    /// Writes what every tree froze at `cut`. After an error, call it again with the same `cut`
    /// while [`Self::is_frozen`]. Writers go on meanwhile.
    pub fn checkpoint(&self, cut: u64) -> Result<()> {
        let mut levels = Vec::new();
        let mut written = Ok(());
        for level in self
            .shelf
            .overlapping(&self.trees, |tree| write_frozen(tree))
        {
            written = written.and(level.map(|level| levels.push(level)));
        }
        if let Err(error) = written.and_then(|()| self.shelf.log.sync()) {
            for run in levels.iter().flatten() {
                self.shelf.delete(run);
            }
            return Err(error);
        }
        // A crash here leaves runs that nothing names, and a journal that still holds their rows.
        self.commit(Some(cut), |number, version| {
            version.frozen = None;
            version.levels.splice(
                ..0,
                Some(levels[number].clone()).filter(|level| !level.is_empty()),
            );
        })
    }

    pub fn is_frozen(&self) -> bool {
        self.trees
            .iter()
            .any(|tree| tree.version().frozen.is_some())
    }

    /// The objects of the newest checkpoint that the log has been handed.
    pub fn settled_objects(&self) -> Vec<Spread> {
        let _no_commit = self.retired.lock();
        self.objects()
    }

    /// Closes the log, with the checkpoint once more if it `covers_all` changes.
    pub fn close_log(&self, covers_all: bool) -> Result<()> {
        let _no_commit = self.retired.lock();
        self.shelf.log.close(covers_all.then(|| self.manifest()))
    }

    /// Stores again, unchanged, each run that `is_astray`.
    pub fn respread(
        &self,
        is_astray: &dyn Fn(&Spread) -> bool,
        load: &dyn Fn(&Arc<HeldRuns>, &Spread) -> Result<Bytes>,
    ) -> Result<()> {
        let _no_compaction = self.compacting.lock();
        let held = Arc::new(self.hold_runs());
        let mut moved = HashMap::new();
        let copied = held
            .runs
            .iter()
            .filter(|run| is_astray(&run.info.spread))
            .try_for_each(|run| {
                let spread = self
                    .shelf
                    .log
                    .put_whole_object(Shelf::Run, &load(&held, &run.info.spread)?)?;
                moved.insert(
                    run.info.spread.id,
                    self.shelf.open(RunInfo {
                        spread,
                        ..run.info.clone()
                    })?,
                );
                Ok(())
            });
        drop(held);
        if moved.is_empty() {
            return copied;
        }
        self.shelf.doubt_mirror();
        let committed = self.commit(None, |_, version| {
            for run in version.levels.iter_mut().flatten() {
                if let Some(new) = moved.get(&run.info.spread.id) {
                    *run = Arc::clone(new);
                }
            }
        });
        copied.and(committed)
    }

    /// The checkpoint as it stands.
    fn manifest(&self) -> Vec<u8> {
        let runs = |level: &Level| level.iter().map(|run| run.info.clone()).collect();
        let manifest: Manifest = self
            .trees
            .iter()
            .map(|tree| tree.version().levels.iter().map(runs).collect())
            .collect();
        encode(&manifest)
    }

    /// Changes the levels, and records the result. Memory changes even if the flush fails, because
    /// the record stays queued and every later manifest must build on it.
    pub(crate) fn commit(
        &self,
        cut: Option<u64>,
        change: impl Fn(usize, &mut Version),
    ) -> Result<()> {
        let mut retired = self.retired.lock();
        let before = self.runs();
        for (number, tree) in self.trees.iter().enumerate() {
            tree.change(|version| change(number, version));
            if tree
                .version()
                .levels
                .iter()
                .flatten()
                .all(|run| run.info.tombstones == 0)
            {
                tree.wasted_steps.store(0, Ordering::Relaxed);
            }
        }
        let after: std::collections::HashSet<_> =
            self.objects().iter().map(|spread| spread.id).collect();
        self.shelf.log.append_checkpoint(self.manifest(), cut)?;
        retired.extend(
            before
                .into_iter()
                .filter(|run| !after.contains(&run.info.spread.id)),
        );
        drop(retired);
        self.delete_retired()
    }

    pub fn has_retired(&self) -> bool {
        self.retired
            .try_lock()
            .is_some_and(|retired| !retired.is_empty())
    }

    /// Deletes the replaced runs that no scan is still reading.
    pub fn delete_retired(&self) -> Result<()> {
        let mut retired = self.retired.lock();
        self.shelf.log.sync_and_trim()?; // From here on, no writer will look for them.
        let unread: Vec<_> = retired
            .extract_if(.., |run| Arc::strong_count(run) == 1)
            .collect();
        self.shelf
            .overlapping(&unread, |run| self.shelf.delete(run));
        Ok(())
    }
}

fn write_frozen(tree: &Tree) -> Result<Level> {
    let mut rows = Interleaved::new(tree.shelf.clone(), &[], END, None, false);
    let version = tree.version();
    rows.add_memtable(version.frozen.clone().expect("every tree was frozen"));
    let is_oldest = version.levels.is_empty();
    drop(version);
    let mut writer = LevelWriter::new(&tree.shelf, tree.suffix_bytes);
    while let Some((key, value)) = rows.next()? {
        if value.is_some() || !is_oldest {
            writer.add(key, value.as_deref())?;
        }
    }
    writer.finish()
}
