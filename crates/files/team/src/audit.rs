//! Who did what, and who was refused. Changes to files come from the table of moments, and the rest
//! from here.

use annal_env::WallNanos;
use annal_fs::{Caller, NodeId};
use annal_history::split_node;
use annal_log::codec::{decode, encode};
use annal_rows::{Attribution, BranchId, Ino, Result, RowKey, Table};
use serde::{Deserialize, Serialize};

use crate::{Sharing, Team};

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

/// What follows a row, for a command.
#[derive(Default, Serialize, Deserialize)]
struct Particulars {
    detail: String,
    has_failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AuditResult {
    Ok,
    /// For want of a right.
    Refused,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuditEntry {
    pub time: WallNanos,
    pub user: u32,
    /// For a change to files.
    pub by: Attribution,
    pub act: String,
    /// The names and values that a command was given.
    pub detail: String,
    pub path: Option<Vec<u8>>,
    pub result: AuditResult,
}

/// A file or folder that an act was about. The audit shows the path that it has when it is read.
pub struct AuditSubject(BranchId, Ino);

impl Team {
    fn audit(
        &self,
        result: AuditResult,
        user: u32,
        (act, detail): (&str, &str),
        about: Option<(BranchId, Ino)>,
    ) {
        if !self.db.log().is_writable() {
            return;
        }
        let shortened = |text: &str| {
            text[..text.floor_char_boundary(MAX_ACT_BYTES)]
                .trim_end()
                .to_owned()
        };
        let row = Row {
            time: self.db.env().wall(),
            user,
            act: shortened(act),
            about,
        };
        let row = (
            row,
            Particulars {
                detail: shortened(detail),
                has_failed: result == AuditResult::Failed,
            },
        );
        let was_refused = result != AuditResult::Ok;
        let key = |number: u64| RowKey::new(Table::Audit).number(was_refused).number(number);
        self.db.commit(|ledger, batch| {
            let number = ledger.count_audited(was_refused);
            batch.put_history(&key(number), Some(encode(&row).into()));
            if let Some(oldest) = number.checked_sub(ROWS_KEPT) {
                batch.put_history(&key(oldest), None);
            }
        });
    }

    /// For something that is not a change to files. `act` must not hold a path.
    pub fn note_act(&self, user: u32, act: &str, about: Option<(BranchId, Ino)>) {
        self.audit(AuditResult::Ok, user, (act, ""), about);
    }

    /// `detail` must not hold a path in the volume.
    pub fn note_command(
        &self,
        result: AuditResult,
        user: u32,
        (act, detail): (&str, &str),
        about: Option<AuditSubject>,
    ) {
        self.audit(
            result,
            user,
            (act, detail),
            about.map(|place| (place.0, place.1)),
        );
    }

    pub fn note_refusal(&self, user: u32, act: &str, about: Option<(BranchId, NodeId)>) {
        self.audit(
            AuditResult::Refused,
            user,
            (act, ""),
            about.map(|(branch, node)| (branch, split_node(node).1)),
        );
    }
}

impl Sharing<'_> {
    pub fn place_of(&self, path: &[u8]) -> Option<AuditSubject> {
        let entry = self.names.base.walk(path).ok()??;
        Some(AuditSubject(self.names.base.branch(), entry.ino))
    }

    /// Only for an admin. Offers what has happened since a moment, newest first, with this branch's
    /// changes to files.
    pub fn audit(
        &self,
        caller: &Caller,
        since: Option<&str>,
        accept: &mut dyn FnMut(AuditEntry) -> bool,
    ) -> Result<()> {
        let team = self.team;
        let mut rows = Vec::new();
        let since = since.map_or(Ok(WallNanos::MIN), |moment| {
            self.names.history.start_of(&self.names.base, moment)
        })?;
        for row in team
            .db
            .tables
            .history
            .sweep(&RowKey::new(Table::Audit), RowKey::prefix_bytes(0))
        {
            let row = row?;
            let was_refused = RowKey(row.key).number_at(0) == 1;
            let (row, particulars) = match decode::<(Row, Particulars)>(&row.value) {
                Ok(both) => both,
                Err(_) => (decode::<Row>(&row.value)?, Particulars::default()),
            };
            let result = match (was_refused, particulars.has_failed) {
                (false, _) => AuditResult::Ok,
                (true, false) => AuditResult::Refused,
                (true, true) => AuditResult::Failed,
            };
            if row.time >= since {
                rows.push(((result, particulars.detail), row));
            }
        }
        rows.sort_by_key(|(_, row)| row.time);
        let mut offer_from = |time: WallNanos, accept: &mut dyn FnMut(AuditEntry) -> bool| {
            while let Some((
                (result, detail),
                Row {
                    time,
                    user,
                    act,
                    about,
                },
            )) = rows.pop_if(|(_, row)| row.time >= time)
            {
                let path =
                    about.and_then(|(branch, ino)| team.visible_path(caller, branch, ino).ok()?);
                if !accept(AuditEntry {
                    time,
                    user,
                    by: Attribution::default(),
                    act,
                    detail,
                    path,
                    result,
                }) {
                    rows.clear();
                    return false;
                }
            }
            true
        };
        self.names.changes(caller, b"", &mut |change| {
            let time = change.time;
            let act = format!("{:?}", change.kind).to_lowercase();
            let entry = AuditEntry {
                time,
                user: change.user,
                by: change.by,
                act,
                detail: String::new(),
                path: Some(change.path),
                result: AuditResult::Ok,
            };
            time >= since && offer_from(time, accept) && accept(entry)
        })?;
        offer_from(since, accept);
        Ok(())
    }
}
