//! Making, linking and removing names.

use annal_fs::{Caller, Errno, FLAGS_XATTR, Kind, MAX_NAME_BYTES, NewNode};

use super::acl::{self, Acl};
use super::vacated::Vacancy;
use super::{Scope, Writer};
use crate::Result;
use crate::rows::{Body, Change, Entry, Event, Ino, Inode, Name, ROOT, RowKey, Transaction};

const MAX_LINKS: u32 = 65_000;
pub(crate) const MAX_TARGET_BYTES: usize = 4095;
/// Node numbers of the past are made of a view and an inode number of this many bits.
pub(crate) const INO_BITS: u32 = annal_fs::NodeId::INODE_BITS;
pub(super) const SETGID: u16 = 0o2000;

pub(crate) fn check_name(name: &[u8]) -> Result<()> {
    match name {
        _ if name.len() > MAX_NAME_BYTES => Err(Errno::NAMETOOLONG.into()),
        b"" | b"." | b".." => Err(Errno::INVAL.into()),
        _ if name.contains(&b'/') || name.contains(&0) => Err(Errno::INVAL.into()),
        _ => Ok(()),
    }
}

impl Transaction<'_> {
    pub(super) fn folder(&self, ino: Ino) -> Result<Inode> {
        Some(self.inode(ino)?).filter(|inode| inode.kind == Kind::Folder).ok_or(Errno::NOTDIR.into())
    }

    fn require_free(&self, name: &Name) -> Result<()> {
        check_name(&name.name)?;
        self.view.entry(name.folder, &name.name)?.map_or(Ok(()), |_| Err(Errno::EXIST.into()))
    }

    /// Changes an entry from `old` to `new`, and its folder's counts and times with it.
    pub(crate) fn replace_entry(&mut self, name: &Name, old: Option<Entry>, new: Option<Entry>) -> Result<()> {
        self.set_entry(name, new);
        if self.keeps_folders {
            return Ok(());
        }
        let mut folder = self.folder(name.folder)?;
        let is_folder = |entry: Option<Entry>| u32::from(entry.is_some_and(|entry| entry.kind == Kind::Folder));
        folder.size = (folder.size + u64::from(new.is_some())).saturating_sub(old.is_some().into());
        folder.links = folder.links.saturating_sub(is_folder(old)).checked_add(is_folder(new)).ok_or(Errno::MLINK)?;
        (folder.modified, folder.changed, folder.origin) = (self.now(), self.now(), 0);
        self.put_inode(name.folder, &folder);
        Ok(())
    }

    /// Takes one name from an inode, leaving the entry and its event to the caller. Returns whether it was the last.
    pub(crate) fn drop_name(&mut self, ino: Ino, name: &Name, is_open: bool) -> Result<bool> {
        let mut inode = self.inode(ino)?;
        // The count is too high in a past from which a name has been forgotten, and so in a branch of that past.
        if inode.kind == Kind::Folder && inode.size > 0 && self.view.entries(ino, 0).next().transpose()?.is_some() {
            return Err(Errno::NOTEMPTY.into());
        }
        self.changes.push(Change::Unlinked(ino, name.clone()));
        inode.links = if inode.kind == Kind::Folder { 0 } else { inode.links - 1 };
        inode.changed = self.now();
        if inode.links > 0 {
            let leaving = if inode.home == *name { self.view.other_names(ino).next().transpose()? } else { None };
            inode.home = leaving.clone().unwrap_or(inode.home);
            let leaving = leaving.as_ref().unwrap_or(name);
            self.delete(RowKey::link(ino, leaving.folder, &leaving.name));
        }
        if inode.links > 0 || is_open {
            self.put_inode(ino, &inode);
        } else {
            self.drop_inode(ino, &inode)?;
        }
        Ok(inode.links == 0)
    }

    /// Gives an inode one more name, leaving the entry to the caller.
    pub(crate) fn add_name(&mut self, ino: Ino, name: &Name) -> Result<Inode> {
        let mut inode = self.inode(ino)?;
        match inode.links {
            _ if inode.kind == Kind::Folder => return Err(Errno::PERM.into()),
            MAX_LINKS.. => return Err(Errno::MLINK.into()),
            0 => inode.home = name.clone(),
            _ => self.put(RowKey::link(ino, name.folder, &name.name), &true),
        }
        (inode.links, inode.changed) = (inode.links + 1, self.now());
        self.put_inode(ino, &inode);
        self.add_event(name, Event::Saved(self.save(ino, &inode)));
        self.changes.push(Change::Linked(ino, name.clone()));
        Ok(inode)
    }

    pub(super) fn drop_inode(&mut self, ino: Ino, inode: &Inode) -> Result<()> {
        self.mark_history(ino, &mut inode.clone(), false);
        for name in self.view.xattr_names(ino, inode)? {
            self.delete(RowKey::xattr(ino, &name));
        }
        self.delete(RowKey::inode(ino));
        Ok(())
    }

    pub(super) fn new_inode(&self, caller: &Caller, new: &NewNode, home: Name) -> Inode {
        Inode {
            uid: caller.uid,
            gid: caller.gid,
            device: new.device,
            size: new.target.len() as u64,
            home,
            written: self.seq,
            body: Body::Inline(new.target.to_vec()),
            ..Inode::new(new.kind, new.mode & 0o7777, self.now())
        }
    }

    /// Gives a new inode what its folder passes on: the group, flags, and a default ACL or else the umask.
    fn inherit(&mut self, ino: Ino, inode: &mut Inode, umask: u16) -> Result<()> {
        let folder = self.folder(inode.home.folder)?;
        if folder.mode & SETGID != 0 {
            inode.gid = folder.gid;
            inode.mode |= if inode.kind == Kind::Folder { SETGID } else { 0 };
        }
        if inode.kind == Kind::Symlink {
            return Ok(());
        }
        if matches!(inode.kind, Kind::File | Kind::Folder) {
            let flags = self.view.xattr(inode.home.folder, &folder, FLAGS_XATTR)?;
            self.store_xattr(ino, inode, FLAGS_XATTR, None, flags.as_deref())?;
        }
        let Some(default) = self.view.xattr(inode.home.folder, &folder, acl::DEFAULT)? else {
            inode.mode &= !umask;
            return Ok(());
        };
        if inode.kind == Kind::Folder {
            self.store_xattr(ino, inode, acl::DEFAULT, None, Some(&default))?;
        }
        let mut access = Acl::parse(&default)?;
        inode.mode &= !0o777 | access.mode();
        access.set_mode(inode.mode);
        self.store_xattr(ino, inode, acl::ACCESS, None, access.is_extended().then(|| access.to_bytes()).as_deref())
    }
}

impl Writer<'_> {
    pub(super) fn make_root(&mut self, founder: &Caller) -> Result<()> {
        self.state.counters.inodes = 1;
        self.transact(founder.uid, Scope::Alone, |transaction, _| {
            transaction
                .put_inode(ROOT, &transaction.new_inode(founder, &NewNode::new(Kind::Folder, 0o755), Name::default()));
            Ok(())
        })
    }

    /// With `open`, the file is open for writing, its first version is pending, and it may be without a name.
    pub fn make(
        &mut self,
        caller: &Caller,
        folder: Ino,
        name: Option<&[u8]>,
        new: &NewNode,
        open: bool,
    ) -> Result<(Ino, Inode)> {
        let (ino, home) = (self.new_ino()?, Name::new(folder, name.unwrap_or_default()));
        if new.target.len() > MAX_TARGET_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        }
        let off = new.kind == Kind::Folder && self.volume.matches_off_glob(self.view, &home)?;
        let scope = if open { Scope::Within(ino) } else { Scope::Alone };
        let inode = self.transact(caller.uid, scope, |transaction, state| {
            let mut inode = transaction.new_inode(caller, new, home.clone());
            transaction.inherit(ino, &mut inode, new.umask)?;
            transaction.mark_history(ino, &mut inode, off);
            if name.is_some() {
                transaction.require_free(&home)?;
                let entry = Entry { ino, kind: new.kind, renamed: false };
                transaction.replace_entry(&home, None, Some(entry))?;
                state.vacated.pass_on(transaction, &home, entry)?;
                if !open {
                    transaction.add_event(&home, Event::Saved(transaction.save(ino, &inode)));
                }
                transaction.changes.push(Change::Linked(ino, home));
            } else {
                inode.links = 0;
            }
            transaction.put_inode(ino, &inode);
            Ok(inode)
        })?;

        self.state.count_inodes(self.view.branch(), 1);
        if open {
            self.add_handle(ino, true).nameless = name.is_none();
            self.note_unsaved(ino, caller.uid);
        }
        Ok((ino, inode))
    }

    pub fn link(&mut self, caller: &Caller, ino: Ino, name: &Name) -> Result<Inode> {
        self.settle(ino)?;
        let inode = self.transact(caller.uid, Scope::Alone, |transaction, state| {
            transaction.require_free(name)?;
            let inode = transaction.add_name(ino, name)?;
            let entry = Entry { ino, kind: inode.kind, renamed: false };
            transaction.replace_entry(name, None, Some(entry))?;
            state.vacated.pass_on(transaction, name, entry)?;
            Ok(inode)
        })?;
        if let Some(file) = self.open_file(ino) {
            file.nameless = false;
        }
        Ok(inode)
    }

    pub fn remove(&mut self, caller: &Caller, name: &Name, as_folder: bool) -> Result<()> {
        check_name(&name.name)?;
        let entry = self.view.entry(name.folder, &name.name)?.ok_or(Errno::NOENT)?;
        if as_folder != (entry.kind == Kind::Folder) {
            return Err(if as_folder { Errno::NOTDIR } else { Errno::ISDIR }.into());
        }
        self.settle(entry.ino)?;
        let is_open = self.open_file(entry.ino).is_some();
        let (was_last, vacancy) = self.transact(caller.uid, Scope::Alone, |transaction, _| {
            transaction.replace_entry(name, Some(entry), None)?;
            transaction.add_event(name, Event::Left);
            Ok((transaction.drop_name(entry.ino, name, is_open)?, Vacancy::of(transaction, name, entry)?))
        })?;
        self.note_vacated(name, vacancy);
        if was_last {
            self.note_nameless(entry.ino);
        }
        Ok(())
    }

    pub(crate) fn note_nameless(&mut self, ino: Ino) {
        match self.open_file(ino) {
            Some(file) => file.nameless = true,
            None => self.state.count_inodes(self.view.branch(), -1),
        }
    }
}
