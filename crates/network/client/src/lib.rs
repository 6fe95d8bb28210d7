//! A served volume as a file system.
//!
//! A call is answered from the cache if leases cover it. A change is made in the cache, under an
//! exclusive lease, and queued. Asking the server at each open and close, as NFS does, was
//! rejected: at 50 ms it is the whole cost.
//!
//! Only `address` and `dial` touch a socket, so a simulation can drive it.

mod address;
mod blocks;
mod cache;
mod calls;
mod connection;
mod contended;
mod options;
mod patterns;
mod receiving;
mod remote;
mod returning;
mod shortcuts;
mod views;

mod content;
mod dial;
mod disk;
mod files;
mod journal;
mod link;
mod locks;
mod names;
mod parked;
mod past;
mod prefetch;
mod queue;
mod reading;
mod recalls;
mod state;
mod turns;

pub use address::Address;
pub use dial::Line;
pub use disk::DiskCache;
pub use journal::Journal;
pub use options::Options;
pub use remote::{Remote, Report};
