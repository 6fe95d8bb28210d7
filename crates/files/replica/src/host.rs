//! The server's end of one connection of a replica.

use std::collections::BTreeSet;
use std::sync::Arc;

use annal_branch::Branches;
use annal_engine::Need;
use annal_env::WallNanos;
use annal_fs::{Errno, Guest, Kind, Program};
use annal_rows::acl::{READ, SEARCH};
use annal_rows::{
    BASE_KEPT_DAYS, Base, BranchState, CatalogEdit, DAY, Database, Error, Extract, Ino, MAIN,
    OpenAction, ROOT, ReplicaId, ReplicaRecord, Result, Seq, Stamp, declined, path, unless,
};
use annal_team::{AuditResult, Principal, Team};
use annal_tools::Reconnection;

use crate::differ::Differ;
use crate::messages::{Batches, Edit, Pull, Reply, Request};
use crate::sight::Sight;
use crate::steps::moments;
use crate::upload::Upload;

const REPLICAS_PER_USER: usize = 32;
pub const MAX_ROOTS: usize = 1000;
pub const NUMBERS_GRANTED: u64 = 1 << 22;
/// A base this many transactions old is moved to the present, so that comparing with it stays cheap.
const REBASE_AFTER: u64 = 2000;
const MAX_COUNTED: usize = 1 << 16;

/// As in an extract.
type Groups = Option<Vec<(u32, u32)>>;

/// Returns whether anyone is still listening.
type Replies<'a> = &'a mut dyn FnMut(Reply) -> bool;

pub struct Host {
    branches: Arc<Branches>,
    team: Arc<Team>,
    /// The replica, and the number of this connection.
    begun: Option<(ReplicaId, u64)>,
    /// What the replica was told of its base.
    has_content: bool,
    upload: Option<Upload>,
    /// The last offer.
    staged: Option<(Base, Extract)>,
    /// That of the last step, and the replica's number for it.
    action: Option<(u64, OpenAction)>,
    /// The replica has been told of the changes up to this moment, as this user, and of this many
    /// forgettings.
    told: Option<(Seq, Groups, u64)>,
    /// What has had a conflict since the last pull. Each step may meet it again.
    counted: BTreeSet<Ino>,
    has_refused: bool,
}

/// Inode numbers are granted no more often, or one user could use them up.
fn is_long_ago(granted: WallNanos, now: WallNanos) -> bool {
    now.abs_diff(granted) > DAY as u64 / 24
}

fn rolled_back() -> Error {
    declined(
        "the server's volume is older than this machine has known it, as after a restore from a copy",
        "bring the newer volume back",
    )
}

fn groups_of(principal: &Principal) -> Groups {
    principal
        .caller
        .guest
        .as_ref()
        .map(|guest| guest.groups.clone())
}

impl Host {
    pub fn new(branches: Arc<Branches>, team: Arc<Team>) -> Self {
        Self {
            branches,
            team,
            begun: None,
            has_content: false,
            upload: None,
            staged: None,
            action: None,
            told: None,
            counted: BTreeSet::new(),
            has_refused: false,
        }
    }

    fn db(&self) -> &Arc<Database> {
        &self.branches.db
    }

    /// Whether a pull might find something. It says so once for each pull.
    pub fn has_news(&mut self, principal: &Principal) -> bool {
        let Some((told, groups, forgettings)) = self.told.take() else {
            return false;
        };
        let db = self.db();
        let newest = if db.newest() == told {
            told
        } else {
            db.end_of(&db.present_of(MAIN))
        };
        let has_news = groups != groups_of(principal)
            || self.forgettings() != Some(forgettings)
            || (newest > told && moments(db, told, newest).next().is_some());
        self.told = (!has_news).then_some((newest, groups, forgettings));
        has_news
    }

    fn forgettings(&self) -> Option<u64> {
        let (id, _) = self.begun?;
        let catalog = self.db().catalog();
        Some(catalog.replication.replicas.get(&id)?.forgettings)
    }

    pub fn hear(&mut self, principal: &Principal, request: Request, replies: Replies) {
        if self.has_refused {
            return;
        }
        let reply = match self.answer(principal, request, replies) {
            Ok(None) => return,
            Ok(Some(reply)) => reply,
            Err(error) => {
                self.has_refused = true;
                self.upload = None;
                if matches!(error, Error::Refused(Errno::ACCESS | Errno::PERM)) {
                    self.team.note_refusal(principal.author, "sync", None);
                }
                explain(error)
            }
        };
        replies(reply);
    }

    fn answer(
        &mut self,
        principal: &Principal,
        request: Request,
        replies: Replies,
    ) -> Result<Option<Reply>> {
        if !principal.is_user {
            return Err(declined(
                "only a user of the volume may pin a folder",
                "a token is not enough; ask an admin to add you",
            ));
        }
        Ok(Some(match request {
            Request::Ping => return Ok(None),
            Request::Begin {
                id,
                sent,
                taken,
                wants_numbers,
            } => self.begin(principal, id, (sent, taken), wants_numbers)?,
            Request::Edits(edits) => return self.edit(principal, edits).map(|()| None),
            Request::Step {
                from,
                to,
                time,
                program,
            } => self.step(principal, from, (to, time), program)?,
            Request::Pull(pull) => self.pull(principal, pull, replies)?,
            Request::Find(path) => Reply::Found(self.find(principal, &path)?),
            Request::End => {
                self.change_record(|catalog, id| {
                    catalog.change_replica(id, |record| {
                        record.base = None;
                        record.offer = None;
                    });
                    catalog.note_garbage();
                })?;
                self.db().sync()?;
                Reply::Ended
            }
        }))
    }

    /// Fails if a later connection has taken over.
    fn record_in(&self, catalog: &annal_rows::Catalog) -> Result<(ReplicaId, ReplicaRecord)> {
        let (id, connection) = self.begun.ok_or(Errno::INVAL)?;
        let record = catalog.replication.replicas.get(&id);
        let record = record.filter(|record| record.connection == connection);
        Ok((id, record.ok_or(Errno::AGAIN)?.clone()))
    }

    fn record(&self) -> Result<(ReplicaId, ReplicaRecord)> {
        self.record_in(&self.db().catalog())
    }

    fn change_record(&self, change: impl FnOnce(&mut CatalogEdit, ReplicaId)) -> Result<()> {
        self.db().edit_catalog(|catalog| {
            let (id, _) = self.record_in(catalog)?;
            change(catalog, id);
            Ok(())
        })
    }

    fn begin(
        &mut self,
        principal: &Principal,
        id: ReplicaId,
        (sent, taken): (Seq, Option<u64>),
        wants_numbers: bool,
    ) -> Result<Reply> {
        let db = self.db().clone();
        self.upload = None;
        self.staged = None;
        // A step of an earlier connection that is being merged would otherwise land after this.
        let _no_merge = self.branches.exclude_merges([MAIN; 2]);
        let now = db.latest_likely_time();
        let record = db.edit_catalog(|catalog| {
            let mut record = match catalog.replication.replicas.get(&id) {
                Some(record) if record.owner == principal.author => record.clone(),
                Some(_) => {
                    return Err(declined(
                        "these pinned folders were another user's",
                        "ask an admin to give your key its old user",
                    ));
                }
                None if sent > Seq::ZERO => return Err(rolled_back()),
                None => {
                    make_room(catalog, principal.author, now)?;
                    ReplicaRecord {
                        owner: principal.author,
                        ..ReplicaRecord::default()
                    }
                }
            };
            if record.step < sent {
                let offer = record
                    .offer
                    .take()
                    .filter(|(number, _)| Some(*number) == taken);
                let has_expired =
                    record.base.is_none() && record.step > Seq::ZERO && taken.is_some();
                if offer.is_none() && !has_expired {
                    return Err(rolled_back());
                }
                record.base = offer.map(|(_, extract)| extract);
                record.step = sent;
                record.step_time = None;
                record.diverted.clear();
                catalog.note_garbage();
            }
            record.offer = None;
            record.connection += 1;
            record.seen = now;
            if wants_numbers && (record.numbers.is_empty() || is_long_ago(record.granted, now)) {
                record.numbers.push(db.new_inos(NUMBERS_GRANTED)?);
                record.granted = now;
            }
            record
                .numbers
                .drain(..record.numbers.len().saturating_sub(16));
            catalog.set_replica(id, Some(record.clone()));
            Ok(record)
        })?;
        // The replica forgets its offer and its old numbers, and takes each step for stored.
        db.sync()?;
        let numbers = record.numbers.last().cloned().filter(|_| wants_numbers);
        self.begun = Some((id, record.connection));
        self.has_content = record.base.is_some_and(|base| !base.has_gaps);
        Ok(Reply::Ready {
            step: record.step,
            time: record.step_time,
            has_content: self.has_content,
            conflicts: record.conflicts,
            numbers,
        })
    }

    fn edit(&mut self, principal: &Principal, edits: Vec<Edit>) -> Result<()> {
        if self.upload.is_none() {
            let (_, record) = self.record()?;
            let base = record.base.ok_or_else(|| {
                declined(
                    format!("this machine was away for more than {BASE_KEPT_DAYS} days, and the server no longer has what its changes started from"),
                    "",
                )
            })?;
            let mut base = self.db().hold_base(base.pin)?;
            base.view = base.view.with_wholeness(true);
            let room = self.team.quota_of(principal.caller.uid);
            let room = room.map_or(u64::MAX, |quota| {
                quota.saturating_add(Team::MAX_UNSENT_BYTES)
            });
            self.upload = Some(Upload::new(&self.branches, base, record.numbers, room)?);
        }
        let upload = self.upload.as_mut().expect("it was made");
        edits
            .into_iter()
            .try_for_each(|edit| upload.apply(&principal.caller, edit))
    }

    fn step(
        &mut self,
        principal: &Principal,
        from: Seq,
        (to, time): (Seq, WallNanos),
        program: Program,
    ) -> Result<Reply> {
        let db = self.db().clone();
        let branches = self.branches.clone();
        let caller = &principal.caller;
        let mut upload = self.upload.take();
        if let Some(upload) = &mut upload {
            upload.finish(caller)?;
        }
        let _no_forgetting = db.erasing.read();
        let _one_at_a_time = branches.exclude_merges([MAIN; 2]);
        let (id, record) = self.record()?;
        if record.step != from || to <= from {
            return Err(Errno::AGAIN.into());
        }
        let Some(upload) = upload else {
            self.change_record(|catalog, id| {
                catalog.change_replica(id, |record| {
                    record.step = to;
                    record.step_time = Some(time);
                })
            })?;
            db.sync()?;
            return Ok(Reply::Stored {
                step: to,
                conflicts: record.conflicts,
            });
        };
        let base = record
            .base
            .filter(|base| base.has_gaps != self.has_content && base.pin == upload.base.pin);
        let base = base.ok_or(Errno::AGAIN)?;
        let (theirs, _held) = db.freeze(&upload.branch.view)?;
        let reconnection = Reconnection {
            db: &db,
            team: &self.team,
            caller,
            user_name: &principal.name,
            base: &upload.base.view,
            theirs: &theirs,
            diverted: &record.diverted,
        };
        let main = branches.get(MAIN);
        let (ours, ours_held) = db.freeze(&main.view)?;
        reconnection.charge(ours)?;
        drop(ours_held);
        let action = match self.action.take() {
            Some((group, action)) if group == program.group => action,
            _ => db.begin_action(principal.author, program.in_session(0).name),
        };
        let pin = (theirs.branch(), theirs.until());
        let seen = db.latest_likely_time();
        let counted = &mut self.counted;
        if counted.len() > MAX_COUNTED {
            counted.clear();
        }
        let (conflicts, _) = main.large_transaction(principal.author, Need::Rows, |editor| {
            editor.continue_action(action.clone());
            let merged = reconnection.run(editor)?;
            // A copy that is made again has another number.
            for (name, copy) in &merged.diverted {
                if let (Some((copy, _)), Some(Some(_))) = (copy, record.diverted.get(name)) {
                    counted.insert(*copy);
                }
            }
            let conflicts = merged.conflicts.iter();
            let count = conflicts
                .filter(|conflict| counted.insert(conflict.ino))
                .count() as u64;
            editor.finish = Some(Box::new(move |catalog, _| {
                catalog.change_branch(pin.0, |branch| {
                    branch.state = BranchState::Base { newest: pin.1 }
                });
                catalog.change_replica(id, |record| {
                    record.step = to;
                    record.step_time = Some(time);
                    record.base = Some(Extract { pin, ..base });
                    record.diverted = merged.diverted;
                    record.conflicts += count;
                    record.seen = seen;
                });
                catalog.add_conflicts(merged.conflicts);
            }));
            Ok(count)
        })?;
        let first = db.action(action.id)?.map(|action| Stamp {
            seq: action.first,
            time: action.began,
        });
        self.action = Some((program.group, OpenAction { first, ..action }));
        if conflicts > 0 {
            self.team.note_command(
                AuditResult::Ok,
                principal.author,
                ("sync", "with conflicts"),
                None,
            );
        }
        Ok(Reply::Stored {
            step: to,
            conflicts: record.conflicts + conflicts,
        })
    }

    fn pull(&mut self, principal: &Principal, pull: Pull, replies: Replies) -> Result<Reply> {
        let db = self.db().clone();
        if self.upload.is_some() || pull.roots.len() > MAX_ROOTS {
            return Err(Errno::INVAL.into());
        }
        let _no_forgetting = db.erasing.read();
        let (_, record) = self.record()?;
        self.counted.clear();
        let (present, _held) = db.freeze(&db.present_of(MAIN))?;
        let new = Extract {
            pin: (MAIN, present.until()),
            roots: pull.roots,
            groups: groups_of(principal),
            has_gaps: false,
        };
        let forgettings = record.forgettings;
        self.told = Some((present.until(), new.groups.clone(), forgettings));
        let known = record.base.filter(|base| !base.has_gaps && !pull.is_afresh);
        let is_afresh = known.is_none();
        let old = known.unwrap_or(Extract {
            roots: BTreeSet::new(),
            ..new.clone()
        });
        let base = db.hold_base(old.pin)?;
        let is_staged = |(_, own): &(Base, Extract)| {
            pull.has_staged && record.offer.as_ref().is_some_and(|(_, offer)| offer == own)
        };
        let staged = self.staged.take().filter(is_staged);

        let guest = |extract: &Extract| {
            let own = db.catalog().roster.guest(Some(principal.author));
            extract.groups.clone().map(|groups| Guest {
                groups,
                ignores_rules: false,
                ..own
            })
        };
        let guests = [
            guest(&old),
            guest(&new),
            staged.as_ref().and_then(|(_, extract)| guest(extract)),
        ];
        let old_view = base.view.with_wholeness(true);
        let mut batches = Batches::new(|edits| {
            replies(Reply::Edits(edits))
                .then_some(())
                .ok_or(Error::Stopped)
        });
        let mut emit = |edit| batches.add(edit);
        let mut differ = Differ::new(
            &db,
            Sight::of_server(&old_view, &old.roots, guests[0].as_ref())?,
            Sight::of_server(&present, &new.roots, guests[1].as_ref())?,
            &mut emit,
        );
        if let Some((base, extract)) = &staged {
            differ.staged = Some(Sight::of_server(
                &base.view,
                &extract.roots,
                guests[2].as_ref(),
            )?);
        }
        differ.run(is_afresh)?;
        let seen = db.latest_likely_time();
        if !batches.finish()? && old.roots == new.roots {
            let fork = old_view.layers.last().expect("there is a first").until;
            let is_old = present.until().0 - fork.0 > REBASE_AFTER
                || seen.abs_diff(record.seen) > DAY as u64;
            if is_old || old.groups != new.groups || !record.diverted.is_empty() {
                self.change_record(|catalog, id| {
                    catalog.change_replica(id, |record| {
                        record.base = Some(new);
                        record.diverted.clear();
                        record.seen = seen;
                    });
                    catalog.note_garbage();
                })?;
            }
            return Ok(Reply::Offered {
                number: None,
                forgettings,
            });
        }
        let number = u64::from_le_bytes(db.env().random());
        self.change_record(|catalog, id| {
            catalog.change_replica(id, |record| record.offer = Some((number, new.clone())))
        })?;
        // The replica must not have what a crash here could take back.
        db.sync()?;
        let mut offered = db.hold_base(new.pin)?;
        offered.view = offered.view.with_wholeness(true);
        self.staged = Some((offered, new));
        Ok(Reply::Offered {
            number: Some(number),
            forgettings,
        })
    }

    fn find(
        &self,
        principal: &Principal,
        path: &[u8],
    ) -> Result<std::result::Result<(Ino, u64), String>> {
        let db = self.db();
        let caller = &principal.caller;
        let (view, _held) = db.freeze(&db.present_of(MAIN))?;
        let may = |ino: Ino, wanted| {
            unless(Errno::ACCESS, view.require_reach(caller, ino, wanted)).map(|may| may.is_some())
        };
        let mut ino = ROOT;
        for name in path::names(path) {
            match view.entry(ino, name)? {
                _ if !may(ino, SEARCH)? => return Ok(Err("you may not read it".into())),
                None => return Ok(Err("it is not there".into())),
                Some(entry) if entry.kind != Kind::Folder => {
                    return Ok(Err("it is not a folder".into()));
                }
                Some(entry) => ino = entry.ino,
            }
        }
        if !may(ino, READ | SEARCH)? {
            return Ok(Err("you may not read it".into()));
        }
        let mut bytes = 0_u64;
        let roots = BTreeSet::from([ino]);
        Sight::of_server(&view, &roots, caller.guest.as_deref())?.visit_files(db, |file| {
            bytes = bytes.saturating_add(file.side.inode.allocated);
            true
        })?;
        Ok(Ok((ino, bytes)))
    }
}

/// The record of one that has no base makes way for a new one.
fn make_room(catalog: &mut CatalogEdit, owner: u32, now: WallNanos) -> Result<()> {
    let own = || {
        catalog
            .replication
            .replicas
            .iter()
            .filter(|(_, record)| record.owner == owner)
    };
    if own().count() < REPLICAS_PER_USER {
        return Ok(());
    }
    let idle = own()
        .filter(|(_, record)| record.base.is_none() && is_long_ago(record.granted, now))
        .min_by_key(|(_, record)| record.seen);
    let id = idle.map(|(id, _)| *id).ok_or_else(|| {
        declined(
            format!("you have pinned folders on {REPLICAS_PER_USER} machines already"),
            format!("run `annal pin --remove` on one, which then counts for an hour; a lost one counts for {BASE_KEPT_DAYS} days"),
        )
    })?;
    catalog.set_replica(id, None);
    Ok(())
}

fn explain(error: Error) -> Reply {
    let (cause, hint): (String, &str) = match &error {
        Error::Declined { cause, hint } => (cause.clone(), hint),
        Error::Refused(Errno::ACCESS | Errno::PERM) => (
            "you do not have the right to make some of these changes".into(),
            "ask an owner or an admin for it",
        ),
        Error::Refused(Errno::DQUOT) => (
            "these changes would go over a quota".into(),
            "ask for a larger one, or free space elsewhere in the volume",
        ),
        Error::Refused(Errno::NOSPC) => ("the volume is full".into(), "free some space there"),
        Error::Refused(Errno::NOENT | Errno::EXIST | Errno::STALE) => (
            "the server no longer has what these changes started from, as after `annal forget`"
                .into(),
            "",
        ),
        Error::Refused(Errno::AGAIN) => (
            "another connection has come in between".into(),
            "wait a moment",
        ),
        _ => (
            format!("the server failed: {error}"),
            "see `annal status` there",
        ),
    };
    Reply::Refused {
        cause,
        hint: hint.into(),
    }
}
