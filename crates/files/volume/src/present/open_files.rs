//! Open files, and the versions that they become.

use std::time::Duration;

use annal_content::StreamId;
use annal_env::WallNanos;
use annal_fs::{Errno, Kind, Open};
use serde::{Deserialize, Serialize};

use super::{Scope, State, Writer};
use crate::rows::{BranchId, Change, Event, Ino, Save, Seq, View};
use crate::{Result, Volume};

/// With a tick each second, a file that keeps changing gets a version at most 5 s after its first change.
const SAVE_AFTER: Duration = Duration::from_millis(4100);

const AWAIT_CLIENTS_FOR: Duration = Duration::from_secs(150);

#[derive(Default)]
pub(crate) struct OpenFile {
    handles: u32,
    writers: u32,
    pub stream: Option<StreamId>,
    pub unsaved: Option<Unsaved>,
    unsaved_since: Duration,
    /// It goes when the last handle does.
    pub nameless: bool,
    /// One of its handles stands for a client that had it open before a restart.
    awaited_until: Option<Duration>,
    /// Its times were set after its last ordinary write, so bytes that arrive late from a mapping leave them alone.
    pub times_were_set: bool,
    /// A command has changed it. The kernel appends at the size that it last saw, and does not ask first.
    pub was_replaced: bool,
}

/// The last change that is in no version yet.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Unsaved {
    at: Seq,
    time: WallNanos,
    user: u32,
}

impl Writer<'_> {
    pub(crate) fn open_file(&mut self, ino: Ino) -> Option<&mut OpenFile> {
        self.state.open.get_mut(&(self.view.branch(), ino))
    }

    pub(super) fn add_handle(&mut self, ino: Ino, writing: bool) -> &mut OpenFile {
        let file = self.state.open.entry((self.view.branch(), ino)).or_default();
        file.handles += 1;
        file.writers += u32::from(writing);
        file
    }

    pub fn open(&mut self, ino: Ino, how: Open) -> Result<()> {
        let inode = self.view.inode(ino)?;
        if inode.kind == Kind::Folder {
            return if how.writing { Err(Errno::ISDIR.into()) } else { Ok(()) };
        }
        if how.writing {
            // The close that ended the last save may still be on its way.
            self.settle(ino)?;
        }
        self.add_handle(ino, how.writing);
        Ok(())
    }

    /// Keeps a file for a while, in case a client that has not come back yet has it open.
    pub fn await_clients(&mut self, ino: Ino) {
        if self.open_file(ino).is_none_or(|file| file.awaited_until.is_none()) {
            self.add_handle(ino, false).awaited_until = Some(self.volume.engine.log.env().steady() + AWAIT_CLIENTS_FOR);
        }
    }

    pub fn release(&mut self, ino: Ino, writing: bool) {
        let Some(file) = self.open_file(ino) else { return };
        file.handles = file.handles.saturating_sub(1);
        file.writers = file.writers.saturating_sub(writing.into());
        if file.writers > 0 {
            return;
        }
        if let Some(stream) = file.stream.take() {
            self.volume.engine.content.end_stream(stream);
        }
        self.settle_soon(ino);
    }

    /// For after a change, which has succeeded whether or not its version can be recorded at once.
    pub(super) fn settle_soon(&mut self, ino: Ino) {
        if let Err(error) = self.settle(ino) {
            tracing::warn!("cannot record a version yet: {error}");
        }
    }

    /// Notes that the transaction just made changed the content of a file. One that is not open is saved at once.
    pub(super) fn note_unsaved(&mut self, ino: Ino, user: u32) {
        let user = self.behind.map_or(user, |behind| behind.author);
        let unsaved = Unsaved { at: self.state.counters.seq, time: self.state.counters.time, user };
        let now = self.volume.engine.log.env().steady();
        let file = self.state.open.entry((self.view.branch(), ino)).or_default();
        if file.unsaved.replace(unsaved).is_none() {
            file.unsaved_since = now;
        }
        if file.handles == 0 {
            self.release(ino, false);
        }
    }

    /// Records the file's pending version under each of its names, and lets go of it if it is closed. After an error
    /// the file stays listed, and a later tick tries again.
    pub fn settle(&mut self, ino: Ino) -> Result<()> {
        let Some(file) = self.open_file(ino) else { return Ok(()) };
        let (unsaved, closed, nameless) = (file.unsaved, file.handles == 0, file.nameless);
        if let Some(Unsaved { at, time, user }) = unsaved.filter(|_| !nameless) {
            let home = self.transact(user, Scope::Settles(ino), |transaction, _| {
                let inode = transaction.inode(ino)?;
                for name in transaction.view.names(ino, &inode) {
                    transaction.add_event(&name?, Event::Saved(Save { at, time, ..transaction.save(ino, &inode) }));
                }
                transaction.changes.push(Change::Saved(ino));
                Ok(inode.home)
            })?;
            self.heed_name(ino, Kind::File, &home);
        }
        if closed && nameless {
            self.transact(0, Scope::Alone, |transaction, _| transaction.drop_inode(ino, &transaction.inode(ino)?))?;
            self.state.count_inodes(self.view.branch(), -1);
        }
        match self.open_file(ino) {
            Some(file) if !closed => file.unsaved = None,
            _ => _ = self.state.open.remove(&(self.view.branch(), ino)),
        }
        Ok(())
    }

    /// Records every pending version on this branch that `wanted` picks.
    fn settle_where(&mut self, wanted: impl Fn(&OpenFile) -> bool) -> Result<()> {
        let branch = self.view.branch();
        let files = self.state.open.range((branch, 0)..=(branch, Ino::MAX));
        let due = files.filter(|(_, file)| (file.unsaved.is_some() && wanted(file)) || file.handles == 0);
        due.map(|((_, ino), _)| *ino).collect::<Vec<_>>().into_iter().try_for_each(|ino| self.settle(ino))
    }

    pub fn settle_everything(&mut self) -> Result<()> {
        self.settle_where(|_| true)
    }

    /// Takes an open file from its handles, which fail from then on.
    pub fn revoke(&mut self, ino: Ino) -> Result<()> {
        let Some(file) = self.open_file(ino) else { return Ok(()) };
        (file.handles, file.writers) = (0, 0);
        file.stream.take().into_iter().for_each(|stream| self.volume.engine.content.end_stream(stream));
        self.settle(ino)
    }

    pub fn seal(&mut self) -> Seq {
        self.state.seal()
    }
}

impl State {
    pub fn is_open(&self, branch: BranchId, ino: Ino) -> bool {
        self.open.contains_key(&(branch, ino))
    }

    pub fn is_only_read(&self, branch: BranchId, ino: Ino) -> bool {
        self.open.get(&(branch, ino)).is_some_and(|file| file.handles > 0 && file.writers == 0)
    }

    pub fn note_replaced(&mut self, branch: BranchId, ino: Ino) {
        self.open.entry((branch, ino)).and_modify(|file| file.was_replaced = true);
    }

    pub fn open_files(&self) -> impl Iterator<Item = (BranchId, Ino)> {
        self.open.keys().copied()
    }

    /// Lets go of the open files of some branches, and returns their streams.
    pub fn drop_open(&mut self, is_gone: impl Fn(BranchId) -> bool) -> Vec<StreamId> {
        self.open.extract_if(.., |(branch, _), _| is_gone(*branch)).filter_map(|(_, file)| file.stream).collect()
    }

    /// The streams that open files are writing.
    pub fn streams(&self) -> std::collections::HashSet<StreamId> {
        self.open.values().filter_map(|file| file.stream).collect()
    }
}

impl Volume {
    fn open_branches(&self) -> Vec<View> {
        let mut branches: Vec<BranchId> = self.state.lock().open.keys().map(|(branch, _)| *branch).collect();
        branches.dedup();
        branches.into_iter().map(|branch| self.present_of(branch)).collect()
    }

    /// It does not wait for a large transaction, which has recorded every version itself.
    pub(crate) fn settle_overdue(&self) -> Result<()> {
        let now = self.engine.log.env().steady();
        for file in self.state.lock().open.values_mut() {
            file.handles =
                file.handles.saturating_sub(file.awaited_until.take_if(|until| now > *until).is_some().into());
        }
        for view in self.open_branches().iter().filter(|_| self.engine.log.is_writable()) {
            self.lock_unless_gated(view)
                .map_or(Ok(()), |mut writer| writer.settle_where(|file| now >= file.unsaved_since + SAVE_AFTER))?;
        }
        Ok(())
    }

    pub(crate) fn settle_all(&self) -> Result<()> {
        self.open_branches().iter().try_for_each(|view| self.lock(view).settle_everything())
    }

    /// Does what closing would have done for the files that a crash left open.
    pub(super) fn close_abandoned(&self) -> Result<()> {
        let mut state = self.state.lock();
        for (branch, ino, unsaved) in std::mem::take(&mut state.counters.left_open) {
            let is_live = self.catalog.read().is_live(branch);
            let Some(inode) = self.present_of(branch).find_inode(ino)?.filter(|_| is_live) else { continue };
            let nameless = inode.links == 0;
            let is_awaited = nameless && state.sessions.any_is_active();
            let awaited_until = is_awaited.then(|| self.engine.log.env().steady() + AWAIT_CLIENTS_FOR);
            state.open.insert(
                (branch, ino),
                OpenFile { unsaved, nameless, awaited_until, handles: is_awaited.into(), ..OpenFile::default() },
            );
        }
        drop(state);
        self.settle_all()
    }
}
