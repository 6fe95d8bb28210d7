//! Locks that the file system keeps, because other machines must see them.

use annal_fs::{Errno, Lock, LockKind};
use fuser::{FileHandle, INodeNo, LockOwner, ReplyEmpty, ReplyLock, Request};

use crate::convert::{errno, node};
use crate::requests::Adapter;

pub(crate) const WHOLE_FILE: (u64, u64) = (0, i64::MAX as u64);

/// By inode and owner, the handle that a byte range was last locked through. A process is taken out when it closes the
/// file, so those that are left at a release are open file descriptions, whose end the kernel does not otherwise tell.
pub(crate) type Lockers = parking_lot::Mutex<std::collections::BTreeMap<(u64, u64), FileHandle>>;

pub(crate) fn lock(owner: LockOwner, is_flock: bool, (first, last): (u64, u64), kind: i32, pid: u32) -> Lock {
    let kind = match kind {
        libc::F_RDLCK => LockKind::Shared,
        libc::F_WRLCK => LockKind::Exclusive,
        _ => LockKind::Unlocked,
    };
    Lock { owner: owner.0, is_flock, first, last, kind, pid }
}

pub(crate) fn send_lock(reply: ReplyLock, found: Option<Lock>) {
    match found {
        Some(Lock { first, last, kind: LockKind::Shared, pid, .. }) => reply.locked(first, last, libc::F_RDLCK, pid),
        Some(Lock { first, last, pid, .. }) => reply.locked(first, last, libc::F_WRLCK, pid),
        None => reply.locked(0, 0, libc::F_UNLCK, 0),
    }
}

impl Adapter {
    /// A close cannot fail. The file system sees to it that the locks go in the end.
    pub(crate) fn unlock_all(&self, ino: INodeNo, owner: LockOwner, is_flock: bool) {
        let _ = self.files.lock(node(ino), lock(owner, is_flock, WHOLE_FILE, libc::F_UNLCK, 0), false);
    }

    pub(crate) fn unlock_through(&self, ino: INodeNo, handle: FileHandle) {
        let ended: Vec<_> =
            self.lockers.lock().extract_if((ino.0, 0)..=(ino.0, u64::MAX), |_, own| *own == handle).collect();
        ended.into_iter().for_each(|((_, owner), _)| self.unlock_all(ino, LockOwner(owner), false));
    }

    pub(crate) fn set_lock(&self, request: &Request, ino: INodeNo, lock: Lock, wait: bool, reply: ReplyEmpty) {
        let (turn, files, waiting) = (self.crew.serve(request), self.files.clone(), self.waiting.clone());
        turn.will_be_slow();
        let id = waiting.add_locker(request);
        turn.may_wait(move || {
            let result = loop {
                match files.lock(node(ino), lock, wait) {
                    Err(Errno::AGAIN) if wait && waiting.is_interrupted(id) => break Err(Errno::INTR),
                    Err(Errno::AGAIN) if wait => {}
                    result => break result,
                }
            };
            waiting.remove_locker(id);
            match result {
                Ok(()) => reply.ok(),
                Err(error) => reply.error(errno(error)),
            }
        });
    }
}
