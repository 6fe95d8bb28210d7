//! What only the one writer of a volume can do, and what only a follower of it does.

use annal_env::sync::Mutex;
use annal_rows::{Authority, TrashId};
use std::sync::Arc;

use annal_branch::{Branches, Quiesce};
use annal_engine::Progress;
use annal_fs::Caller;
use annal_history::OpenFiles;
use annal_log::Stretched;
use annal_reclaim::{Collected, Collector};
use annal_rows::{BranchId, Database, Ino, Policy, Result};
use annal_team::Team;

/// It stays one if it is replaced, or loses too many stores. Its changes are then refused.
#[derive(Clone)]
pub struct Writer {
    pub(crate) db: Arc<Database>,
    pub(crate) team: Arc<Team>,
    pub(crate) changing_stores: Arc<Mutex<()>>,
    pub(crate) branches: Arc<Branches>,
    pub(crate) collector: Arc<Collector>,
}

impl Writer {
    /// Finishes what the last writer left half done.
    pub(crate) fn open(db: &Arc<Database>, founder: &Caller) -> Result<(Self, Arc<Team>)> {
        let branches = Branches::open(db.clone(), founder)?;
        let team = Arc::new(Team::new(db.clone(), Some(branches.clone())));
        let collector = Collector::open(branches.clone(), team.clone())?;
        // A full disk must not stop a mount. What could not be stored stays queued.
        let _ = db.sync();
        let writer = Self {
            db: db.clone(),
            team: team.clone(),
            changing_stores: Arc::default(),
            branches,
            collector,
        };
        Ok((writer, team))
    }

    pub(crate) fn open_files(&self) -> Box<dyn OpenFiles> {
        Box::new(FilesOfBranches(self.branches.clone()))
    }

    pub(crate) fn tick(&self) {
        if !self.db.log().is_writable() {
            return;
        }
        if let Err(error) = self.branches.settle_overdue() {
            tracing::warn!("cannot record a version: {error}");
        }
        if let Err(error) = self.collector.tick() {
            self.db.engine.warn_once(error);
        }
        if self.has_expired_trash() {
            let writer = self.clone();
            self.db
                .engine
                .start_collection(move || writer.expire_trash());
        }
    }

    pub(crate) fn prepare_to_close(&self) -> Result<()> {
        if self.db.log().is_writable() {
            self.branches.settle_all()?;
            self.collector.watch_clock()?;
            if let Err(error) = self.look_for_damage() {
                tracing::warn!("the last changes were not judged: {error}");
            }
        }
        Ok(())
    }

    /// For the one server of a volume.
    pub fn set_quiesce(&self, quiesce: Quiesce) {
        self.branches.set_quiesce(quiesce);
    }

    /// For one connection of a client's replica.
    pub fn host_replica(&self) -> annal_replica::Host {
        annal_replica::Host::new(self.branches.clone(), self.team.clone())
    }

    /// For a volume that is one itself, or is new and is to be.
    pub fn as_replica(&self) -> Result<annal_replica::Replica> {
        annal_replica::Replica::open(self.branches.clone())
    }

    /// Returns what has gone in the trash, as do the other ways to shorten history.
    pub fn set_policy(&self, policy: Policy, authority: Authority) -> Result<Option<TrashId>> {
        self.db.set_policy(policy, authority)
    }

    pub fn set_quota(&self, bytes: Option<u64>, authority: Authority) -> Result<Option<TrashId>> {
        self.db.set_quota(bytes, authority)
    }

    pub fn delete_snapshot(&self, name: &str, authority: Authority) -> Result<Option<TrashId>> {
        self.db.delete_snapshot(name, authority)
    }

    pub fn delete_branch(&self, name: &str, authority: Authority) -> Result<Option<TrashId>> {
        self.db.delete_branch(name, authority)
    }

    pub fn leave_job(&self, branch: &str, has_succeeded: bool) -> Result<()> {
        self.db.leave_job(branch, has_succeeded)
    }

    /// For a branch that gets other work than its first job's, which may have been killed.
    pub fn void_ticket(&self, branch: &str) -> Result<()> {
        match self.db.job_of(branch) {
            Some(job) if job.ticket.is_some() => self.db.leave_job(branch, false),
            _ => Ok(()),
        }
    }

    pub fn discard_job(
        &self,
        branch: &str,
        ticket: Option<annal_rows::Ticket>,
    ) -> Result<Option<TrashId>> {
        self.db.discard_job(branch, ticket)
    }

    /// Applies retention and frees space now.
    pub fn collect(&self, progress: Progress) -> Result<Collected> {
        self.look_for_damage()?;
        self.expire_trash()?;
        self.collector.collect(progress)
    }

    /// For a command that does not stay for a tick.
    pub fn collect_if_due(&self) -> Result<()> {
        self.expire_trash()?;
        self.collector.collect_if_due()
    }

    /// Takes the time to be right, whatever it has done.
    pub fn trust_clock(&self) -> Result<()> {
        self.collector.trust_clock()
    }

    /// Returns once the alarm has judged all that has been saved.
    pub fn look_for_damage(&self) -> Result<()> {
        self.collector.watchman.look()
    }

    pub fn clear_alarm(&self, authority: Authority) -> Result<Option<TrashId>> {
        self.collector.watchman.clear(authority)
    }

    /// Removes the slot `old`, adds the slot `new`, or both. Nothing written after this is readable
    /// through `old`.
    pub fn change_slots(&self, old: Option<&str>, new: Option<(&str, &Stretched)>) -> Result<()> {
        Ok(self.db.engine.change_slots(old, new)?)
    }
}

struct FilesOfBranches(Arc<Branches>);

impl OpenFiles for FilesOfBranches {
    fn settle(&self, branch: BranchId, ino: Ino) -> Result<()> {
        // A large transaction has settled every file of its branch, and none has changed since.
        match self.0.get(branch).lock_unless_gated() {
            Some(mut writer) => writer.settle(ino),
            None => Ok(()),
        }
    }

    fn settle_all(&self) -> Result<()> {
        self.0.settle_all()
    }
}

/// It reads the journal that a writer elsewhere adds to.
pub struct Follower {
    pub(crate) db: Arc<Database>,
}

/// How far a follower has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Followed {
    /// Grows whenever anything may have changed.
    pub changes: u64,
    /// Grows with each [`Team::note_upheaval`].
    pub upheavals: u64,
}

impl Follower {
    /// For one whose users, if any, are served only after [`Self::catch_up`]. It then looks less
    /// often by itself.
    pub fn stand_by(&self) {
        self.db.engine.stand_by();
    }

    /// Returns once it has all that was durable when this was called.
    pub fn catch_up(&self) -> Result<Followed> {
        self.db.engine.follow()?;
        Ok(self.db.read_ledger(|ledger| Followed {
            changes: ledger.followed(),
            upheavals: ledger.upheavals(),
        }))
    }
}
