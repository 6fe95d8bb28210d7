//! Why a row is kept.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use annal_rows::{
    BranchId, Catalog, Database, Discarded, NOW, Pin, Result, Seq, Swept, TrashId, View,
};

use crate::collect::{Lifetimes, next_kept};

/// What several of these keep counts for the first. Of several snapshots, that is the newest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Keeper {
    Present,
    Branch(BranchId),
    Snapshot(Reverse<Pin>),
    /// A snapshot or a branch there.
    InTrash(TrashId),
    History,
    /// A policy or an alarm there.
    ByTrash(TrashId),
}

pub struct Keepers<'a> {
    db: &'a Database,
    view: &'a View,
    catalog: &'a Catalog,
    lifetimes: Lifetimes<'a>,
    /// The moments of snapshots, of the starts of branches, and of what is in the trash.
    pins: BTreeMap<Pin, Keeper>,
    branches: BTreeMap<BranchId, Keeper>,
    /// If the trash puts off thinning: the last thing in it that does, and what is kept without.
    unprotected: Option<(TrashId, Catalog)>,
}

impl<'a> Keepers<'a> {
    /// What `view` has is the present.
    pub fn new(db: &'a Database, view: &'a View, catalog: &'a Catalog) -> Result<Self> {
        let live = catalog.branches.keys().filter(|id| catalog.is_live(**id));
        let mut branches: BTreeMap<_, _> = live.map(|id| (*id, Keeper::Branch(*id))).collect();
        let mut pins = Vec::new();
        let mut protector = None;
        for (id, trashed) in &catalog.trash {
            match &trashed.what {
                Discarded::Snapshot(_, snapshot) => {
                    pins.push(((snapshot.branch, snapshot.seq), Keeper::InTrash(*id)))
                }
                Discarded::Branch(_, branch) => _ = branches.insert(*branch, Keeper::InTrash(*id)),
                Discarded::Policy(_) | Discarded::Alarm(_) => protector = Some(*id),
                _ => {}
            }
        }
        for snapshot in catalog.snapshots.values() {
            let pin = (snapshot.branch, snapshot.seq);
            pins.push((pin, Keeper::Snapshot(Reverse(pin))));
        }
        for (id, keeper) in &branches {
            pins.extend(
                catalog.layers(*id)[1..]
                    .iter()
                    .map(|layer| ((layer.branch, layer.until), *keeper)),
            );
        }
        // Of equal keys, the last stays.
        pins.sort_by_key(|(_, keeper)| Reverse(*keeper));
        let mut unprotected = None;
        if let Some(id) = protector {
            let mut without = catalog.without_trash();
            without.kept = next_kept(db, &without, Seq::ZERO)?;
            unprotected = Some((id, without));
        }
        let lifetimes = Lifetimes::new(&db.tables, catalog);
        Ok(Self {
            db,
            view,
            catalog,
            lifetimes,
            pins: pins.into_iter().collect(),
            branches,
            unprotected,
        })
    }

    /// `None` for garbage.
    pub fn of(&mut self, row: &Swept) -> Result<Option<Keeper>> {
        let branch = row.key.branch();
        let end = self.lifetimes.end_of(row)?;
        if row.born >= end {
            return Ok(None);
        }
        let is_in_view = self.view.layers.iter().any(|layer| {
            layer.branch == branch && row.born <= layer.until && (layer.until < end || end == NOW)
        });
        if is_in_view
            && self
                .view
                .get(row.key.clone())?
                .is_some_and(|(born, _)| born == row.born)
        {
            return Ok(Some(Keeper::Present));
        }
        let own = self.branches.get(&branch).copied();
        let pins = self
            .pins
            .range((branch, row.born)..(branch, end))
            .map(|(_, keeper)| *keeper);
        let named = own.filter(|keeper| end == NOW || matches!(keeper, Keeper::InTrash(_)));
        let save = self.lifetimes.save_needing(row, end)?;
        if save.is_none() && !self.catalog.sees(branch, row.born, end) {
            return Ok(None);
        }
        if let Some(keeper) = pins.chain(named).min() {
            return Ok(Some(keeper));
        }
        let Some((id, without)) = &self.unprotected else {
            return Ok(Some(Keeper::History));
        };
        let save = save
            .map(|at| self.db.tables.kept_save(at))
            .transpose()?
            .flatten();
        let now = self.db.env().wall();
        let is_saved = save.is_some_and(|save| {
            now.saturating_sub(save.ended) < save.reason.span(&without.settings.policy)
        });
        let is_kept = is_saved || without.sees(branch, row.born, end);
        Ok(Some(if is_kept {
            Keeper::History
        } else {
            Keeper::ByTrash(*id)
        }))
    }
}
