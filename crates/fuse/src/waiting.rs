//! Requests that may wait for a store, and freeing a process that is killed meanwhile.
//!
//! Once the daemon has read a request, the kernel holds its process until the reply, even against `SIGKILL`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fuser::{Errno, ReplyData, ReplyEmpty, Request, RequestId};
use parking_lot::Mutex;

/// Programs do not expect a file's read to be interrupted, so only one that is stuck is.
const STUCK_AFTER: Duration = Duration::from_millis(300);
/// `SIGHUP`, `SIGINT`, `SIGQUIT`, `SIGKILL` and `SIGTERM`, as bits.
const ENDING_SIGNALS: u64 = 0b100_0001_0000_0111;

pub(crate) enum Unanswered {
    Data(ReplyData),
    Empty(ReplyEmpty),
}

#[derive(Default)]
pub(crate) struct Waiting {
    calls: Mutex<HashMap<RequestId, (u32, Instant, Unanswered)>>,
    /// Those that wait for a lock, each with whether a signal has come. Any signal ends that wait.
    lockers: Mutex<HashMap<RequestId, bool>>,
}

impl Waiting {
    pub fn add(&self, request: &Request, reply: Unanswered) -> RequestId {
        self.calls.lock().insert(request.request_id(), (request.pid(), Instant::now(), reply));
        request.request_id()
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
        match (waiting.map(|(.., reply)| reply), result) {
            (Some(Unanswered::Data(reply)), Ok(bytes)) => reply.data(bytes),
            (Some(Unanswered::Data(reply)), Err(errno)) => reply.error(errno),
            (Some(Unanswered::Empty(reply)), Ok(_)) => reply.ok(),
            (Some(Unanswered::Empty(reply)), Err(errno)) => reply.error(errno),
            (None, _) => {}
        }
    }

    /// `EAGAIN` has this called again later, for as long as the request is unanswered.
    pub fn interrupt(&self, id: RequestId) -> Result<(), Errno> {
        if let Some(is_interrupted) = self.lockers.lock().get_mut(&id) {
            *is_interrupted = true;
            return Ok(());
        }
        let waiting = self.calls.lock().get(&id).map(|(process, since, _)| (*process, *since));
        waiting
            .filter(|(process, since)| since.elapsed() > STUCK_AFTER && is_being_ended(*process))
            .ok_or(Errno::EAGAIN)?;
        self.answer(id, Err(Errno::EINTR));
        Ok(())
    }
}

/// Other signals, such as a timer's, must not make a slow read fail.
fn is_being_ended(process: u32) -> bool {
    let status = std::fs::read(format!("/proc/{process}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let pending = status.lines().filter_map(|line| line.strip_prefix("SigPnd:").or(line.strip_prefix("ShdPnd:")));
    pending.filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok()).any(|mask| mask & ENDING_SIGNALS != 0)
}
