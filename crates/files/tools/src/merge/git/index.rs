//! Reading a repository's index: what is staged, and whether checking that out is harmless.

use std::io::{self, BufRead, BufReader, Read};

use annal_fs::Kind;
use annal_rows::{Database, Error, Result, Seen};

use super::layout;
use crate::merge::Merge;

/// A larger index counts as changed whenever its bytes are.
const MAX_INDEX_BYTES: u64 = 32 << 20;
const MAX_PATH_BYTES: u64 = 1 << 16;
const MAX_EXTENSIONS: usize = 32;
const MAX_TABLE_BYTES: u64 = 1 << 16;
/// An extension that says where the others begin.
const END_OF_ENTRIES: &[u8] = b"EOIE\0\0\0";
/// That is within this of the file's end.
const TAIL_BYTES: u64 = 128;

/// Without what it remembers of the file's times.
struct Entry {
    /// Its mode, object and flags.
    staged: Vec<u8>,
    path: Vec<u8>,
    /// Where it is in the file, unless its path needs the one before.
    start: Option<u64>,
}

struct Content<'a> {
    db: &'a Database,
    file: Seen<'a>,
    offset: u64,
    failure: Option<Error>,
}

impl Read for Content<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (view, side) = self.file;
        match self.db.read_at(view, side.ino, self.offset, out) {
            Ok(count) => {
                self.offset += count as u64;
                Ok(count)
            }
            Err(error) => {
                self.failure = Some(error);
                Err(io::ErrorKind::Other.into())
            }
        }
    }
}

impl Merge<'_> {
    /// Whether two files have the same content, or are a git index with the same staged content.
    /// `git status` alone rewrites that.
    pub(in crate::merge) fn means_the_same(&self, a: Seen, b: Seen) -> Result<bool> {
        if self.db.has_same_content(a, b)? {
            return Ok(true);
        }
        Ok(match self.staged_in(a)? {
            Some(a) => Some(a) == self.staged_in(b)?,
            None => false,
        })
    }

    /// `None` unless it is an index that has all its entries itself.
    fn staged_in(&self, file: Seen) -> Result<Option<Vec<u8>>> {
        if file.1.name.name != b"index" || file.1.inode.size > MAX_INDEX_BYTES {
            return Ok(None);
        }
        // SHA-1, or else SHA-256.
        for hash_bytes in [20, 32] {
            let mut staged = Vec::new();
            let next = self.read_index(file, hash_bytes, |entry| {
                staged.extend(entry.staged.iter().chain(&entry.path).chain(&[0]));
                staged.len() as u64 <= MAX_INDEX_BYTES
            })?;
            if let Some(next) = next {
                return Ok((next != *b"link").then_some(staged));
            }
        }
        Ok(None)
    }

    /// Whether it is an index, and all its paths are in the work tree.
    pub(super) fn is_harmless_index(&self, file: Seen, hash_bytes: usize) -> Result<bool> {
        let Some(blocks) = self.blocks_of(file, hash_bytes)? else {
            return Ok(false);
        };
        let has_table = !blocks.is_empty();
        let mut blocks = blocks.into_iter();
        let mut left_in_block = 0;
        let read = self.read_index(file, hash_bytes, |entry| {
            if has_table && left_in_block == 0 {
                match blocks.next() {
                    Some((start, count @ 1..)) if Some(start) == entry.start => {
                        left_in_block = count
                    }
                    _ => return false,
                }
            }
            left_in_block = left_in_block.saturating_sub(1);
            is_in_work_tree(&entry.path)
        })?;
        Ok(read.is_some() && left_in_block == 0 && blocks.next().is_none())
    }

    /// With threads, git finds the entries by a table, which must not lead to others. Returns the
    /// start and the count of each of its blocks, or `None` if git would not have written that.
    fn blocks_of(&self, (view, side): Seen, hash_bytes: usize) -> Result<Option<Vec<(u64, u64)>>> {
        let read = |offset, bytes: u64| -> Result<Vec<u8>> {
            let mut part = vec![0; bytes as usize];
            self.db
                .read_at(view, side.ino, offset, &mut part)
                .map(|_| part)
        };
        let number = |bytes: &[u8]| {
            bytes
                .first_chunk()
                .map_or(0, |four| u64::from(u32::from_be_bytes(*four)))
        };
        if side.inode.kind != Kind::File {
            return Ok(None);
        }
        let tail = read(side.inode.size.saturating_sub(TAIL_BYTES), TAIL_BYTES)?;
        let mut marks = tail
            .windows(12)
            .filter(|part| part.starts_with(END_OF_ENTRIES));
        let mut offset = match (marks.next(), marks.next()) {
            (None, _) => return Ok(Some(Vec::new())),
            (Some(mark), None) => number(&mark[8..]),
            _ => return Ok(None),
        };
        for _ in 0..MAX_EXTENSIONS {
            if offset + 8 + hash_bytes as u64 > side.inode.size {
                return Ok(Some(Vec::new()));
            }
            let header = read(offset, 8)?;
            let bytes = number(&header[4..]);
            if header.starts_with(b"IEOT") && (4..MAX_TABLE_BYTES).contains(&bytes) {
                // A version comes first.
                let table = read(offset + 12, bytes - 4)?;
                let blocks = table
                    .chunks_exact(8)
                    .map(|block| (number(block), number(&block[4..])));
                return Ok(Some(blocks.collect()));
            } else if header.starts_with(b"IEOT") || bytes > side.inode.size {
                break;
            }
            offset += 8 + bytes;
        }
        Ok(None)
    }

    /// Returns as [`read_entries`] does.
    fn read_index(
        &self,
        file: Seen,
        hash_bytes: usize,
        accept: impl FnMut(&Entry) -> bool,
    ) -> Result<Option<[u8; 4]>> {
        if file.1.inode.kind != Kind::File {
            return Ok(None);
        }
        let content = Content {
            db: self.db,
            file,
            offset: 0,
            failure: None,
        };
        let mut index = BufReader::with_capacity(1 << 18, content);
        let next = read_entries(&mut index, hash_bytes, accept);
        index.into_inner().failure.map_or(Ok(next), Err)
    }
}

/// A split index has empty paths, and a sparse one has some that end with a slash.
fn is_in_work_tree(path: &[u8]) -> bool {
    let is_plain = |name: &[u8]| {
        !matches!(name, b"" | b"." | b"..") && !name.eq_ignore_ascii_case(layout::FOLDER)
    };
    let trimmed = path.strip_suffix(b"/").unwrap_or(path);
    path.is_empty() || trimmed.split(|byte| *byte == b'/').all(is_plain)
}

fn next<const N: usize>(index: &mut impl Read) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    index.read_exact(&mut bytes).ok().map(|()| bytes)
}

/// Returns the four bytes after the entries, which name the first extension if there is one. `None`
/// unless it is an index as git writes them, and each entry is accepted.
fn read_entries(
    index: &mut BufReader<Content>,
    hash_bytes: usize,
    mut accept: impl FnMut(&Entry) -> bool,
) -> Option<[u8; 4]> {
    const STAT_BYTES: usize = 40;
    const MODE: std::ops::Range<usize> = 24..28;
    const IS_EXTENDED: u16 = 0x4000;
    const MAX_NAME_BYTES: u16 = 0xfff;
    let [b'D', b'I', b'R', b'C', 0, 0, 0, version @ 2..=4] = next(index)? else {
        return None;
    };
    let mut entry = Entry {
        staged: Vec::new(),
        path: Vec::new(),
        start: None,
    };
    for _ in 0..u32::from_be_bytes(next(index)?) {
        let Entry {
            staged,
            path,
            start,
        } = &mut entry;
        let position = index.get_ref().offset - index.buffer().len() as u64;
        staged.clear();
        staged.extend(&next::<STAT_BYTES>(index)?[MODE]);
        staged.resize(MODE.len() + hash_bytes + 2, 0);
        index.read_exact(&mut staged[MODE.len()..]).ok()?;
        let flags = u16::from_be_bytes(*staged.last_chunk()?);
        if flags & IS_EXTENDED != 0 {
            staged.extend(next::<2>(index)?);
        }
        // Version 4 says how much of the last path to drop, and has no padding.
        let dropped = if version == 4 {
            read_offset(index)?
        } else {
            path.len()
        };
        path.truncate(path.len().checked_sub(dropped)?);
        *start = path.is_empty().then_some(position);
        let room = MAX_PATH_BYTES - path.len() as u64;
        index.take(room).read_until(0, path).ok()?;
        path.pop().filter(|last| *last == 0)?;
        if path.len().min(MAX_NAME_BYTES.into()) != usize::from(flags & MAX_NAME_BYTES) {
            return None;
        }
        if version < 4 {
            let bytes = STAT_BYTES - MODE.len() + staged.len() + path.len() + 1;
            index
                .read_exact(&mut [0; 8][..bytes.next_multiple_of(8) - bytes])
                .ok()?;
        }
        accept(&entry).then_some(())?;
    }
    next(index)
}

/// Seven bits to a byte, the highest first, and each byte that is continued counts one more.
fn read_offset(index: &mut impl Read) -> Option<usize> {
    let mut value = 0;
    for _ in 0..3 {
        let [byte] = next(index)?;
        value += usize::from(byte & 0x7f);
        if byte < 0x80 {
            return Some(value);
        }
        value = (value + 1) << 7;
    }
    None
}
