//! Deciding where each of a branch's changes goes in the target, without changing anything.
//!
//! Something in the base is found in the target by its inode, or else as whatever new thing has its
//! name, since that is how an editor saves. What a merge adds keeps its inode number, so the next
//! merge finds it too.

use std::collections::{HashMap, HashSet};

use annal_fs::Kind;
use annal_history::{Delta, Difference};
use annal_rows::{Error, Ino, Inode, Name, ROOT, Result, Seen, Side};

use super::blend::{Blend, Recipe};
use super::changes::Changes;
use super::{Merge, Prefer, git};

const ENTRIES_PER_PAGE: usize = 1024;
const MAX_EXCERPTS: usize = 100;
const OCCUPIED: &str = "the target has something else under its new name";

pub(super) enum Arrival {
    Move(Name),
    Link(Ino),
    Create(Ino, Box<Recipe>),
}

#[derive(Default)]
pub(super) struct Plan {
    /// The names to free, each with whether its inode moves. Those that are deleted come before
    /// their folders.
    pub departures: Vec<(Name, bool)>,
    /// Folders come before what arrives in them.
    pub arrivals: Vec<(Name, Arrival)>,
    pub updates: Vec<(Ino, Recipe)>,
    pub differences: Vec<Difference>,
    pub conflicts: Vec<(Vec<u8>, String)>,
    /// For a file whose lines conflict, the first of those.
    pub excerpts: HashMap<Vec<u8>, Vec<u8>>,
    /// The files that get markers.
    pub marked: Vec<Vec<u8>>,
    /// The branch's inodes whose content the target is to have.
    pub brought: HashSet<Ino>,
    /// Those that were moved, and that the target has deleted or whose new name it has for another.
    pub displaced: HashSet<Ino>,
    /// The branch's names of the files to which the target has made some of the same changes.
    pub alike: Vec<Name>,
}

/// What a round of planning has learnt, which the next starts from.
#[derive(Default)]
struct Lessons {
    /// The deltas whose move cannot be made.
    stuck: HashMap<usize, &'static str>,
    /// The target's folders in which something must stay.
    needed: HashSet<Ino>,
}

pub(super) struct Planner<'a> {
    merge: &'a Merge<'a>,
    deltas: &'a [Delta],
    on_the_way: &'a HashSet<Ino>,
    replacing: &'a HashSet<Ino>,
    lessons: &'a mut Lessons,
    plan: Plan,
    /// From the base's folders to the target's.
    located: HashMap<Ino, Option<Ino>>,
    /// From the branch's folders to the target's, or to the delta of one that the target does not
    /// have.
    folders: HashMap<Ino, std::result::Result<Ino, usize>>,
    freed: HashSet<Name>,
    taken: HashSet<Name>,
    /// The new folder of each folder that arrives, and the delta that moves it.
    parents: HashMap<Ino, (Ino, Option<usize>)>,
    /// From the branch's files that have several names to the inodes that stand for them.
    copies: HashMap<Ino, Ino>,
    /// From the target's inodes to the branch's that they take on.
    updated: HashMap<Ino, Ino>,
}

impl<'a> Planner<'a> {
    /// A move that turns out not to be possible has already freed its name, so planning then starts
    /// again.
    pub fn plan(merge: &Merge, changes: &Changes) -> Result<Plan> {
        let mut lessons = Lessons::default();
        loop {
            let known = lessons.stuck.len() + lessons.needed.len();
            let plan = Planner {
                merge,
                deltas: &changes.deltas,
                on_the_way: &changes.on_the_way,
                replacing: &changes.replacing,
                lessons: &mut lessons,
                plan: Plan::default(),
                located: HashMap::from([(ROOT, Some(ROOT))]),
                folders: HashMap::new(),
                freed: HashSet::new(),
                taken: HashSet::new(),
                parents: HashMap::new(),
                copies: HashMap::new(),
                updated: HashMap::new(),
            }
            .round()?;
            if lessons.stuck.len() + lessons.needed.len() == known {
                return Ok(plan);
            }
        }
    }

    fn round(mut self) -> Result<Plan> {
        let ours = self
            .deltas
            .iter()
            .map(|delta| delta.old.as_ref().map_or(Ok(None), |old| self.locate(old)));
        let ours: Vec<Option<Side>> = ours.collect::<Result<_>>()?;
        let mut moves = HashSet::new();
        for (at, (delta, ours)) in self.deltas.iter().zip(&ours).enumerate() {
            if let (Some(_), Some(ours)) = (&delta.moved_from, ours)
                && self.decides_to_move(at, ours)?
                && self.freed.insert(ours.name.clone())
            {
                self.plan.departures.push((ours.name.clone(), true));
                moves.insert(at);
            }
        }
        for (delta, ours) in self.deltas.iter().zip(&ours).rev() {
            if let (Some(old), None, Some(ours)) = (&delta.old, &delta.new, ours) {
                self.delete(delta, old, ours)?;
            }
        }
        for (at, ours) in ours
            .iter()
            .enumerate()
            .filter(|(at, _)| self.deltas[*at].new.is_some())
        {
            self.place(at, ours.as_ref(), moves.contains(&at))?;
        }
        self.check_for_rings()?;
        self.check_for_lost_folders()?;
        Ok(self.plan)
    }

    /// Returns whether the branch wins.
    fn contest(&mut self, delta: &Delta, reason: &str) -> bool {
        let winner = self.merge.winner_at(&delta.path);
        if winner.is_none() || (self.merge.is_reconnection() && winner == Some(Prefer::Ours)) {
            self.plan
                .conflicts
                .push((delta.path.clone(), reason.into()));
        }
        winner == Some(Prefer::Theirs)
    }

    fn locate_folder(&mut self, folder: Ino) -> Result<Option<Ino>> {
        if let Some(known) = self.located.get(&folder) {
            return Ok(*known);
        }
        let inode = self.merge.base.named_inode(folder)?;
        let side = Side {
            name: inode.home.clone(),
            ino: folder,
            inode,
        };
        let found =
            stacker::maybe_grow(128 << 10, 2 << 20, || self.locate(&side))?.map(|found| found.ino);
        self.located.insert(folder, found);
        Ok(found)
    }

    /// What has become of an entry of the base, in the target.
    fn locate(&mut self, old: &Side) -> Result<Option<Side>> {
        let Merge { base, ours, .. } = self.merge;
        let itself = ours.linked_inode(old.ino)?.map(|inode| Side {
            name: inode.home.clone(),
            ino: old.ino,
            inode,
        });
        if old.is_folder() && itself.is_some() {
            return Ok(itself);
        }
        let there = self
            .locate_folder(old.name.folder)?
            .map_or(Ok(None), |folder| {
                Side::find(ours, &Name::new(folder, &old.name.name))
            })?;
        if let Some(there) = there.filter(|there| there.inode.kind == old.inode.kind)
            && (there.ino == old.ino || !old.is_folder() || base.linked_inode(there.ino)?.is_none())
        {
            return Ok(Some(there));
        }
        if itself.is_none() && !old.is_folder() {
            return self.merge.successor(ours, old);
        }
        // A file that was renamed onto another of the base stands for that one.
        let Some(itself) =
            itself.filter(|itself| !old.inode.has_other_names() && !itself.inode.has_other_names())
        else {
            return Ok(None);
        };
        let replaced = base
            .linked_inode(itself.name.folder)?
            .map_or(Ok(None), |_| {
                base.entry(itself.name.folder, &itself.name.name)
            })?;
        Ok(replaced
            .is_none_or(|replaced| replaced.kind != old.inode.kind)
            .then_some(itself))
    }

    fn is_in_place(&mut self, old: &Side, ours: &Side) -> Result<bool> {
        Ok(old.ino == ROOT
            || (old.name.name == ours.name.name
                && self.locate_folder(old.name.folder)? == Some(ours.name.folder)))
    }

    fn is_edited(&self, old: &Side, now: Seen) -> Result<bool> {
        let db = self.merge.db;
        let old = (&self.merge.base, old);
        Ok(!db.has_same_attributes(old, now)? || !self.merge.means_the_same(old, now)?)
    }

    fn decides_to_move(&mut self, at: usize, ours: &Side) -> Result<bool> {
        let delta = &self.deltas[at];
        let (Some(old), Some(new)) = (&delta.old, &delta.new) else {
            return Ok(false);
        };
        match self.lessons.stuck.get(&at).copied() {
            Some("") => return Ok(false),
            Some(reason)
                if self.merge.prefer != Some(Prefer::Ours) || self.merge.is_reconnection() =>
            {
                self.plan
                    .conflicts
                    .push((delta.path.clone(), reason.into()));
                // A folder is found by its number later on, and a file by its name.
                if reason == OCCUPIED && !new.is_folder() {
                    self.plan.displaced.insert(new.ino);
                }
            }
            Some(_) => {}
            None => {
                let is_there = || {
                    Ok::<_, Error>(
                        ours.name == new.name || self.merge.ours.path_to(&ours.name)? == delta.path,
                    )
                };
                return Ok(if is_there()? && ours.name.name != old.name.name {
                    false
                } else {
                    self.is_in_place(old, ours)?
                        || (ours.name != new.name && self.contest(delta, "both sides renamed it"))
                });
            }
        }
        Ok(false)
    }

    fn delete(&mut self, delta: &Delta, old: &Side, ours: &Side) -> Result<()> {
        if self.freed.contains(&ours.name) {
            return Ok(());
        }
        let lives_on = old.ino == ours.ino
            && old.inode.has_other_names()
            && self.merge.theirs.linked_inode(old.ino)?.is_some();
        let is_changed = !self.is_in_place(old, ours)?
            || (!lives_on && self.is_edited(old, (&self.merge.ours, ours))?);
        if is_changed
            && !self.contest(
                delta,
                "the branch deleted it, and the target changed or renamed it",
            )
        {
            return Ok(());
        }
        let staying = if ours.is_folder() {
            self.staying_in(ours.ino)?
        } else {
            Vec::new()
        };
        // Something of the base that stays has been skipped, or has a conflict of its own.
        let is_new = |side: &Side| {
            self.merge
                .base
                .entry(old.ino, &side.name.name)
                .map(|entry| entry.is_none())
        };
        let has_new = staying
            .iter()
            .map(is_new)
            .collect::<Result<Vec<_>>>()?
            .contains(&true);
        // An undo takes out what was added, and leaves the folder to the later work in it.
        if has_new && self.merge.is_undo {
            return Ok(());
        }
        if has_new && !self.contest(delta, "the branch deleted it, and the target added to it") {
            return Ok(());
        }
        for side in &staying {
            if self.merge.base.entry(old.ino, &side.name.name)?.is_none() {
                self.evict(side)?;
            }
        }
        if !self.lessons.needed.contains(&ours.ino)
            && staying.iter().all(|side| self.freed.contains(&side.name))
        {
            self.free(&ours.name);
            self.plan
                .differences
                .push(Difference::Deleted(delta.path.clone()));
        }
        Ok(())
    }

    fn free(&mut self, name: &Name) {
        self.freed.insert(name.clone());
        self.plan.departures.push((name.clone(), false));
    }

    /// The entries of one of the target's folders that nothing so far takes away.
    fn staying_in(&self, folder: Ino) -> Result<Vec<Side>> {
        let mut staying = Vec::new();
        let mut cookie = Some(0);
        while let Some(after) = cookie {
            let page = self
                .merge
                .db
                .page(&self.merge.ours, folder, after, ENTRIES_PER_PAGE)?;
            cookie = page.get(ENTRIES_PER_PAGE - 1).map(|(last, ..)| *last);
            for (name, entry) in page
                .into_iter()
                .map(|(_, name, entry)| (Name { folder, name }, entry))
            {
                if !self.freed.contains(&name) {
                    staying.push(Side::of(&self.merge.ours, name, entry)?);
                }
            }
        }
        Ok(staying)
    }

    /// Deletes something of the target's with all that is in it, unless part of that must stay.
    /// Returns whether it has.
    fn evict(&mut self, side: &Side) -> Result<bool> {
        self.evict_also(side, false)
    }

    fn evict_also(&mut self, side: &Side, even_unkept: bool) -> Result<bool> {
        let is_protected = side.name.name == b".git"
            || (side.inode.history_off.is_some() && !even_unkept)
            || self.lessons.needed.contains(&side.ino)
            || self.updated.contains_key(&side.ino);
        if is_protected {
            return Ok(false);
        }
        let mut is_empty = true;
        for inside in if side.is_folder() {
            self.staying_in(side.ino)?
        } else {
            Vec::new()
        } {
            is_empty &=
                stacker::maybe_grow(128 << 10, 2 << 20, || self.evict_also(&inside, even_unkept))?;
        }
        if is_empty {
            self.free(&side.name);
        }
        Ok(is_empty)
    }

    /// For something that the branch has.
    fn place(&mut self, at: usize, ours: Option<&Side>, moves: bool) -> Result<()> {
        let delta = &self.deltas[at];
        let new = delta.new.as_ref().expect("the branch has it");
        // The target's may have been deleted with something that lost a conflict.
        let ours = ours.filter(|ours| moves || !self.freed.contains(&ours.name));
        let recipe = Recipe {
            base: delta.old.clone(),
            ours: ours.cloned(),
            theirs: new.clone(),
        };
        if new.is_folder() {
            self.folders
                .insert(new.ino, ours.map(|ours| ours.ino).ok_or(at));
        }
        if self.on_the_way.contains(&new.ino) {
            return Ok(());
        }
        match (&delta.old, ours) {
            (Some(old), Some(ours)) => {
                if moves {
                    self.arrive_by_move(at, ours)?;
                }
                if moves {
                    self.update(delta, recipe)
                } else {
                    self.revise(at, old, recipe)
                }
            }
            (Some(old), None) => {
                let is_changed =
                    delta.moved_from.is_some() || self.is_edited(old, (&self.merge.theirs, new))?;
                let still_named = self
                    .merge
                    .ours
                    .linked_inode(old.ino)?
                    .filter(|_| old.inode.has_other_names() && old.ino == new.ino);
                match still_named {
                    Some(inode) => self.update(
                        delta,
                        Recipe {
                            ours: Some(Side {
                                name: inode.home.clone(),
                                ino: old.ino,
                                inode,
                            }),
                            ..recipe
                        },
                    ),
                    None if is_changed
                        && self.contest(
                            delta,
                            "the target deleted it, and the branch changed or renamed it",
                        ) =>
                    {
                        self.add(at).map(drop)
                    }
                    None => {
                        if delta.moved_from.is_some() {
                            self.plan.displaced.insert(new.ino);
                        }
                        Ok(())
                    }
                }
            }
            (None, _) => self.add(at).map(drop),
        }
    }

    /// The name that a delta's entry is to have in the target, once its folder is there.
    fn destination(&mut self, at: usize) -> Result<Option<Name>> {
        let delta = &self.deltas[at];
        let name = &self.deltas[at]
            .new
            .as_ref()
            .expect("the branch has it")
            .name;
        let known = self.folders[&name.folder];
        let folder = match known {
            Ok(folder) => Some(folder),
            // A new folder that could not be made has had its say.
            Err(missing) if self.deltas[missing].old.is_none() => None,
            Err(missing) if self.contest(delta, "the target deleted its folder") => {
                stacker::maybe_grow(128 << 10, 2 << 20, || self.add(missing))?
            }
            Err(_) => None,
        };
        Ok(folder.map(|folder| Name::new(folder, &name.name)))
    }

    /// What the target has under a name, and keeps there.
    fn occupant(&self, name: &Name) -> Result<Option<Side>> {
        let is_ours = !self.freed.contains(name)
            && self
                .parents
                .get(&name.folder)
                .is_none_or(|(_, mover)| mover.is_some());
        if is_ours {
            Side::find(&self.merge.ours, name)
        } else {
            Ok(None)
        }
    }

    fn arrive_by_move(&mut self, at: usize, ours: &Side) -> Result<()> {
        let delta = &self.deltas[at];
        let known_conflicts = self.plan.conflicts.len();
        let destination = self.destination(at)?;
        self.plan.conflicts.truncate(known_conflicts);
        let is_free = |planner: &mut Self, name: &Name| {
            let wins = planner.merge.prefer == Some(Prefer::Theirs);
            let occupant = planner.occupant(name)?;
            Ok::<_, Error>(
                !planner.taken.contains(name)
                    && occupant.map_or(Ok(true), |occupant| {
                        if wins {
                            planner.evict(&occupant)
                        } else {
                            Ok(false)
                        }
                    })?,
            )
        };
        let reason = match destination {
            None => "the target does not have the folder that it was moved to",
            Some(name) if name == ours.name => "",
            Some(name) if !is_free(self, &name)? => OCCUPIED,
            Some(name) => {
                if ours.is_folder() {
                    self.parents.insert(ours.ino, (name.folder, Some(at)));
                }
                self.taken.insert(name.clone());
                self.plan
                    .arrivals
                    .push((name, Arrival::Move(ours.name.clone())));
                self.plan.differences.push(Difference::Renamed(
                    delta.moved_from.clone().unwrap_or_default(),
                    delta.path.clone(),
                ));
                return Ok(());
            }
        };
        self.lessons.stuck.insert(at, reason);
        Ok(())
    }

    /// For something that both sides have.
    fn revise(&mut self, at: usize, old: &Side, recipe: Recipe) -> Result<()> {
        let delta = &self.deltas[at];
        let ours = recipe.ours.as_ref().expect("the target has it");
        let theirs = &recipe.theirs;
        let is_replaced = old.ino != theirs.ino && !theirs.is_folder() && ours.ino != theirs.ino;
        if !is_replaced {
            return self.update(delta, recipe);
        }
        // It is replaced here too, so that other names of the old file keep their content, and
        // later merges find it.
        let blend = self.merge.blend(&recipe)?;
        self.note_conflicts(delta, &recipe, &blend)?;
        if self.merge.is_reconnection() && !blend.conflicts.is_empty() {
            return Ok(());
        }
        if blend.differs_from_ours {
            self.plan
                .differences
                .push(Difference::Modified(delta.path.clone()));
        }
        let name = ours.name.clone();
        let is_theirs = !self.is_edited(old, (&self.merge.ours, ours))?;
        self.free(&name);
        self.taken.insert(name.clone());
        self.create(name, recipe, is_theirs).map(drop)
    }

    fn note_conflicts(&mut self, delta: &Delta, recipe: &Recipe, blend: &Blend) -> Result<()> {
        let path = || delta.path.clone();
        if !blend.conflicts.is_empty() {
            let reason = format!("both sides changed its {}", blend.conflicts.join(" and "));
            self.plan.conflicts.push((path(), reason));
        }
        if blend.has_same_change && !git::is_own(&delta.path) {
            self.plan.alike.push(recipe.theirs.name.clone());
        }
        if blend.excerpt.is_empty() {
            return Ok(());
        } else if self.merge.writes_markers {
            self.plan.marked.push(path());
        } else if self.plan.excerpts.len() < MAX_EXCERPTS && self.merge.may_show(recipe)? {
            self.plan.excerpts.insert(path(), blend.excerpt.clone());
        }
        Ok(())
    }

    fn update(&mut self, delta: &Delta, recipe: Recipe) -> Result<()> {
        let ino = recipe.ours.as_ref().expect("the target has it").ino;
        if recipe.theirs.inode.has_other_names() {
            self.copies.insert(recipe.theirs.ino, ino);
        }
        let earlier = self.updated.insert(ino, recipe.theirs.ino);
        if earlier == Some(recipe.theirs.ino) {
            return Ok(());
        }
        let blend = self.merge.blend(&recipe)?;
        if earlier.is_some() {
            let is_lost = blend.differs_from_ours && self.merge.prefer != Some(Prefer::Ours);
            if is_lost {
                self.plan.conflicts.push({
                    (
                        delta.path.clone(),
                        "the target has linked it to another file that the branch changed".into(),
                    )
                });
            }
            return Ok(());
        }
        self.note_conflicts(delta, &recipe, &blend)?;
        if self.merge.is_reconnection() && !blend.conflicts.is_empty() {
            return Ok(());
        }
        self.plan.brought.insert(recipe.theirs.ino);
        if blend.differs_from_ours {
            self.plan
                .differences
                .push(Difference::Modified(delta.path.clone()));
            self.plan.updates.push((ino, recipe));
        }
        Ok(())
    }

    /// Gives the target something that it does not have. Returns the inode that stands for it.
    fn add(&mut self, at: usize) -> Result<Option<Ino>> {
        let delta = &self.deltas[at];
        let new = self.deltas[at].new.as_ref().expect("the branch has it");
        let Some(name) = self.destination(at)? else {
            return Ok(None);
        };
        let recipe = Recipe {
            base: None,
            ours: None,
            theirs: new.clone(),
        };
        let replaces = self.replacing.contains(&new.ino);
        let ino = match self.occupant(&name)? {
            _ if self.taken.contains(&name) => {
                if self.merge.prefer != Some(Prefer::Ours) {
                    self.plan.conflicts.push((
                        delta.path.clone(),
                        "two things are to have this name".into(),
                    ));
                }
                return Ok(None);
            }
            Some(there)
                if there.inode.kind == new.inode.kind
                    && there.inode.history_off.is_none()
                    && !replaces
                    && !self.is_from_base(&there)? =>
            {
                let ino = there.ino;
                self.update(
                    delta,
                    Recipe {
                        ours: Some(there),
                        ..recipe
                    },
                )
                .map(|()| ino)?
            }
            Some(there)
                if !self.contest(delta, "both sides put something else here")
                    || !self.evict_also(&there, replaces)? =>
            {
                let is_left = self.merge.winner_at(&delta.path) == Some(Prefer::Theirs);
                if is_left {
                    self.plan.conflicts.push((
                        delta.path.clone(),
                        "what the target has here cannot be deleted".into(),
                    ));
                }
                return Ok(None);
            }
            _ => {
                self.taken.insert(name.clone());
                self.plan
                    .differences
                    .push(Difference::Added(delta.path.clone()));
                self.create(name, recipe, true)?
            }
        };
        if new.is_folder() {
            self.folders.insert(new.ino, Ok(ino));
        }
        Ok(Some(ino))
    }

    /// Whether the target's entry stands for one of the base, which the branch may have changed as
    /// well.
    fn is_from_base(&self, there: &Side) -> Result<bool> {
        Ok(!there.is_folder()
            && self.merge.base.linked_inode(there.ino)?.is_some()
            && self.merge.theirs.linked_inode(there.ino)?.is_some()
            && !there.inode.has_other_names())
    }

    /// With `may_share`, another name of a file that the target has becomes a link to it.
    fn create(&mut self, name: Name, recipe: Recipe, may_share: bool) -> Result<Ino> {
        let theirs = &recipe.theirs;
        let merge = self.merge;
        let existing = merge.ours.find_inode(theirs.ino)?;
        let base = merge.base.linked_inode(theirs.ino)?;
        let is_shared = may_share
            && theirs.inode.kind != Kind::Folder
            && (theirs.inode.has_other_names()
                || base.as_ref().is_some_and(|base| base.has_other_names()))
            && (merge.is_undo || merge.is_reconnection() || !self.would_link_into_git(theirs)?);
        let in_both = existing
            .clone()
            .filter(|inode| inode.links > 0)
            .zip(base)
            .filter(|_| is_shared);
        if let Some((ours, base)) = in_both.filter(|_| !self.copies.contains_key(&theirs.ino)) {
            let side = |inode: Inode| {
                Some(Side {
                    name: inode.home.clone(),
                    ino: theirs.ino,
                    inode,
                })
            };
            let delta = Delta {
                path: merge.theirs.path_to(&theirs.name)?,
                old: None,
                new: None,
                moved_from: None,
            };
            self.update(
                &delta,
                Recipe {
                    base: side(base),
                    ours: side(ours),
                    theirs: theirs.clone(),
                },
            )?;
            self.copies.insert(theirs.ino, theirs.ino);
        }
        if let Some(copy) = self.copies.get(&theirs.ino).filter(|_| is_shared) {
            self.plan.arrivals.push((name, Arrival::Link(*copy)));
            return Ok(*copy);
        }
        let is_free = existing.is_none() && self.updated.insert(theirs.ino, theirs.ino).is_none();
        let ino = if is_free {
            theirs.ino
        } else {
            merge.db.new_ino()?
        };
        if is_shared {
            self.copies.insert(theirs.ino, ino);
        }
        if theirs.is_folder() {
            self.parents.insert(ino, (name.folder, None));
        }
        self.plan.brought.insert(theirs.ino);
        self.plan
            .arrivals
            .push((name, Arrival::Create(ino, Box::new(recipe))));
        Ok(ino)
    }

    /// Such a link becomes a copy. A change to its other name would otherwise be one to a hook.
    fn would_link_into_git(&self, theirs: &Side) -> Result<bool> {
        let Merge {
            ours,
            theirs: branch,
            ..
        } = self.merge;
        if let Some(inode) = ours.linked_inode(theirs.ino)? {
            for name in ours.names(theirs.ino, &inode) {
                if self.merge.is_obeyed(ours, &name?)? {
                    return Ok(true);
                }
            }
        }
        self.merge.is_obeyed(branch, &theirs.name)
    }

    /// Whatever something arrives in must not be deleted. The next round then keeps the folders
    /// above it too.
    fn check_for_lost_folders(&mut self) -> Result<()> {
        let deleted: HashSet<&Name> = self
            .plan
            .departures
            .iter()
            .filter(|(_, is_move)| !is_move)
            .map(|(name, _)| name)
            .collect();
        for folder in self
            .plan
            .arrivals
            .iter()
            .map(|(name, _)| name.folder)
            .filter(|folder| !self.parents.contains_key(folder))
        {
            if deleted.contains(&self.merge.ours.named_inode(folder)?.home) {
                self.lessons.needed.insert(folder);
            }
        }
        Ok(())
    }

    /// Each side may have moved a folder into the other's.
    fn check_for_rings(&mut self) -> Result<()> {
        let mut movers: Vec<(usize, Ino)> = self
            .parents
            .iter()
            .filter_map(|(ino, (_, mover))| Some(((*mover)?, *ino)))
            .collect();
        movers.sort();
        for (at, start) in movers {
            let mut ino = start;
            let mut seen = HashSet::new();
            while ino != ROOT && seen.insert(ino) {
                ino = self.parents.get(&ino).map_or_else(
                    || {
                        self.merge
                            .ours
                            .named_inode(ino)
                            .map(|inode| inode.home.folder)
                    },
                    |(parent, _)| Ok(*parent),
                )?;
            }
            if ino == start {
                self.lessons
                    .stuck
                    .insert(at, "each side moved a folder into the other");
                break;
            }
        }
        Ok(())
    }
}
