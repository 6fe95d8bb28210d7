//! NFS never opens or closes a file. One counts as open from its first use until that goes quiet.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use annal_fs::{NodeId, Result};
use annal_gate::{Opened, Tree};
use parking_lot::Mutex;

/// Closing a file that was written makes its version.
const QUIET_AFTER: Duration = Duration::from_secs(2);
const MAX_OPEN: usize = 4096;

#[derive(Default)]
pub struct OpenFiles(Mutex<HashMap<(NodeId, bool), Use>>);

struct Use {
    file: Arc<Opened>,
    last: Instant,
}

impl OpenFiles {
    pub fn get(&self, tree: &Tree, node: NodeId, is_writing: bool) -> Result<Arc<Opened>> {
        let known = self.0.lock().get_mut(&(node, is_writing)).map(|known| {
            known.last = Instant::now();
            known.file.clone()
        });
        known.map_or_else(
            || tree.open(node, is_writing).map(|file| self.add(file)),
            Ok,
        )
    }

    pub fn add(&self, file: Opened) -> Arc<Opened> {
        let file = Arc::new(file);
        let mut open = self.0.lock();
        if open.len() >= MAX_OPEN {
            let mut times: Vec<Instant> = open.values().map(|used| used.last).collect();
            let middle = *times.select_nth_unstable(MAX_OPEN / 2).1;
            open.retain(|_, used| used.last > middle);
        }
        open.insert(
            (file.node, file.is_writing),
            Use {
                file: file.clone(),
                last: Instant::now(),
            },
        );
        file
    }

    pub fn close(&self, node: NodeId, is_writing: bool) {
        self.0.lock().remove(&(node, is_writing));
    }

    pub fn is_being_read(&self, node: NodeId) -> bool {
        self.0.lock().contains_key(&(node, false))
    }

    pub fn close_quiet(&self) {
        self.0
            .lock()
            .retain(|_, used| used.last.elapsed() < QUIET_AFTER);
    }
}
