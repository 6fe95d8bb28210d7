//! Asking whether a side of a merge has changed a tree.

use std::cell::OnceCell;

use annal_fs::Errno;
use annal_history::{Comparison, Delta, Dirty};
use annal_rows::{Name, ROOT, Result, Side, View, unless};

use super::Merge;

/// One side, and the base. The table of changes is read once, however many trees are asked about.
pub(super) struct Since<'a> {
    merge: &'a Merge<'a>,
    pub view: &'a View,
    comparison: OnceCell<Comparison<'a>>,
}

impl<'a> Since<'a> {
    pub fn new(merge: &'a Merge<'a>, view: &'a View) -> Self {
        Self {
            merge,
            view,
            comparison: OnceCell::new(),
        }
    }

    pub fn comparison(&self) -> Result<&Comparison<'a>> {
        if let Some(comparison) = self.comparison.get() {
            return Ok(comparison);
        }
        let Merge { db, base, .. } = self.merge;
        let dirty = Dirty::between(db, base, self.view, ROOT)?;
        Ok(self.comparison.get_or_init(|| Comparison {
            db,
            old: base,
            new: self.view,
            dirty,
            roots: Some((ROOT, ROOT)),
        }))
    }

    /// Whether anything that `counts` differs below a folder. It gets paths from that folder.
    pub fn has_changed(
        &self,
        [old, new]: [Option<&Side>; 2],
        counts: impl Fn(&Delta) -> bool,
    ) -> Result<bool> {
        let (Some(old), Some(new)) = (old, new) else {
            return Ok(old.is_some() || new.is_some());
        };
        let merge = self.merge;
        let mut differs = false;
        let mut look = |delta: &Delta| {
            if differs || !counts(delta) {
                return Ok(!differs);
            }
            differs = match (&delta.old, &delta.new, &delta.moved_from) {
                (Some(_), Some(_), None) if delta.is_folder() => false,
                (Some(old), Some(new), None) => {
                    old.inode.mode != new.inode.mode
                        || !merge.means_the_same((&merge.base, old), (self.view, new))?
                }
                _ => true,
            };
            Ok(!differs)
        };
        self.comparison()?
            .walk(b"", Some(old.clone()), Some(new.clone()), &mut look)?;
        Ok(differs)
    }
}

impl Merge<'_> {
    /// What the target has for one of the base's or the branch's entries, wherever it is now.
    pub(super) fn counterpart(&self, delta: &Delta) -> Result<Option<Side>> {
        let ours = &self.ours;
        if let Some(old) = &delta.old
            && let Some(inode) = ours.linked_inode(old.ino)?
        {
            return Ok(Some(Side {
                name: inode.home.clone(),
                ino: old.ino,
                inode,
            }));
        }
        let name = &delta.sides().next().expect("it has a side").name;
        let folder = if ours.linked_inode(name.folder)?.is_some() {
            Some(name.folder)
        } else {
            let (parent, _) = annal_rows::path::split(&delta.path).unwrap_or_default();
            unless(Errno::NODATA, ours.walk(parent))?
                .flatten()
                .map(|entry| entry.ino)
        };
        folder.map_or(Ok(None), |folder| {
            Side::find(ours, &Name::new(folder, &name.name))
        })
    }
}
