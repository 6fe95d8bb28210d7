//! Extended attributes, and the two of them that are ACLs.

use annal_fs::{Caller, Errno, Kind, Xattr};
use annal_rows::acl::Acl;
use annal_rows::{Change, Ino, Result, SETGID, Scope, acl, check_xattr_name};

use crate::Writer;

impl Writer<'_> {
    pub fn set_xattr(
        &mut self,
        caller: &Caller,
        ino: Ino,
        name: &[u8],
        change: Xattr,
    ) -> Result<()> {
        check_xattr_name(name)?;
        let pending = self
            .open_file(ino)
            .is_some_and(|file| file.unsaved.is_some());
        self.transact(
            caller.uid,
            if pending {
                Scope::Within(ino)
            } else {
                Scope::Alone
            },
            |transaction| {
                let mut inode = transaction.inode(ino)?;
                let old = transaction.view.xattr(ino, &inode, name)?;
                let is_acl = name == acl::ACCESS || name == acl::DEFAULT;
                let mut new = match (change, &old) {
                    (Xattr::Create(_), Some(_)) => return Err(Errno::EXIST.into()),
                    (Xattr::Remove, None) if is_acl => return Ok(()),
                    (Xattr::Replace(_) | Xattr::Remove, None) => return Err(Errno::NODATA.into()),
                    (Xattr::Set(value) | Xattr::Create(value) | Xattr::Replace(value), _) => {
                        Some(value)
                    }
                    (Xattr::Remove, Some(_)) => None,
                };
                if let Some(value) = new.filter(|_| is_acl) {
                    let parsed = Acl::parse(value)?;
                    if name == acl::DEFAULT && inode.kind != Kind::Folder {
                        return Err(Errno::ACCESS.into());
                    }
                    if name == acl::ACCESS {
                        let keeps_setgid =
                            inode.mode & SETGID == 0 || caller.is_root() || caller.is_in(inode.gid);
                        inode.mode = (inode.mode & !0o777 | parsed.mode())
                            & !if keeps_setgid { 0 } else { SETGID };
                        new = new.filter(|_| parsed.is_extended());
                    }
                }
                transaction.store_xattr(ino, &mut inode, name, old.as_deref(), new)?;
                inode.changed = transaction.now();
                inode.origin = 0;
                transaction.put_inode(ino, &inode);
                transaction.changes.push(Change::Attributes(ino));
                Ok(())
            },
        )?;
        if pending {
            self.settle_unless_open(ino);
        }
        Ok(())
    }
}
