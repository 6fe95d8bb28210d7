//! Starting work, waiting, and letting short requests go first.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::pool::Pool;
use crate::sync::{Condvar, MutexGuard};
use crate::urgency::{self, Pacer};

pub type Work<'a> = Box<dyn FnOnce() + Send + 'a>;

/// A source of threads. The methods that have a default only decide who goes first.
pub trait Threads: Send + Sync {
    fn spawn(&self, work: Work<'static>);

    /// Runs them side by side, and returns when all have ended.
    fn run_all(&self, works: Vec<Work>);

    fn sleep(&self, span: Duration);

    /// Returns once others have had their turn. The caller then looks at its condition again.
    fn wait(&self, waiter: &mut dyn Waiter) {
        waiter.park();
    }

    fn note_request(&self) {}

    fn had_request_within(&self, _span: Duration) -> bool {
        false
    }

    fn hurry(&self, _span: Duration) {}

    fn rest(&self) {}

    /// Returns what this thread was before.
    fn set_background(&self, _is_background: bool) -> bool {
        false
    }
}

/// A thread that holds a lock, and waits for a condition.
pub trait Waiter {
    fn park(&mut self);

    /// Runs `others` with the lock let go.
    fn unlocked(&mut self, others: &mut dyn FnMut());
}

pub(crate) struct OnCondvar<'a, 'g, T> {
    pub condvar: &'a Condvar,
    pub guard: &'a mut MutexGuard<'g, T>,
}

impl<T> Waiter for OnCondvar<'_, '_, T> {
    fn park(&mut self) {
        self.condvar.wait(self.guard);
    }

    fn unlocked(&mut self, others: &mut dyn FnMut()) {
        MutexGuard::unlocked(self.guard, others);
    }
}

pub(crate) struct SystemThreads {
    pool: Arc<Pool>,
    pacer: Pacer,
    started: Instant,
}

impl SystemThreads {
    pub fn new() -> Self {
        Self {
            pool: Arc::default(),
            pacer: Pacer::default(),
            started: Instant::now(),
        }
    }
}

impl Threads for SystemThreads {
    fn spawn(&self, work: Work<'static>) {
        let is_background = urgency::is_background();
        self.pool.spawn(Box::new(move || {
            urgency::set_background(is_background);
            work();
        }));
    }

    fn run_all(&self, works: Vec<Work>) {
        std::thread::scope(|scope| {
            for work in works {
                scope.spawn(work);
            }
        });
    }

    fn sleep(&self, span: Duration) {
        std::thread::sleep(span);
    }

    fn note_request(&self) {
        if !urgency::is_background() {
            self.pacer.note_request(self.started.elapsed());
        }
    }

    fn had_request_within(&self, span: Duration) -> bool {
        self.pacer
            .last_request()
            .is_some_and(|time| self.started.elapsed() <= time + span)
    }

    fn hurry(&self, span: Duration) {
        self.pacer.hurry_until(self.started.elapsed() + span);
    }

    fn rest(&self) {
        if urgency::is_background() {
            self.pacer
                .rest(|| self.started.elapsed(), std::thread::sleep);
        }
    }

    fn set_background(&self, is_background: bool) -> bool {
        let was_background = urgency::is_background();
        urgency::set_background(is_background);
        was_background
    }
}
