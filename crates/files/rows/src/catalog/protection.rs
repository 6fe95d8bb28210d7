//! What guards the past, beside the trash: the alarm, decoys, and the imports that are kept.

use std::collections::HashMap;

use annal_env::WallNanos;
use annal_log::codec::encode_exactly;
use serde::{Deserialize, Serialize};

use super::{Authority, Catalog, CatalogEdit, Discarded, Pin, Snapshot, TrashId};
use crate::{BranchId, Database, Ino, Name, Result, RowKey, Seq, Table, View};

/// Beyond this many, the oldest that the policy does not keep are no longer listed.
const MAX_IMPORTS: usize = 10_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Protection {
    pub(super) last_trashed: TrashId,
    /// Each save that was replaced after this time is kept, unless the budget has taken it.
    pub saves_since: WallNanos,
    /// When the newest save that the budget has taken was replaced.
    pub saves_trimmed_until: WallNanos,
    /// Before this moment, an entry may name a version that `forget --before` has erased.
    pub forgotten_before: Seq,
    /// Oldest first.
    imports: Vec<Import>,
    /// The stores that were added without a passphrase, each with until when it is not counted on.
    pub new_stores: Vec<(String, WallNanos)>,
    /// The budget from before such a change to the stores, and until when it holds.
    pub least_budget: Option<(u64, WallNanos)>,
    pub alarm: Option<Alarm>,
    /// The newest moment when the alarm was last cleared. Only later damage raises it again.
    pub alarm_cleared: Seq,
    pub decoys: Vec<Decoy>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Import {
    /// It stands for the path, so that there is none here to forget.
    path: [u8; 16],
    moment: Snapshot,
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

    /// For each import, whether it is among the last of its path that the policy keeps.
    fn imports_kept(&self) -> Vec<bool> {
        let last = self.policies().map(|policy| policy.last).max().unwrap_or(0);
        let mut later: HashMap<_, u32> = HashMap::new();
        let mut kept = Vec::new();
        for import in self.protection.imports.iter().rev() {
            let count = later
                .entry((import.moment.branch, import.path))
                .or_default();
            *count += 1;
            kept.push(*count <= last && self.is_live(import.moment.branch));
        }
        kept.reverse();
        kept
    }

    pub(super) fn import_pins(&self) -> impl Iterator<Item = Pin> {
        let imports = self.protection.imports.iter().zip(self.imports_kept());
        imports
            .filter(|(_, is_kept)| *is_kept)
            .map(|(import, _)| (import.moment.branch, import.moment.seq))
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

    /// What is no longer pinned may lose its rows, so a longer policy must not find it listed.
    pub(super) fn drop_lapsed_imports(&mut self) {
        let surplus = self.protection.imports.len().saturating_sub(MAX_IMPORTS);
        let mut stays = self.imports_kept();
        for (at, import) in self.protection.imports.iter().enumerate() {
            let Snapshot { branch, seq, .. } = import.moment;
            stays[at] |= at >= surplus && seq >= self.kept.horizon && self.is_live(branch);
        }
        if stays.contains(&false) {
            let mut stays = stays.into_iter();
            self.change_protection(|protection| {
                protection.imports.retain(|_| stays.next() == Some(true))
            });
            self.note_garbage();
        }
    }
}

impl Database {
    /// For `last:N`. The view must be held. Without the passphrase, the import that this one
    /// displaces goes in the trash as a snapshot.
    pub fn record_import(
        &self,
        view: &View,
        path: &[u8],
        authority: Authority,
    ) -> Result<Option<TrashId>> {
        let moment = Snapshot {
            branch: view.branch(),
            seq: view.until(),
            time: self.env().wall(),
            is_whole: false,
        };
        let path = self.tables.tag(path);
        let expires = self.in_a_week();
        self.edit_catalog(|catalog| {
            let kept_before = catalog.imports_kept();
            // The import has been made, and then only displaces none.
            if authority == Authority::Account && !catalog.has_room_in_trash() {
                return Ok(None);
            }
            catalog
                .change_protection(|protection| protection.imports.push(Import { path, moment }));
            let mut changes = kept_before.into_iter().zip(catalog.imports_kept());
            let Some(at) = changes.position(|(before, now)| before && !now) else {
                return Ok(None);
            };
            if authority == Authority::Passphrase {
                return Ok(None);
            }
            let displaced = catalog.protection.imports[at].moment;
            let name = Snapshot::name_for("import", displaced.time);
            Ok(Some(catalog.put_in_trash(
                Discarded::Snapshot(name, displaced),
                expires,
            )))
        })
    }
}
