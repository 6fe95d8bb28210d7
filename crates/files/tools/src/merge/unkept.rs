//! A folder without history in a merge, such as `node_modules` or a build's output. A mixture of two
//! would be neither, so it is taken whole or not at all.

use std::collections::HashSet;

use annal_history::Delta;
use annal_rows::{Ino, Result, Side, View, path};

use super::changes::{Choice, Gatherer};
use super::{Merge, Prefer};

/// Whether a branch was made from a moment that had not kept what was in a folder. It then got an
/// empty one, and the old one was left with its entries and no name.
fn has_never_had(view: &View, old: &Side) -> Result<bool> {
    let inode = view.find_inode(old.ino)?;
    Ok(inode.is_some_and(|inode| inode.links == 0 && inode.size > 0))
}

impl Gatherer<'_> {
    /// For a folder whose history is off on some side.
    pub(super) fn choose_unkept(&mut self, delta: &Delta) -> Result<Choice> {
        let merge = self.merge;
        if self
            .whole
            .as_ref()
            .is_some_and(|top| path::below(&delta.path, top).is_some())
        {
            return Ok(Choice::Take);
        }
        let old = delta.old.as_ref();
        let new = delta.new.as_ref();
        let ours = merge.counterpart(delta)?;
        // A replica would lose even its dates to whatever is passed over.
        if merge.is_reconnection() && !self.ours.has_changed([old, ours.as_ref()], |_| true)? {
            self.whole = Some(delta.path.clone());
            return Ok(Choice::Take);
        }
        let lacks = |view| old.map_or(Ok(false), |old| has_never_had(view, old));
        let has_gap = lacks(&merge.theirs)? || lacks(&merge.ours)?;
        let is_unchanged = if has_gap {
            new.is_none_or(|new| new.inode.size == 0)
        } else {
            !self.theirs.has_changed([old, new], |_| true)?
        };
        if (is_unchanged && (has_gap || delta.moved_from.is_none()))
            || (new.is_none() && ours.is_none())
        {
            return Ok(Choice::Ignore);
        }
        if is_unchanged || !(has_gap || self.ours.has_changed([old, ours.as_ref()], |_| true)?) {
            self.whole = Some(delta.path.clone());
            return Ok(Choice::Take);
        }
        match new {
            Some(new) if merge.prefer == Some(Prefer::Theirs) => {
                self.whole = Some(delta.path.clone());
                self.changes.replacing.insert(new.ino);
                self.add_anew(delta)
            }
            _ => {
                self.passed_over.extend(new.map(|new| new.ino));
                Ok(Choice::Skip(
                    "its history is off and the two sides differ, so the target's stays whole",
                ))
            }
        }
    }
}

impl Merge<'_> {
    /// A move into a folder without history looks like a deletion, and would be one if that folder
    /// is not taken. A reconnection puts the folder beside the target's.
    pub(super) fn spare_what_was_moved(
        &self,
        deltas: &mut Vec<Delta>,
        passed_over: &HashSet<Ino>,
    ) -> Result<()> {
        if passed_over.is_empty() || self.is_reconnection() {
            return Ok(());
        }
        for delta in std::mem::take(deltas) {
            let is_moved = match (&delta.old, &delta.new) {
                (Some(old), None) if self.theirs.linked_inode(old.ino)?.is_some() => {
                    let above = self.theirs.ancestry(old.ino)?;
                    above.iter().any(|(folder, _)| passed_over.contains(folder))
                }
                _ => false,
            };
            if !is_moved {
                deltas.push(delta);
            }
        }
        Ok(())
    }
}
