//! The process behind `annal serve --cluster`.
//!
//! An idle volume is only a key in etcd. One that is wanted here has a [`Desk`], where clients ask
//! for it, and a thread, its keeper, which alone opens it, closes it and hands it over.

mod directory;
mod follower;
mod keeper;
mod room;
mod writer;

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use annal_api::{Passphrase, Result};
use annal_cluster::{Holder, Map, Member, Place, Tenure};
use annal_log::HeadStart;
use annal_server::Served;
use annal_wire::{Identity, Refusal};
use parking_lot::{Condvar, Mutex};

use super::server::{ReleaseMemory, TICK};
use crate::Plan;

/// How long a server that is stopping waits for others to take its volumes.
const HAND_OVER_WITHIN: Duration = Duration::from_secs(20);

pub struct Node {
    member: Arc<Member>,
    passphrase: Passphrase,
    /// For each volume, apart from its location.
    plan: Plan,
    /// How many volumes may be open.
    room: usize,
    /// The key that the servers share.
    cluster: [u8; 32],
    desks: Mutex<Desks>,
    changed: Condvar,
    /// By a volume's identity.
    head_starts: Mutex<BTreeMap<String, HeadStart>>,
}

#[derive(Default)]
struct Desks {
    by_volume: ByVolume,
    is_stopping: bool,
}

type ByVolume = BTreeMap<String, Desk>;

/// What a volume's keeper shares with its clients, and with the other keepers.
#[derive(Clone, Default)]
struct Desk {
    served: Option<Arc<Served>>,
    /// When a client last asked the holder for it, and when one asked to mount it.
    asked: Option<Instant>,
    asked_to_mount: Option<Instant>,
    /// When a client last asked a follower for it, and when the follower's last catching up began.
    asked_to_read: Option<Instant>,
    caught_up: Option<Instant>,
    refusal: Option<Refusal>,
    has_room: bool,
    /// When it first and last asked in vain for room to hold the volume.
    waiting: Option<(Instant, Instant)>,
    /// Set while its room could be done without. The least goes first.
    spare: Option<Spare>,
    /// It stays set until the room is free, so that one need closes one volume.
    must_yield: bool,
    /// Its keeper has something to look at.
    is_rung: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Spare {
    UnusedSince(Instant),
    /// A client that is away may have changes for it.
    Awaited,
    Standby,
    /// They can go to the holder.
    Readers,
}

fn is_within(time: Option<Instant>, span: Duration) -> bool {
    time.is_some_and(|time| time.elapsed() < span)
}

/// The volume's record, if it is this server that holds it.
fn held<'a>(map: &'a Map, volume: &str, tenure: Option<Tenure>) -> Option<&'a Holder> {
    map.holders
        .get(volume)
        .filter(|holder| Some(holder.lease) == tenure.map(|tenure| tenure.lease))
        .map(|holder| &holder.value)
}

impl Node {
    pub fn new(
        member: Arc<Member>,
        passphrase: Passphrase,
        plan: Plan,
        room: usize,
        identity: &Identity,
    ) -> Arc<Self> {
        let (desks, changed, head_starts) = Default::default();
        Arc::new(Self {
            member,
            passphrase,
            plan,
            room,
            cluster: identity.public().0,
            desks,
            changed,
            head_starts,
        })
    }

    /// Returns once the process has been asked to end, and its volumes are with others or closed.
    pub fn run(
        self: &Arc<Self>,
        identity: Identity,
        socket: TcpListener,
        release_memory: ReleaseMemory,
        ready: impl FnOnce(),
    ) -> Result<()> {
        let (stop, is_stopped) = mpsc::channel();
        super::on_signal(move || _ = stop.send(())).inspect_err(|_| self.member.leave())?;
        super::server::listen(
            Arc::new(directory::Front::new(self.clone())),
            identity,
            socket,
            self.plan.state_root.clone(),
            release_memory,
        );
        let node = self.clone();
        std::thread::spawn(move || {
            while !node.desks.lock().is_stopping {
                let view = node.member.view();
                node.tend(&view.0, &view.1);
                node.member.await_change(&view.0, 5 * TICK);
            }
        });
        ready();
        super::tell_systemd_ready();
        let _ = is_stopped.recv();
        self.hand_over_all();
        let mut desks = self.desks.lock();
        desks.is_stopping = true;
        self.changed
            .wait_while(&mut desks, |desks| !desks.by_volume.is_empty());
        self.member.leave();
        Ok(())
    }

    fn hand_over_all(&self) {
        let member = &self.member;
        let deadline = Instant::now() + HAND_OVER_WITHIN;
        while let Some(view) = member
            .fresh_view(5 * TICK)
            .filter(|_| Instant::now() < deadline)
        {
            let map = &view.0;
            let own = &member.name;
            let has_taker = map
                .nodes
                .iter()
                .any(|(name, node)| name != own && !node.is_draining);
            if map.nodes.get(own).is_some_and(|node| !node.is_draining) {
                let _it_is_tried_again = map.set_draining(&member.etcd, own, true);
            } else if !has_taker || map.holders.values().all(|holder| holder.node != *own) {
                return;
            }
            member.await_change(map, TICK);
        }
    }

    /// Changes a volume's desk, and sees that it has a keeper.
    fn ring(self: &Arc<Self>, desks: &mut Desks, volume: &str, change: impl FnOnce(&mut Desk)) {
        if !desks.by_volume.contains_key(volume) && !desks.is_stopping {
            desks.by_volume.insert(volume.into(), Desk::default());
            let keeper = keeper::Keeper::new(self.clone(), volume);
            std::thread::spawn(move || keeper.run());
        }
        if let Some(desk) = desks.by_volume.get_mut(volume) {
            change(desk);
            desk.is_rung = true;
            self.changed.notify_all();
        }
    }

    /// Does what the plan asks of this server for the volumes that have no keeper. A change that
    /// fails is tried again, and one that races with a new keeper fails, since that writes the
    /// holder's record before it opens anything.
    fn tend(self: &Arc<Self>, map: &Map, plan: &BTreeMap<String, Place>) {
        let etcd = &self.member.etcd;
        let own = &self.member.name;
        let tenure = self.member.tenure();
        if map.nodes.get(own).map(|node| node.lease) != tenure.map(|tenure| tenure.lease)
            || tenure.is_none()
        {
            return;
        }
        let identities: std::collections::BTreeSet<_> = map
            .volumes
            .values()
            .map(|volume| &volume.identity)
            .collect();
        self.head_starts
            .lock()
            .retain(|identity, _| identities.contains(identity));
        let removed = map
            .holders
            .keys()
            .chain(map.standbys.keys())
            .filter(|volume| !plan.contains_key(*volume));
        let mut volumes: Vec<&String> = plan.keys().chain(removed).collect();
        volumes.sort_by_key(|volume| !map.is_active(volume));
        for volume in volumes {
            let place = plan.get(volume);
            let holder = held(map, volume, tenure);
            let is_orphan = !map.holders.contains_key(volume)
                && place.is_some_and(|place| place.holder == *own);
            let is_standby = place.is_some_and(|place| place.standby.as_ref() == Some(own))
                || map
                    .standbys
                    .get(volume)
                    .is_some_and(|standby| standby.value == *own);
            let mut desks = self.desks.lock();
            let is_kept = is_standby
                || holder.is_some_and(|holder| holder.is_active || holder.is_open)
                || desks.by_volume.contains_key(volume);
            if is_kept {
                self.ring(&mut desks, volume, |_| {});
            }
            drop(desks);
            let next = |place: &Place| Holder {
                node: place.holder.clone(),
                is_active: map.is_active(volume),
                ..Holder::default()
            };
            let is_leaving =
                holder.is_some() && !is_kept && place.is_none_or(|place| place.holder != *own);
            if (is_orphan || is_leaving)
                && map
                    .set_holder(etcd, volume, place.map(next).as_ref())
                    .is_err()
            {
                return;
            }
        }
    }
}
