//! What commands do with whole trees, by path. No kernel stands in front of these, so they check access themselves.

mod changes;
mod deleted;
mod diff;
mod export;
mod graft;
mod import;
mod merge;
mod naming;
mod notes;
mod restore;
mod space;
mod subject;
mod versions;

pub(crate) use changes::Followed;
pub use changes::{Action, FolderChange};
pub use diff::Patch;
pub use export::{Exported, FileData};
pub use merge::Prefer;
pub(crate) use notes::tell;
pub use notes::{Difference, Excludes, Note, Notes, Outcome, Selection};
pub(crate) use subject::Subject;
pub use versions::VersionInfo;
