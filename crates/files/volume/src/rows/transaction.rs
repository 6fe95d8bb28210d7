//! A set of changes that takes effect whole or not at all.

use std::collections::BTreeMap;

use annal_env::WallNanos;
use annal_fs::Time;
use annal_log::codec::{decode, encode, encode_onto};
use bytes::Bytes;
use serde::Serialize;

use super::{Change, Entry, Event, Ino, Inode, Name, RowKey, Save, Seq, Table, View, split_born};
use crate::Result;

/// Reads through `view` do not see the transaction's own changes. [`Self::inode`] does.
pub(crate) struct Transaction<'a> {
    pub view: &'a View,
    pub seq: Seq,
    pub time: WallNanos,
    /// What its files show as the time. A client decides that for its own changes.
    pub shown_time: Time,
    pub user: u32,
    pub changes: Vec<Change>,
    pub(super) rows: BTreeMap<RowKey, Option<Bytes>>,
    pub(super) events: Vec<(Name, Event)>,
    /// Inodes and folders whose rows leave no history if they were born after a moment. A folder stands for its entries.
    pub(super) unkept: Vec<(Ino, bool, Seq)>,
    pub moves_folder: bool,
    /// Changing an entry leaves its folder's inode as it is, times and counts alike.
    pub keeps_folders: bool,
}

impl<'a> Transaction<'a> {
    pub fn new(view: &'a View, seq: Seq, time: WallNanos, user: u32) -> Self {
        Self {
            view,
            seq,
            time,
            shown_time: Time::from_nanos(time),
            user,
            changes: Vec::new(),
            rows: BTreeMap::new(),
            events: Vec::new(),
            unkept: Vec::new(),
            moves_folder: false,
            keeps_folders: false,
        }
    }

    pub fn now(&self) -> Time {
        self.shown_time
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.events.is_empty()
    }

    pub fn put<T: Serialize + ?Sized>(&mut self, key: RowKey, payload: &T) {
        let value = encode_onto(&(self.seq, payload), Vec::with_capacity(128));
        self.rows.insert(key, Some(Bytes::copy_from_slice(&value)));
    }

    pub fn delete(&mut self, key: RowKey) {
        self.rows.insert(key, None);
    }

    pub fn inode(&self, ino: Ino) -> Result<Inode> {
        match self.rows.get(&RowKey::inode(ino)) {
            Some(Some(value)) => Ok(decode::<(Seq, Inode)>(value)?.1),
            Some(None) => Err(annal_fs::Errno::NOENT.into()),
            None => self.view.inode(ino),
        }
    }

    pub fn put_inode(&mut self, ino: Ino, inode: &Inode) {
        self.put(RowKey::inode(ino), inode);
    }

    pub fn set_entry(&mut self, name: &Name, entry: Option<Entry>) {
        let key = self.view.tables.name_key(Table::Entry, name.folder, &name.name);
        match entry {
            Some(entry) => self.put(key, &entry),
            None => self.delete(key),
        }
    }

    /// A version that this transaction completes.
    pub fn save(&self, ino: Ino, inode: &Inode) -> Save {
        Save {
            ino,
            kind: inode.kind,
            written: inode.written,
            at: self.seq,
            time: self.time,
            user: self.user,
            skipped: 0,
        }
    }

    /// A later event for the same name replaces an earlier one.
    pub fn add_event(&mut self, name: &Name, event: Event) {
        self.events.push((name.clone(), event));
    }

    pub fn drop_events(&mut self) {
        (self.events, self.moves_folder) = (Vec::new(), false);
    }

    /// Applies the rows, and returns the changes. Everything that can fail comes before the first write.
    pub fn apply(self) -> Result<Vec<Change>> {
        let (tables, branch) = (&self.view.tables, self.view.branch());
        let mut writes = Vec::with_capacity(self.rows.len());
        for (key, value) in self.rows {
            let key = key.on(branch);
            let old = tables.present.get(&key)?;
            // No moment sees a row that is born and dies in one transaction.
            let owner = (key.number_at(0), key.is_in(Table::Entry));
            let kept_until = self
                .unkept
                .iter()
                .find(|(ino, entries, _)| (*ino, *entries) == owner)
                .map_or(Seq::MAX, |(.., seq)| *seq);
            let seen = old
                .as_ref()
                .map(split_born)
                .transpose()?
                .is_some_and(|(born, _)| born < self.seq && born <= kept_until);
            let hides = value.is_none() && self.view.get_below(1, key.clone())?.is_some();
            writes.push((key, old.filter(|_| seen), value.or_else(|| hides.then(|| encode(&self.seq).into()))));
        }
        for (key, old, value) in writes {
            if old.is_some() {
                tables.history.put(&key.clone().number(self.seq), old);
            }
            tables.present.put(&key, value);
        }
        if self.moves_folder {
            tables.history.put(&RowKey::new(Table::Move).number(self.seq), Some(encode(&true).into()));
        }
        for (name, event) in self.events {
            let key = tables.name_key(Table::Event, name.folder, &name.name);
            tables.history.put(&key.on(branch).number(self.seq), Some(encode(&event).into()));
        }
        Ok(self.changes)
    }
}
