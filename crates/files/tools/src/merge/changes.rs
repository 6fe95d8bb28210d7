//! Finding what a branch has changed, and which of that a merge is to take.

use std::collections::{BTreeMap, HashMap, HashSet};

use annal_fs::{Errno, Kind};
use annal_history::{Delta, Note, Notes, Visitor, tell};
use annal_rows::{Ino, Name, ROOT, Result, RowKey, Seq, Side, View, declined, path, unless};

use super::since::Since;
use super::spans::Footprint;
use super::{Merge, Prefer, git};
use crate::Excludes;

/// About what a changed entry costs while it is planned.
const BYTES_PER_CHANGE: usize = 1024;

/// The part of the volume that is merged. By default that is all of it.
#[derive(Default)]
pub(super) struct Part {
    /// As the target has it. The other trees may have the same folder under another name.
    pub path: Vec<u8>,
    pub excludes: Excludes,
    /// If set, the rest is what other actions did meanwhile.
    pub only: Option<Footprint>,
    /// The name under which a repository keeps the branch's refs, if it cannot take them.
    pub branch: Option<String>,
}

#[derive(Default)]
pub(super) struct Changes {
    /// Each folder comes before what is in it.
    pub deltas: Vec<Delta>,
    /// The branch's folders that are among the deltas only because they lead to what is merged.
    pub on_the_way: HashSet<Ino>,
    /// The branch's folders that take the place of the target's, with all that is in those.
    pub replacing: HashSet<Ino>,
    pub rescues: Vec<git::Rescue>,
    /// Whether something was left that a later merge could take.
    pub is_partial: bool,
    /// How many things the user has been told are not taken.
    pub skipped: u64,
    /// Those that are no conflict of the entry itself.
    pub conflicts: Vec<(Vec<u8>, String)>,
    /// In a reconnection, what is not taken and why.
    pub refused: Vec<(Delta, &'static str)>,
    /// The part's path on the branch.
    top: Vec<u8>,
}

impl Changes {
    /// A path of the branch as the user is told of it: from the top of the part.
    pub fn shown(&self, path: &[u8]) -> Vec<u8> {
        path::below(path, &self.top).unwrap_or_default().to_vec()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Choice {
    Take,
    /// A folder that stays as it is, although some of what is in it is taken.
    Pass,
    /// A folder of which nothing is taken, but some things may have to be told.
    Look,
    /// For a later merge. The reason is told unless it is plain.
    Leave(Option<&'static str>),
    /// No merge takes it.
    Skip(&'static str),
    /// The same, and nobody misses it.
    Ignore,
    Conflict(&'static str),
}

/// Walks from the base to the branch.
pub(super) struct Gatherer<'a> {
    pub merge: &'a Merge<'a>,
    pub part: &'a Part,
    pub ours: &'a Since<'a>,
    pub theirs: &'a Since<'a>,
    pub changes: Changes,
    /// The last that was entered.
    pub repository: Option<git::Repository>,
    /// The path of the last folder without history that was taken.
    pub whole: Option<Vec<u8>>,
    /// The branch's folders without history that are not taken.
    pub passed_over: HashSet<Ino>,
    /// The part's path in the base.
    old_top: Vec<u8>,
    /// The folders that lead to [`Part::only`].
    ways: HashSet<Ino>,
    notes: &'a mut dyn FnMut(Note) -> bool,
}

impl Gatherer<'_> {
    pub fn take(&mut self, delta: Delta) -> Result<()> {
        let count = self.changes.deltas.len();
        if count >= self.merge.db.memory_bytes.max(64 << 20) / BYTES_PER_CHANGE {
            return Err(declined(
                format!("it would change more than {count} entries"),
                "go one folder at a time, or raise `annal mount --memory`",
            ));
        }
        self.changes.deltas.push(delta);
        Ok(())
    }

    pub fn tell_skipped(&mut self, delta: &Delta, reason: String) -> Result<()> {
        self.changes.skipped += 1;
        let path = self.changes.shown(&delta.path);
        tell(self.notes, Note::Skipped { path, reason })
    }

    /// Goes through what the branch has here as if the base had nothing.
    pub fn add_anew(&mut self, delta: &Delta) -> Result<Choice> {
        let comparison = self.theirs.comparison()?;
        comparison.walk(&delta.path, None, delta.new.clone(), self)?;
        Ok(Choice::Ignore)
    }

    /// Whether only other actions have changed it, and all that is in it.
    fn is_foreign(&self, delta: &Delta) -> bool {
        let is_on_the_way =
            delta.new.is_some() && delta.sides().any(|side| self.ways.contains(&side.ino));
        self.part
            .only
            .as_ref()
            .is_some_and(|own| !own.has(delta) && !is_on_the_way)
    }

    fn is_unkept(&self, delta: &Delta) -> Result<bool> {
        let Some(old) = delta.old.as_ref().filter(|old| old.is_folder()) else {
            return Ok(delta.sides().any(|side| side.inode.history_off.is_some()));
        };
        let ours = self.merge.ours.linked_inode(old.ino)?;
        let mut inodes = delta.sides().map(|side| &side.inode).chain(&ours);
        Ok(inodes.any(|inode| inode.history_off.is_some()))
    }

    fn choose(&mut self, delta: &Delta) -> Result<Choice> {
        let merge = self.merge;
        if self.is_foreign(delta) {
            return Ok(Choice::Leave(None));
        }
        if merge.is_diverted(delta) {
            return Ok(Choice::Skip("both sides changed it"));
        }
        let mut choice = merge.choose(delta, self.part, &self.old_top, &self.changes.top)?;
        if matches!(choice, Choice::Take | Choice::Pass) && self.is_unkept(delta)? {
            choice = match choice {
                _ if merge.is_undo => Choice::Skip("its history is off"),
                Choice::Take => self.choose_unkept(delta)?,
                _ => Choice::Skip("its history is off, so it is merged only as a whole"),
            };
        }
        let is_from_git = delta.moved_from.as_deref().is_some_and(git::is_own);
        if !matches!(choice, Choice::Take | Choice::Pass) {
            Ok(choice)
        } else if !is_from_git && !git::is_own(&delta.path) {
            match choice {
                Choice::Take if !merge.is_undo && !merge.is_reconnection() => {
                    self.choose_beside_git(delta)
                }
                _ => Ok(choice),
            }
        } else if merge.is_undo {
            self.choose_in_undo(delta, choice)
        } else if merge.is_reconnection() {
            self.choose_in_reconnection(delta, choice)
        } else if delta.moved_from.is_some() && (delta.is_folder() || !is_from_git) {
            Ok(Choice::Skip(
                "it was moved into, out of or among git's own files",
            ))
        } else if is_from_git {
            // To follow it would take a hook or the configuration away, or change it.
            self.add_anew(delta)
        } else {
            self.choose_in_merge(delta, choice)
        }
    }
}

impl Visitor for Gatherer<'_> {
    fn enter(&mut self, delta: &Delta) -> Result<bool> {
        if !delta.is_folder() && self.merge.is_unchanged(delta)? {
            return Ok(false);
        }
        let choice = self.choose(delta)?;
        let changes = &mut self.changes;
        changes.is_partial |= matches!(choice, Choice::Pass | Choice::Leave(_));
        match (choice, &delta.new) {
            (Choice::Take, _) => self.take(delta.clone())?,
            (Choice::Pass, Some(new)) => {
                changes.on_the_way.insert(new.ino);
                changes.deltas.push(Delta {
                    moved_from: None,
                    ..delta.clone()
                });
            }
            (Choice::Conflict(reason), _) => {
                changes.conflicts.push((delta.path.clone(), reason.into()))
            }
            (Choice::Skip(reason), _) if self.merge.is_reconnection() => {
                changes.refused.push((delta.clone(), reason))
            }
            (Choice::Leave(Some(reason)) | Choice::Skip(reason), _) => {
                self.tell_skipped(delta, reason.into())?
            }
            (Choice::Pass | Choice::Look | Choice::Leave(None) | Choice::Ignore, _) => {}
        }
        Ok(matches!(choice, Choice::Take | Choice::Pass | Choice::Look))
    }
}

impl Merge<'_> {
    pub(super) fn their_changes(&self, part: &Part, notes: Notes) -> Result<Changes> {
        let root = |view: &View| -> Result<_> {
            Ok(Some(Side {
                name: Name::default(),
                ino: ROOT,
                inode: view.inode(ROOT)?,
            }))
        };
        let [ours, theirs] = [&self.ours, &self.theirs].map(|view| Since::new(self, view));
        let ways = part
            .only
            .as_ref()
            .map(|own| own.ways_in([&self.base, &self.theirs]));
        let mut gatherer = Gatherer {
            merge: self,
            part,
            ours: &ours,
            theirs: &theirs,
            changes: Changes {
                top: self.path_in(&self.theirs, &part.path)?,
                ..Changes::default()
            },
            repository: None,
            whole: None,
            passed_over: HashSet::new(),
            old_top: self.path_in(&self.base, &part.path)?,
            ways: ways.transpose()?.unwrap_or_default(),
            notes: &mut |note| notes(note),
        };
        theirs
            .comparison()?
            .walk(b"", root(&self.base)?, root(&self.theirs)?, &mut gatherer)?;
        let mut changes = gatherer.changes;
        self.spare_what_was_moved(&mut changes.deltas, &gatherer.passed_over)?;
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
        let ours = match &delta.old {
            Some(old) if !part.path.is_empty() => self.ours.linked_inode(old.ino)?,
            _ => None,
        };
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
        // A repository is left out whole or not at all.
        let is_excluded = |path: &[u8]| {
            part.excludes.covers(path)
                && !path::split(path).is_some_and(|(folder, _)| git::is_own(folder))
        };
        if is_excluded(inside) || came_from.flatten().is_some_and(is_excluded) {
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
    pub(super) fn unless_ours_win(&self, reason: &'static str) -> Choice {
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
