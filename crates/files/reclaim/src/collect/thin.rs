//! Deleting the rows that no kept moment sees, and no save needs.

use annal_rows::{SaveMarks, SavedAt};
use std::collections::HashMap;

use annal_rows::{Body, BranchId, Catalog, Ino, Result, RowKey, Seq, Swept, Table, Tables};

use super::Pass;

/// Says when a row stopped mattering. For an extent that is also when its file took another layout.
pub struct Lifetimes<'a> {
    tables: &'a Tables,
    catalog: &'a Catalog,
    marks: SaveMarks<'a>,
    /// For the last file that was asked about, when each layout that a kept moment sees ended.
    layouts: Option<((BranchId, Ino), HashMap<u64, Seq>)>,
}

impl<'a> Lifetimes<'a> {
    pub fn new(tables: &'a Tables, catalog: &'a Catalog) -> Self {
        Self {
            tables,
            catalog,
            marks: SaveMarks::new(tables),
            layouts: None,
        }
    }

    /// A save that needs a row which lasted until `end`.
    pub fn save_needing(&mut self, row: &Swept, end: Seq) -> Result<Option<SavedAt>> {
        let reach = self.catalog.reach(row.key.branch());
        Ok(self
            .marks
            .needing(&row.key, row.born, end)?
            .filter(|at| Some(at.moment) <= reach))
    }

    pub fn is_needed(&mut self, row: &Swept, end: Seq) -> Result<bool> {
        let branch = row.key.branch();
        let is_being_read = || {
            self.catalog
                .pins
                .last_save(branch, row.born, end.saturating_sub(1))
                .is_some()
        };
        Ok(self.catalog.sees(branch, row.born, end)
            || is_being_read()
            || self.save_needing(row, end)?.is_some())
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
                if let Some(inode) = row.inode()?.filter(|inode| inode.body == Body::Extents)
                    && self.is_needed(&row, row.died)?
                {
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
            let mut is_dead = is_gone;
            if is_settled && !is_gone {
                let end = lifetimes.end_of(&row)?;
                is_dead = !lifetimes.is_needed(&row, end)?;
            }
            if is_dead {
                self.collector.branches.get(branch).amend(&row, None)?;
            }
            db.pace(is_dead)?;
        }
        Ok(())
    }
}
