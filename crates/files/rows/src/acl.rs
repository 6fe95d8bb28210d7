//! POSIX ACLs in the form that Linux passes as extended attributes, and the access check that they
//! define.

use annal_fs::{Caller, Errno};

use crate::rules::require;
use crate::{Ino, Inode, ROOT, Result, View};

pub const ACCESS: &[u8] = b"system.posix_acl_access";
pub const DEFAULT: &[u8] = b"system.posix_acl_default";

pub const READ: u16 = 4;
pub const WRITE: u16 = 2;
pub const SEARCH: u16 = 1;

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;

struct Rule {
    tag: u16,
    rights: u16,
    id: u32,
}

pub struct Acl(Vec<Rule>);

impl Acl {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (rules, rest) = bytes
            .strip_prefix(&VERSION)
            .ok_or(Errno::INVAL)?
            .as_chunks::<8>();
        let rule = |&[a, b, c, d, e, f, g, h]: &[u8; 8]| Rule {
            tag: u16::from_le_bytes([a, b]),
            rights: u16::from_le_bytes([c, d]) & 7,
            id: u32::from_le_bytes([e, f, g, h]),
        };
        let acl = Self(rules.iter().map(rule).collect());
        let complete = [OWNER, OWNING_GROUP, OTHERS]
            .iter()
            .all(|tag| acl.rights(*tag).is_some());
        if complete && rest.is_empty() {
            Ok(acl)
        } else {
            Err(Errno::INVAL.into())
        }
    }

    fn of_mode(mode: u16) -> Self {
        let mut acl = Self(
            [OWNER, OWNING_GROUP, OTHERS]
                .map(|tag| Rule {
                    tag,
                    rights: 0,
                    id: u32::MAX,
                })
                .into(),
        );
        acl.set_mode(mode);
        acl
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let rule = |rule: &Rule| {
            [
                &rule.tag.to_le_bytes()[..],
                &rule.rights.to_le_bytes(),
                &rule.id.to_le_bytes(),
            ]
            .concat()
        };
        VERSION
            .into_iter()
            .chain(self.0.iter().flat_map(rule))
            .collect()
    }

    /// Whether it says more than a mode can.
    pub fn is_extended(&self) -> bool {
        self.0.len() > 3
    }

    fn rights(&self, tag: u16) -> Option<u16> {
        self.0
            .iter()
            .find(|rule| rule.tag == tag)
            .map(|rule| rule.rights)
    }

    /// The rules that the mode's three groups of bits stand for.
    fn mode_rules(&self) -> [(u16, u16); 3] {
        [
            (OWNER, 6),
            (
                if self.rights(MASK).is_some() {
                    MASK
                } else {
                    OWNING_GROUP
                },
                3,
            ),
            (OTHERS, 0),
        ]
    }

    pub fn mode(&self) -> u16 {
        self.mode_rules()
            .iter()
            .map(|(tag, shift)| self.rights(*tag).unwrap_or(0) << shift)
            .sum()
    }

    pub fn set_mode(&mut self, mode: u16) {
        for (tag, shift) in self.mode_rules() {
            for rule in self.0.iter_mut().filter(|rule| rule.tag == tag) {
                rule.rights = mode >> shift & 7;
            }
        }
    }

    fn grants(&self, caller: &Caller, inode: &Inode, wanted: u16) -> bool {
        let covers = |rights: Option<u16>| rights.is_some_and(|rights| rights & wanted == wanted);
        let masked = |rule: &Rule| covers(Some(rule.rights & self.rights(MASK).unwrap_or(7)));
        if caller.uid == inode.uid {
            return covers(self.rights(OWNER));
        }
        if let Some(own) = self
            .0
            .iter()
            .find(|rule| rule.tag == USER && rule.id == caller.uid)
        {
            return masked(own);
        }
        let applies = |rule: &&Rule| {
            (rule.tag == OWNING_GROUP && caller.is_in(inode.gid))
                || (rule.tag == GROUP && caller.is_in(rule.id))
        };
        let mut groups = self.0.iter().filter(applies).peekable();
        if groups.peek().is_some() {
            groups.any(masked)
        } else {
            covers(self.rights(OTHERS))
        }
    }
}

impl View {
    /// Fails with `EACCES` unless the caller has the `wanted` rights on this inode.
    pub fn require(&self, caller: &Caller, ino: Ino, inode: &Inode, wanted: u16) -> Result<()> {
        if caller.is_root() {
            return Ok(());
        } else if let Some(guest) = &caller.guest {
            return require(guest, self, ino, annal_fs::Rights(wanted as u8));
        }
        let stored = if inode.xattr_bytes == 0 {
            None
        } else {
            self.xattr_even_if_deleted(ino, ACCESS)?
        };
        let acl =
            stored.map_or_else(|| Ok(Acl::of_mode(inode.mode)), |bytes| Acl::parse(&bytes))?;
        if acl.grants(caller, inode, wanted) {
            Ok(())
        } else {
            Err(Errno::ACCESS.into())
        }
    }

    /// Requires the right to list each folder above an inode, which is what it takes to learn its
    /// path.
    pub fn require_way(&self, caller: &Caller, ino: Ino) -> Result<()> {
        let root = caller
            .guest
            .as_ref()
            .map_or(ROOT, |guest| Ino(guest.root.0));
        let ancestry = if caller.is_root() {
            Vec::new()
        } else {
            self.ancestry(ino)?
        };
        let below_root = ancestry.windows(2).take_while(|pair| pair[0].0 != root);
        for pair in below_root {
            self.require(caller, pair[1].0, &pair[1].1, READ | SEARCH)?;
        }
        Ok(())
    }

    /// Requires `wanted` on an inode, and the right to pass through each folder above it.
    pub fn require_reach(&self, caller: &Caller, ino: Ino, wanted: u16) -> Result<()> {
        if caller.guest.is_some() {
            return self.require(
                caller,
                ino,
                &self.last_inode(ino)?.ok_or(Errno::NOENT)?,
                wanted,
            );
        }
        let ancestry = if caller.is_root() {
            Vec::new()
        } else {
            self.ancestry(ino)?
        };
        let rights = [wanted].into_iter().chain(std::iter::repeat(SEARCH));
        for ((ino, inode), wanted) in ancestry.iter().zip(rights) {
            self.require(caller, *ino, inode, wanted)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mask_stands_for_the_group_bits() {
        let rules = [
            (OWNER, 6),
            (USER, 7),
            (OWNING_GROUP, 4),
            (MASK, 5),
            (OTHERS, 0),
        ];
        let mut acl = Acl::parse(
            &Acl(rules
                .map(|(tag, rights)| Rule { tag, rights, id: 9 })
                .into())
            .to_bytes(),
        )
        .unwrap();
        assert_eq!(acl.mode(), 0o650);
        acl.set_mode(0o711);
        assert_eq!(
            (acl.rights(MASK), acl.rights(OWNING_GROUP), acl.rights(USER)),
            (Some(1), Some(4), Some(7))
        );
        assert!(Acl::parse(&acl.to_bytes()[..20]).is_err());
    }
}
