//! The compressions that GNU tar recognises, told by their first bytes.
//!
//! What follows the last stream is passed over: bsdtar pads its output with zeros. That hides no
//! loss, since the tar inside must have its own end.

mod lzop;
mod lzw;

use std::io::{self, BufRead, BufReader, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use lzma_rust2::{LzipReader, LzmaReader, XzReader};

use crate::BLOCK_BYTES;
use crate::header::is_header;

const BUFFER_BYTES: usize = 256 << 10;
/// The most memory that a stream may ask for. `xz -9` needs 65 MiB, and `zstd --long` 128 MiB.
const MAX_WINDOW_KIB: u32 = 257 << 10;

type Input = Box<dyn BufRead>;

pub(crate) fn decompress(mut input: impl Read + 'static) -> io::Result<Input> {
    let mut start = Vec::new();
    (&mut input)
        .take(BLOCK_BYTES as u64)
        .read_to_end(&mut start)?;
    let input = buffered(io::Cursor::new(start.clone()).chain(input));
    // A plain tar starts with a name, which may look like anything.
    if start.first_chunk().is_some_and(is_header) {
        return Ok(input);
    }
    Ok(match start[..] {
        [0x1f, 0x8b, ..] => Streams::<GzDecoder<Input>>::begin(input)?,
        [0x1f, 0x9d, ..] => buffered(lzw::Decoder::new(input)?),
        [b'B', b'Z', b'h', ..] => Streams::<BzDecoder<Input>>::begin(input)?,
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Streams::<zstd::Decoder<Input>>::begin(input)?
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            buffered(XzReader::new_mem_limit(input, true, MAX_WINDOW_KIB))
        }
        [b'L', b'Z', b'I', b'P', ..] => buffered(Lzip(LzipReader::new(input))),
        [0x5d, 0, 0, ..] => Streams::<LzmaReader<Input>>::begin(input)?,
        [0x89, b'L', b'Z', b'O', ..] => Streams::<lzop::Decoder<Input>>::begin(input)?,
        _ => input,
    })
}

fn buffered(input: impl Read + 'static) -> Input {
    Box::new(BufReader::with_capacity(BUFFER_BYTES, input))
}

/// A decoder that stops at the end of one stream.
trait Stream: Read + Sized + 'static {
    fn open(input: Input) -> io::Result<Self>;
    fn close(self) -> Input;
    /// Whether another stream starts with this byte.
    fn starts_with(byte: u8) -> bool;
}

impl Stream for GzDecoder<Input> {
    fn open(input: Input) -> io::Result<Self> {
        Ok(Self::new(input))
    }

    fn close(self) -> Input {
        self.into_inner()
    }

    fn starts_with(byte: u8) -> bool {
        byte == 0x1f
    }
}

impl Stream for BzDecoder<Input> {
    fn open(input: Input) -> io::Result<Self> {
        Ok(Self::new(input))
    }

    fn close(self) -> Input {
        self.into_inner()
    }

    fn starts_with(byte: u8) -> bool {
        byte == b'B'
    }
}

impl Stream for zstd::Decoder<'static, Input> {
    fn open(input: Input) -> io::Result<Self> {
        Ok(Self::with_buffer(input)?.single_frame())
    }

    fn close(self) -> Input {
        self.finish()
    }

    fn starts_with(byte: u8) -> bool {
        matches!(byte, 0x28 | 0x50..=0x5f)
    }
}

impl Stream for LzmaReader<Input> {
    fn open(input: Input) -> io::Result<Self> {
        Self::new_mem_limit(input, MAX_WINDOW_KIB, None)
    }

    fn close(self) -> Input {
        self.into_inner()
    }

    /// The format has only one.
    fn starts_with(_: u8) -> bool {
        false
    }
}

impl Stream for lzop::Decoder<Input> {
    fn open(input: Input) -> io::Result<Self> {
        Self::new(input)
    }

    fn close(self) -> Input {
        self.into_inner()
    }

    fn starts_with(byte: u8) -> bool {
        byte == 0x89
    }
}

/// Streams that follow one another, as parallel compressors write them.
struct Streams<S>(Option<S>);

impl<S: Stream> Streams<S> {
    fn begin(input: Input) -> io::Result<Input> {
        Ok(buffered(Self(Some(S::open(input)?))))
    }
}

impl<S: Stream> Read for Streams<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(stream) = &mut self.0 {
            let bytes = stream.read(buffer)?;
            if bytes > 0 || buffer.is_empty() {
                return Ok(bytes);
            }
            let mut input = self.0.take().expect("it was just read").close();
            if input
                .fill_buf()?
                .first()
                .is_some_and(|byte| S::starts_with(*byte))
            {
                self.0 = Some(S::open(input)?);
            } else {
                // Whoever writes to a pipe fails unless all of it is read.
                io::copy(&mut input, &mut io::sink())?;
            }
        }
        Ok(0)
    }
}

struct Lzip(LzipReader<Input>);

impl Read for Lzip {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer) {
            // The library looks for another stream by itself, and only its words tell padding from
            // a wrong checksum.
            Err(error)
                if ["magic bytes", "member header"]
                    .iter()
                    .any(|words| error.to_string().contains(words)) =>
            {
                io::copy(self.0.inner_mut(), &mut io::sink())?;
                Ok(0)
            }
            result => result,
        }
    }
}
