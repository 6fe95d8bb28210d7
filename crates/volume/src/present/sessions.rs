//! What is kept of each client's session, so that it outlives the server. It is stored with the changes that it counts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use annal_env::WallNanos;
use annal_fs::Errno;
use annal_log::codec::{decode, encode};
use serde::{Deserialize, Serialize};

use super::{INO_BITS, Writer};
use crate::rows::{Ino, RowKey, Seq, Table, Tables};
use crate::{Result, Volume};

const RANGES_KEPT: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SessionRecord {
    /// Only the holder of this key may resume it.
    pub key: [u8; 32],
    /// The number of its last change that has taken effect.
    pub applied: u64,
    /// A moment that has that change, and at which it still had its leases.
    pub moment: Seq,
    /// Whether it may be relying on a lease.
    pub is_active: bool,
    pub seen: WallNanos,
    /// The inode numbers that it may still give out, in order.
    numbers: Vec<Range<Ino>>,
}

#[derive(Default)]
pub(crate) struct Sessions {
    records: BTreeMap<u128, SessionRecord>,
    changed: BTreeSet<u128>,
}

impl Sessions {
    pub fn load(tables: &Tables) -> Result<Self> {
        let mut sessions = Self::default();
        for row in tables.present.scan_prefix(&RowKey::new(Table::Session), RowKey::prefix_bytes(0)) {
            let row = row?;
            let key = RowKey(row.key);
            let id = u128::from(key.number_at(0)) << 64 | u128::from(key.number_at(1));
            sessions.records.insert(id, decode(&row.value)?);
        }
        Ok(sessions)
    }

    pub fn save(&mut self, tables: &Tables) {
        for id in std::mem::take(&mut self.changed) {
            let key = RowKey::new(Table::Session).number((id >> 64) as u64).number(id as u64);
            tables.present.put(&key, self.records.get(&id).map(|record| encode(record).into()));
        }
    }

    fn change(&mut self, id: u128) -> Option<&mut SessionRecord> {
        self.changed.insert(id);
        self.records.get_mut(&id)
    }
}

impl Writer<'_> {
    pub(super) fn new_ino(&mut self) -> Result<Ino> {
        let Some((session, node)) = self.behind.and_then(|behind| Some((behind.session, behind.node?))) else {
            return self.state.new_ino();
        };
        let mut granted = self.state.sessions.records.get(&session).into_iter().flat_map(|record| &record.numbers);
        if granted.any(|range| range.contains(&node.0)) { Ok(node.0) } else { Err(Errno::STALE.into()) }
    }

    /// Notes that a client's change has been made, before a flush can come between the two.
    pub fn receipt(&mut self) {
        let (Some(behind), moment) = (self.behind, self.state.counters.seq) else { return };
        let Some(record) = self.state.sessions.change(behind.session) else { return };
        (record.applied, record.moment) = (behind.number.unwrap_or(record.applied), moment);
        if let Some(node) = behind.node {
            record.numbers.iter_mut().for_each(|range| range.start = range.start.max(node.0 + 1));
            record.numbers.retain(|range| !range.is_empty());
        }
        self.volume.engine.note_transaction();
    }
}

impl Volume {
    pub fn sessions(&self) -> BTreeMap<u128, SessionRecord> {
        self.state.lock().sessions.records.clone()
    }

    /// The newest moment.
    pub fn moment_now(&self) -> u64 {
        self.state.lock().counters.seq
    }

    /// Makes the record if there is none. It is durable with the next flush.
    pub fn change_session(&self, id: u128, change: impl FnOnce(&mut SessionRecord)) {
        let sessions = &mut self.state.lock().sessions;
        change(sessions.records.entry(id).or_default());
        sessions.changed.insert(id);
        self.engine.note_transaction();
    }

    pub fn end_session(&self, id: u128) {
        let sessions = &mut self.state.lock().sessions;
        sessions.records.remove(&id);
        sessions.changed.insert(id);
        self.engine.note_transaction();
    }

    /// Sets inode numbers aside for a session. Sync before it is told of them.
    pub fn grant_numbers(&self, id: u128, count: u64) -> Result<Range<u64>> {
        let mut state = self.state.lock();
        let range = state.counters.last_ino + 1..state.counters.last_ino + 1 + count;
        let record = state.sessions.change(id).filter(|_| range.end >> INO_BITS == 0).ok_or(Errno::NOSPC)?;
        record.numbers.push(range.clone());
        record.numbers.drain(..record.numbers.len().saturating_sub(RANGES_KEPT));
        state.counters.last_ino = range.end - 1;
        self.engine.note_transaction();
        Ok(range)
    }
}
