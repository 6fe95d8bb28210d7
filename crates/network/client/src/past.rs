//! Lookups in the past. The server keeps each view of it only while the client does.

use std::time::Duration;

use annal_fs::{Attributes, Caller, Kind, Lookup, NodeId, Result};
use annal_wire::{Outcome, Step, ToServer, window_of};

use crate::Remote;
use crate::state::State;

/// A process that has left a folder alone this long is done with it.
const IDLE_AFTER: Duration = Duration::from_secs(1);

impl State {
    pub fn forget(&mut self, node: NodeId, lookups: u64) {
        let view = window_of(node);
        let Some((kernels, servers)) = self.past.views.get_mut(&view) else {
            return;
        };
        *kernels = kernels.saturating_sub(lookups);
        if *kernels == 0 {
            self.link.frames.push_back(ToServer::Forget(node, *servers));
            self.past.views.remove(&view);
            self.past
                .pins
                .retain(|_, (folder, ..)| window_of(folder.node) != view);
        }
    }

    fn pinned(&mut self, caller: &Caller, key: &(NodeId, Vec<u8>)) -> Option<Attributes> {
        let now = self.env.uptime();
        let (folder, process, used) = self.past.pins.get_mut(key)?;
        let is_at_work =
            now < *used + IDLE_AFTER && std::path::Path::new(&format!("/proc/{process}")).exists();
        let folder = is_at_work.then_some(*folder)?;
        *process = caller.pid;
        *used = now;
        self.past.count(folder.node);
        Some(self.shown(folder))
    }
}

impl Remote {
    /// For a name that may open another view.
    pub(crate) fn look_into_past(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: &[u8],
    ) -> Result<Lookup> {
        if name.len() > annal_fs::MAX_SPELLING_BYTES {
            return Err(annal_fs::Errno::NAMETOOLONG);
        }
        let key = (folder, name.to_vec());
        if let Some(pinned) = self.run(|state| Ok(state.pinned(caller, &key)))? {
            return Ok(Lookup {
                found: Some(pinned),
                cacheable: false,
            });
        }
        self.ask(
            Some(caller),
            folder,
            &[Step::Drain, Step::Walk(name.to_vec().into())],
            |state, outcome| {
                let Outcome::Found(found) = outcome? else {
                    return None;
                };
                if let Some(found) = found {
                    state.past.count(found.node);
                    if window_of(found.node) != window_of(folder) {
                        state
                            .past
                            .views
                            .entry(window_of(found.node))
                            .and_modify(|(_, servers)| *servers += 1);
                        if found.kind == Kind::Folder {
                            state
                                .past
                                .pins
                                .insert(key, (found, caller.pid, state.env.uptime()));
                        }
                    }
                }
                // A real entry's attributes may be kept only if the cache has them under a lease.
                let lasting = |found: Attributes| Attributes {
                    cacheable: found.cacheable && window_of(found.node) != 0,
                    ..found
                };
                Some(Lookup {
                    found: found.map(|found| state.shown(lasting(found))),
                    cacheable: false,
                })
            },
        )
    }
}
