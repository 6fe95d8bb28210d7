//! Inodes and their names.

use annal_fs::{Caller, Errno, FLAGS_XATTR, Kind, MAX_NAME_BYTES, NewNode};

use crate::acl::Acl;
use crate::{
    Body, Change, Entry, Event, Ino, Inode, Name, Result, RowKey, Seq, Transaction, View, acl,
};

const MAX_LINKS: u32 = 65_000;
pub const MAX_TARGET_BYTES: usize = 4095;
pub const SETGID: u16 = 0o2000;
/// A file that is renamed this soon after it was created is a temporary, and leaves its first
/// name's past behind.
const TEMPORARY_NANOS: i128 = 5_000_000_000;

pub fn check_name(name: &[u8]) -> Result<()> {
    match name {
        _ if name.len() > MAX_NAME_BYTES => Err(Errno::NAMETOOLONG.into()),
        b"" | b"." | b".." => Err(Errno::INVAL.into()),
        _ if name.contains(&b'/') || name.contains(&0) => Err(Errno::INVAL.into()),
        _ => Ok(()),
    }
}

impl Transaction<'_> {
    pub fn folder(&self, ino: Ino) -> Result<Inode> {
        Some(self.inode(ino)?)
            .filter(|inode| inode.kind == Kind::Folder)
            .ok_or(Errno::NOTDIR.into())
    }

    pub fn require_free(&self, name: &Name) -> Result<()> {
        check_name(&name.name)?;
        match self.view.entry(name.folder, &name.name)? {
            Some(_) => Err(Errno::EXIST.into()),
            None => Ok(()),
        }
    }

    /// Changes an entry from `old` to `new`, and its folder's counts and times with it.
    pub fn replace_entry(
        &mut self,
        name: &Name,
        old: Option<Entry>,
        new: Option<Entry>,
    ) -> Result<()> {
        self.set_entry(name, new);
        if self.keeps_folders {
            return Ok(());
        }
        let mut folder = self.folder(name.folder)?;
        let is_folder =
            |entry: Option<Entry>| u32::from(entry.is_some_and(|entry| entry.kind == Kind::Folder));
        folder.size = (folder.size + u64::from(new.is_some())).saturating_sub(old.is_some().into());
        folder.links = folder
            .links
            .saturating_sub(is_folder(old))
            .checked_add(is_folder(new))
            .ok_or(Errno::MLINK)?;
        folder.modified = self.now();
        folder.changed = self.now();
        folder.origin = 0;
        self.put_inode(name.folder, &folder);
        Ok(())
    }

    /// Takes one name from an inode, leaving the entry and its event to the caller. Returns whether
    /// it was the last.
    pub fn drop_name(&mut self, ino: Ino, name: &Name, is_open: bool) -> Result<bool> {
        let mut inode = self.inode(ino)?;
        // The count is too high in a past from which a name has been forgotten, and so in a branch
        // of that past.
        if inode.kind == Kind::Folder
            && inode.size > 0
            && self.view.entries(ino, 0).next().transpose()?.is_some()
        {
            return Err(Errno::NOTEMPTY.into());
        }
        self.changes.push(Change::Unlinked(ino, name.clone()));
        inode.links = if inode.kind == Kind::Folder {
            0
        } else {
            inode.links - 1
        };
        inode.changed = self.now();
        if inode.links > 0 {
            let leaving = if inode.home == *name {
                self.view.other_names(ino).next().transpose()?
            } else {
                None
            };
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
    pub fn add_name(&mut self, ino: Ino, name: &Name) -> Result<Inode> {
        let mut inode = self.inode(ino)?;
        match inode.links {
            _ if inode.kind == Kind::Folder => return Err(Errno::PERM.into()),
            MAX_LINKS.. => return Err(Errno::MLINK.into()),
            0 => inode.home = name.clone(),
            _ => self.put(RowKey::link(ino, name.folder, &name.name), &true),
        }
        inode.links += 1;
        inode.changed = self.now();
        self.put_inode(ino, &inode);
        self.add_event(name, Event::Saved(self.save(ino, &inode)));
        self.changes.push(Change::Linked(ino, name.clone()));
        Ok(inode)
    }

    pub fn drop_inode(&mut self, ino: Ino, inode: &Inode) -> Result<()> {
        self.mark_history(ino, &mut inode.clone(), false);
        for name in self.view.xattr_names(ino, inode)? {
            self.delete(RowKey::xattr(ino, &name));
        }
        self.delete(RowKey::inode(ino));
        self.added_inodes -= 1;
        Ok(())
    }

    pub fn new_inode(&self, caller: &Caller, new: &NewNode, home: Name) -> Inode {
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

    /// Gives a new inode what its folder passes on: the group, flags, and a default ACL or else the
    /// umask.
    pub fn inherit(&mut self, ino: Ino, inode: &mut Inode, umask: u16) -> Result<()> {
        let folder = self.folder(inode.home.folder)?;
        if folder.mode & SETGID != 0 {
            inode.gid = folder.gid;
            inode.mode |= if inode.kind == Kind::Folder {
                SETGID
            } else {
                0
            };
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
        self.store_xattr(
            ino,
            inode,
            acl::ACCESS,
            None,
            access.is_extended().then(|| access.to_bytes()).as_deref(),
        )
    }

    /// For a name that this transaction has just freed.
    pub fn make_whiteout(&mut self, caller: &Caller, ino: Ino, name: &Name) -> Result<()> {
        let kind = Kind::CharacterDevice;
        let inode = self.new_inode(caller, &NewNode::new(kind, 0), name.clone());
        self.put_inode(ino, &inode);
        self.added_inodes += 1;
        self.replace_entry(
            name,
            None,
            Some(Entry {
                ino,
                kind,
                renamed: false,
            }),
        )?;
        self.add_event(name, Event::Saved(self.save(ino, &inode)));
        self.changes.push(Change::Linked(ino, name.clone()));
        Ok(())
    }

    /// Tells the inode of its new name, and the new name where its history may be continued from.
    /// `before` has the old name.
    pub fn move_inode(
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
        let temporary =
            entry.kind != Kind::Folder && !entry.renamed && (0..TEMPORARY_NANOS).contains(&age);
        let path = before.path_to(from)?;
        self.moves_folder |= entry.kind == Kind::Folder;
        let since = if temporary { named_at } else { Seq::ZERO };
        self.add_event(
            to,
            Event::Arrived {
                save: self.save(entry.ino, &inode),
                path,
                since,
            },
        );
        self.changes.push(Change::Renamed {
            ino: entry.ino,
            from: from.clone(),
            to: to.clone(),
        });
        Ok(())
    }
}
