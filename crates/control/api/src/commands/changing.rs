//! Commands that change a tree in one transaction.

use super::Proof;
use std::path::PathBuf;

use annal_volume::{Note, Outcome, Prefer, Selection, Undone};
use serde::{Deserialize, Serialize};

use crate::{Audit, Command, Concern, Needs, Permission, Reply, Spot, Viewer};

/// Makes a path what another is or was.
#[derive(Serialize, Deserialize)]
pub struct Restore {
    pub source: Spot,
    /// Without it, the source's own path.
    pub destination: Option<Vec<u8>>,
    /// Whether the destination's folder must exist.
    pub needs_folder: bool,
    pub selection: Selection,
}

impl Command for Restore {
    type Reply = ChangeReply;

    fn name(&self) -> &'static str {
        "restore"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Anyone
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        let mut paths = vec![&mut self.source.path];
        paths.extend(&mut self.destination);
        paths
    }

    fn needs(&self) -> Needs {
        Needs {
            writes: !self.selection.dry_run,
            concern: Concern::Content,
        }
    }

    fn audit(&self) -> Audit {
        unless_dry_run(&self.selection, Audit::always(""))
    }
}

/// Brings in what a branch has changed below a path.
#[derive(Serialize, Deserialize)]
pub struct Merge {
    pub path: Vec<u8>,
    pub branch: String,
    pub prefer: Option<Prefer>,
    pub selection: Selection,
}

impl Command for Merge {
    type Reply = ChangeReply;

    fn name(&self) -> &'static str {
        "merge"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::OwnerOfBranch(&self.branch)
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs {
            writes: !self.selection.dry_run,
            concern: Concern::Content,
        }
    }

    fn audit(&self) -> Audit {
        let about = Some(self.path.clone());
        unless_dry_run(
            &self.selection,
            Audit::Always {
                detail: self.branch.clone(),
                about,
            },
        )
    }
}

/// Reverses what one action or transaction did below a path.
#[derive(Serialize, Deserialize)]
pub struct Undo {
    pub path: Vec<u8>,
    pub undone: Undone,
    pub prefer: Option<Prefer>,
    pub selection: Selection,
}

impl Command for Undo {
    type Reply = ChangeReply;

    fn name(&self) -> &'static str {
        "undo"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Anyone
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs {
            writes: !self.selection.dry_run,
            concern: Concern::Content,
        }
    }

    fn audit(&self) -> Audit {
        let about = Some(self.path.clone());
        unless_dry_run(
            &self.selection,
            Audit::Always {
                detail: match self.undone {
                    Undone::Action(id) => id.to_string(),
                    Undone::Change(number) => number.to_string(),
                },
                about,
            },
        )
    }
}

/// Makes a folder mirror an outside tree.
#[derive(Serialize, Deserialize)]
pub struct Import {
    pub source: ImportSource,
    /// For the import that this one displaces from the last few.
    pub proof: Proof,
    pub path: Vec<u8>,
    pub selection: Selection,
}

impl Command for Import {
    type Reply = ChangeReply;

    fn name(&self) -> &'static str {
        "import"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        // Even a dry run reads the source into a draft.
        Needs::to_write(Concern::Content)
    }

    fn audit(&self) -> Audit {
        let about = Some(self.path.clone());
        unless_dry_run(
            &self.selection,
            Audit::Always {
                detail: String::new(),
                about,
            },
        )
    }
}

/// A folder, or a stream with a tar.
#[derive(Serialize, Deserialize)]
pub struct ImportSource {
    /// It travels beside the request, and never to another machine.
    #[serde(skip)]
    pub opened: Option<std::os::fd::OwnedFd>,
    /// Its own path, by which the volume's mounts and stores inside it are left out.
    #[serde(with = "crate::path_bytes")]
    pub path: PathBuf,
    pub scope: annal_archive::Scope,
}

fn unless_dry_run(selection: &Selection, audit: Audit) -> Audit {
    if selection.dry_run {
        Audit::Never
    } else {
        audit
    }
}

#[derive(Serialize, Deserialize)]
pub enum ChangeReply {
    /// Its path starts at the tree that is changed.
    Note(Note),
    Outcome(Outcome),
    /// Why the collection that follows a backup has failed.
    NothingFreed(String),
}

impl Reply for ChangeReply {
    fn shown_to(self, viewer: &Viewer) -> Option<Self> {
        match self {
            Self::Note(_) => Some(self),
            Self::Outcome(outcome) => Some(Self::Outcome(Outcome {
                path: viewer.path(&outcome.path)?,
                ..outcome
            })),
            Self::NothingFreed(_) => viewer.is_admin.then_some(self),
        }
    }

    fn user(&self) -> Option<u32> {
        None
    }
}
