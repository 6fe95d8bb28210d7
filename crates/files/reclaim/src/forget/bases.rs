//! Keeping merges right when the past that they compare with is erased.
//!
//! A base that lacked the path would make all that a branch has there look new, and a merge would
//! bring deleted files back. So each base gets a stand-in, with as much of the path as some branch
//! still has in its present.

use std::collections::HashMap;

use annal_branch::{Editor, LAYOUTS_PER_SEQ};
use annal_engine::Need;
use annal_fs::{Kind, Time};
use annal_rows::{
    Body, CatalogEdit, Change, Entry, Ino, Inode, Name, Pin, ROOT, Result, RowKey, Seq, Side,
    Table, View, unless,
};

use super::Until;
use super::scope::Erasure;
use crate::Collector;

impl Collector {
    pub(super) fn make_stand_ins(&self, scope: &Erasure, until: &mut Until) -> Result<()> {
        let frozen: Vec<_> = self
            .db
            .live_views()
            .iter()
            .map(|view| self.db.freeze(view))
            .collect::<Result<_>>()?;
        let presents: Vec<View> = frozen.iter().map(|(view, _)| view.clone()).collect();
        let pins = self.db.catalog().pins.bases.clone();
        for pin in pins {
            // Its branch may have been deleted meanwhile.
            let Some(base) = unless(annal_fs::Errno::STALE, self.db.hold_base(pin))? else {
                continue;
            };
            if !has_any(&base.view, scope)? {
                continue;
            }
            let copy = |editor: &mut Editor| {
                let mut copier = Copier {
                    editor,
                    base: &base.view,
                    presents: &presents,
                    scope,
                    folders: HashMap::new(),
                };
                scope.inodes.iter().try_for_each(|ino| copier.copy(*ino))
            };
            let record = move |catalog: &mut CatalogEdit, stand_in: Pin| {
                catalog.change_bases(|bases| {
                    bases.stand_ins.insert(pin, stand_in);
                });
            };
            let made = unless(
                annal_fs::Errno::STALE,
                self.branches
                    .derive_base(&base.view, Need::Nothing, copy, record),
            )?;
            if let Some((branch, seq)) = made {
                until.1.entry(branch).or_insert(seq - 1);
            }
        }
        Ok(())
    }
}

fn has_any(base: &View, scope: &Erasure) -> Result<bool> {
    for ino in &scope.inodes {
        if base.linked_inode(*ino)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

struct Copier<'a, 'e> {
    editor: &'a mut Editor<'e>,
    base: &'a View,
    presents: &'a [View],
    scope: &'a Erasure,
    /// Whether each of the base's folders stays.
    folders: HashMap<Ino, bool>,
}

impl Copier<'_, '_> {
    /// A name that no present has is itself part of the past.
    fn keeps_name(&mut self, name: &Name) -> Result<bool> {
        for present in self.presents {
            if present.entry(name.folder, &name.name)?.is_some() {
                return stacker::maybe_grow(128 << 10, 2 << 20, || self.keeps_folder(name.folder));
            }
        }
        Ok(false)
    }

    fn keeps_folder(&mut self, folder: Ino) -> Result<bool> {
        if folder == ROOT || !self.scope.inodes.contains(&folder) {
            return Ok(true);
        }
        if let Some(known) = self.folders.get(&folder) {
            return Ok(*known);
        }
        let keeps = match self.base.linked_inode(folder)? {
            Some(inode) => self.keeps_name(&inode.home)?,
            None => false,
        };
        self.folders.insert(folder, keeps);
        Ok(keeps)
    }

    /// A present that has a file of the base with the same content.
    fn witness(&self, old: &Side) -> Result<Option<(View, Side)>> {
        for present in self.presents {
            let Some(inode) = present.linked_inode(old.ino)? else {
                continue;
            };
            let side = Side {
                name: inode.home.clone(),
                ino: old.ino,
                inode,
            };
            if self
                .editor
                .db
                .has_same_content((self.base, old), (present, &side))?
            {
                return Ok(Some((present.clone(), side)));
            }
        }
        Ok(None)
    }

    fn is_present_xattr(&self, ino: Ino, name: &[u8], value: &[u8]) -> Result<bool> {
        for present in self.presents {
            if let Some(inode) = present.linked_inode(ino)?
                && present.xattr(ino, &inode, name)?.as_deref() == Some(value)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn copy(&mut self, ino: Ino) -> Result<()> {
        let Some(inode) = self.base.linked_inode(ino)?.filter(|_| ino != ROOT) else {
            return Ok(());
        };
        let db = self.editor.db;
        let mut names = Vec::new();
        for name in self.base.names(ino, &inode).collect::<Result<Vec<_>>>()? {
            if self.keeps_name(&name)? {
                names.push(name);
            }
        }
        let Some(home) = names.first().cloned() else {
            return Ok(());
        };
        let old = Side {
            name: home.clone(),
            ino,
            inode,
        };
        let mut xattrs = Vec::new();
        for (name, value) in db.xattrs((self.base, &old))? {
            if self.is_present_xattr(ino, &name, &value)? {
                xattrs.push((name, value));
            }
        }
        let layouts = self.editor.seq().0 * LAYOUTS_PER_SEQ;
        let mut inode = Inode {
            home,
            layouts,
            xattr_bytes: 0,
            origin: 0,
            ..old.inode.clone()
        };
        let mut witness = None;
        if inode.kind != Kind::Folder {
            inode.links = names.len() as u32;
            witness = self.witness(&old)?;
            match &witness {
                Some((_, side)) => inode.body = side.inode.body.clone(),
                // Every side has changed or deleted it. Content that is not text makes that a
                // conflict, unless they agree.
                None => {
                    let modified = Time::from_nanos(0);
                    inode = Inode {
                        body: Body::Inline(vec![0]),
                        size: 1,
                        allocated: 1,
                        written: Seq::ZERO,
                        modified,
                        ..inode
                    };
                }
            }
        }
        self.editor.step(|transaction| {
            for name in &names {
                transaction.set_entry(
                    name,
                    Some(Entry {
                        ino,
                        kind: inode.kind,
                        renamed: true,
                    }),
                );
                if *name != inode.home {
                    transaction.put(RowKey::link(ino, name.folder, &name.name), &true);
                }
            }
            for (name, value) in &xattrs {
                transaction.store_xattr(ino, &mut inode, name, None, Some(value))?;
            }
            if inode.history_off.is_some() {
                transaction.put(RowKey::new(Table::Off).number(ino), &true);
            }
            transaction.put_inode(ino, &inode);
            transaction.changes.push(Change::Touched(ino));
            Ok(())
        })?;
        match witness {
            Some((view, side)) if inode.body == Body::Extents => {
                self.editor
                    .copy_extents((&view, ino, &side.inode), ino, layouts)
            }
            _ => Ok(()),
        }
    }
}
