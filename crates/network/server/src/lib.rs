//! Serves volumes to clients, under leases and access rules.
//!
//! A client changes only what it holds an exclusive lease on, and a lease passes on only once those
//! changes are durable. So what a crash loses is still with the clients, and the order in which
//! they send it again does not matter. A cache of replies was rejected: with that rule, one number
//! for each session makes each change happen once.
//!
//! Apart from `listener`, nothing here touches a socket or waits for another client, so a
//! simulation can drive it.

mod changes;
mod deadlocks;
mod facts;
mod fair;
mod groups;
mod leases;
mod listener;
mod outbox;
mod recent;
mod served;
mod session;
mod tenancy;
mod visitor;
mod work;

pub use listener::{Commands, Directory, Listener};
pub use served::{Pause, Served};
pub use session::Connection;
pub use tenancy::Tenancy;
pub use visitor::{Claim, Visitor};
