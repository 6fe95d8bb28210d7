//! Choosing the base of a merge, and making one where no moment will do.

use std::sync::Arc;

use super::changes::Part;
use super::plan::Planner;
use super::{Merge, Prefer};
use crate::bulk::Editor;
use crate::catalog::{Catalog, CatalogEdit, Hold, Pin, Standing};
use crate::engine::Need;
use crate::rows::{BranchId, View};
use crate::{Result, Volume};

/// A base, which stays as it is for as long as this does.
pub(crate) struct Base {
    pub pin: Pin,
    pub view: View,
    _held: [Hold; 2],
}

impl Catalog {
    /// The moments whose changes both branches have, oldest first.
    fn shared_moments(&self, ours: BranchId, theirs: BranchId) -> Vec<Pin> {
        let other = self.includes(theirs);
        let mut shared = Vec::new();
        for (branch, seq) in self.includes(ours) {
            if let Some(other_seq) = other.get(&branch) {
                shared.push((branch, seq.min(*other_seq)));
            }
        }
        // A real moment with the number of a hidden base is the later one, since it was taken after that was made.
        shared.sort_by_key(|(branch, seq)| (*seq, !self.is_hidden_base(*branch)));
        shared
    }

    /// Whether a base is known to have the changes of another moment that `sides` share.
    fn covers(&self, (branch, until): Pin, (other, seq): Pin, sides: [BranchId; 2]) -> bool {
        let layers = self.layers(branch);
        if layers.iter().any(|layer| layer.branch == other && layer.until.min(until) >= seq.min(until)) {
            return true;
        }
        // A hidden base has what the moment that it started from has.
        for layer in layers.iter() {
            let until = layer.until.min(until);
            let merged_by = |side: BranchId, branch| self.branches.get(&side)?.merged.get(&branch).copied();
            if merged_by(layer.branch, other).is_some_and(|(merged, at)| merged >= seq && at <= until) {
                return true;
            }
            for side in sides {
                let Some((_, at)) = merged_by(side, other) else { continue };
                let came_together = merged_by(side, layer.branch).is_some_and(|(_, same)| same == at);
                let descends = self.layers(side).iter().any(|own| own.branch == layer.branch);
                if came_together || (descends && at <= until) {
                    return true;
                }
            }
            if !self.is_hidden_base(layer.branch) {
                break;
            }
        }
        false
    }

    /// The newest moment that two others both descend from.
    fn fork_of(&self, a: Pin, b: Pin) -> Pin {
        let others = self.layers(b.0);
        let shared = self.layers(a.0).iter().find_map(|own| {
            let other = others.iter().find(|other| other.branch == own.branch)?;
            Some((own.branch, own.until.min(a.1).min(other.until).min(b.1)))
        });
        shared.expect("every branch comes from the first")
    }
}

impl Volume {
    pub(crate) fn hold_base(&self, pin: Pin) -> Result<Base> {
        let view_of = |(branch, seq): Pin| self.present_of(branch).at(seq);
        // A stand-in lasts only while its base is pinned, so it is looked up and held in that order.
        let own = self.hold(&view_of(pin))?;
        let rows = self.catalog.read().rows_of_base(pin);
        let view = view_of(rows);
        let held = self.hold(&view)?;
        Ok(Base { pin, view, _held: [own, held] })
    }

    /// The newest moment whose changes both branches have, and those whose changes both have and it may lack.
    pub(super) fn merge_bases(&self, ours: BranchId, theirs: BranchId) -> Result<(Base, Vec<Pin>)> {
        let catalog = self.catalog.read();
        let mut shared = catalog.shared_moments(ours, theirs);
        shared.retain(|(branch, seq)| catalog.is_kept(&View::new(&self.tables, catalog.layers(*branch)).at(*seq)));
        // There is none only if a branch has just been deleted.
        let newest = shared.pop().ok_or(annal_fs::Errno::STALE)?;
        shared.retain(|other| !catalog.covers(newest, *other, [ours, theirs]));
        drop(catalog);
        Ok((self.hold_base(newest)?, shared))
    }

    /// When changes have reached both sides by separate merges, no moment has all of them. This makes a base that does.
    /// Call it with merges excluded.
    pub(super) fn join_bases(self: &Arc<Self>, base: Base, other: Pin, sides: [BranchId; 2]) -> Result<Base> {
        let fork = self.catalog.read().fork_of(base.pin, other);
        let fork = self.hold_base(fork)?;
        let other = self.hold_base(other)?;
        let join = |editor: &mut Editor| self.carry_over(editor, &fork.view, &other.view, &Part::everything());
        let (branch, seq) = other.pin;
        let record = move |catalog: &mut CatalogEdit, joined: Pin| {
            catalog.record_merge(joined.0, branch, seq, joined.1);
            for side in sides {
                catalog.include_base(side, joined);
            }
        };
        let joined = self.derive_base(&base.view, Need::Rows, join, record)?;
        self.hold_base(joined)
    }

    /// Gives a hidden base what has changed from one tree to another. Where that conflicts, it keeps its own, and a
    /// later merge then meets the conflict itself.
    pub(super) fn carry_over(self: &Arc<Self>, editor: &mut Editor, from: &View, to: &View, part: &Part) -> Result<()> {
        let merge = Merge {
            volume: self,
            base: from.clone(),
            ours: editor.before.clone(),
            theirs: to.clone(),
            prefer: Some(Prefer::Ours),
            keeps_times: true,
            is_undo: false,
            caller: None,
        };
        let changes = merge.their_changes(part, &mut |_| true)?;
        merge.carry_out(&Planner::plan(&merge, &changes)?, editor)
    }

    /// Makes a hidden base, which is `start` with what `work` does to it. `record` must pin it, and takes effect with it.
    pub(crate) fn derive_base(
        self: &Arc<Self>,
        start: &View,
        need: Need,
        work: impl FnOnce(&mut Editor) -> Result<()>,
        record: impl FnOnce(&mut CatalogEdit, Pin) + 'static,
    ) -> Result<Pin> {
        let set_standing = |catalog: &mut CatalogEdit, id, standing| {
            catalog.change_branch(id, |branch| branch.standing = standing);
        };
        let at_rest = self.state.lock();
        let id = self.edit_catalog(|catalog| {
            // Going on from the newest base of a hidden branch keeps repeated merges from nesting branches ever deeper.
            let top = start.top();
            let standing = catalog.branches.get(&top.branch).map(|branch| &branch.standing);
            if standing != Some(&Standing::Base { newest: top.until }) {
                return catalog.add_branch(start, Standing::Draft, (0, None));
            }
            set_standing(catalog, top.branch, Standing::Draft);
            Ok(top.branch)
        })?;
        drop(at_rest);
        let made = self.bulk(&self.present_of(id), 0, need, |editor| {
            work(editor)?;
            editor.finish = Some(Box::new(move |catalog, seq| {
                set_standing(catalog, id, Standing::Base { newest: seq });
                record(catalog, (id, seq));
            }));
            Ok((id, editor.seq()))
        });
        if made.is_err() {
            let _at_rest = self.state.lock();
            self.edit_catalog(|catalog| {
                if !catalog.is_hidden_base(id) {
                    catalog.delete_branch(id);
                }
                Ok(())
            })?;
        }
        Ok(made?.0)
    }
}
