//! What a daemon can ask of a mount from outside its requests: to hand over what the kernel still
//! has, and to stop.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use annal_fs::{Errno, Result};
use fuser::{FileHandle, INodeNo, Notifier};
use parking_lot::{Mutex, RwLock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// What a call gets from a mount that has stopped, as it does once the daemon has gone.
const STOPPED: Errno = Errno::NOTCONN;

/// Shared by the requests of a mount and its [`Connection`].
#[derive(Default)]
pub(crate) struct Activity {
    is_stopped: AtomicBool,
    /// Each change holds it for reading, so that a stop can wait for those that have begun.
    changing: RwLock<()>,
    changes: AtomicU64,
    /// The files that are open for both reading and writing. No other can have a mapping that
    /// changes it.
    mappable: Mutex<BTreeMap<u64, INodeNo>>,
}

impl Activity {
    pub fn require_running(&self) -> Result<()> {
        if self.is_stopped.load(Ordering::SeqCst) {
            Err(STOPPED)
        } else {
            Ok(())
        }
    }

    /// Makes a change, unless it would come too late to be stored.
    pub fn change<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        // The first look keeps a refusal from queueing behind the stop.
        self.require_running()?;
        let _under_way = self.changing.read();
        self.require_running()?;
        self.changes.fetch_add(1, Ordering::Relaxed);
        change()
    }

    pub fn note_open(&self, handle: FileHandle, ino: INodeNo, flags: i32) {
        if flags & libc::O_ACCMODE == libc::O_RDWR {
            self.mappable.lock().insert(handle.0, ino);
        }
    }

    pub fn note_release(&self, handle: FileHandle) {
        self.mappable.lock().remove(&handle.0);
    }
}

/// The daemon's end of one mount. Do not use it from within a request.
pub struct Connection {
    pub(crate) kernel: Notifier,
    pub(crate) device: OwnedFd,
    pub(crate) activity: Arc<Activity>,
}

impl Connection {
    /// Returns whether the kernel can, which takes Linux 6.16.
    pub fn drop_all_names(&self) -> bool {
        self.kernel.inc_epoch().is_ok()
    }

    /// Returns once every page that has been changed through a mapping has been written to the file
    /// system.
    ///
    /// The kernel writes a dirty page before it drops it, and that is the one way to ask for it
    /// which needs no path to the mount. It costs these files their cached pages.
    pub fn write_back(&self) {
        let files: BTreeSet<u64> = self
            .activity
            .mappable
            .lock()
            .values()
            .map(|ino| ino.0)
            .collect();
        for file in files {
            // An error means that the kernel no longer has the file, or the mount.
            let _ = self.kernel.inval_inode(INodeNo(file), 0, 0);
        }
    }

    /// After this, the file system has every change that has succeeded, and no other will succeed.
    ///
    /// Reads are refused too. A mapping could otherwise fetch a page again and change it.
    pub fn stop(&self) {
        self.activity.is_stopped.store(true, Ordering::SeqCst);
        drop(self.activity.changing.write());
        self.write_back();
    }

    /// How many changes programs have asked for so far.
    pub fn changes(&self) -> u64 {
        self.activity.changes.load(Ordering::Relaxed)
    }

    /// Whether the kernel has let go of the mount. Its threads may not have noticed yet.
    pub fn has_ended(&self) -> bool {
        let mut device = [PollFd::new(&self.device, PollFlags::empty())];
        poll(&mut device, Some(&Timespec::default())).is_ok()
            && device[0].revents().contains(PollFlags::ERR)
    }
}
