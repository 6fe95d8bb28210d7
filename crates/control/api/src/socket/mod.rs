//! How a command talks to a daemon: one request, then replies until the last, as lines of JSON on a
//! local socket.
//!
//! Each end checks who the other is.

mod address;
mod descriptor;

use std::io::{self, BufReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use annal_client::Address;
use annal_fs::Caller;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::de::DeserializeOwned;

use crate::message::{hear, receive, send};
use crate::{
    Command, DaemonReply, Failure, Message, Notice, Outbox, Request, Result, Sink, Viewpoint,
    remote, this_user,
};

pub use address::new_socket_name;

const MAX_REQUEST_BYTES: u64 = 1 << 20;

/// For each user, so that one cannot shut the others out.
const MAX_CONNECTIONS: usize = 32;
/// For the daemon's own user, who may start that many jobs at once.
const MAX_OWN_CONNECTIONS: usize = 512;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

fn peer(stream: &UnixStream) -> io::Result<Caller> {
    // A process that this pid namespace cannot see has the number 0, which rustix's type cannot
    // hold.
    let peer = nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials)?;
    Ok(Caller::process(peer.uid(), peer.gid(), peer.pid() as u32))
}

/// A daemon that answered when this was made.
#[derive(Clone)]
pub struct Client {
    socket: String,
    uid: u32,
    /// Unless it is in a pid namespace that cannot be seen from here.
    process: Option<Arc<OwnedFd>>,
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
        let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok().map(Arc::new));
        let client = Self {
            socket: socket.to_owned(),
            uid,
            process,
        };
        client
            .exchange_on(stream, &Request::Hello, &mut |_: Message<DaemonReply>| true)
            .is_ok()
            .then_some(client)
    }

    /// For one that has stored everything. Until it has ended it has files open in the stores, and
    /// their disk cannot be taken away.
    pub fn await_end(&self) {
        if let Some(process) = &self.process {
            let timeout = Timespec {
                tv_sec: 5,
                tv_nsec: 0,
            };
            let _ = rustix::event::poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&timeout));
        }
    }

    /// It becomes readable when the daemon ends.
    pub fn process(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        self.process.as_ref().map(AsFd::as_fd)
    }

    /// For any request but a command.
    pub fn request(
        &self,
        request: &Request,
        mut accept: impl FnMut(DaemonReply) -> bool,
    ) -> Result<()> {
        self.exchange(request, &mut |message| match message {
            Message::Reply(reply) => accept(reply),
            Message::Notice(_) | Message::Output(_) => true,
        })
    }

    /// The daemon of a remote mount sends the command on to its server.
    pub fn ask<C: Command>(
        &self,
        through: Viewpoint,
        command: C,
        sink: Sink<C::Reply>,
    ) -> Result<()> {
        let request = Request::Ask {
            through,
            command: command.into(),
        };
        let Some(address) = self.ask_or_refer(&request, sink)? else {
            return Ok(());
        };
        let Request::Ask { through, command } = request else {
            unreachable!("it was made above")
        };
        let mount_point = match &through {
            Viewpoint::Mount(point) => Some(point.0.as_path()),
            Viewpoint::Branch(_) => None,
        };
        remote::exchange(&address, mount_point, command, sink)
    }

    /// Returns the address of the server to ask instead, if the daemon is that of a remote mount.
    pub fn ask_or_refer<R: DeserializeOwned>(
        &self,
        request: &Request,
        sink: Sink<R>,
    ) -> Result<Option<Address>> {
        let mut elsewhere = None;
        self.exchange(request, &mut |message| match message {
            Message::Notice(Notice::Elsewhere(address)) => {
                elsewhere = Some(*address);
                true
            }
            message => sink(message),
        })?;
        Ok(elsewhere)
    }

    fn exchange<R: DeserializeOwned>(&self, request: &Request, sink: Sink<R>) -> Result<()> {
        let exchanged = address::connect(&self.socket)
            .and_then(|stream| self.exchange_on(stream, request, sink));
        exchanged.map_err(|error| {
            Failure::new(
                format!("the daemon stopped answering: {error}"),
                "see its log in the state directory, and mount again",
            )
        })?
    }

    fn exchange_on<R: DeserializeOwned>(
        &self,
        stream: UnixStream,
        request: &Request,
        sink: Sink<R>,
    ) -> io::Result<Result<()>> {
        // In a user namespace, this user has another number than the table of mounts shows.
        if ![self.uid, this_user().uid].contains(&peer(&stream)?.uid) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        // A refusal may have been sent, and the socket closed, before the request was read.
        let _ = descriptor::send(&stream, request).and_then(|()| send(&stream, request));
        hear(BufReader::new(&stream), sink)
    }
}

pub trait Handler: Send + Sync + 'static {
    fn handle(&self, caller: &Caller, request: Request, outbox: &mut Outbox) -> Result<()>;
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
    std::thread::Builder::new()
        .name("annal-control".into())
        .spawn(move || {
            let mut connections: Vec<(u32, std::thread::JoinHandle<()>)> = Vec::new();
            for stream in listener.incoming().flatten() {
                let Ok(caller) = peer(&stream) else { continue };
                connections.retain(|(_, thread)| !thread.is_finished());
                let most = if caller.uid == this_user().uid {
                    MAX_OWN_CONNECTIONS
                } else {
                    MAX_CONNECTIONS
                };
                if connections
                    .iter()
                    .filter(|(uid, _)| *uid == caller.uid)
                    .count()
                    >= most
                {
                    let refusal = Failure::new(
                        format!("{most} of your commands are already running on this volume"),
                        "wait for one to finish",
                    );
                    Outbox::answer(&stream, |_| Err(refusal));
                    continue;
                }
                let uid = caller.uid;
                let handler = handler.clone();
                let thread = std::thread::Builder::new()
                    .spawn(move || serve(Arc::new(stream), &caller, &*handler));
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
    // A job has its user's number, and must not have their rights.
    let is_trusted = caller.is_root() || caller.uid == this_user().uid;
    let is_a_job = is_trusted && annal_sandbox::may_be_inside(caller.pid);
    Outbox::answer(&*stream, |outbox| match request.map_err(unknown)? {
        _ if is_a_job => Err(Failure::new(
            "a job may not use annal's commands",
            "run this outside the job",
        )),
        request @ Request::Ask { .. } => {
            while_connected(stream.clone(), || handler.handle(caller, request, outbox))
        }
        request => handler.handle(caller, request, outbox),
    });
    handler.answered();
}
