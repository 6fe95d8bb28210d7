//! How long a call goes on trying.
//!
//! A store's calls share one clock, which runs from the first failure until an answer. Otherwise a
//! job of ten calls would wait ten times as long for a server that is gone.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::refusal::Remedy;

/// For a store that programs are waiting for, where giving up means `EIO`.
const LONG_PATIENCE: Duration = Duration::from_secs(90);
/// For commands and off-site copies, and for whatever renews keys that are refused.
const SHORT_PATIENCE: Duration = Duration::from_secs(15);
/// For a server that has never been reached, where a wrong address is likelier than an outage.
const FIRST_CONTACT: Duration = Duration::from_secs(1);
/// After this long without a failure, the next one starts a new outage.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(45);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Outage(Mutex<State>);

#[derive(Default)]
struct State {
    is_patient: bool,
    has_worked: bool,
    /// The first and the latest failure since the last answer.
    failures: Option<(Instant, Instant)>,
}

/// The failures of one call.
#[derive(Default)]
pub(super) struct Attempts {
    first_failure: Option<Instant>,
    pause: Duration,
}

impl Outage {
    pub fn be_patient(&self) {
        self.0.lock().is_patient = true;
    }

    pub fn end(&self) {
        let mut state = self.0.lock();
        state.has_worked = true;
        state.failures = None;
    }

    /// Notes a failure. Returns how long to pause before the next attempt, or `None` to give up.
    pub fn pause_after(
        &self,
        remedy: Remedy,
        attempts: &mut Attempts,
        now: Instant,
    ) -> Option<Duration> {
        let mut state = self.0.lock();
        let patience = match remedy {
            Remedy::Reconnect if !state.has_worked => FIRST_CONTACT,
            Remedy::Wait | Remedy::Reconnect if state.is_patient => LONG_PATIENCE,
            Remedy::Wait | Remedy::Reconnect => SHORT_PATIENCE,
            Remedy::AwaitKeys if state.has_worked => SHORT_PATIENCE,
            _ => return None,
        };
        let began = match state.failures {
            Some((first, latest)) if now.duration_since(latest) < FORGOTTEN_AFTER => first,
            _ => now,
        };
        state.failures = Some((began, now));
        // Answers to other calls do not prolong this one.
        let first_failure = *attempts.first_failure.get_or_insert(now);
        if now.duration_since(began.min(first_failure)) >= patience {
            return None;
        }
        attempts.pause = (attempts.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        // Calls that failed together must not come back together.
        Some(attempts.pause.mul_f32(0.5 + fastrand::f32() / 2.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails one call until it gives up, and returns how many seconds that took.
    fn seconds_tried(outage: &Outage, remedy: Remedy, now: &mut Instant) -> u64 {
        let start = *now;
        let mut attempts = Attempts::default();
        while let Some(pause) = outage.pause_after(remedy, &mut attempts, *now) {
            *now += pause;
        }
        now.duration_since(start).as_secs()
    }

    #[test]
    fn an_outage_is_waited_for_once() {
        let outage = Outage::default();
        let mut now = Instant::now();
        outage.be_patient();
        assert!(seconds_tried(&outage, Remedy::Reconnect, &mut now) < 4);
        outage.end();
        assert_eq!(seconds_tried(&outage, Remedy::None, &mut now), 0);
        assert!((90..93).contains(&seconds_tried(&outage, Remedy::Reconnect, &mut now)));
        assert_eq!(seconds_tried(&outage, Remedy::Wait, &mut now), 0);
        outage.end();
        assert!((15..18).contains(&seconds_tried(&outage, Remedy::AwaitKeys, &mut now)));
        now += FORGOTTEN_AFTER;
        assert!((90..93).contains(&seconds_tried(&outage, Remedy::Wait, &mut now)));
    }
}
