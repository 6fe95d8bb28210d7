//! Folding the changes of thinned moments onto the next kept one, so that a diff still costs only
//! its changes.

use std::collections::{BTreeMap, BTreeSet};

use annal_log::codec::{decode, encode};
use annal_rows::{ActionId, BranchId, Change, Ino, Moment, Result, RowKey, Seq, View, damaged};

use super::Pass;

/// How many rows are folded at once.
const ROWS_PER_FOLD: usize = 20_000;
const ROWS_PER_COMMIT: usize = 256;
const CHANGES_PER_PART: usize = 2048;
/// Versions outlast moments, and say which program made them for as long as its action has a row.
const ACTIONS_KEPT: u64 = 250_000;

impl Pass<'_> {
    pub(super) fn fold_moments(&self) -> Result<()> {
        let kept = &self.catalog.kept;
        let mut after = Seq::ZERO;
        let older = kept
            .points
            .iter()
            .map(|point| point.seq)
            .chain(self.catalog.pins.all())
            .filter(|seq| *seq < kept.horizon);
        for seq in older.chain([kept.horizon]).collect::<BTreeSet<_>>() {
            let mut from = RowKey::moment(after + 1, 0).to_vec();
            while let Some(next) = self.fold(&from, after, seq)? {
                from = next;
            }
            after = seq;
        }
        Ok(())
    }

    pub(super) fn drop_old_actions(&self) -> Result<()> {
        let last = ActionId(self.db.last_action().0.saturating_sub(ACTIONS_KEPT));
        for row in self.db.actions(ActionId::NONE..=last) {
            let (id, action) = row?;
            if action.last > self.catalog.kept.horizon {
                break;
            }
            self.db.amend_action(id, None);
            self.db.pace(true)?;
        }
        Ok(())
    }

    /// Folds some of the moments between two that are kept onto the second. Returns the key to go
    /// on from.
    fn fold(&self, from: &[u8], after: Seq, onto: Seq) -> Result<Option<Vec<u8>>> {
        let db = self.db;
        let history = &self.db.tables.history;
        let mut keys = Vec::new();
        let mut touched = BTreeMap::<BranchId, BTreeSet<Ino>>::new();
        let mut changes = 0;
        for row in history
            .scan(from, &RowKey::moment(onto.max(after + 1), 0))
            .take(ROWS_PER_FOLD)
        {
            let row = row?;
            let moment: Moment = decode(&row.value)?;
            touched
                .entry(moment.branch)
                .or_default()
                .extend(moment.changes.iter().map(Change::ino));
            keys.push(row.key);
            changes += moment.changes.len();
            if changes > 16 * ROWS_PER_FOLD {
                break;
            }
        }
        let Some(next) = keys.last().map(|last| [last, &[0][..]].concat()) else {
            return Ok(None);
        };
        let mut own = None;
        let mut next_part = 0;
        for row in history.scan_prefix(&RowKey::moment(onto, 0), RowKey::prefix_bytes(1)) {
            let row = row?;
            let part: Moment = decode(&row.value)?;
            if let Some(inos) = touched.get_mut(&part.branch) {
                for change in part.changes.iter() {
                    inos.remove(&change.ino());
                }
            }
            own = own.or(Some(part));
            next_part = RowKey(row.key).number_at(1) + 1;
        }
        let own = own.ok_or_else(|| damaged("a kept moment has no row"))?;
        let mut parts = Vec::new();
        for (branch, inos) in touched {
            let changes = self.still_seen(branch, inos, after, onto)?;
            parts.extend(changes.chunks(CHANGES_PER_PART).map(|part| Moment {
                branch,
                changes: part.to_vec(),
                action: ActionId::NONE,
                ..own
            }));
        }
        let no_reading = db.folding.write();
        db.commit(|_, batch| {
            for (number, part) in (next_part..).zip(parts) {
                batch.put_history(&RowKey::moment(onto, number), Some(encode(&part).into()));
            }
        });
        // A crash here leaves changes that are listed twice. Each commit is short, since every
        // writer waits for it.
        for keys in keys.chunks(ROWS_PER_COMMIT) {
            db.commit(|_, batch| {
                for key in keys {
                    batch.put_history(key, None);
                }
            });
        }
        drop(no_reading);
        db.pace(true)?;
        Ok(Some(next))
    }

    /// Those of a branch's inodes that its kept moments on either side have.
    fn still_seen(
        &self,
        branch: BranchId,
        inos: BTreeSet<Ino>,
        after: Seq,
        onto: Seq,
    ) -> Result<Vec<Change>> {
        let view = View::new(&self.db.tables, self.catalog.layers(branch));
        let Some(later) = self.catalog.first_kept(&view, onto) else {
            return Ok(Vec::new());
        };
        let sides: Vec<View> = self
            .catalog
            .last_kept(&view, after)
            .into_iter()
            .chain([later])
            .map(|seq| view.at(seq))
            .collect();
        let mut changes = Vec::new();
        for ino in inos {
            let seen = sides
                .iter()
                .map(|side| side.get(RowKey::inode(ino)))
                .collect::<Result<Vec<_>>>()?;
            if seen.iter().any(Option::is_some) {
                changes.push(Change::Touched(ino));
            }
        }
        Ok(changes)
    }
}
