//! How a command talks to a daemon: one request, then replies until the last, as lines of JSON on a local socket.
//!
//! Each end checks who the other is.

mod address;
mod descriptor;
mod messages;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use address::new_socket_name;
use annal_fs::Caller;
pub use messages::*;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::failure::{Failure, Result};

const MAX_REQUEST_BYTES: u64 = 1 << 20;
const MAX_REPLY_BYTES: usize = 512 << 20;
/// For each user, so that one cannot shut the others out.
const MAX_CONNECTIONS: usize = 32;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Takes each reply, and returns whether more are wanted.
pub type Replies<'a> = &'a mut dyn FnMut(Reply) -> bool;

#[derive(Serialize, serde::Deserialize)]
enum Frame {
    Reply(Reply),
    /// This many bytes of output follow as they are.
    Output(usize),
    End(Result<()>),
}

fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// Sends the replies that `work` gives, and then its result.
pub fn answer(mut to: impl Write, work: impl FnOnce(Replies) -> Result<()>) {
    let result = work(&mut |reply| match reply {
        Reply::Output(bytes) => send(&mut to, &Frame::Output(bytes.len())).and_then(|()| to.write_all(&bytes)).is_ok(),
        reply => send(&mut to, &Frame::Reply(reply)).is_ok(),
    });
    let _ = send(to, &Frame::End(result));
}

/// The other end of [`answer`].
pub fn hear(mut lines: impl BufRead, replies: Replies) -> io::Result<Result<()>> {
    loop {
        match receive(&mut lines.by_ref().take(MAX_REPLY_BYTES as u64))? {
            Frame::Reply(reply) => {
                if !replies(reply) {
                    return Ok(Ok(()));
                }
            }
            Frame::Output(size) if size > MAX_REPLY_BYTES => return Err(io::ErrorKind::InvalidData.into()),
            Frame::Output(size) => {
                let mut bytes = vec![0; size];
                lines.read_exact(&mut bytes)?;
                replies(Reply::Output(bytes));
            }
            Frame::End(result) => return Ok(result),
        }
    }
}

fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    from.read_until(b'\n', &mut line)?;
    if line.is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(serde_json::from_slice(&line)?) }
}

fn peer(stream: &UnixStream) -> io::Result<Caller> {
    // A process that this pid namespace cannot see has the number 0, which rustix's type cannot hold.
    let peer = nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials)?;
    Ok(Caller::process(peer.uid(), peer.gid(), peer.pid() as u32))
}

/// A daemon that answered when this was made.
pub struct Client {
    socket: String,
    uid: u32,
    /// Unless it is in a pid namespace that cannot be seen from here.
    process: Option<OwnedFd>,
}

impl PartialEq for Client {
    fn eq(&self, other: &Self) -> bool {
        self.socket == other.socket
    }
}

impl Client {
    /// `None` if the daemon is gone, or if someone other than `uid` has taken its name.
    pub fn find(socket: &str, uid: u32) -> Option<Self> {
        let stream = address::connect(socket).ok()?;
        let pid = Pid::from_raw(peer(&stream).ok()?.pid as i32);
        let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let client = Self { socket: socket.to_owned(), uid, process };
        client.exchange_on(stream, &Request::Hello, &mut |_| true).is_ok().then_some(client)
    }

    /// For one that has stored everything. Until it has ended it has files open in the stores, and their disk cannot
    /// be taken away.
    pub fn await_end(&self) {
        if let Some(process) = &self.process {
            let timeout = Timespec { tv_sec: 5, tv_nsec: 0 };
            let _ = rustix::event::poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&timeout));
        }
    }

    pub fn ask(&self, request: &Request, replies: Replies) -> Result<()> {
        let lost = |error| {
            Failure::new(
                format!("the daemon stopped answering: {error}"),
                "see its log in the state directory, and mount again",
            )
        };
        self.exchange(request, replies).map_err(lost)?
    }

    fn exchange(&self, request: &Request, replies: Replies) -> io::Result<Result<()>> {
        self.exchange_on(address::connect(&self.socket)?, request, replies)
    }

    fn exchange_on(&self, stream: UnixStream, request: &Request, replies: Replies) -> io::Result<Result<()>> {
        // In a user namespace, this user has another number than the table of mounts shows.
        if ![self.uid, crate::session::this_user().uid].contains(&peer(&stream)?.uid) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        // A refusal may have been sent, and the socket closed, before the request was read.
        let _ = descriptor::send(&stream, request).and_then(|()| send(&stream, request));
        hear(BufReader::new(&stream), replies)
    }
}

pub trait Handler: Send + Sync + 'static {
    fn handle(&self, caller: &Caller, request: Request, replies: Replies) -> Result<()>;
    /// Called once the last reply has been sent.
    fn answered(&self) {}
}

pub fn listen(socket: &str, state_root: &Path, handler: Arc<dyn Handler>) -> io::Result<()> {
    for listener in address::bind(socket, state_root)? {
        accept(listener, handler.clone())?;
    }
    Ok(())
}

fn accept(listener: UnixListener, handler: Arc<dyn Handler>) -> io::Result<()> {
    std::thread::Builder::new().name("annal-control".into()).spawn(move || {
        let mut connections: Vec<(u32, std::thread::JoinHandle<()>)> = Vec::new();
        for stream in listener.incoming().flatten() {
            let Ok(caller) = peer(&stream) else { continue };
            connections.retain(|(_, thread)| !thread.is_finished());
            if connections.iter().filter(|(uid, _)| *uid == caller.uid).count() >= MAX_CONNECTIONS {
                let refusal = Failure::new(
                    format!("{MAX_CONNECTIONS} of your commands are already running on this volume"),
                    "wait for one to finish",
                );
                let _ = send(&stream, &Frame::End(Err(refusal)));
                continue;
            }
            let (uid, handler) = (caller.uid, handler.clone());
            let thread = std::thread::Builder::new().spawn(move || serve(Arc::new(stream), &caller, &*handler));
            connections.extend(thread.ok().map(|thread| (uid, thread)));
        }
    })?;
    Ok(())
}

/// Runs `work`, which is interrupted if the other end of the socket hangs up.
pub fn while_connected<T>(socket: impl AsFd + 'static, work: impl FnOnce() -> T) -> T {
    let has_hung_up = move || {
        let mut watched = [PollFd::new(&socket, PollFlags::RDHUP)];
        rustix::event::poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    };
    annal_env::interruptible(has_hung_up, work)
}

fn serve(stream: Arc<UnixStream>, caller: &Caller, handler: &dyn Handler) {
    let mut receiver = descriptor::Receiver::new(&stream);
    let request = stream
        .set_read_timeout(Some(REQUEST_TIMEOUT))
        .and_then(|()| receive(&mut BufReader::new((&mut receiver).take(MAX_REQUEST_BYTES))))
        .map(|request| receiver.complete(request));
    let unknown = |error| {
        Failure::new(
            format!("the daemon does not understand the request: {error}"),
            "if annal was upgraded, unmount and mount again",
        )
    };
    answer(&*stream, |replies| match request.map_err(unknown)? {
        request @ Request::Ask { .. } => while_connected(stream.clone(), || handler.handle(caller, request, replies)),
        request => handler.handle(caller, request, replies),
    });
    handler.answered();
}

/// Paths as bytes, since they need not be UTF-8.
pub mod path_bytes {
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(path.as_os_str().as_bytes())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<PathBuf, D::Error> {
        Ok(std::ffi::OsString::from_vec(Vec::deserialize(from)?).into())
    }
}
