//! The protocol between a client and a server: its messages, its frames and its TLS.
//!
//! `docs/protocol.md` specifies it. NFSv4 and 9P were rejected: neither lets a client make names
//! without waiting.

mod channel;
mod identity;
mod invitation;
mod locks;
mod messages;
mod tls;

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use channel::{Channel, ConnectError, Receiver, Sender};
pub use identity::{Identity, PublicKey};
pub use invitation::Invitation;
pub use locks::Locks;
pub use messages::*;

/// The versions that this program speaks.
pub const VERSIONS: (u16, u16) = (2, 2);

/// How long a server honours a client's leases after it last heard from it.
pub const LEASE_TERM: Duration = Duration::from_secs(10);
pub const HANDSHAKE_WITHIN: Duration = Duration::from_secs(10);

/// Of a cluster, that a client is told of.
pub const MAX_SERVERS: usize = 32;
pub const MAX_HELLO_BYTES: usize = 16 << 10;
pub const MAX_FRAME_TO_SERVER_BYTES: usize = 1 << 20;
pub const MAX_FRAME_TO_CLIENT_BYTES: usize = 32 << 20;
/// In one write, and in all the reads of one group.
pub const MAX_DATA_BYTES: usize = 512 << 10;
pub const MAX_GROUP_STEPS: usize = 1024;
pub const MAX_GROUPS_IN_FLIGHT: usize = 64;
pub const MAX_CHANGES_PER_FRAME: usize = 2048;
/// A larger folder is listed page by page.
pub const MAX_LISTED_ENTRIES: u64 = 8192;
/// For each session.
pub const MAX_OPEN_FILES: usize = 16_384;
pub const MAX_LOCKS: usize = 4096;

pub fn encode<T: Serialize>(message: &T) -> Vec<u8> {
    postcard::to_stdvec(message).expect("messages have a known length")
}

/// Bytes after the last known field are ignored, so that a later version can add some.
pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> Option<T> {
    postcard::from_bytes(frame).ok()
}
