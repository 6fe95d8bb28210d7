//! Adding up how long something takes.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::Env;

#[derive(Default)]
pub struct Stopwatch {
    nanos: AtomicU64,
}

/// Adds its life to a stopwatch.
pub struct Lap<'a> {
    stopwatch: &'a Stopwatch,
    env: &'a Env,
    began: Duration,
}

impl Stopwatch {
    pub fn start<'a>(&'a self, env: &'a Env) -> Lap<'a> {
        Lap {
            stopwatch: self,
            env,
            began: env.steady(),
        }
    }

    pub fn nanos(&self) -> u64 {
        self.nanos.load(Ordering::Relaxed)
    }
}

impl Drop for Lap<'_> {
    fn drop(&mut self) {
        let took = self.env.steady().saturating_sub(self.began);
        self.stopwatch
            .nanos
            .fetch_add(took.as_nanos() as u64, Ordering::Relaxed);
    }
}
