//! What a branch has changed, as a merge would find it.

use annal_fs::{Caller, Errno};
use annal_history::{Delta, Difference, MAX_TEXT_BYTES, Note, Patch, difference, patch};
use annal_rows::acl::READ;
use annal_rows::{Error, Result, Side, View, path, unless};
use serde::{Deserialize, Serialize};

use super::changes::Part;
use super::{Merge, git};
use crate::{Excludes, Tools};

/// How the lines of a reflog start that tell of a new commit.
const COMMITTING: [&str; 6] = [
    "am",
    "cherry-pick",
    "commit",
    "merge",
    "rebase (pick)",
    "revert",
];

/// Paths are from the folder that is reviewed.
#[derive(Serialize, Deserialize)]
pub enum Finding {
    Note(Note),
    Patch(Patch),
    Commit {
        repository: Vec<u8>,
        id: String,
        subject: String,
    },
}

pub struct ReviewOrder<'a> {
    pub path: &'a [u8],
    pub branch: &'a str,
    pub exclude: &'a [String],
    /// Otherwise each difference is a note.
    pub with_patches: bool,
}

impl Tools<'_> {
    /// How many differences a review would list. `None` for the branch that this shows, and for one
    /// that cannot be reviewed.
    pub fn count_unmerged(&self, caller: &Caller, branch: &str) -> Option<u64> {
        let order = ReviewOrder {
            path: b"",
            branch,
            exclude: &[],
            with_patches: false,
        };
        let mut count = 0;
        let reviewed = self.review(caller, &order, &mut |finding| {
            count += u64::from(matches!(finding, Finding::Note(Note::Differs(_))));
            true
        });
        reviewed.ok().map(|()| count)
    }

    /// `accept` returns whether to go on.
    pub fn review(
        &self,
        caller: &Caller,
        order: &ReviewOrder,
        accept: &mut dyn FnMut(Finding) -> bool,
    ) -> Result<()> {
        let db = self.db();
        let _no_forgetting = db.erasing.read();
        self.names.require_present(order.path)?;
        let (target, source) = self.sides_of_merge(caller, order.branch)?;
        let one_at_a_time = self
            .branches
            .map(|branches| branches.exclude_merges([target, source]));
        let (base, _) = self.base_of(target, source)?;
        drop(one_at_a_time);
        let (theirs, _theirs_held) = db.freeze(&db.present_of(source))?;
        let (now, _now_held) = db.freeze(&self.names.base)?;
        let merge = Merge::new(db, &base.view, now.clone(), theirs);
        merge.require_found(order.path)?;
        let part = Part {
            path: merge.path_in(&merge.base, order.path)?,
            excludes: Excludes::new(order.exclude)?,
            ..Part::default()
        };
        let merge = Merge {
            ours: merge.base.clone(),
            ..merge
        };
        let changes = merge.their_changes(&part, &mut |note| accept(Finding::Note(note)))?;
        let mut tell = |finding| accept(finding).then_some(()).ok_or(Error::Stopped);
        let mut unreadable: Option<&[u8]> = None;
        for delta in &changes.deltas {
            if unreadable.is_some_and(|folder| path::below(&delta.path, folder).is_some()) {
                continue;
            }
            let shown = Delta {
                path: changes.shown(&delta.path),
                moved_from: delta
                    .moved_from
                    .as_ref()
                    .map(|from| path::below(from, &part.path).unwrap_or(from).to_vec()),
                ..delta.clone()
            };
            let sides = [(&merge.base, &delta.old), (&merge.theirs, &delta.new)]
                .map(|(view, side)| Some((view, side.as_ref()?)));
            if !may_read(caller, &now, sides)? {
                unreadable = Some(&delta.path);
                tell(Finding::Note(Note::Unreadable {
                    path: shown.path,
                    reason: "permission denied".into(),
                }))?;
            } else if git::is_own(&delta.path) && (delta.is_folder() || !git::is_top(delta)) {
                merge.tell_of_repository(&shown, order.with_patches, &mut tell)?;
            } else if let Some(difference) = difference(db, &shown, sides)?
                .filter(|_| !sides[1].is_some_and(|(_, new)| changes.on_the_way.contains(&new.ino)))
            {
                tell(if order.with_patches {
                    Finding::Patch(patch(db, difference, sides)?)
                } else {
                    Finding::Note(Note::Differs(difference))
                })?;
            }
        }
        Ok(())
    }
}

/// It takes the right on each side, and on the target as it is now.
fn may_read(caller: &Caller, now: &View, sides: [Option<(&View, &Side)>; 2]) -> Result<bool> {
    for (view, side) in sides.into_iter().flatten().filter(|_| !caller.is_root()) {
        let is_there = now.linked_inode(side.ino)?.is_some();
        for view in [view].into_iter().chain(is_there.then_some(now)) {
            if unless(Errno::ACCESS, view.require_reach(caller, side.ino, READ))?.is_none() {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

impl Merge<'_> {
    /// Of git's own files, only that some have changed is told, and the commits that its log has
    /// gained.
    fn tell_of_repository(
        &self,
        delta: &Delta,
        with_patches: bool,
        tell: &mut dyn FnMut(Finding) -> Result<()>,
    ) -> Result<()> {
        if git::is_top(delta) {
            let path = delta.path.clone();
            let difference = if delta.old.is_some() {
                Difference::Modified(path)
            } else {
                Difference::Added(path)
            };
            let remarks = vec!["its refs, HEAD or staged content differ".into()];
            return tell(if with_patches {
                Finding::Patch(Patch::remarking(difference, remarks))
            } else {
                Finding::Note(Note::Differs(difference))
            });
        }
        let Some(repository) = delta.path.strip_suffix(b"/logs/HEAD") else {
            return Ok(());
        };
        let read = |view, side: &Option<Side>| -> Result<String> {
            let text = side.as_ref().map_or(Ok(None), |side| {
                self.db.read_text((view, side), MAX_TEXT_BYTES)
            })?;
            Ok(String::from_utf8_lossy(&text.unwrap_or_default()).into())
        };
        let old = read(&self.base, &delta.old)?;
        let new = read(&self.theirs, &delta.new)?;
        let known: std::collections::HashSet<&str> = old.lines().collect();
        for line in new.lines().filter(|line| !known.contains(line)) {
            if let Some((id, message)) = line.split(' ').nth(1).zip(line.split_once('\t'))
                && let Some((what, subject)) = message.1.split_once(": ")
                && COMMITTING.iter().any(|start| what.starts_with(start))
            {
                tell(Finding::Commit {
                    repository: repository.into(),
                    id: id.into(),
                    subject: subject.into(),
                })?;
            }
        }
        Ok(())
    }
}
