//! Which server holds which volume, agreed through etcd.
//!
//! etcd holds a [`Map`]. Every server works out the same [`plan`] from it, and makes only the
//! changes that concern itself, each on condition that what it saw still stands. An elected
//! coordinator was rejected: it is one more thing to fail over before a volume can. Nothing here
//! keeps data safe. etcd says who should write, and a volume's fence decides who can.

mod etcd;
mod map;
mod member;
mod placement;

pub use etcd::{Access, Etcd};
pub use map::{Holder, Map, Node, Stored, Volume};
pub use member::{Member, Tenure};
pub use placement::{Place, plan};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("etcd does not answer: {0}")]
    Unreachable(String),
    #[error("etcd refuses: {0}")]
    Refused(String),
    #[error("etcd refuses: its database is out of space")]
    Full,
    #[error("etcd's JSON gateway is off, or this is not etcd 3.4 or later: {0}")]
    NoGateway(String),
    #[error("etcd's key {0:?} is not as annal writes it")]
    Malformed(String),
    #[error("a server named {0} is running")]
    NameTaken(String),
    #[error("this server's identity is not that of the server {0}")]
    OtherIdentity(String),
}

pub type Result<T> = std::result::Result<T, Error>;
