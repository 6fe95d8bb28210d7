//! Choosing the base of a merge, and making one where no moment will do.

use annal_branch::Editor;
use annal_engine::Need;
use annal_rows::{Base, BranchId, CatalogEdit, Pin, Result, View};

use super::changes::Part;
use super::plan::Planner;
use super::{Merge, Prefer};
use crate::Tools;

impl Tools<'_> {
    /// The base for two branches, and whether it has all that they share. It lacks some only if it
    /// cannot be written. Call it with merges excluded.
    pub(super) fn base_of(&self, target: BranchId, source: BranchId) -> Result<(Base, bool)> {
        let (mut base, others) = self.db().merge_bases(target, source)?;
        if !self.db().log().is_writable() {
            return Ok((base, others.is_empty()));
        }
        for other in others.into_iter().rev() {
            base = self.join_bases(base, other, [target, source])?;
        }
        Ok((base, true))
    }

    /// When changes have reached both sides by separate merges, no moment has all of them. This
    /// makes a base that does. Call it with merges excluded.
    pub(super) fn join_bases(&self, base: Base, other: Pin, sides: [BranchId; 2]) -> Result<Base> {
        let fork = self.db().catalog().fork_of(base.pin, other);
        let fork = self.db().hold_base(fork)?;
        let other = self.db().hold_base(other)?;
        let join = |editor: &mut Editor| {
            self.carry_over(editor, &fork.view, &other.view, &Part::default())
        };
        let (branch, seq) = other.pin;
        let record = move |catalog: &mut CatalogEdit, joined: Pin| {
            catalog.record_merge(joined.0, branch, seq, joined.1);
            for side in sides {
                catalog.include_base(side, joined);
            }
        };
        let joined = self
            .branches()?
            .derive_base(&base.view, Need::Rows, join, record)?;
        self.db().hold_base(joined)
    }

    /// Gives a hidden base what has changed from one tree to another. Where that conflicts, it
    /// keeps its own, and a later merge then meets the conflict itself.
    pub(super) fn carry_over(
        &self,
        editor: &mut Editor,
        from: &View,
        to: &View,
        part: &Part,
    ) -> Result<()> {
        let merge = Merge {
            prefer: Some(Prefer::Ours),
            ..Merge::new(
                self.db(),
                from,
                editor.before.clone(),
                to.with_wholeness(true),
            )
        };
        let changes = merge.their_changes(part, &mut |_| true)?;
        merge.carry_out(&Planner::plan(&merge, &changes)?, editor)
    }
}
