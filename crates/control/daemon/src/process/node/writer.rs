//! What a keeper does while its server holds the volume.

use std::time::{Duration, Instant};

use annal_cluster::{Holder, Map, Place, Tenure};

use super::keeper::{ASKED_LATELY, Keeper};
use super::{Spare, is_within};

/// How long a volume counts as active after its last mount.
pub(super) const ACTIVE_FOR: Duration = Duration::from_secs(30);
/// Unless its room is needed. Each opening leaves two small objects in the stores for good.
const OPEN_FOR: Duration = Duration::from_secs(600);
/// How long the next holder has to get ready when this server is being drained.
const READY_WITHIN: Duration = Duration::from_secs(10);
/// For the last changes before a move. Clients still have them.
const SYNC_WITHIN: Duration = Duration::from_secs(3);
/// An open volume moves for the sake of balance only once that has been wanted for this long.
const BALANCE_AFTER: Duration = Duration::from_secs(30);

pub(super) struct Memory {
    last_mounted: Option<Instant>,
    last_used: Instant,
    leaving_since: Option<Instant>,
}

impl Keeper {
    pub(super) fn step_as_holder(
        &mut self,
        map: &Map,
        place: Option<&Place>,
        holder: &Holder,
        tenure: Tenure,
    ) -> bool {
        let now = Instant::now();
        let volume = self.volume.clone();
        let (is_asked, is_asked_to_mount, must_yield) = self.at_desk(|desk| {
            (
                is_within(desk.asked, ASKED_LATELY),
                is_within(desk.asked_to_mount, ASKED_LATELY),
                desk.must_yield,
            )
        });
        let served = self
            .open
            .as_ref()
            .filter(|open| open.is_writer)
            .map(|open| &open.served);
        let is_open = served.is_some();
        let is_mounted = is_asked_to_mount || served.is_some_and(|served| served.is_mounted());
        let has_commands = served.is_some_and(|served| served.has_commands());
        let is_used = is_asked || is_mounted || has_commands;
        // Whoever only asks may be a stranger, so that claims the room just for long enough to be
        // let in.
        let is_new = self
            .open
            .as_ref()
            .is_none_or(|open| open.since.elapsed() < ASKED_LATELY);
        let needs_room =
            (is_used && is_new) || has_commands || served.is_some_and(|served| served.is_mounted());
        let is_awaited = served.is_some_and(|served| served.may_have_unsent());

        let fresh = Memory {
            last_mounted: holder.is_active.then_some(now),
            last_used: now,
            leaving_since: None,
        };
        let memory = self.writer.get_or_insert(fresh);
        let is_yielding = must_yield && !needs_room;
        memory.last_mounted = is_mounted
            .then_some(now)
            .or(memory.last_mounted)
            .filter(|_| !is_yielding);
        memory.last_used = if is_used { now } else { memory.last_used };
        let next = place.filter(|place| place.holder != holder.node);
        memory.leaving_since = next.and(memory.leaving_since.or(Some(now)));
        let is_active = is_within(memory.last_mounted, ACTIVE_FOR);
        let last_used = memory.last_used;
        let waited = memory
            .leaving_since
            .map_or(Duration::ZERO, |since| now - since);

        if place.is_none() {
            self.change(|etcd| map.set_holder(etcd, &volume, None));
            return false;
        } else if let Some(next) = next.filter(|_| is_active == holder.is_active) {
            let is_ready = !is_active
                || map
                    .standbys
                    .get(&volume)
                    .is_some_and(|standby| standby.value == next.holder);
            let is_due = if next.is_optional {
                is_ready && waited > BALANCE_AFTER && !has_commands && (is_active || !is_awaited)
            } else {
                is_ready
                    || (waited > READY_WITHIN
                        && map
                            .nodes
                            .get(&holder.node)
                            .is_none_or(|own| own.is_draining))
            };
            // One that is followed here opens sooner than anywhere else.
            let is_at_home = is_open || (next.is_optional && self.open.is_some());
            if is_due || !is_at_home {
                self.hand_over(
                    map,
                    &Holder {
                        node: next.holder.clone(),
                        is_active,
                        is_open: false,
                    },
                );
                return true;
            }
        }

        if is_open && (is_yielding || (now > last_used + OPEN_FOR && !is_awaited)) {
            self.close();
        } else if is_open {
            let spare = if is_awaited {
                Spare::Awaited
            } else {
                Spare::UnusedSince(last_used)
            };
            self.offer_room((!needs_room).then_some(spare));
        } else if !is_active && !is_asked {
            self.close();
        } else if is_active == holder.is_active && self.may_open(true, true) {
            // A volume that has only now become active is placed anew first. This write proves that
            // it is still here.
            if self.change(|etcd| map.set_holder(etcd, &volume, Some(holder))) {
                self.open(map, tenure, true);
            }
            return true;
        }

        let is_open = self.open.as_ref().is_some_and(|open| open.is_writer);
        let record = Holder {
            node: holder.node.clone(),
            is_active,
            is_open,
        };
        if record != *holder {
            self.change(|etcd| map.set_holder(etcd, &volume, Some(&record)));
        } else {
            self.resign_as_follower(map, is_active && !is_open, false);
        }
        is_active || is_asked || record != *holder
    }

    fn hand_over(&mut self, map: &Map, next: &Holder) {
        if !next.is_active {
            self.close();
        } else {
            // A checkpoint would keep the clients waiting, and the next holder has followed the
            // journal.
            self.let_go(SYNC_WITHIN, annal_volume::Volume::sync);
        }
        if self.change(|etcd| map.set_holder(etcd, &self.volume, Some(next))) {
            tracing::info!("{}: handed to {}", self.volume, next.node);
        }
    }
}
