//! The clock, randomness and threads.
//!
//! Every layer takes these from an [`Env`] and never from the operating system, so a test can run
//! the real code and replay it from a seed. An async runtime was rejected: the hot path is a
//! blocking kernel request.

mod interruption;
mod pool;
mod stopwatch;
pub mod sync;
mod threads;
mod urgency;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

pub use interruption::{interruptible, is_interrupted, uninterruptible};
pub use stopwatch::{Lap, Stopwatch};
pub use threads::{Threads, Waiter, Work};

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
    threads: Arc<dyn Threads>,
}

impl Env {
    /// The real machine.
    pub fn system() -> Self {
        Self::new(
            Arc::new(SystemClock(Instant::now())),
            Arc::new(SystemRandom),
            Arc::new(threads::SystemThreads::new()),
        )
    }

    pub fn new(clock: Arc<dyn Clock>, random: Arc<dyn Random>, threads: Arc<dyn Threads>) -> Self {
        Self {
            clock,
            random,
            threads,
        }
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
        rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime)
            .try_into()
            .unwrap_or_default()
    }

    pub fn give_way(&self) {
        self.clock.give_way();
        self.rest();
    }

    /// Says that someone is waiting for a short request.
    pub fn note_request(&self) {
        self.threads.note_request();
    }

    /// Whether [`Self::note_request`] has been called in the last `span`.
    pub fn had_request_within(&self, span: Duration) -> bool {
        self.threads.had_request_within(span)
    }

    /// Has background work go without rests for a while.
    pub fn hurry(&self, span: Duration) {
        self.threads.hurry(span);
    }

    /// In the background, sleeps a little if requests are coming. Call it often, with no lock that
    /// a short one takes.
    pub fn rest(&self) {
        self.threads.rest();
    }

    pub fn random<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.random.fill(&mut bytes);
        bytes
    }

    pub fn sleep(&self, span: Duration) {
        self.threads.sleep(span);
    }

    /// Waits for something that another process must do, such as the answer of a server.
    pub fn wait<T>(&self, condvar: &sync::Condvar, guard: &mut sync::MutexGuard<T>) {
        self.threads
            .wait(&mut threads::OnCondvar { condvar, guard });
    }

    /// Runs `work` on all of the items at once.
    pub fn map_in_parallel<I: Send, T: Send>(
        &self,
        items: Vec<I>,
        work: impl Fn(I) -> T + Sync,
    ) -> Vec<T> {
        let mut results: Vec<Option<T>> = items.iter().map(|_| None).collect();
        let work = &work;
        let mut works: Vec<Work> = Vec::new();
        for (item, result) in items.into_iter().zip(&mut results) {
            works.push(Box::new(move || *result = Some(work(item))));
        }
        self.threads.run_all(works);
        results
            .into_iter()
            .map(|result| result.expect("all have ended"))
            .collect()
    }

    /// Runs long work, and all that it spawns, so that short requests go first.
    pub fn in_background<T>(&self, work: impl FnOnce() -> T) -> T {
        let was_background = self.threads.set_background(true);
        let result = work();
        self.threads.set_background(was_background);
        result
    }

    /// Starts `work` without queueing it. Callers bound how much they have running, and hold no
    /// lock that it takes.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) {
        self.threads.spawn(Box::new(work));
    }
}

struct SystemClock(Instant);

impl Clock for SystemClock {
    fn wall(&self) -> WallNanos {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .map_or(0, |since| since.as_nanos().try_into().unwrap_or(i64::MAX))
    }

    fn steady(&self) -> Duration {
        self.0.elapsed()
    }

    fn uptime(&self) -> Duration {
        rustix::time::clock_gettime(rustix::time::ClockId::Boottime)
            .try_into()
            .unwrap_or_default()
    }
}

struct SystemRandom;

impl Random for SystemRandom {
    fn fill(&self, bytes: &mut [u8]) {
        // The generator of the TLS library takes 30 ms to seed, which every command would pay.
        getrandom::fill(bytes).expect("the system has a source of randomness");
    }
}
