//! Branches, snapshots and settings, and from them, which moments of the past exist.
//!
//! All of it is in memory. Its lock comes after the volume's state, which is held while its rows are written.

mod bases;
mod kept;
mod names;
mod policy;
mod team;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use annal_env::WallNanos;
use annal_log::codec::{decode, encode};
use serde::{Deserialize, Serialize};

pub(crate) use bases::{Advance, Bases, Pin};
pub(crate) use kept::{Doubt, Hold, Kept, Pins, Point};
pub use names::{BranchInfo, SnapshotInfo};
pub use policy::Policy;
pub(crate) use policy::periods_ended;
pub(crate) use team::{Group, Share, Team, User};

use crate::error::declined;
use crate::rows::{BranchId, Ino, Layer, MAIN, NOW, RowKey, Seq, Table, Tables, View};
use crate::{Result, Volume};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Standing {
    Named(String),
    /// A command prepares a large change on it. It is deleted when its writer ends.
    Draft,
    /// Its rows stay while a snapshot or another branch needs them.
    Deleted,
    /// It only holds bases of merges, the last of which was made at `newest`. Its rows stay while those are needed.
    Base {
        newest: Seq,
    },
}

impl Branch {
    pub fn is_live(&self) -> bool {
        matches!(self.standing, Standing::Named(_) | Standing::Draft)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Branch {
    pub standing: Standing,
    /// The branch and the moment that it was made from.
    pub parent: Option<(BranchId, Seq)>,
    pub created: WallNanos,
    pub expires: Option<WallNanos>,
    /// For each other branch whose changes have reached it by a merge: up to which moment, and at which.
    pub merged: BTreeMap<BranchId, (Seq, Seq)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub branch: BranchId,
    pub seq: Seq,
    pub time: WallNanos,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub policy: Policy,
    pub quota_bytes: Option<u64>,
    /// Branch numbers are never reused.
    pub last_branch: BranchId,
    /// Below each of these folders, a folder whose name matches gets its history turned off.
    pub off_globs: Vec<(Ino, String)>,
}

#[derive(Clone, Default)]
pub(crate) struct Catalog {
    pub branches: BTreeMap<BranchId, Branch>,
    pub snapshots: BTreeMap<String, Snapshot>,
    pub settings: Settings,
    pub team: Arc<Team>,
    pub kept: Kept,
    pub bases: Bases,
    pub pins: Pins,
    /// The moments of snapshots, which also have what lies where history is off.
    whole: BTreeSet<(BranchId, Seq)>,
    pub off_globs: Vec<(Ino, globset::GlobMatcher)>,
}

impl Catalog {
    /// Keeps what is held.
    pub fn reload(&mut self, tables: &Tables) -> annal_log::Result<()> {
        let rows = |table| tables.present.scan_prefix(&RowKey::new(table), RowKey::prefix_bytes(0));
        let main = Branch {
            standing: Standing::Named("main".into()),
            parent: None,
            created: 0,
            expires: None,
            merged: BTreeMap::new(),
        };
        let (mut branches, mut snapshots) = (BTreeMap::from([(MAIN, main)]), BTreeMap::new());
        for row in rows(Table::Branch) {
            let row = row?;
            branches.insert(RowKey(row.key).number_at(0) as BranchId, decode(&row.value)?);
        }
        for row in rows(Table::Snapshot) {
            let row = row?;
            snapshots.insert(String::from_utf8_lossy(RowKey(row.key).name_after(0)).into(), decode(&row.value)?);
        }
        let single = |table| tables.present.get(&RowKey::new(table));
        self.settings = single(Table::Settings)?.map_or(Ok(Settings::default()), |row| decode(&row))?;
        self.team = single(Table::Team)?.map_or(Ok(Arc::default()), |row| decode(&row))?;
        self.kept = single(Table::Kept)?.map_or(Ok(Kept::default()), |row| decode(&row))?;
        self.bases = single(Table::Bases)?.map_or(Ok(Bases::default()), |row| decode(&row))?;
        if branches.iter().any(|(id, branch)| branch.parent.is_some_and(|(parent, _)| parent >= *id)) {
            return Err(annal_log::Error::Damaged("a branch is older than its parent".into()));
        }
        if !self.team.is_sound() {
            return Err(annal_log::Error::Damaged("the list of users and shares contradicts itself".into()));
        }
        (self.branches, self.snapshots) = (branches, snapshots);
        self.derive();
        Ok(())
    }

    /// Works out what follows from the rows.
    fn derive(&mut self) {
        self.whole = self.snapshots.values().map(|snapshot| (snapshot.branch, snapshot.seq)).collect();
        let live = || self.branches.iter().filter(|(_, branch)| branch.is_live());
        // A merge's base matters only while two live branches have that branch's changes.
        let mut sharers: BTreeMap<BranchId, usize> = BTreeMap::new();
        live().flat_map(|(id, _)| self.includes(*id).into_keys()).for_each(|id| *sharers.entry(id).or_default() += 1);
        let merged = live().flat_map(|(_, branch)| &branch.merged).filter(|(id, _)| sharers[id] > 1);
        let mut bases: BTreeSet<Pin> = merged.map(|(id, (seq, _))| (*id, *seq)).collect();
        for advance in self.bases.advances.iter().filter(|advance| self.is_reversible(advance)) {
            bases.extend([advance.from, advance.to]);
        }
        self.add_forks(&mut bases);
        let mut lasting = self.whole.clone();
        for base in &bases {
            lasting.extend([*base, self.rows_of_base(*base)]);
        }
        self.add_forks(&mut lasting);
        self.pins.bases = bases;
        self.pins.lasting = lasting;
        let matcher =
            |(folder, glob): &(Ino, String)| Some((*folder, globset::Glob::new(glob).ok()?.compile_matcher()));
        self.off_globs = self.settings.off_globs.iter().filter_map(matcher).collect();
    }

    /// Adds the start of each branch that is live or has one of the pins.
    fn add_forks(&self, pins: &mut BTreeSet<Pin>) {
        for (id, branch) in self.branches.iter().rev() {
            if branch.is_live() || pins.range((*id, 0)..=(*id, NOW)).next().is_some() {
                pins.extend(branch.parent);
            }
        }
    }

    /// A branch now, and then the branches that it came from.
    pub fn layers(&self, branch: BranchId) -> Arc<[Layer]> {
        let older = |layer: &Layer| {
            let (branch, seq) = self.branches.get(&layer.branch)?.parent?;
            Some(Layer { branch, until: seq.min(layer.until) })
        };
        std::iter::successors(Some(Layer { branch, until: NOW }), older).collect()
    }

    /// For each branch whose changes this one has, up to which moment.
    pub fn includes(&self, branch: BranchId) -> BTreeMap<BranchId, Seq> {
        let mut included: BTreeMap<_, _> =
            self.layers(branch).iter().map(|layer| (layer.branch, layer.until)).collect();
        for (id, (seq, _)) in self.branches.get(&branch).into_iter().flat_map(|branch| &branch.merged) {
            included.entry(*id).and_modify(|until| *until = (*until).max(*seq)).or_insert(*seq);
        }
        included
    }

    /// Whether `target` already has all that `source` started from.
    pub fn has_start_of(&self, target: BranchId, source: BranchId) -> bool {
        let included = self.includes(target);
        self.layers(source)[1..].iter().all(|layer| included.get(&layer.branch) >= Some(&layer.until))
    }

    pub fn is_live(&self, branch: BranchId) -> bool {
        self.branches.get(&branch).is_some_and(Branch::is_live)
    }

    pub fn branch_named(&self, name: &str) -> Option<BranchId> {
        let name = names::normal(name);
        let is_it = |branch: &Branch| matches!(&branch.standing, Standing::Named(own) if *own == name);
        self.branches.iter().find(|(_, branch)| is_it(branch)).map(|(id, _)| *id)
    }

    pub fn require_branch(&self, name: &str) -> Result<BranchId> {
        let missing =
            || declined(format!("there is no branch named {name:?}"), "`annal branch list` shows the branches");
        self.branch_named(name).ok_or_else(missing)
    }

    pub fn snapshot_named(&self, name: &str) -> Option<Snapshot> {
        self.snapshots.get(&names::normal(name)).copied()
    }

    pub fn name_of(&self, branch: BranchId) -> Option<String> {
        if let Standing::Named(name) = &self.branches.get(&branch)?.standing { Some(name.clone()) } else { None }
    }
}

/// Changes the catalog and its rows together.
pub(crate) struct CatalogEdit<'a> {
    catalog: &'a mut Catalog,
    tables: &'a Tables,
}

impl std::ops::Deref for CatalogEdit<'_> {
    type Target = Catalog;

    fn deref(&self) -> &Catalog {
        self.catalog
    }
}

impl CatalogEdit<'_> {
    fn put<T: Serialize>(&self, key: RowKey, value: Option<&T>) {
        self.tables.present.put(&key, value.map(|value| encode(value).into()));
    }

    pub fn set_branch(&mut self, id: BranchId, branch: Option<Branch>) {
        self.put(RowKey::new(Table::Branch).number(id.into()), branch.as_ref());
        self.catalog.branches.remove(&id);
        self.catalog.branches.extend(branch.map(|branch| (id, branch)));
    }

    pub fn change_branch(&mut self, id: BranchId, change: impl FnOnce(&mut Branch)) {
        let mut branch = self.branches.get(&id).cloned();
        branch.as_mut().map(change);
        self.set_branch(id, branch);
    }

    pub fn set_snapshot(&mut self, name: String, snapshot: Option<Snapshot>) {
        self.put(RowKey::new(Table::Snapshot).name(name.as_bytes()), snapshot.as_ref());
        self.catalog.snapshots.remove(&name);
        self.catalog.snapshots.extend(snapshot.map(|snapshot| (name, snapshot)));
    }

    pub fn change_settings(&mut self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.catalog.settings);
        self.put(RowKey::new(Table::Settings), Some(&self.settings));
    }

    pub fn set_team(&mut self, team: Team) {
        self.put(RowKey::new(Table::Team), Some(&team));
        self.catalog.team = Arc::new(team);
    }

    pub fn change_kept(&mut self, change: impl FnOnce(&mut Kept)) {
        change(&mut self.catalog.kept);
        self.put(RowKey::new(Table::Kept), Some(&self.kept));
    }
}

impl Volume {
    /// Call it with the state locked. `edit` must fail before it changes anything, or not at all.
    pub(crate) fn edit_catalog<T>(&self, edit: impl FnOnce(&mut CatalogEdit) -> Result<T>) -> Result<T> {
        self.engine.log.require_writable()?;
        let mut catalog = self.catalog.write();
        let result = edit(&mut CatalogEdit { catalog: &mut catalog, tables: &self.tables })?;
        catalog.derive();
        let mut edit = CatalogEdit { catalog: &mut catalog, tables: &self.tables };
        edit.drop_lapsed_bases();
        edit.drop_unused_bases();
        self.engine.note_transaction();
        Ok(result)
    }

    pub(crate) fn load_catalog(&self, any_off: bool) -> annal_log::Result<()> {
        let mut catalog = self.catalog.write();
        catalog.reload(&self.tables)?;
        self.tables.any_off.store(any_off, Ordering::Relaxed);
        self.engine.set_quota(catalog.settings.quota_bytes);
        Ok(())
    }

    pub(crate) fn present_of(&self, branch: BranchId) -> View {
        View::new(&self.tables, self.catalog.read().layers(branch))
    }

    /// A view at an earlier moment, which is whole if a snapshot names it.
    pub(crate) fn view_at(&self, view: &View, seq: Seq) -> View {
        let (then, catalog) = (view.at(seq), self.catalog.read());
        let is_named =
            then.layers.iter().any(|layer| layer.until == seq && catalog.whole.contains(&(layer.branch, seq)));
        View { is_whole: then.is_whole || is_named, ..then }
    }

    pub fn policy(&self) -> Policy {
        self.catalog.read().settings.policy.clone()
    }

    /// The limit on stored bytes.
    pub fn quota(&self) -> Option<u64> {
        self.catalog.read().settings.quota_bytes
    }

    pub fn set_policy(&self, policy: Policy) -> Result<()> {
        self.change_settings(|settings| settings.policy = policy)
    }

    pub fn set_quota(&self, bytes: Option<u64>) -> Result<()> {
        self.change_settings(|settings| settings.quota_bytes = bytes)
    }

    fn change_settings(&self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let at_rest = self.state.lock();
        self.edit_catalog(|catalog| {
            catalog.change_settings(change);
            self.engine.set_quota(catalog.settings.quota_bytes);
            Ok(())
        })?;
        drop(at_rest);
        self.sync()
    }
}
