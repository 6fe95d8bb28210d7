//! Open files, and the versions that they become.

use std::time::Duration;

use annal_content::StreamId;
use annal_fs::{Errno, Kind, Open};
use annal_rows::{Change, Event, Ino, Result, Save, Scope, Seq, Unsaved};

use crate::Writer;
use crate::actions::Author;
use crate::activity::{Actor, Deed};

/// With a tick each second, a file that keeps changing gets a version at most 5 s after its first
/// change.
const SAVE_AFTER: Duration = Duration::from_millis(4100);

const AWAIT_CLIENTS_FOR: Duration = Duration::from_secs(150);

#[derive(Default)]
pub(crate) struct OpenFile {
    handles: u32,
    writers: u32,
    pub stream: Option<StreamId>,
    /// Where in the file the last write ended.
    pub written_to: u64,
    pub unsaved: Option<Unsaved>,
    unsaved_since: Duration,
    /// Who last changed it, or opened it to.
    pub author: Option<Author>,
    /// Who began the version that is being written, and the last moment before that.
    pub origin: Option<(Actor, Seq)>,
    /// It goes when the last handle does.
    pub nameless: bool,
    /// One of its handles stands for a client that had it open before a restart.
    awaited_until: Option<Duration>,
    /// Its times were set after its last ordinary write, so bytes that arrive late from a mapping
    /// leave them alone.
    pub times_were_set: bool,
    /// A command has changed it. The kernel appends at the size that it last saw, and does not ask
    /// first.
    pub was_replaced: bool,
}

impl OpenFile {
    pub fn is_only_read(&self) -> bool {
        self.handles > 0 && self.writers == 0
    }

    pub fn is_written(&self) -> bool {
        self.writers > 0
    }
}

impl Writer<'_> {
    pub(crate) fn open_file(&mut self, ino: Ino) -> Option<&mut OpenFile> {
        self.state.open.get_mut(&ino)
    }

    pub(crate) fn add_handle(&mut self, ino: Ino, writing: bool) -> &mut OpenFile {
        let file = self.state.open.entry(ino).or_default();
        file.handles += 1;
        file.writers += u32::from(writing);
        file
    }

    pub fn open(&mut self, ino: Ino, how: Open) -> Result<()> {
        let inode = self.view.inode(ino)?;
        if inode.kind == Kind::Folder {
            return if how.writing {
                Err(Errno::ISDIR.into())
            } else {
                Ok(())
            };
        }
        if how.writing {
            // The close that ended the last save may still be on its way.
            self.settle(ino)?;
        }
        let author = self.author().filter(|_| how.writing);
        let file = self.add_handle(ino, how.writing);
        if author.is_some() {
            file.author = author;
        }
        Ok(())
    }

    /// Keeps a file for a while, in case a client that has not come back yet has it open.
    pub fn await_clients(&mut self, ino: Ino) {
        if self
            .open_file(ino)
            .is_none_or(|file| file.awaited_until.is_none())
        {
            self.add_handle(ino, false).awaited_until =
                Some(self.db.env().steady() + AWAIT_CLIENTS_FOR);
        }
    }

    pub fn release(&mut self, ino: Ino, writing: bool) {
        let Some(file) = self.open_file(ino) else {
            return;
        };
        file.handles = file.handles.saturating_sub(1);
        file.writers = file.writers.saturating_sub(writing.into());
        if file.writers > 0 {
            return;
        }
        if let Some(stream) = file.stream.take() {
            self.db.engine.content.end_stream(stream);
        }
        self.settle_soon(ino);
    }

    /// For after a change, which has succeeded whether or not its version can be recorded at once.
    pub(crate) fn settle_soon(&mut self, ino: Ino) {
        if let Err(error) = self.settle(ino) {
            tracing::warn!("cannot record a version yet: {error}");
        }
    }

    /// For after a transaction within a file.
    pub(crate) fn note_unsaved(&mut self, ino: Ino, unsaved: Unsaved, author: Option<Author>) {
        let file = self.state.open.entry(ino).or_default();
        file.author = author;
        if file.unsaved.replace(unsaved).is_none() {
            file.unsaved_since = self.db.env().steady();
        }
    }

    /// For after a change to a file's content. One that is not open is saved at once.
    pub(crate) fn settle_unless_open(&mut self, ino: Ino) {
        if self.open_file(ino).is_some_and(|file| file.handles == 0) {
            self.release(ino, false);
        }
    }

    /// Records the file's pending version under each of its names, and lets go of it if it is
    /// closed. After an error the file stays listed, and a later tick tries again.
    pub fn settle(&mut self, ino: Ino) -> Result<()> {
        let Some(file) = self.open_file(ino) else {
            return Ok(());
        };
        let unsaved = file.unsaved;
        let closed = file.handles == 0;
        let nameless = file.nameless;
        if let Some(Unsaved {
            at,
            time,
            user,
            action,
        }) = unsaved.filter(|_| !nameless)
        {
            let inode = self.transact(user, Scope::Settles(ino), |transaction| {
                transaction.action = action;
                let inode = transaction.inode(ino)?;
                for name in transaction.view.names(ino, &inode) {
                    transaction.add_event(
                        &name?,
                        Event::Saved(Save {
                            at,
                            time,
                            ..transaction.save(ino, &inode)
                        }),
                    );
                }
                transaction.changes.push(Change::Saved(ino));
                Ok(inode)
            })?;
            if let Some(origin) = self.open_file(ino).and_then(|file| file.origin.take()) {
                self.note_act(Deed::Saved(at), (ino, &inode), &inode.home, origin);
            }
            self.heed_name(ino, Kind::File, &inode.home);
        }
        if closed && nameless {
            self.transact(0, Scope::Upkeep, |transaction| {
                transaction.drop_inode(ino, &transaction.inode(ino)?)
            })?;
        }
        match self.open_file(ino) {
            Some(file) if !closed => file.unsaved = None,
            _ => _ = self.state.open.remove(&ino),
        }
        Ok(())
    }

    /// Records every pending version that `wanted` picks.
    fn settle_where(&mut self, wanted: impl Fn(&OpenFile) -> bool) -> Result<()> {
        let is_due =
            |file: &OpenFile| (file.unsaved.is_some() && wanted(file)) || file.handles == 0;
        let due: Vec<Ino> = self
            .state
            .open
            .iter()
            .filter(|(_, file)| is_due(file))
            .map(|(ino, _)| *ino)
            .collect();
        for ino in due {
            self.settle(ino)?;
        }
        Ok(())
    }

    pub(crate) fn settle_overdue(&mut self) -> Result<()> {
        let now = self.db.env().steady();
        for file in self.state.open.values_mut() {
            if file.awaited_until.take_if(|until| now > *until).is_some() {
                file.handles = file.handles.saturating_sub(1);
            }
        }
        self.settle_where(|file| now >= file.unsaved_since + SAVE_AFTER)
    }

    /// Takes up a file that a crash left open, so that settling it does what closing would have
    /// done.
    pub(crate) fn reopen_abandoned(&mut self, ino: Ino, unsaved: Option<Unsaved>) -> Result<()> {
        let branch = self.view.branch();
        let is_live = self.db.catalog().is_live(branch);
        let inode = if is_live {
            self.view.find_inode(ino)?
        } else {
            None
        };
        let nameless = inode.as_ref().is_some_and(|inode| inode.links == 0);
        if inode.is_none() || (unsaved.is_none() && !nameless) {
            self.db
                .commit(|ledger, _| ledger.drop_unfinished(branch, ino));
            return Ok(());
        }
        self.state.open.insert(
            ino,
            OpenFile {
                unsaved,
                nameless,
                ..OpenFile::default()
            },
        );
        if nameless
            && self
                .db
                .read_ledger(|ledger| ledger.sessions.any_is_active())
        {
            self.await_clients(ino);
        }
        Ok(())
    }

    pub fn settle_everything(&mut self) -> Result<()> {
        self.settle_where(|_| true)
    }

    /// Takes an open file from its handles, which fail from then on.
    pub fn revoke(&mut self, ino: Ino) -> Result<()> {
        let Some(file) = self.open_file(ino) else {
            return Ok(());
        };
        file.handles = 0;
        file.writers = 0;
        if let Some(stream) = file.stream.take() {
            self.db.engine.content.end_stream(stream);
        }
        self.settle(ino)
    }
}
