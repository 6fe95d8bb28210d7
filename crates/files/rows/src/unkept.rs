//! Folders whose history is off.
//!
//! Only the folder is marked, and what is below it finds the mark through its ancestors. Marking
//! every inode was rejected: moving a tree in or out would have to visit all of it.

use std::collections::HashMap;

use annal_env::sync::atomic::Ordering;
use annal_fs::{Errno, Kind};

use crate::{Change, Ino, Inode, ROOT, Result, RowKey, Seq, Table, Transaction, View, unless};

const FOLDERS_REMEMBERED: usize = 16_384;
/// A file with more names than this is taken to have one that keeps history.
const NAMES_EXAMINED: u32 = 16;

/// For folders of one branch's present, since when what is in them has no history. Clear it when a
/// folder moves or is marked.
#[derive(Default)]
pub struct OffFolders(HashMap<Ino, Option<Seq>>);

impl OffFolders {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn inside(&mut self, view: &View, folder: Ino) -> Result<Option<Seq>> {
        if let Some(known) = self.0.get(&folder) {
            return Ok(*known);
        }
        let mut since = None;
        let mut last_kept = Seq::ZERO;
        // A file that is open and has no name can outlive its folder.
        for (_, inode) in unless(Errno::NOENT, view.ancestry(folder))?.unwrap_or_default() {
            if let Some(marked) = inode.history_off {
                since = Some(marked.max(last_kept));
                break;
            }
            last_kept = last_kept.max(inode.last_kept);
        }
        if self.0.len() >= FOLDERS_REMEMBERED {
            self.clear();
        }
        self.0.insert(folder, since);
        Ok(since)
    }

    /// Since when an inode has had no name that keeps history.
    fn of(&mut self, view: &View, ino: Ino) -> Result<Option<Seq>> {
        let Some(inode) = view.find_inode(ino)?.filter(|_| ino != ROOT) else {
            return Ok(None);
        };
        let mut since = self
            .inside(view, inode.home.folder)?
            .map(|since| since.max(inode.last_kept));
        if since.is_some() && inode.has_other_names() {
            since = since.filter(|_| inode.links <= NAMES_EXAMINED);
            for name in view.other_names(ino).take(NAMES_EXAMINED as usize) {
                since = since
                    .zip(self.inside(view, name?.folder)?)
                    .map(|(a, b)| a.max(b));
            }
        }
        Ok(since)
    }
}

impl View {
    pub fn may_have_gaps(&self) -> bool {
        !self.is_whole && self.tables.any_off()
    }

    /// Fails with `ENODATA` if what a folder held at this moment was not kept.
    pub(crate) fn require_history(&self, folder: Ino) -> Result<()> {
        let is_off = self.may_have_gaps()
            && self
                .find_inode(folder)?
                .is_some_and(|inode| inode.history_off.is_some());
        if is_off || self.only.is_some() {
            Err(Errno::NODATA.into())
        } else {
            Ok(())
        }
    }

    /// Whether a folder's history is off, by its own mark or by one above it.
    pub fn is_off_inside(&self, folder: Ino) -> Result<bool> {
        let chain = unless(Errno::NOENT, self.ancestry(folder))?;
        Ok(chain.is_none_or(|chain| chain.iter().any(|(_, inode)| inode.history_off.is_some())))
    }

    /// The folders that are marked.
    pub fn off_folders(&self) -> impl Iterator<Item = Result<Ino>> + use<> {
        self.scan(RowKey::new(Table::Off), RowKey::prefix_bytes(0))
            .map(|row| Ok(row?.0.owner()))
    }
}

impl Transaction<'_> {
    /// The caller stores the inode.
    pub fn mark_history(&mut self, ino: Ino, folder: &mut Inode, off: bool) {
        if off == folder.history_off.is_some() {
            return;
        }
        self.view
            .tables
            .shared
            .any_off
            .fetch_or(off, Ordering::Relaxed);
        folder.history_off = off.then_some(self.seq);
        let key = RowKey::new(Table::Off).number(ino);
        if off {
            self.put(key, &true)
        } else {
            self.delete(key)
        }
    }

    /// Arranges that what lies where history is off leaves none, unless a pinned moment sees it.
    pub fn omit_history(&mut self, folders: &mut OffFolders) -> Result<()> {
        let view = self.view;
        let mut owners: Vec<(Ino, bool)> = self
            .rows
            .keys()
            .map(|key| (key.owner(), key.is_in(Table::Entry)))
            .collect();
        owners.dedup();
        for (ino, entries) in owners {
            let since = if entries {
                folders.inside(view, ino)?
            } else {
                folders.of(view, ino)?
            };
            self.unkept.extend(since.map(|since| (ino, entries, since)));
        }
        for ino in self
            .changes
            .iter()
            .filter(|change| change.names().next().is_some())
            .map(Change::ino)
            .collect::<Vec<_>>()
        {
            if let (Some(mut inode), Some(_)) = (
                unless(Errno::NOENT, self.inode(ino))?,
                view.find_inode(ino)?,
            ) {
                inode.last_kept = folders.of(view, ino)?.unwrap_or(self.seq);
                self.put_inode(ino, &inode);
            }
        }
        // A folder's events say which path it is at, which the files in it need once history is on
        // again.
        for (name, event) in std::mem::take(&mut self.events) {
            let is_needed = || {
                event.save().map_or_else(
                    || view.has_events(&name),
                    |save| Ok(save.kind == Kind::Folder),
                )
            };
            if folders.inside(view, name.folder)?.is_none() || is_needed()? {
                self.events.push((name, event));
            }
        }
        Ok(())
    }
}
