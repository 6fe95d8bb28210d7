//! A served volume with pinned folders, which work with no server.
//!
//! A pinned folder is always read and written in a replica on this machine, whether or not the server
//! is there. Switching to it only when cut off was rejected: that path would be the one that is never
//! tried, and a link that has gone silent cannot be told from a slow one.

mod barrier;
mod channel;
mod files;
mod hosting;
mod pins;
mod routing;
mod syncing;

pub use hosting::host;
pub use pins::{Keeper, Opened, PinInfo, Pins, PinsReport};
