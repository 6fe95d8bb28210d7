//! Ending a command's work when nobody waits for its answer any more.
//!
//! A search may run for minutes without a reply that could fail, so the code that reads rows asks
//! here instead. It covers only the command's own thread: a flush or a checkpoint that the command
//! starts is for everyone.

use std::cell::RefCell;
use std::time::{Duration, Instant};

/// Reading the clock for each row would show in a profile.
const CHECKS_PER_CLOCK: u32 = 64;
const ASK_EVERY: Duration = Duration::from_millis(50);

struct Watch {
    has_gone: Box<dyn Fn() -> bool>,
    is_interrupted: bool,
    checks: u32,
    asked: Instant,
}

thread_local!(static WATCH: RefCell<Option<Watch>> = const { RefCell::new(None) });

fn with_watch<T>(watch: Option<Watch>, work: impl FnOnce() -> T) -> T {
    let outer = WATCH.replace(watch);
    let result = work();
    WATCH.set(outer);
    result
}

/// Runs `work`, in which [`is_interrupted`] turns true soon after `has_gone` does.
pub fn interruptible<T>(has_gone: impl Fn() -> bool + 'static, work: impl FnOnce() -> T) -> T {
    let watch = Watch {
        has_gone: Box::new(has_gone),
        is_interrupted: false,
        checks: 0,
        asked: Instant::now(),
    };
    with_watch(Some(watch), work)
}

/// Runs `work` to its end, for what must not be left half done.
pub fn uninterruptible<T>(work: impl FnOnce() -> T) -> T {
    with_watch(None, work)
}

/// Whether this thread's work is for a caller who has gone. Once true, it stays so.
pub fn is_interrupted() -> bool {
    WATCH.with_borrow_mut(|watch| {
        let Some(watch) = watch else { return false };
        watch.checks = watch.checks.wrapping_add(1);
        if !watch.is_interrupted
            && watch.checks.is_multiple_of(CHECKS_PER_CLOCK)
            && watch.asked.elapsed() >= ASK_EVERY
        {
            watch.is_interrupted = (watch.has_gone)();
            watch.asked = Instant::now();
        }
        watch.is_interrupted
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_work_whose_caller_has_gone_is_interrupted() {
        let is_noticed = || {
            std::thread::sleep(ASK_EVERY);
            (0..CHECKS_PER_CLOCK).any(|_| is_interrupted())
        };
        assert!(!interruptible(|| false, is_noticed));
        interruptible(
            || true,
            || {
                assert!(is_noticed());
                assert!(!uninterruptible(is_noticed));
                assert!(is_interrupted());
            },
        );
        assert!(!is_noticed());
    }
}
