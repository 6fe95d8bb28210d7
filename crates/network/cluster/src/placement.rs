//! Where each volume should be. It depends on the map alone, so the servers agree without talking.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::Map;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub holder: String,
    /// If the volume is active and is to change hands, this is its next holder, which gets ready by
    /// following it.
    pub standby: Option<String>,
    /// It is to move only for the sake of balance, which can wait.
    pub is_optional: bool,
}

#[derive(Default)]
struct Load {
    active: usize,
    standbys: usize,
    all: usize,
    room: usize,
}

impl Load {
    /// In millionths of its room.
    fn share(&self, volumes: usize) -> usize {
        volumes * 1_000_000 / self.room.max(1)
    }
}

struct Planner<'a> {
    map: &'a Map,
    /// Of the servers that take volumes.
    loads: BTreeMap<&'a str, Load>,
    holders: BTreeMap<&'a str, (&'a str, bool)>,
}

/// It has a place for each volume, unless no server is running.
pub fn plan(map: &Map) -> BTreeMap<String, Place> {
    let takers = map.nodes.iter().filter(|(_, node)| !node.is_draining);
    let loads = takers
        .map(|(name, node)| {
            (
                &name[..],
                Load {
                    room: node.room,
                    ..Load::default()
                },
            )
        })
        .collect();
    let mut planner = Planner {
        map,
        loads,
        holders: BTreeMap::new(),
    };
    planner.place_all();
    while planner.even_out(true) || planner.even_out(false) {}
    planner.add_standbys()
}

impl<'a> Planner<'a> {
    fn taker(&self, volume: &str, node: Option<&'a String>) -> Option<&'a str> {
        node.map(String::as_str)
            .filter(|node| self.loads.contains_key(node) && !self.map.is_unfit(volume, node))
    }

    fn present_holder(&self, volume: &str) -> Option<&'a String> {
        self.map.holders.get(volume).map(|holder| &holder.node)
    }

    fn pin(&self, volume: &str) -> Option<&'a str> {
        self.taker(volume, self.map.pins.get(volume).map(|pin| &pin.value))
    }

    fn standby(&self, volume: &str) -> Option<&'a str> {
        self.taker(
            volume,
            self.map.standbys.get(volume).map(|standby| &standby.value),
        )
    }

    fn assign(&mut self, volume: &'a str, node: &'a str, is_optional: bool) {
        let active = usize::from(self.map.is_active(volume));
        if let Some(old) = self
            .holders
            .insert(volume, (node, is_optional))
            .and_then(|(old, _)| self.loads.get_mut(old))
        {
            old.active -= active;
            old.all -= 1;
        }
        if let Some(new) = self.loads.get_mut(node) {
            new.active += active;
            new.all += 1;
        }
    }

    /// What an active or an idle volume adds to.
    fn weight(load: &Load, is_active: bool, more: isize) -> usize {
        load.share((if is_active { load.active } else { load.all }).saturating_add_signed(more))
    }

    fn lightest(&self, is_active: bool, is_fit: impl Fn(&str) -> bool) -> Option<&'a str> {
        let weight = |(_, load): &(&&'a str, &Load)| (Self::weight(load, is_active, 1), load.all);
        self.loads
            .iter()
            .filter(|(node, _)| is_fit(node))
            .min_by_key(weight)
            .map(|(node, _)| *node)
    }

    fn place_all(&mut self) {
        let mut homeless = Vec::new();
        for volume in self.map.volumes.keys() {
            match self
                .pin(volume)
                .or(self.taker(volume, self.present_holder(volume)))
                .or(self.standby(volume))
            {
                Some(node) => self.assign(volume, node, false),
                None => homeless.push(volume),
            }
        }
        for volume in homeless {
            // If all are draining or unfit, to be served matters more.
            let anywhere = self
                .present_holder(volume)
                .or(self.map.nodes.keys().next())
                .map(String::as_str);
            if let Some(node) = self
                .lightest(self.map.is_active(volume), |node| {
                    !self.map.is_unfit(volume, node)
                })
                .or(anywhere)
            {
                self.assign(volume, node, false);
            }
        }
    }

    /// Moves one volume, if the server that it leaves is then still no lighter than the one that it
    /// goes to.
    fn even_out(&mut self, is_active: bool) -> bool {
        let Some(lightest) = self.lightest(is_active, |_| true) else {
            return false;
        };
        let least = Self::weight(&self.loads[lightest], is_active, 1);
        let judge = |(volume, (node, _)): (&&'a str, &(&'a str, bool))| {
            let holder = self.map.holders.get(*volume)?;
            let left = Self::weight(self.loads.get(node)?, is_active, -1);
            let may_move =
                holder.node == *node && holder.is_active == is_active && self.pin(volume).is_none();
            let may_move = may_move && !self.map.is_unfit(volume, lightest);
            // One that is not open yet moves for nothing. One whose move has been prepared must
            // stay the choice.
            let ease = (
                !holder.is_open,
                self.standby(volume) == Some(lightest),
                Reverse(*volume),
            );
            (may_move && left >= least).then_some(((ease.0, left, ease), *volume))
        };
        let chosen = self.holders.iter().filter_map(judge).max();
        chosen
            .map(|(_, volume)| self.assign(volume, lightest, true))
            .is_some()
    }

    fn add_standbys(mut self) -> BTreeMap<String, Place> {
        let mut standbys = BTreeMap::new();
        let mut lacking = Vec::new();
        for (volume, (holder, _)) in self
            .holders
            .iter()
            .filter(|(volume, _)| self.map.is_active(volume))
        {
            let is_moving = self
                .present_holder(volume)
                .is_none_or(|present| present != holder);
            match self.standby(volume).filter(|standby| standby != holder) {
                _ if is_moving => _ = standbys.insert(*volume, *holder),
                Some(standby) => {
                    standbys.insert(*volume, standby);
                    self.loads
                        .entry(standby)
                        .and_modify(|load| load.standbys += 1);
                }
                None => lacking.push((*volume, *holder)),
            }
        }
        for (volume, holder) in lacking {
            let has_room = |(node, load): &(&&str, &mut Load)| {
                **node != holder
                    && !self.map.is_unfit(volume, node)
                    && load.active + load.standbys < load.room
            };
            let fullness = |(_, load): &(_, &mut Load)| load.share(load.active + load.standbys + 1);
            if let Some((node, load)) = self.loads.iter_mut().filter(has_room).min_by_key(fullness)
            {
                load.standbys += 1;
                standbys.insert(volume, node);
            }
        }
        let place = |(volume, (holder, is_optional)): (&str, (&str, bool))| {
            let standby = standbys.get(volume).map(|standby| (*standby).to_owned());
            (
                volume.to_owned(),
                Place {
                    holder: holder.into(),
                    standby,
                    is_optional,
                },
            )
        };
        self.holders.into_iter().map(place).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Holder, Node, Stored, Volume};

    fn stored<T>(value: T) -> Stored<T> {
        Stored {
            value,
            revision: 1,
            lease: 1,
        }
    }

    /// Carries out one step of the plan, in any order, as servers do. Returns whether there was
    /// one.
    fn step(map: &mut Map, rng: &mut fastrand::Rng) -> bool {
        let mut places: Vec<_> = plan(map).into_iter().collect();
        rng.shuffle(&mut places);
        for (volume, place) in places {
            if map.standbys.get(&volume).map(|standby| &standby.value) != place.standby.as_ref() {
                map.standbys.remove(&volume);
                map.standbys
                    .extend(place.standby.map(|standby| (volume, stored(standby))));
                return true;
            } else if map
                .holders
                .get(&volume)
                .is_none_or(|holder| holder.node != place.holder)
            {
                let is_active = map.is_active(&volume);
                map.holders.insert(
                    volume,
                    stored(Holder {
                        node: place.holder,
                        is_active,
                        is_open: is_active,
                    }),
                );
                return true;
            }
        }
        false
    }

    fn disturb(map: &mut Map, rng: &mut fastrand::Rng) {
        let node = format!("n{}", rng.u8(..4));
        let volume = format!("v{}", rng.u8(..30));
        match rng.u8(..12) {
            0 | 1 => {
                _ = map.nodes.insert(
                    node,
                    stored(Node {
                        room: 100,
                        ..Node::default()
                    }),
                )
            }
            2 => {
                let standing_by: Vec<_> = map
                    .standbys
                    .iter()
                    .filter(|(_, standby)| standby.value != node)
                    .map(|(volume, standby)| (volume.clone(), standby.value.clone()))
                    .collect();
                map.nodes.remove(&node);
                map.holders.retain(|_, holder| holder.node != node);
                for named in [&mut map.standbys, &mut map.pins] {
                    named.retain(|_, name| name.value != node);
                }
                let places = plan(map);
                for (volume, standby) in standing_by
                    .iter()
                    .filter(|(volume, _)| !map.holders.contains_key(volume))
                {
                    assert!(places[volume].holder == *standby || map.pins.contains_key(volume));
                }
            }
            3 => {
                _ = map
                    .nodes
                    .entry(node)
                    .and_modify(|node| node.value.is_draining ^= true)
            }
            4 if map.nodes.contains_key(&node) && rng.u8(..4) == 0 => {
                _ = map.pins.insert(volume, stored(node))
            }
            5..8 => {
                _ = map
                    .holders
                    .entry(volume)
                    .and_modify(|holder| holder.value.is_active ^= true)
            }
            _ => {
                _ = map.volumes.insert(
                    volume,
                    stored(Volume {
                        location: String::new(),
                        identity: String::new(),
                    }),
                )
            }
        }
    }

    #[test]
    fn a_volume_keeps_away_from_servers_that_cannot_open_it() {
        let mut map = Map::default();
        let mut rng = fastrand::Rng::with_seed(0);
        map.nodes.extend(["a", "b", "c"].map(|name| {
            (
                name.into(),
                stored(Node {
                    room: 9,
                    ..Node::default()
                }),
            )
        }));
        map.volumes.insert(
            "v".into(),
            stored(Volume {
                location: String::new(),
                identity: String::new(),
            }),
        );
        map.holders.insert(
            "v".into(),
            stored(Holder {
                node: "a".into(),
                is_active: true,
                is_open: true,
            }),
        );
        map.pins.insert("v".into(), stored("b".into()));
        for (unfit, holder, standby) in [("b", "a", Some("c")), ("a", "c", None), ("c", "c", None)]
        {
            map.unfit
                .entry("v".into())
                .or_default()
                .insert(unfit.into());
            assert!((0..9).any(|_| !step(&mut map, &mut rng)));
            assert_eq!(
                (
                    &map.holders["v"].node[..],
                    map.standbys.get("v").map(|node| &node[..])
                ),
                (holder, standby)
            );
        }
    }

    #[test]
    fn any_order_of_steps_comes_to_rest_with_the_load_even() {
        for seed in 0..40 {
            let mut map = Map::default();
            let mut rng = fastrand::Rng::with_seed(seed);
            for _ in 0..150 {
                disturb(&mut map, &mut rng);
                assert!(
                    (0..200).any(|_| !step(&mut map, &mut rng)),
                    "seed {seed} never rests"
                );
                let takers: Vec<_> = map
                    .nodes
                    .iter()
                    .filter(|(_, node)| !node.is_draining)
                    .map(|(name, _)| name)
                    .collect();
                assert_eq!(
                    map.holders.len(),
                    if map.nodes.is_empty() {
                        0
                    } else {
                        map.volumes.len()
                    }
                );
                let active = |node: &String| {
                    map.holders
                        .values()
                        .filter(|held| held.is_active && held.node == *node)
                        .count()
                };
                for (volume, holder) in map.holders.iter().filter(|_| !takers.is_empty()) {
                    let standby = map.standbys.get(volume).map(|standby| &standby.value);
                    assert!(
                        takers.contains(&&holder.node) && standby != Some(&holder.node),
                        "seed {seed}"
                    );
                    assert_eq!(
                        standby.is_some(),
                        holder.is_active && takers.len() > 1,
                        "seed {seed}"
                    );
                    match map
                        .pins
                        .get(volume)
                        .filter(|pin| takers.contains(&&pin.value))
                    {
                        Some(pin) => assert_eq!(holder.node, pin.value),
                        None if holder.is_active => {
                            assert!(
                                takers
                                    .iter()
                                    .all(|other| active(&holder.node) <= active(other) + 1)
                            )
                        }
                        None => {}
                    }
                }
            }
        }
    }
}
