//! The views of the past that a client is using.

use std::time::Duration;

use annal_fs::{Attributes, NodeId};
use annal_wire::window_of;
use foldhash::HashMap;

#[derive(Default)]
pub(crate) struct Past {
    /// For each view, the lookups that the kernel has in it, and those that the server has counted.
    pub views: HashMap<u64, (u64, u64)>,
    /// The folders that were last found under a moment's name, with by whom and when. One that is
    /// in use keeps its moment, so that `cp -r d@@1h` copies one tree.
    pub pins: HashMap<(NodeId, Vec<u8>), (Attributes, u32, Duration)>,
}

impl Past {
    pub fn count(&mut self, node: NodeId) {
        if window_of(node) != 0 {
            self.views.entry(window_of(node)).or_default().0 += 1;
        }
    }

    pub fn unpin_all(&mut self) {
        self.pins.clear();
    }
}
