//! The right to change one branch, and running a small transaction with it.

use annal_env::sync::MutexGuard;
use annal_fs::{Caller, Errno, Program, Stale, WriteBehind};
use annal_rows::{
    ActionId, Database, Ino, Publication, Result, Scope, Transaction, Unsaved, View, declined,
};

use crate::Branch;
use crate::actions::Author;
use crate::branches::State;

/// It holds its branch's lock.
pub struct Writer<'a> {
    pub(crate) branch: &'a Branch,
    pub(crate) db: &'a Database,
    pub(crate) view: &'a View,
    pub(crate) state: MutexGuard<'a, State>,
    /// What has changed that the front end would not expect from its call.
    pub(crate) stale: Vec<Stale>,
    /// Set if it makes a change that a client has queued.
    write_behind: Option<WriteBehind>,
    is_acknowledged: bool,
    /// The number of the thread that has called, or 0, and its user.
    pub(crate) process: (u32, u32),
    program: Option<Program>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(branch: &'a Branch, state: MutexGuard<'a, State>) -> Self {
        Self {
            branch,
            db: &branch.db,
            view: &branch.view,
            state,
            stale: Vec::new(),
            write_behind: None,
            is_acknowledged: false,
            process: (0, 0),
            program: None,
        }
    }

    /// Unless it `may_wait`, its reads fail where they need a store, up to its first transaction.
    pub(crate) fn act_for(&mut self, caller: &Caller, may_wait: bool) {
        self.write_behind = caller.write_behind;
        self.program = caller.program.clone();
        self.process = (
            caller.pid,
            caller
                .write_behind
                .map_or(caller.uid, |change| change.author),
        );
        if !may_wait {
            self.view = &self.branch.local_view;
        }
    }

    /// Who has called, unless it is not known with what.
    pub(crate) fn author(&self) -> Option<Author> {
        Some((self.process.1, self.program.clone()?))
    }

    /// What comes from a mapping has no process, and is put down to whoever last opened or wrote the
    /// file.
    fn author_of(&self, user: u32, scope: Scope) -> Option<Author> {
        let of_file = || match scope {
            Scope::Within(ino) => self.state.open.get(&ino)?.author.clone(),
            _ => None,
        };
        let known = || self.author().or_else(of_file);
        scope
            .is_callers()
            .then(|| known().unwrap_or((user, Program::default())))
    }

    /// Runs `change` as a transaction. If it fails or does nothing, nothing has changed.
    pub fn transact<T>(
        &mut self,
        user: u32,
        scope: Scope,
        change: impl FnOnce(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        self.require_nothing_staged()?;
        // A version that is recorded on the way is still that of whoever wrote it.
        let write_behind = self.write_behind.filter(|_| scope.is_callers());
        let user = write_behind.map_or(user, |write_behind| write_behind.author);
        let mut transaction = Transaction::small(self.view, self.db.next_time(), user);
        if let Some(write_behind) = write_behind {
            transaction.shown_time = write_behind.time;
        }
        let author = self.author_of(user, scope);
        let action = author
            .as_ref()
            .map(|author| self.state.actions.next(self.db, author, transaction.time));
        let action_id = action.as_ref().map_or(ActionId::NONE, |action| action.id);
        transaction.action = action_id;
        let result = change(&mut transaction)?;
        if transaction.is_empty() {
            return Ok(result);
        }
        if self.db.tables.any_off() {
            transaction.omit_history(&mut self.state.off_folders)?;
        }
        let moves_folder = transaction.moves_folder;
        let lapses_sessions = scope.is_callers() && self.branch.shared.quiesce.get().is_none();
        let stamp = self.db.publish(
            transaction,
            Publication {
                action: action.as_ref(),
                scope,
                acknowledges: write_behind,
                lapses_sessions,
            },
        )?;

        // It has had an effect, and so can no longer start again.
        self.view = &self.branch.view;
        self.is_acknowledged |= write_behind.is_some();
        if let Some(author) = &author {
            self.state.actions.note(author, stamp);
        }
        if moves_folder {
            self.state.off_folders.clear();
        }
        if let Scope::Within(ino) = scope {
            self.note_unsaved(
                ino,
                Unsaved {
                    at: stamp.seq,
                    time: stamp.time,
                    user,
                    action: action_id,
                },
                author,
            );
        }
        Ok(result)
    }

    pub(crate) fn require_nothing_staged(&self) -> Result<()> {
        match self.view.staged() {
            Some(_) => Err(declined(
                "a large change that failed has not been taken back yet",
                "run `annal status`",
            )),
            None => Ok(()),
        }
    }

    /// A client's change that has needed no transaction still counts as made.
    pub(crate) fn acknowledge(&mut self) {
        if let Some(write_behind) = self.write_behind.filter(|_| !self.is_acknowledged) {
            self.db
                .commit(|ledger, _| ledger.sessions.acknowledge(&write_behind));
        }
    }

    /// A client numbers its own files, from a range that it has been granted.
    pub(crate) fn new_ino(&self) -> Result<Ino> {
        let Some(WriteBehind {
            session,
            node: Some(node),
            ..
        }) = self.write_behind
        else {
            return self.db.new_ino();
        };
        let ino = Ino(node.0);
        let is_granted = self.db.read_ledger(|ledger| {
            ledger
                .sessions
                .all()
                .get(&session)
                .is_some_and(|record| record.may_make(ino))
        });
        if is_granted {
            Ok(ino)
        } else {
            Err(Errno::STALE.into())
        }
    }
}
