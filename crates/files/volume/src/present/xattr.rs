//! Extended attributes, and the two of them that are ACLs.

use annal_fs::{Caller, Errno, Kind, Xattr};

use super::acl::{self, Acl};
use super::names::SETGID;
use super::{Scope, Writer};
use crate::Result;
use crate::rows::{Change, Ino, Inode, RowKey, Transaction};

const MAX_VALUE_BYTES: usize = 64 << 10;
/// For all of one inode's. Each name counts 16 times, which keeps their list within the 64 KiB that Linux can return.
const MAX_TOTAL_BYTES: usize = 1 << 20;

fn weight(name: &[u8], value: &[u8]) -> usize {
    16 * (name.len() + 1) + value.len()
}

/// Whether one inode may have them all.
pub(crate) fn xattrs_fit(xattrs: &annal_fs::Xattrs) -> bool {
    xattrs.iter().all(|(_, value)| value.len() <= MAX_VALUE_BYTES)
        && xattrs.iter().map(|(name, value)| weight(name, value)).sum::<usize>() <= MAX_TOTAL_BYTES
}

pub(crate) fn check_xattr_name(name: &[u8]) -> Result<()> {
    let known = [&b"user."[..], b"trusted.", b"security."].into_iter().find(|space| name.starts_with(space));
    match known {
        _ if name.len() > 255 => Err(Errno::RANGE.into()),
        _ if name == acl::ACCESS || name == acl::DEFAULT => Ok(()),
        Some(space) if name.len() == space.len() || name.contains(&0) => Err(Errno::INVAL.into()),
        Some(_) => Ok(()),
        None => Err(Errno::OPNOTSUPP.into()),
    }
}

impl Transaction<'_> {
    /// Replaces `old` by `new`. The caller stores the inode.
    pub(crate) fn store_xattr(
        &mut self,
        ino: Ino,
        inode: &mut Inode,
        name: &[u8],
        old: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<()> {
        let weight = |value: Option<&[u8]>| value.map_or(0, |value| weight(name, value));
        let total = inode.xattr_bytes as usize - weight(old) + weight(new);
        match new {
            Some(value) if value.len() > MAX_VALUE_BYTES => return Err(Errno::TOOBIG.into()),
            Some(_) if total > MAX_TOTAL_BYTES => return Err(Errno::NOSPC.into()),
            Some(value) => self.put(RowKey::xattr(ino, name), serde_bytes::Bytes::new(value)),
            None if old.is_some() => self.delete(RowKey::xattr(ino, name)),
            None => {}
        }
        inode.xattr_bytes = total as u32;
        Ok(())
    }
}

impl Writer<'_> {
    pub fn set_xattr(&mut self, caller: &Caller, ino: Ino, name: &[u8], change: Xattr) -> Result<()> {
        check_xattr_name(name)?;
        let pending = self.open_file(ino).is_some_and(|file| file.unsaved.is_some());
        self.transact(caller.uid, if pending { Scope::Within(ino) } else { Scope::Alone }, |transaction, _| {
            let mut inode = transaction.inode(ino)?;
            let old = transaction.view.xattr(ino, &inode, name)?;
            let is_acl = name == acl::ACCESS || name == acl::DEFAULT;
            let mut new = match (change, &old) {
                (Xattr::Create(_), Some(_)) => return Err(Errno::EXIST.into()),
                (Xattr::Remove, None) if is_acl => return Ok(()),
                (Xattr::Replace(_) | Xattr::Remove, None) => return Err(Errno::NODATA.into()),
                (Xattr::Set(value) | Xattr::Create(value) | Xattr::Replace(value), _) => Some(value),
                (Xattr::Remove, Some(_)) => None,
            };
            if let Some(value) = new.filter(|_| is_acl) {
                let parsed = Acl::parse(value)?;
                if name == acl::DEFAULT && inode.kind != Kind::Folder {
                    return Err(Errno::ACCESS.into());
                }
                if name == acl::ACCESS {
                    let keeps_setgid = inode.mode & SETGID == 0 || caller.is_root() || caller.is_in(inode.gid);
                    inode.mode = (inode.mode & !0o777 | parsed.mode()) & !if keeps_setgid { 0 } else { SETGID };
                    new = new.filter(|_| parsed.is_extended());
                }
            }
            transaction.store_xattr(ino, &mut inode, name, old.as_deref(), new)?;
            (inode.changed, inode.origin) = (transaction.now(), 0);
            transaction.put_inode(ino, &inode);
            transaction.changes.push(Change::Attributes(ino));
            Ok(())
        })?;
        if pending {
            self.note_unsaved(ino, caller.uid);
        }
        Ok(())
    }
}
