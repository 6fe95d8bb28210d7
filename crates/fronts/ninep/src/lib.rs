//! 9P2000.L, over TCP.
//!
//! A connection's messages are answered in order, so there is never one to flush. The crates for 9P
//! were rejected: `p9` serves only a folder of the host, and `rs9p` takes names to be UTF-8.

mod codec;
mod content;
mod fids;
mod locks;
mod names;
mod nodes;
mod session;

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use annal_gate::Export;

/// It never returns.
pub fn serve(listener: &TcpListener, exports: &[Arc<Export>]) {
    let exports = exports.to_vec();
    annal_gate::accept(listener, move |socket| converse(&exports, socket));
}

fn converse(exports: &[Arc<Export>], mut socket: &TcpStream) -> io::Result<()> {
    let mut session = session::Session::new(exports, socket.peer_addr()?);
    let mut from = BufReader::new(socket);
    let mut message = Vec::new();
    let mut out = codec::Writer::default();
    let mut header = [0; codec::HEADER_BYTES];
    loop {
        from.read_exact(&mut header)?;
        let [size @ .., kind, tag_low, tag_high] = header;
        let size =
            Some(u32::from_le_bytes(size) as usize).filter(|size| *size <= session.message_bytes);
        let size = size
            .and_then(|size| size.checked_sub(header.len()))
            .ok_or(ErrorKind::InvalidData)?;
        message.resize(message.len().max(size), 0);
        from.read_exact(&mut message[..size])?;
        out.0.clear();
        out.0
            .extend([0, 0, 0, 0, kind.wrapping_add(1), tag_low, tag_high]);
        let answered = session.answer(kind, codec::Reader(&message[..size]), &mut out);
        let fitted = if out.0.len() > session.message_bytes {
            Err(annal_fs::Errno::MSGSIZE)
        } else {
            Ok(())
        };
        if let Err(errno) = answered.and(fitted) {
            out.0.truncate(header.len());
            out.0[4] = codec::ERROR;
            out.word(errno.raw_os_error() as u32);
        }
        let size = out.0.len() as u32;
        out.0[..4].copy_from_slice(&size.to_le_bytes());
        socket.write_all(&out.0)?;
    }
}
