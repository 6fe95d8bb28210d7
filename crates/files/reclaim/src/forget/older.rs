//! Erasing only the versions of files that were replaced before a moment.
//!
//! An entry lasts through many versions of its file, so it cannot go with some of them. Their
//! inodes are emptied instead, and an entry that names such a one counts as absent.

use std::collections::BTreeSet;

use annal_fs::Kind;
use annal_log::codec::encode;
use annal_rows::{BranchId, Catalog, Database, Ino, NOW, Result, RowKey, Seq, Swept, Table};

use super::Depth;
use super::scope::Erasure;
use crate::Collector;
use crate::tally::Tally;
use crate::usage::{Keeper, Keepers};

/// Says which rows belong only to such versions.
struct Older<'a> {
    db: &'a Database,
    catalog: Catalog,
    before: Seq,
    /// For the last file that was asked about, when the version that stays was written.
    staying: Option<((BranchId, Ino), Seq)>,
}

impl<'a> Older<'a> {
    fn new(db: &'a Database, before: Seq) -> Self {
        Self {
            db,
            catalog: db.catalog().clone(),
            before,
            staying: None,
        }
    }

    /// The rows that ended by the moment that it returns go. A folder has none that do.
    fn end_for(&mut self, branch: BranchId, ino: Ino) -> Result<Seq> {
        if let Some((_, end)) = self.staying.filter(|(file, _)| *file == (branch, ino)) {
            return Ok(end);
        }
        let mut end = self.before;
        let mut is_file = false;
        for row in self.db.tables.sweep(&RowKey::inode(ino).on(branch)) {
            let row = row?;
            if let Some(inode) = row.inode()? {
                is_file = inode.kind == Kind::File;
                if row.died > self.before && !inode.is_erased() {
                    end = end.min(inode.written);
                }
            }
        }
        let end = if is_file { end } else { Seq::ZERO };
        self.staying = Some(((branch, ino), end));
        Ok(end)
    }

    /// What a branch started from is also part of its present, and a merge needs its base whole.
    fn has(&mut self, row: &Swept, ended: Seq) -> Result<bool> {
        let branch = row.key.branch();
        let is_content = [Table::Inode, Table::Extent, Table::Xattr]
            .iter()
            .any(|table| row.key.is_in(*table));
        Ok(is_content
            && ended <= self.end_for(branch, row.key.owner())?
            && !self.catalog.base_sees(branch, row.born, ended))
    }
}

impl Collector {
    /// Returns how many files have lost a version. It can be cut short and begun again.
    pub(super) fn erase_older(&self, inodes: &BTreeSet<Ino>, before: Seq) -> Result<u64> {
        let db = &*self.db;
        db.edit_catalog(|catalog| {
            catalog.change_protection(|protection| {
                protection.forgotten_before = protection.forgotten_before.max(before)
            });
            catalog.note_garbage();
            Ok(())
        })?;
        let mut stale = Vec::new();
        for watcher in db.all_watchers() {
            stale.push((watcher.expect_erasure(inodes, &[])?, watcher));
        }
        let erased = self.empty_older(inodes, before);
        db.note_rewrite();
        for (stale, watcher) in stale {
            watcher.finish_erasure(stale);
        }
        erased
    }

    fn empty_older(&self, inodes: &BTreeSet<Ino>, before: Seq) -> Result<u64> {
        let db = &*self.db;
        let mut older = Older::new(db, before);
        let branches: Vec<BranchId> = older.catalog.branches.keys().copied().collect();
        let mut files = BTreeSet::new();
        for branch in branches {
            // Inodes go before their extents, so that a reader gets an error and never zeros.
            for table in [Table::Inode, Table::Extent, Table::Xattr] {
                for row in db.tables.sweep(&RowKey::new(table).on(branch)) {
                    let row = row?;
                    let ino = row.key.owner();
                    let goes = inodes.contains(&ino)
                        && !row.payload.is_empty()
                        && older.has(&row, row.died)?;
                    if goes {
                        let inode = row.inode()?;
                        files.extend(
                            inode
                                .as_ref()
                                .filter(|inode| !inode.is_erased())
                                .map(|_| ino),
                        );
                        db.amend(&row, inode.map(|inode| encode(&inode.erased())).as_deref())?;
                    }
                    db.pace(goes)?;
                }
            }
            self.drop_erased_saves(branch, inodes)?;
        }
        Ok(files.len() as u64)
    }

    pub(super) fn drop_erased_saves(&self, branch: BranchId, inodes: &BTreeSet<Ino>) -> Result<()> {
        let view = self.db.present_of(branch);
        self.drop_saves_of(branch, |at| {
            Ok(inodes.contains(&at.ino) && view.at(at.moment).linked_inode(at.ino)?.is_none())
        })
    }
}

/// About what erasing would free, before redundancy.
pub(super) fn measure(
    db: &Database,
    scope: &Erasure,
    branch: BranchId,
    depth: Depth,
) -> Result<u64> {
    let view = db.present_of(branch);
    let catalog = db.catalog().clone();
    let mut keepers = Keepers::new(db, &view, &catalog)?;
    let mut lifetimes = crate::collect::Lifetimes::new(&db.tables, &catalog);
    let mut older = Older::new(
        db,
        if let Depth::Before(before) = depth {
            before
        } else {
            NOW
        },
    );
    // What stays comes first, since `false` does.
    let mut tally = Tally::<bool>::new(db);
    for row in db.tables.sweep(&[]) {
        let row = row?;
        let Some(extent) = row.extent()? else {
            continue;
        };
        let Some(keeper) = keepers.of(&row)? else {
            continue;
        };
        let goes = scope.inodes.contains(&row.key.owner())
            && match depth {
                Depth::Everything => true,
                Depth::Past => !matches!(keeper, Keeper::Present | Keeper::Branch(_)),
                Depth::Before(_) => older.has(&row, lifetimes.end_of(&row)?)?,
            };
        tally.add(extent, goes, ())?;
    }
    Ok(tally
        .finish()
        .filter(|(goes, ..)| *goes)
        .map(|(.., bytes)| bytes)
        .sum())
}
