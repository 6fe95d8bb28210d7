//! The access rules of names that have just been given up.
//!
//! An editor saves by moving or deleting the old file and making a new one. Rules sit on an inode, so the new file
//! would have none, and whoever they shut out could read it. Keeping them for ever was rejected: a file that happens to
//! get the name next year would be shared with whoever had the last one.

use std::collections::VecDeque;

use annal_fs::{Kind, Time};
use annal_log::codec::{decode, encode};
use serde::{Deserialize, Serialize};

use super::Writer;
use crate::Result;
use crate::rows::{BranchId, Entry, Ino, Name, RowKey, Table, Tables, Transaction};
use crate::rules::Rule;

const KEPT_FOR_SECONDS: i64 = 600;
const MAX_RULES: usize = 16_384;

/// Oldest first. It is stored, since a crash can come between the two halves of a save.
#[derive(Default)]
pub(super) struct Vacated {
    names: VecDeque<Vacancy>,
    is_unsaved: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Vacancy {
    slot: Slot,
    time: Time,
    rules: Vec<Rule>,
}

/// A name, with what must be the same when it is taken again.
#[derive(PartialEq, Serialize, Deserialize)]
struct Slot {
    branch: BranchId,
    folder: Ino,
    /// It stands for the name, so that there is none here to forget.
    cookie: u64,
    is_folder: bool,
    user: u32,
}

impl Slot {
    fn new(transaction: &Transaction, name: &Name, kind: Kind) -> Self {
        Self {
            branch: transaction.view.branch(),
            folder: name.folder,
            cookie: transaction.view.tables.cookie(&name.name),
            is_folder: kind == Kind::Folder,
            user: transaction.user,
        }
    }
}

impl Vacancy {
    /// For a name that a transaction frees. `None` if what had it has no rules of its own.
    pub fn of(transaction: &Transaction, name: &Name, entry: Entry) -> Result<Option<Self>> {
        let rules = transaction.view.rules(entry.ino)?;
        if rules.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self { slot: Slot::new(transaction, name, entry.kind), time: transaction.now(), rules }))
    }

    fn is_fresh(&self, now: Time) -> bool {
        now.seconds.saturating_sub(self.time.seconds) <= KEPT_FOR_SECONDS
    }
}

impl Vacated {
    pub fn load(tables: &Tables) -> annal_log::Result<Self> {
        let row = tables.present.get(&RowKey::new(Table::Vacated))?;
        let names = row.map(|row| decode(&row)).transpose()?.unwrap_or_default();
        Ok(Self { names, is_unsaved: false })
    }

    pub fn save(&mut self, tables: &Tables) {
        if std::mem::take(&mut self.is_unsaved) {
            tables.present.put(&RowKey::new(Table::Vacated), Some(encode(&self.names).into()));
        }
    }

    /// Gives what takes a free name the rules that the name just had, unless it has its own.
    pub fn pass_on(&self, transaction: &mut Transaction, name: &Name, entry: Entry) -> Result<()> {
        if self.names.is_empty() {
            return Ok(());
        }
        let slot = Slot::new(transaction, name, entry.kind);
        let vacancy = self.names.iter().find(|vacancy| vacancy.slot == slot && vacancy.is_fresh(transaction.now()));
        match vacancy {
            Some(vacancy) => transaction.adopt_rules(entry.ino, &vacancy.rules),
            None => Ok(()),
        }
    }
}

impl Transaction<'_> {
    /// Gives an inode these rules, unless it has its own.
    pub(super) fn adopt_rules(&mut self, ino: Ino, rules: &[Rule]) -> Result<()> {
        if !rules.is_empty() && self.view.rules(ino)?.is_empty() {
            self.put(RowKey::new(Table::Rules).number(ino), rules);
        }
        Ok(())
    }
}

impl Writer<'_> {
    /// For after a transaction has freed a name.
    pub(super) fn note_vacated(&mut self, name: &Name, vacancy: Option<Vacancy>) {
        let vacated = &mut self.state.vacated;
        if vacated.names.is_empty() && vacancy.is_none() {
            return;
        }
        // Rules that were taken off the last file must not come back from the one before it.
        let place = (self.view.branch(), name.folder, self.view.tables.cookie(&name.name));
        let count = vacated.names.len();
        vacated.names.retain(|old| (old.slot.branch, old.slot.folder, old.slot.cookie) != place);
        vacated.is_unsaved |= vacated.names.len() != count;
        let Some(vacancy) = vacancy else { return };
        vacated.names.retain(|old| old.is_fresh(vacancy.time));
        vacated.names.push_back(vacancy);
        let mut rules: usize = vacated.names.iter().map(|vacancy| vacancy.rules.len()).sum();
        while rules > MAX_RULES {
            rules -= vacated.names.pop_front().expect("the rules are in some").rules.len();
        }
        vacated.is_unsaved = true;
    }
}
