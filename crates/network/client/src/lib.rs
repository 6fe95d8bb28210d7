//! A served volume as a file system.
//!
//! A call is answered from the cache if leases cover it. A change is made in the cache, under an exclusive lease, and
//! queued. Asking the server at each open and close, as NFS does, was rejected: at 50 ms it is the whole cost.
//!
//! Apart from `address` and `dial`, nothing here touches a socket, so a simulation can drive it.

mod address;
mod blocks;
mod cache;
mod calls;
mod content;
mod dial;
mod disk;
mod files;
mod link;
mod locks;
mod names;
mod parked;
mod past;
mod prefetch;
mod queue;
mod reading;
mod recalls;
mod state;
mod turns;

use std::sync::Arc;
use std::time::Duration;

use annal_env::Env;
use annal_env::sync::{Condvar, Mutex};
use annal_fs::{Result, Rights};
use annal_wire::{Refusal, ToServer};
use serde::{Deserialize, Serialize};

pub use address::Address;
pub use dial::Line;
pub use disk::DiskCache;

pub struct Options {
    pub env: Env,
    pub memory_bytes: usize,
    pub disk: Option<Arc<DiskCache>>,
    /// How long a call waits while the server cannot be reached.
    pub timeout: Duration,
    pub marker: Option<Vec<u8>>,
    /// Who everything appears to belong to. With `None`, owners are numeric.
    pub shown_owner: Option<(u32, u32)>,
    /// It is in the server's own process. So it cannot outlive a change that has been made, and need not keep one.
    pub is_resident: bool,
}

pub struct Remote {
    env: Env,
    timeout: Duration,
    session: u128,
    state: Mutex<state::State>,
    /// For calls that wait.
    changed: Condvar,
    /// For the thread that sends.
    sendable: Condvar,
}

/// What a client knows of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub user: String,
    pub is_connected: bool,
    /// Why it is not.
    pub refusal: Option<Refusal>,
    pub read_only: bool,
    /// Written, and not yet durable.
    pub pending_bytes: u64,
    /// Whether some changes stay here until the volume has room for them.
    pub awaits_room: bool,
    /// How often a call has waited for an answer.
    pub round_trips: u64,
    pub round_trip_micros: u64,
    /// The branches that changes have gone to instead.
    pub unsent_branches: Vec<String>,
    /// Changes that could not be made even there.
    pub dropped_changes: u64,
}

impl Remote {
    /// It does nothing until it is connected. Call [`Self::tick`] several times a second.
    pub fn new(options: Options) -> Arc<Self> {
        Arc::new(Self {
            env: options.env.clone(),
            timeout: options.timeout,
            session: u128::from_le_bytes(options.env.random()),
            state: Mutex::new(state::State::new(options)),
            changed: Condvar::new(),
            sendable: Condvar::new(),
        })
    }

    pub fn session(&self) -> u128 {
        self.session
    }

    /// Never waits for the server.
    pub fn report(&self) -> Report {
        let state = self.state.lock();
        Report {
            user: state.user.clone(),
            is_connected: state.link.is_up,
            refusal: state.link.refusal.clone(),
            read_only: state.read_only,
            pending_bytes: state.queue.pending_bytes() + state.parked.bytes,
            awaits_room: state.parked.is_waiting(&state.queue),
            round_trips: state.link.round_trips,
            round_trip_micros: state.link.round_trip.as_micros() as u64,
            unsent_branches: state.losses.branches.clone(),
            dropped_changes: state.losses.dropped.saturating_add(state.losses.withdrawn),
        }
    }

    /// Returns once the server has made every change so far.
    pub fn drain(&self) -> Result<()> {
        let last = self.state.lock().queue.last_change;
        self.wait_until(|state| (state.queue.applied >= last).then_some(Ok(())))
    }

    /// How often changes that had been accepted here have not reached their branch.
    pub fn losses(&self) -> u64 {
        self.state.lock().losses.count
    }

    /// What this client may do with a node.
    pub fn rights(&self, node: annal_fs::NodeId) -> Result<Rights> {
        let reading = Rights::READ | Rights::PASS;
        self.run(|state| match annal_wire::is_made_up(node) {
            true => Ok(reading),
            false => Ok(state.node(node, Rights::NONE)?.rights & if state.read_only { reading } else { Rights::ALL }),
        })
    }

    /// Returns whether the server has a file exactly as this client would read it. It waits until that can be so.
    pub fn is_same_on_server(&self, node: annal_fs::NodeId) -> bool {
        let check = |state: &mut state::State| {
            let is_file = state.node(node, Rights::READ)?.attributes.kind == annal_fs::Kind::File;
            state.require_arrived(node).map(|()| is_file && state.open.get(&node).is_none_or(|file| !file.is_spoilt))
        };
        !annal_wire::is_made_up(node) && self.run(check) == Ok(true)
    }

    /// Differs whenever a file's content does, and stays when only its name or attributes change.
    pub fn content_version(&self, node: annal_fs::NodeId) -> Option<u64> {
        if annal_wire::is_made_up(node) {
            return None;
        }
        let version = self.run(|state| {
            let fact = state.node(node, Rights::NONE)?;
            if fact.content_version.is_some() || !fact.rights.has(Rights::READ) {
                return Ok(fact.content_version);
            }
            // It was written here, and only the server can number it.
            let changed_at = state.cache.add(node).changed_at;
            state.cache.doubt(node, changed_at);
            Ok(state.node(node, Rights::NONE)?.content_version)
        });
        version.ok().flatten()
    }

    /// Ends the session, so that nobody waits for its leases. What has not been synced is lost.
    pub fn leave(&self) {
        let mut state = self.state.lock();
        state.link.is_leaving = true;
        state.link.frames.push_back(ToServer::Goodbye);
        self.sendable.notify_all();
        self.changed.wait_while_for(&mut state, |state| state.link.is_up, Duration::from_secs(2));
    }
}
