//! Frames over TLS. One thread may send while another receives, and neither holds a lock while it
//! waits.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustls::Connection;

use crate::{HANDSHAKE_WITHIN, Identity, PublicKey, tls};

const BUFFER_BYTES: usize = 64 << 10;

pub struct Channel {
    pub sender: Sender,
    pub receiver: Receiver,
    pub peer: PublicKey,
}

pub struct Sender {
    socket: Arc<TcpStream>,
    tls: Arc<Mutex<Connection>>,
    sealed: Vec<u8>,
}

pub struct Receiver {
    socket: Arc<TcpStream>,
    tls: Arc<Mutex<Connection>>,
    sealed: Vec<u8>,
    unread: std::ops::Range<usize>,
    /// Until it is taken away, the peer cannot hold on by sending a byte now and then.
    deadline: Option<Instant>,
}

#[derive(Debug)]
pub enum ConnectError {
    WrongKey,
    Failed(io::Error),
}

impl Channel {
    /// With no `expected` key, whoever answers is believed.
    pub fn connect(
        address: &str,
        identity: &Identity,
        expected: Option<PublicKey>,
    ) -> Result<Self, ConnectError> {
        let mut socket = Err(ErrorKind::AddrNotAvailable.into());
        for address in address.to_socket_addrs().map_err(ConnectError::Failed)? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, HANDSHAKE_WITHIN / 2));
        }
        socket
            .and_then(|socket| Self::shake_hands(Arc::new(socket), tls::client(identity, expected)))
            .map_err(
                |error| match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                    Some(rustls::Error::InvalidCertificate(_)) => ConnectError::WrongKey,
                    _ => ConnectError::Failed(error),
                },
            )
    }

    pub fn accept(socket: Arc<TcpStream>, identity: &Identity) -> io::Result<Self> {
        Self::shake_hands(socket, tls::server(identity))
    }

    fn shake_hands(
        socket: Arc<TcpStream>,
        tls: Result<Connection, rustls::Error>,
    ) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(HANDSHAKE_WITHIN))?;
        let tls = Arc::new(Mutex::new(tls.map_err(io::Error::other)?));
        tls.lock().set_buffer_limit(None);
        let mut sender = Sender {
            socket: socket.clone(),
            tls: tls.clone(),
            sealed: Vec::new(),
        };
        let deadline = Some(Instant::now() + HANDSHAKE_WITHIN);
        let mut receiver = Receiver {
            socket,
            tls: tls.clone(),
            sealed: vec![0; BUFFER_BYTES],
            unread: 0..0,
            deadline,
        };
        while sender.write(&[]).map(|()| tls.lock().is_handshaking())? {
            if let Err(error) = receiver.advance() {
                // This sends the alert that tells the peer why.
                let _ = sender.write(&[]);
                return Err(error);
            }
        }
        let peer = tls
            .lock()
            .peer_certificates()
            .and_then(|keys| tls::key_in(keys.first()?));
        Ok(Self {
            sender,
            receiver,
            peer: peer.ok_or(ErrorKind::InvalidData)?,
        })
    }

    /// Ends the handshake's deadline. From then on a read or a write fails only if it stalls for
    /// this long.
    pub fn be_patient(&mut self, limit: Option<Duration>) -> io::Result<()> {
        self.receiver.deadline = None;
        self.sender
            .socket
            .set_read_timeout(limit)
            .and_then(|()| self.sender.socket.set_write_timeout(limit))
    }

    /// Returns what ends the connection, from any thread.
    pub fn closer(&self) -> impl Fn() + Send + Sync + use<> {
        let socket = self.sender.socket.clone();
        move || _ = socket.shutdown(Shutdown::Both)
    }
}

impl Sender {
    /// For watching whether the peer has hung up.
    pub fn socket(&self) -> Arc<TcpStream> {
        self.socket.clone()
    }

    fn write(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        let mut tls = self.tls.lock();
        if !parts.is_empty() {
            let slices: Vec<_> = parts.iter().map(|part| io::IoSlice::new(part)).collect();
            let taken = tls.writer().write_vectored(&slices)?;
            assert_eq!(
                taken,
                parts.iter().map(|part| part.len()).sum(),
                "its buffer has no limit"
            );
        }
        self.sealed.clear();
        while tls.wants_write() {
            tls.write_tls(&mut self.sealed)?;
        }
        drop(tls);
        (&*self.socket).write_all(&self.sealed)
    }

    pub fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        let (first, rest) = frame.split_at(frame.len().min(BUFFER_BYTES));
        self.write(&[&(frame.len() as u32).to_le_bytes(), first])?;
        for part in rest.chunks(BUFFER_BYTES) {
            self.write(&[part])?;
        }
        Ok(())
    }
}

impl Receiver {
    /// Gives TLS some more bytes.
    fn advance(&mut self) -> io::Result<()> {
        if self.unread.is_empty() {
            if let Some(deadline) = self.deadline {
                let left = deadline
                    .checked_duration_since(Instant::now())
                    .filter(|left| !left.is_zero());
                self.socket
                    .set_read_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
            }
            self.unread = match (&*self.socket).read(&mut self.sealed) {
                Ok(0) => {
                    return Err(io::Error::new(
                        ErrorKind::UnexpectedEof,
                        "the connection was closed",
                    ));
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Err(ErrorKind::TimedOut.into());
                }
                read => 0..read?,
            };
        }
        let mut tls = self.tls.lock();
        self.unread.start += tls.read_tls(&mut &self.sealed[self.unread.clone()])?;
        tls.process_new_packets()
            .map(drop)
            .map_err(io::Error::other)
    }

    fn fill(&mut self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let read = self.tls.lock().reader().read(bytes);
            match read {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => bytes = &mut bytes[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.advance()?,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Like [`Self::receive`], and it fails unless all of the frame has come in time.
    pub fn receive_by(&mut self, deadline: Instant, max_bytes: usize) -> io::Result<Vec<u8>> {
        let patience = self.socket.read_timeout()?;
        self.deadline = Some(deadline);
        let frame = self.receive(max_bytes);
        self.deadline = None;
        self.socket.set_read_timeout(patience).and(frame)
    }

    /// A frame that is too long gives `FileTooLarge`, before any of it is read.
    pub fn receive(&mut self, max_bytes: usize) -> io::Result<Vec<u8>> {
        let mut length = [0; 4];
        self.fill(&mut length)?;
        let length =
            Some(u32::from_le_bytes(length) as usize).filter(|length| *length <= max_bytes);
        let mut frame = vec![0; length.ok_or(ErrorKind::FileTooLarge)?];
        self.fill(&mut frame).map(|()| frame)
    }
}
