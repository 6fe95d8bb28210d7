//! A set of changes that takes effect whole or not at all.
//!
//! A small one is built under its branch's lock alone, before it has a number. Wherever that
//! belongs, it has a stand-in, which is replaced when it is published.

use std::collections::BTreeMap;

use annal_engine::Batch;
use annal_env::WallNanos;
use annal_fs::{Errno, Time};
use annal_log::codec::{encode, encode_exactly};
use bytes::Bytes;
use serde::Serialize;

use crate::view::born_at;
use crate::{
    ActionId, Change, Entry, Event, Ino, Inode, NOW, Name, Result, RowKey, Save, Seq, Stamp, Table,
    View, split_born,
};

/// Reads through `view` do not see the transaction's own changes. [`Self::inode`] does.
pub struct Transaction<'a> {
    pub view: &'a View,
    /// It may be the stand-in, so it is only for the fields of inodes and saves.
    pub seq: Seq,
    pub time: WallNanos,
    /// What its files show as the time. A client decides that for its own changes.
    pub shown_time: Time,
    pub user: u32,
    pub action: ActionId,
    pub changes: Vec<Change>,
    /// Less those that it removes.
    pub added_inodes: i64,
    pub moves_folder: bool,
    /// Changing an entry leaves its folder's inode as it is, times and counts alike.
    pub keeps_folders: bool,
    pub(crate) rows: BTreeMap<RowKey, NewValue>,
    pub(crate) events: Vec<(Name, Event)>,
    /// Inodes and folders whose rows leave no history, each with since when. A folder stands for
    /// its entries.
    pub(crate) unkept: Vec<(Ino, bool, Seq)>,
    unversioned: Vec<(RowKey, Option<Bytes>)>,
}

pub(crate) enum NewValue {
    /// It may hold the stand-in, and so is encoded last.
    Inode(Box<Inode>),
    Payload(Vec<u8>),
    Deleted,
}

/// A transaction that has read all that it needs, so that writing it cannot fail or wait.
pub(crate) struct Prepared {
    pub changes: Vec<Change>,
    rows: Vec<PreparedRow>,
    events: Vec<(RowKey, Event)>,
    unversioned: Vec<(RowKey, Option<Bytes>)>,
    moves_folder: bool,
}

struct PreparedRow {
    key: RowKey,
    /// With its birth.
    old: Option<(Seq, Bytes)>,
    new: NewValue,
    unkept_since: Option<Seq>,
}

impl<'a> Transaction<'a> {
    /// One that gets its number when it is published.
    pub fn small(view: &'a View, time: WallNanos, user: u32) -> Self {
        Self::step(
            view,
            Stamp {
                seq: Seq::PENDING,
                time,
            },
            user,
        )
    }

    /// A part of a large transaction, or of a draft.
    pub fn step(view: &'a View, Stamp { seq, time }: Stamp, user: u32) -> Self {
        Self {
            view,
            seq,
            time,
            shown_time: Time::from_nanos(time),
            user,
            action: ActionId::NONE,
            changes: Vec::new(),
            added_inodes: 0,
            moves_folder: false,
            keeps_folders: false,
            rows: BTreeMap::new(),
            events: Vec::new(),
            unkept: Vec::new(),
            unversioned: Vec::new(),
        }
    }

    pub fn now(&self) -> Time {
        self.shown_time
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.events.is_empty()
    }

    pub fn put<T: Serialize + ?Sized>(&mut self, key: RowKey, payload: &T) {
        debug_assert!(key.is_versioned() && !key.is_in(Table::Inode));
        self.rows.insert(key, NewValue::Payload(encode(payload)));
    }

    pub fn delete(&mut self, key: RowKey) {
        self.rows.insert(key, NewValue::Deleted);
    }

    /// Sets or deletes a row of this branch that has no history, and that its own branches do not
    /// see.
    pub fn set_unversioned(&mut self, key: RowKey, value: Option<Vec<u8>>) {
        debug_assert!(!key.is_versioned());
        self.unversioned
            .push((key.on(self.view.branch()), value.map(Bytes::from)));
    }

    pub fn inode(&self, ino: Ino) -> Result<Inode> {
        match self.rows.get(&RowKey::inode(ino)) {
            Some(NewValue::Inode(inode)) => Ok(Inode::clone(inode)),
            Some(_) => Err(Errno::NOENT.into()),
            None => self.view.inode(ino),
        }
    }

    pub fn put_inode(&mut self, ino: Ino, inode: &Inode) {
        self.rows
            .insert(RowKey::inode(ino), NewValue::Inode(Box::new(inode.clone())));
    }

    pub fn set_entry(&mut self, name: &Name, entry: Option<Entry>) {
        let key = self
            .view
            .tables
            .name_key(Table::Entry, name.folder, &name.name);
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
            action: self.action,
        }
    }

    /// A later event for the same name replaces an earlier one.
    pub fn add_event(&mut self, name: &Name, event: Event) {
        self.events.push((name.clone(), event));
    }

    pub fn drop_events(&mut self) {
        self.events.clear();
        self.moves_folder = false;
    }

    /// Reads the rows that it replaces. Its branch must stay locked until it has been written.
    pub(crate) fn prepare(self) -> Result<Prepared> {
        let tables = &self.view.tables;
        let branch = self.view.branch();
        let mut rows = Vec::with_capacity(self.rows.len());
        for (key, mut new) in self.rows {
            let key = key.on(branch);
            let old = match tables.present.get(&key)? {
                Some(value) => Some((split_born(&value)?.0, value)),
                None => None,
            };
            // A row with no payload hides that of an older layer.
            if matches!(new, NewValue::Deleted) && self.view.get_below(1, key.clone())?.is_some() {
                new = NewValue::Payload(Vec::new());
            }
            let owner = (key.owner(), key.is_in(Table::Entry));
            let unkept = self
                .unkept
                .iter()
                .find(|(ino, entries, _)| (*ino, *entries) == owner);
            rows.push(PreparedRow {
                key,
                old,
                new,
                unkept_since: unkept.map(|(.., since)| *since),
            });
        }
        let mut events = Vec::with_capacity(self.events.len());
        for (name, event) in self.events {
            events.push((
                tables
                    .name_key(Table::Event, name.folder, &name.name)
                    .on(branch),
                event,
            ));
        }
        Ok(Prepared {
            changes: self.changes,
            rows,
            events,
            unversioned: self.unversioned,
            moves_folder: self.moves_folder,
        })
    }
}

impl Prepared {
    pub fn omits_history(&self) -> bool {
        self.rows.iter().any(|row| row.unkept_since.is_some())
    }

    /// Each inode that it changes, as it leaves it. `None` for one that it deletes.
    pub fn inodes(&self) -> impl Iterator<Item = (Ino, Option<&Inode>)> {
        self.rows
            .iter()
            .filter(|row| row.key.is_in(Table::Inode))
            .map(|row| match &row.new {
                NewValue::Inode(inode) => (row.key.owner(), Some(&**inode)),
                _ => (row.key.owner(), None),
            })
    }

    /// Where history is off, a row is kept only if the moment `pinned` or an earlier one sees it.
    /// Returns the changes.
    pub fn write(self, stamp: Stamp, pinned: Seq, batch: &mut Batch) -> Vec<Change> {
        let seq = stamp.seq;
        for PreparedRow {
            key,
            old,
            new,
            unkept_since,
        } in self.rows
        {
            // What the change that turned it off wrote tells a collection which saves that ended.
            let kept_until = unkept_since.map_or(NOW, |since| pinned.max(since));
            // No moment sees a row that is born and dies in one transaction.
            if let Some((born, old)) = old
                && born < seq
                && born <= kept_until
            {
                // Scans of the past count on this coming before the change to the present.
                batch.put_history(&key.clone().number(seq), Some(old));
            }
            let value = match new {
                NewValue::Inode(mut inode) => {
                    stamp.put_on_inode(&mut inode);
                    Some(encode_exactly(&(seq, inode)))
                }
                NewValue::Payload(payload) => Some(born_at(seq, &payload)),
                NewValue::Deleted => None,
            };
            batch.put_present(&key, value);
        }
        for (key, value) in self.unversioned {
            batch.put_present(&key, value);
        }
        if self.moves_folder {
            batch.put_history(
                &RowKey::new(Table::Move).number(seq),
                Some(encode_exactly(&true)),
            );
        }
        for (key, mut event) in self.events {
            if let Event::Saved(save) | Event::Arrived { save, .. } = &mut event {
                stamp.put_on_save(save);
            }
            batch.put_history(&key.number(seq), Some(encode_exactly(&event)));
        }
        self.changes
    }
}

impl Stamp {
    fn replace_stand_in(&self, field: &mut Seq) {
        if *field == Seq::PENDING {
            *field = self.seq;
        }
    }

    fn put_on_inode(&self, inode: &mut Inode) {
        self.replace_stand_in(&mut inode.written);
        self.replace_stand_in(&mut inode.last_kept);
        if let Some(since) = &mut inode.history_off {
            self.replace_stand_in(since);
        }
    }

    fn put_on_save(&self, save: &mut Save) {
        if save.at == Seq::PENDING {
            save.time = self.time;
        }
        self.replace_stand_in(&mut save.at);
        self.replace_stand_in(&mut save.written);
    }
}
