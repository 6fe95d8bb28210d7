//! Restore, merge, undo, import and export, and the making of snapshots and branches.
//!
//! Each reads views that stay as they are, and changes one branch in one large transaction. No
//! kernel stands in front of them, so they check access themselves. Going through the file system
//! interface was rejected: it would copy content that can be shared, and a crash could leave half
//! of the job done.

mod backups;
mod export;
mod graft;
mod import;
mod jobs;
mod merge;
mod naming;
mod order;
mod restore;
mod switching;

use std::sync::Arc;

use annal_branch::{Branch, Branches};
use annal_history::Namespace;
use annal_rows::{Database, Result};
use annal_team::Team;

pub use export::{Exported, FileData};
pub use jobs::{JobOrder, JobStart};
pub use merge::{Finding, Prefer, Reconnected, Reconnection, ReviewOrder, Undone};
pub use naming::checked_name;
pub use order::{Excludes, Outcome, Selection};
pub use switching::switch_history;

/// What the tools work on: the views of one mount, and the branch behind it.
#[derive(Clone, Copy)]
pub struct Tools<'a> {
    pub names: &'a Namespace,
    /// `None` in a follower, where a tool can only say what it would do.
    pub branches: Option<&'a Branches>,
    pub team: &'a Team,
}

impl<'a> Tools<'a> {
    fn db(&self) -> &'a Arc<Database> {
        &self.names.db
    }

    fn branches(&self) -> Result<&'a Branches> {
        self.db().log().require_writable()?;
        Ok(self.branches.expect("only a writer is writable"))
    }

    fn branch_to_change(&self) -> Result<Arc<Branch>> {
        Ok(self.branches()?.get(self.names.branch_to_change()?))
    }
}
