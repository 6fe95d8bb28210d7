//! Merging a branch: what it has changed since the last moment that both have is planned against the target, and then
//! done as one transaction.

mod blend;
mod plan;

use std::collections::{BTreeMap, HashMap};

use annal_fs::{Caller, Errno};
use serde::{Deserialize, Serialize};

use self::plan::{Arrival, Plan, Planner};
use super::notes::{Excludes, deferring, tell};
use super::{Note, Notes, Outcome, Selection};
use crate::bulk::Editor;
use crate::compare::{Comparison, Delta, Side};
use crate::engine::Need;
use crate::error::{declined, unless};
use crate::rows::{BranchId, Event, Name, ROOT, RowKey, View};
use crate::{Files, Result, Volume};

/// About what a changed entry costs while it is planned.
const BYTES_PER_CHANGE: usize = 1024;

/// Which side wins a conflict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Prefer {
    /// The target.
    Ours,
    Theirs,
}

/// The three trees, which stay as they are.
struct Merge<'a> {
    volume: &'a std::sync::Arc<Volume>,
    base: View,
    ours: View,
    theirs: View,
    prefer: Option<Prefer>,
}

impl Files {
    /// Only for an admin, since it sets owners.
    pub fn merge(
        &self,
        caller: &Caller,
        branch: &str,
        prefer: Option<Prefer>,
        selection: &Selection,
        notes: Notes,
    ) -> Result<Outcome> {
        let (volume, excludes) = (self.volume(), Excludes::new(&selection.exclude)?);
        let _no_forgetting = volume.erasing.read();
        let (source, target) = (volume.catalog.read().require_branch(branch)?, self.past.base.branch());
        if source == target {
            return Err(declined(
                "a branch cannot be merged into itself",
                "name a mount of the branch that is to receive it",
            ));
        }
        let run = |ours: View, editor: Option<&mut Editor>, notes: Notes| {
            let (theirs, _theirs_held) = volume.freeze(&volume.present_of(source))?;
            let (base, _base_held) = volume.freeze(&volume.merge_base(&ours, source))?;
            if volume.has_other_base(target, source, &base) {
                let reason =
                    "changes that reached both sides by separate merges are compared with the newest of those only"
                        .into();
                tell(notes, Note::Skipped { path: Vec::new(), reason })?;
            }
            let merge = Merge { volume, base, ours, theirs, prefer };
            let deltas = merge.their_changes(&excludes, notes)?;
            let plan = Planner::plan(&merge, &deltas)?;
            let mut outcome = Outcome { conflicts: plan.conflicts.len() as u64, existed: true, ..Outcome::default() };
            plan.differences.iter().for_each(|difference| outcome.count(difference));
            for (path, reason) in &plan.conflicts {
                tell(notes, Note::Conflict { path: path.clone(), reason: reason.clone() })?;
            }
            match editor {
                None => {
                    plan.differences.into_iter().try_for_each(|difference| tell(notes, Note::Differs(difference)))?
                }
                Some(_) if outcome.conflicts > 0 => {}
                Some(editor) => {
                    merge.carry_out(&plan, editor)?;
                    let until = merge.theirs.until();
                    // The base must be pinned before this lets go of it.
                    editor.finish = Some(Box::new(move |catalog, at| catalog.record_merge(target, source, until, at)));
                    return Ok((outcome, Some(_theirs_held)));
                }
            }
            Ok((outcome, None))
        };
        if selection.dry_run {
            let (ours, _held) = volume.freeze(&self.past.base)?;
            return Ok(run(ours, None, notes)?.0);
        }
        let view = self.branch_to_change()?;
        let ((outcome, _), around) = deferring(notes, |notes| {
            volume.bulk(view, caller.uid, Need::Rows, |editor| run(editor.before.clone(), Some(editor), notes))
        })?;
        Ok(Outcome { before: around.map(|[before, _]| self.past.spell_moment(&before)), ..outcome })
    }
}

impl Volume {
    /// Whether both sides have changes that the base is not known to have.
    fn has_other_base(&self, ours: BranchId, theirs: BranchId, base: &View) -> bool {
        let catalog = self.catalog.read();
        let (own, other) = (catalog.includes(ours), catalog.includes(theirs));
        let came_with_base = |side: BranchId, branch: &BranchId| {
            let merged =
                catalog.branches.get(&side).map(|side| (side.merged.get(branch), side.merged.get(&base.branch())));
            let descends = catalog.layers(side).iter().any(|layer| layer.branch == base.branch());
            matches!(merged, Some((Some((_, at)), with)) if with.is_some_and(|(_, same)| same == at) || (descends && *at <= base.until()))
        };
        own.iter().filter_map(|(branch, seq)| Some((branch, *seq.min(other.get(branch)?)))).any(|(branch, seq)| {
            let is_below =
                base.layers.iter().any(|layer| layer.branch == *branch && layer.until >= seq.min(base.until()));
            !is_below && !came_with_base(ours, branch) && !came_with_base(theirs, branch)
        })
    }

    /// The newest moment, of any branch, whose changes both have.
    fn merge_base(&self, ours: &View, theirs: BranchId) -> View {
        let catalog = self.catalog.read();
        let (own, other) = (catalog.includes(ours.branch()), catalog.includes(theirs));
        let shared =
            own.iter().filter_map(|(branch, seq)| Some(((*seq).min(*other.get(branch)?).min(ours.until()), *branch)));
        let views = shared.map(|(seq, branch)| View::new(&self.tables, catalog.layers(branch)).at(seq));
        let newest = views.filter(|view| catalog.is_kept(view)).max_by_key(View::until);
        newest.expect("every branch comes from the first, at a moment that is pinned")
    }
}

impl Merge<'_> {
    /// Each folder comes before what is in it.
    fn their_changes(&self, excludes: &Excludes, notes: Notes) -> Result<Vec<Delta>> {
        let (volume, mut deltas) = (&**self.volume, Vec::new());
        let root = |view: &View| {
            Ok::<_, crate::Error>(Some(Side { name: Name::default(), ino: ROOT, inode: view.inode(ROOT)? }))
        };
        let dirty = volume.dirty(&self.base, &self.theirs, ROOT)?;
        let comparison = Comparison { volume, old: &self.base, new: &self.theirs, dirty, roots: Some((ROOT, ROOT)) };
        comparison.walk(b"", root(&self.base)?, root(&self.theirs)?, &mut |delta: &Delta| {
            if let Some(new) = &delta.new
                && let rules = self.theirs.rules(new.ino)?
                && rules != delta.old.as_ref().map_or(Ok(Vec::new()), |old| self.base.rules(old.ino))?
            {
                tell(
                    notes,
                    Note::Skipped { path: delta.path.clone(), reason: "its access rules are not merged".into() },
                )?;
            }
            let is_unchanged = delta.moved_from.is_none()
                && delta
                    .old
                    .as_ref()
                    .zip(delta.new.as_ref())
                    .is_some_and(|(old, new)| (old.ino, &old.inode) == (new.ino, &new.inode));
            if is_unchanged && !delta.is_folder() {
                return Ok(false);
            }
            let ours = delta
                .old
                .as_ref()
                .filter(|old| old.is_folder())
                .map_or(Ok(None), |old| self.ours.linked_inode(old.ino))?;
            let reason = if delta.sides().any(|side| side.name.name == b".git") {
                "git's own files are not merged"
            } else if delta.sides().map(|side| &side.inode).chain(&ours).any(|inode| inode.history_off.is_some()) {
                "its history is off"
            } else if excludes.covers(&delta.path)
                || delta.moved_from.as_ref().is_some_and(|from| excludes.covers(from))
            {
                "it is excluded"
            } else if deltas.len() >= volume.memory_bytes.max(64 << 20) / BYTES_PER_CHANGE {
                return Err(declined(
                    format!("the branch has changed more than {} entries", deltas.len()),
                    "mount with a larger --memory",
                ));
            } else {
                deltas.push(delta.clone());
                return Ok(true);
            };
            tell(notes, Note::Skipped { path: delta.path.clone(), reason: reason.into() }).map(|()| false)
        })?;
        self.join_renames(deltas)
    }

    /// A file that was renamed and then saved by an editor looks like one deleted and another added.
    fn join_renames(&self, mut deltas: Vec<Delta>) -> Result<Vec<Delta>> {
        let added = deltas
            .iter()
            .enumerate()
            .filter_map(|(at, delta)| Some((delta.new.as_ref().filter(|_| delta.old.is_none())?.name.clone(), at)));
        let mut added: HashMap<Name, usize> = added.collect();
        for at in 0..if added.is_empty() { 0 } else { deltas.len() } {
            let Some(old) = deltas[at].old.as_ref().filter(|old| deltas[at].new.is_none() && !old.is_folder()) else {
                continue;
            };
            if self.theirs.linked_inode(old.ino)?.is_none()
                && let Some(to) = self.successor(&self.theirs, old)?.and_then(|new| added.remove(&new.name))
            {
                (deltas[to].old, deltas[to].moved_from) = (deltas[at].old.take(), Some(deltas[at].path.clone()));
            }
        }
        deltas.retain(|delta| delta.sides().next().is_some());
        Ok(deltas)
    }

    /// For a file of the base that a side has deleted, the new file that has a name which it had there later, as far as
    /// the history that is kept can tell.
    fn successor(&self, side: &View, old: &Side) -> Result<Option<Side>> {
        let shared = self.base.layers.iter().find(|layer| layer.branch == side.branch()).map_or(0, |layer| layer.until);
        let mut homes = BTreeMap::new();
        for row in self.volume.tables.sweep(&RowKey::inode(old.ino).on(side.branch())) {
            let row = row?;
            let later = row
                .inode()?
                .filter(|inode| row.born > shared && inode.home != old.name && !old.inode.has_other_names());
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

    /// Names are all freed before any is taken, so that renames may form any chain or ring.
    fn carry_out(&self, plan: &Plan, editor: &mut Editor) -> Result<()> {
        let mut moving = HashMap::new();
        for (name, is_move) in &plan.departures {
            let entry = editor.detach(name, if *is_move { Event::Moved } else { Event::Left })?;
            moving.insert(name, entry);
        }
        for (name, arrival) in &plan.arrivals {
            match arrival {
                Arrival::Move(from) => editor.attach(moving[from], from, name)?,
                Arrival::Link(ino) => editor.link(*ino, name)?,
                Arrival::Create(ino, recipe) => {
                    self.cook(recipe, false, |blueprint| editor.create(Some(name), *ino, blueprint))?
                }
            }
        }
        for (ino, recipe) in &plan.updates {
            self.cook(recipe, true, |blueprint| editor.update(*ino, blueprint))?;
        }
        let mut deleted = plan.departures.iter().filter(|(_, is_move)| !is_move);
        deleted.try_for_each(|(name, _)| editor.release(moving[name].ino, name))
    }
}
