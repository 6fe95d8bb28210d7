//! Telling whether a repository's staged content has changed, or only its index file.

use annal_fs::Kind;
use annal_rows::{Result, Seen};

use crate::merge::Merge;

/// A larger index counts as changed whenever its bytes are.
const MAX_INDEX_BYTES: u64 = 32 << 20;

impl Merge<'_> {
    /// Whether two files have the same content, or are a git index with the same staged content.
    /// `git status` alone rewrites that.
    pub(in crate::merge) fn means_the_same(&self, a: Seen, b: Seen) -> Result<bool> {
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
