//! Making one change of a client's, after checking its leases and its rights.

use std::collections::BTreeMap;
use std::sync::Arc;

use annal_fs::{
    Caller, Errno, FileSystem, Guest, Kind, NewNode, NodeId, Open, Result, Rights, WriteBehind,
    Xattr,
};
use annal_volume::{Files, Inspector};
use annal_wire::{Change, Holding, MAX_DATA_BYTES, MAX_OPEN_FILES, window_of};

use crate::Connection;

/// Each open file, with whether it is open for writing.
#[derive(Default)]
pub(crate) struct Handles(pub BTreeMap<NodeId, bool>);

impl Handles {
    /// Opening anew ends a version, as it does on one machine.
    pub fn set(
        &mut self,
        files: &Files,
        caller: &Caller,
        node: NodeId,
        how: Holding,
    ) -> Result<()> {
        let writing = how == Holding::Writing;
        let old = match how {
            Holding::Closed => self.0.remove(&node),
            _ if window_of(node) != 0 => return Err(Errno::ROFS),
            _ if self.0.len() >= MAX_OPEN_FILES && !self.0.contains_key(&node) => {
                return Err(Errno::NFILE);
            }
            _ => files
                .open(&plainly(caller), node, Open { writing })
                .map(|_| self.0.insert(node, writing))?,
        };
        if let Some(was_writing) = &old {
            files.release(node, *was_writing);
        }
        Ok(())
    }

    fn require_writing(&mut self, files: &Files, caller: &Caller, node: NodeId) -> Result<()> {
        if self.0.get(&node) == Some(&true) {
            Ok(())
        } else {
            self.set(files, caller, node, Holding::Writing)
        }
    }

    pub fn close(&mut self, files: &Files) {
        for (node, writing) in std::mem::take(&mut self.0) {
            files.release(node, writing);
        }
    }
}

/// For a call that is only a part of a change, and so must not count as having made it.
fn plainly(caller: &Caller) -> Caller {
    let mut plain = caller.clone();
    plain.write_behind = caller.write_behind.map(|write_behind| WriteBehind {
        number: None,
        node: None,
        ..write_behind
    });
    plain
}

/// One change on its way to one branch.
pub(crate) struct Work<'a, 'b> {
    pub connection: &'a Connection,
    pub files: &'a Files,
    pub caller: &'a Caller,
    pub inspector: &'a mut Inspector<'b>,
    pub handles: &'a mut Handles,
    /// It is for a branch of unsent changes, where nothing is leased.
    pub is_unsent: bool,
}

impl Work<'_, '_> {
    /// The volume's number for a node that the client may change in this way.
    fn permit(&mut self, node: NodeId, wanted: Rights) -> Result<NodeId> {
        let node = self.connection.session.visitor.translate(node);
        self.require(node, wanted).map(|()| node)
    }

    fn require(&mut self, node: NodeId, wanted: Rights) -> Result<()> {
        if window_of(node) != 0 {
            return Err(Errno::ROFS);
        } else if !self.inspector.rights(node)?.has(wanted) {
            self.connection
                .session
                .visitor
                .note_refusal("write", Some(node));
            return Err(Errno::ACCESS);
        }
        let is_leased = || {
            self.connection
                .with_lessee(|lessee| lessee.is_recovering || lessee.holds(node) == Some(true))
        };
        if self.is_unsent || is_leased() == Some(true) {
            Ok(())
        } else {
            Err(Errno::STALE)
        }
    }

    /// A folder, and what has a name in it. It takes the right to write that too, or a rule could
    /// be got round by replacing a file.
    fn permit_name(
        &mut self,
        folder: NodeId,
        name: &[u8],
        wanted: Rights,
    ) -> Result<(NodeId, Option<NodeId>)> {
        let folder = self.permit(folder, Rights::WRITE | Rights::PASS)?;
        let found = self.files.lookup(self.caller, folder, name)?.found;
        let is_in_grace = || self.connection.served.table.lock().leases.is_in_grace();
        if let Some(file) = found
            .filter(|found| found.kind == Kind::File && window_of(found.node) == 0 && is_in_grace())
        {
            self.files.await_clients(file.node);
        }
        let found = found.map(|found| found.node);
        if let Some(node) = &found {
            self.files.forget(*node, 1);
        }
        found
            .map_or(Ok(()), |node| self.require(node, wanted))
            .map(|()| (folder, found))
    }

    fn permit_content(&mut self, node: NodeId, offset: u64, bytes: u64) -> Result<NodeId> {
        let node = self.permit(node, Rights::WRITE)?;
        let file = self.files.attributes(node)?;
        let volume = self.files.volume();
        let growth = file
            .size
            .max(offset.saturating_add(bytes))
            .saturating_sub(file.allocated)
            .min(bytes);
        if self.is_unsent {
            volume.team().charge_unsent(file.uid, growth)?;
        } else {
            volume.team().charge(file.uid, growth)?;
        }
        self.handles
            .require_writing(self.files, self.caller, node)
            .map(|()| node)
    }

    /// Whether the caller may do to a node what takes rights from others.
    fn may_restrict(&mut self, node: NodeId) -> Result<bool> {
        Ok(self.inspector.rights(node)?.has(Rights::OWN)
            || self.files.attributes(node)?.uid == self.caller.uid)
    }

    /// `EXDEV` makes `mv` copy what would otherwise take rules or a restriction to a place where
    /// its mover has no say, or come under the rules of what it replaces.
    fn permit_move(
        &mut self,
        node: NodeId,
        new_folder: Option<NodeId>,
        replaced: Option<NodeId>,
    ) -> Result<()> {
        let moved = self.files.attributes(node)?;
        let mut caller = self.caller.clone();
        // A token has no `o`, but its issuer would gain it.
        caller.guest = caller.guest.map(|guest| {
            Arc::new(Guest {
                most: Rights::ALL,
                ..(*guest).clone()
            })
        });
        let mut inspector = self.files.inspector(&caller);
        let mut owns = |node| inspector.rights(node).map(|rights| rights.has(Rights::OWN));
        let is_linked = moved.kind != Kind::Folder && moved.links > 1;
        let gains_by_folder = new_folder.map_or(Ok(false), |folder| {
            owns(folder).map(|owns| owns || is_linked)
        })?;
        let gains_by_name =
            replaced.map_or(Ok(false), |replaced| self.files.has_rules(replaced))?;
        let is_creator = moved.kind != Kind::Folder && moved.uid == caller.uid;
        if (gains_by_folder || gains_by_name) && !is_creator && !owns(node)? {
            Err(Errno::XDEV)
        } else {
            Ok(())
        }
    }

    /// A node's mode and place decide rights below it, in its past and on other branches, which no
    /// lease on it covers.
    fn reshape(&self, node: NodeId, kind: Kind) {
        let served = &self.connection.served;
        let own = self.connection.session.id;
        let is_own = served
            .table
            .lock()
            .leases
            .lessees
            .get(&own)
            .is_some_and(|lessee| lessee.has_made(node));
        if is_own {
            return;
        }
        served.volume.team().note_upheaval();
        let mut table = served.table.lock();
        let is_bound = |(id, session): (&u128, &Arc<crate::session::Session>)| {
            let is_elsewhere = session.visitor.space() != self.connection.session.visitor.space();
            let is_affected =
                || kind == Kind::Folder || is_elsewhere || session.visitor.files.shows_past();
            (*id != own && session.visitor.is_guest() && is_affected()).then_some(*id)
        };
        let guests: Vec<u128> = table.sessions.iter().filter_map(is_bound).collect();
        let now = served.env.steady();
        let recalls = table.leases.recall_all(
            |id, lessee| guests.contains(&id) && lessee.count() > 0 && !lessee.is_silent(now),
            false,
            now,
        );
        table
            .leases
            .lessees
            .entry(own)
            .and_modify(|lessee| lessee.caused_recalls.extend(recalls));
    }

    fn note_names(&self, change: &Change) {
        let names = match change {
            Change::Make {
                folder,
                name: Some(name),
                ..
            }
            | Change::Link { folder, name, .. }
            | Change::Remove { folder, name, .. } => [Some((folder, name)), None],
            Change::Rename { from, to, .. } => [Some((&from.0, &from.1)), Some((&to.0, &to.1))],
            _ => return,
        };
        let mut table = self.connection.served.table.lock();
        for (folder, name) in names.into_iter().flatten() {
            let folder = self.connection.session.visitor.translate(*folder);
            table
                .leases
                .recent_names
                .add(self.files.branch(), folder, name);
        }
    }

    pub fn run(mut self, change: &Change) -> Result<()> {
        let result = self.make(change);
        if result.is_ok() {
            self.note_names(change);
        }
        // When changes are made again, a file may go with its name, since the client has closed it
        // meanwhile.
        let is_gone = |node| {
            self.files
                .attributes(node)
                .is_ok_and(|found| found.links == 0)
                && !self.handles.0.contains_key(&node)
        };
        let is_of_content = matches!(
            change,
            Change::Write { .. }
                | Change::Set { .. }
                | Change::Allocate { .. }
                | Change::Copy { .. }
        );
        if result == Err(Errno::NOENT) && is_of_content && change.nodes().all(is_gone) {
            Ok(())
        } else {
            result
        }
    }

    fn make(&mut self, change: &Change) -> Result<()> {
        let files = self.files;
        let caller = self.caller;
        let is_guest = self.caller.guest.is_some();
        match change {
            Change::Make { new, .. }
                if is_guest && matches!(new.kind, Kind::BlockDevice | Kind::CharacterDevice) =>
            {
                Err(Errno::PERM)
            }
            Change::Make {
                new, open: true, ..
            } if new.kind != Kind::File => Err(Errno::INVAL),
            Change::Make {
                folder,
                name,
                node,
                new,
                open,
            } => {
                let folder = self.permit(*folder, Rights::WRITE | Rights::PASS)?;
                let mut caller = caller.clone();
                let name = name.as_deref().map(Vec::as_slice);
                caller.write_behind = caller.write_behind.map(|write_behind| WriteBehind {
                    node: Some(*node),
                    ..write_behind
                });
                let target = if new.kind == Kind::Symlink {
                    &new.target[..]
                } else {
                    &[]
                };
                let new = NewNode {
                    kind: new.kind,
                    mode: new.mode,
                    umask: new.umask,
                    device: new.device,
                    target,
                };
                match (open, name) {
                    (true, _) if self.handles.0.len() >= MAX_OPEN_FILES => {
                        return Err(Errno::NFILE);
                    }
                    (true, _) => {
                        files.create(&caller, folder, name, &new)?;
                        self.handles.0.insert(*node, true);
                    }
                    (false, name) => files
                        .make(&caller, folder, name.ok_or(Errno::INVAL)?, &new)
                        .map(drop)?,
                }
                if !self.is_unsent {
                    self.connection.with_lessee(|lessee| lessee.add_made(*node));
                }
                Ok(())
            }
            Change::Link { node, folder, name } => {
                let node = self.permit(*node, Rights::READ | Rights::WRITE)?;
                let folder = self.permit(*folder, Rights::WRITE | Rights::PASS)?;
                // A name in another folder limits everyone to the rights that they have there.
                if !self.may_restrict(node)?
                    && files
                        .describe(node)?
                        .is_none_or(|file| file.parent != folder)
                {
                    return Err(Errno::PERM);
                }
                files.link(caller, node, folder, name).map(drop)
            }
            Change::Remove {
                folder,
                name,
                is_folder,
            } => {
                let (folder, _) = self.permit_name(*folder, name, Rights::WRITE)?;
                if *is_folder {
                    files.remove_folder(caller, folder, name)
                } else {
                    files.unlink(caller, folder, name)
                }
            }
            Change::Rename { from, to, how } => {
                // What is moved takes on the rights of its new place, which must not let its mover
                // read it.
                let wanted = |moves| {
                    Rights::WRITE
                        | if moves && from.0 != to.0 {
                            Rights::READ
                        } else {
                            Rights::NONE
                        }
                };
                let (source, moved) = self.permit_name(from.0, &from.1, wanted(true))?;
                let (target, other) =
                    self.permit_name(to.0, &to.1, wanted(*how == annal_fs::Rename::Exchange))?;
                let (swapped, replaced) = if *how == annal_fs::Rename::Exchange {
                    (other, None)
                } else {
                    (None, other)
                };
                let elsewhere = |folder| (source != target).then_some(folder);
                let mut moving = Vec::new();
                for (node, folder, replaced) in [
                    (moved, elsewhere(target), replaced),
                    (swapped, elsewhere(source), None),
                ] {
                    let Some(node) = node.filter(|node| {
                        folder.is_some() || replaced.is_some_and(|old| old != *node)
                    }) else {
                        continue;
                    };
                    is_guest
                        .then(|| self.permit_move(node, folder, replaced))
                        .transpose()?;
                    moving.extend(folder.map(|_| files.attributes(node)).transpose()?);
                }
                files.rename(caller, (source, &from.1), (target, &to.1), *how)?;
                for moved in moving {
                    self.reshape(moved.node, moved.kind);
                }
                Ok(())
            }
            Change::Set { change, .. }
                if (change.uid.is_some() || change.gid.is_some())
                    && !self.connection.session.visitor.numeric_owners =>
            {
                Err(Errno::PERM)
            }
            Change::Set { node, change } => {
                let node = if change.through_open_file {
                    self.permit_content(*node, 0, 0)
                } else {
                    self.permit(*node, Rights::WRITE)
                }?;
                let old = files.attributes(node)?;
                let gains = |mode: u16| {
                    mode & !old.mode & 0o6000 != 0
                        && old.kind != Kind::Folder
                        && old.uid != caller.uid
                };

                let is_private = |mode: u16| mode & 0o077 == 0;
                let confines = |mode| is_private(mode) && !is_private(old.mode);
                if is_guest
                    && (change.mode.is_some_and(gains)
                        || (change.mode.is_some_and(confines) && !self.may_restrict(node)?))
                {
                    return Err(Errno::PERM);
                }
                let change = annal_fs::AttributeChange {
                    drop_privileges: change.drop_privileges || (is_guest && change.size.is_some()),
                    ..*change
                };
                let new = files.set_attributes(caller, node, &change)?;
                if is_private(old.mode) != is_private(new.mode) {
                    self.reshape(node, old.kind);
                }
                Ok(())
            }
            Change::Write { bytes, .. } if bytes.len() > MAX_DATA_BYTES => Err(Errno::INVAL),
            Change::Write {
                node,
                offset,
                how,
                bytes,
            } => {
                let how = annal_fs::Write {
                    appends: false,
                    drop_privileges: how.drop_privileges || is_guest,
                    ..*how
                };
                files.write(
                    caller,
                    self.permit_content(*node, *offset, bytes.len() as u64)?,
                    *offset,
                    bytes,
                    how,
                )
            }
            Change::Allocate {
                node,
                offset,
                bytes,
                how,
            } => files.allocate(
                caller,
                self.permit_content(*node, 0, 0)?,
                *offset,
                *bytes,
                *how,
            ),
            Change::Copy { from, to, bytes } => {
                let source = self.connection.session.visitor.translate(from.0);
                if !self.inspector.rights(source)?.has(Rights::READ) {
                    return Err(Errno::ACCESS);
                }
                let bytes = files
                    .attributes(source)?
                    .size
                    .saturating_sub(from.1)
                    .min(*bytes);
                let target = self.permit_content(to.0, to.1, bytes)?;
                let mut done = 0;
                // The parts that a crash leaves are the same when they are copied again.
                while done < bytes {
                    let offset = to.1.checked_add(done).ok_or(Errno::FBIG)?;
                    match files.copy(
                        &plainly(caller),
                        (source, from.1 + done),
                        (target, offset),
                        bytes - done,
                    )? {
                        0 => break,
                        copied => done += copied,
                    }
                }
                files.write(caller, target, 0, &[], annal_fs::Write::default())
            }
            Change::Xattr { name, .. }
                if is_guest && !name.starts_with(b"user.") && !name.starts_with(b"system.") =>
            {
                Err(Errno::PERM)
            }
            Change::Xattr {
                node,
                name,
                value,
                exists,
            } => {
                let change = match (value, exists) {
                    (None, _) => Xattr::Remove,
                    (Some(value), None) => Xattr::Set(value),
                    (Some(value), Some(true)) => Xattr::Replace(value),
                    (Some(value), Some(false)) => Xattr::Create(value),
                };
                let node = self.permit(*node, Rights::WRITE)?;
                // An ACL sets the mode.
                let is_acl = name.starts_with(b"system.");
                if is_acl && !self.may_restrict(node)? {
                    return Err(Errno::PERM);
                }
                let old = files.attributes(node)?;
                files.set_xattr(caller, node, name, change)?;
                if is_acl && files.attributes(node)?.mode != old.mode {
                    self.reshape(node, old.kind);
                }
                Ok(())
            }
            Change::Hold { .. }
            | Change::Return(_)
            | Change::Yield
            | Change::GiveUp
            | Change::Nothing => Err(Errno::INVAL),
        }
    }
}
