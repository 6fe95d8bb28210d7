//! Finding processes that wait for each other's `fcntl` locks, which would otherwise wait for ever.

use std::collections::{BTreeMap, BTreeSet};

use annal_fs::{Lock, NodeId};
use annal_wire::Locks;

use crate::leases::{SessionId, Space};

type File = (Space, NodeId);

#[derive(Clone, Copy)]
pub(crate) struct LockWait {
    pub session: SessionId,
    pub file: File,
    pub lock: Lock,
}

/// By the age of the group that waits.
#[derive(Default)]
pub(crate) struct LockWaits(BTreeMap<u64, LockWait>);

impl LockWaits {
    pub fn add(&mut self, age: u64, wait: LockWait) {
        self.0.insert(age, wait);
    }

    pub fn remove(&mut self, age: u64) {
        self.0.remove(&age);
    }

    /// Whether those who are in the way of a lock wait, directly or through others, for whoever
    /// asks for it.
    pub fn would_deadlock(&self, locks: &Locks<File, SessionId>, asked: LockWait) -> bool {
        let mut seen = BTreeSet::new();
        let mut waits = vec![asked];
        while let Some(wait) = waits.pop() {
            for (session, held) in locks.all_in_the_way(wait.file, wait.session, wait.lock) {
                if session == asked.session && held.process == asked.lock.process {
                    return true;
                }
                if seen.insert((session, held.process)) {
                    let is_holders = |other: &&LockWait| {
                        other.session == session && other.lock.process == held.process
                    };
                    waits.extend(self.0.values().filter(is_holders));
                }
            }
        }
        false
    }
}
