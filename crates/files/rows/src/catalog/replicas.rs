//! What is remembered about replicas: the copies of pinned folders that clients keep.
//!
//! A server has a record for each. A replica is itself a volume, and has its [`Origin`].

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use annal_env::WallNanos;
use annal_log::codec::{decode, encode_exactly};
use serde::{Deserialize, Serialize};

use super::{CatalogEdit, Pin};
use crate::{DAY, Database, Ino, Result, RowKey, Seq, Table, Tables};

/// How long a volume keeps the base of a replica that it does not hear from.
pub const BASE_KEPT_DAYS: i64 = 90;
const CONFLICTS_KEPT: usize = 1000;

pub type ReplicaId = u64;

#[derive(Clone, Default)]
pub struct Replication {
    pub replicas: BTreeMap<ReplicaId, ReplicaRecord>,
    /// Oldest first.
    pub conflicts: Vec<Conflict>,
    pub origin: Option<Origin>,
}

/// A tree, and the part of it that a replica has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extract {
    pub pin: Pin,
    /// The pinned folders.
    pub roots: BTreeSet<Ino>,
    /// Those of its user at the time, as in a guest. `None` for an admin.
    pub groups: Option<Vec<(u32, u32)>>,
    /// `forget` has erased some of it, so the replica may have what the tree lacks.
    pub has_gaps: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplicaRecord {
    pub owner: u32,
    pub seen: WallNanos,
    /// Counts its connections. Only the last may change anything.
    pub connection: u64,
    /// The replica's own moment up to which its changes have taken effect,
    pub step: Seq,
    /// its time there, unless it was a pull,
    pub step_time: Option<WallNanos>,
    /// and what it had then. `None` before its first pull, and once that has expired.
    pub base: Option<Extract>,
    /// What it was last sent, until it says that it has taken that, by this number.
    pub offer: Option<(u64, Extract)>,
    /// The inode numbers that it may give out.
    pub numbers: Vec<Range<u64>>,
    /// When it last got some.
    pub granted: WallNanos,
    pub diverted: Diverted,
    /// How many it has had.
    pub conflicts: u64,
    /// How often something has been forgotten in the volume since it began.
    pub forgettings: u64,
}

/// The names whose later changes go to a copy, until a replica pulls, by folder and cookie. Once
/// there is one, each has that copy and the moment that last wrote it.
pub type Diverted = BTreeMap<(Ino, u64), Option<(Ino, Seq)>>;

/// Something that a replica and the volume had both changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Conflict {
    /// What to look at: the replica's copy if one was made, and otherwise what stayed.
    pub ino: Ino,
    pub is_copy: bool,
    pub user: u32,
    pub time: WallNanos,
    /// It has no name in it, so that there is none to forget.
    pub reason: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub id: ReplicaId,
    /// The server has every change up to this moment. No later one is thinned.
    pub sent: Seq,
    /// The offer that the transaction `sent` took, until the server knows.
    pub taken: Option<u64>,
    pub roots: BTreeSet<Ino>,
    pub numbers: Range<u64>,
    /// How many it has had, and how many of those `annal sync` has told of.
    pub conflicts: u64,
    pub told: u64,
    /// As the server last counted them.
    pub forgettings: u64,
    /// No earlier moment is kept, since it may have what the server has forgotten.
    pub past_begins: Seq,
}

impl ReplicaRecord {
    fn extracts(&mut self) -> impl Iterator<Item = &mut Extract> {
        let offered = self.offer.iter_mut().map(|(_, extract)| extract);
        self.base.iter_mut().chain(offered)
    }

    pub(super) fn pins(&self) -> impl Iterator<Item = Pin> {
        let offered = self.offer.iter().map(|(_, extract)| extract);
        self.base.iter().chain(offered).map(|extract| extract.pin)
    }
}

impl Replication {
    pub(super) fn load(tables: &Tables) -> annal_log::Result<Self> {
        let mut replicas = BTreeMap::new();
        let rows = tables
            .present
            .scan_prefix(&RowKey::new(Table::Replica), RowKey::prefix_bytes(0));
        for row in rows {
            let row = row?;
            replicas.insert(RowKey(row.key).number_at(0), decode(&row.value)?);
        }
        let single = |table| tables.present.get(&RowKey::new(table));
        Ok(Self {
            replicas,
            conflicts: single(Table::Conflicts)?.map_or(Ok(Vec::new()), |row| decode(&row))?,
            origin: single(Table::Origin)?.map(|row| decode(&row)).transpose()?,
        })
    }
}

impl CatalogEdit<'_> {
    /// Any base that is new in it must be held.
    pub fn set_replica(&mut self, id: ReplicaId, record: Option<ReplicaRecord>) {
        self.batch.put_present(
            &RowKey::new(Table::Replica).number(id),
            record.as_ref().map(encode_exactly),
        );
        let replicas = &mut self.catalog.replication.replicas;
        replicas.remove(&id);
        replicas.extend(record.map(|record| (id, record)));
    }

    /// Does nothing if there is no such replica.
    pub fn change_replica(&mut self, id: ReplicaId, change: impl FnOnce(&mut ReplicaRecord)) {
        if let Some(mut record) = self.replication.replicas.get(&id).cloned() {
            change(&mut record);
            self.set_replica(id, Some(record));
        }
    }

    /// Each replaces an earlier one about the same thing.
    pub fn add_conflicts(&mut self, new: Vec<Conflict>) {
        if new.is_empty() {
            return;
        }
        let subjects: BTreeSet<Ino> = new.iter().map(|conflict| conflict.ino).collect();
        let conflicts = &mut self.catalog.replication.conflicts;
        conflicts.retain(|old| !subjects.contains(&old.ino));
        conflicts.extend(new);
        conflicts.drain(..conflicts.len().saturating_sub(CONFLICTS_KEPT));
        self.batch.put_present(
            &RowKey::new(Table::Conflicts),
            Some(encode_exactly(conflicts)),
        );
    }

    pub fn set_origin(&mut self, origin: Origin) {
        self.batch
            .put_present(&RowKey::new(Table::Origin), Some(encode_exactly(&origin)));
        self.catalog.replication.origin = Some(origin);
    }

    /// Only in a replica whose moment `sent` is as the server was after that many.
    pub fn note_forgettings(&mut self, count: u64) {
        let origin = self.replication.origin.as_ref();
        if origin.is_some_and(|origin| origin.forgettings != count) {
            self.change_origin(|origin| {
                origin.forgettings = count;
                origin.past_begins = origin.sent;
            });
            self.note_garbage();
        }
    }

    /// Only in a replica.
    pub fn change_origin(&mut self, change: impl FnOnce(&mut Origin)) {
        let mut origin = self.replication.origin.clone().expect("it is a replica");
        change(&mut origin);
        self.set_origin(origin);
    }
}

impl Database {
    /// Lets go of the bases of the replicas that have been away for too long. Their records stay, so
    /// that this is not taken for a rollback.
    pub fn expire_replicas(&self, now: WallNanos) -> Result<()> {
        let is_due = |record: &ReplicaRecord| {
            record.pins().next().is_some() && now.saturating_sub(record.seen) > BASE_KEPT_DAYS * DAY
        };
        if !self.catalog().replication.replicas.values().any(is_due) {
            return Ok(());
        }
        self.edit_catalog(|catalog| {
            for (id, record) in catalog.replication.replicas.clone() {
                if is_due(&record) {
                    catalog.change_replica(id, |record| {
                        record.base = None;
                        record.offer = None;
                    });
                }
            }
            catalog.note_garbage();
            Ok(())
        })
    }

    /// For before the past of some inodes is erased. Any replica may have had them, also one whose
    /// base does not.
    pub fn warn_replicas_of_forgetting(&self, inodes: &BTreeSet<Ino>) -> Result<()> {
        let mut affected = Vec::new();
        let replicas = self.catalog().replication.replicas.clone();
        for (id, mut record) in replicas {
            let mut has_gaps = false;
            for extract in record.extracts() {
                has_gaps |= self.has_any_of(extract, inodes)?;
            }
            affected.push((id, has_gaps));
        }
        if affected.is_empty() {
            return Ok(());
        }
        self.edit_catalog(|catalog| {
            for (id, has_gaps) in affected {
                catalog.change_replica(id, |record| {
                    record.forgettings += 1;
                    for extract in record.extracts() {
                        extract.has_gaps |= has_gaps;
                    }
                });
            }
            Ok(())
        })
    }

    fn has_any_of(&self, extract: &Extract, inodes: &BTreeSet<Ino>) -> Result<bool> {
        let (branch, seq) = extract.pin;
        let view = self.present_of(branch).at(seq).with_wholeness(true);
        for ino in inodes {
            let Some(inode) = view.linked_inode(*ino)? else {
                continue;
            };
            for name in view.names(*ino, &inode).filter(|_| *ino != crate::ROOT) {
                let above = crate::unless(annal_fs::Errno::NOENT, view.ancestry(name?.folder))?;
                let mut way = above.iter().flatten().map(|(folder, _)| folder);
                if extract.roots.contains(ino) || way.any(|folder| extract.roots.contains(folder)) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
