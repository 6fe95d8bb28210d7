//! Merging one step of a replica's history. Nobody is there to be asked, so it always goes through.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use annal_branch::Editor;
use annal_fs::{Caller, Errno};
use annal_history::{Delta, local_time};
use annal_rows::{Conflict, Database, Diverted, Ino, Result, Side, View, path, unless};
use annal_team::Team;

use super::changes::{Changes, Part};
use super::copies::Copier;
use super::databases::stem_of;
use super::plan::{Plan, Planner};
use super::{Merge, Prefer};

pub struct Reconnection<'a> {
    pub db: &'a Arc<Database>,
    pub team: &'a Team,
    pub caller: &'a Caller,
    pub user_name: &'a str,
    /// What the replica had before the step, and after it.
    pub base: &'a View,
    pub theirs: &'a View,
    pub diverted: &'a Diverted,
}

pub struct Reconnected {
    pub conflicts: Vec<Conflict>,
    pub diverted: Diverted,
}

impl Reconnection<'_> {
    fn merge_into(&self, ours: View) -> Merge<'_> {
        Merge {
            prefer: Some(Prefer::Ours),
            diverted: Some(self.diverted),
            caller: Some(self.caller).filter(|caller| !caller.is_root()),
            ..Merge::new(self.db, self.base, ours, self.theirs.clone())
        }
    }

    fn label(&self) -> String {
        format!("{}-{}", self.user_name, local_time(self.db).date())
    }

    /// Counts it against the user's quota. Call it before other writers are held up.
    pub fn charge(&self, ours: View) -> Result<()> {
        if self.team.quota_of(self.caller.uid).is_none() {
            return Ok(());
        }
        self.merge_into(ours).charge(self.team, &Part::default())
    }

    /// It takes the rights that the same changes by hand would.
    pub fn run(&self, editor: &mut Editor) -> Result<Reconnected> {
        editor.keeps_numbers = true;
        let merge = self.merge_into(editor.before.clone());
        let part = Part {
            branch: Some(self.label()),
            ..Part::default()
        };
        let changes = merge.their_changes(&part, &mut |_| true)?;
        let plan = Planner::plan(&merge, &changes)?;
        merge.require_rights(&plan)?;
        merge.carry_out(&plan, editor)?;

        let mut conflicts = HashMap::new();
        let mut note = |ino: Ino, is_copy, reason: &str| {
            conflicts.entry(ino).or_insert_with(|| Conflict {
                ino,
                is_copy,
                user: self.caller.uid,
                time: self.db.env().wall(),
                reason: reason.into(),
            });
        };
        for rescue in &changes.rescues {
            merge.rescue(editor, rescue)?;
            let reason = format!(
                "both sides worked in it; the later one's commits are under {}/",
                rescue.folder
            );
            note(rescue.repository.ino, false, &reason);
        }
        let mut reasons: HashMap<&[u8], &str> = HashMap::new();
        for (path, reason) in &plan.conflicts {
            reasons.insert(path, reason);
        }
        for (delta, reason) in &changes.refused {
            reasons.insert(&delta.path, reason);
        }
        let mut copier = Copier::new(&merge, self.team, editor, self.label());
        for delta in merge.losers(&changes, &plan)? {
            let reason = reasons.remove(&delta.path[..]);
            let is_a_journal = stem_of(&delta.path) != delta.path;
            match copier.keep(delta)? {
                Some((ino, is_renamed)) => {
                    note(ino, is_renamed, reason.unwrap_or("both sides changed it"))
                }
                None if delta.new.is_none() && !is_a_journal => {
                    reasons.insert(
                        &delta.path,
                        "the branch deleted it, and the target changed it",
                    );
                }
                None => {}
            }
        }
        let diverted = copier.finish(&plan.alike);
        let mut others: Vec<_> = reasons.into_iter().collect();
        others.sort();
        for (path, reason) in others {
            note(nearest(&editor.view, path)?, false, reason);
        }
        let mut conflicts: Vec<Conflict> = conflicts.into_values().collect();
        conflicts.sort_by_key(|conflict| conflict.ino);
        Ok(Reconnected {
            conflicts,
            diverted,
        })
    }
}

/// What is at a path, or else the nearest folder above it.
fn nearest(view: &View, mut path: &[u8]) -> Result<Ino> {
    loop {
        if let Some(entry) = unless(Errno::NODATA, view.walk(path))?.flatten() {
            return Ok(entry.ino);
        }
        path = path::split(path).ok_or(Errno::NOENT)?.0;
    }
}

fn is_inside(folders: &HashSet<&[u8]>, delta: &Delta) -> bool {
    let mut path = &delta.path[..];
    while let Some((folder, _)) = path::split(path) {
        if folders.contains(folder) {
            return true;
        }
        path = folder;
    }
    false
}

impl Merge<'_> {
    /// Whether an earlier step has found another's work under its name, which must get none of these
    /// changes.
    pub(super) fn is_diverted(&self, delta: &Delta) -> bool {
        let Some(diverted) = self.diverted.filter(|diverted| !diverted.is_empty()) else {
            return false;
        };
        delta.sides().any(|side| {
            let has =
                |name| diverted.contains_key(&(side.name.folder, self.db.tables.cookie(name)));
            has(&side.name.name) || has(stem_of(&side.name.name))
        })
    }

    /// Whether the target has made the same move by copying, as git does.
    fn has_arrived(&self, delta: &Delta, new: &Side) -> Result<bool> {
        let there = self.counterpart(&Delta {
            old: None,
            ..delta.clone()
        })?;
        match there.filter(|there| there.inode.kind == new.inode.kind) {
            Some(there) if !there.is_folder() => self
                .db
                .has_same_content((&self.ours, &there), (&self.theirs, new)),
            there => Ok(there.is_some()),
        }
    }

    /// All new content that the plan does not bring, for whatever reason. Going by the conflicts was
    /// rejected: one can take others with it that nothing reports.
    fn losers<'c>(&self, changes: &'c Changes, plan: &Plan) -> Result<Vec<&'c Delta>> {
        let mut losers = Vec::new();
        let mut kept_whole = HashSet::new();

        for delta in &changes.deltas {
            let Some(new) = delta
                .new
                .as_ref()
                .filter(|_| !is_inside(&kept_whole, delta))
            else {
                continue;
            };
            if plan.displaced.contains(&new.ino) && !self.has_arrived(delta, new)? {
                kept_whole.insert(&delta.path[..]);
                losers.push(delta);
                continue;
            }
            if new.is_folder() || plan.brought.contains(&new.ino) {
                continue;
            }
            let is_unedited = match &delta.old {
                Some(old) => {
                    let sides = [(&self.base, old), (&self.theirs, new)];
                    self.db.has_same_content(sides[0], sides[1])?
                        && self.db.xattrs(sides[0])? == self.db.xattrs(sides[1])?
                }
                None => false,
            };
            if !is_unedited {
                losers.push(delta);
            }
        }
        let refused = changes.refused.iter().map(|(delta, _)| delta);
        losers.extend(refused.filter(|delta| !is_inside(&kept_whole, delta)));
        Ok(losers)
    }
}
