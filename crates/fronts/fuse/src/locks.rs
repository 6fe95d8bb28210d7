//! Locks that the file system keeps, because other machines must see them.

use std::collections::BTreeMap;

use annal_fs::{Errno, Lock, LockKind};
use fuser::{FileHandle, INodeNo, LockOwner, ReplyEmpty, ReplyLock, Request};

use crate::convert::{errno, node};
use crate::requests::Adapter;

pub(crate) const WHOLE_FILE: (u64, u64) = (0, i64::MAX as u64);

/// Gives each holder of `fcntl` locks a number that no other will have.
///
/// The kernel names a holder by an address: of a process's table of files, or of an open file
/// description. It tells of the end of a description only after `close` has returned, when the next
/// may already have that address. Under one name, the late unlock would end the new lock.
#[derive(Default)]
pub(crate) struct Lockers {
    /// By inode and the kernel's name. A process is taken out when it closes the file, so those
    /// that are left at a release are open file descriptions.
    known: BTreeMap<(u64, u64), Locker>,
    last_number: u64,
}

struct Locker {
    number: u64,
    /// The one that it last locked through.
    handle: FileHandle,
    /// Requests that have not been answered. Each may yet be granted under this number.
    waiting: usize,
}

impl Lockers {
    /// Call [`Self::answered`] when the request has been.
    pub fn add(&mut self, ino: INodeNo, owner: LockOwner, handle: FileHandle) -> LockOwner {
        self.last_number += 1;
        let new = Locker {
            number: self.last_number,
            handle,
            waiting: 0,
        };
        let locker = self.known.entry((ino.0, owner.0)).or_insert(new);
        locker.handle = handle;
        locker.waiting += 1;
        LockOwner(locker.number)
    }

    fn answered(&mut self, ino: INodeNo, owner: LockOwner) {
        if let Some(locker) = self.known.get_mut(&(ino.0, owner.0)) {
            locker.waiting = locker.waiting.saturating_sub(1);
        }
    }

    /// One that has no lock gets a number that nobody has.
    pub fn find(&self, ino: INodeNo, owner: LockOwner) -> LockOwner {
        LockOwner(
            self.known
                .get(&(ino.0, owner.0))
                .map_or(0, |locker| locker.number),
        )
    }

    /// A process keeps its number if another of its threads is waiting for a lock.
    fn remove(&mut self, ino: INodeNo, owner: LockOwner) -> Option<LockOwner> {
        let key = (ino.0, owner.0);
        let Locker {
            number, waiting, ..
        } = *self.known.get(&key)?;
        if waiting == 0 {
            self.known.remove(&key);
        }
        Some(LockOwner(number))
    }

    fn remove_handle(&mut self, ino: INodeNo, handle: FileHandle) -> Vec<LockOwner> {
        let ended = self
            .known
            .extract_if((ino.0, 0)..=(ino.0, u64::MAX), |_, locker| {
                locker.handle == handle
            });
        ended.map(|(_, locker)| LockOwner(locker.number)).collect()
    }
}

/// A `flock` belongs to an open file description, and so to its handle, which is never used again.
pub(crate) fn flock_owner(handle: FileHandle) -> LockOwner {
    LockOwner(handle.0)
}

pub(crate) fn lock(
    owner: LockOwner,
    is_flock: bool,
    (first, last): (u64, u64),
    kind: i32,
    pid: u32,
) -> Lock {
    let kind = match kind {
        libc::F_RDLCK => LockKind::Shared,
        libc::F_WRLCK => LockKind::Exclusive,
        _ => LockKind::Unlocked,
    };
    Lock {
        owner: owner.0,
        process: owner.0,
        is_flock,
        first,
        last,
        kind,
        pid,
    }
}

pub(crate) fn send_lock(reply: ReplyLock, found: Option<Lock>) {
    match found {
        Some(Lock {
            first,
            last,
            kind: LockKind::Shared,
            pid,
            ..
        }) => reply.locked(first, last, libc::F_RDLCK, pid),
        Some(Lock {
            first, last, pid, ..
        }) => reply.locked(first, last, libc::F_WRLCK, pid),
        None => reply.locked(0, 0, libc::F_UNLCK, 0),
    }
}

impl Adapter {
    /// A close cannot fail. The file system sees to it that the locks go in the end.
    fn unlock_all(&self, ino: INodeNo, owner: LockOwner, is_flock: bool) {
        let _ = self.files.lock(
            node(ino),
            lock(owner, is_flock, WHOLE_FILE, libc::F_UNLCK, 0),
            false,
        );
    }

    /// For a process that has closed a file.
    pub(crate) fn unlock_for(&self, ino: INodeNo, owner: LockOwner) {
        let ended = self.lockers.lock().remove(ino, owner);
        if let Some(owner) = ended {
            self.unlock_all(ino, owner, false);
        }
    }

    /// For an open file description that has ended.
    pub(crate) fn unlock_through(&self, ino: INodeNo, handle: FileHandle, has_flock: bool) {
        let ended = self.lockers.lock().remove_handle(ino, handle);
        for owner in ended {
            self.unlock_all(ino, owner, false);
        }
        if has_flock {
            self.unlock_all(ino, flock_owner(handle), true);
        }
    }

    pub(crate) fn set_lock(
        &self,
        request: &Request,
        ino: INodeNo,
        lock: Lock,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let turn = self.pool.serve(request);
        let files = self.files.clone();
        let waiting = self.waiting.clone();
        let lockers = self.lockers.clone();
        turn.will_be_slow();
        let id = waiting.add_locker(request);
        turn.may_wait(move || {
            let result = loop {
                match files.lock(node(ino), lock, wait) {
                    Err(Errno::AGAIN) if wait && waiting.is_interrupted(id) => {
                        break Err(Errno::INTR);
                    }
                    Err(Errno::AGAIN) if wait => {}
                    result => break result,
                }
            };
            waiting.remove_locker(id);
            if !lock.is_flock {
                lockers.lock().answered(ino, LockOwner(lock.process));
            }
            match result {
                Ok(()) => reply.ok(),
                Err(error) => reply.error(errno(error)),
            }
        });
    }
}
