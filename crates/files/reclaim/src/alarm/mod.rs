//! Noticing that a program ruins files.
//!
//! The alarm stops no program and refuses no write. It keeps the moment before, and pauses
//! thinning, so a false one costs only space.

mod content;
mod decoys;
mod pairs;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use annal_branch::{Act, Branch, Branches, Deed};
use annal_env::WallNanos;
use annal_env::sync::Mutex;
use annal_fs::Errno;
use annal_rows::path::is_temporary;
use annal_rows::{
    Alarm, Authority, BranchId, Database, Discarded, Error, Ino, Name, Reason, Result, Ruin,
    SECOND, Seq, Snapshot, TrashId, unless,
};
use annal_team::{AuditResult, Team};

use crate::collect::is_passed_over;
use content::{Content, is_ruined};
use pairs::{Pair, Recent};

/// How many ruined files raise it.
const STRIKES: usize = 12;
/// Damage with pauses shorter than this is one attack. A pair that only a size ties counts for
/// this long.
const BURST_NANOS: WallNanos = 600 * SECOND;
/// A database replaces its journal at each commit, and is not read that often.
const LOOKS_PER_NAME: u8 = 4;
const MEMORY_PER_ACT: usize = 32 << 10;
const LEAST_ACTS: usize = 256;

/// Judges what programs do to the files of a volume that is open for writing.
pub struct Watchman {
    db: Arc<Database>,
    branches: Arc<Branches>,
    team: Arc<Team>,
    /// Held for the whole of a look.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    recent: BTreeMap<BranchId, Recent>,
    /// The newest moment at the start of the last look.
    seen: Seq,
}

/// What an alarm is raised for.
struct Cause {
    branch: BranchId,
    before: Seq,
    program: Option<String>,
    user: u32,
    is_decoy: bool,
}

impl Watchman {
    pub(crate) fn new(branches: Arc<Branches>, team: Arc<Team>) -> Self {
        let db = branches.db.clone();
        let state = State {
            seen: db.newest(),
            ..State::default()
        };
        Self {
            db,
            branches,
            team,
            state: Mutex::new(state),
        }
    }

    pub(crate) fn has_news(&self) -> bool {
        // A file's last act can join the moment that was seen.
        self.state
            .try_lock()
            .is_some_and(|state| self.branches.has_new_acts() || state.seen != self.db.newest())
    }

    /// Judges all that has been done so far.
    pub fn look(&self) -> Result<()> {
        let mut state = self.state.lock();
        if !self.db.log().is_writable() {
            return Ok(());
        }
        let last_seen = std::mem::replace(&mut state.seen, self.db.newest());
        let limit =
            LEAST_ACTS.max(self.db.memory_bytes / MEMORY_PER_ACT / state.recent.len().max(1));
        for branch in self.branches.in_use() {
            // A draft has no acts, and its lock may be held while a store is waited for.
            if self.db.catalog().is_draft(branch.id()) {
                continue;
            }
            let mut looks = HashMap::new();
            // A job is there to be let loose, and must not stop the volume's thinning.
            let is_a_job = self
                .db
                .catalog()
                .branches
                .get(&branch.id())
                .is_some_and(|own| own.job.as_ref().is_some_and(|job| job.ticket.is_some()));
            // Nobody could clear the alarm of a replica, or see it.
            let is_judged = !is_a_job && self.db.catalog().replication.origin.is_none();
            for act in branch.take_acts().into_iter().filter(|_| is_judged) {
                let recent = state.recent.entry(branch.id()).or_default();
                let time = act.time;
                let pair = recent.add(act);
                recent.drop_old(time, limit);
                if let Some(pair) = pair {
                    let count = looks.entry(pair.old.name.clone()).or_insert(0);
                    if *count < LOOKS_PER_NAME {
                        *count += 1;
                        self.judge(&branch, &pair)?;
                    }
                }
            }
        }
        self.check_decoys(&state.recent, last_seen)?;
        let now = self.db.env().wall();
        state.recent.retain(|_, recent| {
            recent.drop_old(now, limit);
            !recent.is_empty()
        });
        Ok(())
    }

    fn judge(&self, branch: &Branch, pair: &Pair) -> Result<()> {
        match self.record_if_ruined(branch, pair) {
            Ok(true) => self.count_strikes(),
            // What is gone, or cannot be read, must not keep the rest from being judged.
            Ok(false) | Err(Error::Refused(_) | Error::Storage(annal_log::Error::Damaged(_))) => {
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    fn record_if_ruined(
        &self,
        branch: &Branch,
        Pair {
            old,
            new,
            is_by_name,
        }: &Pair,
    ) -> Result<bool> {
        let db = &*self.db;
        let (Deed::Saved(moment) | Deed::Renamed(moment, _)) = new.what else {
            unreachable!("the new one of a pair has arrived");
        };
        if new.size < content::LEAST_BYTES || is_temporary(&old.name.name) {
            return Ok(false);
        }
        let before = branch.view.at(old.before);
        let after = branch.view.at(moment);
        let _held = [db.hold(&before)?, db.hold(&after)?];
        let content = |view, act: &Act| Content {
            view,
            ino: act.ino,
            size: act.size,
        };
        if !is_ruined(db, &content(&before, old), &content(&after, new))?
            || is_passed_over(&before, old.name.folder)?
        {
            return Ok(false);
        }
        // A build makes a file again, and a clean-up deletes what was made of it too.
        let is_undone = |present: &annal_rows::View| {
            Ok(present.entry(old.name.folder, &old.name.name)?.is_some()
                || present.linked_inode(new.ino)?.is_none())
        };
        if old.name != new.name && old.ino != new.ino && db.read(&branch.view, is_undone)? {
            return Ok(false);
        }
        let tag = db.tables.name_tag(&old.name) ^ u64::from(branch.id());
        if db
            .tables
            .ruin(tag)?
            .is_some_and(|known| self.counts(&known))
        {
            return Ok(false);
        }
        let first = if new.before < old.before { new } else { old };
        let ruin = Ruin {
            last_good: db.keep_save(&before, (old.ino, &old.name), new.time, Reason::LastGood)?,
            written: old.written,
            before: first.before,
            before_program: first.actor.began.min(first.before),
            time: new.time,
            program: new.actor.program.as_deref().map(Into::into),
            user: new.actor.user,
            is_sure: *is_by_name,
        };
        db.set_ruin(tag, Some(&ruin));
        db.pace(true)?;
        Ok(true)
    }

    /// Whether it belongs to the alarm that is up, or counts towards the next.
    fn counts(&self, ruin: &Ruin) -> bool {
        let catalog = self.db.catalog();
        let span = if ruin.is_sure {
            Reason::LAST_GOOD_NANOS
        } else {
            BURST_NANOS
        };
        let is_recent = self.db.env().wall().saturating_sub(ruin.time) < span;
        ruin.last_good.moment >= catalog.protection.alarm_cleared
            && (is_recent || catalog.protection.alarm.is_some())
    }

    fn count_strikes(&self) -> Result<()> {
        let catalog = self.db.catalog();
        let is_raised = catalog.protection.alarm.is_some();
        let listed_since = catalog.pausing_alarm().map(|alarm| alarm.since);
        drop(catalog);
        if is_raised {
            return Ok(());
        }
        let mut strikes = Vec::new();
        for row in self.db.tables.ruins() {
            let (tag, ruin) = row?;
            if self.counts(&ruin) {
                strikes.push(ruin);
            } else if listed_since.is_none_or(|since| ruin.last_good.moment < since) {
                self.db.set_ruin(tag, None);
                self.db.pace(true)?;
            }
        }
        if strikes.len() < STRIKES {
            return Ok(());
        }
        strikes.sort_by_key(|ruin| ruin.before);
        let is_one_attack = |a: &Ruin, b: &Ruin| {
            b.time - a.time < BURST_NANOS && a.last_good.branch == b.last_good.branch
        };
        let burst = strikes
            .chunk_by(is_one_attack)
            .next_back()
            .expect("there are some");
        // The program may have done other harm first, unless it also wrote what it has ruined.
        let first = &burst[0];
        let has_only_harmed = burst
            .iter()
            .all(|ruin| ruin.written <= first.before_program);
        let last = &burst[burst.len() - 1];
        self.raise(Cause {
            branch: first.last_good.branch,
            before: if has_only_harmed {
                first.before_program
            } else {
                first.before
            },
            program: last.program.clone(),
            user: last.user,
            is_decoy: false,
        })
    }

    fn raise(&self, cause: Cause) -> Result<()> {
        let db = &*self.db;
        let view = db.present_of(cause.branch);
        let time = db.env().wall();
        let raised = db.edit_catalog(|catalog| {
            let Some(seq) = catalog
                .last_kept(&view, cause.before)
                .or_else(|| catalog.first_kept(&view, cause.before))
            else {
                return Ok(None);
            };
            let plain = Snapshot::name_for("alarm", time);
            let numbered = (2..).map(|number| format!("{plain}-{number}"));
            let mut names = [plain.clone()].into_iter().chain(numbered);
            let name = names
                .find(|name| catalog.require_free(name).is_ok())
                .expect("they are endless");
            let branch = view.at(seq).top().branch;
            catalog.set_snapshot(
                name.clone(),
                Some(Snapshot {
                    branch,
                    seq,
                    time,
                    is_whole: false,
                }),
            );
            let since = catalog.protection.alarm_cleared;
            let alarm = Alarm {
                time,
                program: cause.program,
                user: cause.user,
                snapshot: name.clone(),
                is_for_decoy: cause.is_decoy,
                since,
            };
            catalog.change_protection(|protection| protection.alarm = Some(alarm));
            Ok(Some(name))
        })?;
        if let Some(snapshot) = raised {
            tracing::warn!("the alarm has been raised; see `annal alarm`");
            self.team
                .note_command(AuditResult::Ok, cause.user, ("alarm", &snapshot), None);
        }
        Ok(())
    }

    /// Without the passphrase, thinning stays paused while the alarm is in the trash.
    pub fn clear(&self, authority: Authority) -> Result<Option<TrashId>> {
        self.look()?;
        let _no_look = self.state.lock();
        let newest = self.db.close_moment();
        let expires = self.db.in_a_week();
        let trashed = self.db.edit_catalog(|catalog| {
            let mut trashed = None;
            match (catalog.protection.alarm.clone(), authority) {
                (Some(alarm), Authority::Account) => {
                    catalog.require_room_in_trash()?;
                    trashed = Some(catalog.put_in_trash(Discarded::Alarm(alarm), expires));
                }
                // Otherwise a script could start the count again after each file.
                (None, Authority::Account) => return Ok(None),
                (_, Authority::Passphrase) => {
                    _ = catalog.take_from_trash_if(|what| matches!(what, Discarded::Alarm(_)))
                }
            }
            catalog.change_protection(|protection| {
                protection.alarm = None;
                protection.alarm_cleared = newest;
            });
            Ok(trashed)
        })?;
        self.db.sync()?;
        Ok(trashed)
    }

    /// Drops what is remembered of files that have been erased.
    pub(crate) fn forget(
        &self,
        inodes: &BTreeSet<Ino>,
        is_erased: impl Fn(&Name) -> bool,
    ) -> Result<()> {
        let mut state = self.state.lock();
        state.recent.clear();
        for row in self.db.tables.ruins() {
            let (tag, ruin) = row?;
            if inodes.contains(&ruin.last_good.ino) {
                self.db.set_ruin(tag, None);
                self.db.pace(true)?;
            }
        }
        let decoys = self.db.catalog().protection.decoys.clone();
        for decoy in decoys.iter().filter(|decoy| is_erased(&decoy.name)) {
            if self.content_at(decoy.branch, &decoy.name)?.is_none() {
                self.drop_decoys(|other| other == decoy)?;
            }
        }
        Ok(())
    }
}

/// A file that the alarm is about.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct RuinedFile {
    /// From the volume's root, as it was then.
    pub path: Vec<u8>,
    /// Unless it is the first.
    pub branch: Option<String>,
    /// The number of its last good version.
    pub version: u64,
    pub time: WallNanos,
    pub program: Option<String>,
}

/// Offers each file that the alarm which is up is about, until `accept` wants no more.
pub fn ruined_files(db: &Database, accept: &mut dyn FnMut(RuinedFile) -> bool) -> Result<()> {
    let Some(since) = db
        .catalog()
        .protection
        .alarm
        .as_ref()
        .map(|alarm| alarm.since)
    else {
        return Ok(());
    };
    for row in db.tables.ruins() {
        let (_, ruin) = row?;
        let at = ruin.last_good;
        let present = db.present_of(at.branch);
        let then = present.with_only(at.ino, at.moment);
        let Some(_held) = unless(Errno::STALE, db.hold(&then))?.filter(|_| at.moment >= since)
        else {
            continue;
        };
        let path = then.path_of(at.ino)?;
        let lineage = annal_history::Lineages::lineage(&present.at(db.end_of(&present)), &path)?;
        let Some(version) = lineage
            .versions
            .iter()
            .rfind(|version| (version.save.ino, version.save.written) == (at.ino, ruin.written))
        else {
            continue;
        };
        let branch = db
            .catalog()
            .name_of(at.branch)
            .filter(|_| at.branch != annal_rows::MAIN);
        if !accept(RuinedFile {
            path,
            branch,
            version: version.number,
            time: ruin.time,
            program: ruin.program,
        }) {
            break;
        }
    }
    Ok(())
}
