//! Retention, collection, forgetting and checking: the passes that go over every row.
//!
//! They run beside writers, in short steps, and each stage deletes only once its scan has ended
//! without an error. Counting references was rejected: every write would pay for it, and one wrong
//! count loses data.

mod check;
mod collect;
mod forget;
mod usage;
mod visited;

pub use check::{Damage, Report, check};
pub use collect::{Collected, Collector, estimate_collection, retention_pause};
pub use forget::{Forgotten, Remnant};
pub use usage::{Space, SpaceUse, space_use};
