//! Renaming.

use crate::Deed;
use annal_fs::{Caller, Errno, Kind, Rename};
use annal_rows::{Entry, Event, Name, Result, Scope, check_name};

use crate::Writer;

impl Writer<'_> {
    pub fn rename(&mut self, caller: &Caller, from: &Name, to: &Name, how: Rename) -> Result<()> {
        check_name(&from.name)?;
        check_name(&to.name)?;
        let source = self
            .view
            .dated_entry(from.folder, &from.name)?
            .ok_or(Errno::NOENT)?;
        let target = self.view.dated_entry(to.folder, &to.name)?;
        let moved = source.1;
        let replaced = target.map(|(_, entry)| entry);
        match (
            how,
            replaced.map(|entry| (entry.ino, entry.kind == Kind::Folder)),
        ) {
            (Rename::NoReplace, Some(_)) => return Err(Errno::EXIST.into()),
            (Rename::Exchange, None) => return Err(Errno::NOENT.into()),
            (_, Some((ino, _))) if ino == moved.ino => return Ok(()),
            (Rename::Exchange, _) => {}
            (_, Some((_, true))) if moved.kind != Kind::Folder => return Err(Errno::ISDIR.into()),
            (_, Some((_, false))) if moved.kind == Kind::Folder => return Err(Errno::NOTDIR.into()),
            _ => {}
        }
        self.check_not_into_itself(moved, from, to)?;
        if let Some(other) = replaced.filter(|_| how == Rename::Exchange) {
            self.check_not_into_itself(other, to, from)?;
        }
        for entry in [moved].iter().chain(&replaced) {
            self.settle(entry.ino)?;
        }
        let replaced_is_open = replaced.is_some_and(|entry| self.open_file(entry.ino).is_some());
        let whiteout = if how == Rename::Whiteout {
            Some(self.new_ino()?)
        } else {
            None
        };
        let origin = self.actor();
        let moved_inode = self.view.inode(moved.ino)?;
        let replaced_inode = replaced
            .map(|entry| self.view.inode(entry.ino))
            .transpose()?;
        let nameless = self.transact(caller.uid, Scope::Alone, |transaction| {
            let arrived = |entry: Entry| Entry {
                renamed: true,
                ..entry
            };
            let mut nameless = None;

            // An editor's save must not shed the rules of the name.
            match replaced {
                Some(replaced) => {
                    transaction.adopt_rules(moved.ino, &transaction.view.rules(replaced.ino)?)?
                }
                None => transaction.occupy(to, moved)?,
            }
            match target {
                Some(target) if how == Rename::Exchange => {
                    transaction.adopt_rules(target.1.ino, &transaction.view.rules(moved.ino)?)?;
                    transaction.replace_entry(from, Some(moved), Some(arrived(target.1)))?;
                    transaction.move_inode(target, to, from, transaction.view)?;
                }
                _ => {
                    if let Some(replaced) = replaced {
                        nameless = transaction
                            .drop_name(replaced.ino, to, replaced_is_open)?
                            .then_some(replaced.ino);
                    }
                    transaction.vacate(from, moved)?;
                    transaction.replace_entry(from, Some(moved), None)?;
                    transaction.add_event(
                        from,
                        if transaction.view.has_events(to)? {
                            Event::Left
                        } else {
                            Event::Moved
                        },
                    );
                }
            }
            transaction.replace_entry(to, replaced, Some(arrived(moved)))?;
            transaction.move_inode(source, from, to, transaction.view)?;
            if let Some(ino) = whiteout {
                transaction.make_whiteout(caller, ino, from)?;
            }
            Ok(nameless)
        })?;

        if let Some((entry, inode)) = replaced.zip(replaced_inode) {
            self.note_act(Deed::Deleted, (entry.ino, &inode), to, origin.clone());
        }
        let renamed = Deed::Renamed(self.db.newest(), from.clone());
        self.note_act(renamed, (moved.ino, &moved_inode), to, origin);
        if let Some(ino) = nameless {
            self.note_nameless(ino);
        }
        self.heed_name(moved.ino, moved.kind, to);
        Ok(())
    }

    fn check_not_into_itself(&self, moved: Entry, from: &Name, to: &Name) -> Result<()> {
        let may_loop = moved.kind == Kind::Folder && from.folder != to.folder;
        if may_loop
            && self
                .view
                .ancestry(to.folder)?
                .iter()
                .any(|(ino, _)| *ino == moved.ino)
        {
            return Err(Errno::INVAL.into());
        }
        Ok(())
    }
}
