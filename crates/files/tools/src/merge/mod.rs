//! Merging a branch: what it has changed since the last moment that both have is planned against
//! the target, and then done as one transaction. An undo is the same with time reversed: its base
//! is the moment after a change, and its branch the moment before.

mod base;
mod blend;
mod changes;
mod copies;
mod databases;
mod git;
mod plan;
mod reconnection;
mod review;
mod rights;
mod since;
mod spans;
mod undo;
mod unkept;

use std::collections::HashMap;
use std::sync::Arc;

use annal_branch::Editor;
use annal_engine::Need;
use annal_fs::{Caller, Errno};
use annal_history::{Difference, Note, Notes, tell};
use annal_rows::{
    Advance, Base, BranchId, CatalogEdit, Database, Diverted, Event, Pin, Result, View, declined,
    path, unless,
};
use serde::{Deserialize, Serialize};

pub use self::reconnection::{Reconnected, Reconnection};
pub use self::review::{Finding, ReviewOrder};
pub use self::undo::Undone;

use self::changes::{Changes, Part};
use self::plan::{Arrival, Plan, Planner};
use crate::order::deferring;
use crate::{Excludes, Outcome, Selection, Tools};

/// Which side wins a conflict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Prefer {
    /// The target.
    Ours,
    Theirs,
}

/// The three trees, which stay as they are.
#[derive(Clone)]
struct Merge<'a> {
    db: &'a Arc<Database>,
    base: View,
    ours: View,
    theirs: View,
    prefer: Option<Prefer>,
    /// Otherwise a file whose content is replaced is dated now.
    keeps_times: bool,
    /// Whether lines that conflict are both written, between markers.
    writes_markers: bool,
    is_undo: bool,
    /// Set if the branch is a replica's. No conflict then stops it: the target's side stays whole,
    /// and the branch's is put beside it.
    diverted: Option<&'a Diverted>,
    /// Set if it is for someone who is not an admin, and so must stay within their rights.
    caller: Option<&'a Caller>,
}

impl Tools<'_> {
    /// Brings in what a branch has changed at or below a path. Someone who is not an admin needs
    /// the rights that making the same changes by hand would need.
    pub fn merge(
        &self,
        caller: &Caller,
        (path, branch): (&[u8], &str),
        prefer: Option<Prefer>,
        selection: &Selection,
        notes: Notes,
    ) -> Result<Outcome> {
        let db = self.db();
        let part = Part {
            path: path.to_vec(),
            excludes: Excludes::new(&selection.exclude)?,
            only: None,
            branch: Some(branch.into()),
        };
        let _no_forgetting = db.erasing.read();
        self.names.require_present(path)?;
        let (target, source) = self.sides_of_merge(caller, branch)?;
        let one_at_a_time = self
            .branches
            .map(|branches| branches.exclude_merges([target, source]));
        let (base, is_exact) = self.base_of(target, source)?;
        let (theirs, _theirs_held) = db.freeze(&db.present_of(source))?;
        let (ours, _ours_held) = db.freeze(&self.names.base)?;
        let merge = Merge {
            prefer,
            keeps_times: selection.keeps_times,
            writes_markers: selection.writes_markers,
            caller: Some(caller).filter(|caller| !caller.is_root()),
            ..Merge::new(db, &base.view, ours, theirs)
        };
        merge.require_found(path)?;
        if selection.dry_run {
            drop(one_at_a_time);
            if !is_exact {
                let reason = "both sides have changes from separate merges, so the merge itself may find \
                     fewer";
                tell(
                    notes,
                    Note::Skipped {
                        path: Vec::new(),
                        reason: reason.into(),
                    },
                )?;
            }
            return merge.rehearse(&part, notes);
        }
        deferring(notes, |notes| {
            let _one_at_a_time = one_at_a_time;
            self.commit_merge(caller, &merge, (&base, source), &part, notes)
        })
    }

    /// The target, and the branch that it is to get changes from.
    fn sides_of_merge(&self, caller: &Caller, branch: &str) -> Result<(BranchId, BranchId)> {
        let catalog = self.db().catalog();
        let source = catalog.require_branch(branch)?;
        let target = self.names.base.branch();
        if source == target {
            return Err(declined(
                "a branch cannot be merged into itself",
                "name a mount of the branch that is to receive it",
            ));
        }
        if caller.guest.is_some() && !catalog.has_start_of(target, source) {
            return Err(declined(
                format!("{branch} comes from another branch, whose changes it would bring along"),
                "merge it into the branch that you had mounted, or ask an admin",
            ));
        }
        Ok((target, source))
    }

    fn commit_merge(
        &self,
        caller: &Caller,
        merge: &Merge,
        (base, source): (&Base, BranchId),
        part: &Part,
        notes: Notes,
    ) -> Result<Outcome> {
        let branch = self.branch_to_change()?;
        let target = branch.id();
        merge.charge(self.team, part)?;
        let ((outcome, changes, action), change) =
            branch.large_transaction(caller.uid, Need::Rows, |editor| {
                let action = editor.make_action(&format!(
                    "annal merge {}",
                    part.branch.as_deref().unwrap_or_default()
                ));
                let (outcome, changes) = merge.run(editor, part, notes)?;
                if outcome.conflicts == 0 && !changes.is_partial {
                    let from = base.pin;
                    let to = (source, merge.theirs.until());
                    let is_news = editor.has_changes();
                    editor.finish = Some(Box::new(move |catalog, at| {
                        catalog.record_merge(target, source, to.1, at);
                        if is_news {
                            catalog.record_advance(Advance {
                                target,
                                source,
                                at,
                                from,
                                to,
                            });
                        }
                    }));
                }
                Ok((outcome, changes, action))
            })?;
        if outcome.conflicts == 0 && changes.is_partial {
            // The base gets just what the target got. After a crash here, the next merge finds that
            // on both sides.
            let take_the_same = |editor: &mut Editor| {
                let prefer = merge.prefer.or(Some(Prefer::Ours));
                let merge = Merge {
                    ours: editor.before.clone(),
                    prefer,
                    keeps_times: true,
                    ..merge.clone()
                };
                merge.carry_out(&Planner::plan(&merge, &changes)?, editor)
            };

            let from = base.pin;
            let record = move |catalog: &mut CatalogEdit, to: Pin| {
                catalog.include_base(target, to);
                catalog.include_base(source, to);
                if let Some(at) = change {
                    catalog.record_advance(Advance {
                        target,
                        source,
                        at,
                        from,
                        to,
                    });
                }
            };
            let derive = || {
                self.branches()?
                    .derive_base(&base.view, Need::Nothing, take_the_same, record)
            };
            // The branch may have been deleted meanwhile, and then needs no base.
            unless(Errno::STALE, annal_env::uninterruptible(derive))?;
        }
        Ok(outcome.made_by(change, action))
    }
}

impl<'a> Merge<'a> {
    /// A base is pinned, and so has what lies where history is off.
    fn new(db: &'a Arc<Database>, base: &View, ours: View, theirs: View) -> Self {
        Self {
            db,
            base: base.with_wholeness(true),
            ours,
            theirs,
            prefer: None,
            keeps_times: true,
            writes_markers: false,
            is_undo: false,
            diverted: None,
            caller: None,
        }
    }

    fn is_reconnection(&self) -> bool {
        self.diverted.is_some()
    }

    /// Which side wins a conflict at one of the branch's paths. What is taken of a repository is
    /// taken as it is.
    fn winner_at(&self, path: &[u8]) -> Option<Prefer> {
        if !self.is_undo && git::is_own(path) {
            Some(Prefer::Theirs)
        } else {
            self.prefer
        }
    }

    /// A path that no side has is more likely a slip than a folder with nothing to merge.
    fn require_found(&self, path: &[u8]) -> Result<()> {
        for view in [&self.ours, &self.theirs, &self.base] {
            if unless(Errno::NODATA, view.walk(&self.path_in(view, path)?))? != Some(None) {
                return Ok(());
            }
        }
        Err(declined(
            format!(
                "{} is not there, and was not before or after the change",
                path::show(path)
            ),
            "name the file or folder that is to be changed",
        ))
    }

    /// Plans it, and tells of its conflicts.
    fn prepare(&self, part: &Part, notes: Notes) -> Result<(Outcome, Changes, Plan)> {
        let changes = self.their_changes(part, notes)?;
        let mut plan = Planner::plan(self, &changes)?;
        self.require_rights(&plan)?;
        if self.is_undo {
            for (_, reason) in &mut plan.conflicts {
                *reason = if reason.ends_with("lines") {
                    "the same lines, or the next ones, have been changed again since"
                } else {
                    "it has been changed again since"
                }
                .into();
            }
        }
        plan.conflicts.extend(changes.conflicts.iter().cloned());
        let conflicts = plan.conflicts.len() as u64;
        let mut outcome = Outcome {
            conflicts,
            marked: plan.marked.len() as u64,
            skipped: changes.skipped,
            path: part.path.clone(),
            ..Outcome::default()
        };
        for difference in &plan.differences {
            outcome.count(difference);
        }
        let marked = plan.marked.iter().filter(|_| conflicts == 0);
        let marked = marked.map(|path| (path, "both sides' lines are in it, between markers"));
        for (path, reason) in plan
            .conflicts
            .iter()
            .map(|(path, reason)| (path, &reason[..]))
            .chain(marked)
        {
            let lines = plan.excerpts.get(path).cloned().unwrap_or_default();
            tell(
                notes,
                Note::Conflict {
                    path: changes.shown(path),
                    reason: reason.into(),
                    lines,
                },
            )?;
        }
        Ok((outcome, changes, plan))
    }

    /// Tells what it would change.
    fn rehearse(&self, part: &Part, notes: Notes) -> Result<Outcome> {
        let (outcome, changes, plan) = self.prepare(part, notes)?;
        let old_top = self.path_in(&self.base, &part.path)?;
        for difference in plan.differences {
            let shown = match difference {
                Difference::Added(path) => Difference::Added(changes.shown(&path)),
                Difference::Modified(path) => Difference::Modified(changes.shown(&path)),
                Difference::Deleted(path) => Difference::Deleted(changes.shown(&path)),
                Difference::Renamed(from, to) => {
                    let from = path::below(&from, &old_top)
                        .map_or_else(|| changes.shown(&from), <[u8]>::to_vec);
                    Difference::Renamed(from, changes.shown(&to))
                }
            };
            tell(notes, Note::Differs(shown))?;
        }
        Ok(outcome)
    }

    /// Merges into what the editor's branch has by now, unless there are conflicts.
    fn run(&self, editor: &mut Editor, part: &Part, notes: Notes) -> Result<(Outcome, Changes)> {
        let merge = Merge {
            ours: editor.before.clone(),
            ..self.clone()
        };
        let (outcome, changes, plan) = merge.prepare(part, notes)?;
        if outcome.conflicts == 0 {
            merge.carry_out(&plan, editor)?;
            for rescue in &changes.rescues {
                merge.rescue(editor, rescue)?;
            }
        }
        Ok((outcome, changes))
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
                Arrival::Create(ino, recipe) => self.cook(editor, *ino, Some(name), recipe)?,
            }
        }
        for (name, _) in plan.departures.iter().filter(|(_, is_move)| !is_move) {
            editor.release(moving[name].ino, name)?;
        }
        // These come last, since an update may give all of a file's names to a new inode.
        for (ino, recipe) in &plan.updates {
            if editor.view.linked_inode(*ino)?.is_some() {
                self.cook(editor, *ino, None, recipe)?;
            }
        }
        Ok(())
    }
}
