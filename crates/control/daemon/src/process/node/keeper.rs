//! The thread that has charge of one volume on one server, and how it gets room, opens and closes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use annal_api::{Failure, Result, state};
use annal_cluster::{Map, Member, Tenure};
use annal_server::{Served, Tenancy};
use annal_volume::Volume;
use annal_wire::{LEASE_TERM, Refusal};

use super::room::Room;
use super::{Desk, Node, Spare, held, is_within};
use crate::process::server::{TICK, share_out};
use crate::{Plan, Session, health};

/// A client that has asked is on its way in, or will ask again.
pub(super) const ASKED_LATELY: Duration = Duration::from_secs(1);
/// After a volume did not open: for a client that waits, and for a standby.
const RETRY_AFTER: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));
/// How long after a failure the volume is kept away from this server. Then it may try again, as a
/// standby first.
const UNFIT_FOR: Duration = Duration::from_secs(30);
/// Likewise after it found no room here, so that it tries the other servers.
const CROWDED_FOR: Duration = Duration::from_secs(8);
/// Stores that hang must not keep a volume from the next server.
const CLOSE_WITHIN: Duration = Duration::from_secs(15);

pub(super) struct Keeper {
    pub node: Arc<Node>,
    pub volume: String,
    pub open: Option<Open>,
    /// When it last failed to open or write the volume, and when it last gave up its room.
    failed: Option<Instant>,
    pub yielded: Option<Instant>,
    /// When it last held the volume and had no room to open it.
    crowded: Option<Instant>,
    pub writer: Option<super::writer::Memory>,
    pub last_read: Option<Instant>,
    /// The disk cache, whose limit is shared out among the open volumes.
    cache: Option<std::path::PathBuf>,
}

pub(super) struct Open {
    pub served: Arc<Served>,
    pub is_writer: bool,
    /// For a follower: whether the holder can see that it has readers.
    pub is_announced: bool,
    pub since: Instant,
    tenure: Tenure,
    identity: String,
    /// Without it the volume would not flush, checkpoint, collect or follow by itself.
    _session: Session,
}

struct Tenant {
    member: Arc<Member>,
    volume: String,
    tenure: Tenure,
}

impl Tenancy for Tenant {
    fn is_valid(&self) -> bool {
        self.member.tenure() == Some(self.tenure)
    }

    fn has_readers_elsewhere(&self) -> bool {
        self.member.has_readers_elsewhere(&self.volume, LEASE_TERM)
    }
}

impl Keeper {
    pub fn new(node: Arc<Node>, volume: &str) -> Self {
        Self {
            node,
            volume: volume.into(),
            open: None,
            failed: None,
            yielded: None,
            crowded: None,
            writer: None,
            last_read: None,
            cache: None,
        }
    }

    pub fn run(mut self) {
        let node = self.node.clone();
        let volume = self.volume.clone();
        loop {
            let is_needed = self.step();
            if let Some(cache) = self.cache.take_if(|_| self.open.is_none() && !is_needed) {
                let _ = std::fs::remove_dir_all(cache);
            }
            let mut desks = node.desks.lock();
            let is_done = desks.is_stopping || !(is_needed || desks.by_volume[&volume].is_rung);
            if self.open.is_none() && is_done {
                desks.by_volume.remove(&volume);
                node.changed.notify_all();
                return;
            }
            node.changed.wait_while_for(
                &mut desks,
                |desks| !desks.by_volume[&volume].is_rung,
                TICK,
            );
        }
    }

    pub fn at_desk<T>(&self, work: impl FnOnce(&mut Desk) -> T) -> T {
        work(
            self.node
                .desks
                .lock()
                .by_volume
                .get_mut(&self.volume)
                .expect("only its keeper removes it"),
        )
    }

    /// Like [`Self::at_desk`], for what clients wait for.
    pub fn announce(&self, change: impl FnOnce(&mut Desk)) {
        self.at_desk(change);
        self.node.changed.notify_all();
    }

    /// Returns whether there is more to do, even with the volume closed.
    fn step(&mut self) -> bool {
        let is_due_again = self.failed.is_some() && !is_within(self.failed, RETRY_AFTER.0);
        self.at_desk(|desk| {
            desk.is_rung = false;
            desk.refusal.take_if(|_| is_due_again);
        });
        let view = self.node.member.view();
        let tenure = self.node.member.tenure();
        let map = &view.0;
        let place = view.1.get(&self.volume);
        let holder = held(map, &self.volume, tenure);
        let is_stopping = self.node.desks.lock().is_stopping;
        if let Some(open) = &self.open {
            open.served.tick();
            let is_lost =
                open.is_writer && (holder.is_none() || !open.served.volume.log().is_writable());
            if open.served.has_failed() && !is_lost {
                self.abandon();
                self.fail(map, "its stores do not take writes");
                return true;
            } else if is_lost || Some(open.tenure) != tenure {
                tracing::warn!(
                    "{}: stopped serving, as another server may have it",
                    self.volume
                );
                self.abandon();
            } else if is_stopping
                || map
                    .volumes
                    .get(&self.volume)
                    .is_none_or(|volume| volume.identity != open.identity)
            {
                self.close();
            }
        }
        if holder.is_none() {
            self.writer = None;
        }
        let is_needed = match (tenure.filter(|_| !is_stopping), holder) {
            (None, _) => false,
            (Some(tenure), Some(holder)) => self.step_as_holder(map, place, holder, tenure),
            (Some(tenure), None) => self.step_as_follower(map, place, tenure),
        };
        if self.open.is_none() {
            self.at_desk(|desk| {
                desk.has_room = false;
                desk.spare = None;
                desk.must_yield = false;
            });
        }
        let is_unfit = (is_within(self.failed, UNFIT_FOR) || is_within(self.crowded, CROWDED_FOR))
            && place.is_some();
        let is_stale =
            tenure.is_some() && is_unfit != map.is_unfit(&self.volume, &self.node.member.name);
        if is_stale {
            self.change(|etcd| map.set_unfit(etcd, &self.volume, &self.node.member.name, is_unfit));
        }
        is_needed || is_unfit || is_stale
    }

    /// Clients are refused only if no other server is left to try.
    fn fail(&mut self, map: &Map, cause: &str) {
        let own = &self.node.member.name;
        tracing::error!("{}: cannot serve it: {cause}", self.volume);
        self.failed = Some(Instant::now());
        self.change(|etcd| map.set_unfit(etcd, &self.volume, own, true));
        let is_left_here = self
            .node
            .member
            .view()
            .1
            .get(&self.volume)
            .is_some_and(|place| place.holder == *own);
        // The cause may name a store, and whoever asks has not been let in yet.
        let hint = "see its log; it must reach the stores, have their passphrase, and find no other \
             writer";
        let refusal = Refusal::for_now(format!("the server {own} cannot open the volume"), hint);
        self.announce(|desk| {
            desk.refusal = Some(Refusal {
                is_passing: !is_left_here,
                ..refusal
            })
        });
    }

    /// Makes a change to the map, and returns whether it was made. The next step sees the result.
    pub fn change(
        &self,
        change: impl FnOnce(&annal_cluster::Etcd) -> annal_cluster::Result<bool>,
    ) -> bool {
        let is_made = change(&self.node.member.etcd) == Ok(true);
        self.node.member.fresh_view(ASKED_LATELY);
        self.at_desk(|desk| desk.is_rung |= is_made);
        is_made
    }

    /// Says whether its room could be done without, and so turns down a demand for that if it is in
    /// use.
    pub fn offer_room(&self, spare: Option<Spare>) {
        self.at_desk(|desk| {
            desk.spare = spare;
            desk.must_yield = desk.must_yield && spare.is_some();
        });
    }

    pub fn may_open(&mut self, is_for_clients: bool, is_to_hold: bool) -> bool {
        if is_within(
            self.failed.max(self.yielded),
            if is_for_clients {
                RETRY_AFTER.0
            } else {
                RETRY_AFTER.1
            },
        ) {
            return false;
        }
        let node = &self.node;
        let mut desks = self.node.desks.lock();
        if !is_for_clients && !super::room::is_quiet(&desks.by_volume) {
            return false;
        }
        let room = super::room::find(
            &mut desks.by_volume,
            &self.volume,
            node.room,
            is_to_hold,
            Instant::now(),
        );
        let refusal = (room == Room::Full).then(|| {
            let name = &node.member.name;
            let room = node.room;
            let cause =
                format!("the server {name} has room for {room} open volumes, and all are in use");
            Refusal::passing(cause, "add a server, or raise `annal serve --memory`")
        });
        if let Some(refusal) = refusal.as_ref().filter(|_| self.writer.is_some()) {
            if !is_within(self.crowded, CROWDED_FOR) {
                tracing::warn!("{}: {}", self.volume, refusal.cause);
            }
            self.crowded = Some(Instant::now());
        }
        desks
            .by_volume
            .get_mut(&self.volume)
            .expect("only its keeper removes it")
            .refusal = refusal;
        node.changed.notify_all();
        room == Room::Granted
    }

    /// A follower that is open gives way to the writer, and passes on what it has read of the
    /// journal.
    pub fn open(&mut self, map: &Map, tenure: Tenure, is_writer: bool) {
        let Some(volume) = map.volumes.get(&self.volume) else {
            return;
        };
        let _followed = self
            .open
            .as_ref()
            .map(|follower| follower.served.volume.log().clone());
        self.abandon();
        let node = &self.node;
        let began = Instant::now();
        let mut plan = Plan {
            location: volume.location.clone(),
            writing: is_writer,
            ..node.plan.clone()
        };
        let clients_bytes = share_out(&mut plan);
        let head_start = node.head_starts.lock().get(&volume.identity).cloned();
        match plan
            .open_for(&node.passphrase, Some(node.cluster), head_start)
            .and_then(require_whole)
        {
            Ok(session) => {
                let log = session.volume.log();
                node.head_starts.lock().extend(
                    log.head_start()
                        .map(|start| (volume.identity.clone(), start)),
                );
                let tenant = Tenant {
                    member: node.member.clone(),
                    volume: self.volume.clone(),
                    tenure,
                };
                let served =
                    Served::for_cluster(session.volume.clone(), clients_bytes, Box::new(tenant));
                if let Some(command) = plan.options.on_health.filter(|_| is_writer) {
                    health::watch(Arc::downgrade(&session.volume), command);
                }
                let role = if is_writer { "holding" } else { "following" };
                tracing::info!("{}: {role} it, after {:.2?}", self.volume, began.elapsed());
                self.announce(|desk| {
                    desk.served = Some(served.clone());
                    desk.refusal = None;
                });
                let identity = volume.identity.clone();
                self.cache = Some(
                    state::VolumeState::of(&node.plan.state_root, log.keys().volume()).cache_path(),
                );
                let since = Instant::now();
                let _session = session;
                self.open = Some(Open {
                    served,
                    is_writer,
                    is_announced: false,
                    tenure,
                    identity,
                    since,
                    _session,
                });
                self.failed = None;
                self.crowded = None;
            }
            Err(failure) => self.fail(map, failure.cause()),
        }
    }

    /// Nobody else is let in.
    pub fn withdraw(&mut self) -> Option<Open> {
        self.at_desk(|desk| {
            desk.served = None;
            desk.caught_up = None;
            desk.spare = None;
        });
        self.open.take()
    }

    /// Clients keep what is not durable, and send it to the next server.
    pub fn abandon(&mut self) {
        if let Some(open) = self.withdraw() {
            open.served.abandon();
        }
    }

    /// Leaves the volume quick to open, also for a program outside the cluster.
    pub fn close(&mut self) {
        self.let_go(CLOSE_WITHIN, Volume::close);
    }

    /// Sends the clients away, and gives `finish` some time before it abandons the volume.
    pub fn let_go(&mut self, patience: Duration, finish: fn(&Volume) -> annal_volume::Result<()>) {
        let Some(open) = self.withdraw() else { return };
        let (report, finished) = std::sync::mpsc::channel();
        let served = open.served.clone();
        std::thread::spawn(move || {
            served.close(Duration::ZERO);
            let _ = report.send(finish(&served.volume).map_err(|error| error.to_string()));
        });
        if let Err(cause) = finished
            .recv_timeout(patience)
            .unwrap_or(Err("the stores are too slow".into()))
        {
            tracing::warn!(
                "{}: leaving the last changes for clients to send again: {cause}",
                self.volume
            );
        }
        open.served.abandon();
    }
}

/// A volume with too few stores opens read-only. Another attempt may find them.
fn require_whole(session: Session) -> Result<Session> {
    session
        .volume
        .log()
        .read_only_reason()
        .map_or(Ok(session), |reason| {
            Err(Failure::new(reason, "reconnect the stores"))
        })
}
