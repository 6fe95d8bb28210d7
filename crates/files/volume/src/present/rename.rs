//! Renaming.

use annal_fs::{Caller, Errno, Kind, NewNode, Rename};

use super::names::check_name;
use super::vacated::Vacancy;
use super::{Scope, Writer};
use crate::Result;
use crate::rows::{Change, Entry, Event, Ino, Name, RowKey, Seq, Transaction, View};

/// A file that is renamed this soon after it was created is a temporary, and leaves its first name's past behind.
const TEMPORARY_NANOS: i128 = 5_000_000_000;

impl Writer<'_> {
    pub fn rename(&mut self, caller: &Caller, from: &Name, to: &Name, how: Rename) -> Result<()> {
        check_name(&from.name)?;
        check_name(&to.name)?;
        let source = self.view.dated_entry(from.folder, &from.name)?.ok_or(Errno::NOENT)?;
        let target = self.view.dated_entry(to.folder, &to.name)?;
        let (moved, replaced) = (source.1, target.map(|(_, entry)| entry));
        match (how, replaced.map(|entry| (entry.ino, entry.kind == Kind::Folder))) {
            (Rename::NoReplace, Some(_)) => return Err(Errno::EXIST.into()),
            (Rename::Exchange, None) => return Err(Errno::NOENT.into()),
            (_, Some((ino, _))) if ino == moved.ino => return Ok(()),
            (Rename::Exchange, _) => {}
            (_, Some((_, true))) if moved.kind != Kind::Folder => return Err(Errno::ISDIR.into()),
            (_, Some((_, false))) if moved.kind == Kind::Folder => return Err(Errno::NOTDIR.into()),
            _ => {}
        }
        self.check_not_into_itself(moved, from, to)?;
        replaced
            .filter(|_| how == Rename::Exchange)
            .map_or(Ok(()), |other| self.check_not_into_itself(other, to, from))?;
        [moved].iter().chain(&replaced).try_for_each(|entry| self.settle(entry.ino))?;
        let replaced_is_open = replaced.is_some_and(|entry| self.open_file(entry.ino).is_some());
        let whiteout = if how == Rename::Whiteout { Some(self.new_ino()?) } else { None };
        let (nameless, vacancy) = self.transact(caller.uid, Scope::Alone, |transaction, state| {
            let arrived = |entry: Entry| Entry { renamed: true, ..entry };
            let mut nameless = None;
            let mut vacancy = None;
            // An editor's save must not shed the rules of the name.
            match replaced {
                Some(replaced) => transaction.adopt_rules(moved.ino, &transaction.view.rules(replaced.ino)?)?,
                None => state.vacated.pass_on(transaction, to, moved)?,
            }
            match target {
                Some(target) if how == Rename::Exchange => {
                    transaction.adopt_rules(target.1.ino, &transaction.view.rules(moved.ino)?)?;
                    transaction.replace_entry(from, Some(moved), Some(arrived(target.1)))?;
                    transaction.move_inode(target, to, from, transaction.view)?;
                }
                _ => {
                    if let Some(replaced) = replaced {
                        nameless = transaction.drop_name(replaced.ino, to, replaced_is_open)?.then_some(replaced.ino);
                    }
                    vacancy = Vacancy::of(transaction, from, moved)?;
                    transaction.replace_entry(from, Some(moved), None)?;
                    transaction
                        .add_event(from, if transaction.view.has_events(to)? { Event::Left } else { Event::Moved });
                }
            }
            transaction.replace_entry(to, replaced, Some(arrived(moved)))?;
            transaction.move_inode(source, from, to, transaction.view)?;
            if let Some(ino) = whiteout {
                transaction.make_whiteout(caller, ino, from)?;
            }
            Ok((nameless, vacancy))
        })?;
        self.note_vacated(from, vacancy);
        if whiteout.is_some() {
            self.state.count_inodes(self.view.branch(), 1);
        }
        nameless.into_iter().for_each(|ino| self.note_nameless(ino));
        self.heed_name(moved.ino, moved.kind, to);
        Ok(())
    }

    fn check_not_into_itself(&self, moved: Entry, from: &Name, to: &Name) -> Result<()> {
        let may_loop = moved.kind == Kind::Folder && from.folder != to.folder;
        if may_loop && self.view.ancestry(to.folder)?.iter().any(|(ino, _)| *ino == moved.ino) {
            return Err(Errno::INVAL.into());
        }
        Ok(())
    }
}

impl Transaction<'_> {
    /// For a name that this transaction has just freed.
    fn make_whiteout(&mut self, caller: &Caller, ino: Ino, name: &Name) -> Result<()> {
        let kind = Kind::CharacterDevice;
        let inode = self.new_inode(caller, &NewNode::new(kind, 0), name.clone());
        self.put_inode(ino, &inode);
        self.replace_entry(name, None, Some(Entry { ino, kind, renamed: false }))?;
        self.add_event(name, Event::Saved(self.save(ino, &inode)));
        self.changes.push(Change::Linked(ino, name.clone()));
        Ok(())
    }

    /// Tells the inode of its new name, and the new name where its history may be continued from. `before` has
    /// the old name.
    pub(crate) fn move_inode(
        &mut self,
        (named_at, entry): (Seq, Entry),
        from: &Name,
        to: &Name,
        before: &View,
    ) -> Result<()> {
        let mut inode = self.inode(entry.ino)?;
        if inode.home == *from {
            inode.home = to.clone();
        } else {
            self.delete(RowKey::link(entry.ino, from.folder, &from.name));
            self.put(RowKey::link(entry.ino, to.folder, &to.name), &true);
        }
        inode.changed = self.now();
        self.put_inode(entry.ino, &inode);
        let age = self.now().as_nanos() - inode.born.as_nanos();
        let temporary = entry.kind != Kind::Folder && !entry.renamed && (0..TEMPORARY_NANOS).contains(&age);
        let path = before.path_to(from)?;
        self.moves_folder |= entry.kind == Kind::Folder;
        let since = if temporary { named_at } else { 0 };
        self.add_event(to, Event::Arrived { save: self.save(entry.ino, &inode), path, since });
        self.changes.push(Change::Renamed { ino: entry.ino, from: from.clone(), to: to.clone() });
        Ok(())
    }
}
