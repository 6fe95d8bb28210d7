//! An answer on its way: lines of JSON, the same on a local socket and from a server.

use std::io::{self, BufRead, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;

const MAX_MESSAGE_BYTES: usize = 512 << 20;

/// One part of an answer.
pub enum Message<R> {
    Reply(R),
    Notice(Notice),
    /// A part of what goes to standard output.
    Output(Vec<u8>),
}

/// What the clients themselves take care of, whatever the command.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// A total of 0 is not known.
    Progress { done: u64, total: u64 },
    /// The name of a user, before the first reply that has their number.
    Name(u32, String),
    /// Of the files that an import need not send.
    Stamps { stamps: Vec<u64>, is_last: bool },
    /// What the sending end of an import has to say of its source.
    LeftOut(annal_volume::Note),
    /// What the command would have destroyed with the passphrase.
    Trashed(annal_volume::TrashInfo),
    /// From the daemon of a remote mount: whom to ask instead.
    Elsewhere(Box<annal_client::Address>),
}

/// Takes each message, and returns whether more are wanted.
pub type Sink<'a, R> = &'a mut dyn FnMut(Message<R>) -> bool;

#[derive(Serialize, Deserialize)]
enum Frame<R> {
    Reply(R),
    Notice(Notice),
    /// This many bytes of output follow as they are.
    Output(usize),
    End(Result<()>),
}

/// Where an answer is written.
pub struct Outbox<'a>(&'a mut dyn Write);

impl Outbox<'_> {
    /// Sends what `work` gives, and then its result.
    pub fn answer(mut to: impl Write, work: impl FnOnce(&mut Outbox) -> Result<()>) {
        let result = work(&mut Outbox(&mut to));
        // Nobody may be listening any more.
        let _ = send(to, &Frame::<()>::End(result));
    }

    /// Returns whether anyone is still listening.
    pub fn send<R: Serialize>(&mut self, message: Message<R>) -> bool {
        let to = &mut *self.0;
        let sent = match message {
            Message::Reply(reply) => send(to, &Frame::Reply(reply)),
            Message::Notice(notice) => send(to, &Frame::<R>::Notice(notice)),
            Message::Output(bytes) => {
                send(&mut *to, &Frame::<R>::Output(bytes.len())).and_then(|()| to.write_all(&bytes))
            }
        };
        sent.is_ok()
    }

    pub fn reply(&mut self, reply: impl Serialize) -> bool {
        self.send(Message::Reply(reply))
    }

    pub fn notice(&mut self, notice: Notice) -> bool {
        self.send(Message::<()>::Notice(notice))
    }
}

/// The other end of [`Outbox::answer`].
pub(crate) fn hear<R: DeserializeOwned>(
    mut lines: impl BufRead,
    sink: Sink<R>,
) -> io::Result<Result<()>> {
    loop {
        let message = match receive(&mut lines.by_ref().take(MAX_MESSAGE_BYTES as u64))? {
            Frame::Reply(reply) => Message::Reply(reply),
            Frame::Notice(notice) => Message::Notice(notice),
            Frame::Output(size) if size > MAX_MESSAGE_BYTES => {
                return Err(io::ErrorKind::InvalidData.into());
            }
            Frame::Output(size) => {
                let mut bytes = vec![0; size];
                lines.read_exact(&mut bytes)?;
                Message::Output(bytes)
            }
            Frame::End(result) => return Ok(result),
        };
        if !sink(message) {
            return Ok(Ok(()));
        }
    }
}

pub(crate) fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

pub(crate) fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    from.read_until(b'\n', &mut line)?;
    if line.is_empty() {
        Err(io::ErrorKind::UnexpectedEof.into())
    } else {
        Ok(serde_json::from_slice(&line)?)
    }
}
