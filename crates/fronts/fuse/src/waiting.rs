//! Requests that may wait for a store, and freeing a process that is killed meanwhile.
//!
//! Once the daemon has read a request, the kernel holds its process until the reply, even against
//! `SIGKILL`.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use fuser::{Errno, ReplyData, ReplyEmpty, Request, RequestId};
use parking_lot::Mutex;

/// Programs do not expect a file's read to be interrupted, so only one that is stuck is.
const STUCK_AFTER: Duration = Duration::from_millis(300);
/// A read that takes longer has waited for a disk, and another thread could have worked meanwhile.
const SLOW_READ: Duration = Duration::from_micros(40);
/// `SIGHUP`, `SIGINT`, `SIGQUIT`, `SIGKILL` and `SIGTERM`, as bits.
const ENDING_SIGNALS: u64 = 0b100_0001_0000_0111;

pub(crate) enum Unanswered {
    Data(ReplyData),
    Sync(ReplyEmpty),
}

#[derive(Default)]
pub(crate) struct Waiting {
    calls: Mutex<HashMap<RequestId, (u32, Instant, Unanswered)>>,
    /// Those that wait for a lock, each with whether a signal has come. Any signal ends that wait.
    lockers: Mutex<HashMap<RequestId, bool>>,
    /// Syncs whose processes have been ended, and an error that one of them got. The next sync
    /// reports it.
    orphans: Mutex<(HashSet<RequestId>, Option<Errno>)>,
    /// A bit for each of the last reads that was slow.
    slow_reads: AtomicU8,
}

impl Waiting {
    pub fn add(&self, request: &Request, reply: Unanswered) -> RequestId {
        self.calls
            .lock()
            .insert(request.request_id(), (request.pid(), Instant::now(), reply));
        request.request_id()
    }

    pub fn are_reads_slow(&self) -> bool {
        self.slow_reads.load(Ordering::Relaxed).count_ones() >= u8::BITS / 2
    }

    pub fn add_locker(&self, request: &Request) -> RequestId {
        self.lockers.lock().insert(request.request_id(), false);
        request.request_id()
    }

    pub fn is_interrupted(&self, locker: RequestId) -> bool {
        self.lockers.lock().get(&locker) == Some(&true)
    }

    pub fn remove_locker(&self, locker: RequestId) {
        self.lockers.lock().remove(&locker);
    }

    /// Does nothing if the request was interrupted.
    pub fn answer(&self, id: RequestId, result: Result<&[u8], Errno>) {
        let waiting = self.calls.lock().remove(&id);
        if let Some((_, since, Unanswered::Data(_))) = &waiting {
            let before = self.slow_reads.load(Ordering::Relaxed);
            let is_slow = since.elapsed() > SLOW_READ;
            self.slow_reads
                .store(before << 1 | u8::from(is_slow), Ordering::Relaxed);
        }
        match (waiting.map(|(.., reply)| reply), result) {
            (Some(Unanswered::Data(reply)), Ok(bytes)) => reply.data(bytes),
            (Some(Unanswered::Data(reply)), Err(errno)) => reply.error(errno),
            (Some(Unanswered::Sync(reply)), result) => {
                match result.err().or_else(|| self.orphans.lock().1.take()) {
                    Some(errno) => reply.error(errno),
                    None => reply.ok(),
                }
            }
            (None, result) => {
                let (orphans, unreported) = &mut *self.orphans.lock();
                *unreported = unreported.or(orphans.remove(&id).then_some(result.err()).flatten());
            }
        }
    }

    /// `EAGAIN` has this called again later, for as long as the request is unanswered.
    pub fn interrupt(&self, id: RequestId) -> Result<(), Errno> {
        if let Some(is_interrupted) = self.lockers.lock().get_mut(&id) {
            *is_interrupted = true;
            return Ok(());
        }
        let describe = |(process, since, reply): &(u32, Instant, _)| {
            (*process, *since, matches!(reply, Unanswered::Sync(_)))
        };
        let waiting = self.calls.lock().get(&id).map(describe);
        // A process that lives on would sync again, and that could succeed while the first takes
        // the news of a loss.
        let is_due = |(process, since, is_sync): &(u32, Instant, bool)| {
            since.elapsed() > STUCK_AFTER && is_being_ended(*process, !is_sync)
        };
        let (.., is_sync) = waiting.filter(is_due).ok_or(Errno::EAGAIN)?;
        let mut calls = self.calls.lock();
        if let Some((.., reply)) = calls.remove(&id) {
            if is_sync {
                self.orphans.lock().0.insert(id);
            }
            match reply {
                Unanswered::Data(reply) => reply.error(Errno::EINTR),
                Unanswered::Sync(reply) => reply.error(Errno::EINTR),
            }
        }
        Ok(())
    }
}

/// Other signals, such as a timer's, must not make a slow read fail.
fn is_being_ended(process: u32, even_if_handled: bool) -> bool {
    let status = std::fs::read(format!("/proc/{process}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let mask = |name| {
        let hex = status.lines().find_map(|line| line.strip_prefix(name));
        hex.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok())
            .unwrap_or(0)
    };
    (mask("SigPnd:") | mask("ShdPnd:"))
        & ENDING_SIGNALS
        & !(if even_if_handled { 0 } else { mask("SigCgt:") })
        != 0
}
