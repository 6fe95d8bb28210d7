//! Actions: what one command did.
//!
//! Each moment and each version has its action's number. An action's own row changes with every one
//! of its transactions, so it is kept in the ledger, and written at a cut.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use annal_engine::Batch;
use annal_env::WallNanos;
use annal_env::sync::atomic::Ordering;
use annal_log::codec::{decode, encode_exactly};
use serde::{Deserialize, Serialize};

use crate::{BranchId, Database, Ledger, Result, RowKey, Seq, Stamp, Table};

/// They are numbered in the order in which they began, through all branches.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct ActionId(pub u64);

impl ActionId {
    /// For upkeep, and for all that format 1 wrote.
    pub const NONE: Self = Self(0);

    pub fn parse(text: &str) -> Option<Self> {
        text.strip_prefix(['a', 'A'])?.parse().ok().map(Self)
    }

    fn key(self) -> RowKey {
        RowKey::new(Table::Action).number(self.0)
    }
}

impl fmt::Display for ActionId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&format!("a{}", self.0))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Action {
    pub branch: BranchId,
    pub user: u32,
    pub program: Option<Arc<str>>,
    /// Its first and last transactions. Those of other actions may lie between.
    pub first: Seq,
    pub last: Seq,
    pub began: WallNanos,
    pub ended: WallNanos,
}

/// An action that may get more transactions.
#[derive(Clone)]
pub struct OpenAction {
    pub id: ActionId,
    pub user: u32,
    pub program: Option<Arc<str>>,
    /// Its first, once it has one.
    pub first: Option<Stamp>,
}

/// What made a change or a version, as far as that is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attribution {
    pub action: Option<ActionId>,
    pub program: Option<Arc<str>>,
}

impl Ledger {
    pub fn extend_action(&mut self, branch: BranchId, open: &OpenAction, last: Stamp) {
        let first = open.first.unwrap_or(last);
        let action = Action {
            branch,
            user: open.user,
            program: open.program.clone(),
            first: first.seq,
            last: last.seq,
            began: first.time,
            ended: last.time,
        };
        self.unsaved_actions.insert(open.id, action);
    }

    pub(crate) fn save_actions(&mut self, batch: &mut Batch) {
        while let Some((id, action)) = self.unsaved_actions.pop_first() {
            batch.put_history(&id.key(), Some(encode_exactly(&action)));
        }
    }
}

impl Database {
    pub fn begin_action(&self, user: u32, program: Option<Arc<str>>) -> OpenAction {
        let last = self
            .tables
            .shared
            .head
            .last_action
            .fetch_add(1, Ordering::Relaxed);
        OpenAction {
            id: ActionId(last + 1),
            user,
            program,
            first: None,
        }
    }

    pub fn last_action(&self) -> ActionId {
        ActionId(self.tables.shared.head.last_action.load(Ordering::Relaxed))
    }

    pub fn action(&self, id: ActionId) -> Result<Option<Action>> {
        if let Some(action) = self.read_ledger(|ledger| ledger.unsaved_actions.get(&id).cloned()) {
            return Ok(Some(action));
        }
        let row = self.tables.history.get(&id.key())?;
        Ok(row.map(|row| decode(&row)).transpose()?)
    }

    pub fn attribution(&self, id: ActionId) -> Result<Attribution> {
        let action = if id == ActionId::NONE {
            None
        } else {
            self.action(id)?
        };
        Ok(Attribution {
            action: action.is_some().then_some(id),
            program: action.and_then(|action| action.program),
        })
    }

    /// Oldest first.
    pub fn actions(
        &self,
        ids: RangeInclusive<ActionId>,
    ) -> impl Iterator<Item = Result<(ActionId, Action)>> + use<> {
        if self.read_ledger(|ledger| !ledger.unsaved_actions.is_empty()) {
            self.commit(Ledger::save_actions);
        }
        let end = ActionId(ids.end().0.saturating_add(1));
        self.tables
            .history
            .scan(&ids.start().key(), &end.key())
            .map(|row| {
                let row = row?;
                Ok((ActionId(RowKey(row.key).number_at(0)), decode(&row.value)?))
            })
    }

    /// Replaces or deletes an action's row. One that goes on writes its own again.
    pub fn amend_action(&self, id: ActionId, action: Option<&Action>) {
        self.commit(|_, batch| batch.put_history(&id.key(), action.map(encode_exactly)));
    }
}
