//! What is kept of each client's session, so that it outlives the server. It is stored with the changes that it counts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use annal_env::WallNanos;
use annal_fs::Errno;
use annal_log::codec::{decode, encode};
use serde::{Deserialize, Serialize};

use super::{INO_BITS, State, Writer};
use crate::rows::{Ino, RowKey, Seq, Table, Tables};
use crate::{Result, Volume};

const RANGES_KEPT: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SessionRecord {
    /// Only the holder of this key may resume it.
    pub key: [u8; 32],
    /// The number of its last change that has taken effect.
    pub applied: u64,
    /// The last moment at which it had all its exclusive leases, if it has lost one since. Until it has given up the
    /// rest, its changes go to a branch that starts there.
    pub lapsed_at: Option<Seq>,
    /// Its locks have been freed, and it may not know.
    pub has_lost_locks: bool,
    /// The branches that its changes have gone to, and how many could not be made even there.
    pub unsent: (Vec<String>, u64),
    /// Whether it may be relying on a lease.
    pub is_active: bool,
    pub seen: WallNanos,
    /// The inode numbers that it may still give out, in order.
    numbers: Vec<Range<Ino>>,
}

impl SessionRecord {
    /// Whether it has been granted this inode number, and has not used it.
    pub fn may_make(&self, ino: Ino) -> bool {
        self.numbers.iter().any(|range| range.contains(&ino))
    }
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

    pub fn any_is_active(&self) -> bool {
        self.records.values().any(|record| record.is_active)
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
        let is_granted = self.state.sessions.records.get(&session).is_some_and(|record| record.may_make(node.0));
        if is_granted { Ok(node.0) } else { Err(Errno::STALE.into()) }
    }

    /// Notes that a client's change has been made, before a flush can come between the two.
    pub fn receipt(&mut self) {
        let Some(behind) = self.behind else { return };
        let Some(record) = self.state.sessions.change(behind.session) else { return };
        record.applied = behind.number.unwrap_or(record.applied);
        if let Some(node) = behind.node {
            if let Some(range) = record.numbers.iter_mut().find(|range| range.contains(&node.0)) {
                range.start = node.0 + 1;
            }
            record.numbers.retain(|range| !range.is_empty());
        }
        self.volume.engine.note_transaction();
    }
}

impl State {
    /// For before a change that no server has recalled leases for.
    pub fn lapse_sessions(&mut self) {
        let held = self.sessions.records.iter().filter(|(_, record)| record.lapsed_at.is_none());
        for id in held.map(|(id, _)| *id).collect::<Vec<_>>() {
            let moment = self.seal();
            self.sessions.change(id).into_iter().for_each(|record| record.lapsed_at = Some(moment));
        }
    }
}

impl Volume {
    pub fn session(&self, id: u128) -> Option<SessionRecord> {
        self.state.lock().sessions.records.get(&id).cloned()
    }

    /// Call it before anyone else can be given what the session had an exclusive lease on.
    pub fn lapse_session(&self, id: u128) {
        let mut state = self.state.lock();
        if state.sessions.records.get(&id).is_some_and(|record| record.lapsed_at.is_none()) && self.log().is_writable()
        {
            let moment = state.seal();
            state.sessions.change(id).into_iter().for_each(|record| record.lapsed_at = Some(moment));
            self.engine.note_transaction();
        }
    }

    pub fn sessions(&self) -> BTreeMap<u128, SessionRecord> {
        self.state.lock().sessions.records.clone()
    }

    /// The newest moment.
    pub(crate) fn moment_now(&self) -> u64 {
        self.state.lock().counters.seq
    }

    /// Makes the record if there is none. It is durable with the next flush. A read-only volume keeps none.
    pub fn change_session(&self, id: u128, change: impl FnOnce(&mut SessionRecord)) {
        if !self.log().is_writable() {
            return;
        }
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
