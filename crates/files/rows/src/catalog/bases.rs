//! What is remembered about the bases of merges.
//!
//! A base is usually a moment that both branches have. Where no moment has just what both share,
//! because a merge left something out or was undone, or because part of the moment was forgotten,
//! the base is a tree on a hidden branch. Keeping a base for each path was rejected: a merge
//! follows inodes through renames, and needs one whole tree.

use annal_log::codec::encode_exactly;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{BranchState, Catalog, CatalogEdit, Hold};
use crate::{BranchId, Database, Result, RowKey, Seq, Table, View};

/// After this many later merges, one can still be undone, but what it brought then counts as
/// merged.
const ADVANCES_KEPT: usize = 1000;

/// A moment of a branch.
pub type Pin = (BranchId, Seq);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Bases {
    /// For a base of which `forget --past` has erased a part, the tree to use in its place.
    pub stand_ins: BTreeMap<Pin, Pin>,
    /// Oldest first.
    pub advances: Vec<Advance>,
}

/// How a transaction on `target` moved the base that it shares with `source`. Undoing it moves the
/// base back.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Advance {
    pub target: BranchId,
    pub source: BranchId,
    pub at: Seq,
    pub from: Pin,
    pub to: Pin,
}

impl Catalog {
    /// Whether a branch only holds bases.
    pub fn is_hidden_base(&self, branch: BranchId) -> bool {
        self.branches
            .get(&branch)
            .is_some_and(|branch| matches!(branch.state, BranchState::Base { .. }))
    }

    /// The moment that has the rows of a base.
    pub fn rows_of_base(&self, base: Pin) -> Pin {
        self.bases.stand_ins.get(&base).copied().unwrap_or(base)
    }

    /// A transaction can be undone while both branches live and the moment before it is kept.
    pub(super) fn is_reversible(&self, advance: &Advance) -> bool {
        advance.at > self.kept.horizon
            && self.is_live(advance.target)
            && self.is_live(advance.source)
    }
}

impl CatalogEdit<'_> {
    pub fn change_bases(&mut self, change: impl FnOnce(&mut Bases)) {
        change(&mut self.catalog.bases);
        self.batch.put_present(
            &RowKey::new(Table::Bases),
            Some(encode_exactly(&self.catalog.bases)),
        );
    }

    /// Both of its bases must be held.
    pub fn record_advance(&mut self, advance: Advance) {
        self.change_bases(|bases| {
            bases.advances.push(advance);
            let surplus = bases.advances.len().saturating_sub(ADVANCES_KEPT);
            bases.advances.drain(..surplus);
        });
    }

    /// Notes that a branch has all that a hidden base has.
    pub fn include_base(&mut self, branch: BranchId, (hidden, seq): Pin) {
        self.change_branch(branch, |branch| {
            branch.merged.insert(hidden, (seq, seq));
        });
    }

    /// What is no longer pinned may lose its rows, so nothing must be left that could pin it again.
    pub(super) fn drop_unused_bases(&mut self) {
        let mut used = self.bases.clone();
        used.advances.retain(|advance| self.is_reversible(advance));
        used.stand_ins
            .retain(|base, _| self.pins.bases.contains(base));
        if used.advances.len() + used.stand_ins.len()
            < self.bases.advances.len() + self.bases.stand_ins.len()
        {
            self.change_bases(|bases| *bases = used);
            self.note_garbage();
        }
    }
}

/// A base, which stays as it is for as long as this does.
pub struct Base {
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
        // A real moment with the number of a hidden base is the later one, since it was taken after
        // that was made.
        shared.sort_by_key(|(branch, seq)| (*seq, !self.is_hidden_base(*branch)));
        shared
    }

    /// Whether a base is known to have the changes of another moment that `sides` share.
    fn covers(&self, (branch, until): Pin, (other, seq): Pin, sides: [BranchId; 2]) -> bool {
        let layers = self.layers(branch);
        if layers
            .iter()
            .any(|layer| layer.branch == other && layer.until.min(until) >= seq.min(until))
        {
            return true;
        }
        // A hidden base has what the moment that it started from has.
        for layer in layers.iter() {
            let until = layer.until.min(until);
            let merged_by =
                |side: BranchId, branch| self.branches.get(&side)?.merged.get(&branch).copied();
            if merged_by(layer.branch, other)
                .is_some_and(|(merged, at)| merged >= seq && at <= until)
            {
                return true;
            }
            for side in sides {
                let Some((_, at)) = merged_by(side, other) else {
                    continue;
                };
                let came_together =
                    merged_by(side, layer.branch).is_some_and(|(_, same)| same == at);
                let descends = self
                    .layers(side)
                    .iter()
                    .any(|own| own.branch == layer.branch);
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
    pub fn fork_of(&self, a: Pin, b: Pin) -> Pin {
        let others = self.layers(b.0);
        let shared = self.layers(a.0).iter().find_map(|own| {
            let other = others.iter().find(|other| other.branch == own.branch)?;
            Some((own.branch, own.until.min(a.1).min(other.until).min(b.1)))
        });
        shared.expect("every branch comes from the first")
    }
}

impl Database {
    pub fn hold_base(&self, pin: Pin) -> Result<Base> {
        let view_of = |(branch, seq): Pin| self.present_of(branch).at(seq);
        // A stand-in lasts only while its base is pinned, so it is looked up and held in that
        // order.
        let own = self.hold(&view_of(pin))?;
        let rows = self.catalog().rows_of_base(pin);
        let view = view_of(rows);
        let held = self.hold(&view)?;
        Ok(Base {
            pin,
            view,
            _held: [own, held],
        })
    }

    /// The newest moment whose changes both branches have, and those whose changes both have and it
    /// may lack.
    pub fn merge_bases(&self, ours: BranchId, theirs: BranchId) -> Result<(Base, Vec<Pin>)> {
        let catalog = self.catalog();
        let mut shared = catalog.shared_moments(ours, theirs);
        shared.retain(|(branch, seq)| {
            catalog.is_kept(&View::new(&self.tables, catalog.layers(*branch)).at(*seq))
        });
        // There is none only if a branch has just been deleted.
        let newest = shared.pop().ok_or(annal_fs::Errno::STALE)?;
        shared.retain(|other| !catalog.covers(newest, *other, [ours, theirs]));
        drop(catalog);
        Ok((self.hold_base(newest)?, shared))
    }
}
