//! What a name meant when.

mod cache;
mod lineage;
mod moment;
mod removal;
mod resolve;
mod timeline;

pub(crate) use cache::LineageCache;
pub(crate) use lineage::{Lineage, Tracer, Version};
pub use moment::parse_span;
pub(crate) use moment::{MOMENT_FORMS, Step, parse_steps};
pub(crate) use resolve::{Item, Question, Target};
