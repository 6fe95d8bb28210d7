//! The conflicts that people have yet to look at.

use annal_env::WallNanos;
use annal_fs::{Caller, Errno};
use annal_rows::acl::READ;
use annal_rows::{Database, MAIN, Result, WEEK, unless};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConflictInfo {
    pub path: Vec<u8>,
    /// Whose changes came later.
    pub user: u32,
    pub time: WallNanos,
    pub reason: String,
    /// Whether the path is a copy of their side.
    pub is_copy: bool,
}

/// Those that the caller may read, oldest first. A copy counts until it is renamed or deleted, and any
/// other conflict for a week.
pub fn standing_conflicts(db: &Database, caller: &Caller) -> Result<Vec<ConflictInfo>> {
    const MARK: &[u8] = b".conflict-";
    let conflicts = db.catalog().replication.conflicts.clone();
    if conflicts.is_empty() {
        return Ok(Vec::new());
    }
    let (view, _held) = db.freeze(&db.present_of(MAIN))?;
    let mut standing = Vec::new();
    for conflict in conflicts {
        let Some(inode) = view.linked_inode(conflict.ino)? else {
            continue;
        };
        let stands = match conflict.is_copy {
            true => inode.home.name.windows(MARK.len()).any(|part| part == MARK),
            false => db.env().wall().saturating_sub(conflict.time) < WEEK,
        };
        if stands
            && unless(
                Errno::ACCESS,
                view.require_reach(caller, conflict.ino, READ),
            )?
            .is_some()
        {
            standing.push(ConflictInfo {
                path: view.path_of(conflict.ino)?,
                user: conflict.user,
                time: conflict.time,
                reason: conflict.reason,
                is_copy: conflict.is_copy,
            });
        }
    }
    Ok(standing)
}
