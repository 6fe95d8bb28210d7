//! Reading a source in blocks of whole records.

use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use encoding_rs::Encoding;

use crate::Search;

pub(crate) const BLOCK_BYTES: usize = 256 << 10;
/// A delimiter that is longer may be missed where two reads meet.
const MAX_DELIMITER_BYTES: usize = 4096;
const LONGEST_MARK_BYTES: usize = 3;

#[derive(Default)]
pub(crate) struct Block {
    /// It is reused, and longer than its records.
    pub buffer: Vec<u8>,
    pub records: Range<usize>,
    /// Where each record starts in [`Self::text`], unless they are lines.
    starts: Option<Vec<usize>>,
    pub is_binary: bool,
    pub is_last: bool,
}

impl Block {
    pub fn text(&self) -> &[u8] {
        &self.buffer[self.records.clone()]
    }

    /// The record that has a byte of the text.
    pub fn record_at(&self, at: usize) -> Range<usize> {
        let text = self.text();
        let Some(starts) = &self.starts else {
            let end =
                memchr::memchr(b'\n', &text[at..]).map_or(text.len(), |newline| at + newline + 1);
            return memchr::memrchr(b'\n', &text[..at]).map_or(0, |newline| newline + 1)..end;
        };
        let next = starts.partition_point(|start| *start <= at);
        starts[next - 1]..starts.get(next).copied().unwrap_or(text.len())
    }
}

/// As UTF-8 without its byte order mark, if it has one. Otherwise it stays as it is.
pub fn decoded(reader: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(reader)
}

pub(crate) struct Blocks<'a> {
    pub search: Search<'a>,
    pub reader: Box<dyn Read + Send + 'a>,
    /// Whether a read may wait for more to be written, so that what has come must not wait with it.
    pub is_live: bool,
    /// What the reader reads from its start, and its size, if threads can each read a part of that.
    pub file: Option<(Arc<File>, u64)>,
    pub state: State,
}

#[derive(Default)]
pub(crate) struct State {
    /// What has been read of the next record. After the first block it starts with a byte of the
    /// one before.
    rest: Vec<u8>,
    has_begun: bool,
    read_bytes: u64,
}

/// The lines of a file that start in a range.
pub(crate) struct Part {
    file: Arc<File>,
    offset: u64,
    pub is_last: bool,
}

impl Search<'_> {
    /// As in grep, a zero byte ends a line of a binary file, which may have no other line ends.
    /// Returns whether it has one.
    pub(crate) fn end_lines_at_zeros(&self, bytes: &mut [u8]) -> bool {
        let is_binary = !self.is_text && memchr::memchr(0, bytes).is_some();
        if is_binary {
            for byte in bytes.iter_mut() {
                *byte = if *byte == 0 { b'\n' } else { *byte };
            }
        }
        is_binary
    }

    fn require_short(&self, record_bytes: usize) -> io::Result<()> {
        let cause = || {
            format!(
                "it has a line or record of more than {} MiB",
                self.max_record_bytes >> 20
            )
        };
        if record_bytes > self.max_record_bytes {
            Err(io::Error::new(ErrorKind::FileTooLarge, cause()))
        } else {
            Ok(())
        }
    }
}

impl Part {
    pub fn read(self, search: &Search, mut buffer: Vec<u8>) -> io::Result<Block> {
        let mut filled = 0;
        let mut is_binary = false;
        loop {
            let wanted = (BLOCK_BYTES + 1024).max(filled + filled / 4);
            buffer.resize(buffer.len().max(wanted), 0);
            let known = filled;
            let read = self
                .file
                .read_at(&mut buffer[filled..wanted], self.offset - 1 + filled as u64)?;
            filled += read;
            is_binary |= search.end_lines_at_zeros(&mut buffer[known..filled]);
            let after_newline = |from: usize, to: usize| {
                Some(from + memchr::memchr(b'\n', buffer.get(from..to)?)? + 1)
            };
            let end =
                after_newline(known.max(BLOCK_BYTES), filled).or((read == 0).then_some(filled));
            let records = match (after_newline(0, filled.min(BLOCK_BYTES)), end) {
                (Some(start), Some(end)) => start..end,
                (None, _) if read == 0 || filled >= BLOCK_BYTES => 0..0,
                _ => {
                    search.require_short(filled.saturating_sub(BLOCK_BYTES))?;
                    continue;
                }
            };
            return Ok(Block {
                buffer,
                records,
                starts: None,
                is_binary,
                is_last: self.is_last,
            });
        }
    }
}

impl Blocks<'_> {
    /// The next part, if the rest can be read in parts. That is known after the first block.
    pub fn next_part(&mut self) -> Option<Part> {
        let (file, size) = self
            .file
            .as_ref()
            .filter(|_| self.search.matcher.delimiter.is_none())?;
        let offset = self.state.read_bytes
            - std::mem::take(&mut self.state.rest).len().saturating_sub(1) as u64;
        self.state.read_bytes = offset + BLOCK_BYTES as u64;
        Some(Part {
            file: file.clone(),
            offset,
            is_last: self.state.read_bytes >= *size,
        })
    }

    /// Reads at least once. Returns false at the end.
    fn read(&mut self, buffer: &mut Vec<u8>, filled: &mut usize) -> io::Result<bool> {
        if buffer.len() < *filled + BLOCK_BYTES / 2 {
            buffer.resize(*filled + BLOCK_BYTES.max(*filled / 4), 0);
        }
        while *filled < buffer.len() {
            match self.reader.read(&mut buffer[*filled..]) {
                Ok(0) => return Ok(false),
                Ok(bytes) => {
                    *filled += bytes;
                    self.state.read_bytes += bytes as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            }
            let may_be_a_mark =
                !self.state.has_begun && *filled < LONGEST_MARK_BYTES && !buffer[0].is_ascii();
            if self.is_live && !may_be_a_mark {
                break;
            }
        }
        Ok(true)
    }

    /// Like [`Self::read`], and it obeys a byte order mark.
    fn read_text(&mut self, buffer: &mut Vec<u8>, filled: &mut usize) -> io::Result<bool> {
        let has_more = self.read(buffer, filled)?;
        let is_first = !std::mem::replace(&mut self.state.has_begun, true);
        if !is_first || Encoding::for_bom(&buffer[..*filled]).is_none() {
            return Ok(has_more);
        }
        // Offsets in the decoded text are not the file's, so threads can no longer each read a
        // part.
        self.file = None;
        let start = Cursor::new(buffer[..std::mem::take(filled)].to_vec());
        let rest = std::mem::replace(&mut self.reader, Box::new(io::empty()));
        self.reader = Box::new(decoded(start.chain(rest)));
        self.read(buffer, filled)
    }

    pub fn next(&mut self, mut buffer: Vec<u8>) -> io::Result<Block> {
        let rest = std::mem::take(&mut self.state.rest);
        let start = rest.len().min(1);
        let mut filled = rest.len();
        buffer.resize(buffer.len().max(filled), 0);
        buffer[..filled].copy_from_slice(&rest);
        let mut starts = vec![0];
        let mut searched = start;
        let mut is_binary = false;
        loop {
            let known = filled;
            let is_last = !self.read_text(&mut buffer, &mut filled)?;
            is_binary |= self.search.end_lines_at_zeros(&mut buffer[known..filled]);
            let lines_end =
                memchr::memrchr(b'\n', &buffer[known..filled]).map(|newline| known + newline + 1);
            let end = match &self.search.matcher.delimiter {
                None => lines_end.unwrap_or(start),
                Some((regex, ends_record)) => {
                    // A match that touches the end of what has come may yet grow, or fail.
                    let settled = lines_end
                        .unwrap_or(0)
                        .max(filled.saturating_sub(MAX_DELIMITER_BYTES));
                    let found = regex
                        .find_iter(regex_automata::Input::new(&buffer[..filled]).range(searched..));
                    for found in found.take_while(|found| is_last || found.end() < settled) {
                        let edge = if *ends_record {
                            found.end()
                        } else {
                            found.start()
                        } - start;
                        if starts.last() < Some(&edge) {
                            starts.push(edge);
                        }
                        searched = found.end();
                    }
                    searched = searched.max(filled.saturating_sub(2 * MAX_DELIMITER_BYTES));
                    start + starts[starts.len() - 1]
                }
            };
            if is_last || end > start {
                let end = if is_last { filled } else { end };
                self.state.rest = buffer[end.saturating_sub(1)..filled].to_vec();
                let starts = self.search.matcher.delimiter.is_some().then_some(starts);
                return Ok(Block {
                    buffer,
                    records: start..end,
                    starts,
                    is_binary,
                    is_last,
                });
            }
            self.search.require_short(filled)?;
        }
    }
}
