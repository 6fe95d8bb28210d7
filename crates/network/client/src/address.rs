//! Finding the server that has a volume.
//!
//! Handshakes overlap, so that a server which hangs delays nobody. Greetings go one at a time,
//! since a second that reached the same server would end the first one's connection.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use annal_wire::{
    Attachment, Channel, ConnectError, Greeting, Hello, Identity, MAX_HELLO_BYTES, MAX_SERVERS,
    PublicKey, Purpose, Refusal, VERSIONS, Welcome, decode, encode,
};
use serde::{Deserialize, Serialize};

/// How long a server has before the next is tried beside it.
const STAGGER: Duration = Duration::from_millis(250);
/// Once one server has answered, the others get this much longer than four times what it took.
const STRAGGLERS_WITHIN: Duration = Duration::from_secs(1);
/// Longer than a cluster takes to replace a server.
const PASSING_WITHIN: Duration = Duration::from_secs(20);
/// Openings queue when many volumes are wanted at once.
const OPENING_WITHIN: Duration = Duration::from_secs(120);
const PASSING_RETRY_AFTER: Duration = Duration::from_millis(100);
const MAX_REDIRECTS: usize = 4;

/// A served volume, and who asks for it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    /// Each is `HOST:PORT`. They are tried in turn, and their names are looked up anew each time.
    pub hosts: Vec<String>,
    pub volume: String,
    pub server_key: PublicKey,
    pub identity: Identity,
    pub token: Option<String>,
    pub view: Attachment,
    /// Clones share it.
    pub learnt: Arc<Mutex<Learnt>>,
}

/// What the last welcome said.
#[derive(Default, Serialize, Deserialize)]
pub struct Learnt {
    /// Of a cluster. They must have the same key.
    servers: Vec<String>,
    volume: Option<[u8; 16]>,
}

fn unreachable(host: &str, error: std::io::Error) -> Refusal {
    Refusal::for_now(
        format!("{host} does not answer as an annal server: {error}"),
        "check the address, and that `annal serve` runs there",
    )
}

impl Address {
    pub fn url(&self) -> String {
        format!("annal://{}/{}", self.hosts.join(","), self.volume)
    }

    /// Without a session it is for a command. It waits for a volume that is changing hands.
    pub fn connect(&self, session: Option<u128>) -> Result<(Channel, Welcome), Refusal> {
        self.connect_for(session, Purpose::Files)
    }

    pub fn connect_for(
        &self,
        session: Option<u128>,
        purpose: Purpose,
    ) -> Result<(Channel, Welcome), Refusal> {
        let volume = self.volume.clone();
        let token = self.token.clone();
        let view = self.view.clone();
        let expected = self.learnt().volume;
        let began = Instant::now();
        let hello = encode(&Hello {
            versions: VERSIONS,
            volume,
            token,
            view,
            session,
            expected,
            purpose,
        });
        let patience = |refusal: &Refusal| {
            if refusal.is_opening {
                OPENING_WITHIN
            } else {
                PASSING_WITHIN
            }
        };
        loop {
            match self.ask_around(self.candidates(session), &hello) {
                Err(refusal) if refusal.is_passing && began.elapsed() < patience(&refusal) => {
                    std::thread::sleep(
                        PASSING_RETRY_AFTER + began.elapsed().min(PASSING_WITHIN) / 16,
                    );
                }
                Ok((channel, welcome)) => {
                    let servers = welcome.servers.iter().take(MAX_SERVERS).cloned().collect();
                    *self.learnt() = Learnt {
                        servers,
                        volume: Some(welcome.volume),
                    };
                    return Ok((channel, welcome));
                }
                refused => return refused,
            }
        }
    }

    /// A server that has given the name to another volume then refuses.
    pub(crate) fn expect(&self, volume: Option<[u8; 16]>) {
        self.learnt().volume = volume;
    }

    /// As far as is known from a welcome.
    pub fn is_in_cluster(&self) -> bool {
        !self.learnt().servers.is_empty()
    }

    fn learnt(&self) -> std::sync::MutexGuard<'_, Learnt> {
        self.learnt.lock().expect("no holder panics")
    }

    fn candidates(&self, session: Option<u128>) -> VecDeque<String> {
        let mut hosts = VecDeque::from(self.hosts.clone());
        // Any server can take a reader, so readers spread over those that they name.
        if let Some(session) = session.filter(|_| self.view.read_only || self.view.at.is_some()) {
            hosts.rotate_left((session % hosts.len().max(1) as u128) as usize);
        }
        hosts.extend(
            self.learnt()
                .servers
                .iter()
                .filter(|host| !self.hosts.contains(host))
                .cloned(),
        );
        hosts
    }

    fn ask_around(
        &self,
        mut waiting: VecDeque<String>,
        hello: &[u8],
    ) -> Result<(Channel, Welcome), Refusal> {
        let (report, reports) = mpsc::channel();
        let mut calling = Vec::new();
        let mut told = None::<Refusal>;
        let mut silence = None;
        let mut redirects = 0;
        let mut patience = Duration::MAX;
        while !(waiting.is_empty() && calling.is_empty()) {
            if let Some(host) = waiting.pop_front() {
                let address = self.clone();
                let report = report.clone();
                let began = Instant::now();
                calling.push(host.clone());
                std::thread::spawn(move || {
                    _ = report.send((address.shake_hands(&host), began.elapsed(), host))
                });
            }
            let (channel, took, host) = match reports.recv_timeout(if waiting.is_empty() {
                patience
            } else {
                STAGGER
            }) {
                Ok(report) => report,
                Err(_) if waiting.is_empty() => break,
                Err(_) => continue,
            };
            if let Some(own) = calling.iter().position(|other| *other == host) {
                calling.swap_remove(own);
            }
            let refusal = match channel.and_then(|channel| {
                greet(channel, hello).map_err(|error| unreachable(&host, error))
            }) {
                Ok(Ok(welcomed)) => return Ok(welcomed),
                Ok(Err(refusal)) => refusal,
                Err(refusal) => {
                    silence = Some(refusal);
                    continue;
                }
            };
            patience = patience.min(STRAGGLERS_WITHIN + 4 * took);
            if let Some(holder) = refusal
                .holder
                .as_ref()
                .filter(|holder| !calling.contains(holder))
                && redirects < MAX_REDIRECTS
            {
                redirects += 1;
                waiting.retain(|other| other != holder);
                waiting.push_front(holder.clone());
            } else if refusal.holder.is_none() && !refusal.is_passing && redirects > 0 {
                // This is the holder's word, and the others would only send it back here.
                return Err(refusal);
            }
            let weight = |refusal: &Refusal| {
                (
                    refusal.is_denial,
                    !refusal.is_passing,
                    refusal.is_opening,
                    refusal.holder.is_none(),
                )
            };
            told = told.into_iter().chain([refusal]).max_by_key(weight);
        }
        Err(told.or(silence).unwrap_or_else(|| {
            Refusal::denial("the URL names no host", "write annal://HOST:PORT/NAME")
        }))
    }

    fn shake_hands(&self, host: &str) -> Result<Channel, Refusal> {
        Channel::connect(host, &self.identity, Some(self.server_key)).map_err(|error| match error {
            ConnectError::Failed(error) => unreachable(host, error),
            ConnectError::WrongKey => Refusal::for_now(
                format!(
                    "the server at {host} does not have the key {}",
                    self.server_key
                ),
                "someone may be posing as it; compare with `annal identity` there, and pass \
                 that as --server-key",
            ),
        })
    }
}

fn greet(
    mut channel: Channel,
    hello: &[u8],
) -> std::io::Result<Result<(Channel, Welcome), Refusal>> {
    channel.sender.send(hello)?;
    let greeting = channel.receiver.receive(MAX_HELLO_BYTES)?;
    let greeting = decode::<Greeting>(&greeting).ok_or(std::io::ErrorKind::InvalidData)?;
    channel
        .be_patient(None)
        .map(|()| greeting.map(|welcome| (channel, welcome)))
}
