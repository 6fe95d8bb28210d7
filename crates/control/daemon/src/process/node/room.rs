//! Which volumes may be open on this server. Those that it is to hold get room in the order in
//! which they asked.

use std::time::{Duration, Instant};

use super::{Desk, Spare};

/// A keeper that waits asks many times in this span.
const PLACE_KEPT_FOR: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
pub(super) enum Room {
    Granted,
    /// Another volume is closing for it.
    Coming,
    Full,
}

pub(super) fn find(
    desks: &mut super::ByVolume,
    volume: &str,
    room: usize,
    is_to_hold: bool,
    now: Instant,
) -> Room {
    let waits_since = |desk: &Desk| {
        desk.waiting
            .filter(|(_, last)| now < *last + PLACE_KEPT_FOR)
            .map(|(since, _)| since)
    };
    let had_room = desks[volume].has_room;
    let since = waits_since(&desks[volume])
        .filter(|_| is_to_hold)
        .unwrap_or(now);
    let before = desks
        .values()
        .filter(|desk| desk.has_room || waits_since(desk).is_some_and(|other| other < since));
    let lacking = if had_room {
        0
    } else {
        (before.count() + 1).saturating_sub(room)
    };
    let found = if lacking == 0 {
        Room::Granted
    } else if lacking <= desks.values().filter(|desk| desk.must_yield).count() {
        Room::Coming
    } else {
        let may_yield = |spare: Spare| is_to_hold || matches!(spare, Spare::UnusedSince(_));
        let spare = desks
            .values_mut()
            .filter(|desk| !desk.must_yield && desk.spare.is_some_and(may_yield));
        spare
            .min_by_key(|desk| desk.spare)
            .map_or(Room::Full, |desk| {
                desk.must_yield = true;
                desk.is_rung = true;
                Room::Coming
            })
    };
    let desk = desks.get_mut(volume).expect("only its keeper removes it");
    desk.spare = (lacking == 0 && !is_to_hold).then_some(Spare::Standby);
    desk.has_room = lacking == 0;
    desk.waiting = (lacking > 0 && is_to_hold).then_some((since, now));
    found
}

/// The first opening of a volume stretches the passphrase, one at a time. Clients must not queue
/// behind standbys for that.
pub(super) fn is_quiet(desks: &super::ByVolume) -> bool {
    desks
        .values()
        .all(|desk| !desk.has_room || desk.served.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_that_waits_has_one_close_for_it_and_none_is_overtaken() {
        let mut desks = super::super::ByVolume::default();
        let mut now = Instant::now();
        desks.extend(["x", "y", "a", "b", "c"].map(|name| (name.into(), Desk::default())));
        let mut ask = |desks: &mut _, volume| {
            now += Duration::from_millis(1);
            find(desks, volume, 2, true, now)
        };
        for volume in ["x", "y"] {
            assert_eq!(ask(&mut desks, volume), Room::Granted);
            desks.get_mut(volume).unwrap().spare = Some(Spare::Standby);
        }
        assert_eq!(
            ["a", "b", "c"].map(|volume| ask(&mut desks, volume)),
            [Room::Coming, Room::Coming, Room::Full]
        );
        assert!(desks["x"].must_yield && desks["y"].must_yield);
        desks.remove("y");
        assert_eq!(
            ["c", "b", "a"].map(|volume| ask(&mut desks, volume)),
            [Room::Full, Room::Coming, Room::Granted]
        );
    }
}
