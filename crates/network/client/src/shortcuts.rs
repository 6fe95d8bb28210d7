//! What a client can tell beyond the calls of a file system.

use annal_fs::{Result, Rights};

use crate::{Remote, state};

impl Remote {
    /// Returns once the server has made every change so far.
    pub fn drain(&self) -> Result<()> {
        let last = self.state.lock().queue.last_change;
        self.wait_until(|state| (state.queue.applied >= last).then_some(Ok(())))
    }

    /// The same, and the server also knows which files have been opened and closed.
    pub fn await_all_applied(&self) -> Result<()> {
        let last = self.state.lock().queue.last;
        self.wait_until(|state| (state.queue.applied >= last).then_some(Ok(())))
    }

    /// For a kernel that has read files without this client. It drops each one's pages when that is
    /// next opened.
    pub fn doubt_pages(&self) {
        self.state.lock().ever_opened.add_all();
    }

    /// Opens what that kernel has open already, and has the server hold it.
    pub fn take_over(&self, node: annal_fs::NodeId, writing: bool) -> Result<()> {
        self.run(|state| {
            // It may have no name any more.
            if state.node(node, Rights::NONE)?.attributes.kind != annal_fs::Kind::Folder {
                state.open.entry(node).or_default();
            }
            state.open(node, annal_fs::Open { writing })?;
            state.hold_if_open(node);
            Ok(())
        })
    }

    /// What this client may do with a node.
    pub fn rights(&self, node: annal_fs::NodeId) -> Result<Rights> {
        let reading = Rights::READ | Rights::PASS;
        self.run(|state| {
            if annal_wire::is_made_up(node) {
                Ok(reading)
            } else {
                Ok(state.node(node, Rights::NONE)?.rights
                    & if state.read_only {
                        reading
                    } else {
                        Rights::ALL
                    })
            }
        })
    }

    /// Returns whether the server has a file exactly as this client would read it. It waits until
    /// that can be so.
    pub fn is_same_on_server(&self, node: annal_fs::NodeId) -> bool {
        let check = |state: &mut state::State| {
            let is_file = state.node(node, Rights::READ)?.attributes.kind == annal_fs::Kind::File;
            state
                .require_arrived(node)
                .map(|()| is_file && state.open.get(&node).is_none_or(|file| !file.is_spoilt))
        };
        !annal_wire::is_made_up(node) && self.run(check) == Ok(true)
    }

    /// Differs whenever a file's content does, and stays when only its name or attributes change.
    pub fn content_version(&self, node: annal_fs::NodeId) -> Option<u64> {
        if annal_wire::is_made_up(node) {
            return None;
        }
        let version = self.run(|state| {
            let fact = state.node(node, Rights::NONE)?;
            if fact.content_version.is_some() || !fact.rights.has(Rights::READ) {
                return Ok(fact.content_version);
            }
            // It was written here, and only the server can number it.
            let changed_at = state.cache.add(node).changed_at;
            state.cache.doubt(node, changed_at);
            Ok(state.node(node, Rights::NONE)?.content_version)
        });
        version.ok().flatten()
    }
}
