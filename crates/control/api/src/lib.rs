//! Each command as one type, and the clients that carry them to a daemon or a server.
//!
//! A command's type declares its replies, who may use it, its paths and what the audit says of it,
//! with no default for any of them. The control socket, the network and the page all carry those
//! types. One enum with a `match` for each question was rejected: a forgotten arm fell to a
//! wildcard, and let the wrong caller in.

mod command;
pub mod commands;
mod failure;
pub mod identity;
mod message;
pub mod mounts;
pub mod patterns;
pub mod remote;
mod reply;
mod request;
pub mod socket;
pub mod source;
pub mod state;
pub mod stores;
pub mod text;

pub use command::{Audit, Command, Concern, Needs, Permission};
pub use commands::AnyCommand;
pub use failure::{Failure, Result};
pub use message::{Message, Notice, Outbox, Sink};
pub use reply::{Reply, Viewer};
pub use request::{
    DaemonInfo, DaemonReply, JobView, MountOrder, MountPoint, MountView, PinOrder, Request,
    Secrets, ServeOrder, Site, Spot, Viewpoint, WebOrder, path_bytes,
};

pub type Passphrase = annal_seal::Locked;

/// The variables that may hold a secret. No program that annal starts gets them.
pub const PASSPHRASE_VARIABLE: &str = "ANNAL_PASSPHRASE";
pub const NEW_PASSPHRASE_VARIABLE: &str = "ANNAL_NEW_PASSPHRASE";
pub const ETCD_PASSWORD_VARIABLE: &str = "ANNAL_ETCD_PASSWORD";

pub fn this_user() -> annal_fs::Caller {
    let uid = rustix::process::getuid().as_raw();
    let gid = rustix::process::getgid().as_raw();
    annal_fs::Caller::process(uid, gid, std::process::id())
}
