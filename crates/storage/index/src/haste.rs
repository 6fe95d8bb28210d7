//! Reading rows under a lock without waiting for a store there.
//!
//! A block that only a store has makes the read fail. Its caller lets go of the lock, has the block fetched, and starts
//! again, so that a slow store holds up nobody else.

use std::cell::Cell;

use annal_log::{Error, ObjectId, Result};

use crate::Index;

/// A frame of a run that a hasty read did not wait for.
#[derive(Clone, Copy)]
pub struct Missed(ObjectId, (u32, u32));

thread_local! {
    static IS_HASTY: Cell<bool> = const { Cell::new(false) };
    static MISSED: Cell<Option<Missed>> = const { Cell::new(None) };
}

pub(crate) fn may_wait_for(run: ObjectId, frame: (u32, u32)) -> Result<()> {
    if !IS_HASTY.get() {
        return Ok(());
    }
    MISSED.set(Some(Missed(run, frame)));
    Err(Error::Busy(None))
}

impl Index {
    /// Runs `work`, in which reads fail instead of waiting for a store.
    pub fn in_haste<T>(&self, work: impl FnOnce() -> T) -> (T, Option<Missed>) {
        // Without threads, spawned work would run in haste too.
        IS_HASTY.set(self.shelf.log.env().has_threads());
        let result = work();
        self.end_haste();
        (result, MISSED.take())
    }

    /// For when the work has had an effect, and can no longer start again.
    pub fn end_haste(&self) {
        IS_HASTY.set(false);
    }

    pub fn fetch(&self, Missed(id, frame): Missed) -> Result<()> {
        match self.runs().iter().find(|run| run.info.spread.id == id) {
            Some(run) if frame.0 == run.info.summary_offset => self.shelf.summary(run).map(drop),
            Some(run) => self.shelf.block(run, frame, true).map(drop),
            None => Ok(()),
        }
    }
}
