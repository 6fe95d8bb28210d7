//! Making a client's changes, in order and each once, after checking its leases and its rights.

use std::collections::BTreeMap;
use std::sync::Arc;

use annal_fs::{Behind, Caller, Errno, FileSystem, Kind, NewNode, NodeId, Open, Result, Rights, Xattr};
use annal_volume::{Files, FilesOptions, Inspector, Standing, Volume};
use annal_wire::{Change, Holding, MAX_DATA_BYTES, MAX_OPEN_FILES, Numbered, ToClient, window_of};

use crate::Connection;

/// For each user. Beyond it, what they could not send is dropped, and they are told so.
const MAX_UNSENT_BRANCHES: usize = 64;

#[derive(Default)]
pub(crate) struct Stream {
    /// Whether its files and locks are being kept for it.
    pub is_present: bool,
    pub is_halted: bool,
    /// The newest moment when the client was last known to have its leases.
    pub moment: u64,
    has_unsynced: bool,
    handles: Handles,
    aside: Option<Aside>,
}

/// Each open file, with whether it is open for writing.
#[derive(Default)]
struct Handles(BTreeMap<NodeId, bool>);

struct Aside {
    id: u64,
    branch: Option<(String, Files)>,
    handles: Handles,
    dropped: u64,
}

impl Handles {
    /// Opening anew ends a version, as it does on one machine.
    fn set(&mut self, files: &Files, caller: &Caller, node: NodeId, how: Holding) -> Result<()> {
        let writing = how == Holding::Writing;
        let old = match how {
            Holding::Closed => self.0.remove(&node),
            _ if window_of(node) != 0 => return Err(Errno::ROFS),
            _ if self.0.len() >= MAX_OPEN_FILES && !self.0.contains_key(&node) => return Err(Errno::NFILE),
            _ => files.open(&plainly(caller), node, Open { writing }).map(|_| self.0.insert(node, writing))?,
        };
        old.inspect(|was_writing| files.release(node, *was_writing));
        Ok(())
    }

    fn require_writing(&mut self, files: &Files, caller: &Caller, node: NodeId) -> Result<()> {
        if self.0.get(&node) == Some(&true) { Ok(()) } else { self.set(files, caller, node, Holding::Writing) }
    }

    fn close(&mut self, files: &Files) {
        std::mem::take(&mut self.0).into_iter().for_each(|(node, writing)| files.release(node, writing));
    }
}

/// For a call that is only a part of a change, and so must not count as having made it.
fn plainly(caller: &Caller) -> Caller {
    let mut plain = caller.clone();
    plain.behind = caller.behind.map(|behind| Behind { number: None, node: None, ..behind });
    plain
}

impl Stream {
    pub fn holds(&self, node: NodeId) -> bool {
        self.handles.0.contains_key(&node)
    }

    pub fn hold(&mut self, files: &Files, caller: &Caller, node: NodeId, how: Holding) -> Result<()> {
        self.handles.set(files, caller, node, how)
    }

    fn close_aside(&mut self) {
        if let Some(Aside { branch: Some((_, files)), mut handles, .. }) = self.aside.take() {
            handles.close(&files);
        }
    }

    pub fn close_files(&mut self, files: &Files) {
        self.handles.close(files);
        self.close_aside();
    }

    pub fn make_durable(&mut self, volume: &Volume) -> Result<()> {
        if self.has_unsynced {
            volume.sync()?;
        }
        self.has_unsynced = false;
        Ok(())
    }
}

/// One change on its way to one branch.
struct Work<'a, 'b> {
    connection: &'a Connection,
    files: &'a Files,
    caller: &'a Caller,
    inspector: &'a mut Inspector<'b>,
    handles: &'a mut Handles,
    needs_leases: bool,
}

impl Connection {
    pub(crate) fn apply(self: &Arc<Self>, standing: &Standing, resumes: bool, sync: bool, changes: Vec<Numbered>) {
        let (served, session, mut stream) = (&self.served, &self.session, self.session.stream.lock());
        stream.is_halted &= !resumes;
        let began = served.env.steady();
        let begin = |lessee: &mut crate::leases::Lessee| {
            lessee.is_applying = true;
            lessee.applied
        };
        let Some(mut applied) = self.with_lessee(begin) else { return };
        let (mut inspector, mut failed) = (session.visitor.files.inspector(&standing.caller), None);
        for numbered in changes {
            if stream.is_halted || self.is_over() || numbered.number <= applied {
                continue;
            }
            let reshapes = matches!(
                numbered.change,
                Change::Rename { .. }
                    | Change::Set { change: annal_fs::AttributeChange { mode: Some(_), .. }, .. }
                    | Change::Xattr { .. }
            );
            match self.apply_one(&mut stream, standing, &mut inspector, &numbered) {
                Ok(()) => applied = numbered.number,
                Err(errno) => (stream.is_halted, failed) = (true, Some((numbered.number, errno.into()))),
            }
            if reshapes {
                inspector = session.visitor.files.inspector(&standing.caller);
            }
        }
        let mut table = served.table.lock();
        table.leases.excuse(session.id, served.env.steady() - began);
        if let Some(lessee) = table.leases.lessees.get_mut(&session.id) {
            (lessee.is_applying, lessee.heard, lessee.applied) = (false, served.env.steady(), applied);
        }
        served.settle(table);
        self.report_aside(&stream);
        drop(stream);
        self.outbox.push(&ToClient::Applied { number: applied, room_bytes: self.room_bytes(standing), failed });
        if sync {
            self.start_sync();
        }
    }

    fn with_lessee<T>(&self, work: impl FnOnce(&mut crate::leases::Lessee) -> T) -> Option<T> {
        self.served.table.lock().leases.lessees.get_mut(&self.session.id).map(work)
    }

    fn report_aside(&self, stream: &Stream) {
        if let Some(aside) = &stream.aside {
            let branch = aside.branch.as_ref().map(|(name, _)| name.clone());
            self.outbox.push(&ToClient::SetAside { branch, dropped: aside.dropped });
        }
    }

    /// The changes that follow go on meanwhile.
    fn start_sync(self: &Arc<Self>) {
        if std::mem::replace(&mut *self.syncing.lock(), (true, true)).0 {
            return;
        }
        let connection = self.clone();
        let goes_on = |syncing: &mut (bool, bool)| {
            *syncing = (syncing.1, false);
            syncing.0
        };
        self.served.env.spawn(move || {
            while goes_on(&mut connection.syncing.lock()) {
                let applied = connection.with_lessee(|lessee| lessee.applied).unwrap_or(0);
                let synced = connection.served.volume.sync().map_err(|error| Errno::from(error).into());
                connection.outbox.push(&ToClient::Durable(synced.map(|()| applied)));
            }
        });
    }

    fn apply_one(
        &self,
        stream: &mut Stream,
        standing: &Standing,
        inspector: &mut Inspector,
        numbered: &Numbered,
    ) -> Result<()> {
        let (served, visitor, id) = (&self.served, &self.session.visitor, self.session.id);
        let mut caller = visitor.caller(standing, numbered.owner.as_ref());
        let time = annal_fs::Time { nanos: numbered.time.nanos % 1_000_000_000, ..numbered.time };
        caller.behind =
            Some(Behind { session: id, number: Some(numbered.number), time, author: standing.author, node: None });
        // The number moves together with the leases, so that the client can tell which facts came before.
        let release = |stream: &mut Stream, hands_over: bool, release: &dyn Fn(&mut crate::leases::Leases)| {
            hands_over.then(|| stream.make_durable(&served.volume)).transpose()?;
            let mut table = served.table.lock();
            release(&mut table.leases);
            table.leases.lessees.entry(id).and_modify(|lessee| lessee.applied = numbered.number);
            served.settle(table);
            Ok(())
        };
        match (&numbered.change, numbered.aside) {
            (Change::Nothing, _) => Ok(()),
            (Change::Return(recall), _) => {
                let hands_over = served.table.lock().leases.hands_over(id, *recall);
                release(stream, hands_over, &|leases| leases.take_back(id, *recall))
            }
            (Change::Yield, _) => release(stream, true, &|leases| leases.take_back_all(id, true)),
            (Change::GiveUp, aside) => {
                if aside.is_none() {
                    self.report_aside(stream);
                    stream.close_aside();
                }
                release(stream, true, &|leases| leases.take_back_all(id, false))
            }
            // A file that cannot be held is gone, and whoever uses it will be told that.
            (Change::Hold { node, how }, _) => {
                let node = visitor.translate(*node);
                let wanted = if *how == Holding::Writing { Rights::WRITE } else { Rights::NONE };
                if *how == Holding::Closed || inspector.rights(node).is_ok_and(|held| held.has(wanted)) {
                    let _ = stream.hold(&visitor.files, &caller, node, *how);
                }
                if let Some(Aside { branch: Some((_, files)), handles, .. }) = &mut stream.aside {
                    handles.set(files, &caller, node, Holding::Closed)?;
                }
                Ok(())
            }
            (_, _) if visitor.read_only => Err(Errno::ROFS),
            (change, None) => {
                stream.has_unsynced = true;
                let (files, handles) = (&*visitor.files, &mut stream.handles);
                Work { connection: self, files, caller: &caller, inspector, handles, needs_leases: true }.run(change)
            }
            (change, Some(number)) => {
                if stream.aside.as_ref().is_none_or(|aside| aside.id != number) {
                    self.report_aside(stream);
                    stream.close_aside();
                    let branch = self.unsent_branch(standing, number, stream.moment)?;
                    stream.aside = Some(Aside { id: number, branch, handles: Handles::default(), dropped: 0 });
                }
                stream.has_unsynced = true;
                let Aside { branch, handles, dropped, .. } = stream.aside.as_mut().expect("it was made");
                let made = branch.as_ref().map(|(_, files)| {
                    let inspector = &mut files.inspector(&standing.caller);
                    Work { connection: self, files, caller: &caller, inspector, handles, needs_leases: false }
                        .run(change)
                });
                match made {
                    Some(Err(Errno::IO)) => return Err(Errno::IO),
                    made => *dropped += u64::from(made != Some(Ok(()))),
                }
                Ok(())
            }
        }
    }

    /// It starts from what the client last knew, so that its changes fit and a merge can find the conflicts.
    fn unsent_branch(&self, standing: &Standing, number: u64, heard_at: u64) -> Result<Option<(String, Files)>> {
        let (volume, files) = (&self.served.volume, &self.session.visitor.files);
        let start = format!("unsent-{}-", standing.name.replace([':', '@'], "-"));
        let (name, branches) = (format!("{start}{:08x}-{number}", self.session.id as u32), volume.branches()?);
        if branches.iter().all(|branch| branch.name != name) {
            let may_write = standing.is_user
                || standing.share.is_some()
                || volume.sessions().get(&self.session.id).is_some_and(|record| record.applied > 0);
            if !may_write
                || branches.iter().filter(|branch| branch.name.starts_with(&start)).count() >= MAX_UNSENT_BRANCHES
            {
                return Ok(None);
            }
            let moment = volume.sessions().get(&self.session.id).map_or(0, |record| record.moment).max(heard_at);
            let create = |from: Option<&str>| files.create_branch(&standing.caller, &name, from, None);
            match create(Some(&format!("={moment}"))).or_else(|_| create(None)) {
                Err(annal_volume::Error::Declined { .. }) => return Ok(None),
                created => created?,
            }
        }
        let files = Files::new(
            volume.clone(),
            FilesOptions { branch: Some(name.clone()), marker: None, ..FilesOptions::default() },
        )?;
        Ok(Some((name, files)))
    }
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
            self.connection.session.visitor.note_refusal("write", Some(node));
            return Err(Errno::ACCESS);
        }
        let is_leased =
            || self.connection.with_lessee(|lessee| lessee.is_recovering || lessee.holds(node) == Some(true));
        if !self.needs_leases || is_leased() == Some(true) { Ok(()) } else { Err(Errno::STALE) }
    }

    /// A folder, and what has a name in it. It takes the right to write that too, or a rule could be got round by
    /// replacing a file.
    fn permit_name(&mut self, folder: NodeId, name: &[u8], wanted: Rights) -> Result<(NodeId, Option<NodeId>)> {
        let folder = self.permit(folder, Rights::WRITE | Rights::PASS)?;
        let found = self.files.lookup(self.caller, folder, name)?.found.map(|found| found.node);
        found.inspect(|node| self.files.forget(*node, 1));
        found.map_or(Ok(()), |node| self.require(node, wanted)).map(|()| (folder, found))
    }

    fn permit_content(&mut self, node: NodeId, offset: u64, bytes: u64) -> Result<NodeId> {
        let node = self.permit(node, Rights::WRITE)?;
        let (file, volume) = (self.files.attributes(node)?, self.files.volume());
        let growth = file.size.max(offset.saturating_add(bytes)).saturating_sub(file.allocated).min(bytes);
        volume.charge(file.uid, growth)?;
        self.handles.require_writing(self.files, self.caller, node).map(|()| node)
    }

    /// Others' rights below a folder depend on its place and its mode, and no lease on the folder covers those.
    fn reshape(&self, node: NodeId) {
        let (served, own) = (&self.connection.served, self.connection.session.id);
        let mut table = served.table.lock();
        let is_bound = |(id, session): (&u128, &Arc<crate::session::Session>)| {
            (*id != own && session.visitor.is_guest()).then_some(*id)
        };
        let guests: Vec<u128> = table.sessions.iter().filter_map(is_bound).collect();
        if table.leases.lessees.get(&own).is_none_or(|lessee| !lessee.has_made(node)) {
            let now = served.env.steady();
            table.leases.recall_all(
                |id, lessee| guests.contains(&id) && lessee.count() > 0 && !lessee.is_silent(now),
                false,
                now,
            );
        }
    }

    fn run(mut self, change: &Change) -> Result<()> {
        let result = self.make(change);
        // A file that had no name is gone after a crash of the server, and nobody misses what was written to it.
        let is_gone = |node| {
            self.files.attributes(node).is_ok_and(|found| found.links == 0) && !self.handles.0.contains_key(&node)
        };
        match change {
            Change::Write { node, .. } | Change::Set { node, .. }
                if result == Err(Errno::NOENT) && self.needs_leases && is_gone(*node) =>
            {
                Ok(())
            }
            _ => result,
        }
    }

    fn make(&mut self, change: &Change) -> Result<()> {
        let (files, caller, is_guest) = (self.files, self.caller, self.caller.guest.is_some());
        match change {
            Change::Make { new, .. } if is_guest && matches!(new.kind, Kind::BlockDevice | Kind::CharacterDevice) => {
                Err(Errno::PERM)
            }
            Change::Make { folder, name, node, new, open } => {
                let folder = self.permit(*folder, Rights::WRITE | Rights::PASS)?;
                let (mut caller, name) = (caller.clone(), name.as_deref().map(Vec::as_slice));
                caller.behind = caller.behind.map(|behind| Behind { node: Some(*node), ..behind });
                let target = if new.kind == Kind::Symlink { &new.target[..] } else { &[] };
                let new = NewNode { kind: new.kind, mode: new.mode, umask: new.umask, device: new.device, target };
                match (open, name) {
                    (true, _) if self.handles.0.len() >= MAX_OPEN_FILES => return Err(Errno::NFILE),
                    (true, _) => {
                        files.create(&caller, folder, name, &new).map(|_| _ = self.handles.0.insert(*node, true))?
                    }
                    (false, name) => files.make(&caller, folder, name.ok_or(Errno::INVAL)?, &new).map(drop)?,
                }
                self.needs_leases
                    .then(|| self.connection.with_lessee(|lessee| lessee.add_made(*node, new.kind == Kind::Folder)));
                Ok(())
            }
            Change::Link { node, folder, name } => {
                let node = self.permit(*node, Rights::READ | Rights::WRITE)?;
                files.link(caller, node, self.permit(*folder, Rights::WRITE | Rights::PASS)?, name).map(drop)
            }
            Change::Remove { folder, name, is_folder } => {
                let (folder, _) = self.permit_name(*folder, name, Rights::WRITE)?;
                if *is_folder { files.remove_folder(caller, folder, name) } else { files.unlink(caller, folder, name) }
            }
            Change::Rename { from, to, how } => {
                // What is moved takes on the rights of its new place, which must not let its mover read it.
                let wanted = |moves| Rights::WRITE | if moves && from.0 != to.0 { Rights::READ } else { Rights::NONE };
                let (source, moved) = self.permit_name(from.0, &from.1, wanted(true))?;
                let (target, other) = self.permit_name(to.0, &to.1, wanted(*how == annal_fs::Rename::Exchange))?;
                let is_folder = |node: &NodeId| {
                    source != target && files.attributes(*node).is_ok_and(|found| found.kind == Kind::Folder)
                };
                let folders: Vec<NodeId> = moved.into_iter().chain(other).filter(is_folder).collect();
                files.rename(caller, (source, &from.1), (target, &to.1), *how)?;
                folders.into_iter().for_each(|folder| self.reshape(folder));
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
                let gains =
                    |mode: u16| mode & !old.mode & 0o6000 != 0 && old.kind != Kind::Folder && old.uid != caller.uid;

                if is_guest && change.mode.is_some_and(gains) {
                    return Err(Errno::PERM);
                }
                let change = annal_fs::AttributeChange {
                    drop_privileges: change.drop_privileges || (is_guest && change.size.is_some()),
                    ..*change
                };
                let new = files.set_attributes(caller, node, &change)?;
                (old.kind == Kind::Folder && (old.mode & 0o077 == 0) != (new.mode & 0o077 == 0))
                    .then(|| self.reshape(node));
                Ok(())
            }
            Change::Write { bytes, .. } if bytes.len() > MAX_DATA_BYTES => Err(Errno::INVAL),
            Change::Write { node, offset, how, bytes } => {
                let how = annal_fs::Write { appends: false, drop_privileges: how.drop_privileges || is_guest, ..*how };
                files.write(caller, self.permit_content(*node, *offset, bytes.len() as u64)?, *offset, bytes, how)
            }
            Change::Allocate { node, offset, bytes, how } => {
                files.allocate(caller, self.permit_content(*node, 0, 0)?, *offset, *bytes, *how)
            }
            Change::Copy { from, to, bytes } => {
                let source = self.connection.session.visitor.translate(from.0);
                if !self.inspector.rights(source)?.has(Rights::READ) {
                    return Err(Errno::ACCESS);
                }
                let bytes = files.attributes(source)?.size.saturating_sub(from.1).min(*bytes);
                let (target, mut done) = (self.permit_content(to.0, to.1, bytes)?, 0);
                // The parts that a crash leaves are the same when they are copied again.
                while done < bytes {
                    let offset = to.1.checked_add(done).ok_or(Errno::FBIG)?;
                    match files.copy(&plainly(caller), (source, from.1 + done), (target, offset), bytes - done)? {
                        0 => break,
                        copied => done += copied,
                    }
                }
                files.write(caller, target, 0, &[], annal_fs::Write::default())
            }
            Change::Xattr { name, .. } if is_guest && !name.starts_with(b"user.") && !name.starts_with(b"system.") => {
                Err(Errno::PERM)
            }
            Change::Xattr { node, name, value, exists } => {
                let change = match (value, exists) {
                    (None, _) => Xattr::Remove,
                    (Some(value), None) => Xattr::Set(value),
                    (Some(value), Some(true)) => Xattr::Replace(value),
                    (Some(value), Some(false)) => Xattr::Create(value),
                };
                files.set_xattr(caller, self.permit(*node, Rights::WRITE)?, name, change)
            }
            Change::Hold { .. } | Change::Return(_) | Change::Yield | Change::GiveUp | Change::Nothing => {
                Err(Errno::INVAL)
            }
        }
    }
}
