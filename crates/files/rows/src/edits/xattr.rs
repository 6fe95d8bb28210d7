//! Extended attributes, and their limits.

use annal_fs::{Caller, Errno};

use super::SETGID;
use crate::{Ino, Inode, Result, RowKey, Transaction, acl};

const MAX_VALUE_BYTES: usize = 64 << 10;
/// For all of one inode's. Each name counts 16 times, which keeps their list within the 64 KiB that
/// Linux can return.
const MAX_TOTAL_BYTES: usize = 1 << 20;
const SETUID: u16 = 0o4000;
const CAPABILITIES: &[u8] = b"security.capability";

fn weight(name: &[u8], value: &[u8]) -> usize {
    16 * (name.len() + 1) + value.len()
}

/// Whether one inode may have them all.
pub fn xattrs_fit(xattrs: &annal_fs::Xattrs) -> bool {
    xattrs
        .iter()
        .all(|(_, value)| value.len() <= MAX_VALUE_BYTES)
        && xattrs
            .iter()
            .map(|(name, value)| weight(name, value))
            .sum::<usize>()
            <= MAX_TOTAL_BYTES
}

pub fn check_xattr_name(name: &[u8]) -> Result<()> {
    let known = [&b"user."[..], b"trusted.", b"security."]
        .into_iter()
        .find(|space| name.starts_with(space));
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
    pub fn store_xattr(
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

    /// A program that changes loses its capabilities, and with `mode_too` its setuid and setgid
    /// bits.
    pub fn drop_privileges(
        &mut self,
        caller: &Caller,
        ino: Ino,
        inode: &mut Inode,
        mode_too: bool,
    ) -> Result<()> {
        if mode_too {
            let keeps_setgid = inode.mode & (SETGID | 0o010) == SETGID
                && (caller.is_root() || caller.is_in(inode.gid));
            inode.mode &= !(SETUID | if keeps_setgid { 0 } else { SETGID });
        }
        let old = self.view.xattr(ino, inode, CAPABILITIES)?;
        self.store_xattr(ino, inode, CAPABILITIES, old.as_deref(), None)
    }
}
