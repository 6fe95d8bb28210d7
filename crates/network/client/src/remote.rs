//! A client, and what it knows of itself. The files above this one add what it does.

use std::sync::Arc;
use std::time::Duration;

use annal_env::Env;
use annal_env::sync::{Condvar, Mutex};
use annal_wire::{Refusal, ToServer};
use serde::{Deserialize, Serialize};

use crate::Options;
use crate::state::State;

pub struct Remote {
    core: Arc<Core>,
    /// Its calls give up soon once the server is known to be away.
    pub(crate) is_impatient: bool,
}

impl std::ops::Deref for Remote {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.core
    }
}

/// What the handles of one client share.
pub struct Core {
    pub(crate) env: Env,
    pub(crate) timeout: Duration,
    pub(crate) session: u128,
    memory_bytes: usize,
    pub(crate) state: Mutex<State>,
    /// For calls that wait.
    pub(crate) changed: Condvar,
    /// For the thread that sends.
    pub(crate) sendable: Condvar,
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
    /// When the first of that was written, in nanoseconds since 1970.
    pub pending_since: Option<i64>,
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
        let session = u128::from_le_bytes(options.env.random());
        Self::in_session(options, session)
    }

    pub(crate) fn in_session(options: Options, session: u128) -> Arc<Self> {
        let core = Arc::new(Core {
            env: options.env.clone(),
            timeout: options.timeout,
            memory_bytes: options.memory_bytes,
            session,
            state: Mutex::new(State::new(options)),
            changed: Condvar::new(),
            sendable: Condvar::new(),
        });
        Arc::new(Self {
            core,
            is_impatient: false,
        })
    }

    /// The same client, for the calls that must not hold up a pinned folder.
    pub fn impatient(&self) -> Self {
        Self {
            core: self.core.clone(),
            is_impatient: true,
        }
    }

    /// Says after how long impatient calls give up, or with `None` that the server is there.
    pub fn set_away(&self, patience: Option<Duration>) {
        let gives_up_at = patience.map(|patience| self.env.uptime() + patience);
        let mut state = self.state.lock();
        state.gives_up_at = gives_up_at.map(|time| state.gives_up_at.unwrap_or(time).min(time));
        self.changed.notify_all();
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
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
            pending_since: state
                .parked
                .changes()
                .next()
                .or(state.queue.first_pending())
                .map(|first| first.time.as_nanos() as i64),
            awaits_room: state.parked.is_waiting(&state.queue),
            round_trips: state.link.round_trips,
            round_trip_micros: state.link.round_trip.as_micros() as u64,
            unsent_branches: state.losses.branches.clone(),
            dropped_changes: state.losses.dropped.saturating_add(state.losses.withdrawn),
        }
    }

    /// How often changes that had been accepted here have not reached their branch.
    pub fn losses(&self) -> u64 {
        self.state.lock().losses.count
    }

    /// Ends the session, so that nobody waits for its leases. What has not been synced is lost.
    pub fn leave(&self) {
        let mut state = self.state.lock();
        state.link.is_leaving = true;
        state.link.frames.push_back(ToServer::Goodbye);
        self.sendable.notify_all();
        self.changed
            .wait_while_for(&mut state, |state| state.link.is_up, Duration::from_secs(2));
    }
}
