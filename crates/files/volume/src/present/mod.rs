//! Changing the present: each operation is one transaction.

pub(crate) mod acl;
mod attributes;
mod census;
mod data;
mod history_off;
mod layout;
mod names;
mod open_files;
mod rename;
mod sessions;
mod state;
mod vacated;
mod xattr;

pub(crate) use data::{INLINE_BYTES, Reading, seek};
pub(crate) use names::{INO_BITS, MAX_TARGET_BYTES, check_name};
pub use sessions::SessionRecord;
pub(crate) use state::{Scope, State};
pub(crate) use xattr::{check_xattr_name, xattrs_fit};

use std::sync::Arc;

use annal_fs::Caller;
use parking_lot::MutexGuard;

use crate::engine::Need;
use crate::rows::View;
use crate::{Result, Volume};

/// Work that needs more blocks than this waits for them under the lock, so that it ends even if the cache is small.
const FETCHES_UNLOCKED: usize = 64;

/// The right to change one branch, for as long as it is held.
pub(crate) struct Writer<'a> {
    volume: &'a Volume,
    view: &'a View,
    pub state: MutexGuard<'a, State>,
    /// What has changed that the front end would not expect from its call.
    pub stale: Vec<annal_fs::Stale>,
    pub behind: Option<annal_fs::Behind>,
}

impl Volume {
    /// Waits until there is room for a change, and then for the volume.
    pub(crate) fn writer<'a>(self: &'a Arc<Self>, view: &'a View, need: Need) -> Result<Writer<'a>> {
        self.engine.admit(self, need)?;
        Ok(self.lock(view))
    }

    /// Runs `work` with what `lock` gives. Rows that it needs from a store are fetched with the lock let go, and it is
    /// then run again.
    pub(crate) fn locked<G, T>(&self, lock: impl Fn() -> G, mut work: impl FnMut(&mut G) -> Result<T>) -> Result<T> {
        for _ in 0..FETCHES_UNLOCKED {
            let mut guard = lock();
            match self.engine.index.in_haste(|| work(&mut guard)) {
                (Err(_), Some(missed)) => {
                    drop(guard);
                    self.engine.index.fetch(missed)?;
                }
                (result, _) => return result,
            }
        }
        work(&mut lock())
    }

    /// Runs a read that spans rows.
    pub(crate) fn read_locked<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        self.locked(|| self.state.lock(), |_| read())
    }

    /// For changes that must not fail, and so are small and few. It waits only for a large transaction to end.
    pub(crate) fn lock<'a>(&'a self, view: &'a View) -> Writer<'a> {
        let mut state = self.state.lock();
        self.gate_opened
            .wait_while(&mut state, |state| state.gate.is_some_and(|owner| owner != std::thread::current().id()));
        Writer { volume: self, view, state, stale: Vec::new(), behind: None }
    }

    /// Stores what has changed, if it was before the last call. Call it ten times a second.
    pub fn flush_if_quiet(self: &Arc<Self>) {
        self.engine.flush_if_quiet(self);
    }

    /// Whether changes are waiting for a large transaction to end.
    pub fn is_gated(&self) -> bool {
        self.state.lock().gate.is_some()
    }

    pub(crate) fn lock_unless_gated<'a>(&'a self, view: &'a View) -> Option<Writer<'a>> {
        let state = Some(self.state.lock()).filter(|state| state.gate.is_none() && state.counters.staged.is_none())?;
        Some(Writer { volume: self, view, state, stale: Vec::new(), behind: None })
    }

    /// Finishes what the last writer left open, or makes the root of a new volume.
    pub(crate) fn resume(&self, founder: &Caller) -> Result<()> {
        let view = View::main(&self.tables);
        let mut writer = self.lock(&view);
        if writer.state.counters.seq == 0 {
            writer.make_root(founder)?;
        }
        drop(writer);
        self.close_abandoned()
    }
}
