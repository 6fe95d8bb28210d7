//! Working out what belongs to a path.
//!
//! That is every inode that has been at the path or below it, and that ended up there or under an
//! earlier name of the path. One that went on to live elsewhere is *spared*: it loses only the time
//! that it spent here.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use annal_fs::{Errno, Kind};
use annal_history::Lineages;
use annal_log::codec::decode;
use annal_rows::{
    BranchId, Database, Entry, Event, Ino, NOW, Name, ROOT, Result, RowKey, Seq, Table, View, path,
    unless,
};
use serde::{Deserialize, Serialize};

use super::Order;

/// A path that has led to what is forgotten.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Home {
    #[serde(with = "serde_bytes")]
    pub path: Vec<u8>,
    /// The branch and the moment of the rename that ended that.
    left: Option<(BranchId, Seq)>,
}

impl Home {
    fn covers(&self, view: &View, path: &[u8]) -> bool {
        let has_left = |(branch, seq)| {
            view.layers
                .iter()
                .any(|layer| layer.branch == branch && layer.until >= seq)
        };
        path::below(path, &self.path).is_some() && !self.left.is_some_and(has_left)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Erasure {
    pub inodes: BTreeSet<Ino>,
    pub spared: BTreeSet<Ino>,
    /// The entries that have been at the path, each with when.
    pub names: Vec<(Name, Range<Seq>)>,
    /// The path, and then its earlier names.
    pub homes: Vec<Home>,
}

struct Finder<'a> {
    db: &'a Database,
    order: &'a Order,
    /// The present of every branch, with whether it is live.
    views: Vec<(View, bool)>,
    scope: Erasure,
    /// Whether an inode that a present still has may be in the scope.
    takes_present: bool,
}

impl Erasure {
    pub fn find(db: &Database, order: &Order, takes_present: bool) -> Result<Self> {
        let catalog = db.catalog();
        let views = catalog
            .branches
            .keys()
            .map(|id| {
                (
                    View::new(&db.tables, catalog.layers(*id)),
                    catalog.is_live(*id),
                )
            })
            .collect();
        drop(catalog);
        let mut finder = Finder {
            db,
            order,
            views,
            scope: Self {
                homes: vec![Home {
                    path: order.path.clone(),
                    left: None,
                }],
                ..Self::default()
            },
            takes_present,
        };
        let mut waiting: Vec<(Ino, Kind)> = finder.roots()?.into_iter().collect();
        while let Some((ino, kind)) = waiting.pop() {
            if finder.scope.inodes.contains(&ino) || finder.scope.spared.contains(&ino) {
                continue;
            }
            let belongs = ino == ROOT || finder.ended_at_home(ino)?;
            if belongs {
                &mut finder.scope.inodes
            } else {
                &mut finder.scope.spared
            }
            .insert(ino);
            if kind == Kind::Folder {
                waiting.extend(finder.ever_in(ino, belongs)?);
            }
        }
        Ok(finder.scope)
    }

    pub fn is_empty(&self) -> bool {
        self.inodes.is_empty() && self.spared.is_empty()
    }

    /// Whether a name was at the path or below it, at some time in a range.
    pub fn has_name(&self, folder: Ino, name: &[u8], when: Range<Seq>) -> bool {
        let is_it = |(own, during): &(Name, Range<Seq>)| {
            own.folder == folder
                && own.name == name
                && during.start < when.end
                && when.start < during.end
        };
        self.inodes.contains(&folder) || self.names.iter().any(is_it)
    }

    pub fn has_path(&self, path: &[u8]) -> bool {
        path == self.homes[0].path
            || self
                .homes
                .iter()
                .any(|home| path::below(path, &home.path).is_some_and(|rest| !rest.is_empty()))
    }
}

impl Finder<'_> {
    /// The inodes that have been at the path itself.
    fn roots(&mut self) -> Result<BTreeMap<Ino, Kind>> {
        let Some((parent, name)) = path::split(&self.order.path) else {
            return Ok(BTreeMap::from([(ROOT, Kind::Folder)]));
        };
        let mut roots = BTreeMap::new();
        for (view, _) in &self.views {
            roots.extend(
                view.lineage(&self.order.path)?
                    .versions
                    .iter()
                    .map(|version| (version.save.ino, version.save.kind)),
            );
            // What another branch has renamed to the path is, on this one, some other file.
            if view.branch() == self.order.branch {
                add_earlier_homes(view, &self.order.path, &mut self.scope.homes)?;
            }
            for tenure in &view.lineage(parent)?.tenures {
                let found = (Name::new(tenure.ino, name), tenure.from..tenure.until);
                // Where history is off there are no versions, and only rows.
                for row in self.db.tables.sweep(
                    &view
                        .tables
                        .name_key(Table::Entry, tenure.ino, name)
                        .on(view.branch()),
                ) {
                    let row = row?;
                    if !row.payload.is_empty() && row.born < tenure.until && tenure.from < row.died
                    {
                        roots.extend([
                            decode(&row.payload).map(|entry: Entry| (entry.ino, entry.kind))?
                        ]);
                    }
                }
                if !self.scope.names.contains(&found) {
                    self.scope.names.push(found);
                }
            }
        }
        Ok(roots)
    }

    /// What a folder has held. If it is spared, only what has left it, since the rest has gone on
    /// with it.
    fn ever_in(&self, folder: Ino, all: bool) -> Result<BTreeMap<Ino, Kind>> {
        let tables = &self.db.tables;
        let mut inside = BTreeMap::new();
        for (view, _) in &self.views {
            let start = |table| RowKey::new(table).on(view.branch()).number(folder);
            for row in tables.sweep(&start(Table::Entry)) {
                let row = row?;
                if !row.payload.is_empty() && (all || row.died != NOW) {
                    inside.extend([
                        decode(&row.payload).map(|entry: Entry| (entry.ino, entry.kind))?
                    ]);
                }
            }
            for row in tables
                .history
                .scan_prefix(&start(Table::Event), RowKey::prefix_bytes(1))
                .filter(|_| all)
            {
                inside.extend(
                    decode::<Event>(&row?.value)?
                        .save()
                        .map(|save| (save.ino, save.kind)),
                );
            }
        }
        if !all {
            let belonging = inside
                .into_iter()
                .map(|(ino, kind)| Ok(self.ended_at_home(ino)?.then_some((ino, kind))));
            return belonging.filter_map(Result::transpose).collect();
        }
        Ok(inside)
    }

    /// Whether, on every branch, the last names that it had are at the path or at an earlier name
    /// of it.
    fn ended_at_home(&self, ino: Ino) -> Result<bool> {
        for (view, is_live) in &self.views {
            // Where a base has it says nothing of where it ended up.
            if self.db.catalog().is_hidden_base(view.branch()) {
                continue;
            }
            let is_linked = *is_live && view.linked_inode(ino)?.is_some();
            let last = if is_linked {
                Some(view.clone())
            } else {
                self.last_view(view, ino)?
            };
            let Some((inode, then)) = last.map_or(Ok(None), |then| {
                then.find_inode(ino).map(|inode| inode.zip(Some(then)))
            })?
            else {
                continue;
            };
            let names = if inode.links > 0 {
                self.db
                    .read(&then, |then| then.names(ino, &inode).collect())?
            } else {
                vec![inode.home]
            };
            for name in names {
                let path = unless(Errno::NOENT, then.path_to(&name))?;
                if (is_linked && !self.takes_present)
                    || path.is_some_and(|path| {
                        self.scope
                            .homes
                            .iter()
                            .all(|home| !home.covers(&then, &path))
                    })
                {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// The last moment of a branch's own at which it had an inode.
    fn last_view(&self, view: &View, ino: Ino) -> Result<Option<View>> {
        let mut last = None;
        for row in self.db.tables.sweep(&RowKey::inode(ino).on(view.branch())) {
            let row = row?;
            last = last.max((!row.payload.is_empty()).then_some((row.born, row.died)));
        }
        let Some((born, died)) = last else {
            return Ok(None);
        };
        // The folders above it are known only at a moment that is kept, or that a save has.
        let kept = self
            .db
            .catalog()
            .last_kept(view, died - 1)
            .filter(|seq| *seq >= born);
        let saved = self
            .db
            .tables
            .first_save(view.branch(), ino, born)?
            .map(|at| at.moment);
        Ok(Some(view.at(kept.or(saved).unwrap_or(born))))
    }
}

/// Follows the renames that brought a path's history to it: its own, and those of the folders above
/// it.
fn add_earlier_homes(view: &View, path: &[u8], homes: &mut Vec<Home>) -> Result<()> {
    let mut waiting = vec![(path.to_vec(), NOW)];
    let mut found = BTreeSet::new();
    while let Some((path, until)) = waiting.pop() {
        for end in (1..=path.len()).filter(|end| path.get(*end).is_none_or(|byte| *byte == b'/')) {
            let lineage = view.at(until).lineage(&path[..end])?;
            let brought = lineage
                .tenures
                .iter()
                .filter(|_| end < path.len())
                .filter_map(|tenure| Some((tenure.source.clone()?, tenure.from)));
            for (source, seq) in lineage
                .continues
                .iter()
                .map(|(source, counted)| (source.clone(), counted.end))
                .chain(brought)
            {
                let home = Home {
                    path: [&source, &path[end..]].concat(),
                    left: Some((view.at(seq).top().branch, seq)),
                };
                if found.insert((home.path.clone(), seq)) {
                    waiting.push((home.path.clone(), seq - 1));
                    if !homes.contains(&home) {
                        homes.push(home);
                    }
                }
            }
        }
    }
    Ok(())
}
