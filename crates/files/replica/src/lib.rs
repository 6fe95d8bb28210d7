//! A copy of some folders in another volume, which can be changed on its own.
//!
//! A *replica* has the same inode numbers as its server. It *pushes* its history in steps, each of
//! which the server builds on a hidden branch and merges. It *pulls* the difference between what it
//! last pushed and the server's present, and takes that only while it has nothing unsent. So every
//! merge is the server's, under the rights that the user has by then.
//!
//! A journal of calls to be replayed was rejected: a volume already has the sealing, the crash safety
//! and the versions, and a call means little once another has changed the same file.
//!
//! Nothing here touches a socket, so a simulation can drive it.

mod conflicts;
mod differ;
mod download;
mod host;
mod messages;
mod pieces;
mod replica;
mod sight;
mod steps;
mod upload;

pub use annal_rows::{Name, Seq};
pub use conflicts::{ConflictInfo, standing_conflicts};
pub use host::Host;
pub use messages::{Access, Edit, Node, Pull, Reply, Request, Source};
pub use replica::{Link, Pulled, Replica, Switch, Unsent};
