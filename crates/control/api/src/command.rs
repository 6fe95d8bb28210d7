//! What every command must say of itself.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{AnyCommand, Reply};

/// Something to ask of a volume. It works the same whether that is mounted, served or neither.
pub trait Command: Serialize + DeserializeOwned + Into<AnyCommand> {
    /// What it tells, any number of times.
    type Reply: Reply;

    /// As a user types it, for the audit.
    fn name(&self) -> &'static str;

    /// What passes is still subject to the rights on each path.
    fn permission(&self) -> Permission<'_>;

    /// Every path in it. They start at the volume's root, or for the holder of a token, at what
    /// that shares.
    fn paths(&mut self) -> Vec<&mut Vec<u8>>;

    fn needs(&self) -> Needs;

    fn audit(&self) -> Audit;
}

/// Who may use a command, beside an admin. On this machine that is root and whoever opened the
/// volume.
#[derive(Clone, Copy)]
pub enum Permission<'a> {
    /// Whoever has been let in.
    Anyone,
    /// The same, unless they came with a token that does not open the past.
    AnyoneWithPast,
    /// A user of the volume or of a mount, and no stranger or token.
    AnyUser,
    /// Whoever sees the whole volume: a user of a mount, a user who may enter the root, or a token
    /// for all of it.
    WholeVolume,
    /// A user of the served volume.
    Member,
    /// The same, if they may enter the root.
    MemberAtRoot,
    /// A user of the served volume, or the holder of a token.
    MemberOrToken,
    /// The user of the served volume with this name.
    MemberNamed(&'a str),
    /// Whoever's job made this branch, or whoever's unsent changes it has.
    OwnerOfBranch(&'a str),
    AdminOnly,
}

#[derive(Clone, Copy)]
pub struct Needs {
    /// Whether a volume that is not open must be opened for writing.
    pub writes: bool,
    pub concern: Concern,
}

/// What a command looks at, and so what must have reached the volume before it begins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Concern {
    /// Only the stores and keys.
    Stores,
    /// Names, versions and settings, which takes the changes that clients have queued.
    Names,
    /// What files hold now, which also takes the pages that were written through a mapping.
    Content,
}

impl Needs {
    pub fn to_read(concern: Concern) -> Self {
        Self {
            writes: false,
            concern,
        }
    }

    pub fn to_write(concern: Concern) -> Self {
        Self {
            writes: true,
            concern,
        }
    }
}

/// What the audit says of a command. A `detail` must hold no path in the volume, so that there is
/// none to forget.
pub enum Audit {
    /// It changes nothing.
    Never,
    /// The volume itself records the change, once it has been made.
    IfItFails,
    /// `about` is a path, of which only the inode is recorded.
    Always {
        detail: String,
        about: Option<Vec<u8>>,
    },
    /// For what shortens history. That is in the stores before the command returns, and so must its
    /// record be.
    Durably {
        detail: String,
        about: Option<Vec<u8>>,
    },
}

impl Audit {
    pub fn always(detail: impl Into<String>) -> Self {
        Self::Always {
            detail: detail.into(),
            about: None,
        }
    }

    pub fn durably(detail: impl Into<String>) -> Self {
        Self::Durably {
            detail: detail.into(),
            about: None,
        }
    }
}
