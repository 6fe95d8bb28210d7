//! Telling the kernel that what it has cached is stale.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use annal_fs::{Origin, Stale};
use fuser::{INodeNo, Notifier};
use parking_lot::{Condvar, Mutex};

/// How many notices may wait.
const MAX_QUEUED: usize = 1 << 16;
/// The thread that sends them ends when it has had none for this long.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) struct Notices {
    kernel: Notifier,
    queue: Mutex<Queue>,
    queued: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Stale>,
    has_sender: bool,
}

impl Notices {
    pub fn new(kernel: Notifier) -> Arc<Self> {
        Arc::new(Self {
            kernel,
            queue: Mutex::default(),
            queued: Condvar::new(),
        })
    }

    /// The kernel holds locks while it waits for a reply. A notice that needs one of those goes
    /// from a thread that serves no request.
    pub fn post(self: &Arc<Self>, change: Stale, origin: Origin) {
        let takes_no_lock = matches!(change, Stale::Attributes(_) | Stale::Names);
        if takes_no_lock || origin == Origin::Command {
            return self.send(change);
        }
        let mut queue = self.queue.lock();
        if queue.waiting.len() < MAX_QUEUED {
            queue.waiting.push_back(change);
        }
        if queue.has_sender {
            self.queued.notify_one();
        } else {
            let notices = self.clone();
            let thread = std::thread::Builder::new().name("annal-notify".into());
            queue.has_sender = thread.spawn(move || notices.send_queued()).is_ok();
        }
    }

    fn send_queued(&self) {
        loop {
            let mut queue = self.queue.lock();
            self.queued
                .wait_while_for(&mut queue, |queue| queue.waiting.is_empty(), LINGER);
            let Some(change) = queue.waiting.pop_front() else {
                *queue = Queue::default();
                return;
            };
            drop(queue);
            self.send(change);
        }
    }

    fn send(&self, change: Stale) {
        // An error only means that the kernel had nothing cached.
        let _ = match change {
            Stale::Name(folder, name) => self
                .kernel
                .inval_entry(INodeNo(folder.0), OsStr::from_bytes(&name)),
            Stale::Names => self.kernel.inc_epoch(),
            Stale::Attributes(node) => self.kernel.inval_inode(INodeNo(node.0), -1, 0),
            Stale::Node(node) => self.kernel.inval_inode(INodeNo(node.0), 0, 0),
        };
    }
}
