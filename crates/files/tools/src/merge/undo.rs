//! Reversing one action or transaction, and keeping all else.

use std::fmt;
use std::ops::RangeInclusive;

use annal_branch::{Branch, Editor};
use annal_engine::Need;
use annal_fs::{Caller, Errno};
use annal_history::Notes;
use annal_rows::{
    ActionId, Advance, Base, CatalogEdit, Change, Error, Hold, Pin, Result, Seq, View, declined,
    unless,
};
use serde::{Deserialize, Serialize};

use super::changes::Part;
use super::spans::{Span, spans_of};
use super::{Merge, Prefer};
use crate::order::deferring;
use crate::{Excludes, Outcome, Selection, Tools};

/// What is to be reversed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Undone {
    Action(ActionId),
    /// One transaction, by its number.
    Change(u64),
}

impl fmt::Display for Undone {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Action(id) => write!(out, "action {id}"),
            Self::Change(number) => write!(out, "change {number}"),
        }
    }
}

impl Undone {
    fn unknown(self) -> Error {
        declined(
            format!("there is no {self} on this branch"),
            "`annal log --actions` lists what can be undone",
        )
    }

    fn thinned(self) -> Error {
        declined(
            format!("the moments around {self} have been thinned or forgotten"),
            "`annal restore PATH@@TIME` brings back a moment that is kept",
        )
    }
}

impl Tools<'_> {
    /// Reverses what was done at or below a path. Someone who is not an admin can reverse only their
    /// own work, and needs the rights that doing so by hand would need.
    pub fn undo(
        &self,
        caller: &Caller,
        (path, undone): (&[u8], Undone),
        prefer: Option<Prefer>,
        selection: &Selection,
        notes: Notes,
    ) -> Result<Outcome> {
        let db = self.db();
        let mut part = Part {
            path: path.to_vec(),
            excludes: Excludes::new(&selection.exclude)?,
            ..Part::default()
        };
        let _no_forgetting = db.erasing.read();
        self.names.require_present(path)?;
        let (ours, _ours_held) = db.freeze(&self.names.base)?;
        let (moments, mut spans) = self.locate(caller, &ours, undone)?;
        let [(before, _before_held), (after, _after_held)] =
            self.around(&ours, &moments, undone)?;
        let merge = Merge {
            db,
            base: after,
            ours,
            theirs: before,
            prefer,
            keeps_times: selection.keeps_times,
            writes_markers: selection.writes_markers,
            is_undo: true,
            diverted: None,
            caller: Some(caller).filter(|caller| !caller.is_root()),
        };
        let finish = |merge: &Merge, part: &Part, notes: Notes| {
            merge.require_found(path)?;
            if selection.dry_run {
                return merge.rehearse(part, notes);
            }
            deferring(notes, |notes| {
                self.commit_undo(caller, (merge, undone), part, notes)
            })
        };
        if spans.len() <= 1 {
            part.only = spans
                .pop()
                .filter(|span| span.is_shared)
                .map(|span| span.own);
            return finish(&merge, &part, notes);
        }
        // The branch becomes what the action's last moment would have been without it.
        self.branches()?.with_scratch(&merge.base, |scratch| {
            for span in spans.into_iter().rev() {
                let outcome = self.reverse_span(&merge, scratch, (span, undone), &part, notes)?;
                if outcome.conflicts > 0 {
                    return Ok(outcome);
                }
            }
            let (theirs, _held) = db.freeze(&scratch.view)?;
            let theirs = theirs.with_wholeness(false);
            finish(
                &Merge {
                    theirs,
                    ..merge.clone()
                },
                &part,
                notes,
            )
        })
    }

    fn reverse_span(
        &self,
        whole: &Merge,
        scratch: &Branch,
        (span, undone): (Span, Undone),
        part: &Part,
        notes: Notes,
    ) -> Result<Outcome> {
        let [(before, _before_held), (after, _after_held)] =
            self.around(&whole.ours, &(span.first..=span.last), undone)?;
        let merge = Merge {
            base: after,
            theirs: before,
            keeps_times: true,
            writes_markers: false,
            caller: None,
            ..whole.clone()
        };
        let path = part.path.clone();
        let (outcome, _) = deferring(notes, |notes| {
            scratch.large_transaction(0, Need::Rows, |editor| {
                let part = Part {
                    path: whole.path_in(&editor.before, &path)?,
                    excludes: part.excludes.clone(),
                    only: span.is_shared.then_some(span.own),
                    branch: None,
                };
                Ok(merge.run(editor, &part, notes)?.0)
            })
        })?;
        Ok(Outcome {
            conflicts: outcome.conflicts,
            path,
            ..Outcome::default()
        })
    }

    fn commit_undo(
        &self,
        caller: &Caller,
        (merge, undone): (&Merge, Undone),
        part: &Part,
        notes: Notes,
    ) -> Result<Outcome> {
        let branch = self.branch_to_change()?;
        merge.charge(self.team, part)?;
        let is_it =
            |advance: &&Advance| advance.at == merge.base.until() && advance.target == branch.id();
        let advance = self
            .db()
            .catalog()
            .bases
            .advances
            .iter()
            .find(is_it)
            .copied();
        let branches = self.branches()?;
        let _one_at_a_time =
            advance.map(|advance| branches.exclude_merges([advance.target, advance.source]));

        // The base goes back first. After a crash between the two steps, a merge then finds the
        // same changes on both sides; the other order would leave them undone, and counted as
        // merged.
        let mut retreat = None;
        if let Some(advance) = advance
            && merge.prepare(part, &mut |_| true)?.0.conflicts == 0
        {
            retreat = unless(Errno::STALE, self.retreat(&advance, merge, part))?
                .map(|bases| (advance, bases));
        }
        let ((outcome, action), change) =
            branch.large_transaction(caller.uid, Need::Rows, |editor| {
                let action = editor.make_action(&match undone {
                    Undone::Action(id) => format!("annal undo {id}"),
                    Undone::Change(_) => "annal undo".into(),
                });
                let (outcome, _) = merge.run(editor, part, notes)?;
                if let Some((advance, [from, to])) =
                    retreat.as_ref().filter(|_| editor.has_changes())
                {
                    // Undoing this in its turn moves the base forward again.
                    let reversed = Advance {
                        at: editor.seq(),
                        from: from.pin,
                        to: to.pin,
                        ..*advance
                    };
                    editor.finish =
                        Some(Box::new(move |catalog, _| catalog.record_advance(reversed)));
                }
                Ok((outcome, action))
            })?;
        Ok(outcome.made_by(change, action))
    }

    /// Its transactions, with others between them, and for an action its spans.
    fn locate(
        &self,
        caller: &Caller,
        branch: &View,
        undone: Undone,
    ) -> Result<(RangeInclusive<Seq>, Vec<Span>)> {
        let db = self.db();
        let id = match undone {
            Undone::Action(id) => id,
            Undone::Change(number) => {
                self.require_reversible(caller, branch, Seq(number), undone)?;
                return Ok((Seq(number)..=Seq(number), Vec::new()));
            }
        };
        let action = db.action(id)?.ok_or_else(|| undone.unknown())?;
        if action.first == action.last {
            self.require_reversible(caller, branch, action.first, undone)?;
            return Ok((action.first..=action.last, Vec::new()));
        }
        if branch.branch_at(action.first) != Some(action.branch) {
            return Err(undone.unknown());
        }
        self.require_own(caller, action.user, action.first, undone)?;
        let spans = spans_of(db, branch, (id, &action))?;
        // Thinning may have overtaken the reading of its changes.
        unless(Errno::STALE, self.names.hold_action(branch, &action))?
            .ok_or_else(|| undone.thinned())?;
        let (first, last) = spans
            .first()
            .zip(spans.last())
            .ok_or_else(|| undone.thinned())?;
        Ok((first.first..=last.last, spans))
    }

    fn require_reversible(
        &self,
        caller: &Caller,
        branch: &View,
        seq: Seq,
        undone: Undone,
    ) -> Result<()> {
        if !(Seq(2)..=branch.until()).contains(&seq) {
            return Err(undone.unknown());
        }
        let moment = self.db().tables.moments(seq).next().transpose()?;
        let (_, moment) = moment
            .filter(|(found, _)| *found == seq)
            .ok_or_else(|| undone.thinned())?;
        if branch.branch_at(seq) != Some(moment.branch) {
            return Err(undone.unknown());
        }
        self.require_own(caller, moment.user, seq, undone)?;
        // What `forget --past` writes again would look newly added.
        let is_touch = |change: &Change| matches!(change, Change::Touched(_));
        if !moment.changes.is_empty() && moment.changes.iter().all(is_touch) {
            return Err(undone.thinned());
        }
        Ok(())
    }

    fn require_own(&self, caller: &Caller, user: u32, first: Seq, undone: Undone) -> Result<()> {
        // A version that has been erased would pass for a file that the change added.
        if first <= self.db().tables.forgotten_before() {
            return Err(undone.thinned());
        }
        // A token acts as its issuer, whose earlier changes it must not be able to reverse and so
        // read.
        if caller
            .guest
            .as_ref()
            .is_some_and(|guest| !guest.sees_past || first.0 <= guest.past_starts)
        {
            return Err(declined(
                "the token does not open that part of the past",
                "ask whoever gave it to you",
            ));
        }
        let author = caller.guest.as_ref().and_then(|guest| guest.share);
        if !caller.is_root() && user != caller.uid && Some(user) != author {
            return Err(declined(
                format!("{undone} was made by someone else"),
                "ask them, or an admin",
            ));
        }
        Ok(())
    }

    /// The moments before and after some of a branch's transactions.
    fn around(
        &self,
        branch: &View,
        moments: &RangeInclusive<Seq>,
        undone: Undone,
    ) -> Result<[(View, Hold); 2]> {
        let hold = |seq| -> Result<_> {
            let view = self.db().view_at(&branch.with_wholeness(false), seq);
            let held =
                unless(Errno::STALE, self.db().hold(&view))?.ok_or_else(|| undone.thinned())?;
            Ok((view, held))
        };
        Ok([hold(*moments.start() - 1)?, hold(*moments.end())?])
    }

    /// Takes out of the base of two branches what a merge had added to it, so that it can be merged
    /// again. Returns the base before and after that.
    fn retreat(&self, advance: &Advance, undo: &Merge, part: &Part) -> Result<[Base; 2]> {
        let Advance { target, source, .. } = *advance;
        let (current, _) = self.base_of(target, source)?;
        let from = self.db().hold_base(advance.from)?;
        let to = self.db().hold_base(advance.to)?;
        let part = Part {
            path: undo.path_in(&current.view, &part.path)?,
            excludes: part.excludes.clone(),
            ..Part::default()
        };
        let take_out = |editor: &mut Editor| self.carry_over(editor, &to.view, &from.view, &part);
        let record = move |catalog: &mut CatalogEdit, base: Pin| {
            catalog.include_base(target, base);
            catalog.include_base(source, base);
        };
        let retreated =
            self.branches()?
                .derive_base(&current.view, Need::Rows, take_out, record)?;
        Ok([current, self.db().hold_base(retreated)?])
    }
}
