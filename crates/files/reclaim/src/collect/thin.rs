//! Deleting the rows that no kept moment sees.

use std::collections::HashMap;

use annal_rows::{Body, BranchId, Catalog, Ino, Result, RowKey, Seq, Swept, Table, Tables};

use super::Pass;

/// Says when a row stopped mattering. For an extent that is also when its file took another layout.
pub struct Lifetimes<'a> {
    tables: &'a Tables,
    catalog: &'a Catalog,
    /// For the last file that was asked about, when each layout that a kept moment sees ended.
    layouts: Option<((BranchId, Ino), HashMap<u64, Seq>)>,
}

impl<'a> Lifetimes<'a> {
    pub fn new(tables: &'a Tables, catalog: &'a Catalog) -> Self {
        Self {
            tables,
            catalog,
            layouts: None,
        }
    }

    pub fn end_of(&mut self, row: &Swept) -> Result<Seq> {
        if !row.key.is_in(Table::Extent) {
            return Ok(row.died);
        }
        let file = (row.key.branch(), row.key.owner());
        if self
            .layouts
            .as_ref()
            .is_none_or(|(known, _)| *known != file)
        {
            let mut ends = HashMap::new();
            // A change to a branch's extents always comes with a row for the inode on that branch.
            for row in self.tables.sweep(&RowKey::inode(file.1).on(file.0)) {
                let row = row?;
                if let Some(inode) = row.inode()?.filter(|inode| {
                    inode.body == Body::Extents && self.catalog.sees(file.0, row.born, row.died)
                }) {
                    let end = ends.entry(inode.layouts).or_default();
                    *end = row.died.max(*end);
                }
            }
            self.layouts = Some((file, ends));
        }
        let end = self
            .layouts
            .as_ref()
            .and_then(|(_, ends)| ends.get(&row.key.number_at(1)));
        Ok(end.map_or(Seq::ZERO, |end| row.died.min(*end)))
    }
}

impl Pass<'_> {
    pub(super) fn thin_rows(&self) -> Result<()> {
        let db = self.db;
        let tables = &self.db.tables;
        let mut lifetimes = Lifetimes::new(tables, &self.catalog);
        for row in tables.sweep(&[]) {
            let row = row?;
            let branch = row.key.branch();
            // A draft's rows carry an old number however new they are.
            let is_settled = row.born <= self.newest
                && branch <= self.catalog.settings.last_branch
                && !self.catalog.is_draft(branch);
            // Nothing needs any row of a branch that is about to be dropped, however new.
            let is_gone = self.catalog.reach(branch).is_none();
            let is_dead = is_gone
                || (is_settled && !self.catalog.sees(branch, row.born, lifetimes.end_of(&row)?));
            if is_dead {
                self.collector.branches.get(branch).amend(&row, None)?;
            }
            db.pace(is_dead)?;
        }
        Ok(())
    }
}
