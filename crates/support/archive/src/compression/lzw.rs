//! The format of `compress`, `.Z`. The one library for it holds the whole output in memory.

use std::io::{self, Read};

use crate::{fill, malformed};

const FIRST_WIDTH: u32 = 9;
const LITERALS: usize = 256;
/// The code that empties the table, if the header says that there is one.
const CLEAR: usize = 256;
/// Codes are written eight at a time. When their width changes, the rest of the eight is padding.
const GROUP: usize = 8;

pub(super) struct Decoder<R> {
    input: R,
    max_width: u32,
    can_clear: bool,
    width: u32,
    /// The unread codes of the current group, the next in the lowest bits.
    group: u128,
    codes_in_group: usize,
    /// For each code after the literals, the code of all but its last byte, and that byte.
    table: Vec<(u16, u8)>,
    /// The last code, and the first byte that it stood for.
    previous: Option<(u16, u8)>,
    /// Decoded and not yet read, the next byte last.
    pending: Vec<u8>,
}

impl<R: Read> Decoder<R> {
    pub fn new(mut input: R) -> io::Result<Self> {
        let mut header = [0; 3];
        fill(&mut input, &mut header)?;
        let max_width = u32::from(header[2] & 0x1f);
        if !(FIRST_WIDTH..=16).contains(&max_width) {
            return Err(damaged());
        }
        let mut decoder = Self {
            input,
            max_width,
            can_clear: header[2] & 0x80 != 0,
            width: FIRST_WIDTH,
            group: 0,
            codes_in_group: 0,
            table: Vec::new(),
            previous: None,
            pending: Vec::new(),
        };
        decoder.clear();
        Ok(decoder)
    }

    fn clear(&mut self) {
        // The first entry only takes up the number of `CLEAR`.
        self.table = vec![(0, 0); self.can_clear.into()];
        self.width = FIRST_WIDTH;
        self.codes_in_group = 0;
        self.previous = None;
    }

    fn next_code(&mut self) -> io::Result<Option<usize>> {
        if LITERALS + self.table.len() >= 1 << self.width && self.width < self.max_width {
            self.width += 1;
            self.codes_in_group = 0;
        }
        if self.codes_in_group == 0 {
            let mut bytes = [0; size_of::<u128>()];
            let read = io::copy(
                &mut (&mut self.input).take(self.width.into()),
                &mut &mut bytes[..],
            )?;
            self.group = u128::from_le_bytes(bytes);
            self.codes_in_group = read as usize * GROUP / self.width as usize;
        }
        if self.codes_in_group == 0 {
            return Ok(None);
        }
        let code = self.group as usize & ((1 << self.width) - 1);
        self.group >>= self.width;
        self.codes_in_group -= 1;
        Ok(Some(code))
    }

    fn expand(&mut self, code: usize) -> io::Result<()> {
        let next_free = LITERALS + self.table.len();
        let mut at = code;
        if code >= next_free {
            // A code may be used in the very step that defines it.
            let (previous, first) = self
                .previous
                .filter(|_| code == next_free)
                .ok_or_else(damaged)?;
            self.pending.push(first);
            at = previous.into();
        }
        while at >= LITERALS {
            let (prefix, last) = self.table[at - LITERALS];
            self.pending.push(last);
            at = prefix.into();
        }
        let first = at as u8;
        self.pending.push(first);
        if let Some((previous, _)) = self.previous.filter(|_| next_free < 1 << self.max_width) {
            self.table.push((previous, first));
        }
        self.previous = Some((code as u16, first));
        Ok(())
    }
}

fn damaged() -> io::Error {
    malformed("its compressed data is damaged")
}

impl<R: Read> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            if let Some(byte) = self.pending.pop() {
                buffer[filled] = byte;
                filled += 1;
                continue;
            }
            match self.next_code()? {
                None => break,
                Some(CLEAR) if self.can_clear => self.clear(),
                Some(code) => self.expand(code)?,
            }
        }
        Ok(filled)
    }
}
