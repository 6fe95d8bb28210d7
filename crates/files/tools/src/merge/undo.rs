//! Reversing one transaction, and keeping all that came after it.

use annal_branch::Editor;
use annal_engine::Need;
use annal_fs::{Caller, Errno};
use annal_history::Notes;
use annal_rows::{
    Advance, Base, CatalogEdit, Change, Hold, Pin, Result, Seq, View, declined, unless,
};

use super::changes::Part;
use super::{Merge, Prefer};
use crate::order::deferring;
use crate::{Excludes, Outcome, Selection, Tools};

impl Tools<'_> {
    /// Reverses what the transaction `seq` did at or below a path. Someone who is not an admin can
    /// reverse only their own, and needs the rights that doing so by hand would need.
    pub fn undo(
        &self,
        caller: &Caller,
        (path, seq): (&[u8], u64),
        prefer: Option<Prefer>,
        selection: &Selection,
        notes: Notes,
    ) -> Result<Outcome> {
        let db = self.db();
        let part = Part {
            path: path.to_vec(),
            excludes: Excludes::new(&selection.exclude)?,
        };
        let _no_forgetting = db.erasing.read();
        self.names.require_present(path)?;
        let (ours, _ours_held) = db.freeze(&self.names.base)?;
        let [(before, _before_held), (after, _after_held)] =
            self.around(caller, &ours, Seq(seq))?;
        let merge = Merge {
            db,
            base: after,
            ours,
            theirs: before,
            prefer,
            keeps_times: selection.keeps_times,
            is_undo: true,
            caller: Some(caller).filter(|caller| !caller.is_root()),
        };
        merge.require_found(path)?;
        if selection.dry_run {
            return merge.rehearse(&part, notes);
        }
        deferring(notes, |notes| {
            self.commit_undo(caller, &merge, &part, notes)
        })
    }

    fn commit_undo(
        &self,
        caller: &Caller,
        merge: &Merge,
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
        let (outcome, change) = branch.large_transaction(caller.uid, Need::Rows, |editor| {
            let (outcome, _) = merge.run(editor, part, notes)?;
            if let Some((advance, [from, to])) = retreat.as_ref().filter(|_| editor.has_changes()) {
                // Undoing this in its turn moves the base forward again.
                let reversed = Advance {
                    at: editor.seq(),
                    from: from.pin,
                    to: to.pin,
                    ..*advance
                };
                editor.finish = Some(Box::new(move |catalog, _| catalog.record_advance(reversed)));
            }
            Ok(outcome)
        })?;
        Ok(outcome.made_by(change))
    }
}

impl Tools<'_> {
    /// The moments before and after one of a branch's transactions.
    fn around(&self, caller: &Caller, branch: &View, seq: Seq) -> Result<[(View, Hold); 2]> {
        let unknown = || {
            let cause = format!("there is no change {seq} on this branch");
            declined(
                cause,
                "`annal log --json` gives the number of each change, as its moment",
            )
        };
        let thinned = || {
            let cause = format!("the moments around change {seq} have been thinned or forgotten");
            declined(
                cause,
                "`annal restore PATH@@TIME` brings back a moment that is kept",
            )
        };
        if !(Seq(2)..=branch.until()).contains(&seq) {
            return Err(unknown());
        }
        // A version that has been erased would pass for a file that the change added.
        if seq <= self.db().tables.forgotten_before() {
            return Err(thinned());
        }
        // A token acts as its issuer, whose earlier changes it must not be able to reverse and so
        // read.
        if caller
            .guest
            .as_ref()
            .is_some_and(|guest| !guest.sees_past || seq.0 <= guest.past_starts)
        {
            return Err(declined(
                "the token does not open that part of the past",
                "ask whoever gave it to you",
            ));
        }
        let hold = |seq| -> Result<_> {
            let view = self.db().view_at(&branch.with_wholeness(false), seq);
            let held = unless(Errno::STALE, self.db().hold(&view))?.ok_or_else(thinned)?;
            Ok((view, held))
        };
        let moments = [hold(seq - 1)?, hold(seq)?];
        let moment = self
            .db()
            .tables
            .moments(seq)
            .next()
            .transpose()?
            .filter(|(found, _)| *found == seq);
        let (_, moment) = moment.ok_or_else(thinned)?;
        if moment.branch != branch.at(seq).top().branch {
            return Err(unknown());
        }
        if !caller.is_root() && moment.user != caller.uid {
            return Err(declined(
                format!("change {seq} was made by someone else"),
                "ask them, or an admin",
            ));
        }
        // What `forget --past` writes again would look newly added.
        if !moment.changes.is_empty()
            && moment
                .changes
                .iter()
                .all(|change| matches!(change, Change::Touched(_)))
        {
            return Err(thinned());
        }
        Ok(moments)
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
