//! Versions of files that outlast their moments.
//!
//! A *mark* keeps the rows that one inode had at one moment. A save has a mark for its file, and
//! one for each folder above, since the past obeys the permissions of then. It keeps no entry, so
//! it never passes for a tree. Copying the rows into the mark was rejected: reading, checking and
//! forgetting would each need a second way to find them.

use std::collections::BTreeSet;

use annal_env::WallNanos;
use annal_fs::Errno;
use annal_log::codec::{decode, encode_exactly};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    BranchId, DAY, Database, Ino, Layer, NOW, Name, Policy, Result, RowKey, Seq, Table, Tables,
    View, damaged,
};

/// The value of a folder's mark.
const FOR_ANOTHER: &[u8] = &[0];

/// Which version of which file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedAt {
    pub branch: BranchId,
    pub ino: Ino,
    /// The last moment that had it.
    pub moment: Seq,
}

/// Why a version is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// It is small, and the policy has `saves`.
    Saves,
    /// The budget has taken its moments early.
    Grace,
    /// A program seems to have ruined the file.
    LastGood,
}

/// The value of a file's own mark.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeptSave {
    /// As in the inode.
    pub written: Seq,
    /// When it was saved, and when it was replaced. Its age counts from the second.
    pub began: WallNanos,
    pub ended: WallNanos,
    /// The tag of its name.
    pub name: u64,
    pub reason: Reason,
    /// Those that have a mark for it.
    pub folders: Vec<Ino>,
}

impl Reason {
    /// For how long damage is remembered that has raised no alarm yet.
    pub const LAST_GOOD_NANOS: WallNanos = 14 * DAY;

    /// For how long a policy keeps such a version.
    pub fn span(self, policy: &Policy) -> WallNanos {
        let of_saves = policy.saves_nanos().max(policy.all_nanos());
        match self {
            Self::Saves => of_saves,
            Self::Grace => policy.grace_nanos(),
            Self::LastGood => of_saves.max(Self::LAST_GOOD_NANOS),
        }
    }
}

impl SavedAt {
    fn key(&self, owner: Ino) -> RowKey {
        first_key(self.branch, owner, self.moment).number(self.ino)
    }

    fn of(key: &RowKey) -> Self {
        Self {
            branch: key.branch(),
            moment: Seq(key.number_at(1)),
            ino: Ino(key.number_at(2)),
        }
    }
}

fn first_key(branch: BranchId, owner: Ino, moment: Seq) -> RowKey {
    RowKey::new(Table::Save)
        .on(branch)
        .number(owner)
        .number(moment)
}

impl Tables {
    /// The first save from a moment on that needs the rows of an inode.
    pub fn first_save(&self, branch: BranchId, owner: Ino, from: Seq) -> Result<Option<SavedAt>> {
        let mut marks = self
            .history
            .scan_prefix(&first_key(branch, owner, from), RowKey::prefix_bytes(1));
        Ok(marks
            .next()
            .transpose()?
            .map(|row| SavedAt::of(&RowKey(row.key))))
    }

    pub fn kept_save(&self, at: SavedAt) -> Result<Option<KeptSave>> {
        Ok(self
            .history
            .get(&at.key(at.ino))?
            .map(|row| decode(&row))
            .transpose()?)
    }

    /// The save that has a version of a file, if that version was last had on this branch.
    pub fn save_of(
        &self,
        branch: BranchId,
        version: &crate::Save,
        until: Seq,
    ) -> Result<Option<SavedAt>> {
        let Some(at) = self
            .first_save(branch, version.ino, version.at)?
            .filter(|at| at.moment <= until)
        else {
            return Ok(None);
        };
        Ok(self
            .kept_save(at)?
            .filter(|save| save.written == version.written)
            .map(|_| at))
    }

    /// Every save of a branch.
    pub fn kept_saves(
        &self,
        branch: BranchId,
    ) -> impl Iterator<Item = Result<(SavedAt, KeptSave)>> + use<> {
        let rows = self.history.sweep(
            &RowKey::new(Table::Save).on(branch),
            RowKey::prefix_bytes(0),
        );
        let parse = |row: annal_log::Result<annal_index::Row>| {
            let row = row?;
            let key = RowKey(row.key);
            let at = SavedAt::of(&key);
            if at.ino != key.owner() {
                return Ok(None);
            }
            Ok(Some((at, decode(&row.value)?)))
        };
        rows.map(parse).filter_map(Result::transpose)
    }
}

impl View {
    /// What is left of a version of a file, if a save has it.
    pub fn saved_version(&self, version: &crate::Save) -> Result<Option<View>> {
        for layer in self.layers.iter().rev() {
            if let Some(at) = self.tables.save_of(layer.branch, version, layer.until)? {
                return Ok(Some(self.with_only(version.ino, at.moment)));
            }
        }
        Ok(None)
    }

    /// What is left of a folder, if a save from a moment on was below it.
    pub fn saved_folder(&self, folder: Ino, from: Seq) -> Result<Option<View>> {
        for layer in self.layers.iter() {
            let first = self.tables.first_save(layer.branch, folder, from)?;
            if let Some(at) = first.filter(|at| at.moment <= layer.until) {
                return Ok(Some(self.with_only(folder, at.moment)));
            }
        }
        Ok(None)
    }

    pub fn with_only(&self, ino: Ino, moment: Seq) -> Self {
        let mut view = self.at(moment).with_wholeness(false);
        view.only = Some(ino);
        view
    }

    /// Fails with `ESTALE` if it is of a save that is no longer kept.
    pub(crate) fn require_marked(&self) -> Result<()> {
        let Some(ino) = self.only else {
            return Ok(());
        };
        let Layer { branch, until } = self.top();
        match self.tables.first_save(branch, ino, until)? {
            Some(at) if at.moment == until => Ok(()),
            _ => Err(Errno::STALE.into()),
        }
    }
}

impl Database {
    /// Keeps a file as a view has it. That view's moment must stay kept until this returns.
    pub fn keep_save(
        &self,
        then: &View,
        (ino, name): (Ino, &Name),
        ended: WallNanos,
        reason: Reason,
    ) -> Result<SavedAt> {
        let at = SavedAt {
            branch: then.top().branch,
            ino,
            moment: then.until(),
        };
        if self
            .tables
            .kept_save(at)?
            .is_some_and(|known| known.reason == Reason::LastGood)
        {
            return Ok(at);
        }
        let inode = then.inode(ino)?;
        let mut folders = BTreeSet::new();
        for name in then.names(ino, &inode) {
            let mut folder = name?.folder;
            while folder != Ino::NONE && folders.insert(folder) {
                folder = then.inode(folder)?.home.folder;
            }
        }
        let save = KeptSave {
            written: inode.written,
            began: inode.changed.as_nanos() as WallNanos,
            ended,
            name: self.tables.name_tag(name),
            reason,
            folders: folders.into_iter().collect(),
        };
        self.commit(|_, batch| {
            batch.put_history(&at.key(ino), Some(encode_exactly(&save)));
            for folder in &save.folders {
                batch.put_history(&at.key(*folder), Some(Bytes::from_static(FOR_ANOTHER)));
            }
        });
        Ok(at)
    }

    /// Its rows are then garbage, unless a moment has them.
    pub fn drop_save(&self, at: SavedAt, save: &KeptSave) {
        self.commit(|_, batch| {
            for owner in save.folders.iter().chain([&at.ino]) {
                batch.put_history(&at.key(*owner), None);
            }
        });
    }
}

/// Finds the marks of rows. Most inodes have none, and a pass that goes through them in order
/// seeks once for each that has.
pub struct SaveMarks<'a> {
    tables: &'a Tables,
    /// No inode in this range has a mark.
    unmarked: (BranchId, std::ops::Range<Ino>),
}

impl<'a> SaveMarks<'a> {
    pub fn new(tables: &'a Tables) -> Self {
        Self {
            tables,
            unmarked: (crate::MAIN, Ino::NONE..Ino::NONE),
        }
    }

    /// The first save that needs a row which lasted from `born` to just before `end`.
    pub fn needing(&mut self, key: &RowKey, born: Seq, end: Seq) -> Result<Option<SavedAt>> {
        let branch = key.branch();
        let owner = key.owner();
        if key.is_in(Table::Entry)
            || born >= end
            || (self.unmarked.0 == branch && self.unmarked.1.contains(&owner))
        {
            return Ok(None);
        }
        let mut marks = self
            .tables
            .history
            .scan_prefix(&first_key(branch, owner, born), RowKey::prefix_bytes(0));
        let next = marks.next().transpose()?.map(|row| RowKey(row.key));
        match next {
            Some(mark) if mark.owner() == owner => {
                Ok(Some(SavedAt::of(&mark)).filter(|at| at.moment < end))
            }
            Some(mark) if mark.owner() < owner => Err(damaged("a save's key does not parse")),
            _ => {
                let next_owner = next.map_or(Ino(NOW.0), |mark| mark.owner());
                self.unmarked = (branch, Ino(owner.0.saturating_add(1))..next_owner);
                Ok(None)
            }
        }
    }
}
