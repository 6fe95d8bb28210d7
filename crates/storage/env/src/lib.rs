//! The clock, randomness and threads.
//!
//! Every layer takes these from an [`Env`] and never from the operating system, so a test can run the real code on
//! one thread and replay it from a seed. An async runtime was rejected: the hot path is a blocking kernel request.

mod interruption;
mod pool;
mod urgency;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

pub use interruption::{interruptible, is_interrupted, uninterruptible};

/// Nanoseconds since 1970, by a clock that may be wrong or jump.
pub type WallNanos = i64;

/// A source of time.
pub trait Clock: Send + Sync {
    /// The time of day. It names moments and never orders them.
    fn wall(&self) -> WallNanos;
    /// Time since some fixed point. It never goes back.
    fn steady(&self) -> Duration;
    /// Like [`Self::steady`], and it goes on while the machine sleeps.
    fn uptime(&self) -> Duration {
        self.steady()
    }
    /// Called by long work at points where it holds nothing that others wait for.
    fn give_way(&self) {}
}

/// A source of random bytes, good enough for keys.
pub trait Random: Send + Sync {
    fn fill(&self, bytes: &mut [u8]);
}

/// What the code may ask of the machine, apart from storage.
#[derive(Clone)]
pub struct Env {
    clock: Arc<dyn Clock>,
    random: Arc<dyn Random>,
    pool: Option<Arc<pool::Pool>>,
    pacer: Arc<urgency::Pacer>,
}

impl Env {
    /// The real machine.
    pub fn system() -> Self {
        Self {
            clock: Arc::new(SystemClock(Instant::now())),
            random: Arc::new(SystemRandom),
            pool: Some(Arc::default()),
            pacer: Arc::default(),
        }
    }

    /// A machine without threads: spawned work runs at once, on the caller's stack.
    pub fn single_threaded(clock: Arc<dyn Clock>, random: Arc<dyn Random>) -> Self {
        Self { clock, random, pool: None, pacer: Arc::default() }
    }

    pub fn wall(&self) -> WallNanos {
        self.clock.wall()
    }

    pub fn steady(&self) -> Duration {
        self.clock.steady()
    }

    pub fn uptime(&self) -> Duration {
        self.clock.uptime()
    }

    /// How long this thread has had a processor.
    pub fn thread_time(&self) -> Duration {
        rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
    }

    pub fn give_way(&self) {
        self.clock.give_way();
        self.rest();
    }

    /// Says that someone is waiting for a short request.
    pub fn note_request(&self) {
        if self.has_threads() && !urgency::is_background() {
            self.pacer.note_request(self.steady());
        }
    }

    /// Whether [`Self::note_request`] has been called in the last `span`.
    pub fn had_request_within(&self, span: Duration) -> bool {
        self.pacer.last_request().is_some_and(|time| self.steady() <= time + span)
    }

    /// Has background work go without rests for a while.
    pub fn hurry(&self, span: Duration) {
        self.pacer.hurry_until(self.steady() + span);
    }

    /// In the background, sleeps a little if requests are coming. Call it often, with no lock that a short one takes.
    pub fn rest(&self) {
        if urgency::is_background() {
            self.pacer.rest(|| self.steady(), std::thread::sleep);
        }
    }

    pub fn random<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.random.fill(&mut bytes);
        bytes
    }

    pub fn has_threads(&self) -> bool {
        self.pool.is_some()
    }

    /// Runs long work, and all that it spawns, so that short requests go first.
    pub fn in_background<T>(&self, work: impl FnOnce() -> T) -> T {
        if !self.has_threads() || urgency::is_background() {
            return work();
        }
        urgency::set_background(true);
        let result = work();
        urgency::set_background(false);
        result
    }

    /// Starts `work` without queueing it. Callers bound how much they have running, and hold no lock that it takes.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) {
        match &self.pool {
            Some(pool) => {
                let background = urgency::is_background();
                pool.spawn(Box::new(move || {
                    urgency::set_background(background);
                    work()
                }))
            }
            None => work(),
        }
    }
}

struct SystemClock(Instant);

impl Clock for SystemClock {
    fn wall(&self) -> WallNanos {
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos().try_into().unwrap_or(i64::MAX))
    }

    fn steady(&self) -> Duration {
        self.0.elapsed()
    }

    fn uptime(&self) -> Duration {
        rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().unwrap_or_default()
    }
}

struct SystemRandom;

impl Random for SystemRandom {
    fn fill(&self, bytes: &mut [u8]) {
        aws_lc_rs::rand::fill(bytes).expect("the system has a source of randomness");
    }
}
