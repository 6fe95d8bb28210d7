//! What etcd holds, and the changes to it. Each change returns false if what it rests on has
//! changed since it was read.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::etcd::{Entry, Write};
use crate::{Error, Etcd, Result};

pub(crate) const PREFIX: &str = "/annal/";
const VOLUMES: &str = "volumes";
/// From a volume's identity to its name, so that it cannot have two.
const NAMES: &str = "names";
// The rest end with the lease of the server that they name.
const NODES: &str = "nodes";
const HOLDERS: &str = "holders";
const STANDBYS: &str = "standbys";
const PINS: &str = "pins";
const READERS: &str = "readers";
const UNFIT: &str = "unfit";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    pub location: String,
    pub identity: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Node {
    /// Where clients reach it.
    pub address: String,
    /// Its public key.
    pub key: String,
    /// How many volumes it can have open.
    pub room: usize,
    pub is_draining: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub node: String,
    /// Whether the volume is mounted, so that it counts as load and has a standby.
    pub is_active: bool,
    /// Whether clients are being let in.
    pub is_open: bool,
}

/// A value, with when it was last changed.
#[derive(Clone, Debug)]
pub struct Stored<T> {
    pub value: T,
    pub revision: i64,
    /// It ends with this lease, if that is not 0.
    pub lease: i64,
}

impl<T> std::ops::Deref for Stored<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// The whole cluster at one revision. Apart from the nodes, all is by the name of a volume.
#[derive(Clone, Debug, Default)]
pub struct Map {
    pub revision: i64,
    pub nodes: BTreeMap<String, Stored<Node>>,
    pub volumes: BTreeMap<String, Stored<Volume>>,
    pub holders: BTreeMap<String, Stored<Holder>>,
    /// The server that has the volume open to follow it. This outlasts a holder that dies.
    pub standbys: BTreeMap<String, Stored<String>>,
    /// The server that an operator has chosen.
    pub pins: BTreeMap<String, Stored<String>>,
    /// The servers beside the holder that serve read-only mounts.
    pub readers: BTreeMap<String, BTreeSet<String>>,
    /// The servers that have lately failed to open or write it. The cause may name a store, so it
    /// is in their logs.
    pub unfit: BTreeMap<String, BTreeSet<String>>,
}

fn key(kind: &str, name: &str) -> String {
    format!("{PREFIX}{kind}/{name}")
}

fn put(kind: &str, name: &str, value: &impl Serialize, lease: i64) -> Write {
    Write::Put(
        key(kind, name),
        serde_json::to_vec(value).expect("its keys are strings"),
        lease,
    )
}

/// The condition that a key is as it was read.
fn as_read<T>(kind: &str, name: &str, read: &BTreeMap<String, Stored<T>>) -> (String, i64) {
    (
        key(kind, name),
        read.get(name).map_or(0, |stored| stored.revision),
    )
}

fn take<T: DeserializeOwned>(
    into: &mut BTreeMap<String, Stored<T>>,
    name: &str,
    entry: &Entry,
) -> Result<()> {
    let value =
        serde_json::from_slice(&entry.value).map_err(|_| Error::Malformed(entry.key.clone()))?;
    into.insert(
        name.into(),
        Stored {
            value,
            revision: entry.revision,
            lease: entry.lease,
        },
    );
    Ok(())
}

impl Map {
    /// Keys of other kinds, and other fields, are left for later versions.
    pub fn read(etcd: &Etcd) -> Result<Self> {
        let (revision, entries) = etcd.read(PREFIX)?;
        let mut map = Self {
            revision,
            ..Self::default()
        };
        for entry in &entries {
            match entry
                .key
                .strip_prefix(PREFIX)
                .and_then(|rest| rest.split_once('/'))
            {
                Some((NODES, name)) => take(&mut map.nodes, name, entry)?,
                Some((VOLUMES, name)) => take(&mut map.volumes, name, entry)?,
                Some((HOLDERS, name)) => take(&mut map.holders, name, entry)?,
                Some((STANDBYS, name)) => take(&mut map.standbys, name, entry)?,
                Some((PINS, name)) => take(&mut map.pins, name, entry)?,
                Some((kind @ (READERS | UNFIT), names)) => {
                    let (volume, node) = names
                        .split_once('/')
                        .ok_or_else(|| Error::Malformed(entry.key.clone()))?;
                    let sets = if kind == READERS {
                        &mut map.readers
                    } else {
                        &mut map.unfit
                    };
                    sets.entry(volume.into()).or_default().insert(node.into());
                }
                _ => {}
            }
        }
        Ok(map)
    }

    /// Whether it has been mounted lately, even if its holder has died.
    pub fn is_active(&self, volume: &str) -> bool {
        self.holders
            .get(volume)
            .map_or(self.standbys.contains_key(volume), |holder| {
                holder.is_active
            })
    }

    pub fn is_unfit(&self, volume: &str, node: &str) -> bool {
        self.unfit
            .get(volume)
            .is_some_and(|nodes| nodes.contains(node))
    }

    pub fn add_volume(etcd: &Etcd, name: &str, volume: &Volume) -> Result<bool> {
        let absent = [(key(VOLUMES, name), 0), (key(NAMES, &volume.identity), 0)];
        etcd.change(
            &absent,
            vec![
                put(VOLUMES, name, volume, 0),
                put(NAMES, &volume.identity, &name, 0),
            ],
        )
    }

    /// Its holder then closes it, and lets go.
    pub fn remove_volume(&self, etcd: &Etcd, name: &str) -> Result<bool> {
        let Some(volume) = self.volumes.get(name) else {
            return Ok(false);
        };
        let keys = [
            key(VOLUMES, name),
            key(NAMES, &volume.identity),
            key(PINS, name),
        ];
        etcd.change(
            &[as_read(VOLUMES, name, &self.volumes)],
            keys.map(Write::Delete).into(),
        )
    }

    /// A write that ends with the lease of a server, if that is there.
    fn put_for(&self, node: &str, kind: &str, name: &str, value: &impl Serialize) -> Option<Write> {
        self.nodes
            .get(node)
            .map(|node| put(kind, name, value, node.lease))
    }

    fn swap<T>(
        &self,
        etcd: &Etcd,
        (kind, name): (&str, &str),
        read: &BTreeMap<String, Stored<T>>,
        write: Option<Write>,
    ) -> Result<bool> {
        write.map_or(Ok(false), |write| {
            etcd.change(&[as_read(kind, name, read)], vec![write])
        })
    }

    /// Names a server, or with `None` nobody.
    fn name_node(
        &self,
        etcd: &Etcd,
        (kind, volume): (&str, &str),
        read: &BTreeMap<String, Stored<String>>,
        node: Option<&str>,
    ) -> Result<bool> {
        let write = node.map_or(Some(Write::Delete(key(kind, volume))), |node| {
            self.put_for(node, kind, volume, &node)
        });
        self.swap(etcd, (kind, volume), read, write)
    }

    /// Claims a volume, hands it over, says how it is, or with `None` lets it go.
    pub fn set_holder(&self, etcd: &Etcd, volume: &str, holder: Option<&Holder>) -> Result<bool> {
        let write = holder.map_or(Some(Write::Delete(key(HOLDERS, volume))), |holder| {
            self.put_for(&holder.node, HOLDERS, volume, holder)
        });
        self.swap(etcd, (HOLDERS, volume), &self.holders, write)
    }

    pub fn set_standby(&self, etcd: &Etcd, volume: &str, node: Option<&str>) -> Result<bool> {
        self.name_node(etcd, (STANDBYS, volume), &self.standbys, node)
    }

    pub fn set_pin(&self, etcd: &Etcd, volume: &str, node: Option<&str>) -> Result<bool> {
        self.name_node(etcd, (PINS, volume), &self.pins, node)
    }

    pub fn set_draining(&self, etcd: &Etcd, name: &str, is_draining: bool) -> Result<bool> {
        let changed = |node: &Stored<Node>| {
            put(
                NODES,
                name,
                &Node {
                    is_draining,
                    ..node.value.clone()
                },
                node.lease,
            )
        };
        self.swap(
            etcd,
            (NODES, name),
            &self.nodes,
            self.nodes.get(name).map(changed),
        )
    }

    pub fn set_reader(
        &self,
        etcd: &Etcd,
        volume: &str,
        node: &str,
        is_reader: bool,
    ) -> Result<bool> {
        self.set_member(etcd, (READERS, volume), node, is_reader)
    }

    pub fn set_unfit(&self, etcd: &Etcd, volume: &str, node: &str, is_unfit: bool) -> Result<bool> {
        self.set_member(etcd, (UNFIT, volume), node, is_unfit)
    }

    fn set_member(
        &self,
        etcd: &Etcd,
        (kind, volume): (&str, &str),
        node: &str,
        is_member: bool,
    ) -> Result<bool> {
        let name = format!("{volume}/{node}");
        let write = if is_member {
            self.put_for(node, kind, &name, &())
        } else {
            Some(Write::Delete(key(kind, &name)))
        };
        write.map_or(Ok(false), |write| etcd.change(&[], vec![write]))
    }

    pub(crate) fn add_node(etcd: &Etcd, name: &str, node: &Node, lease: i64) -> Result<bool> {
        etcd.change(
            &[(key(NODES, name), 0)],
            vec![put(NODES, name, node, lease)],
        )
    }
}
