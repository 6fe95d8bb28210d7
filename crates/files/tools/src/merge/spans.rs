//! Cutting an action into spans that can each be reversed by one merge.
//!
//! Others may have worked between an action's transactions. As long as they kept to other files, the
//! difference between its two ends, less theirs, is just what it did. Where both changed one thing,
//! a span ends. Reversing each transaction alone was rejected: two builds side by side would take
//! a merge for every write.

use std::collections::HashSet;

use annal_history::Delta;
use annal_rows::{
    Action, ActionId, Change, Database, Ino, Name, ROOT, Result, Seq, View, declined,
    require_wanted,
};

const MAX_SPANS: usize = 2000;
/// About what a changed name or inode costs here.
const BYTES_PER_CHANGE: usize = 256;

/// What some transactions have changed.
#[derive(Clone, Default)]
pub(super) struct Footprint {
    inodes: HashSet<Ino>,
    names: HashSet<Name>,
    /// Those that the names are in.
    folders: HashSet<Ino>,
}

impl Footprint {
    pub fn has(&self, delta: &Delta) -> bool {
        delta.sides().any(|side| self.inodes.contains(&side.ino))
    }

    /// The folders that lead to what has been changed, in some trees.
    pub fn ways_in(&self, views: [&View; 2]) -> Result<HashSet<Ino>> {
        let mut ways = HashSet::new();
        for view in views {
            let mut climbed = HashSet::new();
            let mut waiting: Vec<Ino> = self.inodes.iter().copied().collect();
            while let Some(ino) = waiting.pop() {
                let Some(inode) = view.linked_inode(ino)?.filter(|_| ino != ROOT) else {
                    continue;
                };
                for name in view.names(ino, &inode) {
                    let folder = name?.folder;
                    waiting.extend(climbed.insert(folder).then_some(folder));
                }
            }
            ways.extend(climbed);
        }
        Ok(ways)
    }

    fn meets(&self, change: &Change) -> bool {
        self.inodes.contains(&change.ino())
            || self.folders.contains(&change.ino())
            || change
                .names()
                .any(|name| self.names.contains(name) || self.inodes.contains(&name.folder))
    }

    fn add(&mut self, change: &Change) {
        self.inodes.insert(change.ino());
        for name in change.names() {
            self.folders.insert(name.folder);
            self.names.insert(name.clone());
        }
    }

    fn weight(&self) -> usize {
        (self.inodes.len() + self.names.len()) * BYTES_PER_CHANGE
    }
}

pub(super) struct Span {
    pub first: Seq,
    pub last: Seq,
    /// What the action changed in it.
    pub own: Footprint,
    /// Whether others changed anything.
    pub is_shared: bool,
}

/// Oldest first. There are none if all that it did has been forgotten.
pub(super) fn spans_of(
    db: &Database,
    view: &View,
    (id, action): (ActionId, &Action),
) -> Result<Vec<Span>> {
    let mut spans: Vec<Span> = Vec::new();
    // Since the start of the last span.
    let mut others = Footprint::default();
    let mut have_met = false;
    for row in db.tables.moments(action.first) {
        require_wanted()?;
        let (seq, mut moment) = row?;
        if seq > action.last || view.branch_at(seq) != Some(action.branch) {
            break;
        }
        let is_own = moment.action == id;
        // A version changes no file, and what is forgotten is at neither end.
        moment.changes.retain(|change| match change {
            Change::Saved(_) => false,
            Change::Touched(_) => !is_own,
            _ => true,
        });
        if moment.branch != action.branch || moment.changes.is_empty() {
            continue;
        }
        if !is_own {
            for change in &moment.changes {
                have_met |= spans.last().is_some_and(|span| span.own.meets(change));
                others.add(change);
            }
        } else {
            if spans.is_empty()
                || have_met
                || moment.changes.iter().any(|change| others.meets(change))
            {
                spans.push(Span {
                    first: seq,
                    last: seq,
                    own: Footprint::default(),
                    is_shared: false,
                });
                others = Footprint::default();
                have_met = false;
            }
            let span = spans.last_mut().expect("one was begun");
            span.last = seq;
            span.is_shared = !others.inodes.is_empty();
            for change in &moment.changes {
                span.own.add(change);
            }
        }
        let weight = others.weight() + spans.last().map_or(0, |span| span.own.weight());
        if spans.len() > MAX_SPANS || weight > db.memory_bytes.max(64 << 20) / 2 {
            return Err(declined(
                format!(
                    "too much happened during {id}, or in the same files, to tell it from the rest"
                ),
                format!(
                    "`annal restore PATH@@={}` brings back the moment before it",
                    action.first.0 - 1
                ),
            ));
        }
    }
    Ok(spans)
}
