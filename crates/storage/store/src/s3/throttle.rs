//! A limit on the rate of uploads, which all of a volume's buckets share.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Timers wake late, and without this much credit the rate would fall short.
const CREDIT: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Throttle {
    bytes_per_second: NonZeroU64,
    busy_until: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: NonZeroU64) -> Arc<Self> {
        Arc::new(Self {
            bytes_per_second,
            busy_until: Mutex::new(Instant::now()),
        })
    }

    /// Uploads take turns with pieces of this size, so that no server finds one silent.
    pub(super) fn turn_bytes(&self) -> usize {
        (self.bytes_per_second.get() / 16).max(1) as usize
    }

    /// Returns when these bytes may be sent.
    pub(super) fn reserve(&self, bytes: usize, now: Instant) -> Instant {
        let mut busy_until = self.busy_until.lock();
        let start = now.checked_sub(CREDIT).unwrap_or(now).max(*busy_until);
        let seconds = bytes as f64 / self.bytes_per_second.get() as f64;
        *busy_until = start + Duration::from_secs_f64(seconds);
        start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uploads_share_the_rate_and_a_pause_earns_no_burst() {
        let throttle = Throttle::new(NonZeroU64::new(1000).unwrap());
        let now = Instant::now() + Duration::from_secs(3600);
        let starts = [500, 2000, 1].map(|bytes| throttle.reserve(bytes, now) + CREDIT - now);
        assert_eq!(starts, [0, 500, 2500].map(Duration::from_millis));
    }
}
