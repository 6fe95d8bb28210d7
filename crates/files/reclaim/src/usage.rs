//! What the space is spent on.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use annal_content::StreamId;
use annal_fs::Errno;
use annal_rows::{
    BranchId, Catalog, Database, Extent, Ino, Inode, MAIN, NOW, ROOT, Result, Seq, Swept, View,
    path,
};
use serde::{Deserialize, Serialize};

use crate::collect::{Lifetimes, next_kept};
use crate::visited::Visited;

/// About what a chunk costs while it is counted.
const BYTES_PER_CHUNK: usize = 48;
const FOLDERS_REMEMBERED: usize = 1 << 16;
/// Entries beyond this many are counted only in the total.
const ENTRIES_NAMED: usize = 1 << 16;

/// Stored content, before redundancy. What several of these share counts only under the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub present: u64,
    pub branches: u64,
    pub snapshots: u64,
    pub history: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SpaceUse {
    pub total: Space,
    /// The names in the folder, past ones too, with the largest first.
    pub entries: Vec<(Vec<u8>, Space)>,
    /// Whether the chunks were too many to hold, and a sample was counted.
    pub is_estimate: bool,
}

impl Space {
    pub fn sum(&self) -> u64 {
        self.present + self.branches + self.snapshots + self.history
    }

    fn add(&mut self, keeper: Keeper, bytes: u64) {
        *match keeper {
            Keeper::Present => &mut self.present,
            Keeper::Branch => &mut self.branches,
            Keeper::Snapshot => &mut self.snapshots,
            Keeper::History => &mut self.history,
        } += bytes;
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Keeper {
    Present,
    Branch,
    Snapshot,
    History,
}

/// Where something is, seen from the path that is measured.
#[derive(Clone)]
enum Position {
    /// Its own path is this many of that one's names.
    OnTheWay(usize),
    /// At or below this name in that folder.
    Below(Rc<[u8]>),
    Outside,
    /// A folder above it has been thinned away.
    Unknown,
}

struct Census<'a> {
    db: &'a Database,
    catalog: &'a Catalog,
    view: &'a View,
    /// Of the path that is measured.
    names: Vec<&'a [u8]>,
    folders: HashMap<(BranchId, Ino), Position>,
    entries: HashMap<Vec<u8>, u32>,
    /// For each chunk in the sample: what keeps it, the entry that it counts for, and its size.
    chunks: HashMap<u64, (Keeper, u32, u32)>,
    /// The sample is the chunks whose fingerprints end in this many zero bits.
    sampled_bits: u32,
    counted: Visited<(Keeper, StreamId)>,
}

/// For a path in a view, and for whatever was last at that path on any branch.
pub fn space_use(db: &Database, view: &View, path: &[u8]) -> Result<SpaceUse> {
    let _no_collection = db.collecting.lock();
    db.sync()?;
    let catalog = db.catalog().clone();
    take_census(db, &catalog, view, path)
}

/// About what a collection would free now, in all stores.
pub(crate) fn reclaimable_bytes(db: &Database) -> Result<u64> {
    let kept = next_kept(db)?;
    let log = &db.engine.log;
    let mut catalog = db.catalog().clone();
    catalog.kept = kept;
    let needed = take_census(db, &catalog, &db.present_of(MAIN), b"")?
        .total
        .sum()
        * log.width() as u64
        / log.need() as u64;
    Ok(
        (db.engine.content.stored_bytes()? + db.engine.content.open_pack_bytes().0 as u64)
            .saturating_sub(needed),
    )
}

fn take_census(db: &Database, catalog: &Catalog, view: &View, path: &[u8]) -> Result<SpaceUse> {
    let mut census = Census {
        db,
        catalog,
        view,
        names: path::names(path).collect(),
        folders: HashMap::new(),
        entries: HashMap::new(),
        chunks: HashMap::new(),
        sampled_bits: 0,
        counted: Visited::new(),
    };
    let mut lifetimes = Lifetimes::new(&db.tables, catalog);
    for row in db.tables.sweep(&[]) {
        let row = row?;
        census.count(&row, lifetimes.end_of(&row)?)?;
    }
    let mut total = Space::default();
    let mut spaces = vec![Space::default(); census.entries.len()];
    for (keeper, entry, bytes) in census.chunks.into_values() {
        let bytes = u64::from(bytes) << census.sampled_bits;
        for space in [&mut total]
            .into_iter()
            .chain(spaces.get_mut(entry as usize))
        {
            space.add(keeper, bytes);
        }
    }
    let mut entries: Vec<_> = census
        .entries
        .into_iter()
        .map(|(name, at)| (name, spaces[at as usize]))
        .collect();
    entries.retain(|(name, space)| !name.is_empty() && space.sum() > 0);
    entries.sort_by(|a, b| (b.1.sum(), &a.0).cmp(&(a.1.sum(), &b.0)));
    Ok(SpaceUse {
        total,
        entries,
        is_estimate: census.sampled_bits > 0,
    })
}

impl Census<'_> {
    fn count(&mut self, row: &Swept, end: Seq) -> Result<()> {
        let (Some(extent), branch) = (row.extent()?, row.key.branch()) else {
            return Ok(());
        };
        let is_in_view = self.view.layers.iter().any(|layer| {
            layer.branch == branch && row.born <= layer.until && (layer.until < end || end == NOW)
        });
        let is_present = is_in_view
            && self
                .view
                .get(row.key.clone())?
                .is_some_and(|(born, _)| born == row.born);
        let keeper = if is_present {
            Keeper::Present
        } else if end == NOW && self.catalog.is_live(branch) {
            Keeper::Branch
        } else if self.catalog.snapshot_sees(branch, row.born, end) {
            Keeper::Snapshot
        } else if self.catalog.pin_sees(branch, row.born, end) {
            Keeper::Branch
        } else if self.catalog.sees(branch, row.born, end) {
            Keeper::History
        } else {
            return Ok(());
        };
        let Some(entry) = self.entry_of(row)? else {
            return Ok(());
        };
        let content = &self.db.engine.content;
        let limit = self.db.memory_bytes / 8 / BYTES_PER_CHUNK;
        let mut count = |chunk: annal_content::Chunk| {
            match self.chunks.get_mut(&chunk.fingerprint) {
                _ if chunk.fingerprint.trailing_zeros() < self.sampled_bits => {}
                Some(known) if known.0 <= keeper => {}
                Some(known) => {
                    known.0 = keeper;
                    known.1 = entry;
                }
                None => {
                    _ = self.chunks.insert(
                        chunk.fingerprint,
                        (keeper, entry, content.packed_bytes(&chunk)? as u32),
                    )
                }
            }
            if self.chunks.len() > limit {
                self.sampled_bits += 1;
                self.chunks
                    .retain(|fingerprint, _| fingerprint.trailing_zeros() >= self.sampled_bits);
            }
            Ok(())
        };
        let Extent {
            stream,
            offset,
            bytes,
        } = extent;
        Ok(self
            .counted
            .visit_rest((keeper, stream), (offset, bytes), |range| {
                content.visit_chunks(stream, range, &mut count)
            })?)
    }

    /// The number of the name in the folder below which a row's file is, or last was.
    fn entry_of(&mut self, row: &Swept) -> Result<Option<u32>> {
        let branch = row.key.branch();
        let ino = row.key.owner();
        let view = View::new(&self.db.tables, self.catalog.layers(branch));
        let inode = if row.died == NOW
            && let Some(inode) = row.inode()?
        {
            Some(inode)
        } else {
            view.last_inode(ino)?
        };
        let home = inode
            .unwrap_or_else(|| Inode::new(annal_fs::Kind::File, 0, Default::default()))
            .home;
        let folder = self.position_of(&view, home.folder)?;
        let position = self.step(folder, &home.name);
        let name: &[u8] = match &position {
            Position::Below(name) => name,
            Position::OnTheWay(depth) if *depth == self.names.len() => b"",
            Position::Unknown if self.names.is_empty() => b"",
            _ => return Ok(None),
        };
        let count = self.entries.len();
        let is_named = count < ENTRIES_NAMED || self.entries.contains_key(name);
        Ok(Some(if is_named {
            *self.entries.entry(name.to_vec()).or_insert(count as u32)
        } else {
            u32::MAX
        }))
    }

    /// It goes up only as far as the first folder that is known, so depth costs nothing more for
    /// each file.
    fn position_of(&mut self, view: &View, mut folder: Ino) -> Result<Position> {
        if self.folders.len() >= FOLDERS_REMEMBERED {
            self.folders.clear();
        }
        let mut way = Vec::new();
        let mut met = HashSet::new();
        let mut position = loop {
            if folder == ROOT {
                break Position::OnTheWay(0);
            } else if let Some(known) = self.folders.get(&(view.branch(), folder)) {
                break known.clone();
            } else if !met.insert(folder) {
                return Err(Errno::LOOP.into());
            }
            let Some(inode) = view.last_inode(folder)? else {
                break Position::Unknown;
            };
            way.push((folder, inode.home.name));
            folder = inode.home.folder;
        };
        for (folder, name) in way.into_iter().rev() {
            position = self.step(position, &name);
            self.folders
                .insert((view.branch(), folder), position.clone());
        }
        Ok(position)
    }

    /// From a folder to a name in it.
    fn step(&self, folder: Position, name: &[u8]) -> Position {
        let Position::OnTheWay(depth) = folder else {
            return folder;
        };
        match self.names.get(depth) {
            None => Position::Below(name.into()),
            Some(next) if *next == name => Position::OnTheWay(depth + 1),
            Some(_) => Position::Outside,
        }
    }
}
