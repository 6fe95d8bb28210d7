//! The steps that large transactions are made of.

use annal_fs::{Errno, Kind, Xattrs};
use annal_rows::{
    Body, Change, Database, Entry, Event, Ino, Inode, Name, Placed, Result, RowKey, Rule, Seq,
    Side, Table, Transaction, View,
};

use super::Editor;
use crate::history_off::matches_off_glob;
use crate::open_files::OpenFile;

const EXTENTS_PER_STEP: usize = 1024;
const ENTRIES_PER_PAGE: usize = 1024;
/// Ordinary changes count layouts up one by one, far slower than this many for each transaction.
pub const LAYOUTS_PER_SEQ: u64 = 1 << 16;

/// What an inode is to be.
pub struct Blueprint {
    /// Its names and counts are not taken from here.
    pub inode: Inode,
    pub xattrs: Xattrs,
    pub data: Data,
}

pub enum Data {
    /// What the inode that is being changed has.
    Unchanged,
    /// What the blueprint's body refers to in a view.
    Of(View, Ino),
    New(Vec<Placed>),
}

impl Blueprint {
    /// For a copy that shares its content.
    pub fn of(db: &Database, view: &View, side: &Side) -> Result<Self> {
        Ok(Self {
            inode: side.inode.clone(),
            xattrs: db.xattrs((view, side))?,
            data: Data::Of(view.clone(), side.ino),
        })
    }
}

/// Gives an inode a blueprint's attributes, and its body unless that is unchanged.
fn take_on(
    transaction: &mut Transaction,
    ino: Ino,
    inode: &mut Inode,
    blueprint: &Blueprint,
    is_draft: bool,
) -> Result<()> {
    let Inode {
        mode,
        uid,
        gid,
        device,
        accessed,
        modified,
        origin,
        ..
    } = blueprint.inode;
    *inode = Inode {
        mode,
        uid,
        gid,
        device,
        accessed,
        modified,
        origin,
        changed: transaction.now(),
        ..inode.clone()
    };
    if inode.kind != Kind::Folder && !matches!(blueprint.data, Data::Unchanged) {
        inode.size = blueprint.inode.size;
        inode.allocated = blueprint.inode.allocated;
        inode.body = blueprint.inode.body.clone();
        // A draft's number is that of the moment that it began with, which may have written this
        // file too.
        inode.written = if is_draft { Seq::ZERO } else { transaction.seq };
        if inode.body == Body::Extents {
            inode.layouts = (inode.layouts + 1).max(transaction.seq.0 * LAYOUTS_PER_SEQ);
        }
    }
    for name in transaction.view.xattr_names(ino, inode)? {
        let old = transaction.view.xattr(ino, inode, &name)?;
        transaction.store_xattr(ino, inode, &name, old.as_deref(), None)?;
    }
    for (name, value) in blueprint.xattrs.iter() {
        transaction.store_xattr(ino, inode, name, None, Some(value))?;
    }
    transaction.put_inode(ino, inode);
    Ok(())
}

impl Editor<'_> {
    pub fn new_ino(&self) -> Result<Ino> {
        self.db.new_ino()
    }

    /// Makes an inode. Without a name it is the root of a tree that only a draft has.
    pub fn create(&mut self, name: Option<&Name>, ino: Ino, blueprint: &Blueprint) -> Result<()> {
        let kind = blueprint.inode.kind;
        let is_draft = self.is_draft;
        let ruled = |name| matches_off_glob(self.db, &self.view, name);
        let off = kind == Kind::Folder
            && (blueprint.inode.history_off.is_some()
                || name.filter(|_| !is_draft).map_or(Ok(false), ruled)?);
        let is_ruled = |_: &&Name| !is_draft && self.db.catalog().roster.count > 0;
        let replaced = name
            .filter(is_ruled)
            .map(|name| self.before.entry(name.folder, &name.name))
            .transpose()?
            .flatten();
        let source = if let Data::Of(_, source) = &blueprint.data {
            Some(*source)
        } else {
            None
        };
        let inode = self.step(|transaction| {
            // A merge may bring back an inode whose abandoned layouts still have rows.
            let new = Inode::new(kind, 0, blueprint.inode.born);
            let layouts = transaction.seq.0 * LAYOUTS_PER_SEQ;
            let mut inode = Inode {
                home: name.cloned().unwrap_or_default(),
                written: transaction.seq,
                layouts,
                ..new
            };
            transaction.mark_history(ino, &mut inode, off);
            // What replaces a file, or is made again, must not be unguarded.
            for earlier in replaced
                .filter(|old| old.kind == kind)
                .map(|old| old.ino)
                .into_iter()
                .chain(source)
            {
                if let rules @ [_, ..] = &transaction.view.rules(earlier)?[..] {
                    transaction.put(RowKey::new(Table::Rules).number(ino), rules);
                    break;
                }
            }
            take_on(transaction, ino, &mut inode, blueprint, is_draft)?;
            if let Some(name) = name {
                transaction.replace_entry(
                    name,
                    None,
                    Some(Entry {
                        ino,
                        kind,
                        renamed: true,
                    }),
                )?;
                transaction.add_event(name, Event::Saved(transaction.save(ino, &inode)));
                transaction.changes.push(Change::Linked(ino, name.clone()));
            }
            transaction.added_inodes += 1;
            Ok(inode)
        })?;
        self.write_extents(ino, &inode, blueprint)
    }

    /// Changes an inode where it is, so that a program which is writing it goes on in the same
    /// file. One that is only being read gets new content as an editor gives it, in a new inode,
    /// since a running program or library would crash if its bytes changed.
    pub fn update(&mut self, ino: Ino, blueprint: &Blueprint) -> Result<()> {
        let ino = self.successor(ino);
        let changes_content =
            !matches!(blueprint.data, Data::Unchanged) && blueprint.inode.kind == Kind::File;
        if changes_content
            && !self.keeps_numbers
            && self
                .branch
                .state
                .lock()
                .open
                .get(&ino)
                .is_some_and(OpenFile::is_only_read)
        {
            return self.replace(ino, blueprint);
        }
        let is_draft = self.is_draft;
        self.branch.note_replaced(ino);
        let inode = self.step(|transaction| {
            let mut inode = transaction.inode(ino)?;
            take_on(transaction, ino, &mut inode, blueprint, is_draft)?;
            if inode.kind == Kind::Folder || matches!(blueprint.data, Data::Unchanged) {
                transaction.changes.push(Change::Attributes(ino));
                return Ok(inode);
            }
            for name in transaction.view.names(ino, &inode) {
                transaction.add_event(&name?, Event::Saved(transaction.save(ino, &inode)));
            }
            transaction
                .changes
                .extend([Change::Written(ino), Change::Saved(ino)]);
            Ok(inode)
        })?;
        self.write_extents(ino, &inode, blueprint)
    }

    fn successor(&self, ino: Ino) -> Ino {
        self.replaced.get(&ino).copied().unwrap_or(ino)
    }

    /// Gives all of a file's names to a new inode.
    fn replace(&mut self, old: Ino, blueprint: &Blueprint) -> Result<()> {
        let inode = self.view.inode(old)?;
        let names = self.view.names(old, &inode).collect::<Result<Vec<_>>>()?;
        let rules = self.view.rules(old)?;
        let new = self.new_ino()?;
        for (at, name) in names.iter().enumerate() {
            self.unlink(name)?;
            if at == 0 {
                self.create(Some(name), new, blueprint)?;
            } else {
                self.link(new, name)?;
            }
        }
        self.replaced.insert(old, new);
        if rules.is_empty() {
            Ok(())
        } else {
            self.set_rules(new, &rules)
        }
    }

    pub fn set_rules(&mut self, ino: Ino, rules: &[Rule]) -> Result<()> {
        let ino = self.successor(ino);
        self.step(|transaction| {
            transaction.put(RowKey::new(Table::Rules).number(ino), rules);
            Ok(())
        })
    }

    /// They follow their inode, without which a collection would take them for abandoned.
    fn write_extents(&mut self, ino: Ino, inode: &Inode, blueprint: &Blueprint) -> Result<()> {
        match &blueprint.data {
            _ if inode.body != Body::Extents => Ok(()),
            Data::Unchanged => Ok(()),
            Data::New(extents) => extents
                .chunks(EXTENTS_PER_STEP)
                .try_for_each(|part| self.put_extents(ino, inode.layouts, part)),
            Data::Of(view, source) => {
                self.copy_extents((view, *source, &blueprint.inode), ino, inode.layouts)
            }
        }
    }

    pub fn copy_extents(
        &mut self,
        (view, source, inode): (&View, Ino, &Inode),
        ino: Ino,
        layout: u64,
    ) -> Result<()> {
        let mut offset = 0;
        loop {
            let extents = self.db.extents_after(view, source, inode, offset)?;
            let Some(last) = extents.last() else {
                return Ok(());
            };
            offset = last.end();
            self.put_extents(ino, layout, &extents)?;
        }
    }

    fn put_extents(&mut self, ino: Ino, layout: u64, extents: &[Placed]) -> Result<()> {
        self.step(|transaction| {
            for placed in extents.iter() {
                transaction.put(RowKey::extent(ino, layout, placed.end()), &placed.extent);
            }
            Ok(())
        })
    }

    pub fn link(&mut self, ino: Ino, name: &Name) -> Result<()> {
        let ino = self.successor(ino);
        self.step(|transaction| {
            let kind = transaction.add_name(ino, name)?.kind;
            transaction.replace_entry(
                name,
                None,
                Some(Entry {
                    ino,
                    kind,
                    renamed: true,
                }),
            )
        })
    }

    /// Frees a name. Its inode must then be given to [`Self::attach`] or [`Self::release`].
    pub fn detach(&mut self, name: &Name, how: Event) -> Result<Entry> {
        self.step(|transaction| {
            let entry = transaction
                .view
                .entry(name.folder, &name.name)?
                .ok_or(Errno::NOENT)?;
            transaction.add_event(name, how);
            transaction
                .replace_entry(name, Some(entry), None)
                .map(|()| entry)
        })
    }

    pub fn attach(&mut self, entry: Entry, from: &Name, to: &Name) -> Result<()> {
        let before = self.before.clone();
        let entry = Entry {
            renamed: true,
            ..entry
        };
        self.step(|transaction| {
            transaction.replace_entry(to, None, Some(entry))?;
            transaction.move_inode((Seq::ZERO, entry), from, to, &before)?;
            let moved = Inode {
                last_kept: transaction.seq,
                ..transaction.inode(entry.ino)?
            };
            transaction.put_inode(entry.ino, &moved);
            Ok(())
        })
    }

    pub fn release(&mut self, ino: Ino, name: &Name) -> Result<()> {
        let is_open = self.branch.state.lock().open.contains_key(&ino);
        let was_last = self.step(|transaction| {
            let inode = Inode {
                last_kept: transaction.seq,
                ..transaction.inode(ino)?
            };
            transaction.put_inode(ino, &inode);
            transaction.drop_name(ino, name, is_open)
        })?;
        if was_last && is_open {
            self.nameless.push(ino);
        }
        Ok(())
    }

    /// For anything but a folder that holds something.
    pub fn unlink(&mut self, name: &Name) -> Result<()> {
        let entry = self.detach(name, Event::Left)?;
        self.release(entry.ino, name)
    }

    pub fn remove_tree(&mut self, root: Side) -> Result<()> {
        if root.is_folder() {
            self.empty_folder(root.ino)?;
        }
        self.unlink(&root.name)
    }

    pub fn empty_folder(&mut self, folder: Ino) -> Result<()> {
        let mut cookie = 0;
        loop {
            let page = self.db.page(&self.view, folder, cookie, ENTRIES_PER_PAGE)?;
            if page.is_empty() {
                return Ok(());
            }
            for (own, name, entry) in page {
                cookie = own;
                if entry.kind == Kind::Folder {
                    stacker::maybe_grow(128 << 10, 2 << 20, || self.empty_folder(entry.ino))?;
                }
                self.unlink(&Name { folder, name })?;
            }
        }
    }
}
