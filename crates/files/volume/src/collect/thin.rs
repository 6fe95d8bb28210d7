//! Deleting the rows that no kept moment sees.

use std::collections::HashMap;

use super::Pass;
use crate::Result;
use crate::catalog::Catalog;
use crate::rows::{Body, BranchId, Ino, RowKey, Seq, Swept, Table, Tables};

/// Says when a row stopped mattering. For an extent that is also when its file took another layout.
pub(super) struct Lifetimes<'a> {
    tables: &'a Tables,
    catalog: &'a Catalog,
    /// For the last file that was asked about, when each layout that a kept moment sees ended.
    layouts: Option<((BranchId, Ino), HashMap<u64, Seq>)>,
}

impl<'a> Lifetimes<'a> {
    pub fn new(tables: &'a Tables, catalog: &'a Catalog) -> Self {
        Self { tables, catalog, layouts: None }
    }

    pub fn end_of(&mut self, row: &Swept) -> Result<Seq> {
        if !row.key.is_in(Table::Extent) {
            return Ok(row.died);
        }
        let file = (row.key.branch(), row.key.number_at(0));
        if self.layouts.as_ref().is_none_or(|(known, _)| *known != file) {
            let mut ends = HashMap::new();
            // A change to a branch's extents always comes with a row for the inode on that branch.
            for row in self.tables.sweep(&RowKey::inode(file.1).on(file.0)) {
                let row = row?;
                if let Some(inode) = row
                    .inode()?
                    .filter(|inode| inode.body == Body::Extents && self.catalog.sees(file.0, row.born, row.died))
                {
                    let end = ends.entry(inode.layouts).or_default();
                    *end = row.died.max(*end);
                }
            }
            self.layouts = Some((file, ends));
        }
        let end = self.layouts.as_ref().and_then(|(_, ends)| ends.get(&row.key.number_at(1)));
        Ok(end.map_or(0, |end| row.died.min(*end)))
    }
}

impl Pass<'_> {
    pub(super) fn thin_rows(&self) -> Result<()> {
        let (volume, tables) = (self.volume, &self.volume.tables);
        let mut lifetimes = Lifetimes::new(tables, &self.catalog);
        for row in tables.sweep(&[]) {
            let row = row?;
            // A draft's rows carry an old number however new they are.
            let branch = self.catalog.branches.get(&row.key.branch());
            let is_settled = row.born <= self.newest
                && row.key.branch() <= self.catalog.settings.last_branch
                && branch.is_none_or(|branch| branch.standing != crate::catalog::Standing::Draft);
            let is_dead = is_settled && !self.catalog.sees(row.key.branch(), row.born, lifetimes.end_of(&row)?);
            if is_dead {
                let _at_rest = volume.state.lock();
                volume.collector.require_none_moved_back(self.moved_back)?;
                tables.amend(&row, None)?;
            }
            volume.pace(is_dead)?;
        }
        Ok(())
    }
}
