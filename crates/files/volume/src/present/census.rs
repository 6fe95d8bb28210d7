//! How many inodes each branch has, for `df -i`. The first branch's number is among the counters.

use std::collections::{BTreeMap, BTreeSet};

use annal_log::codec::{decode, encode};

use super::State;
use crate::rows::{BranchId, MAIN, RowKey, Table, Tables};

#[derive(Default)]
pub(super) struct Census {
    counts: BTreeMap<BranchId, u64>,
    unsaved: BTreeSet<BranchId>,
}

impl Census {
    pub fn load(tables: &Tables) -> annal_log::Result<Self> {
        let mut census = Self::default();
        for row in tables.present.scan_prefix(&RowKey::new(Table::Census), RowKey::prefix_bytes(0)) {
            let row = row?;
            census.counts.insert(RowKey(row.key).number_at(0) as BranchId, decode(&row.value)?);
        }
        Ok(census)
    }

    pub fn save(&mut self, tables: &Tables) {
        for branch in std::mem::take(&mut self.unsaved) {
            let count = self.counts.get(&branch).map(|count| encode(count).into());
            tables.present.put(&RowKey::new(Table::Census).number(branch.into()), count);
        }
    }
}

impl State {
    /// A branch that has no count of its own yet goes by the first.
    pub fn inodes_on(&self, branch: BranchId) -> u64 {
        self.census.counts.get(&branch).copied().unwrap_or(self.counters.inodes)
    }

    pub fn count_inodes(&mut self, branch: BranchId, added: i64) {
        self.set_census(branch, self.inodes_on(branch).saturating_add_signed(added));
    }

    pub fn set_census(&mut self, branch: BranchId, count: u64) {
        if branch == MAIN {
            self.counters.inodes = count;
        } else {
            self.census.counts.insert(branch, count);
            self.census.unsaved.insert(branch);
        }
    }

    pub fn end_census(&mut self, branch: BranchId) {
        if self.census.counts.remove(&branch).is_some() {
            self.census.unsaved.insert(branch);
        }
    }
}
