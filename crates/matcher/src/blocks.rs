//! Reading a source in blocks of whole records.

use std::io::{self, Cursor, ErrorKind, Read};
use std::ops::Range;

use crate::Matcher;

pub(crate) const BLOCK_BYTES: usize = 256 << 10;
/// A delimiter that is longer may be missed where two reads meet.
const MAX_DELIMITER_BYTES: usize = 4096;
const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";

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
            let end = memchr::memchr(b'\n', &text[at..]).map_or(text.len(), |newline| at + newline + 1);
            return memchr::memrchr(b'\n', &text[..at]).map_or(0, |newline| newline + 1)..end;
        };
        let next = starts.partition_point(|start| *start <= at);
        starts[next - 1]..starts.get(next).copied().unwrap_or(text.len())
    }
}

pub(crate) fn is_utf16(start: &[u8]) -> bool {
    matches!(start, [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
}

/// As UTF-8 without its byte order mark, if it has one. Otherwise it stays as it is.
pub fn decoded(reader: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader)
}

pub(crate) struct Blocks<'a> {
    pub matcher: &'a Matcher,
    pub reader: Box<dyn Read + Send + 'a>,
    /// Whether a read may wait for more to be written, so that what has come must not wait with it.
    pub is_live: bool,
    pub is_text: bool,
    pub max_record_bytes: usize,
    pub state: State,
}

#[derive(Default)]
pub(crate) struct State {
    /// What has been read of the next record. After the first block it starts with a byte of the one before.
    rest: Vec<u8>,
    has_begun: bool,
    is_binary: bool,
}

impl Blocks<'_> {
    /// Reads at least once. Returns false at the end.
    fn read(&mut self, buffer: &mut Vec<u8>, filled: &mut usize) -> io::Result<bool> {
        if buffer.len() < *filled + BLOCK_BYTES / 2 {
            buffer.resize(*filled + BLOCK_BYTES.max(*filled / 4), 0);
        }
        while *filled < buffer.len() {
            match self.reader.read(&mut buffer[*filled..]) {
                Ok(0) => return Ok(false),
                Ok(bytes) => *filled += bytes,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            }
            let may_be_a_mark = !self.state.has_begun && *filled < UTF8_MARK.len() && buffer[0] >= UTF8_MARK[0];
            if self.is_live && !may_be_a_mark {
                break;
            }
        }
        Ok(true)
    }

    /// Like [`Self::read`], and it obeys a byte order mark.
    fn read_text(&mut self, buffer: &mut Vec<u8>, filled: &mut usize) -> io::Result<bool> {
        let has_more = self.read(buffer, filled)?;
        if std::mem::replace(&mut self.state.has_begun, true) {
            return Ok(has_more);
        } else if is_utf16(&buffer[..*filled]) {
            let (start, rest) =
                (buffer[..std::mem::take(filled)].to_vec(), std::mem::replace(&mut self.reader, Box::new(io::empty())));
            self.reader = Box::new(decoded(Cursor::new(start).chain(rest)));
            return self.read(buffer, filled);
        } else if buffer[..*filled].starts_with(UTF8_MARK) {
            buffer.copy_within(UTF8_MARK.len()..*filled, 0);
            *filled -= UTF8_MARK.len();
        }
        Ok(has_more)
    }

    pub fn next(&mut self, mut buffer: Vec<u8>) -> io::Result<Block> {
        let rest = std::mem::take(&mut self.state.rest);
        let (start, mut filled) = (rest.len().min(1), rest.len());
        buffer.resize(buffer.len().max(filled), 0);
        buffer[..filled].copy_from_slice(&rest);
        let (mut starts, mut searched) = (vec![0], start);
        loop {
            let known = filled;
            let is_last = !self.read_text(&mut buffer, &mut filled)?;
            // As in grep, a zero byte ends a line of a binary file, which may have no other line ends.
            if !self.is_text && memchr::memchr(0, &buffer[known..filled]).is_some() {
                self.state.is_binary = true;
                buffer[known..filled].iter_mut().for_each(|byte| *byte = if *byte == 0 { b'\n' } else { *byte });
            }
            let lines_end = memchr::memrchr(b'\n', &buffer[known..filled]).map(|newline| known + newline + 1);
            let end = match &self.matcher.delimiter {
                None => lines_end.unwrap_or(start),
                Some((regex, ends_record)) => {
                    // A match that touches the end of what has come may yet grow, or fail.
                    let settled = lines_end.unwrap_or(0).max(filled.saturating_sub(MAX_DELIMITER_BYTES));
                    let found = regex.find_iter(regex_automata::Input::new(&buffer[..filled]).range(searched..));
                    for found in found.take_while(|found| is_last || found.end() < settled) {
                        let edge = if *ends_record { found.end() } else { found.start() } - start;
                        starts.extend((starts.last() < Some(&edge)).then_some(edge));
                        searched = found.end();
                    }
                    searched = searched.max(filled.saturating_sub(2 * MAX_DELIMITER_BYTES));
                    start + starts[starts.len() - 1]
                }
            };
            if is_last || end > start {
                let end = if is_last { filled } else { end };
                self.state.rest = buffer[end.saturating_sub(1)..filled].to_vec();
                let (starts, is_binary) = (self.matcher.delimiter.is_some().then_some(starts), self.state.is_binary);
                return Ok(Block { buffer, records: start..end, starts, is_binary, is_last });
            } else if filled > self.max_record_bytes {
                let cause = format!("it has a line or record of more than {} MiB", self.max_record_bytes >> 20);
                return Err(io::Error::new(ErrorKind::FileTooLarge, cause));
            }
        }
    }
}
