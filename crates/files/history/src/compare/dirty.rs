//! Which names can differ between two views, from the table of changes.

use std::collections::{BTreeSet, HashMap, HashSet};

use annal_fs::Kind;
use annal_rows::{
    BranchId, Change, Database, Ino, Layer, NOW, ROOT, Result, RowKey, Seq, Table, View, unless,
};

/// About what a changed inode costs here.
const BYTES_PER_CHANGE: usize = 256;
/// A tree this small is walked without a look at the changes.
const SMALL_TREE: usize = 128;

/// For each folder, the names in it that have changed or lead to something that has.
pub struct Dirty(HashMap<Ino, BTreeSet<Vec<u8>>>);

impl Dirty {
    pub fn names_in(&self, folder: Ino) -> impl Iterator<Item = &Vec<u8>> {
        self.0.get(&folder).into_iter().flatten()
    }
}

/// For each branch, the moments after the first number and up to the second, which only one of the
/// views has.
fn unshared(a: &View, b: &View) -> Vec<(BranchId, Seq, Seq)> {
    let beyond = |own: &View, other: &View| -> Vec<_> {
        let range = |(at, layer): (usize, &Layer)| {
            let start = own
                .layers
                .get(at + 1)
                .map_or(Seq::ZERO, |older| older.until);
            let shared = other
                .layers
                .iter()
                .find(|same| same.branch == layer.branch)
                .map_or(Seq::ZERO, |same| same.until);
            (layer.branch, start.max(shared), layer.until)
        };
        own.layers
            .iter()
            .enumerate()
            .map(range)
            .filter(|(_, after, until)| after < until)
            .collect()
    };
    [beyond(a, b), beyond(b, a)].concat()
}

impl Dirty {
    /// `None` if walking the tree at `root` of `new` is cheaper, or the changes are too many to
    /// hold.
    pub fn between(db: &Database, old: &View, new: &View, root: Ino) -> Result<Option<Dirty>> {
        if Self::has_fewer_entries(db, new, root, SMALL_TREE)? {
            return Ok(None);
        }
        let Some(touched) = Self::touched(db, old, new)? else {
            return Ok(None);
        };
        if Self::has_fewer_entries(db, new, root, touched.len())? {
            return Ok(None);
        }
        let mut dirty = Dirty(HashMap::new());
        for view in [old, new] {
            let mut waiting: Vec<Ino> = touched.iter().copied().collect();
            let mut climbed = HashSet::new();
            while let Some(ino) = waiting.pop() {
                let _unchanging = db.lock_to_read(view)?;
                let Some(inode) = view.find_inode(ino)?.filter(|_| ino != ROOT) else {
                    continue;
                };
                for name in view.names(ino, &inode) {
                    let name = name?;
                    if climbed.insert(name.folder) {
                        waiting.push(name.folder);
                    }
                    dirty.0.entry(name.folder).or_default().insert(name.name);
                }
            }
        }
        Ok(Some(dirty))
    }

    fn touched(db: &Database, old: &View, new: &View) -> Result<Option<HashSet<Ino>>> {
        let mut touched = HashSet::new();
        let limit = db.memory_bytes / 8 / BYTES_PER_CHANGE;
        // A draft has no moments, and a row for each inode that it has changed.
        let (drafts, ranges): (Vec<_>, Vec<_>) = unshared(old, new)
            .into_iter()
            .partition(|(.., until)| *until == NOW);
        for (draft, ..) in drafts {
            for row in db
                .tables
                .present
                .sweep(
                    &RowKey::new(Table::Inode).on(draft),
                    RowKey::prefix_bytes(0),
                )
                .take(limit + 1)
            {
                touched.insert(RowKey(row?.key).owner());
            }
        }
        let first = ranges
            .iter()
            .map(|(_, after, _)| *after + 1)
            .min()
            .unwrap_or(NOW);
        let last = ranges
            .iter()
            .map(|(.., until)| *until)
            .max()
            .unwrap_or(Seq::ZERO);
        let _no_folding = db.folding.read();
        for row in db.tables.moments(first) {
            let (seq, moment) = row?;
            if seq > last || touched.len() > limit {
                break;
            }
            if ranges.iter().any(|(branch, after, until)| {
                *branch == moment.branch && (*after + 1..=*until).contains(&seq)
            }) {
                touched.extend(moment.changes.iter().map(Change::ino));
            }
        }

        Ok(Some(touched).filter(|touched| touched.len() <= limit))
    }

    fn has_fewer_entries(db: &Database, view: &View, root: Ino, mut limit: usize) -> Result<bool> {
        let mut folders = vec![root];
        while let Some(folder) = folders.pop().filter(|_| limit > 0) {
            let page = unless(annal_fs::Errno::NODATA, db.page(view, folder, 0, limit))?
                .unwrap_or_default();
            folders.extend(
                page.iter()
                    .filter(|(.., entry)| entry.kind == Kind::Folder)
                    .map(|(.., entry)| entry.ino),
            );
            limit -= page.len();
        }
        Ok(limit > 0)
    }
}
