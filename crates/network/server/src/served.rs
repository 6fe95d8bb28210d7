//! One volume and its clients: letting them in, keeping time for them, and pausing them for a
//! command.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use annal_env::Env;
use annal_env::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use annal_env::sync::{Condvar, Mutex, MutexGuard};
use annal_fs::{FileSystem, NodeId};
use annal_volume::{BranchId, Volume};
use annal_wire::{Attachment, Locks, MAX_FRAME_TO_CLIENT_BYTES, Refusal, VERSIONS, Welcome};

use crate::changes::Stream;
use crate::deadlocks::LockWaits;
use crate::fair::Fair;
use crate::groups::Job;
use crate::leases::{Leases, Lessee, SessionId, Space};
use crate::outbox::Outbox;
use crate::session::{Connection, Session};
use crate::tenancy::Tenant;
use crate::visitor::{Claim, RESIDENT, Visitor};

const MAX_SESSIONS: usize = 1024;
const SESSIONS_PER_USER: usize = 256;
/// For all strangers together, and for each token.
const SESSIONS_PER_GUEST: usize = 32;
/// A client that has been away keeps its leases this long, unless others need them.
const LEASES_KEPT: Duration = Duration::from_secs(24 * 3600);
const ABSENT_PER_USER: usize = 32;
/// Of sessions that did not end tidily, this many can still be resumed.
const RECORDS_KEPT: usize = 4096;
const LEASE_BYTES: usize = 32;

pub struct Served {
    pub volume: Arc<Volume>,
    pub(crate) env: Env,
    memory_bytes: usize,
    pub(crate) table: Mutex<Table>,
    released: Condvar,
    pub(crate) queue: Mutex<Fair<Job>>,
    pub(crate) last_age: AtomicU64,
    last_stranger: AtomicU64,
    is_tidying: AtomicBool,
    /// How much one connection may have waiting to be sent.
    pub(crate) allowance_bytes: AtomicUsize,
    /// How many are running.
    pub(crate) commands: AtomicUsize,
    pub(crate) tenant: OnceLock<Tenant>,
}

pub(crate) struct Table {
    pub leases: Leases,
    pub locks: Locks<(Space, NodeId), SessionId>,
    pub lock_waits: LockWaits,
    pub sessions: BTreeMap<SessionId, Arc<Session>>,
    /// Groups that wait for a lease or a lock, and the count of releases that they have seen.
    pub parked: Vec<Job>,
    pub parked_at: u64,
    pub is_closing: bool,
}

/// While it lasts, clients have sent their changes and make no more. When it ends, they have
/// dropped their caches.
pub struct Pause {
    served: Arc<Served>,
    branch: Option<BranchId>,
}

impl Drop for Pause {
    fn drop(&mut self) {
        let served = &self.served;
        let branch = self.branch;
        served.recall_and_wait(|lessee| branch.is_none() || lessee.space == branch, false);
        let mut table = served.table.lock();
        let own = table
            .leases
            .pauses
            .iter()
            .position(|pause| *pause == branch)
            .expect("it was added");
        table.leases.pauses.remove(own);
        table.leases.releases += 1;
        served.settle(table);
        if branch.is_none() {
            served.await_readers_elsewhere();
        }
    }
}

impl Served {
    /// `memory_bytes` is for leases and frames. Call [`Self::tick`] several times a second.
    pub fn new(volume: Arc<Volume>, memory_bytes: usize) -> Arc<Self> {
        let env = volume.log().env().clone();
        let mut leases = Leases::new(u64::from_le_bytes(env.random()));
        // A reader's sessions are not those of the records, and nothing that it grants can cross
        // their changes.
        for (id, record) in volume
            .team()
            .sessions()
            .into_iter()
            .filter(|_| !volume.log().is_follower())
        {
            match record.is_active {
                _ if record.key == RESIDENT && volume.log().is_writable() => {
                    volume.team().end_session(id)
                }
                _ if record.key == RESIDENT => {}
                true => leases.lessees.entry(id).or_default().is_recovering = true,
                false => volume.team().lapse_session(id),
            }
        }
        for lessee in leases.lessees.values_mut() {
            lessee.heard = env.steady();
        }
        let table = Table {
            leases,
            locks: Locks::default(),
            lock_waits: LockWaits::default(),
            sessions: BTreeMap::new(),
            parked: Vec::new(),
            parked_at: 0,
            is_closing: false,
        };
        let served = Arc::new(Self {
            volume,
            env,
            memory_bytes,
            table: Mutex::new(table),
            released: Condvar::new(),
            queue: Mutex::new(Fair::new()),
            last_age: 0.into(),
            last_stranger: 0.into(),
            is_tidying: false.into(),
            allowance_bytes: (1 << 20).into(),
            commands: 0.into(),
            tenant: OnceLock::new(),
        });
        if let Ok(writer) = served.volume.writer() {
            let served = Arc::downgrade(&served);
            writer.set_quiesce(Box::new(move |branch| {
                Box::new(served.upgrade().map(|served| served.pause(Some(branch))))
            }));
        }
        served
    }

    /// Lets go of the table, and has those who were waiting look again if anything was released.
    pub(crate) fn settle(self: &Arc<Self>, mut table: MutexGuard<Table>) {
        let releases = table.leases.releases;
        if std::mem::replace(&mut table.parked_at, releases) == releases {
            return;
        }
        // With a hundred clients to answer a recall, running all who wait after each answer would
        // be most of the work.
        let Table { parked, leases, .. } = &mut *table;
        let now = self.env.steady();
        let parked: Vec<Job> = parked
            .extract_if(.., |job| {
                job.connection.is_over() || !leases.must_wait(job.age, now)
            })
            .collect();
        drop(table);
        self.released.notify_all();
        for job in parked {
            self.submit(job);
        }
    }

    fn recall_and_wait(&self, is_meant: impl Fn(&Lessee) -> bool, stays_shared: bool) {
        let mut table = self.table.lock();
        self.released.wait_while(&mut table, |table| {
            !table.is_closing
                && table.leases.lessees.values().any(|lessee| {
                    lessee.is_recovering && (lessee.outbox.is_none() || is_meant(lessee))
                })
        });
        let is_due = |_, lessee: &Lessee| {
            is_meant(lessee) && (stays_shared || !lessee.is_silent(self.env.steady()))
        };
        let recalls = table
            .leases
            .recall_all(is_due, stays_shared, self.env.steady());
        self.released.wait_while(&mut table, |table| {
            !table.is_closing && !table.leases.are_answered(&recalls)
        });
    }

    /// Returns once what the clients that are there have written so far has arrived.
    pub fn drain(&self) {
        self.recall_and_wait(|lessee| !lessee.is_silent(self.env.steady()), true);
    }

    /// On one branch, or on all.
    pub fn pause(self: &Arc<Self>, branch: Option<BranchId>) -> Pause {
        self.table.lock().leases.pauses.push(branch);
        // A client that is away keeps its leases through a change of rights, since each change of
        // its is checked anyway.
        let is_meant = |lessee: &Lessee| {
            if branch.is_some() {
                lessee.space == branch
            } else {
                !lessee.is_silent(self.env.steady())
            }
        };
        self.recall_and_wait(is_meant, true);
        Pause {
            served: self.clone(),
            branch,
        }
    }

    /// Starts or resumes a session.
    pub fn connect(
        self: &Arc<Self>,
        claim: &Claim,
        view: &Attachment,
        id: SessionId,
    ) -> Result<(Arc<Connection>, Welcome), Refusal> {
        self.require_serving()?;
        let key = claim.key();
        let known = self.table.lock().sessions.get(&id).cloned();
        let session = known.map_or_else(
            || {
                Visitor::admit(&self.volume, claim.clone(), view)
                    .map(|visitor| Session::new(id, visitor))
            },
            Ok,
        )?;
        let records = self.volume.team().sessions();
        let principal = session.visitor.principal()?;
        if session.visitor.claim.key() != key
            || records.get(&id).is_some_and(|record| record.key != key)
        {
            return Err(Refusal::denial(
                "the session is someone else's",
                "mount again",
            ));
        }
        self.require_room(id, &principal)?;
        // Changes from an earlier connection must not be made after the client has been told how
        // far they came.
        let mut stream = session.stream.lock();
        stream.is_halted = false;
        let is_writable = self.volume.log().is_writable();
        self.require_serving()?;
        let is_recovering = self
            .table
            .lock()
            .leases
            .lessees
            .get(&id)
            .is_some_and(|lessee| lessee.is_recovering);
        let keeps_locks = (stream.is_present || is_recovering)
            && self
                .volume
                .team()
                .session(id)
                .is_none_or(|record| !record.has_lost_locks);
        if is_writable {
            let inactive = records.iter().filter(|(other, record)| {
                **other != id && !record.is_active && records.len() >= RECORDS_KEPT
            });
            if let Some((oldest, _)) =
                inactive.min_by_key(|(_, record)| (record.key != key, record.seen))
            {
                self.volume.team().end_session(*oldest);
            }
        }
        // No lease is granted before the client's first change, which is durable together with
        // this.
        self.volume.team().change_session(id, |record| {
            record.key = key;
            record.is_active = true;
            record.seen = self.env.wall();
            record.has_lost_locks = !keeps_locks;
        });
        let usage = session.visitor.files.usage();
        let outbox = Arc::new(Outbox::default());
        let mut table = self.table.lock();
        if !Arc::ptr_eq(
            table.sessions.entry(id).or_insert_with(|| session.clone()),
            &session,
        ) || table.is_closing
        {
            return Err(
                self.farewell("the server is stopping, or the session is being resumed twice")
            );
        }
        let names_changed = table.leases.recent_names.count();
        let lessee = table.leases.lessees.entry(id).or_default();
        lessee.root = Some(session.visitor.root);
        lessee.catches_up_from = names_changed;
        if let Some(old) = lessee.outbox.replace(outbox.clone()) {
            old.abort();
        }
        lessee.space = session.visitor.space();
        lessee.heard = self.env.steady();
        lessee.is_set_aside = false;
        lessee.applied = lessee
            .applied
            .max(records.get(&id).map_or(0, |record| record.applied));
        stream.is_present = true;
        let welcome = Welcome {
            version: VERSIONS.1,
            user: principal.name.clone(),
            is_admin: principal.caller.is_root(),
            read_only: session.visitor.read_only || !is_writable,
            applied: records.contains_key(&id).then_some(lessee.applied),
            // No lock matters where nothing changes.
            keeps_locks: keeps_locks || view.at.is_some(),
            usage,
            servers: Vec::new(),
            volume: self.volume.log().keys().volume().0,
        };
        drop((table, stream));
        Ok((Connection::new(self.clone(), session, outbox), welcome))
    }

    fn require_room(
        &self,
        id: SessionId,
        principal: &annal_volume::Principal,
    ) -> Result<(), Refusal> {
        let table = self.table.lock();
        let is_there = |other: &&Arc<Session>| {
            other.id != id
                && table
                    .leases
                    .lessees
                    .get(&other.id)
                    .is_some_and(|lessee| lessee.outbox.is_some())
        };
        let others: Vec<u32> = table
            .sessions
            .values()
            .filter(is_there)
            .map(|other| other.visitor.author)
            .collect();
        let own_limit = if principal.is_user {
            SESSIONS_PER_USER
        } else {
            SESSIONS_PER_GUEST
        };
        let cause = match others
            .iter()
            .filter(|author| **author == principal.author)
            .count()
        {
            own if own >= own_limit => format!(
                "{} has {own_limit} mounts of this volume already",
                principal.name
            ),
            _ if others.len() >= MAX_SESSIONS => {
                format!("the volume has {MAX_SESSIONS} mounts already")
            }
            _ => return Ok(()),
        };
        Err(Refusal::for_now(cause, "unmount one, and try again"))
    }

    /// Takes leases and locks from clients that have gone silent, and leases from those that have
    /// too many.
    pub fn tick(self: &Arc<Self>) {
        // Clients that cannot be heard are not to blame for their silence.
        if self.require_serving().is_err() {
            return;
        }
        let now = self.env.steady();
        let mut table = self.table.lock();
        table.leases.excuse_unsent(now);
        let out_of_grace = table.leases.out_of_grace(now);
        let overdue = table.leases.overdue(now);
        let is_cut = |id: &SessionId, lessee: &Lessee| {
            lessee.is_silent(now) || overdue.iter().any(|(late, _)| late == id)
        };
        for (_, lessee) in table
            .leases
            .lessees
            .iter_mut()
            .filter(|(id, lessee)| is_cut(id, lessee))
        {
            if let Some(outbox) = lessee.outbox.take() {
                outbox.abort();
            }
        }
        let outboxes = || {
            table
                .leases
                .lessees
                .values()
                .filter_map(|lessee| lessee.outbox.as_ref())
        };
        if outboxes().map(|outbox| outbox.bytes()).sum::<usize>()
            > (self.memory_bytes / 2).max(2 * MAX_FRAME_TO_CLIENT_BYTES)
            && let Some(fullest) = outboxes().max_by_key(|outbox| outbox.bytes())
        {
            fullest.abort();
        }
        let present = table
            .leases
            .lessees
            .values()
            .filter(|lessee| lessee.outbox.is_some())
            .count()
            .max(1);
        self.allowance_bytes.store(
            (self.memory_bytes / 8 / present).clamp(128 << 10, 8 << 20),
            Ordering::Relaxed,
        );
        let budget = self.memory_bytes / 4 / LEASE_BYTES;
        let total = table
            .leases
            .lessees
            .values()
            .map(Lessee::count)
            .sum::<usize>();
        let largest = table
            .leases
            .lessees
            .iter()
            .filter(|(_, lessee)| total > budget && !lessee.is_all_recalled());
        if let Some(id) = largest
            .max_by_key(|(_, lessee)| lessee.count())
            .map(|(id, _)| *id)
        {
            table.leases.recall(id, None, false, now);
        }
        let silent = table.silent(now);
        // Waits for a lock end by the clock.
        table.leases.releases += u64::from(!table.parked.is_empty());
        self.settle(table);
        if silent.len() + overdue.len() + out_of_grace.len() > 0
            && !self.is_tidying.swap(true, Ordering::Acquire)
        {
            let served = self.clone();
            self.env.spawn(move || {
                for id in out_of_grace {
                    served.end_grace(id);
                }
                for (id, is_done_with) in silent {
                    served.set_aside(id, is_done_with);
                }
                for (id, recall) in overdue {
                    served.forfeit(id, recall);
                }
                served.is_tidying.store(false, Ordering::Release);
            });
        }
    }

    /// Returns whether others may have what a session had exclusively. That takes its changes and
    /// the lapse to be durable, or after a crash it and they would both send changes again. The
    /// next tick tries once more.
    fn lapse(&self, id: SessionId) -> bool {
        self.volume.team().lapse_session(id);
        self.volume
            .team()
            .change_session(id, |record| record.seen = self.env.wall());
        !self.volume.log().is_writable() || self.volume.sync().is_ok()
    }

    /// Runs `work` unless the session is making changes. It cannot be resumed meanwhile.
    fn with_stream(&self, id: SessionId, work: impl FnOnce(Option<(&Session, &mut Stream)>)) {
        let session = self.table.lock().sessions.get(&id).cloned();
        match &session {
            Some(session) => {
                if let Some(mut stream) = session.stream.try_lock() {
                    work(Some((session, &mut stream)));
                }
            }
            None => work(None),
        }
    }

    fn end_grace(self: &Arc<Self>, id: SessionId) {
        self.with_stream(id, |_| {
            let is_recovering = self
                .table
                .lock()
                .leases
                .lessees
                .get(&id)
                .is_some_and(|lessee| lessee.is_recovering);
            if is_recovering && self.lapse(id) {
                let leases = &mut self.table.lock().leases;
                leases
                    .lessees
                    .entry(id)
                    .and_modify(|lessee| lessee.is_recovering = false);
                leases.releases += 1;
            }
        });
        self.settle(self.table.lock());
    }

    fn forfeit(self: &Arc<Self>, id: SessionId, recall: u64) {
        self.with_stream(id, |stream| {
            let table = self.table.lock();
            let is_cut = table
                .leases
                .lessees
                .get(&id)
                .is_some_and(|lessee| lessee.outbox.is_none());
            let hands_over = table.leases.hands_over(id, recall);
            drop(table);
            if is_cut
                && (!hands_over || self.lapse(id))
                && stream.is_none_or(|(_, stream)| stream.make_durable(&self.volume).is_ok())
            {
                self.table.lock().leases.take_back(id, recall);
            }
        });
        self.settle(self.table.lock());
    }

    /// Frees the files and locks of a silent session, and if it is `done_with`, all that is kept of
    /// it in memory.
    fn set_aside(self: &Arc<Self>, id: SessionId, is_done_with: bool) {
        let is_silent =
            |table: &Table| {
                table.leases.lessees.get(&id).is_some_and(|lessee| {
                    lessee.is_silent(self.env.steady()) && !lessee.is_recovering
                })
            };
        self.with_stream(id, |stream| {
            let table = self.table.lock();
            let loses_leases =
                is_done_with && is_silent(&table) && table.leases.lessees[&id].may_be_writing();
            let loses_locks = is_silent(&table) && table.locks.of(id).next().is_some();
            drop(table);
            // After a crash it must not reclaim a lock that another has had meanwhile.
            if loses_locks {
                self.volume
                    .team()
                    .change_session(id, |record| record.has_lost_locks = true);
            }
            if (loses_leases && !self.lapse(id)) || (loses_locks && self.volume.sync().is_err()) {
                return;
            }
            let mut table = self.table.lock();
            if !is_silent(&table) {
                return;
            }
            table
                .leases
                .lessees
                .entry(id)
                .and_modify(|lessee| lessee.is_set_aside = true);
            self.volume.team().change_session(id, |record| {
                record.is_active = false;
                record.has_lost_locks = true;
                record.seen = self.env.wall();
            });
            table.remove(id, is_done_with);
            drop(table);
            if let Some((session, stream)) = stream {
                stream.is_present = false;
                stream.close_files(&session.visitor.files, !is_done_with);
            }
        });
        self.settle(self.table.lock());
    }

    /// Gets what the clients have written so far, and sends them away. They go on with the next
    /// server.
    pub fn close(self: &Arc<Self>, patience: Duration) {
        let mut table = self.table.lock();
        table.leases.pauses.push(None);
        let recalls =
            table
                .leases
                .recall_all(|_, lessee| lessee.outbox.is_some(), true, self.env.steady());
        self.released.wait_while_for(
            &mut table,
            |table| !table.leases.are_answered(&recalls),
            patience,
        );
        let sessions = table.sessions.clone();
        self.send_all_away(table);
        for session in sessions.values() {
            drop(session.stream.lock());
        }
    }

    /// Like [`Self::close`], and it waits for nothing.
    pub fn abandon(self: &Arc<Self>) {
        self.send_all_away(self.table.lock());
        self.volume.abandon();
    }

    fn send_all_away(self: &Arc<Self>, mut table: MutexGuard<Table>) {
        table.is_closing = true;
        for outbox in table
            .leases
            .lessees
            .values_mut()
            .filter_map(|lessee| lessee.outbox.take())
        {
            outbox.refuse(self.farewell(self.why_closing()));
        }
        // Whatever waits refers to this, and would keep it in memory.
        table.leases.releases += 1;
        self.settle(table);
        self.released.notify_all();
        self.dispatch();
    }

    /// Makes the holder of a key the user whom an invitation is for.
    pub(crate) fn join(
        &self,
        secret: &[u8; 16],
        key: annal_wire::PublicKey,
    ) -> Result<(), Refusal> {
        self.require_serving()?;
        self.volume
            .team()
            .join(secret, key.0)
            .map_err(crate::visitor::refusal)
    }

    /// Audits that someone was not let in, at most once a second.
    pub fn note_stranger(&self, refusal: &Refusal) {
        let second = self.env.steady().as_secs() + 1;
        if refusal.is_denial && self.last_stranger.swap(second, Ordering::Relaxed) != second {
            self.volume.team().note_refusal(
                annal_volume::Team::STRANGER,
                &format!("connect: {}", refusal.cause),
                None,
            );
        }
    }

    /// The users who have it mounted, once for each mount.
    pub fn clients(&self) -> Vec<String> {
        let table = self.table.lock();
        let present = table
            .leases
            .lessees
            .iter()
            .filter(|(_, lessee)| lessee.outbox.is_some());
        let authors: Vec<u32> = present
            .filter_map(|(id, _)| Some(table.sessions.get(id)?.visitor.author))
            .collect();
        drop(table);
        authors
            .into_iter()
            .filter_map(|author| self.volume.team().name_of(author))
            .collect()
    }
}

impl Table {
    /// The silent sessions that there is something to do about, each with whether its leases go
    /// too.
    fn silent(&self, now: Duration) -> Vec<(SessionId, bool)> {
        let mut silent: Vec<_> = self
            .leases
            .lessees
            .iter()
            .filter(|(_, lessee)| lessee.is_silent(now))
            .collect();
        silent.sort_by_key(|(_, lessee)| std::cmp::Reverse(lessee.heard));
        let mut absent = BTreeMap::new();
        let judge = |(id, lessee): (&SessionId, &Lessee)| {
            let own = *absent
                .entry(self.sessions.get(id).map(|session| session.visitor.author))
                .and_modify(|own| *own += 1)
                .or_insert(1);
            let is_done_with = own > ABSENT_PER_USER
                || now > lessee.heard + LEASES_KEPT
                || !lessee.may_be_writing();
            (is_done_with || !lessee.is_set_aside).then_some((*id, is_done_with))
        };
        silent.into_iter().filter_map(judge).collect()
    }

    /// Frees a session's locks, and `wholly` its leases too.
    pub fn remove(&mut self, id: SessionId, wholly: bool) {
        self.locks.free(id);
        if wholly {
            self.leases.lessees.remove(&id);
            if let Some(session) = self.sessions.remove(&id) {
                session.visitor.files.detach();
            }
        }
        self.leases.releases += 1;
    }
}
