//! The keys of the present and history trees: a branch, a table, and big-endian fields. No key is a
//! prefix of another.

use annal_index::Key;

use crate::{BranchId, Ino, MAIN, Result, Seq, damaged};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Table {
    /// History only: an action's number.
    Action = b'A',
    /// Present only, not versioned: the counters.
    Counters = b'C',
    /// Present only, not versioned: what replicas and the volume have both changed.
    Conflicts = b'F',
    /// Present only, not versioned: in a replica, how it stands to its server.
    Origin = b'O',
    /// Present only, not versioned: the alarm, the decoys, the imports, and how far saves reach.
    Protection = b'P',
    /// History only: the tag of a name whose file a program seems to have ruined.
    Ruin = b'R',
    /// History only: an inode, a moment, and the file whose save at that moment needs the inode.
    Save = b'S',
    /// Present only, not versioned: the number of something in the trash.
    Trash = b'T',
    /// Inode: its access rules. They outlast it, since they still guard its past.
    Rules = b'a',
    /// Present only, not versioned: a branch's number.
    Branch = b'b',
    /// Present only, not versioned: the counters of format 1.
    Format1Counters = b'c',
    /// Folder, cookie, name.
    Entry = b'd',
    /// Inode, layout, end offset.
    Extent = b'e',
    /// Present only, not versioned: what an unfinished `forget` is to erase, in numbered parts.
    Forgetting = b'f',
    /// Present only, not versioned: the settings.
    Settings = b'g',
    /// Inode, folder, name: an inode's names beyond the one that it holds itself.
    Link = b'h',
    /// Inode.
    Inode = b'i',
    /// Present only, not versioned: what is remembered about the bases of merges.
    Bases = b'j',
    /// Present only, not versioned: the moments that retention has kept.
    Kept = b'k',
    /// History only: whether it was a refusal, and a count.
    Audit = b'l',
    /// History only: the sequence number at which a folder was renamed.
    Move = b'm',
    /// Present only, not versioned: the two halves of a client's session number.
    Session = b'n',
    /// Inode: a folder whose history is off.
    Off = b'o',
    /// Present only, not versioned: a replica's number.
    Replica = b'p',
    /// Present only, not versioned: a branch's number. It has the count of that branch's inodes.
    Census = b'q',
    /// History only: the first sequence number after the clock was set back.
    Era = b'r',
    /// Present only, not versioned: a snapshot's name.
    Snapshot = b's',
    /// History only: a sequence number, and the number of a part.
    Moment = b't',
    /// Present only, not versioned: users, groups and shares.
    Team = b'u',
    /// History only: folder, cookie, name, sequence number.
    Event = b'v',
    /// Present only, not versioned: folder and cookie of a name that has just been given up. It has
    /// its access rules.
    Vacated = b'w',
    /// Inode, name.
    Xattr = b'x',
}

/// A key, or the start of some.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowKey(pub Key);

/// The bytes before a key's first field.
pub const HEAD_BYTES: usize = 5;

impl RowKey {
    pub fn new(table: Table) -> Self {
        let mut key = Key::from_slice(&MAIN.0.to_be_bytes());
        key.push(table as u8);
        Self(key)
    }

    pub fn number(mut self, number: impl Into<u64>) -> Self {
        self.0.extend_from_slice(&number.into().to_be_bytes());
        self
    }

    pub fn name(mut self, name: &[u8]) -> Self {
        self.0.extend_from_slice(name);
        self.0.push(0);
        self
    }

    pub fn on(mut self, branch: BranchId) -> Self {
        self.0[..4].copy_from_slice(&branch.0.to_be_bytes());
        self
    }

    pub fn branch(&self) -> BranchId {
        self.0
            .first_chunk()
            .map_or(MAIN, |bytes| BranchId(u32::from_be_bytes(*bytes)))
    }

    pub fn is_in(&self, table: Table) -> bool {
        self.0.get(HEAD_BYTES - 1) == Some(&(table as u8))
    }

    /// Whether its value has a birth, and its old values are in the history tree.
    pub fn is_versioned(&self) -> bool {
        [
            Table::Entry,
            Table::Extent,
            Table::Link,
            Table::Inode,
            Table::Off,
            Table::Rules,
            Table::Xattr,
        ]
        .iter()
        .any(|table| self.is_in(*table))
    }

    /// The start of every key of a branch.
    pub fn of_branch(branch: BranchId) -> Self {
        Self(Key::from_slice(&branch.0.to_be_bytes()))
    }

    pub fn inode(ino: Ino) -> Self {
        Self::new(Table::Inode).number(ino)
    }

    pub fn moment(seq: Seq, part: u64) -> Self {
        Self::new(Table::Moment).number(seq).number(part)
    }

    pub fn xattr(ino: Ino, name: &[u8]) -> Self {
        Self::new(Table::Xattr).number(ino).name(name)
    }

    pub fn link(ino: Ino, folder: Ino, name: &[u8]) -> Self {
        Self::new(Table::Link).number(ino).number(folder).name(name)
    }

    pub fn extent(ino: Ino, layout: u64, end: u64) -> Self {
        Self::new(Table::Extent)
            .number(ino)
            .number(layout)
            .number(end)
    }

    /// The field at this position, where all before it are numbers.
    pub fn number_at(&self, position: usize) -> u64 {
        self.0
            .get(Self::prefix_bytes(position)..)
            .and_then(<[u8]>::first_chunk)
            .map_or(0, |bytes| u64::from_be_bytes(*bytes))
    }

    /// The inode or folder that a row belongs to.
    pub fn owner(&self) -> Ino {
        Ino(self.number_at(0))
    }

    /// The cookie of an entry or an event that was found after `cookie`. With a malformed key a
    /// listing would never end.
    pub fn cookie_after(&self, cookie: u64) -> Result<u64> {
        Some(self.number_at(1))
            .filter(|own| *own > cookie)
            .ok_or_else(|| damaged("a name's key does not parse"))
    }

    /// The name that follows `numbers` numbers.
    pub fn name_after(&self, numbers: usize) -> &[u8] {
        let rest = self
            .0
            .get(Self::prefix_bytes(numbers)..)
            .unwrap_or_default();
        rest.split(|byte| *byte == 0).next().unwrap_or_default()
    }

    /// Takes off the sequence number that ends a history key.
    pub fn pop_seq(&mut self) -> Seq {
        let seq = self
            .0
            .last_chunk()
            .map_or(0, |bytes| u64::from_be_bytes(*bytes));
        self.0.truncate(self.0.len().saturating_sub(8));
        Seq(seq)
    }

    /// The length of a key that ends after this many numbers.
    pub const fn prefix_bytes(numbers: usize) -> usize {
        HEAD_BYTES + 8 * numbers
    }
}

impl std::ops::Deref for RowKey {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}
