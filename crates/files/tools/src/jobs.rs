//! Giving a job its branch.

use annal_fs::Caller;
use annal_rows::{JobRecord, MAIN, Result, Ticket, declined};
use serde::{Deserialize, Serialize};

use crate::Tools;

/// What a job finds when it begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobStart {
    NewBranch,
    OldBranch,
    /// The last job on the branch has succeeded, and no other was wanted.
    Done,
}

#[derive(Serialize, Deserialize)]
pub struct JobOrder {
    pub branch: String,
    /// The moment that a new branch starts from, if that is not now.
    pub from: Option<String>,
    pub ticket: Ticket,
    pub repeats_success: bool,
}

impl Tools<'_> {
    /// Makes the branch unless it exists. It waits for no store.
    pub fn begin_job(&self, caller: &Caller, author: u32, order: &JobOrder) -> Result<JobStart> {
        let db = self.db();
        let name = &order.branch;
        let own = self.names.branch_to_change()?;
        let Some(id) = db.catalog().branch_named(name) else {
            let job = JobRecord {
                owner: Some(author),
                ticket: Some(order.ticket),
                has_succeeded: false,
            };
            let from = order.from.as_deref();
            self.add_branch(caller, name, from, (None, Some(job)), &db.erasing.read())?;
            return Ok(JobStart::NewBranch);
        };
        let job = db.job_of(name).unwrap_or_default();
        let cause = if id == own || id == MAIN {
            "a job needs a branch of its own"
        } else if !caller.is_root() && job.owner != Some(author) {
            "the branch is someone else's"
        } else if db.watchers.lock().is_mounted(id) {
            "the branch is mounted, or another job is running on it"
        } else if job.has_succeeded && !order.repeats_success {
            return Ok(JobStart::Done);
        } else {
            db.leave_job(name, false)?;
            return Ok(JobStart::OldBranch);
        };
        Err(declined(cause, "choose another name"))
    }
}
