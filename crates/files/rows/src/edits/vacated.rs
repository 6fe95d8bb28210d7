//! The access rules of names that have just been given up.
//!
//! An editor saves by moving or deleting the old file and making a new one. Rules sit on an inode,
//! so the new file would have none, and whoever they shut out could read it. Keeping them for ever
//! was rejected: a file that happens to get the name next year would be shared with whoever had the
//! last one.

use annal_fs::{Kind, Time};
use annal_log::codec::{decode, encode};
use serde::{Deserialize, Serialize};

use crate::{Database, Entry, Ino, Name, Result, RowKey, Rule, Table, Transaction};

const KEPT_FOR_SECONDS: i64 = 600;

/// It is a row, since a crash can come between the two halves of a save.
#[derive(Serialize, Deserialize)]
struct Vacancy {
    /// These two must be the same when the name is taken again.
    is_folder: bool,
    user: u32,
    time: Time,
    rules: Vec<Rule>,
}

impl Vacancy {
    fn is_fresh(&self, now: Time) -> bool {
        now.seconds.saturating_sub(self.time.seconds) <= KEPT_FOR_SECONDS
    }
}

impl Transaction<'_> {
    /// The cookie stands for the name, so that there is none here to forget.
    fn vacancy_key(&self, name: &Name) -> RowKey {
        let cookie = self.view.tables.cookie(&name.name);
        RowKey::new(Table::Vacated)
            .on(self.view.branch())
            .number(name.folder)
            .number(cookie)
    }

    /// For a name that this transaction frees.
    pub fn vacate(&mut self, name: &Name, entry: Entry) -> Result<()> {
        let key = self.vacancy_key(name);
        let rules = self.view.rules(entry.ino)?;
        if !rules.is_empty() {
            let vacancy = Vacancy {
                is_folder: entry.kind == Kind::Folder,
                user: self.user,
                time: self.now(),
                rules,
            };
            self.set_unversioned(key, Some(encode(&vacancy)));
        } else if self.view.tables.present.get(&key)?.is_some() {
            // Rules that were taken off the last file must not come back from the one before it.
            self.set_unversioned(key, None);
        }
        Ok(())
    }

    /// Gives what takes a free name the rules that the name just had, unless it has its own.
    pub fn occupy(&mut self, name: &Name, entry: Entry) -> Result<()> {
        let Some(row) = self.view.tables.present.get(&self.vacancy_key(name))? else {
            return Ok(());
        };
        let vacancy: Vacancy = decode(&row)?;
        let is_same_save =
            vacancy.is_folder == (entry.kind == Kind::Folder) && vacancy.user == self.user;
        if is_same_save && vacancy.is_fresh(self.now()) {
            self.adopt_rules(entry.ino, &vacancy.rules)?;
        }
        Ok(())
    }

    /// Gives an inode these rules, unless it has its own.
    pub fn adopt_rules(&mut self, ino: Ino, rules: &[Rule]) -> Result<()> {
        if !rules.is_empty() && self.view.rules(ino)?.is_empty() {
            self.put(RowKey::new(Table::Rules).number(ino), rules);
        }
        Ok(())
    }
}

impl Database {
    /// Deletes a row of this table if it is of no more use. Call it with its branch locked.
    pub fn drop_stale_vacancy(&self, key: &RowKey) -> Result<()> {
        let Some(row) = self.tables.present.get(key)? else {
            return Ok(());
        };
        let is_live = self.catalog().is_live(key.branch());
        if !is_live || !decode::<Vacancy>(&row)?.is_fresh(self.now()) {
            self.commit(|_, batch| batch.put_present(key, None));
        }
        Ok(())
    }
}
