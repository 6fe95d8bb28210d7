//! Making, listing and deleting snapshots and branches.

use annal_env::WallNanos;
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use super::{
    Authority, BranchRecord, BranchState, Catalog, CatalogEdit, Discarded, Snapshot, TrashId,
};
use crate::{BranchId, Database, MAIN, ROOT, Result, Seq, View, declined};

const MAX_SNAPSHOTS: usize = 50_000;
const MAX_BRANCHES: usize = 10_000;
/// A read may look at each branch that its own came from.
const MAX_DEPTH: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotInfo {
    pub name: String,
    pub time: WallNanos,
    /// `None` if its branch has been deleted.
    pub branch: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BranchInfo {
    pub name: String,
    /// `None` for the first branch, and if its parent has been deleted.
    pub from: Option<String>,
    pub time: WallNanos,
    pub expires: Option<WallNanos>,
    pub mounted: bool,
    /// How many entries it has changed that a merge would look at, if that is known.
    pub unmerged: Option<u64>,
}

/// A name means the same however its accents were typed.
pub fn normal_name(name: &str) -> String {
    name.nfc().collect()
}

impl Catalog {
    pub fn require_free(&self, name: &str) -> Result<()> {
        if self.snapshot_named(name).is_some() || self.branch_named(name).is_some() {
            let hint =
                "snapshots and branches share their names; choose another, or delete that one";
            return Err(declined(format!("the name {name:?} is taken"), hint));
        }
        Ok(())
    }
}

impl CatalogEdit<'_> {
    /// `from` is a moment that is held.
    pub fn add_branch(
        &mut self,
        from: &View,
        state: BranchState,
        times: (WallNanos, Option<WallNanos>),
    ) -> Result<BranchId> {
        let parent = from.top();
        let untrashed = self
            .branches
            .values()
            .filter(|branch| branch.state != BranchState::Trashed);
        if untrashed.count() >= MAX_BRANCHES || self.layers(parent.branch).len() >= MAX_DEPTH {
            let cause =
                format!("a volume has at most {MAX_BRANCHES} branches, at most {MAX_DEPTH} deep");
            return Err(declined(cause, "merge and delete some, and run `annal gc`"));
        }
        let mut merged = self
            .branches
            .get(&parent.branch)
            .map(|parent| parent.merged.clone())
            .unwrap_or_default();
        // A base that nothing has pinned may be gone.
        merged.retain(|id, (seq, at)| {
            *at <= parent.until && self.pins.lasting.contains(&(*id, *seq))
        });
        let used_up = || {
            declined(
                "the volume has used up its branch numbers",
                "copy the files to a new volume",
            )
        };
        let id = BranchId(
            self.settings
                .last_branch
                .0
                .checked_add(1)
                .ok_or_else(used_up)?,
        );
        self.change_settings(|settings| settings.last_branch = id);
        // Counting the files of a past moment would take a walk, so it starts from the number that
        // there is now.
        self.ledger
            .set_inodes(id, self.ledger.inodes_on(from.branch()));
        let parent = Some((parent.branch, parent.until));
        self.set_branch(
            id,
            Some(BranchRecord {
                state,
                parent,
                created: times.0,
                expires: times.1,
                merged,
                job: None,
            }),
        );
        Ok(id)
    }

    /// Puts a snapshot or a branch back from the trash, under a name that is free.
    pub fn restore_named(&mut self, id: TrashId, name: String) -> Result<()> {
        self.require_free(&name)?;
        match self.take_from_trash(id) {
            Some(Discarded::Snapshot(_, snapshot)) => self.set_snapshot(name, Some(snapshot)),
            Some(Discarded::Branch(_, branch)) => {
                self.change_branch(branch, |branch| branch.state = BranchState::Named(name))
            }
            Some(_) => unreachable!("a number stands for one thing, and the caller has seen what"),
            None => {
                return Err(declined(
                    "it has just expired",
                    "`annal trash list` shows what is left",
                ));
            }
        }
        Ok(())
    }

    /// Notes that `target` has, from `at` on, all that `source` had at `until`.
    pub fn record_merge(&mut self, target: BranchId, source: BranchId, until: Seq, at: Seq) {
        let known = self.includes(target);
        let brought = self.includes(source);
        let news = brought.into_iter().map(|(id, seq)| (id, seq.min(until)));
        let news: Vec<_> = news
            .filter(|(id, seq)| known.get(id).is_none_or(|known| known < seq))
            .collect();
        let news: Vec<_> = news
            .into_iter()
            .filter(|pin| pin.0 == source || self.pins.lasting.contains(pin))
            .collect();
        self.change_branch(target, |branch| {
            branch
                .merged
                .extend(news.into_iter().map(|(id, seq)| (id, (seq, at))))
        });
    }

    pub fn note_garbage(&mut self) {
        self.change_kept(|kept| kept.unswept += 1);
    }

    pub fn delete_branch(&mut self, id: BranchId) {
        self.note_garbage();
        self.change_branch(id, |branch| {
            branch.state = BranchState::Deleted;
            branch.merged = Default::default();
        });
    }

    /// The rows of a base that nothing pins may go, so no later branch must be able to pin it
    /// again.
    pub(super) fn drop_lapsed_bases(&mut self) {
        let bases = self.branches.iter().flat_map(|(id, branch)| {
            branch
                .merged
                .iter()
                .map(move |(other, (seq, _))| (*id, *other, *seq))
        });
        for (id, other, seq) in bases
            .filter(|(_, other, seq)| !self.pins.lasting.contains(&(*other, *seq)))
            .collect::<Vec<_>>()
        {
            let pinned = self
                .pins
                .lasting
                .range((other, Seq::ZERO)..(other, seq))
                .next_back()
                .map(|(_, seq)| *seq);
            self.change_branch(id, |branch| match pinned {
                Some(pinned) => {
                    _ = branch
                        .merged
                        .entry(other)
                        .and_modify(|(seq, _)| *seq = pinned)
                }
                None => _ = branch.merged.remove(&other),
            });
        }
    }

    /// For deleted branches that nothing needs, once their rows are gone.
    pub fn drop_branches(&mut self, gone: &[BranchId]) {
        for id in gone {
            self.set_branch(*id, None);
            self.ledger.drop_branch(*id);
        }
    }
}

impl Database {
    /// Of a branch's present. Call it with the branch locked, once every open file has a version.
    pub fn add_snapshot(&self, view: &View, name: String) -> Result<()> {
        self.edit_catalog(|catalog| {
            catalog.require_free(&name)?;
            if catalog.snapshots.len() >= MAX_SNAPSHOTS {
                return Err(declined(
                    format!("a volume has at most {MAX_SNAPSHOTS} snapshots"),
                    "delete some",
                ));
            }
            let seq = catalog.ledger.close_moment().min(view.latch.ceiling());
            catalog.set_snapshot(
                name,
                Some(Snapshot {
                    branch: view.branch(),
                    seq,
                    time: self.env().wall(),
                    is_whole: true,
                }),
            );
            Ok(())
        })
    }

    pub fn delete_snapshot(&self, name: &str, authority: Authority) -> Result<Option<TrashId>> {
        let expires = self.in_a_week();
        let trashed = self.edit_catalog(|catalog| {
            let missing = || {
                declined(
                    format!("there is no snapshot named {name:?}"),
                    "`annal snapshot list` shows the snapshots",
                )
            };
            let snapshot = catalog.snapshot_named(name).ok_or_else(missing)?;
            let mut trashed = None;
            if authority == Authority::Account {
                catalog.require_room_in_trash()?;
                trashed = Some(
                    catalog.put_in_trash(Discarded::Snapshot(normal_name(name), snapshot), expires),
                );
            }
            catalog.set_snapshot(normal_name(name), None);
            catalog.note_garbage();
            Ok(trashed)
        })?;
        self.sync()?;
        Ok(trashed)
    }

    pub fn delete_branch(&self, name: &str, authority: Authority) -> Result<Option<TrashId>> {
        let trashed = self.remove_branch(name, authority)?;
        self.sync()?;
        Ok(trashed)
    }

    pub(super) fn remove_branch(
        &self,
        name: &str,
        authority: Authority,
    ) -> Result<Option<TrashId>> {
        let in_a_week = self.in_a_week();
        let no_new_mount = self.watchers.lock();
        self.edit_catalog(|catalog| {
            let id = catalog.require_branch(name)?;
            if id == MAIN {
                return Err(declined(
                    "the first branch cannot be deleted",
                    "restore it to what you want instead",
                ));
            }
            if no_new_mount.has_branch(id) {
                return Err(declined(
                    format!("the branch {name:?} is in use"),
                    "unmount it, or wait for its job to end",
                ));
            }
            if authority == Authority::Passphrase {
                catalog.delete_branch(id);
                return Ok(None);
            }
            catalog.require_room_in_trash()?;
            let expires = catalog.branches[&id]
                .expires
                .map_or(in_a_week, |own| own.min(in_a_week));
            catalog.change_branch(id, |branch| branch.state = BranchState::Trashed);
            Ok(Some(catalog.put_in_trash(
                Discarded::Branch(normal_name(name), id),
                expires,
            )))
        })
    }

    /// Deletes the branches that `is_over` picks, unless they are in use. Returns the names of
    /// those that had one.
    pub fn end_branches(&self, is_over: impl Fn(&BranchRecord) -> bool) -> Result<Vec<String>> {
        let no_new_mount = self.watchers.lock();
        let due = |(id, branch): (&BranchId, &BranchRecord)| {
            (branch.is_live()
                && branch.state != BranchState::Trashed
                && is_over(branch)
                && !no_new_mount.has_branch(*id))
            .then_some(*id)
        };
        let over: Vec<BranchId> = self.catalog().branches.iter().filter_map(due).collect();
        if over.is_empty() {
            return Ok(Vec::new());
        }
        self.edit_catalog(|catalog| {
            let names = over.iter().filter_map(|id| catalog.name_of(*id)).collect();
            for id in over {
                catalog.delete_branch(id);
            }
            Ok(names)
        })
    }

    /// Oldest first.
    pub fn snapshots(&self) -> Vec<SnapshotInfo> {
        let catalog = self.catalog();
        let mut snapshots: Vec<_> = catalog.snapshots.iter().collect();
        snapshots.sort_by_key(|(_, snapshot)| (snapshot.seq, snapshot.time));
        let describe = |(name, snapshot): (&String, &Snapshot)| SnapshotInfo {
            name: name.clone(),
            time: snapshot.time,
            branch: catalog.name_of(snapshot.branch),
        };
        snapshots.into_iter().map(describe).collect()
    }

    /// Oldest first.
    pub fn branches(&self) -> Result<Vec<BranchInfo>> {
        let founded = View::main(&self.tables).inode(ROOT)?.born.as_nanos() as WallNanos;
        let watchers = self.watchers.lock();
        let catalog = self.catalog();
        let describe = |(id, branch): (&BranchId, &BranchRecord)| {
            Some(BranchInfo {
                name: catalog.name_of(*id)?,
                from: branch
                    .parent
                    .and_then(|(parent, _)| catalog.name_of(parent)),
                time: if *id == MAIN { founded } else { branch.created },
                expires: branch.expires,
                mounted: watchers.is_mounted(*id),
                unmerged: None,
            })
        };
        Ok(catalog.branches.iter().filter_map(describe).collect())
    }
}
