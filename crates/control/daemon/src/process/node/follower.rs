//! What a keeper does while another server holds the volume: it stands by, or serves readers, or
//! both.

use std::time::{Duration, Instant};

use annal_cluster::{Map, Place, Tenure};

use super::keeper::{ASKED_LATELY, Keeper};
use super::writer::ACTIVE_FOR;
use super::{Spare, is_within};

const CATCH_UP_EVERY: Duration = Duration::from_secs(2);

impl Keeper {
    pub(super) fn step_as_follower(
        &mut self,
        map: &Map,
        place: Option<&Place>,
        tenure: Tenure,
    ) -> bool {
        let own = self.node.member.name.clone();
        let volume = self.volume.clone();
        let (asked, caught_up, must_yield) =
            self.at_desk(|desk| (desk.asked_to_read, desk.caught_up, desk.must_yield));
        let is_asked = asked > caught_up && is_within(asked, 4 * ASKED_LATELY)
            || is_within(asked, ASKED_LATELY);
        let is_read = is_asked
            || self
                .open
                .as_ref()
                .is_some_and(|open| open.served.is_mounted());
        self.last_read = is_read
            .then(Instant::now)
            .or(self.last_read)
            .filter(|_| !must_yield);
        let has_readers = place.is_some() && is_within(self.last_read, ACTIVE_FOR);
        let is_standby = place.is_some_and(|place| place.standby.as_ref() == Some(&own));
        let is_next = place.is_some_and(|place| place.holder == own);
        // The volume is about to be claimed, which takes less time than to follow it.
        let is_heir = !map.holders.contains_key(&volume) && is_next;

        if must_yield || !(is_standby || has_readers) {
            self.close();
            // Whoever asked for the room must get it first.
            self.yielded = must_yield.then(Instant::now).or(self.yielded);
        } else if self.open.is_none()
            && !is_heir
            && self.may_open(
                is_read || is_next,
                is_next && !place.is_some_and(|place| place.is_optional),
            )
        {
            self.open(map, tenure, false);
        }
        let is_open = self.open.is_some();
        if is_open {
            let spare = self
                .last_read
                .filter(|_| !is_standby)
                .map_or(Spare::Standby, Spare::UnusedSince);
            self.offer_room((!is_next).then_some(if is_read { Spare::Readers } else { spare }));
        }
        if is_open
            && is_standby
            && map
                .standbys
                .get(&volume)
                .is_none_or(|standby| standby.value != own)
        {
            self.change(|etcd| map.set_standby(etcd, &volume, Some(&own)));
        }
        if is_open && has_readers && (asked > caught_up || !is_within(caught_up, CATCH_UP_EVERY)) {
            self.catch_up(map);
        }
        self.resign_as_follower(
            map,
            is_standby && (is_open || is_heir),
            is_open && has_readers,
        ) || is_standby
            || has_readers
    }

    fn catch_up(&mut self, map: &Map) {
        let own = &self.node.member.name;
        let volume = &self.volume;
        let is_listed = map
            .readers
            .get(volume)
            .is_some_and(|nodes| nodes.contains(own));
        let was_announced = is_listed && self.open.as_ref().is_some_and(|open| open.is_announced);
        if !was_announced && !self.change(|etcd| map.set_reader(etcd, volume, own, true)) {
            return;
        }
        let Some(open) = &mut self.open else { return };
        open.is_announced = true;
        let began = Instant::now();
        // A failure shows in the volume's log, and its clients are sent away once their term has
        // run out.
        let refusal = open
            .served
            .catch_up()
            .err()
            .map(|error| annal_wire::Refusal::for_now(error, ""));
        self.announce(|desk| {
            desk.caught_up = refusal.is_none().then_some(began).or(desk.caught_up);
            desk.refusal = refusal;
        });
    }

    /// Takes this server out of the map where it no longer is what that says. Returns whether there
    /// was such a place.
    pub(super) fn resign_as_follower(
        &mut self,
        map: &Map,
        is_standby: bool,
        has_readers: bool,
    ) -> bool {
        let own = &self.node.member.name;
        let volume = &self.volume;
        let was_standby = !is_standby
            && map
                .standbys
                .get(volume)
                .is_some_and(|standby| standby.value == *own);
        let had_readers = !has_readers
            && map
                .readers
                .get(volume)
                .is_some_and(|nodes| nodes.contains(own));
        for open in self.open.iter_mut() {
            open.is_announced &= has_readers;
        }
        if was_standby {
            self.change(|etcd| map.set_standby(etcd, volume, None));
        }
        if had_readers {
            self.change(|etcd| map.set_reader(etcd, volume, own, false));
        }
        was_standby || had_readers
    }
}
