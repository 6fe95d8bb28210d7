//! A client's stream of changes: each is made once and in order, or else set aside on a branch.

use std::sync::Arc;

use annal_fs::{
    Acting, Caller, Errno, FileSystem, Guest, NodeId, Requester, Result, Rights, WriteBehind,
};
use annal_volume::{Files, FilesOptions, Inspector, Principal, Volume};
use annal_wire::{Change, Holding, Numbered, ToClient};

use crate::Connection;
use crate::work::{Handles, Work};

#[derive(Default)]
pub(crate) struct Stream {
    /// Whether its files and locks are being kept for it.
    pub is_present: bool,
    pub is_halted: bool,
    /// As in its record.
    lapsed_at: Option<u64>,
    /// A copy that is made again after a crash must find its source as it was.
    has_unsynced_copy: bool,
    has_unsynced: bool,
    handles: Handles,
    aside: Option<Aside>,
    /// Of changes that were set aside although their author has lost the right to make them.
    waived_bytes: u64,
}

struct Aside {
    id: u64,
    branch: Files,
    handles: Handles,
}

impl Stream {
    pub fn holds(&self, node: NodeId) -> bool {
        self.handles.0.contains_key(&node)
    }

    pub fn hold(
        &mut self,
        files: &Files,
        caller: &Caller,
        node: NodeId,
        how: Holding,
    ) -> Result<()> {
        self.handles.set(files, caller, node, how)
    }

    fn close_aside(&mut self) {
        if let Some(Aside {
            branch: files,
            mut handles,
            ..
        }) = self.aside.take()
        {
            handles.close(&files);
        }
    }

    /// A file without a name ends when it is closed, so a client that may be back `keeps_nameless`
    /// ones.
    pub fn close_files(&mut self, files: &Files, keeps_nameless: bool) {
        let is_kept = |node: &NodeId, _: &mut bool| {
            keeps_nameless && files.attributes(*node).is_ok_and(|file| file.links == 0)
        };
        let kept = self.handles.0.extract_if(.., is_kept).collect();
        std::mem::replace(&mut self.handles, Handles(kept)).close(files);
        self.close_aside();
    }

    pub fn make_durable(&mut self, volume: &Volume) -> Result<()> {
        if self.has_unsynced {
            volume.sync()?;
        }
        self.has_unsynced = false;
        self.has_unsynced_copy = false;
        Ok(())
    }
}

impl Connection {
    pub(crate) fn apply(
        self: &Arc<Self>,
        principal: &Principal,
        resumes: bool,
        sync: bool,
        changes: Vec<Numbered>,
    ) {
        let served = &self.served;
        let session = &self.session;
        let mut stream = self.session.stream.lock();
        stream.is_halted &= !resumes;
        stream.lapsed_at = served
            .volume
            .team()
            .session(session.id)
            .and_then(|record| record.lapsed_at);
        let began = served.env.steady();
        let has_aside = changes.iter().any(|numbered| numbered.aside.is_some());
        let begin = |lessee: &mut crate::leases::Lessee| {
            lessee.is_applying = true;
            lessee.applied
        };
        let Some(mut applied) = self.with_lessee(begin) else {
            return;
        };
        let mut inspector = session.visitor.files.inspector(&principal.caller);
        let mut failed = None;
        for numbered in changes {
            if stream.is_halted || self.is_over() || numbered.number <= applied {
                continue;
            }
            let reshapes = matches!(
                numbered.change,
                Change::Rename { .. }
                    | Change::Set {
                        change: annal_fs::AttributeChange { mode: Some(_), .. },
                        ..
                    }
                    | Change::Xattr { .. }
            );
            match self.apply_one(&mut stream, principal, &mut inspector, &numbered) {
                Ok(()) => applied = numbered.number,
                Err(errno) => {
                    stream.is_halted = true;
                    failed = Some((numbered.number, errno.into()));
                }
            }
            if reshapes {
                inspector = session.visitor.files.inspector(&principal.caller);
            }
        }
        let mut table = served.table.lock();
        table.leases.excuse(session.id, served.env.steady() - began);
        if let Some(lessee) = table.leases.lessees.get_mut(&session.id) {
            lessee.is_applying = false;
            lessee.heard = served.env.steady();
            lessee.applied = applied;
        }
        let has_recalls = table.leases.has_caused_recalls(session.id);
        served.settle(table);
        if has_aside {
            self.report_aside();
        }
        drop(stream);
        let answer = ToClient::Applied {
            number: applied,
            room_bytes: self.room_bytes(principal),
            failed,
            has_recalls,
        };
        if failed.is_some_and(|(_, errno)| errno == Errno::IO.into()) && served.is_in_cluster() {
            let _to_see_if_it_is_the_stores = self.sync();
        }
        self.report(&answer, failed.is_some());
        if sync {
            self.start_sync();
        }
    }

    fn sync(&self) -> Result<()> {
        self.served
            .volume
            .sync()
            .map_err(Errno::from)
            .inspect_err(|errno| self.served.note_failed_sync(*errno))
    }

    /// What has failed because the volume is changing hands is for the next server to do.
    fn report(&self, answer: &ToClient, has_failed: bool) {
        match has_failed.then(|| self.served.require_serving()) {
            Some(Err(refusal)) => self.outbox.refuse(refusal),
            _ => self.outbox.push(answer),
        }
    }

    pub(crate) fn with_lessee<T>(
        &self,
        work: impl FnOnce(&mut crate::leases::Lessee) -> T,
    ) -> Option<T> {
        self.served
            .table
            .lock()
            .leases
            .lessees
            .get_mut(&self.session.id)
            .map(work)
    }

    pub(crate) fn report_aside(&self) {
        let (branches, dropped) = self
            .served
            .volume
            .team()
            .session(self.session.id)
            .unwrap_or_default()
            .unsent;
        if !branches.is_empty() || dropped > 0 {
            self.outbox.push(&ToClient::SetAside { branches, dropped });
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
                let synced = connection.sync().map_err(Into::into);
                connection.report(
                    &ToClient::Durable(synced.map(|()| applied)),
                    synced.is_err(),
                );
            }
        });
    }

    fn apply_one(
        &self,
        stream: &mut Stream,
        principal: &Principal,
        inspector: &mut Inspector,
        numbered: &Numbered,
    ) -> Result<()> {
        let served = &self.served;
        let visitor = &self.session.visitor;
        let id = self.session.id;
        let mut caller = visitor.caller(principal, numbered.owner.as_ref());
        caller.program = numbered
            .program
            .as_ref()
            .map(|program| program.in_session(id));
        let _acting = Acting::new(Some(Requester {
            program: caller
                .program
                .as_ref()
                .and_then(|program| program.name.clone()),
            ..Requester::elsewhere(principal.author)
        }));
        let time = annal_fs::Time {
            nanos: numbered.time.nanos % 1_000_000_000,
            ..numbered.time
        };
        caller.write_behind = Some(WriteBehind {
            session: id,
            number: Some(numbered.number),
            time,
            author: principal.author,
            node: None,
        });
        // The number moves together with the leases, so that the client can tell which facts came
        // before.
        let release = |stream: &mut Stream,
                       hands_over: bool,
                       release: &dyn Fn(&mut crate::leases::Leases)| {
            if hands_over {
                stream.make_durable(&served.volume)?;
                self.report_aside();
                // Whoever is being removed must know that nothing of theirs was lost.
                self.outbox.push(&ToClient::Durable(Ok(numbered.number)));
            }
            let mut table = served.table.lock();
            release(&mut table.leases);
            table
                .leases
                .lessees
                .entry(id)
                .and_modify(|lessee| lessee.applied = numbered.number);
            served.settle(table);
            Ok(())
        };
        match (&numbered.change, numbered.aside) {
            (Change::Nothing, _) => Ok(()),
            (Change::Return(recall), _) => {
                let hands_over =
                    stream.has_unsynced_copy || served.table.lock().leases.hands_over(id, *recall);
                release(stream, hands_over, &|leases| leases.take_back(id, *recall))
            }
            (Change::Yield, _) => release(stream, true, &|leases| leases.take_back_all(id, true)),
            (Change::GiveUp, aside) => {
                if aside.is_none() {
                    stream.close_aside();
                }
                // It ends the grace after a restart, so it must never be sent again ahead of
                // changes that need the grace.
                served.volume.team().change_session(id, |record| {
                    record.applied = numbered.number;
                    record.lapsed_at = None;
                });
                stream.has_unsynced = true;
                stream.lapsed_at = None;
                release(stream, true, &|leases| leases.take_back_all(id, false))
            }
            // A file that cannot be held is gone, and whoever uses it will be told that.
            (Change::Hold { node, how }, _) => {
                let node = visitor.translate(*node);
                let wanted = if *how == Holding::Writing {
                    Rights::WRITE
                } else {
                    Rights::NONE
                };
                if *how == Holding::Closed
                    || inspector.rights(node).is_ok_and(|held| held.has(wanted))
                {
                    let _ = stream.hold(&visitor.files, &caller, node, *how);
                }
                if let Some(Aside {
                    branch: files,
                    handles,
                    ..
                }) = &mut stream.aside
                {
                    handles.set(files, &caller, node, Holding::Closed)?;
                }
                Ok(())
            }
            (_, _) if visitor.read_only => Err(Errno::ROFS),
            (_, None) if stream.lapsed_at.is_some() => Err(Errno::STALE),
            (change, None) => {
                stream.has_unsynced = true;
                stream.has_unsynced_copy |= matches!(change, Change::Copy { .. });
                let files = &*visitor.files;
                let handles = &mut stream.handles;
                Work {
                    connection: self,
                    files,
                    caller: &caller,
                    inspector,
                    handles,
                    is_unsent: false,
                }
                .run(change)
            }
            (change, Some(number)) => {
                // The client keeps a change for as long as it is told to try again, or that there
                // is no room.
                let made = match self.set_aside(stream, principal, caller, change, number) {
                    Ok(made) => made,
                    Err(Errno::NOSPC | Errno::DQUOT) => return Err(Errno::NOSPC),
                    Err(_) => return Err(Errno::AGAIN),
                };
                match made {
                    Ok(()) => {}
                    Err(Errno::NOSPC | Errno::DQUOT) => return Err(Errno::NOSPC),
                    Err(Errno::ROFS | Errno::AGAIN) => return Err(Errno::AGAIN),
                    Err(Errno::IO) => {
                        // With something to store, a sync tells failing stores from damage that
                        // will not pass.
                        served.volume.team().change_session(id, |_| {});
                        return Err(if self.sync().is_ok() {
                            Errno::IO
                        } else {
                            Errno::AGAIN
                        });
                    }
                    Err(_) => served.volume.team().change_session(id, |record| {
                        record.applied = numbered.number;
                        record.unsent.1 += 1;
                    }),
                }
                Ok(())
            }
        }
    }

    /// Makes a change on the branch for the unsent changes that start at `number`, and returns its
    /// result. It fails itself only if that branch cannot be had just now.
    fn set_aside(
        &self,
        stream: &mut Stream,
        principal: &Principal,
        mut caller: Caller,
        change: &Change,
        number: u64,
    ) -> Result<Result<()>> {
        let was_writing = stream.lapsed_at.is_some()
            || self.with_lessee(|lessee| lessee.may_be_writing()) == Some(true);
        let is_known = principal.is_user || principal.share.is_some();
        if !was_writing && !principal.is_user {
            return Ok(Err(Errno::ACCESS));
        }
        if stream.aside.as_ref().is_none_or(|aside| aside.id != number) {
            stream.close_aside();
            let branch = self.unsent_branch(principal, number, stream.lapsed_at)?;
            stream.aside = Some(Aside {
                id: number,
                branch,
                handles: Handles::default(),
            });
        }
        stream.has_unsynced = true;
        let Aside {
            branch: files,
            handles,
            ..
        } = stream.aside.as_mut().expect("it was made");
        let mut run = |caller: &Caller| {
            let inspector = &mut files.inspector(caller);
            Work {
                connection: self,
                files,
                caller,
                inspector,
                handles,
                is_unsent: true,
            }
            .run(change)
        };
        let Some(guest) = caller.guest.take() else {
            return Ok(run(&caller));
        };
        // A token that is confined to one branch must reach this one too.
        let guest = Guest {
            branch: None,
            ..(*guest).clone()
        };
        caller.guest = Some(Arc::new(guest.clone()));
        let made = run(&caller);
        // The client accepted it under a right that has been taken away since. On this branch it
        // harms nobody: the rules of main cap who reads it, and a merge checks each change. A copy
        // would be a way to read, and is never queued.
        let may_waive =
            was_writing && is_known && stream.waived_bytes < annal_volume::Team::MAX_UNSENT_BYTES;
        if made != Err(Errno::ACCESS) || !may_waive || matches!(change, Change::Copy { .. }) {
            return Ok(made);
        }
        stream.waived_bytes += change.weight();
        caller.guest = Some(Arc::new(Guest {
            ignores_rules: true,
            ..guest
        }));
        Ok(run(&caller))
    }

    /// It starts from what the client last knew, so that its changes fit and a merge can find the
    /// conflicts.
    fn unsent_branch(
        &self,
        principal: &Principal,
        number: u64,
        lapsed_at: Option<u64>,
    ) -> Result<Files> {
        let volume = &self.served.volume;
        let files = &self.session.visitor.files;
        let start = format!("unsent-{}-", principal.name.replace([':', '@'], "-"));
        let name = format!("{start}{:08x}-{number}", self.session.id as u32);
        let branches = volume.branches()?;
        if branches.iter().all(|branch| branch.name != name) {
            match files
                .tools()
                .create_branch_for_unsent(principal.author, &name, lapsed_at)
            {
                // The volume has as many branches as it may.
                Err(annal_volume::Error::Declined { .. }) => return Err(Errno::NOSPC),
                created => created?,
            }
        }
        volume.team().note_unsent_owner(&name, principal.author)?;
        let files = Files::new(
            volume.clone(),
            FilesOptions {
                branch: Some(name.clone()),
                marker: None,
                ..FilesOptions::default()
            },
        )?;
        volume.team().change_session(self.session.id, |record| {
            record.unsent.0.retain(|other| {
                *other != name && branches.iter().any(|branch| branch.name == *other)
            });
            record.unsent.0.push(name);
        });
        Ok(files)
    }
}
