//! Noticing a `#` in the URL of a request.
//!
//! hyper drops it and all that follows without a sign, so a `DELETE` of `notes#1` would delete
//! `notes`. To tell a request line from a body that looks like one, this follows the framing of
//! HTTP/1.1 beside hyper. It changes no byte.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Enough of a line for the headers that frame a body, and for the size of a chunk.
const KEPT_LINE_BYTES: usize = 128;

#[derive(Clone, Copy, Default)]
enum Expected {
    #[default]
    RequestLine,
    Header,
    ChunkSize,
    ChunkEnd,
    Trailer,
}

#[derive(Default)]
struct Framing {
    expected: Expected,
    /// Bytes of a body that come before the next line.
    data: u64,
    /// The start of the current line, in lower case and without blanks.
    line: Vec<u8>,
    has_sign: bool,
    length: u64,
    is_chunked: bool,
    requests: u64,
    /// The number of the first request with a `#`, counted from 1. The connection must end with it.
    first_with_sign: Arc<OnceLock<u64>>,
}

impl Framing {
    fn follow(&mut self, mut bytes: &[u8]) {
        loop {
            let passed = self.data.min(bytes.len() as u64);
            self.data -= passed;
            let Some((byte, rest)) = bytes[passed as usize..].split_first() else {
                return;
            };
            bytes = rest;
            self.has_sign |= *byte == b'#';
            if *byte == b'\n' {
                self.end_line();
            } else if !byte.is_ascii_whitespace() && self.line.len() < KEPT_LINE_BYTES {
                self.line.push(byte.to_ascii_lowercase());
            }
        }
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        let has_sign = std::mem::take(&mut self.has_sign);
        // hyper ends the connection at anything that does not parse.
        let number = |digits: &[u8], radix| {
            let digits = digits.split(|byte| matches!(byte, b';' | b',')).next()?;
            u64::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
        };
        self.expected = match self.expected {
            Expected::RequestLine | Expected::Trailer if line.is_empty() => Expected::RequestLine,
            Expected::RequestLine => {
                self.requests += 1;
                if has_sign {
                    self.first_with_sign.get_or_init(|| self.requests);
                }
                self.length = 0;
                self.is_chunked = false;
                Expected::Header
            }
            Expected::Header if line.is_empty() && self.is_chunked => Expected::ChunkSize,
            Expected::Header if line.is_empty() => {
                self.data = self.length;
                Expected::RequestLine
            }
            Expected::Header => {
                if let Some(digits) = line.strip_prefix(b"content-length:") {
                    self.length = number(digits, 10).unwrap_or(0);
                }
                self.is_chunked |= line.starts_with(b"transfer-encoding:");
                Expected::Header
            }
            Expected::ChunkSize => {
                self.data = number(&line, 16).unwrap_or(0);
                if self.data == 0 {
                    Expected::Trailer
                } else {
                    Expected::ChunkEnd
                }
            }
            Expected::ChunkEnd => Expected::ChunkSize,
            Expected::Trailer => Expected::Trailer,
        };
    }
}

/// A connection whose requests are looked at as they are read.
pub struct Watched<S> {
    socket: S,
    framing: Framing,
}

impl<S> Watched<S> {
    /// Call the function once for each request, in order. It says whether that has a `#`.
    pub fn new(socket: S) -> (Self, impl Fn() -> bool) {
        let framing = Framing::default();
        let first_with_sign = framing.first_with_sign.clone();
        let requests = std::cell::Cell::new(0);
        let has_fragment = move || {
            requests.set(requests.get() + 1);
            first_with_sign
                .get()
                .is_some_and(|first| *first <= requests.get())
        };
        (Self { socket, framing }, has_fragment)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
        self.framing.follow(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_line_counts_however_the_bytes_arrive() {
        let decoy = "\r\nDELETE /a#b HTTP/1.1\r\n\r\n";
        let size = decoy.len();
        let stream = [
            format!("PUT /a HTTP/1.1\r\nReferer: /#\r\nContent-LENGTH:  {size}\r\n\r\n{decoy}\r\n"),
            format!(
                "PUT /a HTTP/1.1\nTransfer-Encoding: chunked\n\n{size:X};a=#\r\n{decoy}\r\n0\r\n\
                 A: #\r\n\r\n"
            ),
            "GET /a%23 HTTP/1.1\r\n\r\n".into(),
            format!("DELETE /{}#b HTTP/1.1\r\n\r\n", "a".repeat(200)),
        ]
        .concat();
        for step in [1, 2, 7, stream.len()] {
            let mut framing = Framing::default();
            for part in stream.as_bytes().chunks(step) {
                framing.follow(part);
            }
            assert_eq!(framing.first_with_sign.get(), Some(&4));
        }
    }
}
