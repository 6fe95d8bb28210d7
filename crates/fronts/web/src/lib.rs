//! A file system over HTTP: the history browser, WebDAV, metrics and a health route.
//!
//! hyper speaks HTTP, and each request is then answered on a thread that may block, as the file
//! system does. The `dav-server` crate was rejected: it sends zeros for the end of a file that has
//! shrunk, shows a folder that it cannot list as empty, and lets a `MOVE` onto a parent delete its
//! own source.

mod browse;
mod dav;
mod fragment;
mod guard;
mod http;
mod message;
mod page;
mod reading;
mod routes;
mod tls;

use std::sync::Arc;

use annal_gate::Tree;

pub use http::{Options, Running, start};
pub use message::{Parameters, Problem, encode_path};
pub use reading::read_as;
pub use tls::Tls;

/// Takes each part of an answer, and returns whether more is wanted.
pub type Sink<'a> = &'a mut dyn FnMut(Vec<u8>) -> bool;

/// Whoever has the volumes.
pub trait Host: Send + Sync {
    /// It is asked for each request, so that a token stops working at once.
    fn admit(&self, token: &str) -> Result<Arc<dyn Door>, Problem>;

    /// One word for anyone who asks, and whether everything can be read and written.
    fn health(&self) -> (String, bool);
}

/// How much there is to ask about. Each refusal is in the audit, so the page asks for no more.
#[derive(Clone, Copy, Debug)]
pub enum Reach {
    /// A token for a folder, or one without all of the past.
    Folder,
    /// A token for the whole volume, its past and its branches.
    Volume,
    /// A user's own page.
    User,
}

/// What a token opens.
pub trait Door: Send + Sync {
    fn volume(&self) -> &str;

    /// Who comes in by it.
    fn user(&self) -> String;

    fn tree(&self) -> Tree;

    /// A path for its root that is the same for every door to that folder, and below that of a door
    /// above.
    fn place(&self) -> Vec<u8>;

    fn is_read_only(&self) -> bool;

    fn reach(&self) -> Reach;

    /// Only a served volume has tokens, and a link cannot make another.
    fn may_share(&self) -> bool;

    /// What the file system interface cannot tell. `tar` and `metrics` are answered in their own
    /// formats, and the other questions with lines of JSON. Only those that start with `do/` change anything.
    fn answer(&self, question: &str, parameters: &Parameters, sink: Sink) -> Result<(), Problem>;
}
