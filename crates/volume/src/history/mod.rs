//! What a name meant when.

mod lineage;
mod moment;
mod resolve;
mod timeline;

pub(crate) use lineage::{Lineage, LineageCache, Tracer, Version};
pub use moment::parse_span;
pub(crate) use moment::{MOMENT_FORMS, Step, parse_steps};
pub(crate) use resolve::{Item, Question, Target};
