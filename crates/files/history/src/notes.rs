//! What a command tells as it goes through a tree.

use annal_rows::{Error, Result};
use serde::{Deserialize, Serialize};

/// Paths are from the root of the tree in question: empty, or `/a/b`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Difference {
    Added(Vec<u8>),
    Modified(Vec<u8>),
    Deleted(Vec<u8>),
    Renamed(Vec<u8>, Vec<u8>),
}

impl Difference {
    /// For a rename, the new one.
    pub fn path(&self) -> &[u8] {
        let (Self::Added(path)
        | Self::Modified(path)
        | Self::Deleted(path)
        | Self::Renamed(_, path)) = self;
        path
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    Progress {
        done: u64,
        total: u64,
    },
    Differs(Difference),
    Conflict {
        path: Vec<u8>,
        reason: String,
        /// The first of the lines that conflict, if it is about lines.
        lines: Vec<u8>,
    },
    /// Left alone on purpose.
    Skipped {
        path: Vec<u8>,
        reason: String,
    },
    /// Left alone because it could not be read.
    Unreadable {
        path: Vec<u8>,
        reason: String,
    },
}

/// Takes each note, and returns whether to go on.
pub type Notes<'a> = &'a mut dyn FnMut(Note) -> bool;

pub fn tell(notes: Notes, note: Note) -> Result<()> {
    if notes(note) {
        Ok(())
    } else {
        Err(Error::Stopped)
    }
}
