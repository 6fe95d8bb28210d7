//! Files that make sense only together: a git repository, and a database with its journal.

use annal_fs::{Errno, Kind};
use annal_history::{Comparison, Delta, Dirty};
use annal_rows::{Name, Result, Seen, Side, View, path, unless};

use super::{Merge, Prefer};

/// SQLite's, which others have taken over.
const JOURNAL_ENDINGS: [&[u8]; 2] = [b"-wal", b"-journal"];
/// It only describes the WAL.
const SHARED_MEMORY_ENDING: &[u8] = b"-shm";
/// A larger index counts as changed whenever its bytes are.
const MAX_INDEX_BYTES: u64 = 32 << 20;

impl Merge<'_> {
    /// Whether both sides have changed a repository's refs, `HEAD` or staged content. An undo takes
    /// back all of its changes in one or none.
    pub(super) fn have_both_used(&self, delta: &Delta) -> Result<bool> {
        let Some(old) = &delta.old else {
            return Ok(false);
        };
        let now = self.ours.linked_inode(old.ino)?.map(|inode| Side {
            name: inode.home.clone(),
            ino: old.ino,
            inode,
        });
        Ok(self.has_used(&self.ours, old, now)?
            && self.has_used(&self.theirs, old, delta.new.clone())?)
    }

    fn has_used(&self, view: &View, old: &Side, new: Option<Side>) -> Result<bool> {
        if new.is_none() {
            return Ok(true);
        }
        let db = &**self.db;
        let comparison = Comparison {
            db,
            old: &self.base,
            new: view,
            dirty: Dirty::between(db, &self.base, view, old.ino)?,
            roots: None,
        };
        let mut differs = false;
        comparison.walk(b"", Some(old.clone()), new, &mut |inside: &Delta| {
            if differs || matches!(&inside.path[..], b"/objects" | b"/logs") {
                return Ok(false);
            }
            if !inside.is_folder() && is_state_of_repository(&inside.path) {
                differs = match (&inside.old, &inside.new) {
                    (Some(old), Some(new)) => {
                        !self.means_the_same((&self.base, old), (view, new))?
                    }
                    _ => true,
                };
            }
            Ok(true)
        })?;
        Ok(differs)
    }

    pub(super) fn only_refreshes_an_index(&self, delta: &Delta) -> Result<bool> {
        match (&delta.old, &delta.new) {
            (Some(old), Some(new)) if delta.path.ends_with(b"/.git/index") => {
                self.means_the_same((&self.base, old), (&self.theirs, new))
            }
            _ => Ok(false),
        }
    }

    /// Objects are only ever added, unless the whole repository goes. No commit is then lost.
    pub(super) fn would_drop_an_object(&self, delta: &Delta) -> Result<bool> {
        const OBJECTS: &[u8] = b"/.git/objects/";
        let found = delta
            .path
            .windows(OBJECTS.len())
            .position(|part| part == OBJECTS);
        let Some(start) = found.filter(|_| delta.new.is_none()) else {
            return Ok(false);
        };
        let folder = self.theirs.walk(&delta.path[..start + OBJECTS.len()]);
        Ok(unless(Errno::NODATA, folder)?.flatten().is_some())
    }

    /// Whether two files have the same content, or are a git index with the same staged content.
    /// `git status` alone rewrites that.
    pub(super) fn means_the_same(&self, a: Seen, b: Seen) -> Result<bool> {
        if self.db.has_same_content(a, b)? {
            return Ok(true);
        }
        let staged = |(view, side): Seen| -> Result<_> {
            let inode = &side.inode;
            if side.name.name != b"index"
                || inode.kind != Kind::File
                || inode.size > MAX_INDEX_BYTES
            {
                return Ok(None);
            }
            let mut index = vec![0; inode.size as usize];
            self.db.read_at(view, side.ino, 0, &mut index)?;
            // SHA-1, or else SHA-256.
            Ok(staged_in(&index, 20).or_else(|| staged_in(&index, 32)))
        };
        Ok(match staged(a)? {
            Some(a) => Some(a) == staged(b)?,
            None => false,
        })
    }

    /// Whether a file goes with another of which the target would keep its own changes.
    pub(super) fn would_split_a_database(&self, delta: &Delta) -> Result<bool> {
        let own = &delta.sides().next().expect("it has a side").name;
        if delta.is_folder() {
            return Ok(false);
        }
        let mut endings = JOURNAL_ENDINGS.iter().chain([&SHARED_MEMORY_ENDING]);
        let stem = endings.find_map(|ending| own.name.strip_suffix(*ending));
        let stem = stem.unwrap_or(&own.name);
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

/// The path starts at `.git`, or is empty for a `.git` that is a file. Worktrees and submodules have
/// theirs further down.
fn is_state_of_repository(path: &[u8]) -> bool {
    let last = path::names(path).last();
    matches!(last, None | Some(b"HEAD" | b"index" | b"packed-refs"))
        || path::names(path).any(|name| matches!(name, b"refs" | b"reftable"))
}

/// Each entry's mode, object, flags and path, without what it remembers of the file's times. `None`
/// unless it is an index of version 2 or 3 that has all its entries itself.
fn staged_in(index: &[u8], hash_bytes: usize) -> Option<Vec<u8>> {
    const MODE: std::ops::Range<usize> = 24..28;
    const HASH_START: usize = 40;
    const IS_EXTENDED: u16 = 0x4000;
    const MAX_NAME_BYTES: u16 = 0xfff;
    let ([b'D', b'I', b'R', b'C', 0, 0, 0, 2 | 3], rest) = index.split_first_chunk()? else {
        return None;
    };
    let (count, mut rest) = rest.split_first_chunk()?;
    let mut staged = Vec::new();
    for _ in 0..u32::from_be_bytes(*count) {
        let flags = u16::from_be_bytes(*rest.get(HASH_START + hash_bytes..)?.first_chunk()?);
        let name_start = HASH_START + hash_bytes + if flags & IS_EXTENDED == 0 { 2 } else { 4 };
        let name_bytes = rest.get(name_start..)?.iter().position(|byte| *byte == 0)?;
        if name_bytes.min(MAX_NAME_BYTES.into()) != usize::from(flags & MAX_NAME_BYTES) {
            return None;
        }
        let entry = rest.split_off(..(name_start + name_bytes + 1).next_multiple_of(8))?;
        staged.extend_from_slice(&entry[MODE]);
        staged.extend_from_slice(&entry[HASH_START..]);
    }
    (!rest.starts_with(b"link")).then_some(staged)
}
