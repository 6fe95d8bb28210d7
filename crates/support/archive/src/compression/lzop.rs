//! The frame that `lzop` puts around blocks of LZO.

use std::io::{self, Read};

use crate::{fill, malformed};

const MAGIC: [u8; 9] = *b"\x89LZO\0\r\n\x1a\n";
/// From this version on, the header has three more fields.
const LONGER_HEADER: u16 = 0x0940;
const MAX_BLOCK_BYTES: usize = 64 << 20;

const ADLER_OF_PLAIN: u32 = 0x1;
const ADLER_OF_PACKED: u32 = 0x2;
const HAS_EXTRA_FIELD: u32 = 0x40;
const CRC_OF_PLAIN: u32 = 0x100;
const CRC_OF_PACKED: u32 = 0x200;
const HAS_FILTER: u32 = 0x800;

pub(super) struct Decoder<R> {
    input: R,
    flags: u32,
    block: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

fn damaged() -> io::Error {
    malformed("its compressed data is damaged")
}

impl<R: Read> Decoder<R> {
    pub fn new(input: R) -> io::Result<Self> {
        let mut decoder = Self {
            input,
            flags: 0,
            block: io::Cursor::default(),
            has_ended: false,
        };
        if decoder.field()? != MAGIC {
            return Err(damaged());
        }
        let is_longer = u16::from_be_bytes(decoder.field()?) >= LONGER_HEADER;
        // Other versions, the method and the level.
        decoder.read_bytes(if is_longer { 6 } else { 3 })?;
        decoder.flags = decoder.number()?;
        if decoder.flags & (HAS_FILTER | HAS_EXTRA_FIELD) != 0 {
            return Err(malformed(
                "it was made with a filter of lzop; decompress it, and pipe it in as -",
            ));
        }
        // The file's mode and time, then its name and the header's checksum.
        decoder.read_bytes(if is_longer { 12 } else { 8 })?;
        let [name_bytes] = decoder.field()?;
        decoder.read_bytes(usize::from(name_bytes) + 4)?;
        Ok(decoder)
    }

    pub fn into_inner(self) -> R {
        self.input
    }

    fn field<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut field = [0; N];
        fill(&mut self.input, &mut field)?;
        Ok(field)
    }

    fn number(&mut self) -> io::Result<u32> {
        self.field().map(u32::from_be_bytes)
    }

    fn checksum(&mut self, flag: u32) -> io::Result<Option<u32>> {
        (self.flags & flag != 0).then(|| self.number()).transpose()
    }

    fn read_bytes(&mut self, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        fill(&mut self.input, &mut bytes)?;
        Ok(bytes)
    }

    /// Empty at the end.
    fn next_block(&mut self) -> io::Result<Vec<u8>> {
        let plain_bytes = self.number()? as usize;
        if plain_bytes == 0 {
            return Ok(Vec::new());
        }
        let packed_bytes = self.number()? as usize;
        if plain_bytes > MAX_BLOCK_BYTES || packed_bytes > plain_bytes {
            return Err(damaged());
        }
        let adler = self.checksum(ADLER_OF_PLAIN)?;
        let crc = self.checksum(CRC_OF_PLAIN)?;
        // A block that did not shrink is stored as it is.
        let plain = if packed_bytes == plain_bytes {
            self.read_bytes(plain_bytes)?
        } else {
            self.checksum(ADLER_OF_PACKED)?;
            self.checksum(CRC_OF_PACKED)?;
            let packed = self.read_bytes(packed_bytes)?;
            lzo::decompress(&packed, plain_bytes).map_err(|_| damaged())?
        };
        let is_whole = plain.len() == plain_bytes
            && adler.is_none_or(|sum| sum == adler2::adler32_slice(&plain))
            && crc.is_none_or(|sum| sum == crc32fast::hash(&plain));
        if is_whole { Ok(plain) } else { Err(damaged()) }
    }
}

impl<R: Read> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.has_ended && self.block.position() == self.block.get_ref().len() as u64 {
            self.block = io::Cursor::new(self.next_block()?);
            self.has_ended = self.block.get_ref().is_empty();
        }
        self.block.read(buffer)
    }
}
