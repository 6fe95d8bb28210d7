//! The moment that stands for a deleted folder: the last before the deletions that emptied it.
//!
//! Just before the folder itself went it was empty, which is not what anyone who asks for it wants.
//! The deletions are followed back through the rows of the folders that they changed, so neither
//! the time that they took nor other work on the volume matters.

use std::collections::{BinaryHeap, HashSet};

use annal_env::WallNanos;
use annal_fs::Kind;
use annal_rows::{Change, Ino, Result, RowKey, Seq, View};

use crate::Question;

/// A file that stays open gets a version within this time of a change.
const BUSY_NANOS: WallNanos = 5_000_000_000;
/// A file that was saved this often in that time belongs to a program that was still running.
const BUSY_SAVES: usize = 3;

impl Question<'_> {
    /// The kept moment that shows a folder as it last was, for one that lost its name at `left`.
    pub(crate) fn last_of_folder(&self, folder: Ino, left: Seq) -> Result<Option<Seq>> {
        let last_kept = |seq| self.history.db.catalog().last_kept(self.view, seq);
        let horizon = self.history.db.catalog().kept.horizon;
        let mut last = left - 1;
        if left > horizon {
            let is_empty = self
                .view
                .at(last)
                .find_inode(folder)?
                .is_some_and(|inode| inode.size == 0);
            if !is_empty || self.view.at(left).find_inode(folder)?.is_some() {
                return Ok(last_kept(last));
            }
            let key = (
                self.view.at(left).top().branch,
                folder,
                left,
                self.history.db.rewrites(),
            );
            last = self.history.lineages.removal(key, || {
                Removal::new(self.view, horizon).start_of(folder, left)
            })?;
            if last > horizon {
                return Ok(last_kept(last));
            }
        }
        // Thinning may have left a moment between the deletions and the folder's own.
        let newest = last_kept(last);
        let mut kept = newest;
        while let Some(seq) = kept
            && let Some((born, _)) = self.view.at(seq).get(RowKey::inode(folder))?
        {
            if self.view.at(seq).inode(folder)?.size > 0 {
                return Ok(kept);
            }
            kept = last_kept(born - 1);
        }
        Ok(newest)
    }
}

/// A walk back through the changes to a deleted tree.
struct Removal<'a> {
    view: &'a View,
    horizon: Seq,
    /// The deleted folders that have been met.
    folders: HashSet<Ino>,
    /// For each of those and each deleted file, the latest change that has not been looked at.
    changes: BinaryHeap<(Seq, Ino)>,
}

impl<'a> Removal<'a> {
    fn new(view: &'a View, horizon: Seq) -> Self {
        Self {
            view,
            horizon,
            folders: HashSet::new(),
            changes: BinaryHeap::new(),
        }
    }

    /// The last moment before the deletions. They reach back to the last time that something in the
    /// tree was added or written, since an earlier moment would lack that.
    fn start_of(mut self, folder: Ino, gone: Seq) -> Result<Seq> {
        let mut earliest = gone;
        let mut written = Vec::new();
        let mut looked_at = gone;
        self.follow(folder, gone - 1)?;
        while let Some((seq, ino)) = self.changes.pop() {
            if seq <= self.horizon {
                // What came before has been thinned, and may have been more of the same.
                return Ok(if self.is_empty(folder, earliest - 1)? {
                    self.horizon
                } else {
                    earliest - 1
                });
            }
            if !self.folders.contains(&ino) {
                written.push(ino);
                continue;
            }
            self.follow(ino, seq - 1)?;
            if std::mem::replace(&mut looked_at, seq) == seq {
                continue;
            }
            let Some(deleted) = self.deleted_at(seq)? else {
                break;
            };
            if deleted.is_empty() {
                continue;
            }
            // A program that goes on writing its log while `rm -r` runs must not cost the files
            // that went before.
            for file in std::mem::take(&mut written) {
                if !self.is_busy(file, seq)? {
                    return Ok(earliest - 1);
                }
                self.follow(file, seq - 1)?;
            }
            earliest = seq;
            for ino in deleted {
                self.follow(ino, seq - 1)?;
            }
        }
        Ok(earliest - 1)
    }

    fn is_empty(&self, folder: Ino, seq: Seq) -> Result<bool> {
        Ok(self
            .view
            .at(seq)
            .find_inode(folder)?
            .is_none_or(|inode| inode.size == 0))
    }

    /// Notes the last change to an inode up to a moment.
    fn follow(&mut self, ino: Ino, until: Seq) -> Result<()> {
        let then = self.view.at(until);
        let Some((born, _)) = then.get(RowKey::inode(ino))? else {
            return Ok(());
        };
        let inode = then.inode(ino)?;
        if inode.kind == Kind::Folder {
            self.folders.insert(ino);
            self.changes.push((born, ino));
        } else {
            self.changes.push((inode.written, ino));
        }
        Ok(())
    }

    /// What a transaction deleted from the tree, or `None` if it added to it.
    fn deleted_at(&self, seq: Seq) -> Result<Option<Vec<Ino>>> {
        let mut deleted = Vec::new();
        for row in self.view.tables.moments(seq) {
            let (own, part) = row?;
            if own > seq {
                break;
            }
            for change in &part.changes {
                match change {
                    Change::Linked(_, name) | Change::Renamed { to: name, .. }
                        if self.folders.contains(&name.folder) =>
                    {
                        return Ok(None);
                    }
                    Change::Unlinked(ino, name) if self.folders.contains(&name.folder) => {
                        deleted.push(*ino)
                    }
                    _ => {}
                }
            }
        }
        Ok(Some(deleted))
    }

    /// Whether a program was at work on a file at a moment: it had unsaved changes, or was being
    /// saved over and over.
    fn is_busy(&self, file: Ino, seq: Seq) -> Result<bool> {
        let time_of = |seq| -> Result<_> {
            Ok(self
                .view
                .tables
                .moments(seq)
                .next()
                .transpose()?
                .map_or(0, |(_, moment)| moment.time))
        };
        let since = time_of(seq)?.saturating_sub(BUSY_NANOS);
        let start = self
            .view
            .tables
            .seq_at(since, seq)?
            .unwrap_or(Seq::ZERO)
            .max(self.horizon);
        let mut is_unsaved = false;
        let mut saves = 0;
        for row in self.view.tables.moments(start + 1) {
            let (own, moment) = row?;
            if own > seq {
                break;
            }
            for change in moment.changes.iter().filter(|change| change.ino() == file) {
                match change {
                    Change::Written(_) => is_unsaved = true,
                    Change::Saved(_) => {
                        is_unsaved = false;
                        saves += 1;
                    }
                    _ => {}
                }
            }
        }
        Ok(is_unsaved || saves >= BUSY_SAVES)
    }
}
