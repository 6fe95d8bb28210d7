//! Taking connections, and carrying their frames.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use annal_env::sync::Mutex;
use annal_env::sync::atomic::Ordering;
use annal_fs::FileSystem;
use annal_wire::{
    Channel, Greeting, Hello, Identity, LEASE_TERM, MAX_FRAME_TO_SERVER_BYTES, MAX_HELLO_BYTES,
    Purpose, Refusal, ToServer, VERSIONS, Welcome, decode, encode,
};

use crate::{Claim, Connection, Served, Visitor};

/// One more ends the oldest, so that those who stall cannot shut out those who do not.
const MAX_HANDSHAKES: usize = 256;
const COMMANDS_PER_USER: usize = 16;
const MAX_COMMANDS: usize = 128;
/// One that has been cut off counts until it has been silent for a while.
const REPLICAS_PER_USER: usize = 64;
const MAX_REPLICAS: usize = 1024;
/// A command's output may wait for someone at a pager, but not for ever, since it holds up
/// `forget`.
const COMMAND_STALLS_FOR: Duration = Duration::from_secs(600);
/// With less than this for each client, memory matters more than the cost of fresh pages.
const CROWDED_BELOW_BYTES: usize = 2 << 20;
const CHANGES_QUEUED: usize = 8;
const STACK_BYTES: usize = 1 << 20;

/// Answers a command or a replica, whose frames are the program's own.
pub type Commands = Box<dyn Fn(&Arc<Served>, &Visitor, &Purpose, &mut Channel) + Send + Sync>;

/// The volumes that a listener offers.
pub trait Directory: Send + Sync {
    /// It may take a few seconds. `None` if there is none of that name.
    fn find(&self, hello: &Hello) -> Result<Option<Arc<Served>>, Refusal>;

    /// Where else clients can ask.
    fn servers(&self) -> Vec<String> {
        Vec::new()
    }
}

impl Directory for BTreeMap<String, Arc<Served>> {
    fn find(&self, hello: &Hello) -> Result<Option<Arc<Served>>, Refusal> {
        Ok(self.get(&hello.volume).cloned())
    }
}

pub struct Listener {
    volumes: Arc<dyn Directory>,
    identity: Identity,
    commands: Commands,
    /// Has the allocator give back what it keeps for the calling thread.
    tidy: fn(),
    handshakes: Mutex<VecDeque<Weak<TcpStream>>>,
    /// The user of each command that is running.
    running: Mutex<Vec<u32>>,
    /// And of each replica that is connected.
    replicas: Mutex<Vec<u32>>,
    /// Every connection, or `None` once it has been stopped.
    sockets: Mutex<Option<Vec<Weak<TcpStream>>>>,
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) {
    let started = std::thread::Builder::new()
        .name(name.into())
        .stack_size(STACK_BYTES)
        .spawn(work);
    started
        .map(drop)
        .unwrap_or_else(|error| tracing::warn!("cannot start a thread for a client: {error}"));
}

impl Listener {
    pub fn new(
        volumes: Arc<dyn Directory>,
        identity: Identity,
        commands: Commands,
        tidy: fn(),
    ) -> Arc<Self> {
        Arc::new(Self {
            volumes,
            identity,
            commands,
            tidy,
            handshakes: Mutex::default(),
            running: Mutex::default(),
            replicas: Mutex::default(),
            sockets: Mutex::new(Some(Vec::new())),
        })
    }

    /// Ends every connection, in a process that goes on. [`Self::run`] returns once its socket has
    /// been shut down too.
    pub fn stop(&self) {
        for socket in self
            .sockets
            .lock()
            .take()
            .iter()
            .flatten()
            .filter_map(Weak::upgrade)
        {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub fn run(self: Arc<Self>, socket: &TcpListener) {
        for accepted in socket.incoming() {
            if self.sockets.lock().is_none() {
                return;
            }
            // The process is out of descriptors, most likely.
            let Ok(socket) = accepted
                .map(Arc::new)
                .inspect_err(|_| std::thread::sleep(Duration::from_millis(50)))
            else {
                continue;
            };
            match &mut *self.sockets.lock() {
                Some(sockets) => {
                    sockets.retain(|socket| socket.strong_count() > 0);
                    sockets.push(Arc::downgrade(&socket));
                }
                None => return,
            }
            let mut handshakes = self.handshakes.lock();
            handshakes.retain(|socket| socket.strong_count() > 0);
            if handshakes.len() >= MAX_HANDSHAKES
                && let Some(oldest) = handshakes.pop_front().and_then(|oldest| oldest.upgrade())
            {
                let _ = oldest.shutdown(Shutdown::Both);
            }
            handshakes.push_back(Arc::downgrade(&socket));
            let listener = self.clone();
            spawn("annal-client", move || _ = listener.serve(socket));
        }
    }

    fn serve(&self, socket: Arc<TcpStream>) -> std::io::Result<()> {
        let mut channel = Channel::accept(socket.clone(), &self.identity)?;
        let hello = channel.receiver.receive(MAX_HELLO_BYTES)?;
        let greeted = self.greet(&mut channel, &hello, &socket);
        match greeted.or_else(|refusal| {
            channel
                .sender
                .send(&encode(&Greeting::Err(refusal)))
                .map(|()| None)
        })? {
            Some(connection) => carry(channel, connection, self.tidy),
            None => Ok(()),
        }
    }

    /// Runs a command to its end, or returns a mount's connection.
    fn greet(
        &self,
        channel: &mut Channel,
        hello: &[u8],
        socket: &Arc<TcpStream>,
    ) -> Result<Option<Arc<Connection>>, Refusal> {
        let (lowest, highest): (u16, u16) = decode(hello).unwrap_or_default();
        let hello = decode::<Hello>(hello)
            .filter(|_| lowest <= VERSIONS.1 && highest >= VERSIONS.0)
            .ok_or_else(|| {
                let cause = format!(
                    "the client speaks versions {lowest} to {highest} of the protocol, and the \
                     server {} to {}",
                    VERSIONS.0, VERSIONS.1
                );
                Refusal::denial(cause, "upgrade annal at the older end")
            })?;
        // A mount keeps its changes, and waits for the operator to put its volume back.
        let missing = || Refusal {
            is_denial: hello.expected.is_none(),
            ..Refusal::denial(
                format!("the server has no volume named {:?}", hello.volume),
                "check the name at the end of the URL",
            )
        };
        let served = &self.volumes.find(&hello)?.ok_or_else(missing)?;
        let volume = served.volume.log().keys().volume().0;
        if hello.expected.is_some_and(|expected| expected != volume) {
            let cause = format!("the name {} has been given to another volume", hello.volume);
            return Err(Refusal::for_now(
                cause,
                "serve the first one under that name again, or mount anew",
            ));
        }
        let claim = Claim::Key(channel.peer, hello.token.clone());
        let refused = |refusal: &Refusal| served.note_stranger(refusal);
        if let Purpose::Joining(secret) = &hello.purpose {
            served.join(secret, channel.peer).inspect_err(refused)?;
        }
        let let_in = |channel: &mut Channel, welcome, patience| {
            let welcome = Welcome {
                servers: self.volumes.servers(),
                ..welcome
            };
            self.handshakes
                .lock()
                .retain(|other| other.as_ptr() != Arc::as_ptr(socket));
            channel
                .be_patient(Some(patience))
                .and_then(|()| channel.sender.send(&encode(&Greeting::Ok(welcome))))
        };
        if let Some(id) = hello.session {
            let (connection, welcome) = served
                .connect(&claim, &hello.view, id)
                .inspect_err(refused)?;
            return Ok(let_in(channel, welcome, 3 * LEASE_TERM)
                .inspect_err(|_| connection.end())
                .ok()
                .map(|()| connection));
        }
        served.require_serving()?;
        let visitor = Visitor::admit(&served.volume, claim, &hello.view).inspect_err(refused)?;
        let principal = visitor.principal()?;
        let (all, what, for_each_user, in_all) = match hello.purpose {
            Purpose::Replica => (
                &self.replicas,
                "machines with pinned folders",
                REPLICAS_PER_USER,
                MAX_REPLICAS,
            ),
            _ => (&self.running, "commands", COMMANDS_PER_USER, MAX_COMMANDS),
        };
        let mut running = all.lock();
        let own = running.iter().filter(|user| **user == principal.author);
        if running.len() >= in_all || own.count() >= for_each_user {
            let cause = format!(
                "the server takes at most {for_each_user} {what} for a user, and {in_all} in all"
            );
            return Err(Refusal::for_now(cause, "wait for one to finish"));
        }
        running.push(principal.author);
        drop(running);
        let user = principal.name.clone();
        let is_admin = principal.caller.is_root();
        let welcome = Welcome {
            version: VERSIONS.1,
            user,
            is_admin,
            read_only: visitor.read_only,
            applied: None,
            keeps_locks: false,
            usage: visitor.files.usage(),
            servers: Vec::new(),
            volume,
        };
        if let_in(channel, welcome, COMMAND_STALLS_FOR).is_ok() {
            served.commands.fetch_add(1, Ordering::Relaxed);
            (self.commands)(served, &visitor, &hello.purpose, channel);
            served.commands.fetch_sub(1, Ordering::Relaxed);
        }
        let mut running = all.lock();
        if let Some(own) = running.iter().position(|user| *user == principal.author) {
            running.swap_remove(own);
        }
        Ok(None)
    }
}

fn carry(channel: Channel, connection: Arc<Connection>, tidy: fn()) -> std::io::Result<()> {
    let _ = connection.outbox.closer.set(Box::new(channel.closer()));
    let close = channel.closer();
    let Channel {
        mut sender,
        mut receiver,
        ..
    } = channel;
    let sending = connection.clone();
    spawn("annal-sender", move || {
        while sending
            .next_frame(true)
            .is_some_and(|frame| sender.send(&frame).is_ok())
        {}
        sending.end();
        close();
    });
    // Changes wait for a large transaction, and pings and reads must not wait with them.
    let mut changes_apart = None;
    let is_of_changes = |frame: &[u8]| {
        matches!(
            decode(frame),
            Some(ToServer::Changes { .. } | ToServer::Goodbye)
        )
    };
    while !connection.is_over() {
        match receiver.receive(MAX_FRAME_TO_SERVER_BYTES) {
            Ok(frame)
                if (changes_apart.is_some() || connection.session.visitor.files.is_gated())
                    && is_of_changes(&frame) =>
            {
                let queue = changes_apart.get_or_insert_with(|| {
                    let (queue, frames) = mpsc::sync_channel::<Vec<u8>>(CHANGES_QUEUED);
                    let connection = connection.clone();
                    spawn("annal-changes", move || {
                        for frame in frames.iter() {
                            connection.receive(&frame);
                        }
                    });
                    queue
                });
                queue.send(frame).unwrap_or_else(|_| connection.end());
            }
            Ok(frame) => {
                let is_crowded =
                    connection.served.allowance_bytes.load(Ordering::Relaxed) < CROWDED_BELOW_BYTES;
                let is_large = frame.len() > 16 << 10;
                connection.receive(&{ frame });
                if is_crowded && is_large {
                    tidy();
                }
            }
            Err(error) if error.kind() == ErrorKind::FileTooLarge => {
                connection.outbox.refuse(Refusal::for_now(
                    "a frame is larger than 1 MiB",
                    "upgrade annal at both ends",
                ));
            }
            Err(_) => break,
        }
    }
    connection.end();
    Ok(())
}
