//! What is remembered about a branch that a job has run on.

use serde::{Deserialize, Serialize};

use super::Authority;
use crate::{Database, Result, TrashId};

/// A secret of the command that made a job's branch.
pub type Ticket = [u8; 16];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobRecord {
    /// If a job made the branch, who started that. They may merge and delete it.
    pub owner: Option<u32>,
    /// While all that the branch has is the work of one run. Only that may drop it without the
    /// trash, or a script could destroy any branch by running a job on it.
    pub ticket: Option<Ticket>,
    /// Its last run.
    pub has_succeeded: bool,
}

impl Database {
    pub fn job_of(&self, branch: &str) -> Option<JobRecord> {
        let catalog = self.catalog();
        catalog.branches[&catalog.branch_named(branch)?].job.clone()
    }

    /// For a branch that is to stay as its job has left it.
    pub fn leave_job(&self, branch: &str, has_succeeded: bool) -> Result<()> {
        self.edit_catalog(|catalog| {
            let id = catalog.require_branch(branch)?;
            catalog.change_branch(id, |branch| {
                let job = branch.job.get_or_insert_default();
                job.ticket = None;
                job.has_succeeded = has_succeeded;
            });
            Ok(())
        })?;
        self.sync()
    }

    /// Without its ticket, the branch goes in the trash. It waits for no store: after a crash the
    /// branch may be back, and nothing else is lost.
    pub fn discard_job(&self, branch: &str, ticket: Option<Ticket>) -> Result<Option<TrashId>> {
        let own = self.job_of(branch).and_then(|job| job.ticket);
        let authority = if own.is_some() && own == ticket {
            Authority::Passphrase
        } else {
            Authority::Account
        };
        self.remove_branch(branch, authority)
    }
}
