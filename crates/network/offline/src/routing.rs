//! Which side a node is on. Both number the present alike, so a folder can be pinned while it is in
//! use.

use std::sync::Arc;

use annal_client::Remote;
use annal_fs::{Attributes, Caller, Errno, FileSystem, Kind, Lookup, NodeId, Open, Result};
use annal_replica::Access;
use annal_volume::Ino;

use crate::pins::{Local, Pins};

/// Marks a node of the replica's past.
const OWN_PAST: u64 = 1 << 62;

pub(crate) fn outward(node: NodeId) -> NodeId {
    if node.is_past() {
        NodeId(node.0 | OWN_PAST)
    } else {
        node
    }
}

pub(crate) fn inward(node: NodeId) -> NodeId {
    NodeId(node.0 & !OWN_PAST)
}

pub(crate) enum Place {
    /// With its attributes there.
    Here(Arc<Local>, Attributes),
    /// The server answers for it, and the replica knows a little of it.
    Stub(Arc<Local>, Attributes),
    /// The replica has had it. It has been deleted, or is no longer pinned.
    Gone(Attributes),
    Server,
}

/// How often a node is open on each side, for reading and for writing.
#[derive(Default)]
pub(crate) struct Handles {
    here: [u32; 2],
    there: [u32; 2],
    /// It is open here with no name, and the server still has it under one.
    has_left: bool,
}

pub(crate) fn access(attributes: &Attributes) -> Access {
    Access::of_group(attributes.gid)
}

pub(crate) fn require_writable(attributes: &Attributes) -> Result<()> {
    match access(attributes) {
        _ if attributes.node.is_past() => Err(Errno::ROFS),
        Access::Owned | Access::Writable => Ok(()),
        Access::ReadOnly | Access::Stub => Err(Errno::ACCESS),
    }
}

/// For what takes rights from others.
pub(crate) fn may_restrict(attributes: &Attributes) -> bool {
    access(attributes) == Access::Owned || attributes.uid == 0
}

/// The kernel has checked the modes, and the replica's owners mean nothing.
pub(crate) fn in_replica(caller: &Caller) -> Caller {
    let mut own = Caller::new(0, Access::Writable.group(), Vec::new()).as_admin();
    own.pid = caller.pid;
    own.program = caller.program.clone();
    own
}

impl Pins {
    pub(crate) fn place(&self, node: NodeId) -> Result<Place> {
        let is_own_past = node.0 & OWN_PAST != 0;
        let Some(local) = self.local().filter(|_| is_own_past || !node.is_past()) else {
            return if is_own_past {
                Err(Errno::STALE)
            } else {
                Ok(Place::Server)
            };
        };
        let is_open_here = || {
            let all = self.handles.lock();
            all.get(&node)
                .is_some_and(|handles| handles.here != [0; 2] && !handles.has_left)
        };
        match local.files.attributes(inward(node)) {
            Ok(found) if is_own_past => Ok(Place::Here(local, found)),
            Ok(found) if found.links == 0 && !is_open_here() => Ok(Place::Gone(found)),
            Ok(found) if access(&found) == Access::Stub => Ok(Place::Stub(local, found)),
            Ok(found) => Ok(Place::Here(local, found)),
            Err(Errno::NOENT) if !is_own_past => Ok(Place::Server),
            Err(errno) => Err(errno),
        }
    }

    /// Whatever may be on the way to a pinned folder must not wait for long.
    pub(crate) fn server_for(&self, place: &Place) -> &Remote {
        match place {
            Place::Server => &self.remote,
            Place::Gone(last) if last.kind != Kind::Folder => &self.remote,
            _ => &self.impatient,
        }
    }

    pub(crate) fn reading<T>(
        &self,
        node: NodeId,
        here: impl FnOnce(&Local, NodeId) -> Result<T>,
        there: impl FnOnce(&Remote) -> Result<T>,
    ) -> Result<T> {
        match self.place(node)? {
            Place::Here(local, _) => here(&local, inward(node)),
            place => there(self.server_for(&place)),
        }
    }

    /// For a change to a node, or to a folder's entries.
    pub(crate) fn changing<T>(
        &self,
        caller: &Caller,
        node: NodeId,
        here: impl FnOnce(&Local, &Caller) -> Result<T>,
        there: impl FnOnce(&Remote) -> Result<T>,
    ) -> Result<T> {
        let mut place = self.place(node)?;
        if !matches!(place, Place::Here(..)) {
            let _inside = self.barrier.enter();
            place = self.place(node)?;
            if !matches!(place, Place::Here(..)) {
                return there(self.server_for(&place));
            }
        }
        let Place::Here(local, attributes) = place else {
            unreachable!("the others have returned");
        };
        require_writable(&attributes)?;
        // What is made in a folder has its rights.
        let mut caller = in_replica(caller);
        caller.gid = attributes.gid;
        here(&local, &caller)
    }

    /// Of a node of the replica, as the kernel is to see them.
    pub(crate) fn shown(&self, attributes: Attributes) -> Attributes {
        Attributes {
            node: outward(attributes.node),
            uid: self.owner.0,
            gid: self.owner.1,
            ..attributes
        }
    }

    /// What the server has found may be pinned, and the replica then has the last word.
    pub(crate) fn corrected(&self, lookup: Lookup) -> Result<Lookup> {
        let Some(found) = lookup.found else {
            return Ok(lookup);
        };
        match self.place(found.node)? {
            Place::Here(_, own) if own.links > 0 => Ok(Lookup {
                found: Some(self.shown(own)),
                ..lookup
            }),
            Place::Here(..) => {
                if let Some(handles) = self.handles.lock().get_mut(&found.node) {
                    handles.has_left = true;
                }
                Ok(lookup)
            }
            _ => Ok(lookup),
        }
    }

    pub(crate) fn note_open(&self, node: NodeId, is_here: bool, writing: bool) {
        let mut all = self.handles.lock();
        let handles = all.entry(node).or_default();
        let counts = if is_here {
            &mut handles.here
        } else {
            &mut handles.there
        };
        counts[usize::from(writing)] += 1;
    }

    pub(crate) fn close_handle(&self, node: NodeId, writing: bool) {
        let mut all = self.handles.lock();
        // A folder that neither side could open has none.
        let Some(handles) = all.get_mut(&node) else {
            return;
        };
        let how = usize::from(writing);
        let is_here = handles.here[how] > 0;
        let count = if is_here {
            &mut handles.here[how]
        } else {
            &mut handles.there[how]
        };
        let Some(left) = count.checked_sub(1) else {
            return;
        };
        *count = left;
        if [handles.here, handles.there] == [[0; 2]; 2] {
            all.remove(&node);
        }
        drop(all);
        match self.local() {
            Some(local) if is_here => local.files.release(inward(node), writing),
            None if is_here => {}
            _ => self.remote.release(node, writing),
        }
    }

    pub(crate) fn written_at_server(&self) -> Vec<Ino> {
        let all = self.handles.lock();
        let written = all.iter().filter(|(_, handles)| handles.there[1] > 0);
        written.map(|(node, _)| Ino(node.0)).collect()
    }

    /// Opens in the replica what was opened at the server before it came to be pinned.
    pub(crate) fn move_handles(&self) {
        let Some(local) = self.local() else {
            return;
        };
        let mut moved = Vec::new();
        let caller = in_replica(&Caller::new(self.owner.0, self.owner.1, Vec::new()));
        for (node, handles) in self.handles.lock().iter_mut() {
            let is_here = |found: Attributes| access(&found) != Access::Stub && found.links > 0;
            if handles.there == [0; 2]
                || node.is_past()
                || !local.files.attributes(*node).is_ok_and(is_here)
            {
                continue;
            }
            for writing in [false, true] {
                let how = usize::from(writing);
                while handles.there[how] > 0
                    && local.files.open(&caller, *node, Open { writing }).is_ok()
                {
                    handles.there[how] -= 1;
                    handles.here[how] += 1;
                    moved.push((*node, writing));
                }
            }
        }
        // A listing takes the client's lock before that of the handles.
        for (node, writing) in moved {
            self.remote.release(node, writing);
        }
    }
}
