//! Syncs that wait in a line, and not each on a thread.
//!
//! One thread works through the line. Its first flush stores what all who are in it have written, so
//! it answers the others at once. A thread for each would cost two wake-ups a sync, which take
//! longer than a fast disk does.

use std::collections::VecDeque;

use annal_fs::{Acting, FileSystem, NodeId, Requester, SyncPoint};
use fuser::RequestId;
use parking_lot::Mutex;

use crate::convert::errno;
use crate::waiting::Waiting;

pub(crate) struct Sync {
    pub request: RequestId,
    pub requester: Option<Requester>,
    pub node: NodeId,
    pub point: SyncPoint,
}

/// `None` while no thread is working through it.
#[derive(Default)]
pub(crate) struct Syncs(Mutex<Option<VecDeque<Sync>>>);

impl Syncs {
    /// Returns whether the caller must [`Self::serve`] the line.
    pub fn join(&self, sync: Sync) -> bool {
        let mut line = self.0.lock();
        let is_first = line.is_none();
        line.get_or_insert_default().push_back(sync);
        is_first
    }

    pub fn serve(&self, files: &dyn FileSystem, waiting: &Waiting) {
        while let Some(sync) = self.next() {
            let _acting = Acting::new(sync.requester);
            let synced = files.sync_node_to(sync.node, sync.point);
            waiting.answer(sync.request, synced.map(|()| &[][..]).map_err(errno));
        }
    }

    fn next(&self) -> Option<Sync> {
        let mut line = self.0.lock();
        let next = line.as_mut()?.pop_front();
        if next.is_none() {
            *line = None;
        }
        next
    }
}
