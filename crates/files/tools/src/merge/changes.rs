//! Finding what a branch has changed, and which of that a merge is to take.

use std::collections::{BTreeMap, HashMap, HashSet};

use annal_fs::{Errno, Kind};
use annal_history::{Comparison, Delta, Dirty, Note, Notes, tell};
use annal_rows::{Ino, Name, ROOT, Result, RowKey, Seq, Side, View, declined, path, unless};

use super::spans::Footprint;
use super::{Merge, Prefer};
use crate::Excludes;

/// About what a changed entry costs while it is planned.
const BYTES_PER_CHANGE: usize = 1024;

/// The part of the volume that is merged.
pub(super) struct Part {
    /// As the target has it. The other trees may have the same folder under another name.
    pub path: Vec<u8>,
    pub excludes: Excludes,
    /// If set, the rest is what other actions did meanwhile.
    pub only: Option<Footprint>,
}

impl Part {
    pub fn everything() -> Self {
        Self {
            path: Vec::new(),
            excludes: Excludes::default(),
            only: None,
        }
    }
}

#[derive(Default)]
pub(super) struct Changes {
    /// Each folder comes before what is in it.
    pub deltas: Vec<Delta>,
    /// The branch's folders that are among the deltas only because they lead to what is merged.
    pub on_the_way: HashSet<Ino>,
    /// Whether something was left that a later merge could take.
    pub is_partial: bool,
    /// Those that are no conflict of the entry itself.
    pub conflicts: Vec<(Vec<u8>, String)>,
    /// The part's path on the branch.
    top: Vec<u8>,
}

impl Changes {
    /// A path of the branch as the user is told of it: from the top of the part.
    pub fn shown(&self, path: &[u8]) -> Vec<u8> {
        path::below(path, &self.top).unwrap_or_default().to_vec()
    }
}

enum Choice {
    Take,
    /// A folder that stays as it is, although some of what is in it is taken.
    Pass,
    /// For a later merge. The reason is told unless it is plain.
    Leave(Option<&'static str>),
    /// No merge takes it.
    Skip(&'static str),
    Conflict(&'static str),
}

impl Merge<'_> {
    pub(super) fn their_changes(&self, part: &Part, notes: Notes) -> Result<Changes> {
        let db = &**self.db;
        let root = |view: &View| -> Result<_> {
            Ok(Some(Side {
                name: Name::default(),
                ino: ROOT,
                inode: view.inode(ROOT)?,
            }))
        };
        let old_top = self.path_in(&self.base, &part.path)?;
        let mut changes = Changes {
            top: self.path_in(&self.theirs, &part.path)?,
            ..Changes::default()
        };
        let ways = part
            .only
            .as_ref()
            .map(|own| own.ways_in([&self.base, &self.theirs]))
            .transpose()?;
        let is_foreign = |delta: &Delta| {
            part.only
                .as_ref()
                .zip(ways.as_ref())
                .is_some_and(|(own, ways)| {
                    !own.has(delta)
                        && !delta
                            .new
                            .as_ref()
                            .is_some_and(|new| ways.contains(&new.ino))
                        && !(delta.sides().count() == 2
                            && delta.sides().any(|side| ways.contains(&side.ino)))
                })
        };
        let dirty = Dirty::between(db, &self.base, &self.theirs, ROOT)?;
        let comparison = Comparison {
            db,
            old: &self.base,
            new: &self.theirs,
            dirty,
            roots: Some((ROOT, ROOT)),
        };
        comparison.walk(
            b"",
            root(&self.base)?,
            root(&self.theirs)?,
            &mut |delta: &Delta| {
                if !delta.is_folder() && self.is_unchanged(delta)? {
                    return Ok(false);
                }
                let choice = if is_foreign(delta) {
                    Choice::Leave(None)
                } else {
                    self.choose(delta, part, &old_top, &changes.top)?
                };
                changes.is_partial |= matches!(choice, Choice::Pass | Choice::Leave(_));
                match choice {
                    Choice::Take
                        if changes.deltas.len()
                            >= db.memory_bytes.max(64 << 20) / BYTES_PER_CHANGE =>
                    {
                        let cause =
                            format!("it would change more than {} entries", changes.deltas.len());
                        return Err(declined(
                            cause,
                            "go one folder at a time, or raise `annal mount --memory`",
                        ));
                    }
                    Choice::Take => changes.deltas.push(delta.clone()),
                    Choice::Pass => {
                        if let Some(new) = &delta.new {
                            changes.on_the_way.insert(new.ino);
                            changes.deltas.push(Delta {
                                moved_from: None,
                                ..delta.clone()
                            });
                        }
                    }
                    Choice::Leave(None) => return Ok(false),
                    Choice::Conflict(reason) => {
                        changes.conflicts.push((delta.path.clone(), reason.into()));
                        return Ok(false);
                    }
                    Choice::Leave(Some(reason)) | Choice::Skip(reason) => {
                        tell(
                            notes,
                            Note::Skipped {
                                path: changes.shown(&delta.path),
                                reason: reason.into(),
                            },
                        )?;
                        return Ok(false);
                    }
                }
                Ok(true)
            },
        )?;
        self.join_renames(&mut changes.deltas)?;
        Ok(changes)
    }

    /// What another tree calls one of the target's paths: it follows the nearest folder that both
    /// have.
    pub(super) fn path_in(&self, other: &View, path: &[u8]) -> Result<Vec<u8>> {
        let mut folder = path;
        while let Some((parent, _)) = path::split(folder) {
            let entry = unless(Errno::NODATA, self.ours.walk(folder))?.flatten();
            if let Some(entry) = entry.filter(|entry| entry.kind == Kind::Folder)
                && other.linked_inode(entry.ino)?.is_some()
            {
                return Ok([&other.path_of(entry.ino)?, &path[folder.len()..]].concat());
            }
            folder = parent;
        }
        Ok(path.to_vec())
    }

    /// A hidden base has rows of its own for what it was given, so equal files need not have equal
    /// rows.
    fn is_unchanged(&self, delta: &Delta) -> Result<bool> {
        let (Some(old), Some(new), None) = (&delta.old, &delta.new, &delta.moved_from) else {
            return Ok(false);
        };
        if old.ino != new.ino || self.base.rules(old.ino)? != self.theirs.rules(new.ino)? {
            return Ok(false);
        }
        let before = (&self.base, old);
        let after = (&self.theirs, new);
        Ok(old.inode == new.inode
            || (old.inode.modified == new.inode.modified
                && old.inode.links == new.inode.links
                && self.db.shares_content(before, after)?
                && self.db.has_same_attributes(before, after)?))
    }

    /// `old_top` and `top` are the part's paths in the base and on the branch.
    fn choose(&self, delta: &Delta, part: &Part, old_top: &[u8], top: &[u8]) -> Result<Choice> {
        let inside = path::below(&delta.path, top);
        let leads_there = path::below(top, &delta.path).is_some();
        if inside.is_none() && !(leads_there && delta.is_folder()) {
            return Ok(Choice::Leave(None));
        }
        let is_of_others = part.only.as_ref().is_some_and(|own| !own.has(delta));
        if self.would_drop_an_object(delta)? || self.only_refreshes_an_index(delta)? {
            return Ok(Choice::Leave(None));
        }
        let ours = match &delta.old {
            Some(old) if old.is_folder() || !part.path.is_empty() => {
                self.ours.linked_inode(old.ino)?
            }
            _ => None,
        };
        if delta
            .sides()
            .map(|side| &side.inode)
            .chain(&ours)
            .any(|inode| inode.history_off.is_some())
        {
            return Ok(Choice::Skip("its history is off"));
        }
        if delta.sides().any(|side| side.name.name == b".git") {
            if !self.is_undo {
                return Ok(Choice::Skip("git's own files are not merged"));
            } else if !part.excludes.covers(inside.unwrap_or_default())
                && self.have_both_used(delta)?
            {
                return Ok(self.unless_ours_win("git has worked in it since, and its refs and index go back only as a whole; `git reflog` has the commits"));
            }
        }
        let Some(inside) = inside else {
            // A new folder on the way is needed for what is in it.
            return Ok(match delta.old {
                Some(_) => Choice::Pass,
                None if unless(Errno::NODATA, self.theirs.walk(top))?
                    .flatten()
                    .is_some() =>
                {
                    Choice::Take
                }
                None => Choice::Leave(None),
            });
        };
        if inside.is_empty() && delta.is_folder() && delta.moved_from.as_deref() == Some(old_top) {
            return Ok(Choice::Pass);
        }
        let came_from = delta
            .moved_from
            .as_ref()
            .map(|from| path::below(from, old_top));
        if came_from == Some(None) {
            return Ok(Choice::Leave(Some(
                "it was moved here from outside this folder",
            )));
        }
        if part.excludes.covers(inside)
            || came_from
                .flatten()
                .is_some_and(|from| part.excludes.covers(from))
        {
            return Ok(Choice::Leave(Some("it is excluded")));
        }
        if let (Some(old), Some(ours)) = (&delta.old, &ours)
            && !part.path.is_empty()
            && !ours.has_other_names()
            && path::below(&self.ours.path_of(old.ino)?, &part.path).is_none()
            && !self.has_replacement(old, &part.path)?
        {
            return Ok(Choice::Leave(Some(
                "it has since been moved out of this folder",
            )));
        }
        if is_of_others {
            return Ok(Choice::Pass);
        }
        let reason = "it is part of a database, of which the other side has changed another part";
        Ok(if self.would_split_a_database(delta)? {
            self.unless_ours_win(reason)
        } else {
            Choice::Take
        })
    }

    /// For a part of something that cannot be taken whole.
    fn unless_ours_win(&self, reason: &'static str) -> Choice {
        match self.prefer {
            Some(Prefer::Ours) => Choice::Skip(reason),
            _ => Choice::Conflict(reason),
        }
    }

    /// Whether the target has another file under the name of one of the base's, as after an
    /// editor's save.
    fn has_replacement(&self, old: &Side, within: &[u8]) -> Result<bool> {
        if old.is_folder() || self.ours.linked_inode(old.name.folder)?.is_none() {
            return Ok(false);
        }
        let there =
            Side::find(&self.ours, &old.name)?.filter(|there| there.inode.kind == old.inode.kind);
        Ok(there.is_some() && path::below(&self.ours.path_to(&old.name)?, within).is_some())
    }

    /// A file that was renamed and then saved by an editor looks like one deleted and another
    /// added.
    fn join_renames(&self, deltas: &mut Vec<Delta>) -> Result<()> {
        let mut added: HashMap<Name, usize> = HashMap::new();
        for (at, delta) in deltas.iter().enumerate() {
            if let (None, Some(new)) = (&delta.old, &delta.new) {
                added.insert(new.name.clone(), at);
            }
        }
        for at in 0..deltas.len() {
            let (Some(old), None) = (&deltas[at].old, &deltas[at].new) else {
                continue;
            };
            if !added.is_empty()
                && !old.is_folder()
                && self.theirs.linked_inode(old.ino)?.is_none()
                && let Some(to) = self
                    .successor(&self.theirs, old)?
                    .and_then(|new| added.remove(&new.name))
            {
                deltas[to].moved_from = Some(deltas[at].path.clone());
                deltas[to].old = deltas[at].old.take();
            }
        }
        deltas.retain(|delta| delta.sides().next().is_some());
        Ok(())
    }

    /// For a file of the base that a side has deleted, the new file that has a name which it had
    /// there later, as far as the history that is kept can tell.
    pub(super) fn successor(&self, side: &View, old: &Side) -> Result<Option<Side>> {
        let shared = self
            .base
            .layers
            .iter()
            .find(|layer| layer.branch == side.branch())
            .map_or(Seq::ZERO, |layer| layer.until);
        let mut homes = BTreeMap::new();
        for row in self
            .db
            .tables
            .sweep(&RowKey::inode(old.ino).on(side.branch()))
        {
            let row = row?;
            let later = row.inode()?.filter(|inode| {
                (shared + 1..=side.until()).contains(&row.born)
                    && inode.home != old.name
                    && !old.inode.has_other_names()
            });
            homes.extend(later.map(|inode| (inode.home, row.born)));
        }
        let mut homes: Vec<(Name, _)> = homes.into_iter().collect();
        homes.sort_by_key(|(_, born)| std::cmp::Reverse(*born));
        for (home, _) in homes {
            let is_new_name = self.base.linked_inode(home.folder)?.is_none()
                || unless(Errno::NODATA, self.base.entry(home.folder, &home.name))? == Some(None);
            if let Some(there) = unless(Errno::NODATA, Side::find(side, &home))?
                .flatten()
                .filter(|there| is_new_name && there.inode.kind == old.inode.kind)
                && self.base.linked_inode(there.ino)?.is_none()
                && !there.inode.has_other_names()
            {
                return Ok(Some(there));
            }
        }
        Ok(None)
    }
}
