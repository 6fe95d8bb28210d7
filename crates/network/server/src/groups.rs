//! Running a group's steps. One that must wait for another client is parked, and goes on from there
//! later.

use std::sync::Arc;
use std::time::Duration;

use annal_env::sync::atomic::Ordering;
use annal_fs::{Errno, FileSystem, Kind, Lock, LockKind, NodeId, Open, Rights};
use annal_wire::{
    Ending, Fact, MAX_DATA_BYTES, MAX_LISTED_ENTRIES, MAX_LOCKS, Outcome, Owner, Step, is_made_up,
    window_of,
};

use crate::deadlocks::LockWait;
use crate::facts::{Answer, Halt, Opening, Result};
use crate::leases::SessionId;
use crate::{Connection, Served};

const PAGE_ENTRIES: usize = 1024;
const LOCK_WAIT: Duration = Duration::from_secs(1);
const NUMBERS_PER_GRANT: u64 = 1 << 15;
const MAX_OWNED_AT_ONCE: usize = 8;
/// A group stops with `E2BIG` once its answer has grown past this.
const MAX_ANSWER_BYTES: usize = 8 << 20;
/// What a group costs its user, beyond the bytes of its answer.
const GROUP_BYTES: u64 = 4096;

pub(crate) struct Job {
    pub connection: Arc<Connection>,
    tag: u64,
    owner: Option<Owner>,
    /// Those that are still to run, last first.
    steps: Vec<Step>,
    current: NodeId,
    outcomes: Vec<Outcome>,
    pub age: u64,
    began: Duration,
    data_bytes: usize,
    has_waited: bool,
    draining: Option<Vec<(SessionId, u64)>>,
}

pub(crate) fn may_lock(held: Rights, lock: &Lock) -> bool {
    match lock.kind {
        LockKind::Unlocked => true,
        LockKind::Exclusive if !lock.is_flock => held.has(Rights::WRITE),
        _ => held & (Rights::READ | Rights::WRITE) != Rights::NONE,
    }
}

impl Served {
    pub(crate) fn submit(self: &Arc<Self>, job: Job) {
        self.queue
            .lock()
            .push(job.connection.session.visitor.author, job);
        self.dispatch();
    }

    /// A client gets no more answers than it takes. One that has a place in a queue must use it, or
    /// others would wait.
    fn next_job(&self) -> Option<(u32, Job)> {
        let allowance = self.allowance_bytes.load(Ordering::Relaxed);
        self.queue.lock().start(|job| {
            job.has_waited || job.connection.outbox.bytes() < allowance || job.connection.is_over()
        })
    }

    pub(crate) fn dispatch(self: &Arc<Self>) {
        while let Some((user, job)) = self.next_job() {
            let served = self.clone();
            self.env.spawn(move || {
                let mut next = Some((user, job));
                while let Some((user, job)) = next {
                    let is_bulk = job
                        .steps
                        .iter()
                        .any(|step| matches!(step, Step::Read { bytes, .. } if *bytes > 128 << 10));
                    let cost = if is_bulk {
                        served.env.in_background(|| job.run())
                    } else {
                        job.run()
                    };
                    served.queue.lock().finish(user, GROUP_BYTES + cost as u64);
                    next = served.next_job();
                }
            });
        }
    }
}

impl Job {
    pub fn new(
        connection: Arc<Connection>,
        tag: u64,
        owner: Option<Owner>,
        mut steps: Vec<Step>,
    ) -> Self {
        steps.reverse();
        let age = connection.served.last_age.fetch_add(1, Ordering::Relaxed);
        let began = connection.served.env.steady();
        let current = connection.session.visitor.root;
        Self {
            connection,
            tag,
            owner,
            steps,
            current,
            outcomes: Vec::new(),
            age,
            began,
            data_bytes: 0,
            has_waited: false,
            draining: None,
        }
    }

    /// Returns the bytes that it has sent.
    fn run(mut self) -> usize {
        let connection = self.connection.clone();
        let mut bytes = 0;
        let blocked_at = if connection.is_over() {
            None
        } else {
            self.advance(&connection, &mut bytes)
        };
        let served = &connection.served;
        let mut table = connection.served.table.lock();
        self.has_waited = true;
        match blocked_at {
            Some(releases) if releases == table.leases.releases && releases == table.parked_at => {
                table.parked.push(self)
            }
            Some(_) => served
                .queue
                .lock()
                .push(connection.session.visitor.author, self),
            None => {
                table.leases.withdraw(self.age);
                table.lock_waits.remove(self.age);
            }
        }
        served.settle(table);
        bytes
    }

    /// Returns the count of releases at which it was blocked, if it was.
    fn advance(&mut self, connection: &Connection, bytes: &mut usize) -> Option<u64> {
        // Rights are read only once the answer is open, so that a recall which follows a change to
        // them covers it.
        let visitor = &connection.session.visitor;
        let _acting = annal_fs::Acting::new(Some(annal_fs::Requester::elsewhere(visitor.author)));
        let opened = Opening::new(connection);
        let principal = visitor
            .principal()
            .map_err(|refusal| connection.outbox.refuse(refusal));
        let caller = principal.map(|principal| visitor.caller(&principal, self.owner.as_ref()));
        let (mut answer, mut result) = match (opened, &caller) {
            (Ok(opened), Ok(caller)) => (opened.answer(caller, self.age), Ok(())),

            (Err(Halt::Blocked(releases)), _) => return Some(releases),
            _ => return None,
        };
        while let Some(step) = self.steps.pop_if(|_| result.is_ok()) {
            result = if answer.bytes > MAX_ANSWER_BYTES {
                Err(Errno::TOOBIG.into())
            } else {
                self.step(&mut answer, &step)
            };
            if result.is_err() {
                self.steps.push(step);
            }
        }
        *bytes = answer.bytes;
        let failure = match result {
            Err(Halt::Blocked(releases)) => {
                answer.send(None);
                return Some(releases);
            }
            Err(Halt::Failed(errno)) => Some(errno.into()),
            Ok(()) => None,
        };
        connection.groups.fetch_sub(1, Ordering::Relaxed);
        answer.send(Some(Ending {
            tag: self.tag,
            outcomes: std::mem::take(&mut self.outcomes),
            failure,
        }));
        None
    }

    fn step(&mut self, answer: &mut Answer, step: &Step) -> Result<()> {
        let connection = answer.connection;
        let caller = answer.caller;
        let node = self.current;
        let visitor = &connection.session.visitor;
        let files = &connection.session.visitor.files;
        let outcome = match step {
            Step::At(node) => {
                self.current = visitor.translate(*node);
                None
            }
            Step::Walk(name) => return self.walk(answer, name),
            Step::Stat => Some(Outcome::Found(Some(answer.reach(node, Rights::NONE)?.0))),
            Step::Own(wanted) => {
                let folders = wanted.names.iter().map(|(folder, _)| folder);
                let named: Vec<_> = wanted
                    .nodes
                    .iter()
                    .chain(&wanted.expected)
                    .chain(folders)
                    .collect();
                if named.len() > MAX_OWNED_AT_ONCE {
                    return Err(Errno::TOOBIG.into());
                }
                if visitor.read_only || named.into_iter().any(|node| window_of(*node) != 0) {
                    return Err(Errno::ROFS.into());
                }
                answer.own(wanted)?;
                None
            }
            Step::CatchUp(since) => {
                answer.catch_up(node, *since)?;
                None
            }
            Step::AwaitRecalls => {
                let leases = &mut connection.served.table.lock().leases;
                if leases.has_caused_recalls(connection.session.id) {
                    return Err(Halt::Blocked(leases.releases));
                }
                None
            }
            Step::Require(wanted) => {
                answer.require(node, *wanted)?;
                // With numeric owners, the past has its own check of modes then and now.
                if window_of(node) != 0 && wanted.has(Rights::READ) {
                    files
                        .open(caller, node, Open::default())
                        .map(|_| files.release(node, false))?;
                }
                None
            }
            Step::List => {
                answer.reach(node, Rights::READ | Rights::PASS)?;
                let entries = answer.entries(node, 0, MAX_LISTED_ENTRIES as usize + 1)?;
                if entries.len() as u64 > MAX_LISTED_ENTRIES || is_made_up(node) {
                    return Err(Errno::STALE.into());
                }
                answer.tell_entries(node, &entries, true)?;
                answer.push(Fact::Listed(answer.outward(node)));
                None
            }
            Step::Page(cookie) => {
                let may_pass = answer.reach(node, Rights::READ)?.1.has(Rights::PASS);
                let mut entries = answer.entries(node, *cookie, PAGE_ENTRIES)?;
                answer.tell_entries(
                    node,
                    if may_pass && !is_made_up(node) {
                        &entries
                    } else {
                        &[]
                    },
                    false,
                )?;
                for entry in entries.iter_mut() {
                    entry.node = answer.outward(entry.node);
                }
                answer.bytes += entries
                    .iter()
                    .map(|entry| entry.name.len() + 16)
                    .sum::<usize>();
                Some(Outcome::Page(entries))
            }
            Step::Explore {
                roots,
                entries,
                folders_only,
            } => {
                answer.explore(
                    roots.iter().map(|root| visitor.translate(*root)),
                    *entries,
                    *folders_only,
                );
                None
            }
            Step::Read { offset, bytes } => {
                answer.reach(node, Rights::READ)?;
                return self.read(answer, node, *offset, *bytes as usize);
            }
            Step::Peek(other, limit) => {
                let node = other.map_or(node, |other| visitor.translate(other));
                let is_small = |(found, rights): &(annal_fs::Attributes, Rights)| {
                    found.kind == Kind::File
                        && (1..=u64::from(*limit)).contains(&found.size)
                        && rights.has(Rights::READ)
                };
                if let Some((found, _)) = answer
                    .offer(node)
                    .filter(|told| !is_made_up(node) && is_small(told))
                {
                    let _whoever_reads_it_will_be_told =
                        self.read(answer, node, 0, found.size as usize);
                }
                None
            }
            Step::Seek(offset, to) => Some(Outcome::Offset(
                answer
                    .reach(node, Rights::READ)
                    .and_then(|_| Ok(files.seek(node, *offset, *to)?))?,
            )),
            Step::GetXattr(name) if name.starts_with(b"trusted.") && caller.guest.is_some() => {
                return Err(Errno::NODATA.into());
            }
            Step::GetXattr(name) => {
                answer.reach(
                    node,
                    if name.starts_with(b"user.") {
                        Rights::READ
                    } else {
                        Rights::NONE
                    },
                )?;
                let value = files.get_xattr(caller, node, name)?;
                answer.bytes += value.len();
                Some(Outcome::Values(vec![value.into()]))
            }
            Step::ListXattrs => {
                answer.reach(node, Rights::NONE)?;
                let names = files
                    .list_xattrs(node)?
                    .into_iter()
                    .filter(|name| caller.guest.is_none() || !name.starts_with(b"trusted."));
                Some(Outcome::Values(
                    names
                        .inspect(|name| answer.bytes += name.len())
                        .map(Into::into)
                        .collect(),
                ))
            }
            Step::Lock(lock, wait) => return self.lock(answer, *lock, *wait),
            Step::TestLock(lock) => {
                answer.require(node, Rights::NONE)?;
                let found = connection.served.table.lock().locks.in_the_way(
                    (visitor.space(), node),
                    connection.session.id,
                    lock,
                );
                let pid = |holder, pid| {
                    if holder == connection.session.id {
                        pid
                    } else {
                        0
                    }
                };
                Some(Outcome::Lock(found.map(|(holder, lock)| Lock {
                    owner: 0,
                    process: 0,
                    pid: pid(holder, lock.pid),
                    ..lock
                })))
            }
            Step::Drain => {
                let now = connection.served.env.steady();
                let leases = &mut connection.served.table.lock().leases;
                let is_other = |id, lessee: &crate::leases::Lessee| {
                    id != connection.session.id && !lessee.is_silent(now)
                };
                if leases.is_in_grace() {
                    return Err(Halt::Blocked(leases.releases));
                }
                let recalls = self
                    .draining
                    .get_or_insert_with(|| leases.recall_all(is_other, true, now));
                return if leases.are_answered(recalls) {
                    Ok(())
                } else {
                    Err(Halt::Blocked(leases.releases))
                };
            }
            Step::Claim if visitor.read_only || window_of(node) != 0 => None,
            Step::Claim => {
                answer.reach(node, Rights::NONE)?;
                answer.claim_entries(node)?;
                None
            }
            Step::Numbers if visitor.read_only => return Err(Errno::ROFS.into()),
            // Numbers are never reused, so only someone who is about to make a node gets any.
            Step::Numbers if !self.steps.is_empty() => return Err(Errno::INVAL.into()),
            Step::Numbers
                if !connection
                    .served
                    .table
                    .lock()
                    .leases
                    .lessees
                    .get(&connection.session.id)
                    .is_some_and(|own| own.may_be_writing()) =>
            {
                None
            }
            Step::Numbers => {
                let granted = files
                    .volume()
                    .team()
                    .grant_numbers(connection.session.id, NUMBERS_PER_GRANT)
                    .map_err(Errno::from)?;
                files.sync()?;
                Some(Outcome::Numbers(granted))
            }
        };
        self.outcomes.extend(outcome);
        Ok(())
    }

    fn walk(&mut self, answer: &mut Answer, name: &annal_wire::Bytes) -> Result<()> {
        let files = &answer.connection.session.visitor.files;
        let folder = self.current;
        if answer.reach(folder, Rights::PASS)?.0.kind != Kind::Folder {
            return Err(Errno::NOTDIR.into());
        }
        let found = files.lookup(answer.caller, folder, name)?.found;
        let entry = found.filter(|found| window_of(found.node) == window_of(folder));
        if !is_made_up(folder) && name.len() <= annal_fs::MAX_NAME_BYTES {
            let found = entry.map(|entry| (answer.outward(entry.node), entry.kind));
            answer.push(Fact::Entry {
                folder: answer.outward(folder),
                name: name.clone(),
                found,
            });
        }
        let Some(found) = found else {
            self.steps.clear();
            self.outcomes.push(Outcome::Found(None));
            return Ok(());
        };
        // The client counts its own lookups within a view of the past, and is charged only with
        // entering one.
        let reached = answer.reach(found.node, Rights::NONE);
        files.forget(found.node, (entry.is_some() || reached.is_err()).into());
        self.outcomes.push(Outcome::Found(Some(reached?.0)));
        self.current = found.node;
        Ok(())
    }

    fn read(&mut self, answer: &mut Answer, node: NodeId, offset: u64, bytes: usize) -> Result<()> {
        self.data_bytes = Some(self.data_bytes + bytes)
            .filter(|total| *total <= MAX_DATA_BYTES)
            .ok_or(Errno::TOOBIG)?;
        let mut data = vec![0; bytes];
        let read = answer
            .connection
            .session
            .visitor
            .files
            .read(node, offset, &mut data)?;
        data.truncate(read);
        if is_made_up(node) {
            self.outcomes.push(Outcome::Text(data.into()))
        } else {
            answer.push(Fact::Data {
                node: answer.outward(node),
                offset,
                bytes: data.into(),
            })
        }
        Ok(())
    }

    fn lock(&self, answer: &mut Answer, lock: Lock, wait: bool) -> Result<()> {
        let served = &answer.connection.served;
        let session = &answer.connection.session;
        if lock.first > lock.last {
            return Err(Errno::INVAL.into());
        } else if lock.kind != LockKind::Unlocked
            && !may_lock(answer.require(self.current, Rights::NONE)?, &lock)
        {
            return Err(Errno::ACCESS.into());
        }
        // Only the writer's server has everyone's locks. The client asks again there.
        if lock.kind != LockKind::Unlocked
            && session.visitor.space().is_some()
            && served.is_following()
        {
            session.needs_writer.store(true, Ordering::Relaxed);
            answer
                .connection
                .outbox
                .refuse(served.farewell("a mount that locks files moves to the volume's holder"));
            return Err(Errno::AGAIN.into());
        }
        let file = (session.visitor.space(), self.current);
        let mut table = served.table.lock();
        let is_taken = table.locks.in_the_way(file, session.id, &lock).is_some();
        let may_be_reclaimed = lock.kind != LockKind::Unlocked && table.leases.is_in_grace();
        if is_taken && wait && !lock.is_flock {
            let asked = LockWait {
                session: session.id,
                file,
                lock,
            };
            if table.lock_waits.would_deadlock(&table.locks, asked) {
                table.lock_waits.remove(self.age);
                return Err(Errno::DEADLK.into());
            }
            table.lock_waits.add(self.age, asked);
        }
        if may_be_reclaimed || (is_taken && wait && served.env.steady() < self.began + LOCK_WAIT) {
            return Err(Halt::Blocked(table.leases.releases));
        } else if is_taken || answer.connection.is_over() {
            return Err(Errno::AGAIN.into());
        }
        let splits = || {
            table
                .locks
                .on(file)
                .iter()
                .any(|(_, held)| held.first < lock.first && lock.last < held.last)
        };
        if table.locks.of(session.id).count() + 1 >= MAX_LOCKS
            && (lock.kind != LockKind::Unlocked || splits())
        {
            return Err(Errno::NOLCK.into());
        }
        table.lock_waits.remove(self.age);
        table.locks.set(file, session.id, lock);
        table.leases.releases += 1;
        Ok(())
    }
}
