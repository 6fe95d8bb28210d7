//! A database and its journal, which make sense only together.

use annal_fs::{Errno, Kind};
use annal_history::Delta;
use annal_rows::{Name, Result, Side, View, unless};

use super::{Merge, Prefer};

/// SQLite's, which others have taken over.
pub const JOURNAL_ENDINGS: [&[u8]; 2] = [b"-wal", b"-journal"];
/// It only describes the WAL.
const SHARED_MEMORY_ENDING: &[u8] = b"-shm";

/// The name of the database that a file would belong to, or else its own.
pub fn stem_of(name: &[u8]) -> &[u8] {
    let mut endings = JOURNAL_ENDINGS.iter().chain([&SHARED_MEMORY_ENDING]);
    let stem = endings.find_map(|ending| name.strip_suffix(*ending));
    stem.unwrap_or(name)
}

impl Merge<'_> {
    /// Whether a file goes with another of which the target would keep its own changes.
    pub(super) fn would_split_a_database(&self, delta: &Delta) -> Result<bool> {
        let own = &delta.sides().next().expect("it has a side").name;
        if delta.is_folder() {
            return Ok(false);
        }
        let stem = stem_of(&own.name);
        for ending in [&b""[..]].into_iter().chain(JOURNAL_ENDINGS) {
            let name = Name::new(own.folder, &[stem, ending].concat());
            if name == *own || !self.differ([&self.base, &self.ours], &name)? {
                continue;
            }
            let gives_way = self.prefer == Some(Prefer::Theirs)
                && self.differ([&self.base, &self.theirs], &name)?;
            if !gives_way && self.differ([&self.ours, &self.theirs], &name)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// An empty journal is as good as none.
    fn differ(&self, [a, b]: [&View; 2], name: &Name) -> Result<bool> {
        let find = |view| -> Result<_> {
            let found = unless(Errno::NODATA, Side::find(view, name))?.flatten();
            Ok(found.filter(|side| side.inode.kind == Kind::File && side.inode.size > 0))
        };
        Ok(match (find(a)?, find(b)?) {
            (Some(old), Some(new)) => !self.db.has_same_content((a, &old), (b, &new))?,
            (old, new) => old.is_some() || new.is_some(),
        })
    }
}
