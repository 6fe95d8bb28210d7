//! What guards the past, beside the trash: the alarm and decoys.

use annal_env::WallNanos;
use annal_log::codec::encode_exactly;
use serde::{Deserialize, Serialize};

use super::imports::Imports;
use super::{Catalog, CatalogEdit, Discarded, TrashId};
use crate::{BranchId, Ino, Name, RowKey, Seq, Table};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Protection {
    pub(super) last_trashed: TrashId,
    /// Each save that was replaced after this time is kept, unless the budget has taken it.
    pub saves_since: WallNanos,
    /// When the newest save that the budget has taken was replaced.
    pub saves_trimmed_until: WallNanos,
    /// Before this moment, an entry may name a version that `forget --before` has erased.
    pub forgotten_before: Seq,
    pub(super) imports: Imports,
    /// The stores that were added without a passphrase, each with until when it is not counted on.
    pub new_stores: Vec<(String, WallNanos)>,
    /// The budget from before such a change to the stores, and until when it holds.
    pub least_budget: Option<(u64, WallNanos)>,
    pub alarm: Option<Alarm>,
    /// The newest moment when the alarm was last cleared. Only later damage raises it again.
    pub alarm_cleared: Seq,
    pub decoys: Vec<Decoy>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alarm {
    pub time: WallNanos,
    /// `None` if it did not run on this machine.
    pub program: Option<String>,
    pub user: u32,
    /// It has the moment before.
    pub snapshot: String,
    pub is_for_decoy: bool,
    /// It is about the damage after this moment.
    pub since: Seq,
}

/// A file that nothing should change.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decoy {
    pub branch: BranchId,
    pub name: Name,
    /// The file that has the name, and when it was written.
    pub content: Option<(Ino, Seq)>,
}

impl Catalog {
    /// The alarm that pauses thinning. It may have been cleared without a passphrase.
    pub fn pausing_alarm(&self) -> Option<&Alarm> {
        let trashed = self
            .trash
            .values()
            .filter_map(|trashed| match &trashed.what {
                Discarded::Alarm(alarm) => Some(alarm),
                _ => None,
            });
        self.protection.alarm.iter().chain(trashed).next()
    }
}

impl CatalogEdit<'_> {
    pub fn change_protection(&mut self, change: impl FnOnce(&mut Protection)) {
        change(&mut self.catalog.protection);
        let protection = &self.catalog.protection;
        self.ledger
            .tables
            .set_forgotten_before(protection.forgotten_before);
        self.batch.put_present(
            &RowKey::new(Table::Protection),
            Some(encode_exactly(protection)),
        );
    }
}
