//! What a call carries when its caller is on another machine, and locks that hold between machines.

use serde::{Deserialize, Serialize};

use crate::{NodeId, Time};

/// Some of `r`, `w`, `x` and `o`. The first three have the bits that they have in a mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights(pub u8);

impl Rights {
    pub const NONE: Self = Self(0);
    pub const READ: Self = Self(4);
    pub const WRITE: Self = Self(2);
    pub const PASS: Self = Self(1);
    pub const OWN: Self = Self(8);
    pub const ALL: Self = Self(15);
    const LETTERS: [(char, Self); 4] = [
        ('r', Self::READ),
        ('w', Self::WRITE),
        ('x', Self::PASS),
        ('o', Self::OWN),
    ];

    pub fn has(self, wanted: Self) -> bool {
        self & wanted == wanted
    }
}

impl std::ops::BitAnd for Rights {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl std::ops::BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl std::fmt::Display for Rights {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let held = Self::LETTERS.iter().filter(|(_, right)| self.has(*right));
        let letters: String = held.map(|(letter, _)| letter).collect();
        out.pad(if letters.is_empty() { "none" } else { &letters })
    }
}

impl std::str::FromStr for Rights {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let add = |sum: Self, typed: char| match Self::LETTERS
            .iter()
            .find(|(letter, _)| *letter == typed)
        {
            Some((_, right)) => Some(sum | *right),
            None => (typed == '-').then_some(sum),
        };
        match text.trim().to_lowercase().as_str() {
            "none" => Some(Self::NONE),
            "" => None,
            letters => letters.chars().try_fold(Self::NONE, add),
        }
        .ok_or("write some of r, w, x and o, or `none`")
    }
}

/// Someone whom a volume's access rules bind: a user who is no admin, a stranger, or the holder of
/// a token.
#[derive(Clone, Debug)]
pub struct Guest {
    /// Whose rules count. A stranger has none.
    pub user: Option<u32>,
    /// That user's groups, each with how many memberships away it is.
    pub groups: Vec<(u32, u32)>,
    /// For a token, the author of what is changed with it.
    pub share: Option<u32>,
    /// For a token that an admin issued.
    pub ignores_rules: bool,
    pub most: Rights,
    /// Nothing outside this can be reached.
    pub root: NodeId,
    /// Nor while the root is outside this, which for a link is the root of the token that made it.
    pub bound: NodeId,
    /// If set, nothing on another branch can be.
    pub branch: Option<u32>,
    pub sees_past: bool,
    /// The number of the first moment that can be reached.
    pub past_starts: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct WriteBehind {
    /// These two are stored with the change, so that it is never made twice.
    pub session: u128,
    pub number: Option<u64>,
    /// What the client has shown as the time of the change.
    pub time: Time,
    /// Who is named in the history.
    pub author: u32,
    /// The number that the client has given to a new node.
    pub node: Option<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockKind {
    Shared,
    Exclusive,
    Unlocked,
}

/// An advisory lock on the bytes from `first` to `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub owner: u64,
    /// The same for one owner on every file, so that a deadlock can be followed from file to file.
    pub process: u64,
    /// Locks of `flock` and of `fcntl` know nothing of each other.
    pub is_flock: bool,
    pub first: u64,
    pub last: u64,
    pub kind: LockKind,
    pub pid: u32,
}
