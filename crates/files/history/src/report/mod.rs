//! What `log` and `diff` tell. No kernel stands in front of these, so they check access themselves.

mod changes;
mod deleted;
mod diff;
mod versions;

pub use changes::{Action, FolderChange, WatchedFolder};
pub use diff::{MAX_TEXT_BYTES, Patch};
pub use versions::VersionInfo;
