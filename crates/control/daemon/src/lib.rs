//! Opening volumes, mounting and serving them, and answering commands.
//!
//! Every command takes one way in, [`answer`], whether it comes from the control socket, from
//! another machine, from the page, or from the program itself with nothing mounted. That checks it,
//! runs its handler and audits it. Checks in each handler were rejected: one that is forgotten
//! cannot be seen.

mod answering;
mod context;
pub mod gateways;
mod handlers;
mod health;
mod jobs;
mod permission;
pub mod process;
mod replies;
mod session;
mod visitors;

pub use answering::{Handle, answer};
pub use context::Context;
pub use health::run_health_command;
pub use jobs::clear_dead_mounts;
pub use replies::Replies;
pub use session::{OpenOptions, Plan, Session};
