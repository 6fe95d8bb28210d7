//! Taking what is forgotten out of the account of changes, and out of the actions.

use std::collections::HashSet;

use annal_log::codec::{decode, encode};
use annal_rows::{Action, ActionId, Change, Moment, Name, Result, RowKey, Seq, Table};

use super::Until;
use super::scope::Erasure;
use crate::Collector;

/// The kernel cuts a program's name to this length, and only its first word is kept.
const PROCESS_NAME_BYTES: usize = 15;

impl Collector {
    pub(super) fn erase_traces(&self, scope: &Erasure, until: &Until) -> Result<()> {
        let db = &self.db;
        // The actions that have done something to what is forgotten.
        let mut involved = HashSet::new();
        for row in db
            .tables
            .history
            .sweep(&RowKey::new(Table::Moment), RowKey::prefix_bytes(0))
        {
            let row = row?;
            let seq = Seq(RowKey(row.key.clone()).number_at(0));
            let mut moment: Moment = decode(&row.value)?;
            if seq > until.on(moment.branch) {
                continue;
            }
            let is_named = |name: &Name| {
                scope.has_name(name.folder, &name.name, seq.saturating_sub(1)..seq + 1)
            };
            let mut changed = false;
            for change in &mut moment.changes {
                if scope.inodes.contains(&change.ino()) || change.names().any(is_named) {
                    changed |= std::mem::replace(change, Change::Touched(change.ino())) != *change;
                    involved.insert(moment.action);
                }
            }
            if changed {
                db.commit(|_, batch| batch.put_history(&row.key, Some(encode(&moment).into())));
            }
            db.pace(changed)?;
        }

        for id in involved {
            let is_emptied = match db.action(id)? {
                Some(action) => !self.has_changes_left(id, &action)?,
                None => false,
            };
            if is_emptied {
                db.amend_action(id, None);
            }
            db.pace(is_emptied)?;
        }
        Ok(())
    }

    /// A script that is forgotten has given its name to what it did. This needs the names, so it
    /// comes before they are erased.
    pub(super) fn unname_programs(&self, scope: &Erasure) -> Result<()> {
        let db = &self.db;
        let actions = || db.actions(ActionId::NONE..=db.last_action());
        let mut innocent = HashSet::new();
        for row in actions() {
            innocent.extend(row?.1.program.map(|name| name.as_bytes().to_vec()));
        }
        let mut suspect = |name: &[u8]| {
            let cut = &name[..name.len().min(PROCESS_NAME_BYTES)];
            let first_word = cut.split(|byte| *byte == b' ').next().unwrap_or(cut);
            for form in [name, cut, first_word] {
                innocent.remove(form);
            }
        };
        scope.names.iter().for_each(|(own, _)| suspect(&own.name));
        let branches: Vec<_> = db.catalog().branches.keys().copied().collect();
        for branch in branches {
            let events = RowKey::new(Table::Event).on(branch);
            for row in db.tables.history.sweep(&events, RowKey::prefix_bytes(0)) {
                let key = RowKey(row?.key);
                if scope.inodes.contains(&key.owner()) {
                    suspect(key.name_after(2));
                }
            }
        }
        for row in actions() {
            let (id, mut action) = row?;
            let name = action.program.take();
            let is_named = name.is_some_and(|name| !innocent.contains(name.as_bytes()));
            if is_named {
                db.amend_action(id, Some(&action));
            }
            db.pace(is_named)?;
        }
        Ok(())
    }

    fn has_changes_left(&self, id: ActionId, action: &Action) -> Result<bool> {
        // What it did in moments that have been thinned is not known.
        if action.first < action.last && action.first <= self.db.catalog().kept.horizon {
            return Ok(true);
        }
        for row in self.db.tables.moments(action.first) {
            let (seq, moment) = row?;
            if seq > action.last {
                break;
            }
            if moment.action == id
                && moment
                    .changes
                    .iter()
                    .any(|change| !matches!(change, Change::Touched(_)))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
