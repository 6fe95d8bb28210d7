//! Changing modes, owners, times and sizes.

use annal_fs::{AttributeChange, Caller, Errno, Kind, MAX_FILE_BYTES, SetTime, Stale};
use annal_rows::acl::Acl;
use annal_rows::{Change, Ino, Inode, Result, Scope, acl, regular};

use crate::Writer;

impl Writer<'_> {
    pub fn set_attributes(
        &mut self,
        caller: &Caller,
        ino: Ino,
        change: &AttributeChange,
    ) -> Result<Inode> {
        let by_name = change.size.is_some() && !change.through_open_file;
        if by_name {
            self.settle(ino)?;
        }
        let sets_time = change.modified.is_some() && change.size.is_none();
        let pending = self.open_file(ino).is_some_and(|file| {
            file.times_were_set |= sets_time;
            file.unsaved.is_some()
        });
        // Attributes that are set between a write and its close belong to that version.
        let joins_version = pending || change.size.is_some();
        if change.size.is_some() && !pending {
            self.note_overwrite(ino, &regular(self.view.inode(ino)?)?);
        }
        let mut old_mode = 0;
        let inode = self.transact(
            caller.uid,
            if joins_version {
                Scope::Within(ino)
            } else {
                Scope::Alone
            },
            |transaction| {
                let mut inode = transaction.inode(ino)?;
                let now = transaction.now();
                old_mode = inode.mode;
                if let Some(size) = change.size {
                    inode = regular(inode)?;
                    if size > MAX_FILE_BYTES {
                        return Err(Errno::FBIG.into());
                    }
                    if size < inode.size {
                        transaction.punch(ino, &mut inode, size..MAX_FILE_BYTES)?;
                    }
                    inode.size = size;
                    inode.modified = now;
                    inode.written = transaction.seq;
                }
                let new_owner =
                    (change.uid.is_some() || change.gid.is_some()) && inode.kind != Kind::Folder;
                if new_owner || change.size.is_some() || change.drop_privileges {
                    transaction.drop_privileges(
                        caller,
                        ino,
                        &mut inode,
                        new_owner || change.drop_privileges,
                    )?;
                }
                if let Some(mode) = change.mode {
                    inode.mode = mode & 0o7777;
                    if let Some(old) = transaction.view.xattr(ino, &inode, acl::ACCESS)? {
                        let mut access = Acl::parse(&old)?;
                        access.set_mode(mode);
                        transaction.store_xattr(
                            ino,
                            &mut inode,
                            acl::ACCESS,
                            Some(&old),
                            Some(&access.to_bytes()),
                        )?;
                    }
                }
                let time = |time| {
                    if let SetTime::To(time) = time {
                        time
                    } else {
                        now
                    }
                };
                inode.uid = change.uid.unwrap_or(inode.uid);
                inode.gid = change.gid.unwrap_or(inode.gid);
                inode.accessed = change.accessed.map_or(inode.accessed, time);
                inode.modified = change.modified.map_or(inode.modified, time);
                inode.changed = now;
                inode.origin = 0;
                transaction.put_inode(ino, &inode);
                transaction.changes.push(if change.size.is_some() {
                    Change::Written(ino)
                } else {
                    Change::Attributes(ino)
                });
                Ok(inode)
            },
        )?;
        if inode.mode != old_mode && change.mode.is_none() {
            self.stale.push(Stale::Attributes(ino.node()));
        }
        if joins_version {
            self.settle_unless_open(ino);
        }
        if by_name {
            self.settle_soon(ino);
        }
        Ok(inode)
    }
}
