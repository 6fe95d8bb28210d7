//! What is kept of each client's session, so that it outlives the server. It is stored with the
//! changes that it counts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use annal_env::WallNanos;
use annal_fs::WriteBehind;
use annal_log::codec::{decode, encode_exactly};
use serde::{Deserialize, Serialize};

use super::Ledger;
use crate::{Ino, RowKey, Table, Tables};

const RANGES_KEPT: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SessionRecord {
    /// Only the holder of this key may resume it.
    pub key: [u8; 32],
    /// The number of its last change that has taken effect.
    pub applied: u64,
    /// The last moment at which it had all its exclusive leases, if it has lost one since. Until it
    /// has given up the rest, its changes go to a branch that starts there.
    pub lapsed_at: Option<u64>,
    /// Its locks have been freed, and it may not know.
    pub has_lost_locks: bool,
    /// The branches that its changes have gone to, and how many could not be made even there.
    pub unsent: (Vec<String>, u64),
    /// Whether it may be relying on a lease.
    pub is_active: bool,
    pub seen: WallNanos,
    /// The inode numbers that it may still give out, in order.
    numbers: Vec<Range<u64>>,
}

impl SessionRecord {
    /// Whether it has been granted this inode number, and has not used it.
    pub fn may_make(&self, ino: Ino) -> bool {
        self.numbers.iter().any(|range| range.contains(&ino.0))
    }

    pub fn grant(&mut self, numbers: Range<u64>) {
        self.numbers.push(numbers);
        self.numbers
            .drain(..self.numbers.len().saturating_sub(RANGES_KEPT));
    }
}

#[derive(Default)]
pub struct Sessions {
    records: BTreeMap<u128, SessionRecord>,
    changed: BTreeSet<u128>,
}

impl Sessions {
    pub(super) fn load(tables: &Tables) -> annal_log::Result<Self> {
        let mut sessions = Self::default();
        for row in tables
            .present
            .scan_prefix(&RowKey::new(Table::Session), RowKey::prefix_bytes(0))
        {
            let row = row?;
            let key = RowKey(row.key);
            let id = u128::from(key.number_at(0)) << 64 | u128::from(key.number_at(1));
            sessions.records.insert(id, decode(&row.value)?);
        }
        Ok(sessions)
    }

    pub(super) fn save(&mut self, batch: &mut annal_engine::Batch) {
        for id in std::mem::take(&mut self.changed) {
            let key = RowKey::new(Table::Session)
                .number((id >> 64) as u64)
                .number(id as u64);
            batch.put_present(&key, self.records.get(&id).map(encode_exactly));
        }
    }

    pub fn all(&self) -> &BTreeMap<u128, SessionRecord> {
        &self.records
    }

    pub fn any_is_active(&self) -> bool {
        self.records.values().any(|record| record.is_active)
    }

    pub fn change(&mut self, id: u128) -> Option<&mut SessionRecord> {
        self.changed.insert(id);
        self.records.get_mut(&id)
    }

    pub fn change_or_add(&mut self, id: u128) -> &mut SessionRecord {
        self.changed.insert(id);
        self.records.entry(id).or_default()
    }

    pub fn remove(&mut self, id: u128) {
        self.changed.insert(id);
        self.records.remove(&id);
    }

    /// Notes that a client's change has been made. It belongs in the same commit, so that it is
    /// made just once.
    pub fn acknowledge(&mut self, change: &WriteBehind) {
        let Some(record) = self.change(change.session) else {
            return;
        };
        record.applied = change.number.unwrap_or(record.applied);
        if let Some(node) = change.node {
            if let Some(range) = record
                .numbers
                .iter_mut()
                .find(|range| range.contains(&node.0))
            {
                range.start = node.0 + 1;
            }
            record.numbers.retain(|range| !range.is_empty());
        }
    }
}

impl Ledger {
    /// Call it before anyone else can be given what the session had an exclusive lease on.
    pub fn lapse_session(&mut self, id: u128) {
        if self
            .sessions
            .records
            .get(&id)
            .is_some_and(|record| record.lapsed_at.is_none())
        {
            self.sessions.change_or_add(id).lapsed_at = Some(self.close_moment().0);
        }
    }

    /// For before a change that no server has recalled leases for.
    pub fn lapse_sessions(&mut self) {
        let holders = self
            .sessions
            .records
            .iter()
            .filter(|(_, record)| record.lapsed_at.is_none());
        for id in holders.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.lapse_session(id);
        }
    }
}
