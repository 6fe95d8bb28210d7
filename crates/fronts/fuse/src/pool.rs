//! Which of the threads listen to the kernel.
//!
//! When several wait on the device, the kernel wakes them in turn, so each request starts on a cold
//! core after a sleep. Here one thread serves everything while it keeps up, and the others are
//! parked. One of them steps in when the listener is stuck or says that it is about to be.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use annal_fs::{Acting, Requester};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// How long a request may keep others waiting before another thread listens.
const STUCK_AFTER: Duration = Duration::from_millis(2);
/// After this many looks that find nothing happening, every thread listens, so that an idle mount
/// needs no timer.
const LOOKS_BEFORE_IDLE: u32 = 25;
/// A program's next request usually comes sooner than a thread could sleep and wake.
const SPIN: Duration = Duration::from_micros(60);
/// A thread that spins cannot be woken. If it has lost the processor for this long, others have
/// work for it, and sleeping gets the next request served sooner for a while.
const OUTRUN: Duration = Duration::from_micros(700);
const SLEEP_INSTEAD_FOR: Duration = Duration::from_millis(100);
/// For this many requests after one from another process, several are taken to be at work.
const CROWDED_REQUESTS: u64 = 64;

#[derive(Default)]
pub(crate) struct Pool {
    threads: usize,
    device: OnceLock<OwnedFd>,
    state: Mutex<State>,
    wanted: Condvar,
    lookout_wanted: Condvar,
}

#[derive(Default)]
struct State {
    /// Threads that are serving a request or are parked. The rest are listening.
    occupied: usize,
    parked: usize,
    requests: u64,
    /// Whether one of the parked threads is keeping time.
    has_lookout: bool,
    idle: bool,
    last_process: u32,
    crowded_until: u64,
    outrun_at: Option<Instant>,
}

/// Held while a request is served. Drop it after the reply.
pub(crate) struct Turn<'a> {
    pool: &'a Pool,
    requester: Option<Requester>,
    /// Whether its thread listens afterwards even if another does.
    stays: Cell<bool>,
    _acting: Acting,
}

impl Pool {
    pub fn new(threads: usize) -> Self {
        Self {
            threads,
            ..Self::default()
        }
    }

    pub fn watch(&self, device: OwnedFd) {
        let _ = self.device.set(device);
    }

    pub fn serve(&self, request: &fuser::Request) -> Turn<'_> {
        let process = request.pid();
        let requester = crate::convert::requester(request);
        let mut state = self.state.lock();
        state.occupied += 1;
        state.requests += 1;
        state.idle = false;
        if process != 0 && std::mem::replace(&mut state.last_process, process) != process {
            state.crowded_until = state.requests + CROWDED_REQUESTS;
        }
        Turn {
            pool: self,
            requester: requester.clone(),
            stays: Cell::new(false),
            _acting: Acting::new(requester),
        }
    }

    fn has_request(&self) -> bool {
        let ready = |device| {
            poll(
                &mut [PollFd::new(device, PollFlags::IN)],
                Some(&Timespec::default()),
            ) != Ok(0)
        };
        self.device.get().is_none_or(ready)
    }

    fn park(&self, state: &mut MutexGuard<State>) {
        self.wanted
            .wait_while(state, |state| state.has_lookout && !state.idle);
        state.has_lookout = true;
        let mut quiet_looks = 0;
        while !state.idle {
            let requests = state.requests;
            let called = !self.lookout_wanted.wait_for(state, STUCK_AFTER).timed_out();
            quiet_looks = if state.requests == requests {
                quiet_looks + 1
            } else {
                0
            };
            if state.occupied == self.threads && (called || quiet_looks > 0) {
                break;
            }
            state.idle = quiet_looks >= LOOKS_BEFORE_IDLE;
        }
        state.has_lookout = false;
        self.wanted.notify_one();
    }
}

impl Turn<'_> {
    /// Whether nearly every thread is stuck in a request.
    pub fn is_short_handed(&self) -> bool {
        let state = self.pool.state.lock();
        state.occupied - state.parked > self.pool.threads * 3 / 4
    }

    /// Runs work that may wait for a store. If few threads are left it gets one of its own, so that
    /// `df` and `stat` are still served. The kernel has only one such request for each waiting
    /// process, and 64 of its own.
    pub fn may_wait(&self, work: impl FnOnce() + Send + 'static) {
        let requester = self.requester.clone();
        let work = move || {
            let _acting = Acting::new(requester);
            work()
        };
        if self.is_short_handed() {
            drop(std::thread::spawn(work))
        } else {
            work()
        }
    }

    /// Says that this request will take a while, so that another thread listens if anyone would
    /// have to wait.
    pub fn will_be_slow(&self) {
        let state = self.pool.state.lock();
        let alone = state.occupied == self.pool.threads;
        let crowded = state.requests < state.crowded_until;
        drop(state);
        if alone && (crowded || self.pool.has_request()) {
            self.pool.lookout_wanted.notify_one();
        }
    }

    /// The same, where the next requests are likely to be slow too. Parking and calling a thread for
    /// each would cost more than the kernel's waking them in turn.
    pub fn is_one_of_many_slow(&self) {
        let state = self.pool.state.lock();
        self.stays.set(state.requests < state.crowded_until);
        drop(state);
        self.will_be_slow();
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        let another_listens = state.occupied < self.pool.threads;
        if another_listens && !self.stays.get() {
            state.parked += 1;
            self.pool.park(&mut state);
            state.parked -= 1;
        }
        state.occupied -= 1;
        let start = Instant::now();
        if another_listens
            || self.stays.get()
            || state
                .outrun_at
                .is_some_and(|at| start < at + SLEEP_INSTEAD_FOR)
        {
            return;
        }
        drop(state);
        while !self.pool.has_request() && start.elapsed() < SPIN {
            std::thread::yield_now();
        }
        if start.elapsed() > OUTRUN {
            self.pool.state.lock().outrun_at = Some(start);
        }
    }
}
