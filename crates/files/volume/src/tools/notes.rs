//! What the commands that work on trees are given, and what they tell.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use annal_fs::Errno;
use globset::{GlobBuilder, GlobSet};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::declined;
use crate::rows::View;

/// A large transaction holds up other writers, so it tells nothing until it has ended, and then at most this much.
const NOTES_DEFERRED: usize = 10_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    /// Patterns for what to leave alone. One without a `/` matches a name at any depth.
    pub exclude: Vec<String>,
    pub dry_run: bool,
    /// Whether it may replace what has no history, which cannot be undone.
    pub is_confirmed: bool,
    /// Otherwise a file whose content is replaced is dated now.
    pub keeps_times: bool,
}

/// Paths are from the root of the tree in question: empty, or `/a/b`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Difference {
    Added(Vec<u8>),
    Modified(Vec<u8>),
    Deleted(Vec<u8>),
    Renamed(Vec<u8>, Vec<u8>),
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

pub(crate) fn tell(notes: Notes, note: Note) -> Result<()> {
    if notes(note) { Ok(()) } else { Err(Errno::INTR.into()) }
}

/// Runs `work` with notes that wait until it has ended.
pub(super) fn deferring<T>(notes: Notes, work: impl FnOnce(Notes) -> T) -> T {
    let mut waiting = Vec::new();
    let result = work(&mut |note| {
        waiting.extend((waiting.len() < NOTES_DEFERRED).then_some(note));
        true
    });
    waiting.into_iter().all(notes);
    result
}

/// What a restore, a merge, an undo or an import did, or would do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub added: u64,
    pub modified: u64,
    pub deleted: u64,
    pub renamed: u64,
    /// If there are any, nothing has changed.
    pub conflicts: u64,
    pub unreadable: u64,
    /// What was changed, from the volume's root.
    pub path: Vec<u8>,
    /// The number of the transaction, if there was one and it can be undone.
    pub change: Option<u64>,
}

impl Outcome {
    /// `around` are the moments before and after the transaction.
    pub(super) fn made_between(self, around: Option<[View; 2]>) -> Self {
        Self { change: around.map(|[_, after]| after.until()), ..self }
    }

    pub(super) fn count(&mut self, difference: &Difference) {
        *match difference {
            Difference::Added(_) => &mut self.added,
            Difference::Modified(_) => &mut self.modified,
            Difference::Deleted(_) => &mut self.deleted,
            Difference::Renamed(..) => &mut self.renamed,
        } += 1;
    }
}

/// What a [`Selection`] leaves alone.
#[derive(Clone, Default)]
pub struct Excludes(GlobSet);

impl Excludes {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let refusal = |error: globset::Error| {
            declined(error.to_string(), "write a pattern like *.o, node_modules or docs/**/*.pdf")
        };
        let glob = |pattern: &String| {
            let pattern = pattern.trim_end_matches('/');
            let whole = match pattern.contains('/') {
                true => pattern.trim_start_matches("./").trim_start_matches('/').to_owned(),
                false => format!("**/{pattern}"),
            };
            GlobBuilder::new(&whole).literal_separator(true).build()
        };
        patterns
            .iter()
            .map(glob)
            .collect::<std::result::Result<Vec<_>, _>>()
            .and_then(GlobSet::new)
            .map(Self)
            .map_err(refusal)
    }

    pub fn covers(&self, path: &[u8]) -> bool {
        !self.0.is_empty() && path.get(1..).is_some_and(|relative| self.0.is_match(OsStr::from_bytes(relative)))
    }
}
