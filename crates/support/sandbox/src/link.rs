//! What the runner and the first process inside say to each other.
//!
//! The runner sends the command's streams and a [`Setup`]. After [`Report::Ready`] it sends a zero
//! to start the command, and from then on the numbers of signals.

use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAX_DESCRIPTORS: usize = 3;

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub words: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
    pub start: OsString,
    /// It may write below these.
    pub writable: Vec<OsString>,
    /// Below these it may also use sockets that are not its own.
    pub given: Vec<OsString>,
    pub copies: Vec<Copy>,
    pub has_network: bool,
    /// Which of the three streams are to be a terminal of its own.
    pub on_terminal: [bool; 3],
}

/// A file that is made again inside.
#[derive(Serialize, Deserialize)]
pub struct Copy {
    pub path: OsString,
    pub mode: u32,
    pub content: Vec<u8>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Report {
    /// The terminal's other end comes with it, if there is one.
    Ready,
    NotStarted(u8),
    Stopped,
    Exited(u8),
    Signalled(i32),
}

pub fn send(
    mut link: &UnixStream,
    message: &impl Serialize,
    descriptors: &[BorrowedFd],
) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        rights.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let length = (body.len() as u32).to_le_bytes();
    sendmsg(
        link,
        &[IoSlice::new(&length)],
        &mut rights,
        SendFlags::NOSIGNAL,
    )?;
    link.write_all(&body)
}

pub fn receive<T: DeserializeOwned>(mut link: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let mut length = [0; 4];
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
    let heard = rustix::io::retry_on_intr(|| {
        recvmsg(
            link,
            &mut [IoSliceMut::new(&mut length)],
            &mut rights,
            flags,
        )
    })?;
    if heard.bytes < length.len() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut descriptors = Vec::new();
    for message in rights.drain() {
        if let RecvAncillaryMessage::ScmRights(some) = message {
            descriptors.extend(some);
        }
    }
    let mut body = vec![0; u32::from_le_bytes(length) as usize];
    link.read_exact(&mut body)?;
    Ok((
        postcard::from_bytes(&body).map_err(io::Error::other)?,
        descriptors,
    ))
}

/// Best effort: the other end may just have ended.
pub fn send_signal(mut link: &UnixStream, signal: i32) {
    let _ = link.write_all(&[signal as u8]);
}
