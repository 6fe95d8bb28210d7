//! The map of a file with holes, in GNU's own format, in its three pax forms, and in star's.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};
use std::ops::Range;

use tar::Header;

use crate::header::{self, bad_number};
use crate::pax::{self, Records};
use crate::{BLOCK_BYTES, fill, malformed, padding};

pub(crate) const MAX_REGIONS: usize = 1 << 22;
/// An offset and a length.
const ENTRY_BYTES: usize = 24;
/// In each block that continues a header's map. The byte after them says whether another block
/// follows.
const MORE_ENTRIES: Range<usize> = 0..21 * ENTRY_BYTES;

/// Where a header has its part of the map.
struct Layout {
    entries: Range<usize>,
    goes_on: usize,
    file_size: Range<usize>,
}

const GNU: Layout = Layout {
    entries: 386..482,
    goes_on: 482,
    file_size: 483..495,
};
const STAR: Layout = Layout {
    entries: 356..452,
    goes_on: 355,
    file_size: 452..464,
};

/// Where the bytes of a member belong in its file.
#[derive(Default)]
pub(crate) struct Map {
    pub file_size: u64,
    pub regions: VecDeque<Range<u64>>,
    /// Whether each region starts at a block of the tar.
    pub is_padded: bool,
}

fn bad_map() -> io::Error {
    malformed("a sparse file's map does not parse, or is too long")
}

impl Map {
    /// `stored` is the member's size in the tar. If the map is part of that, it is taken off.
    pub fn read(
        input: &mut dyn BufRead,
        header: &Header,
        records: &Records,
        stored: &mut u64,
    ) -> io::Result<Self> {
        let mut map = Self::default();
        let recorded_size =
            pax::find(records, "GNU.sparse.realsize").or(pax::find(records, "GNU.sparse.size"));
        if let Some(digits) = recorded_size {
            map.file_size = pax::number(digits).ok_or_else(bad_number)?;
            match pax::find(records, "GNU.sparse.major") {
                None | Some(b"0") => map.read_records(records)?,
                Some(b"1") => {
                    *stored = stored
                        .checked_sub(map.read_lines(input)?)
                        .ok_or_else(bad_map)?
                }
                Some(_) => return Err(malformed("a sparse file is in an unknown format")),
            }
        } else if header.as_old().linkflag == *b"S" {
            map.read_blocks(input, header)?;
        } else {
            map.file_size = *stored;
            map.add(0, *stored)?;
        }
        // The programs differ if a region is not made of whole blocks: GNU tar pads it, and the
        // others do not.
        let lengths = || {
            map.regions
                .iter()
                .map(|region| u128::from(region.end - region.start))
        };
        let blocks = |bytes: u128| bytes.div_ceil(BLOCK_BYTES as u128);
        let needed: u128 = lengths().sum();
        if needed > u128::from(*stored) {
            return Err(malformed("a sparse file has less data than its map says"));
        }
        map.is_padded = needed != u128::from(*stored)
            && lengths().map(blocks).sum::<u128>() == blocks((*stored).into());
        Ok(map)
    }

    fn add(&mut self, start: u64, bytes: u64) -> io::Result<()> {
        if bytes > 0 {
            self.regions
                .push_back(start..start.checked_add(bytes).ok_or_else(bad_map)?);
        }
        if self.regions.len() > MAX_REGIONS {
            Err(bad_map())
        } else {
            Ok(())
        }
    }

    /// Versions 0.0 and 0.1.
    fn read_records(&mut self, records: &Records) -> io::Result<()> {
        let mut numbers = Vec::new();
        for (key, value) in records {
            if matches!(
                &key[..],
                b"GNU.sparse.map" | b"GNU.sparse.offset" | b"GNU.sparse.numbytes"
            ) {
                for digits in value.split(|byte| *byte == b',') {
                    numbers.push(pax::number(digits).ok_or_else(bad_map)?);
                }
            }
        }
        let (pairs, []) = numbers.as_chunks() else {
            return Err(bad_map());
        };
        for [start, bytes] in pairs.iter() {
            self.add(*start, *bytes)?;
        }
        Ok(())
    }

    /// Version 1.0 has a count and then the numbers, each on a line, before the data. Returns the
    /// bytes that they took.
    fn read_lines(&mut self, input: &mut dyn BufRead) -> io::Result<u64> {
        const LONGEST_LINE: u64 = 21;
        let mut used = 0;
        let mut next_number = || {
            let mut line = Vec::new();
            used += (&mut *input)
                .take(LONGEST_LINE)
                .read_until(b'\n', &mut line)? as u64;
            line.strip_suffix(b"\n")
                .and_then(pax::number)
                .ok_or_else(bad_map)
        };
        let count = next_number()?;
        // The last entry may be an empty one that marks the end of the file.
        if count > MAX_REGIONS as u64 + 1 {
            return Err(bad_map());
        }
        for _ in 0..count {
            self.add(next_number()?, next_number()?)?;
        }
        fill(input, &mut vec![0; padding(used)])?;
        Ok(used + padding(used) as u64)
    }

    fn read_blocks(&mut self, input: &mut dyn BufRead, header: &Header) -> io::Result<()> {
        let mut block = *header.as_bytes();
        let is_star = header::is_posix(header);
        let layout = if is_star { STAR } else { GNU };
        self.file_size = header::number(&block[layout.file_size])?;
        // Later versions of star have the whole map in the following blocks.
        let starts_later = is_star && block[layout.entries.start + 10] == 0;
        if !starts_later {
            self.add_entries(&block[layout.entries])?;
        }
        let mut goes_on = starts_later || block[layout.goes_on] != 0;
        while goes_on {
            fill(input, &mut block)?;
            self.add_entries(&block[MORE_ENTRIES])?;
            goes_on = block[MORE_ENTRIES.end] != 0;
        }
        Ok(())
    }

    fn add_entries(&mut self, entries: &[u8]) -> io::Result<()> {
        for entry in entries.chunks(ENTRY_BYTES) {
            let (start, bytes) = entry.split_at(ENTRY_BYTES / 2);
            self.add(header::number(start)?, header::number(bytes)?)?;
        }
        Ok(())
    }
}

/// Widens regions to whole blocks, and joins those that then touch. Only the file's last block may
/// be short.
pub(crate) fn align(regions: &[Range<u64>], file_size: u64) -> Vec<Range<u64>> {
    let mut unit = BLOCK_BYTES as u64;
    loop {
        let mut aligned: Vec<Range<u64>> = Vec::new();
        for region in regions {
            let start = region.start - region.start % unit;
            let end = region.end.next_multiple_of(unit).min(file_size);
            match aligned.last_mut().filter(|last| last.end >= start) {
                Some(last) => last.end = end,
                None => aligned.push(start..end),
            }
        }
        // What is exported can always be imported.
        if aligned.len() <= MAX_REGIONS {
            return aligned;
        }
        unit *= 2;
    }
}

/// Puts a map in GNU's own format into a header, and returns the blocks that must follow the
/// header.
pub(crate) fn write(header: &mut Header, regions: &[Range<u64>], file_size: u64) -> Vec<u8> {
    // A file gets its size from the last entry, so one that ends in a hole needs an empty entry
    // there.
    let ends_in_hole = regions.last().is_none_or(|last| last.end < file_size);
    let mut entries = regions
        .iter()
        .cloned()
        .chain(ends_in_hole.then_some(file_size..file_size))
        .peekable();
    let mut put = |block: &mut [u8; BLOCK_BYTES], places: Range<usize>| {
        for (place, region) in block[places.clone()]
            .chunks_mut(ENTRY_BYTES)
            .zip(&mut entries)
        {
            let (start, bytes) = place.split_at_mut(ENTRY_BYTES / 2);
            header::put_number(start, region.start);
            header::put_number(bytes, region.end - region.start);
        }
        let goes_on = entries.peek().is_some();
        block[places.end] = goes_on.into();
        goes_on
    };
    header::put_number(&mut header.as_mut_bytes()[GNU.file_size], file_size);
    let mut goes_on = put(header.as_mut_bytes(), GNU.entries);
    let mut blocks = Vec::new();
    while goes_on {
        let mut block = [0; BLOCK_BYTES];
        goes_on = put(&mut block, MORE_ENTRIES);
        blocks.extend(block);
    }
    blocks
}
