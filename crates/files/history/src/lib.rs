//! Moments, versions, comparing and searching. It only reads, through views.
//!
//! A save appends an event under its folder and name, and reads nothing. Versions are worked out
//! from those events when someone asks. Keeping a list for each path was rejected: renaming a
//! folder would have to touch all that is below it.

mod cache;
mod compare;
mod lineage;
mod moment;
mod namespace;
mod notes;
mod removal;
mod report;
mod resolve;
mod search;

use std::sync::Arc;

use annal_rows::{BranchId, Database, Ino, Result};

pub use compare::{Comparison, Delta, Dirty, MAX_PATH_BYTES, Visitor, walk_tree};
pub use lineage::{Lineages, Tracer};
pub use moment::{Step, local_time, parse_instant, parse_steps};
pub use namespace::{DOTS, FilesOptions, Namespace, Node, Subject, join_node, split_node};
pub use notes::{Difference, Note, Notes, tell};
pub use report::{
    ActionInfo, ActionQuery, BlamedLine, ChangeKind, DiffOrder, Effect, FolderChange,
    MAX_TEXT_BYTES, Patch, VersionInfo, difference, patch,
};
pub use resolve::{Question, Target};
pub use search::{Feed, Piece, Span, Text, TextInfo, Verdict};

/// Whoever knows of changes to open files that are in no version yet. An answer must include them,
/// since the close that ends the last save may still be on its way.
pub trait OpenFiles: Send + Sync {
    /// Gives one file a version, if it needs one.
    fn settle(&self, branch: BranchId, ino: Ino) -> Result<()>;

    fn settle_all(&self) -> Result<()>;
}

/// A volume's past, and what has been worked out about it.
pub struct History {
    pub db: Arc<Database>,
    lineages: cache::LineageCache,
    /// `None` in a follower.
    open_files: Option<Box<dyn OpenFiles>>,
}

impl History {
    pub fn new(db: Arc<Database>, open_files: Option<Box<dyn OpenFiles>>) -> Arc<Self> {
        Arc::new(Self {
            lineages: cache::LineageCache::new(db.memory_bytes / 32),
            db,
            open_files,
        })
    }

    /// Lets go of what nobody has used for a while. Call it every second.
    pub fn tick(&self) {
        for watcher in self.db.all_watchers() {
            watcher.release_idle();
        }
        self.lineages.release_idle();
    }

    fn open_files(&self) -> Option<&dyn OpenFiles> {
        self.open_files
            .as_deref()
            .filter(|_| self.db.log().is_writable())
    }

    fn settle_all(&self) -> Result<()> {
        match self.open_files() {
            Some(open) => open.settle_all(),
            None => Ok(()),
        }
    }
}
