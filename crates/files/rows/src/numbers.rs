//! A type for each kind of number, so that one cannot be taken for another.

use std::fmt;
use std::ops::{Add, Sub};

use annal_fs::NodeId;
use serde::{Deserialize, Serialize};

/// A sequence number. It orders transactions, and names the moment just after one. The first is 1.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Seq(pub u64);

/// An inode number. It is never reused.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Ino(pub u64);

/// A branch's number. It is never reused, and is higher than its parent's.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct BranchId(pub u32);

pub const ROOT: Ino = Ino(1);
pub const MAIN: BranchId = BranchId(0);
/// The moment that sees the present.
pub const NOW: Seq = Seq(u64::MAX);
/// Node numbers of the past are made of a window and an inode number of this many bits.
pub const INO_BITS: u32 = NodeId::INODE_BITS;

impl Seq {
    /// Before the first transaction.
    pub const ZERO: Self = Self(0);
    /// Stands for a small transaction's own number until it is published.
    pub(crate) const PENDING: Self = Self(u64::MAX - 1);

    pub fn saturating_add(self, count: u64) -> Self {
        Self(self.0.saturating_add(count))
    }

    pub fn saturating_sub(self, count: u64) -> Self {
        Self(self.0.saturating_sub(count))
    }
}

impl Add<u64> for Seq {
    type Output = Self;

    fn add(self, count: u64) -> Self {
        Self(self.0 + count)
    }
}

impl Sub<u64> for Seq {
    type Output = Self;

    fn sub(self, count: u64) -> Self {
        Self(self.0 - count)
    }
}

impl fmt::Display for Seq {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl Ino {
    /// No inode has it.
    pub const NONE: Self = Self(0);

    /// Its node in the present.
    pub fn node(self) -> NodeId {
        NodeId(self.0)
    }
}

impl From<Seq> for u64 {
    fn from(seq: Seq) -> Self {
        seq.0
    }
}

impl From<Ino> for u64 {
    fn from(ino: Ino) -> Self {
        ino.0
    }
}

impl From<BranchId> for u64 {
    fn from(branch: BranchId) -> Self {
        branch.0.into()
    }
}
