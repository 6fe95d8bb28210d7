//! A client's session, and one connection of that session.

use std::sync::{Arc, Weak};

use annal_env::sync::Mutex;
use annal_env::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use annal_fs::{Caller, FileSystem, Lock, NodeId, Origin, Stale};
use annal_volume::{Ino, Principal};
use annal_wire::{
    Holding, MAX_CHANGES_PER_FRAME, MAX_GROUP_STEPS, MAX_GROUPS_IN_FLIGHT, MAX_LOCKS,
    MAX_OPEN_FILES, Refusal, ToClient, ToServer, decode,
};

use crate::changes::Stream;
use crate::groups::Job;
use crate::leases::{Lessee, SessionId};
use crate::outbox::Outbox;
use crate::{Served, Visitor};

pub(crate) struct Session {
    pub id: SessionId,
    pub visitor: Visitor,
    /// Held while its changes are made. It comes before the table.
    pub stream: Mutex<Stream>,
    /// It has asked a follower for a lock, and is to be sent on to the writer.
    pub needs_writer: AtomicBool,
    outbox: Arc<Mutex<Weak<Outbox>>>,
}

impl Session {
    pub fn new(id: SessionId, visitor: Visitor) -> Arc<Self> {
        let outbox = Arc::new(Mutex::new(Weak::<Outbox>::new()));
        let told = outbox.clone();
        let root = visitor.root;
        // All else that changes is covered by leases.
        visitor.files.observe(Box::new(move |stale, origin| {
            if let (Stale::Name(folder, name), Origin::Call, Some(outbox)) =
                (stale, origin, told.lock().upgrade())
            {
                outbox.push(&ToClient::Surplus(
                    if folder == root { NodeId::ROOT } else { folder },
                    name.into(),
                ));
            }
        }));
        Arc::new(Self {
            id,
            visitor,
            stream: Mutex::default(),
            needs_writer: false.into(),
            outbox,
        })
    }
}

pub struct Connection {
    pub(crate) served: Arc<Served>,
    pub(crate) session: Arc<Session>,
    pub(crate) outbox: Arc<Outbox>,
    pub(crate) groups: AtomicUsize,
    /// Whether a sync is running, and whether another is wanted after it.
    pub(crate) syncing: Mutex<(bool, bool)>,
    has_reclaimed: AtomicBool,
}

impl Connection {
    pub(crate) fn new(
        served: Arc<Served>,
        session: Arc<Session>,
        outbox: Arc<Outbox>,
    ) -> Arc<Self> {
        *session.outbox.lock() = Arc::downgrade(&outbox);
        Arc::new(Self {
            served,
            session,
            outbox,
            groups: 0.into(),
            syncing: Mutex::default(),
            has_reclaimed: false.into(),
        })
    }

    pub fn visitor(&self) -> &Visitor {
        &self.session.visitor
    }

    /// With `wait`, gives `None` only once the connection is over.
    pub fn next_frame(&self, wait: bool) -> Option<Vec<u8>> {
        self.outbox.pop(wait).inspect(|_| self.served.dispatch())
    }

    pub fn is_over(&self) -> bool {
        self.outbox.is_closed()
    }

    /// The session stays.
    pub fn end(&self) {
        self.outbox.close();
        self.served.dispatch();
    }

    /// Call it for one frame of changes at a time, in order. It returns once changes have been
    /// made, and before a group has been answered.
    pub fn receive(self: &Arc<Self>, frame: &[u8]) {
        self.handle(frame)
            .unwrap_or_else(|refusal| self.outbox.refuse(refusal));
    }

    fn handle(self: &Arc<Self>, frame: &[u8]) -> Result<(), Refusal> {
        let broken = |rule: &str| {
            Refusal::for_now(
                format!("the client broke the protocol: {rule}"),
                "upgrade annal at both ends",
            )
        };
        let served = &self.served;
        let visitor = &self.session.visitor;
        served.require_serving()?;
        let message = decode(frame).ok_or_else(|| broken("a frame does not parse"))?;
        let principal = visitor
            .principal()
            .inspect_err(|_| self.take_last_answers(&message))?;
        // One that has been silent may have been passed over by a recall, even if no tick has cut
        // it off yet.
        let is_live =
            |lessee: &&mut Lessee| !self.is_over() && !lessee.is_silent(served.env.steady());
        match served
            .table
            .lock()
            .leases
            .lessees
            .get_mut(&self.session.id)
            .filter(is_live)
        {
            Some(lessee) => lessee.heard = served.env.steady(),
            None => return Err(Refusal::for_now("the session has lapsed", "connect again")),
        }
        match message {
            ToServer::Ping(clock) => {
                let left = |(expires, _): &(i64, _)| {
                    expires.saturating_sub(served.env.wall()).max(0) as u64 / 1_000_000
                };
                let term_millis = principal
                    .share
                    .as_ref()
                    .map_or(u64::MAX, left)
                    .min(served.term().as_millis() as u64);
                let usage = visitor.files.usage();
                let room_bytes = self.room_bytes(&principal);
                self.outbox.push(&ToClient::Pong {
                    clock,
                    term_millis,
                    usage,
                    room_bytes,
                });
            }
            ToServer::Reclaim { open, locks } => {
                if open.len() > MAX_OPEN_FILES
                    || locks.len() > MAX_LOCKS
                    || self.has_reclaimed.swap(true, Ordering::Relaxed)
                {
                    return Err(broken("it reclaims too much"));
                }
                self.reclaim(&principal.caller, open, locks);
                self.report_aside();
            }
            ToServer::Group { tag, owner, steps } => {
                if steps.len() > MAX_GROUP_STEPS || frame.len() > 64 << 10 {
                    return Err(broken("a group is too long"));
                } else if self.groups.fetch_add(1, Ordering::Relaxed) >= MAX_GROUPS_IN_FLIGHT {
                    return Err(broken("too many groups are in flight"));
                }
                served.submit(Job::new(self.clone(), tag, owner, steps));
            }
            ToServer::Changes { changes, .. } if changes.len() > MAX_CHANGES_PER_FRAME => {
                return Err(broken("a frame has too many changes"));
            }
            ToServer::Changes {
                resumes,
                sync,
                changes,
            } if frame.len() < 64 << 10 => self.apply(&principal, resumes, sync, changes),
            // A bulk copy gives way to those who browse.
            ToServer::Changes {
                resumes,
                sync,
                changes,
            } => served.env.in_background(|| {
                self.apply(&principal, resumes, sync, changes);
                served.env.rest();
            }),
            ToServer::Forget(node, lookups) => {
                visitor.files.forget(node, lookups.min(u32::MAX.into()))
            }
            ToServer::Goodbye => self.leave(),
        }
        Ok(())
    }

    /// Whoever has removed a user waits for these, and would otherwise wait out the lease.
    fn take_last_answers(&self, message: &ToServer) {
        let ToServer::Changes { changes, .. } = message else {
            return;
        };
        let mut table = self.served.table.lock();
        for numbered in changes {
            if let annal_wire::Change::Return(recall) = numbered.change {
                table.leases.take_back(self.session.id, recall);
            }
        }
        self.served.settle(table);
    }

    pub(crate) fn room_bytes(&self, principal: &Principal) -> u64 {
        let volume = &self.served.volume;
        (volume.free_bytes() / 4).min(volume.team().charge(principal.caller.uid, 0).unwrap_or(0))
    }

    fn reclaim(self: &Arc<Self>, caller: &Caller, open: Vec<NodeId>, locks: Vec<(NodeId, Lock)>) {
        let visitor = &self.session.visitor;
        let mut stream = self.session.stream.lock();
        if self.is_over() {
            return;
        }
        self.served
            .volume
            .team()
            .change_session(self.session.id, |record| record.has_lost_locks = false);
        let mut inspector = visitor.files.inspector(caller);
        let mut lost = Vec::new();
        for named in open {
            let node = visitor.translate(named);
            let is_held = stream.holds(node)
                || (inspector.rights(node).is_ok()
                    && stream
                        .hold(&visitor.files, caller, node, Holding::Reading)
                        .is_ok());
            if !is_held {
                lost.push(named);
            }
        }
        // After a crash, a file that was locked may be about to be made again.
        let record = self
            .served
            .volume
            .team()
            .session(self.session.id)
            .unwrap_or_default();
        let mut may_lock = |node: NodeId, lock: &Lock| {
            record.may_make(Ino(node.0))
                || inspector
                    .rights(node)
                    .is_ok_and(|held| crate::groups::may_lock(held, lock))
        };
        let locks: Vec<_> = locks
            .into_iter()
            .map(|(named, lock)| (named, lock, may_lock(visitor.translate(named), &lock)))
            .collect();
        let mut table = self.served.table.lock();
        table.remove(self.session.id, false);
        for (named, lock, is_allowed) in locks {
            let file = (visitor.space(), visitor.translate(named));
            if is_allowed
                && table
                    .locks
                    .in_the_way(file, self.session.id, &lock)
                    .is_none()
            {
                table.locks.set(file, self.session.id, lock);
            } else {
                lost.push(named);
            }
        }
        if !lost.is_empty() {
            self.outbox.push(&ToClient::NotReclaimed(lost));
        }
        drop(stream);
        self.served.settle(table);
    }

    fn leave(&self) {
        let volume = &self.served.volume;
        let mut stream = self.session.stream.lock();
        stream.close_files(&self.session.visitor.files, false);
        if stream.make_durable(volume).is_ok() {
            self.served.table.lock().remove(self.session.id, true);
            if volume.log().is_writable() {
                volume.team().end_session(self.session.id);
            }
        }
        drop(stream);
        self.served.settle(self.served.table.lock());
        self.outbox.close();
    }
}
