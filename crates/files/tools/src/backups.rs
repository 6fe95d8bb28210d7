//! Listing an import as a backup.

use std::collections::BTreeSet;

use annal_env::WallNanos;
use annal_fs::{Caller, Errno};
use annal_rows::{Action, Authority, ImportRun, Ino, Result, Seq, TrashId, View, path, unless};

use crate::{Outcome, Tools};

pub(crate) const IMPORT: &str = "annal import";

impl Tools<'_> {
    /// For after an import, so that `log` lists it and `last:N` can keep it. One that changed
    /// nothing becomes an action here. Returns what has gone in the trash.
    pub fn record_import(
        &self,
        caller: &Caller,
        began: WallNanos,
        outcome: &Outcome,
        authority: Authority,
    ) -> Result<Option<TrashId>> {
        let db = self.db();
        let (present, _present_held) = db.freeze(&self.names.base)?;
        let own = outcome.change.map(|seq| present.at(Seq(seq)));
        // Its own moment can be gone already, if later changes have followed at once.
        let held = own.as_ref().and_then(|own| db.hold(own).ok());
        let view = own.filter(|_| held.is_some()).unwrap_or(present);
        let action = Action {
            branch: view.branch(),
            user: caller.uid,
            program: Some(IMPORT.into()),
            first: view.until(),
            last: view.until(),
            began,
            ended: db.env().wall(),
        };
        let id = outcome.action.unwrap_or_else(|| {
            let id = db.begin_action(caller.uid, None).id;
            db.amend_action(id, Some(&action));
            id
        });
        let folder = unless(Errno::NODATA, view.walk(&outcome.path))?.flatten();
        let run = ImportRun {
            id,
            action,
            folder: folder.map_or(Ino::NONE, |entry| entry.ino),
            added: outcome.added,
            modified: outcome.modified,
            deleted: outcome.deleted,
        };
        let untouched = match held {
            Some(_) => self.imported_apart_from(&view, &outcome.path),
            None => BTreeSet::new(),
        };
        let trashed = db.record_import(&view, &outcome.path, run, &untouched, authority)?;
        db.sync()?;
        Ok(trashed)
    }

    /// The folders of earlier imports that are neither above a path nor below it.
    fn imported_apart_from(&self, view: &View, own: &[u8]) -> BTreeSet<Ino> {
        let catalog = self.db().catalog();
        let mut folders: BTreeSet<Ino> = catalog.imports().map(|(run, _)| run.folder).collect();
        drop(catalog);
        folders.retain(|folder| {
            let is_there = view
                .linked_inode(*folder)
                .is_ok_and(|inode| inode.is_some());
            is_there
                && view.path_of(*folder).is_ok_and(|other| {
                    path::below(&other, own)
                        .or(path::below(own, &other))
                        .is_none()
                })
        });
        folders
    }
}
