//! Retention, collection, forgetting and checking: the passes that go over every row. And the
//! alarm, which pauses them.
//!
//! They run beside writers, in short steps, and each stage deletes only once its scan has ended
//! without an error. Counting references was rejected: every write would pay for it, and one wrong
//! count loses data.

mod alarm;
mod check;
mod collect;
mod forget;
mod tally;
mod usage;
mod visited;

pub use alarm::{RuinedFile, Watchman, ruined_files};
pub use check::{Damage, Report, Sample, check};
pub use collect::{Collected, Collector, Forecast, aging_time, forecast, retention_pause};
pub use forget::{Depth, Forgotten, Remnant, estimate_forgetting};
pub use usage::{Holder, Space, SpaceUse, space_use};
