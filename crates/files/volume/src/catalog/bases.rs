//! What is remembered about the bases of merges.
//!
//! A base is usually a moment that both branches have. Where no moment has just what both share, because a merge left
//! something out or was undone, or because part of the moment was forgotten, the base is a tree on a hidden branch.
//! Keeping a base for each path was rejected: a merge follows inodes through renames, and needs one whole tree.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Catalog, CatalogEdit, Standing};
use crate::rows::{BranchId, RowKey, Seq, Table};

/// After this many later merges, one can still be undone, but what it brought then counts as merged.
const ADVANCES_KEPT: usize = 1000;

/// A moment of a branch.
pub(crate) type Pin = (BranchId, Seq);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Bases {
    /// For a base of which `forget --past` has erased a part, the tree to use in its place.
    pub stand_ins: BTreeMap<Pin, Pin>,
    /// Oldest first.
    pub advances: Vec<Advance>,
}

/// How a transaction on `target` moved the base that it shares with `source`. Undoing it moves the base back.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Advance {
    pub target: BranchId,
    pub source: BranchId,
    pub at: Seq,
    pub from: Pin,
    pub to: Pin,
}

impl Catalog {
    /// Whether a branch only holds bases.
    pub fn is_hidden_base(&self, branch: BranchId) -> bool {
        self.branches.get(&branch).is_some_and(|branch| matches!(branch.standing, Standing::Base { .. }))
    }

    /// The moment that has the rows of a base.
    pub fn rows_of_base(&self, base: Pin) -> Pin {
        self.bases.stand_ins.get(&base).copied().unwrap_or(base)
    }

    /// A transaction can be undone while both branches live and the moment before it is kept.
    pub(super) fn is_reversible(&self, advance: &Advance) -> bool {
        advance.at > self.kept.horizon && self.is_live(advance.target) && self.is_live(advance.source)
    }
}

impl CatalogEdit<'_> {
    pub fn change_bases(&mut self, change: impl FnOnce(&mut Bases)) {
        change(&mut self.catalog.bases);
        self.put(RowKey::new(Table::Bases), Some(&self.bases));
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
        used.stand_ins.retain(|base, _| self.pins.bases.contains(base));
        if used.advances.len() + used.stand_ins.len() < self.bases.advances.len() + self.bases.stand_ins.len() {
            self.change_bases(|bases| *bases = used);
            self.note_garbage();
        }
    }
}
