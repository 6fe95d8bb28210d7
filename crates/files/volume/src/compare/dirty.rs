//! Which names can differ between two views, from the table of changes.

use std::collections::{BTreeSet, HashMap, HashSet};

use annal_fs::Kind;

use crate::rows::{BranchId, Ino, NOW, ROOT, RowKey, Seq, Table, View};
use crate::{Result, Volume};

/// About what a changed inode costs here.
const BYTES_PER_CHANGE: usize = 256;
/// A tree this small is walked without a look at the changes.
const SMALL_TREE: usize = 128;

/// For each folder, the names in it that have changed or lead to something that has.
pub(crate) struct Dirty(HashMap<Ino, BTreeSet<Vec<u8>>>);

impl Dirty {
    pub fn names_in(&self, folder: Ino) -> impl Iterator<Item = &Vec<u8>> {
        self.0.get(&folder).into_iter().flatten()
    }
}

/// For each branch, the moments after the first number and up to the second, which only one of the views has.
fn unshared(a: &View, b: &View) -> Vec<(BranchId, Seq, Seq)> {
    let beyond = |own: &View, other: &View| -> Vec<_> {
        let range = |(at, layer): (usize, &crate::rows::Layer)| {
            let start = own.layers.get(at + 1).map_or(0, |older| older.until);
            let shared = other.layers.iter().find(|same| same.branch == layer.branch).map_or(0, |same| same.until);
            (layer.branch, start.max(shared), layer.until)
        };
        own.layers.iter().enumerate().map(range).filter(|(_, after, until)| after < until).collect()
    };
    [beyond(a, b), beyond(b, a)].concat()
}

impl Volume {
    /// `None` if walking the tree at `root` of `new` is cheaper, or the changes are too many to hold.
    pub(crate) fn dirty(&self, old: &View, new: &View, root: Ino) -> Result<Option<Dirty>> {
        if self.has_fewer_entries(new, root, SMALL_TREE)? {
            return Ok(None);
        }
        let Some(touched) = self.touched(old, new)? else { return Ok(None) };
        if self.has_fewer_entries(new, root, touched.len())? {
            return Ok(None);
        }
        let mut dirty = Dirty(HashMap::new());
        for view in [old, new] {
            let (mut waiting, mut climbed): (Vec<Ino>, _) = (touched.iter().copied().collect(), HashSet::new());
            while let Some(ino) = waiting.pop() {
                let _at_rest = self.state.lock();
                let Some(inode) = view.find_inode(ino)?.filter(|_| ino != ROOT) else { continue };
                for name in view.names(ino, &inode) {
                    let name = name?;
                    waiting.extend(climbed.insert(name.folder).then_some(name.folder));
                    dirty.0.entry(name.folder).or_default().insert(name.name);
                }
            }
        }
        Ok(Some(dirty))
    }

    fn touched(&self, old: &View, new: &View) -> Result<Option<HashSet<Ino>>> {
        let (mut touched, limit) = (HashSet::new(), self.memory_bytes / 8 / BYTES_PER_CHANGE);
        // A draft has no moments, and a row for each inode that it has changed.
        let (drafts, ranges): (Vec<_>, Vec<_>) = unshared(old, new).into_iter().partition(|(.., until)| *until == NOW);
        for (draft, ..) in drafts {
            for row in
                self.tables.present.sweep(&RowKey::new(Table::Inode).on(draft), RowKey::prefix_bytes(0)).take(limit + 1)
            {
                touched.insert(RowKey(row?.key).number_at(0));
            }
        }
        let first = ranges.iter().map(|(_, after, _)| after + 1).min().unwrap_or(NOW);
        let last = ranges.iter().map(|(.., until)| *until).max().unwrap_or(0);
        let _no_folding = self.collector.folding.read();
        for row in self.tables.moments(first) {
            let (seq, moment) = row?;
            if seq > last || touched.len() > limit {
                break;
            }
            if ranges
                .iter()
                .any(|(branch, after, until)| *branch == moment.branch && (after + 1..=*until).contains(&seq))
            {
                touched.extend(moment.changes.iter().map(crate::rows::Change::ino));
            }
        }

        Ok(Some(touched).filter(|touched| touched.len() <= limit))
    }

    fn has_fewer_entries(&self, view: &View, root: Ino, mut limit: usize) -> Result<bool> {
        let mut folders = vec![root];
        while let Some(folder) = folders.pop().filter(|_| limit > 0) {
            let page =
                crate::error::unless(annal_fs::Errno::NODATA, self.page(view, folder, 0, limit))?.unwrap_or_default();
            folders.extend(page.iter().filter(|(.., entry)| entry.kind == Kind::Folder).map(|(.., entry)| entry.ino));
            limit -= page.len();
        }
        Ok(limit > 0)
    }
}
