//! `annal cluster`.

use std::path::Path;
use std::time::{Duration, Instant};

use annal_api::text::printable;
use annal_api::{ETCD_PASSWORD_VARIABLE, Failure, Result, stores};
use annal_cluster::{Access, Etcd, Map, Volume};
use serde_json::json;

use crate::cli::{Cluster, ClusterCommand, EtcdFlags, Global};
use crate::output::{confirm, say};

/// Every server reads all of the map at each change.
const MAX_VOLUMES: usize = 2000;
/// For a step that the servers take. A drain gets this for each volume.
const PATIENCE: Duration = Duration::from_secs(60);
const LOOK_EVERY: Duration = Duration::from_millis(50);

pub fn connect(flags: &EtcdFlags) -> Result<Etcd> {
    if flags.cluster.is_empty() {
        return Err(Failure::new(
            "no address of etcd is given",
            "add --cluster http://HOST:PORT",
        ));
    }
    let read = |path: &Path| std::fs::read(path).map_err(|error| Failure::at(path, error));
    let password = || match (
        &flags.etcd_password_file,
        std::env::var(ETCD_PASSWORD_VARIABLE),
    ) {
        (Some(path), _) => read(path).map(|text| {
            encoding_rs::UTF_8
                .decode(&text)
                .0
                .lines()
                .next()
                .unwrap_or_default()
                .to_owned()
        }),
        (None, password) => password.map_err(|_| {
            Failure::new(
                "--etcd-user has no password",
                format!("use --etcd-password-file or {ETCD_PASSWORD_VARIABLE}"),
            )
        }),
    };
    let pair = flags.etcd_cert.as_deref().zip(flags.etcd_key.as_deref());
    Ok(Etcd::new(Access {
        endpoints: flags.cluster.clone(),
        authorities: flags.etcd_ca.as_deref().map(read).transpose()?,
        certificate: pair
            .map(|(chain, key)| read(chain).and_then(|chain| Ok([chain, read(key)?].join(&b'\n'))))
            .transpose()?,
        login: flags
            .etcd_user
            .clone()
            .map(|user| password().map(|password| (user, password)))
            .transpose()?,
    })?)
}

/// Reads the map until `step` says that it is done. Returns that map.
fn until(etcd: &Etcd, awaited: &str, mut step: impl FnMut(&Map) -> Result<bool>) -> Result<Map> {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        let map = Map::read(etcd)?;
        if step(&map)? {
            return Ok(map);
        }
        std::thread::sleep(LOOK_EVERY);
    }
    let cause = format!("{awaited} within {} s", PATIENCE.as_secs());
    Err(Failure::new(
        cause,
        "the order stands; see `annal cluster status` and the servers' logs",
    ))
}

fn require<'a, T>(
    all: &'a std::collections::BTreeMap<String, T>,
    kind: &str,
    name: &str,
) -> Result<&'a T> {
    all.get(name).ok_or_else(|| {
        Failure::new(
            format!("the cluster has no {kind} named {name}"),
            "`annal cluster status` lists them",
        )
    })
}

pub fn run(flags: &Global, cluster: &Cluster) -> Result<()> {
    let etcd = &connect(&cluster.etcd)?;
    let (map, name) = match &cluster.command {
        ClusterCommand::Status => {
            return Map::read(etcd)
                .map(|map| show(flags, &map, |_, _| true))
                .map_err(Into::into);
        }
        ClusterCommand::Remove { name } => return remove(flags, etcd, name),
        ClusterCommand::Add { name, store } => (add(etcd, name, stores::locate(store)?)?, name),
        ClusterCommand::Move { name, node } => (move_to(etcd, name, node.as_deref())?, name),
        ClusterCommand::Drain { node, undo } => (drain(etcd, node, !undo)?, node),
    };
    let is_about_a_node = matches!(cluster.command, ClusterCommand::Drain { .. });
    show(flags, &map, |other, is_node| {
        other == name && is_node == is_about_a_node
    });
    Ok(())
}

fn add(etcd: &Etcd, name: &str, location: String) -> Result<Map> {
    if !stores::is_remote(location.as_ref()) {
        return Err(Failure::new(
            "a cluster's volumes are on S3, where every server can reach them",
            "name one of the volume's s3:// stores",
        ));
    } else if location.contains('@') || location.contains("%40") {
        return Err(Failure::new(
            "the location may hold a password, and etcd must hold no secrets",
            "give the servers AWS_* variables or a profile",
        ));
    }
    let volume = Volume {
        identity: annal_log::volume_id(&*stores::connect(&location))?.to_string(),
        location,
    };
    until(etcd, "no server has taken the volume", |map| {
        let twin = map
            .volumes
            .iter()
            .find(|(other, known)| *other == name || known.identity == volume.identity);
        match twin {
            Some((other, _)) if other != name => Err(Failure::new(
                format!("the cluster serves that volume as {other}"),
                "remove it under that name first",
            )),
            Some((_, known)) if known.identity != volume.identity => Err(Failure::new(
                format!("the cluster has another volume named {name}"),
                "choose another name",
            )),
            Some(_) => Ok(map.nodes.is_empty() || map.holders.contains_key(name)),
            None if map.volumes.len() >= MAX_VOLUMES => Err(Failure::new(
                format!("a cluster has at most {MAX_VOLUMES} volumes"),
                "start another, with an etcd of its own",
            )),
            None => Ok(Map::add_volume(etcd, name, &volume).map(|_| false)?),
        }
    })
}

fn remove(flags: &Global, etcd: &Etcd, name: &str) -> Result<()> {
    let map = Map::read(etcd)?;
    require(&map.volumes, "volume", name)?;
    if map.is_active(name) || map.readers.contains_key(name) {
        confirm(
            flags,
            &format!(
                "{name} is mounted, or was just now. Its mounts will stop working, and cannot \
                 store what they have not sent."
            ),
        )?;
    }
    until(etcd, "its server has not closed the volume", |map| {
        map.remove_volume(etcd, name)?;
        Ok(!map.volumes.contains_key(name) && !map.holders.contains_key(name))
    })?;
    say(if flags.json {
        json!({ "volume": name, "removed": true }).to_string()
    } else {
        format!("{name} is no longer served. Its stores are as they were.")
    });
    Ok(())
}

fn move_to(etcd: &Etcd, name: &str, target: Option<&str>) -> Result<Map> {
    until(etcd, "the volume has not moved", |map| {
        require(&map.volumes, "volume", name)?;
        let is_pinned = map.pins.get(name).map(|pin| &pin.value[..]) == target;
        let Some(target) = target else {
            return Ok(is_pinned || map.set_pin(etcd, name, None).map(|_| false)?);
        };
        let node = require(&map.nodes, "server", target)?;
        let others = map
            .holders
            .iter()
            .filter(|(other, holder)| *other != name && holder.node == target && holder.is_active);
        if node.is_draining {
            return Err(Failure::new(
                format!("{target} is drained"),
                format!("run `annal cluster drain {target} --undo` first"),
            ));
        } else if map.is_unfit(name, target) {
            if is_pinned && !map.set_pin(etcd, name, None)? {
                return Ok(false);
            }
            return Err(Failure::new(
                format!("{target} cannot open the volume"),
                "see its log; it tries again after 30 s",
            ));
        } else if !is_pinned && map.is_active(name) && others.count() >= node.room {
            return Err(Failure::new(
                format!(
                    "{target} has room for {} open volumes, and all are in use",
                    node.room
                ),
                "move one of those first",
            ));
        } else if !is_pinned {
            return Ok(map.set_pin(etcd, name, Some(target)).map(|_| false)?);
        }
        Ok(map
            .holders
            .get(name)
            .is_some_and(|holder| holder.node == target && (holder.is_open || !holder.is_active)))
    })
}

fn drain(etcd: &Etcd, name: &str, is_draining: bool) -> Result<Map> {
    let held = |map: &Map| {
        map.holders
            .values()
            .filter(|holder| holder.node == name)
            .count()
    };
    let mut moving = std::collections::BTreeSet::new();
    let mut map = until(etcd, "the server has not been marked", |map| {
        moving.extend(
            map.holders
                .iter()
                .filter(|(_, holder)| holder.node == name)
                .map(|(volume, _)| volume.clone()),
        );
        let is_marked = require(&map.nodes, "server", name)?.is_draining == is_draining;
        if is_draining
            && held(map) > 0
            && map
                .nodes
                .iter()
                .all(|(other, node)| other == name || node.is_draining)
        {
            return Err(Failure::new(
                "no other server can take its volumes",
                "start another, or undo the drain of one",
            ));
        }
        let takers = map
            .nodes
            .iter()
            .filter(|(other, node)| *other != name && !node.is_draining);
        let room = takers.map(|(_, node)| node.room).sum::<usize>();
        let active = map.holders.values().filter(|held| held.is_active).count();
        if is_draining && !is_marked && active > room {
            return Err(Failure::new(
                format!("{active} volumes are active, and the other servers have room for {room}"),
                "start another server, or unmount some and wait 30 s for them to be idle",
            ));
        }
        Ok(is_marked || map.set_draining(etcd, name, is_draining).map(|_| false)?)
    })?;
    while let left @ 1.. = if is_draining { held(&map) } else { 0 } {
        map = until(
            etcd,
            &format!("none of its last {left} volumes has moved"),
            |map| Ok(held(map) < left),
        )?;
    }
    if is_draining {
        map = until(etcd, "its volumes have not opened elsewhere", |map| {
            Ok(moving
                .iter()
                .filter_map(|volume| map.holders.get(volume))
                .all(|held| held.is_open || !held.is_active))
        })?;
    }
    Ok(map)
}

/// `is_wanted` takes a name, and whether that is a server's.
fn show(flags: &Global, map: &Map, is_wanted: impl Fn(&str, bool) -> bool) {
    let line = |object: serde_json::Value, text: String| {
        say(if flags.json {
            object.to_string()
        } else {
            printable(text.as_bytes())
        })
    };
    for (name, node) in map.nodes.iter().filter(|(name, _)| is_wanted(name, true)) {
        let held = || map.holders.values().filter(|holder| holder.node == *name);
        let volumes = held().count();
        let active = held().filter(|holder| holder.is_active).count();
        let standbys = map
            .standbys
            .values()
            .filter(|standby| standby.value == *name)
            .count();
        let address = &node.address;
        let room = node.room;
        let draining = node.is_draining;
        line(
            json!({ "kind": "node", "node": name, "address": address, "volumes": volumes, "active": active, "standbys": standbys, "room": room, "draining": draining }),
            format!(
                "server {name} at {address}: holds {volumes}, {active} active, stands by for \
                 {standbys}, can have {room} open{}",
                if draining { ", drained" } else { "" }
            ),
        );
    }
    for (name, volume) in map
        .volumes
        .iter()
        .filter(|(name, _)| is_wanted(name, false))
    {
        let holder = map.holders.get(name);
        let state = match holder {
            None => "unserved",
            Some(holder) if map.is_unfit(name, &holder.node) => "failing",
            Some(holder) if !holder.is_active => "idle",
            Some(holder) if holder.is_open => "active",
            Some(_) => "opening",
        };
        let node = holder.map(|holder| &holder.node);
        let standby = map
            .standbys
            .get(name)
            .map(|standby| &standby.value)
            .filter(|standby| Some(*standby) != node);
        let [readers, unfit] = [&map.readers, &map.unfit].map(|sets| {
            sets.get(name)
                .into_iter()
                .flatten()
                .map(String::as_str)
                .collect::<Vec<_>>()
        });
        let pin = map.pins.get(name).map(|pin| &pin.value);
        let details = [
            node.map(|node| format!(" on {node}")),
            pin.map(|pin| format!(", pinned to {pin}")),
            standby.map(|standby| format!(", standby {standby}")),
            (!readers.is_empty()).then(|| format!(", readers on {}", readers.join(" and "))),
            (!unfit.is_empty()).then(|| format!(", has failed on {}", unfit.join(" and "))),
        ];
        line(
            json!({ "kind": "volume", "volume": name, "node": node, "state": state, "standby": standby, "readers": readers, "failed": unfit, "pinned": pin, "location": volume.location }),
            format!(
                "volume {name} in {}: {state}{}",
                volume.location,
                details.into_iter().flatten().collect::<String>()
            ),
        );
    }
    if map.nodes.is_empty() && !flags.json {
        crate::output::suggest("no server is running; start one with `annal serve --cluster`");
    }
}
