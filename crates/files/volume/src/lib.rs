//! An open volume: the facade that front ends, servers and commands use.
//!
//! It only joins the crates below it. [`Files`] is one branch as a file system. What needs the
//! right to write is on [`Writer`], and what only a reader of another process's writes does is on
//! [`Follower`]. One type for both was rejected: each method had to remember to ask which it was.

mod files;
mod outlook;
mod readahead;
mod roles;
mod serving;
mod stores;
mod trace;
mod trash;

use std::sync::Arc;

use annal_fs::Caller;
use annal_history::{History, OpenFiles};
use annal_log::{Log, Recovered};
use annal_rows::Database;

pub use annal_branch::Quiesce;
pub use annal_engine::{Health, Resources, Status, StoreChange};
pub use annal_history::{
    ActionInfo, ActionQuery, BlamedLine, ChangeKind, DiffOrder, Difference, Feed, FilesOptions,
    FolderChange, MAX_TEXT_BYTES, Namespace, Note, Notes, Patch, Piece, Span, Text, TextInfo,
    Verdict, VersionInfo, parse_instant,
};
pub use annal_reclaim::{
    Collected, Damage, Forecast, Forgotten, Holder, Remnant, Report, RuinedFile, Sample, Space,
    SpaceUse,
};
pub use annal_replica::ConflictInfo;
pub use annal_rows::{
    ActionId, Alarm, Attribution, Authority, BranchId, BranchInfo, Error, Ino, Policy, Result,
    SessionRecord, SnapshotInfo, Ticket, TrashId, parse_size, parse_span,
};
pub use annal_team::{
    AuditEntry, AuditResult, AuditSubject, Explanation, GroupInfo, Principal, RuleInfo, ShareInfo,
    ShareOrder, Team, TeamChange, UserInfo,
};
pub use annal_tools::{
    Excludes, Exported, FileData, Finding, JobOrder, JobStart, Outcome, Prefer, ReviewOrder,
    Selection, Undone,
};
pub use files::{Files, Forgetting};
pub use outlook::{DecoyInfo, Outlook};
pub use roles::{Followed, Follower, Writer};
pub use serving::{Description, Inspector};
pub use trace::{Operation, Tap};
pub use trash::{TrashInfo, TrashKind};

/// Call [`Self::tick`] every second, and [`Self::close`] at the end.
pub struct Volume {
    db: Arc<Database>,
    history: Arc<History>,
    team: Arc<Team>,
    role: Role,
    taps: trace::Taps,
}

enum Role {
    Writer(Writer),
    Follower(Follower),
}

impl Volume {
    /// Replays the journal. A volume that is new gets a root folder that belongs to `founder`.
    pub fn open(
        (log, recovered): (Arc<Log>, Recovered),
        resources: Resources,
        founder: &Caller,
    ) -> Result<Arc<Self>> {
        let db = Database::open(log, recovered, resources)?;
        if db.log().is_follower() {
            let team = Arc::new(Team::new(db.clone(), None));
            let role = Role::Follower(Follower { db: db.clone() });
            return Ok(Self::assemble(db, team, role, None));
        }
        let (writer, team) = Writer::open(&db, founder)?;
        let open_files = writer.open_files();
        Ok(Self::assemble(
            db,
            team,
            Role::Writer(writer),
            Some(open_files),
        ))
    }

    fn assemble(
        db: Arc<Database>,
        team: Arc<Team>,
        role: Role,
        open_files: Option<Box<dyn OpenFiles>>,
    ) -> Arc<Self> {
        let history = History::new(db.clone(), open_files);
        Arc::new(Self {
            db,
            history,
            team,
            role,
            taps: trace::Taps::default(),
        })
    }

    /// Fails in a follower, with the reason why it is one.
    pub fn writer(&self) -> Result<&Writer> {
        match &self.role {
            Role::Writer(writer) => Ok(writer),
            Role::Follower(_) => Err(self
                .log()
                .require_writable()
                .expect_err("a follower is never writable")
                .into()),
        }
    }

    pub fn follower(&self) -> Option<&Follower> {
        match &self.role {
            Role::Writer(_) => None,
            Role::Follower(follower) => Some(follower),
        }
    }

    fn branches_in_use(&self) -> Option<&annal_branch::Branches> {
        match &self.role {
            Role::Writer(writer) => Some(&writer.branches),
            Role::Follower(_) => None,
        }
    }

    pub fn team(&self) -> &Team {
        &self.team
    }

    pub fn log(&self) -> &Arc<Log> {
        self.db.log()
    }

    pub fn memory_bytes(&self) -> usize {
        self.db.memory_bytes
    }

    /// What can still be written, as last measured.
    pub fn free_bytes(&self) -> u64 {
        self.db.engine.free_bytes()
    }

    /// Whether it is cheap to read rows that may not be wanted.
    pub fn has_rows_at_hand(&self) -> bool {
        self.db.engine.has_rows_at_hand()
    }

    /// Never waits for a store.
    pub fn status(&self) -> Status {
        Status {
            retention_paused: annal_reclaim::retention_pause(&self.db),
            ..self.db.engine.status()
        }
    }

    pub fn policy(&self) -> Policy {
        self.db.policy()
    }

    /// Of all of it.
    pub fn space_use(&self) -> Result<SpaceUse> {
        annal_reclaim::space_use(&self.db, &self.db.present_of(annal_rows::MAIN), b"")
    }

    /// What the budget comes to, before redundancy.
    pub fn budget_bytes(&self) -> Option<u64> {
        self.db.budget_bytes(&self.db.catalog())
    }

    /// The limit on stored bytes.
    pub fn quota(&self) -> Option<u64> {
        self.db.quota()
    }

    /// Oldest first.
    pub fn snapshots(&self) -> Vec<SnapshotInfo> {
        self.db.snapshots()
    }

    /// Oldest first.
    pub fn branches(&self) -> Result<Vec<BranchInfo>> {
        self.db.branches()
    }

    /// Who may merge and delete a branch without being an admin: whoever's job made it, or whoever's
    /// unsent changes it has.
    pub fn owner_of_branch(&self, name: &str) -> Option<u32> {
        let of_job = self.db.job_of(name).and_then(|job| job.owner);
        of_job.or_else(|| self.team.unsent_owner(name))
    }

    /// What replicas and the volume have both changed, as far as the caller may read it.
    pub fn conflicts(&self, caller: &Caller) -> Result<Vec<ConflictInfo>> {
        annal_replica::standing_conflicts(&self.db, caller)
    }

    /// Reads and verifies everything. `progress` gets the bytes read and the bytes in all, and
    /// returns whether to go on.
    pub fn check(
        &self,
        repair: bool,
        progress: &mut dyn FnMut(u64, u64) -> bool,
    ) -> Result<Report> {
        self.check_sample(repair, Sample::ALL, progress)
    }

    pub fn check_sample(
        &self,
        repair: bool,
        sample: Sample,
        progress: &mut dyn FnMut(u64, u64) -> bool,
    ) -> Result<Report> {
        annal_reclaim::check(&self.history, repair, sample, progress)
    }

    /// About what [`Writer::collect`] would free now, or after a policy was set with the
    /// passphrase.
    pub fn forecast(&self, policy: Option<Policy>) -> Result<Forecast> {
        annal_reclaim::forecast(&self.db, policy)
    }

    /// Returns once every change so far is in the stores.
    pub fn sync(&self) -> Result<()> {
        self.db.sync()
    }

    /// Starts a flush if nothing has changed since the last call.
    pub fn flush_if_quiet(&self) {
        self.db.engine.flush_if_quiet();
    }

    /// Does what is due: versions of files that stay open, a collection, a flush, a checkpoint,
    /// compactions.
    pub fn tick(&self) {
        self.history.tick();
        if let Role::Writer(writer) = &self.role {
            writer.tick();
        }
        self.db.engine.tick();
    }

    /// Stores everything and gives up the volume. After an error it is still open, and this can be
    /// tried again.
    pub fn close(&self) -> Result<()> {
        if let Role::Writer(writer) = &self.role {
            writer.prepare_to_close()?;
        }
        Ok(self.db.engine.close()?)
    }

    /// Stops all work at once, for another server to go on. What has not been synced is lost, as in
    /// a crash.
    pub fn abandon(&self) {
        self.db.engine.abandon();
    }
}
