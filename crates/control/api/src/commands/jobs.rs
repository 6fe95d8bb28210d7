//! Commands for the branches of jobs, and for reviewing a branch.

use annal_volume::{Finding, JobOrder, JobStart, Ticket};
use serde::{Deserialize, Serialize};

use crate::{Audit, Command, Concern, Needs, Permission};

#[derive(Serialize, Deserialize)]
pub struct BeginJob(pub JobOrder);

impl Command for BeginJob {
    type Reply = JobStart;

    fn name(&self) -> &'static str {
        "run"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::MemberAtRoot
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Content)
    }

    fn audit(&self) -> Audit {
        Audit::always(&self.0.branch)
    }
}

#[derive(Serialize, Deserialize)]
pub struct EndJob {
    pub branch: String,
    pub fate: Fate,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Fate {
    Leave {
        has_succeeded: bool,
    },
    /// Without its ticket, the branch goes in the trash.
    Discard(Option<Ticket>),
}

impl Command for EndJob {
    type Reply = ();

    fn name(&self) -> &'static str {
        match self.fate {
            Fate::Leave { .. } => "run",
            Fate::Discard(_) => "branch delete",
        }
    }

    fn permission(&self) -> Permission<'_> {
        Permission::OwnerOfBranch(&self.branch)
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Stores)
    }

    fn audit(&self) -> Audit {
        match self.fate {
            Fate::Leave { .. } => Audit::IfItFails,
            Fate::Discard(_) => Audit::always(&self.branch),
        }
    }
}

/// What a branch has changed at or below a path, since it and the target were the same.
#[derive(Serialize, Deserialize)]
pub struct Review {
    pub path: Vec<u8>,
    pub branch: String,
    pub exclude: Vec<String>,
    pub with_patches: bool,
}

impl Command for Review {
    type Reply = Finding;

    fn name(&self) -> &'static str {
        "review"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::OwnerOfBranch(&self.branch)
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Content)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}
