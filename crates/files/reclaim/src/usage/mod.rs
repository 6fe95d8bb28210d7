//! What the space is spent on.

mod keepers;
mod position;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use annal_fs::Errno;
use annal_rows::{
    BranchId, Catalog, Database, Ino, NOW, Result, Swept, TrashId, View, path, unless,
};
use serde::{Deserialize, Serialize};

use crate::tally::Tally;
pub(crate) use keepers::{Keeper, Keepers};
use position::Positions;

/// Entries beyond this many are counted only in the total.
const ENTRIES_NAMED: usize = 1 << 16;

/// Stored content, before redundancy. What several of these share counts only under the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub present: u64,
    pub branches: u64,
    pub snapshots: u64,
    pub trash: u64,
    pub history: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SpaceUse {
    pub total: Space,
    /// The names in the folder, past ones too, with the largest first.
    pub entries: Vec<(Vec<u8>, Space)>,
    /// What holds all but the present, with the largest first.
    pub holders: Vec<(Holder, u64)>,
    /// Whether the chunks were too many to hold, and a sample was counted.
    pub is_estimate: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holder {
    /// The history of a path, which starts at the volume's root.
    Name(Vec<u8>),
    Snapshot(String),
    Branch(String),
    Trash(TrashId),
}

impl Space {
    pub fn sum(&self) -> u64 {
        self.present + self.branches + self.snapshots + self.trash + self.history
    }

    fn add(&mut self, keeper: Keeper, bytes: u64) {
        *match keeper {
            Keeper::Present => &mut self.present,
            Keeper::Branch(_) => &mut self.branches,
            Keeper::Snapshot(_) => &mut self.snapshots,
            Keeper::InTrash(_) | Keeper::ByTrash(_) => &mut self.trash,
            Keeper::History => &mut self.history,
        } += bytes;
    }
}

/// The file that a chunk counts for.
#[derive(Clone, Copy)]
struct Owner {
    /// The number of the entry that it is, or last was, at or below.
    entry: u32,
    branch: BranchId,
    ino: Ino,
    /// The tag of its name.
    name: u64,
}

struct Census<'a> {
    db: &'a Database,
    catalog: &'a Catalog,
    positions: Positions<'a>,
    entries: HashMap<Rc<[u8]>, u32>,
}

/// For a path in a view, and for whatever was last at that path on any branch.
pub fn space_use(db: &Database, view: &View, path: &[u8]) -> Result<SpaceUse> {
    let _no_collection = db.collecting.lock();
    db.sync()?;
    let catalog = &db.catalog().clone();
    let mut census = Census {
        db,
        catalog,
        positions: Positions::below(path),
        entries: HashMap::new(),
    };
    let mut keepers = Keepers::new(db, view, catalog)?;
    let mut tally = Tally::new(db);
    for row in db.tables.sweep(&[]) {
        let row = row?;
        if let Some(extent) = row.extent()?
            && let Some(keeper) = keepers.of(&row)?
            && let Some(owner) = census.owner_of(&row)?
        {
            tally.add(extent, keeper, owner)?;
        }
    }

    let mut used = SpaceUse {
        is_estimate: tally.is_estimate(),
        ..SpaceUse::default()
    };
    let mut spaces = vec![Space::default(); census.entries.len()];
    let mut kept: BTreeMap<Keeper, u64> = BTreeMap::new();
    let mut histories: HashMap<u64, (u64, Owner)> = HashMap::new();
    for (keeper, owner, bytes) in tally.finish() {
        used.total.add(keeper, bytes);
        if let Some(space) = spaces.get_mut(owner.entry as usize) {
            space.add(keeper, bytes);
        }
        *kept.entry(keeper).or_default() += bytes;
        if keeper == Keeper::History {
            histories.entry(owner.name).or_insert((0, owner)).0 += bytes;
        }
    }
    let mut holders = census.named_holders(&kept);
    census.add_histories(path, &spaces, histories.into_values(), &mut holders)?;
    used.holders = holders
        .into_iter()
        .filter(|(_, bytes)| *bytes > 0)
        .collect();
    used.holders.sort_by_key(|(_, bytes)| Reverse(*bytes));
    used.entries = census
        .entries
        .iter()
        .map(|(name, at)| (name.to_vec(), spaces[*at as usize]))
        .collect();
    used.entries
        .retain(|(name, space)| !name.is_empty() && space.sum() > 0);
    used.entries
        .sort_by(|a, b| (b.1.sum(), &a.0).cmp(&(a.1.sum(), &b.0)));
    Ok(used)
}

impl Census<'_> {
    fn present_of(&self, branch: BranchId) -> View {
        View::new(&self.db.tables, self.catalog.layers(branch))
    }

    /// `None` if its file is outside the path.
    fn owner_of(&mut self, row: &Swept) -> Result<Option<Owner>> {
        let branch = row.key.branch();
        let ino = row.key.owner();
        let view = self.present_of(branch);
        let inode = match row.inode()? {
            Some(inode) if row.died == NOW => Some(inode),
            _ => view.last_inode(ino)?,
        };
        let home = inode.map(|inode| inode.home).unwrap_or_default();
        let Some(name) = self.positions.entry_of(&view, &home)? else {
            return Ok(None);
        };
        let count = self.entries.len();
        let is_named = count < ENTRIES_NAMED || self.entries.contains_key(&name);
        let entry = if is_named {
            *self.entries.entry(name).or_insert(count as u32)
        } else {
            u32::MAX
        };
        Ok(Some(Owner {
            entry,
            branch,
            ino,
            name: self.db.tables.name_tag(&home),
        }))
    }

    fn named_holders(&self, kept: &BTreeMap<Keeper, u64>) -> BTreeMap<Holder, u64> {
        let snapshots = self.catalog.snapshots.iter();
        let snapshots: HashMap<_, _> = snapshots
            .map(|(name, snapshot)| ((snapshot.branch, snapshot.seq), name))
            .collect();
        let mut holders = BTreeMap::new();
        for (keeper, bytes) in kept {
            let holder = match keeper {
                Keeper::Present | Keeper::History => None,
                Keeper::Branch(id) => self.catalog.name_of(*id).map(Holder::Branch),
                Keeper::Snapshot(Reverse(pin)) => Some(Holder::Snapshot(snapshots[pin].clone())),
                Keeper::InTrash(id) | Keeper::ByTrash(id) => Some(Holder::Trash(*id)),
            };
            holders.extend(holder.map(|holder| (holder, *bytes)));
        }
        holders
    }

    /// A file is named if it has a quarter of its entry's history. The entry stands for the rest.
    fn add_histories(
        &self,
        path: &[u8],
        spaces: &[Space],
        files: impl Iterator<Item = (u64, Owner)>,
        holders: &mut BTreeMap<Holder, u64>,
    ) -> Result<()> {
        let mut rest: Vec<u64> = spaces.iter().map(|space| space.history).collect();
        for (bytes, owner) in files {
            let entry = owner.entry as usize;
            if spaces
                .get(entry)
                .is_some_and(|space| bytes >= space.history / 4)
                && let Some(path) = unless(
                    Errno::NOENT,
                    self.present_of(owner.branch).path_of(owner.ino),
                )?
            {
                *holders.entry(Holder::Name(path)).or_default() += bytes;
                rest[entry] -= bytes;
            }
        }
        for (name, entry) in &self.entries {
            let path = if name.is_empty() {
                path.to_vec()
            } else {
                path::join(path, name)
            };
            *holders.entry(Holder::Name(path)).or_default() += rest[*entry as usize];
        }
        Ok(())
    }
}
