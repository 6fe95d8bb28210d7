//! What the commands that change trees are given, and what they report.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use annal_history::{Difference, Notes};
use annal_rows::{Result, Seq, declined};
use globset::{GlobBuilder, GlobSet};
use serde::{Deserialize, Serialize};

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

/// Runs `work` with notes that wait until it has ended.
pub(crate) fn deferring<T>(notes: Notes, work: impl FnOnce(Notes) -> T) -> T {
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
    pub(crate) fn made_by(self, transaction: Option<Seq>) -> Self {
        Self { change: transaction.map(u64::from), ..self }
    }

    pub(crate) fn count(&mut self, difference: &Difference) {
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
