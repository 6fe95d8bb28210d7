//! Letting short requests go before long work, which still finishes.
//!
//! Of the threads that are owed time, Linux runs the one with the earliest deadline, and a thread's
//! deadline is one of its slices away. So work that asks for long slices gives way to any request
//! at once, and still gets its full share. A low priority was rejected: such a thread starves while
//! it holds a lock, and only root can raise it again.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

const BACKGROUND_SLICE_NANOS: u64 = 20_000_000;

thread_local!(static IS_BACKGROUND: Cell<Option<bool>> = const { Cell::new(None) });

/// Long work rests only while requests come at least this often. So if they come to wait for it, it
/// runs flat out.
const QUIET_AFTER: Duration = Duration::from_millis(5);
/// A thread that has just woken is seldom preempted, so this is how long a request may wait behind
/// it.
const WORK_BETWEEN_RESTS: Duration = Duration::from_micros(100);
const LONGEST_REST: Duration = Duration::from_millis(50);
const PUNCTUAL_WITHIN: Duration = Duration::from_micros(500);
/// Long work keeps about one part in this many of its speed.
const SHARES: u32 = 3;

/// A deadline does not help against locks, caches and time in the kernel, so long work also leaves
/// gaps.
#[derive(Default)]
pub(crate) struct Pacer {
    busy_until_micros: AtomicU64,
    hurried_until_micros: AtomicU64,
}

impl Pacer {
    pub fn note_request(&self, now: Duration) {
        self.busy_until_micros
            .store((now + QUIET_AFTER).as_micros() as u64, Ordering::Relaxed);
    }

    pub fn last_request(&self) -> Option<Duration> {
        Duration::from_micros(self.busy_until_micros.load(Ordering::Relaxed))
            .checked_sub(QUIET_AFTER)
    }

    pub fn hurry_until(&self, end: Duration) {
        self.hurried_until_micros
            .store(end.as_micros() as u64, Ordering::Relaxed);
    }

    pub fn rest(&self, clock: impl Fn() -> Duration, sleep: impl FnOnce(Duration)) {
        thread_local!(static WORKING_SINCE: Cell<Duration> = const { Cell::new(Duration::ZERO) });
        let now = clock();
        let worked = now.saturating_sub(WORKING_SINCE.get());
        let is_before =
            |micros: &AtomicU64| (now.as_micros() as u64) < micros.load(Ordering::Relaxed);
        if worked < WORK_BETWEEN_RESTS {
            return;
        } else if !is_before(&self.busy_until_micros) || is_before(&self.hurried_until_micros) {
            return WORKING_SINCE.set(now);
        }
        let rest = (worked * (SHARES - 1)).min(LONGEST_REST);
        sleep(rest);
        // With every core busy it wakes late, and would starve if that earned it no longer turn.
        let woke = clock();
        let late = woke
            .saturating_sub(now + rest + PUNCTUAL_WITHIN)
            .min(LONGEST_REST);
        WORKING_SINCE.set(woke + late / (SHARES - 1));
    }
}

pub(crate) fn is_background() -> bool {
    IS_BACKGROUND.get() == Some(true)
}

/// Best effort. Before Linux 6.12 the slice is ignored, and such work only stops preempting others.
#[expect(unsafe_code)]
pub(crate) fn set_background(background: bool) {
    if IS_BACKGROUND.replace(Some(background)) == Some(background) {
        return;
    }
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: if background {
            libc::SCHED_BATCH
        } else {
            libc::SCHED_OTHER
        } as u32,
        sched_flags: 0,
        sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
        sched_priority: 0,
        sched_runtime: if background {
            BACKGROUND_SLICE_NANOS
        } else {
            0
        },
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel only reads the structure, which states its own size and outlives the call.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_work_keeps_a_third_of_its_speed_under_requests_and_all_of_it_without() {
        let pacer = Pacer::default();
        let step = Duration::from_micros(100);
        let now = Cell::new(Duration::ZERO);
        for (is_busy, late_millis, slowdown) in [
            (false, 0, 1.0),
            (true, 0, 3.0),
            (true, 20, 3.05),
            (false, 0, 1.0),
        ] {
            let began = now.get();
            for _ in 0..10_000 {
                now.update(|now| now + step);
                if is_busy {
                    pacer.note_request(now.get());
                }
                pacer.rest(
                    || now.get(),
                    |rest| now.update(|now| now + rest + Duration::from_millis(late_millis)),
                );
            }
            let took = (now.get() - began).as_secs_f64();
            assert!((took - slowdown).abs() < 0.05, "{took}");
        }
    }

    #[test]
    fn hurried_work_does_not_rest_until_the_hurry_is_over() {
        let pacer = Pacer::default();
        let mut rested = Vec::new();
        pacer.hurry_until(Duration::from_secs(3));
        for now in (1..5).map(Duration::from_secs) {
            pacer.note_request(now);
            pacer.rest(|| now, |_| rested.push(now.as_secs()));
        }
        assert_eq!(rested, [3, 4]);
    }
}
