//! Advisory locks. The server decides, and the client keeps a copy of its own to reclaim.

use annal_fs::{Errno, Lock, LockKind, NodeId, Result};
use annal_wire::Step;

use crate::Remote;
use crate::state::State;

impl State {
    /// What the owner of a lock has on a file.
    fn locks_like(&self, node: NodeId, lock: Lock) -> impl Iterator<Item = &Lock> {
        let held = self.locks.on(node).iter().map(|(_, held)| held);
        held.filter(move |held| held.owner == lock.owner && held.is_flock == lock.is_flock)
    }
}

impl Remote {
    /// Groups are answered in any order. A lock that overtook an unlock would be refused for
    /// nothing, or undone by it.
    pub(crate) fn await_unlocks(&self, node: NodeId) -> Result<()> {
        self.wait_until(|state| (!state.unlocking.contains(&node)).then_some(Ok(())))
    }

    pub(crate) fn take_lock(&self, node: NodeId, lock: Lock, wait: bool) -> Result<()> {
        // Linux gives up a shared `flock` that it cannot make exclusive. Two who kept theirs would
        // wait for each other.
        if lock.is_flock && self.with_state(|state| state.locks_like(node, lock).next().is_some()) {
            match self.ask_for_lock(node, lock, false) {
                Err(Errno::AGAIN) => self.unlock(
                    node,
                    Lock {
                        kind: LockKind::Unlocked,
                        ..lock
                    },
                )?,
                result => return result,
            }
        }
        self.ask_for_lock(node, lock, wait)
    }

    fn ask_for_lock(&self, node: NodeId, lock: Lock, wait: bool) -> Result<()> {
        self.await_unlocks(node)?;
        self.ask(None, node, &[Step::Lock(lock, wait)], |state, _| {
            state.locks.set(node, (), lock);
            Some(())
        })
    }

    /// If the server cannot be reached, it learns of this from what the next connection reclaims.
    pub(crate) fn unlock(&self, node: NodeId, lock: Lock) -> Result<()> {
        let mut state = self.state.lock();
        if state.locks_like(node, lock).next().is_none() {
            return Ok(());
        }
        state.locks.set(node, (), lock);
        state.unlocking.push(node);
        drop(state);
        let result = self.ask(None, node, &[Step::Lock(lock, false)], |_, _| Some(()));
        let mut state = self.state.lock();
        let own = state
            .unlocking
            .iter()
            .position(|other| *other == node)
            .expect("it was added");
        state.unlocking.swap_remove(own);
        self.changed.notify_all();
        result
    }
}
