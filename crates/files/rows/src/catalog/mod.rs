//! Branches, snapshots and settings, and from them, which moments of the past exist.
//!
//! All of it is in memory. It changes within a commit, together with its rows.

mod bases;
mod imports;
mod jobs;
mod kept;
mod names;
mod policy;
mod protection;
mod replicas;
mod roster;
mod trash;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use annal_env::WallNanos;
use annal_log::codec::{decode, encode_exactly};
use annal_matcher::{Matcher, Syntax};
use serde::{Deserialize, Serialize};

use crate::{
    BranchId, Database, Ino, Layer, Ledger, MAIN, NOW, Result, RowKey, Seq, Table, Tables, View,
    declined, format1,
};

pub use bases::{Advance, Base, Bases, Pin};
pub use imports::ImportRun;
pub use jobs::{JobRecord, Ticket};
pub use kept::{Doubt, Hold, Kept, Pins, Point};
pub use names::{BranchInfo, SnapshotInfo, normal_name};
pub use policy::{Policy, periods_ended};
pub use protection::{Alarm, Decoy, Protection};
pub use replicas::{
    BASE_KEPT_DAYS, Conflict, Diverted, Extract, Origin, ReplicaId, ReplicaRecord, Replication,
};
pub use roster::{Group, Invitation, Roster, Share, User};
pub use trash::{Authority, Discarded, HistoryOff, Retention, TrashId, Trashed};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BranchState {
    Named(String),
    /// A command prepares a large change on it. It is deleted when its writer ends.
    Draft,
    /// Its rows stay while a snapshot or another branch needs them.
    Deleted,
    /// It only holds bases of merges, the last of which was made at `newest`. Its rows stay while
    /// those are needed.
    Base {
        newest: Seq,
    },
    /// It has no name and takes no change, and is otherwise kept as if it had one.
    Trashed,
}

impl BranchRecord {
    pub fn is_live(&self) -> bool {
        matches!(
            self.state,
            BranchState::Named(_) | BranchState::Draft | BranchState::Trashed
        )
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BranchRecord {
    pub state: BranchState,
    /// The branch and the moment that it was made from.
    pub parent: Option<(BranchId, Seq)>,
    pub created: WallNanos,
    pub expires: Option<WallNanos>,
    /// For each other branch whose changes have reached it by a merge: up to which moment, and at
    /// which.
    pub merged: BTreeMap<BranchId, (Seq, Seq)>,
    #[serde(deserialize_with = "format1::last_field")]
    pub job: Option<JobRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub branch: BranchId,
    pub seq: Seq,
    pub time: WallNanos,
    /// Whether it has what lies where history is off. One that was made afterwards does not.
    pub is_whole: bool,
}

impl Snapshot {
    /// For one that annal makes by itself.
    pub fn name_for(purpose: &str, time: WallNanos) -> String {
        let time = jiff::Timestamp::from_nanosecond(time.into()).unwrap_or_default();
        format!("{purpose}-{}", time.strftime("%Y%m%dT%H%M%SZ"))
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    pub policy: Policy,
    pub quota_bytes: Option<u64>,
    /// Branch numbers are never reused.
    pub last_branch: BranchId,
    /// Below each of these folders, a folder whose name matches gets its history turned off.
    pub off_globs: Vec<(Ino, String)>,
}

#[derive(Clone, Default)]
pub struct Catalog {
    pub branches: BTreeMap<BranchId, BranchRecord>,
    pub snapshots: BTreeMap<String, Snapshot>,
    pub settings: Settings,
    pub roster: Arc<Roster>,
    pub kept: Kept,
    pub bases: Bases,
    pub trash: BTreeMap<TrashId, Trashed>,
    pub protection: Protection,
    pub replication: Replication,
    pub pins: Pins,
    /// The moments of the snapshots that also have what lies where history is off.
    whole: BTreeSet<(BranchId, Seq)>,
    pub off_globs: Vec<(Ino, Arc<Matcher>)>,
}

/// For the names of folders that have their history off.
pub fn compile_glob(glob: &str) -> Option<Matcher> {
    Matcher::of_globs(Syntax::Glob, vec![glob.into()]).ok()
}

impl Catalog {
    /// Keeps what is held.
    pub(crate) fn reload(&mut self, tables: &Tables, is_format_1: bool) -> annal_log::Result<()> {
        let rows = |table| {
            tables
                .present
                .scan_prefix(&RowKey::new(table), RowKey::prefix_bytes(0))
        };
        let main = BranchRecord {
            state: BranchState::Named("main".into()),
            parent: None,
            created: 0,
            expires: None,
            merged: BTreeMap::new(),
            job: None,
        };
        let mut branches = BTreeMap::from([(MAIN, main)]);
        let mut snapshots = BTreeMap::new();
        for row in rows(Table::Branch) {
            let row = row?;
            branches.insert(
                BranchId(RowKey(row.key).number_at(0) as u32),
                decode(&row.value)?,
            );
        }
        for row in rows(Table::Snapshot) {
            let row = row?;
            let snapshot = if is_format_1 {
                format1::snapshot(&row.value)?
            } else {
                decode(&row.value)?
            };
            snapshots.insert(
                String::from_utf8_lossy(RowKey(row.key).name_after(0)).into(),
                snapshot,
            );
        }
        let mut trash = BTreeMap::new();
        for row in rows(Table::Trash) {
            let row = row?;
            trash.insert(TrashId(RowKey(row.key).number_at(0)), decode(&row.value)?);
        }
        let single = |table| tables.present.get(&RowKey::new(table));
        self.settings = match single(Table::Settings)? {
            row if is_format_1 => format1::settings(row.as_deref())?,
            Some(row) => decode(&row)?,
            None => Settings::default(),
        };
        self.roster = match single(Table::Team)? {
            Some(row) if is_format_1 => Arc::new(format1::roster(&row)?),
            Some(row) => decode(&row)?,
            None => Arc::default(),
        };
        self.kept = single(Table::Kept)?.map_or(Ok(Kept::default()), |row| decode(&row))?;
        self.bases = single(Table::Bases)?.map_or(Ok(Bases::default()), |row| decode(&row))?;
        self.protection =
            single(Table::Protection)?.map_or(Ok(Protection::default()), |row| decode(&row))?;
        if is_format_1 {
            self.protection.saves_since = self.kept.horizon_time;
        }
        tables.set_forgotten_before(self.protection.forgotten_before);
        if branches
            .iter()
            .any(|(id, branch)| branch.parent.is_some_and(|(parent, _)| parent >= *id))
        {
            return Err(annal_log::Error::Damaged(
                "a branch is older than its parent".into(),
            ));
        }
        if !self.roster.is_sound() {
            return Err(annal_log::Error::Damaged(
                "the list of users and shares contradicts itself".into(),
            ));
        }
        self.branches = branches;
        self.snapshots = snapshots;
        self.trash = trash;
        self.replication = Replication::load(tables)?;
        self.derive();
        Ok(())
    }

    /// Works out what follows from the rows.
    fn derive(&mut self) {
        let trashed = self
            .trash
            .values()
            .filter_map(|trashed| match &trashed.what {
                Discarded::Snapshot(_, snapshot) => Some(snapshot),
                _ => None,
            });
        let snapshots = self.snapshots.values().chain(trashed);
        let pin = |snapshot: &Snapshot| (snapshot.branch, snapshot.seq);
        let mut lasting: BTreeSet<Pin> = snapshots.clone().map(pin).collect();
        lasting.extend(self.import_pins());
        self.whole = snapshots
            .filter(|snapshot| snapshot.is_whole)
            .map(pin)
            .collect();
        let live = || self.branches.iter().filter(|(_, branch)| branch.is_live());
        // A merge's base matters only while two live branches have that branch's changes.
        let mut sharers: BTreeMap<BranchId, usize> = BTreeMap::new();
        for id in live().flat_map(|(id, _)| self.includes(*id).into_keys()) {
            *sharers.entry(id).or_default() += 1;
        }
        let merged = live()
            .flat_map(|(_, branch)| &branch.merged)
            .filter(|(id, _)| sharers[id] > 1);
        let mut bases: BTreeSet<Pin> = merged.map(|(id, (seq, _))| (*id, *seq)).collect();
        for advance in self
            .bases
            .advances
            .iter()
            .filter(|advance| self.is_reversible(advance))
        {
            bases.extend([advance.from, advance.to]);
        }
        bases.extend(
            self.replication
                .replicas
                .values()
                .flat_map(ReplicaRecord::pins),
        );
        self.add_forks(&mut bases);

        for base in &bases {
            lasting.extend([*base, self.rows_of_base(*base)]);
        }
        self.add_forks(&mut lasting);
        self.pins.bases = bases;
        self.pins.lasting = lasting;
        let matcher =
            |(folder, glob): &(Ino, String)| Some((*folder, Arc::new(compile_glob(glob)?)));
        self.off_globs = self.settings.off_globs.iter().filter_map(matcher).collect();
    }

    /// Adds the start of each branch that is live or has one of the pins.
    fn add_forks(&self, pins: &mut BTreeSet<Pin>) {
        for (id, branch) in self.branches.iter().rev() {
            if branch.is_live() || pins.range((*id, Seq::ZERO)..=(*id, NOW)).next().is_some() {
                pins.extend(branch.parent);
            }
        }
    }

    /// A branch now, and then the branches that it came from.
    pub fn layers(&self, branch: BranchId) -> Arc<[Layer]> {
        let older = |layer: &Layer| {
            let (branch, seq) = self.branches.get(&layer.branch)?.parent?;
            Some(Layer {
                branch,
                until: seq.min(layer.until),
            })
        };
        std::iter::successors(Some(Layer { branch, until: NOW }), older).collect()
    }

    /// For each branch whose changes this one has, up to which moment.
    pub fn includes(&self, branch: BranchId) -> BTreeMap<BranchId, Seq> {
        let mut included: BTreeMap<_, _> = self
            .layers(branch)
            .iter()
            .map(|layer| (layer.branch, layer.until))
            .collect();
        for (id, (seq, _)) in self
            .branches
            .get(&branch)
            .into_iter()
            .flat_map(|branch| &branch.merged)
        {
            included
                .entry(*id)
                .and_modify(|until| *until = (*until).max(*seq))
                .or_insert(*seq);
        }
        included
    }

    /// Whether `target` already has all that `source` started from.
    pub fn has_start_of(&self, target: BranchId, source: BranchId) -> bool {
        let included = self.includes(target);
        self.layers(source)[1..]
            .iter()
            .all(|layer| included.get(&layer.branch) >= Some(&layer.until))
    }

    pub fn is_live(&self, branch: BranchId) -> bool {
        self.branches
            .get(&branch)
            .is_some_and(BranchRecord::is_live)
    }

    pub fn takes_changes(&self, branch: BranchId) -> bool {
        let state = self.branches.get(&branch).map(|branch| &branch.state);
        matches!(state, Some(BranchState::Named(_) | BranchState::Draft))
    }

    pub fn is_draft(&self, branch: BranchId) -> bool {
        self.branches
            .get(&branch)
            .is_some_and(|branch| branch.state == BranchState::Draft)
    }

    pub fn branch_named(&self, name: &str) -> Option<BranchId> {
        let name = normal_name(name);
        let is_it = |branch: &BranchRecord| matches!(&branch.state, BranchState::Named(own) if *own == name);
        self.branches
            .iter()
            .find(|(_, branch)| is_it(branch))
            .map(|(id, _)| *id)
    }

    pub fn require_branch(&self, name: &str) -> Result<BranchId> {
        let missing = || {
            declined(
                format!("there is no branch named {name:?}"),
                "`annal branch list` shows the branches",
            )
        };
        self.branch_named(name).ok_or_else(missing)
    }

    pub fn snapshot_named(&self, name: &str) -> Option<Snapshot> {
        self.snapshots.get(&normal_name(name)).copied()
    }

    pub fn name_of(&self, branch: BranchId) -> Option<String> {
        if let BranchState::Named(name) = &self.branches.get(&branch)?.state {
            Some(name.clone())
        } else {
            None
        }
    }
}

/// Changes the catalog and its rows together.
pub struct CatalogEdit<'a> {
    catalog: &'a mut Catalog,
    pub ledger: &'a mut Ledger,
    batch: &'a mut annal_engine::Batch,
}

impl std::ops::Deref for CatalogEdit<'_> {
    type Target = Catalog;

    fn deref(&self) -> &Catalog {
        self.catalog
    }
}

impl CatalogEdit<'_> {
    /// Within a commit. `edit` must fail before it changes anything, or not at all.
    pub(crate) fn run<T>(
        ledger: &mut Ledger,
        batch: &mut annal_engine::Batch,
        edit: impl FnOnce(&mut CatalogEdit) -> Result<T>,
    ) -> Result<T> {
        let catalog = ledger.catalog.clone();
        let mut editing = CatalogEdit {
            catalog: &mut catalog.write(),
            ledger,
            batch,
        };
        let result = edit(&mut editing)?;
        editing.catalog.derive();
        editing.drop_lapsed_bases();
        editing.drop_unused_bases();
        editing.drop_lapsed_imports();
        Ok(result)
    }

    pub fn set_branch(&mut self, id: BranchId, branch: Option<BranchRecord>) {
        self.batch.put_present(
            &RowKey::new(Table::Branch).number(id),
            branch.as_ref().map(encode_exactly),
        );
        self.catalog.branches.remove(&id);
        self.catalog
            .branches
            .extend(branch.map(|branch| (id, branch)));
    }

    pub fn change_branch(&mut self, id: BranchId, change: impl FnOnce(&mut BranchRecord)) {
        let mut branch = self.branches.get(&id).cloned();
        if let Some(branch) = &mut branch {
            change(branch);
        }
        self.set_branch(id, branch);
    }

    pub fn set_snapshot(&mut self, name: String, snapshot: Option<Snapshot>) {
        self.batch.put_present(
            &RowKey::new(Table::Snapshot).name(name.as_bytes()),
            snapshot.as_ref().map(encode_exactly),
        );
        self.catalog.snapshots.remove(&name);
        self.catalog
            .snapshots
            .extend(snapshot.map(|snapshot| (name, snapshot)));
    }

    pub fn change_settings(&mut self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.catalog.settings);
        self.batch.put_present(
            &RowKey::new(Table::Settings),
            Some(encode_exactly(&self.catalog.settings)),
        );
    }

    pub fn set_roster(&mut self, roster: Roster) {
        self.batch
            .put_present(&RowKey::new(Table::Team), Some(encode_exactly(&roster)));
        self.catalog.roster = Arc::new(roster);
    }

    pub fn change_kept(&mut self, change: impl FnOnce(&mut Kept)) {
        change(&mut self.catalog.kept);
        self.batch.put_present(
            &RowKey::new(Table::Kept),
            Some(encode_exactly(&self.catalog.kept)),
        );
    }
}

impl Database {
    /// `edit` must fail before it changes anything, or not at all. Every writer waits meanwhile, so
    /// it reads no rows.
    pub fn edit_catalog<T>(&self, edit: impl FnOnce(&mut CatalogEdit) -> Result<T>) -> Result<T> {
        self.log().require_writable()?;
        let (result, _) = self
            .engine
            .commit(|ledger, batch| CatalogEdit::run(ledger, batch, edit))?;
        Ok(result)
    }

    pub fn live_views(&self) -> Vec<View> {
        let catalog = self.catalog();
        catalog
            .branches
            .keys()
            .filter(|id| catalog.is_live(**id))
            .map(|id| View::new(&self.tables, catalog.layers(*id)))
            .collect()
    }

    pub fn present_of(&self, branch: BranchId) -> View {
        View::new(&self.tables, self.catalog().layers(branch))
    }

    /// A view at an earlier moment, which is whole if a snapshot names it.
    pub fn view_at(&self, view: &View, seq: Seq) -> View {
        let then = view.at(seq);
        let catalog = self.catalog();
        let is_named = then
            .layers
            .iter()
            .any(|layer| layer.until == seq && catalog.whole.contains(&(layer.branch, seq)));
        then.with_wholeness(then.is_whole || is_named)
    }

    pub fn policy(&self) -> Policy {
        self.catalog().settings.policy.clone()
    }

    /// The limit on stored bytes.
    pub fn quota(&self) -> Option<u64> {
        self.catalog().settings.quota_bytes
    }
}
