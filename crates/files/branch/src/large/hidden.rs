//! Work on branches that have no name: drafts, and the bases of merges.

use annal_engine::Need;
use annal_rows::{BranchId, BranchState, CatalogEdit, Pin, Result, RowKey, Stamp, View};

use super::Editor;
use crate::{Branch, Branches};

impl Branches {
    /// Runs `work` on a hidden branch of the present, which is then deleted.
    pub fn draft<T>(&self, view: &View, work: impl FnOnce(&mut Editor) -> Result<T>) -> Result<T> {
        let (before, held) = self.db.freeze(view)?;
        let id = self
            .db
            .edit_catalog(|catalog| catalog.add_branch(&before, BranchState::Draft, (0, None)))?;
        drop(held);
        let branch = self.get(id);
        let mut editor = Editor::new(&branch, before, 0, Need::Rows);
        editor.is_draft = true;
        // Its rows are all born at its start, so none leaves history.
        editor.stamp = Some(Stamp {
            seq: editor.before.until(),
            time: editor.began,
        });
        let result = work(&mut editor);
        if let Err(error) = self.drop_draft(id) {
            tracing::warn!("a draft is left to a later collection: {error}");
        }
        result
    }

    fn drop_draft(&self, id: BranchId) -> Result<()> {
        let db = &self.db;
        db.edit_catalog(|catalog| {
            catalog.delete_branch(id);
            Ok(())
        })?;
        // A collection that is marking may count on meeting these rows.
        let Some(_no_collection) = db.collecting.try_lock() else {
            return Ok(());
        };
        for row in db
            .tables
            .present
            .sweep(&RowKey::of_branch(id), size_of::<BranchId>())
        {
            let key = row?.key;
            db.engine.admit_step(Need::Nothing)?;
            db.commit(|_, batch| batch.put_present(&key, None));
        }
        self.drop_branches(&[id])
    }

    /// Runs `work` on a hidden branch of a moment. Unlike a draft it has moments of its own, so it is
    /// left to a collection.
    pub fn with_scratch<T>(
        &self,
        start: &View,
        work: impl FnOnce(&Branch) -> Result<T>,
    ) -> Result<T> {
        let id = self
            .db
            .edit_catalog(|catalog| catalog.add_branch(start, BranchState::Draft, (0, None)))?;
        let result = work(&self.get(id));
        self.db.edit_catalog(|catalog| {
            catalog.delete_branch(id);
            Ok(())
        })?;
        result
    }

    /// Makes a hidden base, which is `start` with what `work` does to it. `record` must pin it, and
    /// takes effect with it.
    pub fn derive_base(
        &self,
        start: &View,
        need: Need,
        work: impl FnOnce(&mut Editor) -> Result<()>,
        record: impl FnOnce(&mut CatalogEdit, Pin) + 'static,
    ) -> Result<Pin> {
        let id = self.begin_base(start)?;
        let made = self.get(id).large_transaction(0, need, |editor| {
            work(editor)?;
            editor.finish = Some(Box::new(move |catalog, seq| {
                catalog.change_branch(id, |branch| {
                    branch.state = BranchState::Base { newest: seq }
                });
                record(catalog, (id, seq));
            }));
            Ok((id, editor.seq()))
        });
        if made.is_err() {
            self.abandon_base(id)?;
        }
        Ok(made?.0)
    }

    /// A draft that starts at a moment, and is to become a hidden base. Going on from the newest base
    /// of a hidden branch keeps repeated merges from nesting branches ever deeper.
    pub fn begin_base(&self, start: &View) -> Result<BranchId> {
        self.db.edit_catalog(|catalog| {
            let top = start.top();
            let state = catalog
                .branches
                .get(&top.branch)
                .map(|branch| &branch.state);
            if state != Some(&BranchState::Base { newest: top.until }) {
                return catalog.add_branch(start, BranchState::Draft, (0, None));
            }
            catalog.change_branch(top.branch, |branch| branch.state = BranchState::Draft);
            Ok(top.branch)
        })
    }

    /// Does nothing if it has become one.
    pub fn abandon_base(&self, id: BranchId) -> Result<()> {
        self.db.edit_catalog(|catalog| {
            if !catalog.is_hidden_base(id) {
                catalog.delete_branch(id);
            }
            Ok(())
        })
    }
}
