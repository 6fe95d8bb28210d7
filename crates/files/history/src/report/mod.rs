//! What `log` and `diff` tell. No kernel stands in front of these, so they check access themselves.

mod actions;
mod blame;
mod changes;
mod deleted;
mod diff;
mod versions;

pub use actions::{ActionInfo, ActionQuery, Effect};
pub use blame::BlamedLine;
pub use changes::{ChangeKind, FolderChange, WatchedFolder};
pub use diff::{DiffOrder, MAX_TEXT_BYTES, Patch, difference, patch};
pub use versions::VersionInfo;
