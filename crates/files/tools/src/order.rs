//! What the commands that change trees are given, and what they report.

use std::sync::Arc;

use annal_history::{Difference, Notes};
use annal_matcher::{Matcher, Syntax};
use annal_rows::{ActionId, Result, Seq, declined};
use serde::{Deserialize, Serialize};

/// A large transaction holds up other writers, so it tells nothing until it has ended, and then at
/// most this much.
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
    /// Whether a merge or an undo writes both sides of lines that conflict, between markers.
    pub writes_markers: bool,
}

/// Runs `work` with notes that wait until it has ended.
pub(crate) fn deferring<T>(notes: Notes, work: impl FnOnce(Notes) -> T) -> T {
    let mut waiting = Vec::new();
    let result = work(&mut |note| {
        if waiting.len() < NOTES_DEFERRED {
            waiting.push(note);
        }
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
    /// The files that have been given markers.
    pub marked: u64,
    /// The things that a merge or an undo has named, and not taken.
    pub skipped: u64,
    pub unreadable: u64,
    /// Of an import: the content that it had to read, and what was new of it, once compressed.
    pub read_bytes: u64,
    pub stored_bytes: u64,
    /// What was changed, from the volume's root.
    pub path: Vec<u8>,
    /// The number of the transaction, if there was one and it can be undone.
    pub change: Option<u64>,
    /// The same as an action.
    pub action: Option<ActionId>,
}

impl Outcome {
    pub(crate) fn made_by(self, transaction: Option<Seq>, action: ActionId) -> Self {
        Self {
            change: transaction.map(u64::from),
            action: transaction.map(|_| action),
            ..self
        }
    }

    pub fn count(&mut self, difference: &Difference) {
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
pub struct Excludes(Option<Arc<Matcher>>);

impl Excludes {
    pub fn new(patterns: &[String]) -> Result<Self> {
        if patterns.is_empty() {
            return Ok(Self(None));
        }
        let from_the_top = |pattern: &String| {
            let pattern = pattern.trim_end_matches('/');
            if pattern.contains('/') {
                pattern
                    .trim_start_matches("./")
                    .trim_start_matches('/')
                    .into()
            } else {
                format!("**/{pattern}").into_bytes()
            }
        };
        match Matcher::of_globs(
            Syntax::PathGlob,
            patterns.iter().map(from_the_top).collect(),
        ) {
            Ok(matcher) => Ok(Self(Some(Arc::new(matcher)))),
            Err(error) => {
                let pattern = error
                    .pattern
                    .map_or(String::new(), |at| format!(" {:?}", patterns[at]));
                let hint = "write a pattern like *.o, node_modules or docs/**/*.pdf";
                Err(declined(
                    format!("cannot exclude{pattern}: {}", error.cause),
                    hint,
                ))
            }
        }
    }

    /// Whether it covers a path, or a folder above that.
    pub fn hides(&self, path: &[u8]) -> bool {
        let ends = (0..=path.len()).filter(|end| path.get(*end).is_none_or(|byte| *byte == b'/'));
        self.0.is_some() && ends.into_iter().any(|end| self.covers(&path[..end]))
    }

    /// The path is empty, or starts with a `/`.
    pub fn covers(&self, path: &[u8]) -> bool {
        match (&self.0, path.get(1..)) {
            (Some(matcher), Some(relative)) => matcher.is_match(relative),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_excluded_at_any_depth_and_a_path_from_the_top() {
        for (pattern, path, is_covered) in [
            ("*.o", &b"/a/b/c.o"[..], true),
            ("*.o", b"/\xff.o", true),
            ("*.o", b"/a.o/b", false),
            ("caf?", "/café".as_bytes(), true),
            ("build/", b"/src/build", true),
            ("./docs/*.pdf", b"/docs/a.pdf", true),
            ("docs/*.pdf", b"/docs/old/a.pdf", false),
            ("docs/*.pdf", b"/src/docs/a.pdf", false),
            ("docs/**/*.pdf", b"/docs/a.pdf", true),
            ("docs/**/*.pdf", b"/docs/x/y/a.pdf", true),
            ("docs/**", b"/docs/x/y", true),
            ("docs/**", b"/docs", false),
            ("{a,b}[!x]", b"/d/by", true),
            ("*", b"", false),
        ] {
            assert_eq!(
                Excludes::new(&[pattern.into()]).unwrap().covers(path),
                is_covered,
                "{pattern}"
            );
        }
        assert!(Excludes::new(&["[a".into()]).is_err());
    }
}
