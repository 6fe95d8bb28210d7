//! Who did what, and who was refused. Changes to files come from the table of moments, and the rest from here.

use annal_env::WallNanos;
use annal_fs::{Caller, NodeId};
use annal_log::codec::{decode, encode};
use serde::{Deserialize, Serialize};

use crate::rows::{BranchId, Ino, RowKey, Table};
use crate::{Files, Result, Volume};

/// Of acts, and apart from them of refusals, so that nobody can push an act out by being refused.
const ROWS_KEPT: u64 = 50_000;
const MAX_ACT_BYTES: usize = 200;

/// It holds no path, so that there is none to forget.
#[derive(Serialize, Deserialize)]
struct Row {
    time: WallNanos,
    user: u32,
    act: String,
    about: Option<(BranchId, Ino)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuditEntry {
    pub time: WallNanos,
    pub user: u32,
    pub act: String,
    pub path: Option<Vec<u8>>,
    pub was_refused: bool,
}

impl Volume {
    fn audit(&self, was_refused: bool, user: u32, act: &str, about: Option<(BranchId, Ino)>) {
        if !self.log().is_writable() {
            return;
        }
        let act = act[..act.floor_char_boundary(MAX_ACT_BYTES)].trim_end().to_owned();
        let (row, mut state) = (Row { time: self.log().env().wall(), user, act, about }, self.state.lock());
        let count = &mut state.counters.audited[usize::from(was_refused)];
        let key = |number| RowKey::new(Table::Audit).number(was_refused.into()).number(number);
        self.tables.history.put(&key(*count), Some(encode(&row).into()));
        count.checked_sub(ROWS_KEPT).inspect(|oldest| self.tables.history.put(&key(*oldest), None));
        *count += 1;
        self.engine.note_transaction();
    }

    /// For something that is not a change to files. `act` must not hold a path.
    pub fn note_act(&self, user: u32, act: &str, about: Option<(BranchId, Ino)>) {
        self.audit(false, user, act, about);
    }

    pub fn note_refusal(&self, user: u32, act: &str, about: Option<(BranchId, NodeId)>) {
        self.audit(true, user, act, about.map(|(branch, node)| (branch, crate::past::split_node(node).1)));
    }
}

impl Files {
    /// Only for an admin. Offers what has happened since a moment, newest first, with this branch's changes to files.
    pub fn audit(
        &self,
        caller: &Caller,
        since: Option<&str>,
        accept: &mut dyn FnMut(AuditEntry) -> bool,
    ) -> Result<()> {
        let (volume, mut rows) = (self.volume(), Vec::new());
        let since = since.map_or(Ok(WallNanos::MIN), |moment| volume.start_of(&self.past.base, moment))?;
        for row in volume.tables.history.sweep(&RowKey::new(Table::Audit), RowKey::prefix_bytes(0)) {
            let row = row?;
            let (was_refused, row) = (RowKey(row.key).number_at(0) == 1, decode::<Row>(&row.value)?);
            rows.extend((row.time >= since).then_some((was_refused, row)));
        }
        rows.sort_by_key(|(_, row)| row.time);
        let mut offer_from = |time: WallNanos, accept: &mut dyn FnMut(AuditEntry) -> bool| {
            while let Some((was_refused, Row { time, user, act, about })) = rows.pop_if(|(_, row)| row.time >= time) {
                let path = about.and_then(|(branch, ino)| volume.visible_path(caller, branch, ino).ok()?);
                if !accept(AuditEntry { time, user, act, path, was_refused }) {
                    rows.clear();
                    return false;
                }
            }
            true
        };
        self.changes(caller, b"", &mut |change| {
            let (time, act) = (change.time, format!("{:?}", change.action).to_lowercase());
            let entry = AuditEntry { time, user: change.user, act, path: Some(change.path), was_refused: false };
            time >= since && offer_from(time, accept) && accept(entry)
        })?;
        offer_from(since, accept);
        Ok(())
    }
}
