//! Making, linking and removing names.

use crate::Deed;
use annal_fs::{Caller, Errno, Kind, NewNode};
use annal_rows::{
    Change, Entry, Event, Ino, Inode, MAX_TARGET_BYTES, Name, ROOT, Result, Scope, check_name,
};

use crate::Writer;
use crate::history_off::matches_off_glob;

impl Writer<'_> {
    pub(crate) fn make_root(&mut self, founder: &Caller) -> Result<()> {
        self.transact(founder.uid, Scope::Alone, |transaction| {
            transaction.put_inode(
                ROOT,
                &transaction.new_inode(
                    founder,
                    &NewNode::new(Kind::Folder, 0o755),
                    Name::default(),
                ),
            );
            transaction.added_inodes += 1;
            Ok(())
        })
    }

    /// With `open`, the file is open for writing, its first version is pending, and it may be
    /// without a name.
    pub fn make(
        &mut self,
        caller: &Caller,
        folder: Ino,
        name: Option<&[u8]>,
        new: &NewNode,
        open: bool,
    ) -> Result<(Ino, Inode)> {
        let ino = self.new_ino()?;
        Ok((ino, self.make_as(ino, caller, (folder, name), new, open)?))
    }

    /// The same, with a number that nothing has.
    pub fn make_as(
        &mut self,
        ino: Ino,
        caller: &Caller,
        (folder, name): (Ino, Option<&[u8]>),
        new: &NewNode,
        open: bool,
    ) -> Result<Inode> {
        let home = Name::new(folder, name.unwrap_or_default());
        if new.target.len() > MAX_TARGET_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        }
        let off = new.kind == Kind::Folder && matches_off_glob(self.db, self.view, &home)?;
        let origin = self.actor();
        let scope = if open {
            Scope::Within(ino)
        } else {
            Scope::Alone
        };
        let inode = self.transact(caller.uid, scope, |transaction| {
            let mut inode = transaction.new_inode(caller, new, home.clone());
            transaction.inherit(ino, &mut inode, new.umask)?;
            transaction.mark_history(ino, &mut inode, off);
            if name.is_some() {
                transaction.require_free(&home)?;
                let entry = Entry {
                    ino,
                    kind: new.kind,
                    renamed: false,
                };
                transaction.replace_entry(&home, None, Some(entry))?;
                transaction.occupy(&home, entry)?;
                if !open {
                    transaction.add_event(&home, Event::Saved(transaction.save(ino, &inode)));
                }
                transaction.changes.push(Change::Linked(ino, home));
            } else {
                inode.links = 0;
            }
            transaction.put_inode(ino, &inode);
            transaction.added_inodes += 1;
            Ok(inode)
        })?;
        if open {
            let file = self.add_handle(ino, true);
            file.nameless = name.is_none();
            file.origin = Some(origin);
        }
        Ok(inode)
    }

    pub fn link(&mut self, caller: &Caller, ino: Ino, name: &Name) -> Result<Inode> {
        self.settle(ino)?;
        let inode = self.transact(caller.uid, Scope::Alone, |transaction| {
            transaction.require_free(name)?;
            let inode = transaction.add_name(ino, name)?;
            let entry = Entry {
                ino,
                kind: inode.kind,
                renamed: false,
            };
            transaction.replace_entry(name, None, Some(entry))?;
            transaction.occupy(name, entry)?;
            Ok(inode)
        })?;
        if let Some(file) = self.open_file(ino) {
            file.nameless = false;
        }
        Ok(inode)
    }

    pub fn remove(&mut self, caller: &Caller, name: &Name, as_folder: bool) -> Result<()> {
        check_name(&name.name)?;
        let entry = self
            .view
            .entry(name.folder, &name.name)?
            .ok_or(Errno::NOENT)?;
        if as_folder != (entry.kind == Kind::Folder) {
            return Err(if as_folder {
                Errno::NOTDIR
            } else {
                Errno::ISDIR
            }
            .into());
        }
        self.settle(entry.ino)?;
        let is_open = self.open_file(entry.ino).is_some();
        let origin = self.actor();
        let (inode, was_last) = self.transact(caller.uid, Scope::Alone, |transaction| {
            transaction.replace_entry(name, Some(entry), None)?;
            transaction.add_event(name, Event::Left);
            transaction.vacate(name, entry)?;
            let inode = transaction.inode(entry.ino)?;
            Ok((inode, transaction.drop_name(entry.ino, name, is_open)?))
        })?;
        self.note_act(Deed::Deleted, (entry.ino, &inode), name, origin);

        if was_last {
            self.note_nameless(entry.ino);
        }
        Ok(())
    }

    pub(crate) fn note_nameless(&mut self, ino: Ino) {
        if let Some(file) = self.open_file(ino) {
            file.nameless = true;
        }
    }
}
