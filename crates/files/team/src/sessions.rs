//! What is kept of each client's session, so that it outlives the server.

use std::collections::BTreeMap;
use std::ops::Range;

use annal_fs::Errno;
use annal_rows::{Result, SessionRecord};

use crate::Team;

impl Team {
    pub fn session(&self, id: u128) -> Option<SessionRecord> {
        self.db
            .read_ledger(|ledger| ledger.sessions.all().get(&id).cloned())
    }

    pub fn sessions(&self) -> BTreeMap<u128, SessionRecord> {
        self.db.read_ledger(|ledger| ledger.sessions.all().clone())
    }

    /// Makes the record if there is none. It is durable with the next flush. A read-only volume
    /// keeps none.
    pub fn change_session(&self, id: u128, change: impl FnOnce(&mut SessionRecord)) {
        if self.db.log().is_writable() {
            self.db
                .commit(|ledger, _| change(ledger.sessions.change_or_add(id)));
        }
    }

    /// Call it before anyone else can be given what the session had an exclusive lease on.
    pub fn lapse_session(&self, id: u128) {
        if self.db.log().is_writable()
            && self
                .session(id)
                .is_some_and(|record| record.lapsed_at.is_none())
        {
            self.db.commit(|ledger, _| ledger.lapse_session(id));
        }
    }

    pub fn end_session(&self, id: u128) {
        self.db.commit(|ledger, _| ledger.sessions.remove(id));
    }

    /// Sets inode numbers aside for a session. Sync before it is told of them.
    pub fn grant_numbers(&self, id: u128, count: u64) -> Result<Range<u64>> {
        self.db.commit(|ledger, _| {
            let record = ledger.sessions.change(id).ok_or(Errno::NOSPC)?;
            let numbers = self.db.new_inos(count)?;
            record.grant(numbers.clone());
            Ok(numbers)
        })
    }

    /// Tells followers that the past has changed, or who may see it.
    pub fn note_upheaval(&self) {
        if self.db.log().is_writable() {
            self.db.commit(|ledger, _| ledger.note_upheaval());
        }
    }
}
