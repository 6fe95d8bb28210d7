//! A replica's own connection to its server.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::time::Duration;

use annal_client::Address;
use annal_replica::{Link, Reply, Request};
use annal_volume::{Error, Result};
use annal_wire::{Channel, MAX_FRAME_TO_CLIENT_BYTES, Purpose, Refusal, Sender, decode, encode};
use parking_lot::Mutex;

pub const PING_EVERY: Duration = Duration::from_secs(1);
/// A server that says nothing for this long is taken to be gone.
const SILENCE: Duration = Duration::from_secs(3);
/// One that is there may take this long over what it was sent earlier.
const STALL: Duration = Duration::from_secs(120);
const REPLIES_QUEUED: usize = 32;

pub enum Event {
    News,
    Ended,
}

pub struct Connection {
    sender: Arc<Mutex<Sender>>,
    replies: mpsc::Receiver<Reply>,
    close: Box<dyn Fn() + Send>,
    _pinging: mpsc::Sender<()>,
}

impl Connection {
    pub fn open(
        address: &Address,
        tell: impl Fn(Event) + Send + 'static,
    ) -> std::result::Result<Self, Refusal> {
        let (mut channel, _) = address.connect_for(None, Purpose::Replica)?;
        let _ = channel.be_patient(Some(SILENCE));
        let _ = channel.sender.socket().set_write_timeout(Some(STALL));
        let [close, close_at_end] = [(); 2].map(|()| channel.closer());
        let Channel {
            sender,
            mut receiver,
            ..
        } = channel;
        let (heard, replies) = mpsc::sync_channel(REPLIES_QUEUED);
        std::thread::spawn(move || {
            while let Some(reply) = receiver
                .receive(MAX_FRAME_TO_CLIENT_BYTES)
                .ok()
                .and_then(|frame| decode(&frame))
            {
                match reply {
                    Reply::Ping => {}
                    Reply::News => tell(Event::News),
                    reply => {
                        if heard.send(reply).is_err() {
                            break;
                        }
                    }
                }
            }
            close_at_end();
            drop(heard);
            tell(Event::Ended);
        });
        let sender = Arc::new(Mutex::new(sender));
        let pinger = sender.clone();
        let (_pinging, stop) = mpsc::channel();
        std::thread::spawn(move || {
            while stop.recv_timeout(5 * PING_EVERY) == Err(RecvTimeoutError::Timeout)
                && pinger.lock().send(&encode(&Request::Ping)).is_ok()
            {}
        });
        Ok(Self {
            sender,
            replies,
            close: Box::new(close),
            _pinging,
        })
    }

    /// Returns what ends it, from any thread.
    pub fn closer(&self) -> impl Fn() + Send + use<> {
        let socket = self.sender.lock().socket();
        move || _ = socket.shutdown(std::net::Shutdown::Both)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        (self.close)();
    }
}

impl Link for Connection {
    fn send(&mut self, request: Request) -> Result<()> {
        self.sender
            .lock()
            .send(&encode(&request))
            .map_err(|_| Error::Stopped)
    }

    fn receive(&mut self, waits: bool) -> Result<Option<Reply>> {
        match self.replies.try_recv() {
            Ok(reply) => Ok(Some(reply)),
            Err(TryRecvError::Empty) if waits => {
                self.replies.recv().map(Some).map_err(|_| Error::Stopped)
            }
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(Error::Stopped),
        }
    }
}
