//! Ordered tables whose sorted runs are the checkpoint.
//!
//! A [`Tree`] is a log-structured merge tree. Its newest rows are in memory and in the journal. The
//! rest are in sealed runs, which the stores hold and the state directory mirrors, so a new machine
//! has nothing to rebuild. An embedded engine was rejected: the checkpoint needs sorted runs
//! anyway, and every row would be sealed and written twice.

mod block;
mod checkpoint;
mod filter;

mod compaction;
mod memtable;
mod run;
mod scan;
mod shelf;
mod table;
mod tree;

use std::sync::Arc;

use annal_env::sync::Mutex;
use annal_env::sync::atomic::AtomicBool;
use annal_log::{Log, Result, Spread, codec};
use annal_store::Store;
use run::{Level, Run, RunInfo};

pub use scan::{Row, Scan, after_prefix};
pub use table::Table;
pub use tree::Tree;

/// Most keys fit without an allocation.
pub type Key = smallvec::SmallVec<[u8; 40]>;

/// For each tree its levels, newest first, and for each level its runs in key order.
type Manifest = Vec<Vec<Vec<RunInfo>>>;

/// A set of trees that are checkpointed together.
pub struct Index {
    trees: Vec<Arc<Tree>>,
    shelf: Arc<shelf::RunShelf>,
    /// Held while the levels change. Holds the runs that a compaction has replaced, until they can
    /// be deleted.
    retired: Mutex<Vec<Arc<Run>>>,
    compacting: Mutex<()>,
    stop_compacting: AtomicBool,
}

impl Index {
    /// Makes one tree for each of `suffixes`, which is how many bytes at the end of a key its
    /// filters leave out.
    pub fn open(
        log: Arc<Log>,
        mirror: Arc<dyn Store>,
        manifest: &[u8],
        suffixes: &[usize],
        cache_bytes: usize,
    ) -> Result<Self> {
        Self::on_shelf(
            Arc::new(shelf::RunShelf::new(log, mirror, cache_bytes)),
            manifest,
            suffixes,
        )
        .inspect(|index| {
            index.shelf.survey_mirror(&index.runs());
            index.shelf.prefetch(&index.runs());
        })
    }

    fn on_shelf(shelf: Arc<shelf::RunShelf>, manifest: &[u8], suffixes: &[usize]) -> Result<Self> {
        let trees = suffixes
            .iter()
            .map(|suffix| Arc::new(Tree::new(shelf.clone(), *suffix)))
            .collect();
        let index = Self {
            trees,
            shelf,
            retired: Mutex::default(),
            compacting: Mutex::default(),
            stop_compacting: false.into(),
        };
        index.load(manifest)?;
        Ok(index)
    }

    /// For a reader: another index of the same shape and with the same caches, at a later
    /// checkpoint.
    pub fn beside(&self, manifest: &[u8]) -> Result<Self> {
        Self::on_shelf(
            self.shelf.clone(),
            manifest,
            &self
                .trees
                .iter()
                .map(|tree| tree.suffix_bytes)
                .collect::<Vec<_>>(),
        )
    }

    /// Takes the rows of an index from [`Self::beside`], last tree first, since rows refer to later
    /// trees.
    pub fn take_from(&self, other: &Self) {
        for (tree, other) in self.trees.iter().zip(&other.trees).rev() {
            tree.change(|version| *version = tree::Version::clone(&other.version()));
        }
        self.shelf.doubt_mirror();
    }

    fn load(&self, manifest: &[u8]) -> Result<()> {
        let manifest: Manifest = if manifest.is_empty() {
            Vec::new()
        } else {
            codec::decode(manifest)?
        };
        if manifest.len() > self.trees.len() {
            return Err(annal_log::Error::Unsupported(format!(
                "{} trees",
                manifest.len()
            )));
        }
        for (tree, levels) in self.trees.iter().zip(manifest) {
            let level = |runs: Vec<RunInfo>| {
                runs.into_iter()
                    .map(|info| self.shelf.open(info))
                    .collect::<Result<Level>>()
            };
            let levels = levels.into_iter().map(level).collect::<Result<_>>()?;
            tree.change(|version| version.levels = levels);
        }
        Ok(())
    }

    pub fn tree(&self, number: usize) -> &Arc<Tree> {
        &self.trees[number]
    }

    /// Brings in what a read failed for with `WouldWait`. A run that has been compacted away is not
    /// needed any more.
    pub fn fetch(&self, id: annal_log::ObjectId, frame: (u32, u32)) -> Result<()> {
        let reach = scan::Reach::Stores;
        match self.runs().iter().find(|run| run.info.spread.id == id) {
            Some(run) if frame.0 == run.info.summary_offset => {
                self.shelf.summary(run, reach).map(drop)
            }
            Some(run) => self.shelf.block(run, frame, true, reach).map(drop),
            None => Ok(()),
        }
    }

    /// The memory taken by rows that no checkpoint has begun to write.
    pub fn fresh_bytes(&self) -> usize {
        self.trees.iter().map(|tree| tree.fresh_bytes()).sum()
    }

    /// The objects of the current checkpoint.
    pub fn objects(&self) -> Vec<Spread> {
        self.hold_runs().objects()
    }

    /// Makes the state directory hold exactly the current runs, if anything suggests that it does
    /// not.
    pub fn refresh_mirror(&self) {
        if let Some(_no_compaction) = self.compacting.try_lock() {
            self.shelf
                .refresh_mirror(|| self.runs(), &self.stop_compacting);
        }
    }

    pub fn hold_runs(&self) -> HeldRuns {
        HeldRuns {
            shelf: self.shelf.clone(),
            runs: self.runs(),
        }
    }

    /// Whether rows come from this machine. Until they do, each block costs a request.
    pub fn is_at_hand(&self) -> bool {
        self.shelf.is_at_hand()
    }

    pub fn mirror_is_stale(&self) -> bool {
        self.shelf.mirror_is_stale()
    }

    fn runs(&self) -> Vec<Arc<Run>> {
        self.trees
            .iter()
            .flat_map(|tree| tree.version().levels.concat())
            .collect()
    }
}

/// The runs of one checkpoint. None is deleted while this is held.
pub struct HeldRuns {
    shelf: Arc<shelf::RunShelf>,
    runs: Vec<Arc<Run>>,
}

impl HeldRuns {
    pub fn objects(&self) -> Vec<Spread> {
        self.runs
            .iter()
            .map(|run| run.info.spread.clone())
            .collect()
    }

    fn run(&self, spread: &Spread) -> Option<&Arc<Run>> {
        self.runs.iter().find(|run| run.info.spread.id == spread.id)
    }

    pub fn is_authentic(&self, spread: &Spread, object: &[u8]) -> bool {
        self.run(spread).is_some_and(|run| run.is_authentic(object))
    }

    /// The state directory's copy of a run, if it is authentic.
    pub fn mirrored(&self, spread: &Spread) -> Option<bytes::Bytes> {
        self.shelf
            .mirrored(self.run(spread)?)
            .filter(|object| self.is_authentic(spread, object))
    }
}
