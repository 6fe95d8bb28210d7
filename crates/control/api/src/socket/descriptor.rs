//! Passing an open file with a request. The daemon cannot open it through `/proc`: that fails for a
//! socket, for another user's pipe, and for any process that keeps its memory from being dumped.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::commands::Import;
use crate::{AnyCommand, Request};

/// Sends the file that belongs to a request, if it has one. The request must follow.
pub fn send(stream: &UnixStream, request: &Request) -> io::Result<()> {
    let Request::Ask {
        command: AnyCommand::Import(Import { source, .. }),
        ..
    } = request
    else {
        return Ok(());
    };
    let Some(opened) = &source.opened else {
        return Ok(());
    };
    let descriptors = [opened.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    // A descriptor needs a byte to travel with, and JSON may start with a space.
    rustix::net::sendmsg(
        stream,
        &[IoSlice::new(b" ")],
        &mut ancillary,
        SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

/// Reads a request's bytes, and keeps the file that comes with them.
pub struct Receiver<'a> {
    stream: &'a UnixStream,
    received: Option<OwnedFd>,
}

impl<'a> Receiver<'a> {
    pub fn new(stream: &'a UnixStream) -> Self {
        Self {
            stream,
            received: None,
        }
    }

    pub fn complete(self, mut request: Request) -> Request {
        if let Request::Ask {
            command: AnyCommand::Import(Import { source, .. }),
            ..
        } = &mut request
        {
            source.opened = self.received;
        }
        request
    }
}

impl Read for Receiver<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(out)];
        let message = rustix::net::recvmsg(
            self.stream,
            buffers,
            &mut ancillary,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        for part in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = part {
                self.received = descriptors.last();
            }
        }
        Ok(message.bytes)
    }
}
