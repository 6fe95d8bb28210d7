//! Changing the stores, so that without the passphrase it is no way to lose the volume.
//!
//! A script could add a folder of its own, move the volume there, and delete that. So a store that
//! was added without the passphrase is not counted on for a week. The others must stay enough to
//! rebuild the volume, and the last of them is left so that it opens alone.

use annal_engine::{Progress, StoreChange};
use annal_env::WallNanos;
use annal_log::{StoreRole, StoreStatus};
use annal_rows::{Authority, Discarded, Result, TrashId, declined};
use annal_rows::{CatalogEdit, Trashed};
use annal_store::{split_lock, with_lock};

use crate::Writer;

/// What is done now, and what goes in the trash for it.
struct Plan {
    changes: Vec<StoreChange>,
    trash: Vec<Discarded>,
}

impl Writer {
    /// Returns once the data is spread, with what has gone in the trash. If it is cut short after
    /// the list of stores has changed, a mount finishes it.
    pub fn change_stores(
        &self,
        change: StoreChange,
        authority: Authority,
        progress: Progress,
    ) -> Result<Vec<TrashId>> {
        let _one_at_a_time = self.changing_stores.lock();
        let db = &self.db;
        let added = match &change {
            StoreChange::Add { store, .. }
            | StoreChange::AddCopy(store)
            | StoreChange::Replace { store, .. } => Some(split_lock(store.location()).0.to_owned()),
            _ => None,
        };
        let sets_need = matches!(
            change,
            StoreChange::Need(_)
                | StoreChange::Add { need: Some(_), .. }
                | StoreChange::Remove { need: Some(_), .. }
        );
        let plan = match authority {
            Authority::Passphrase => Plan {
                changes: vec![change],
                trash: Vec::new(),
            },
            Authority::Account => {
                self.require_not_trashed(&change)?;
                let plan = self.plan(change)?;
                self.distrust(added.as_deref())?;
                plan
            }
        };
        // A change can fail, or be cut short, after it has taken effect.
        let expires = db.in_a_week();
        let put = |catalog: &mut CatalogEdit| {
            Ok(plan
                .trash
                .into_iter()
                .map(|what| catalog.put_in_trash(what, expires))
                .collect())
        };
        let trashed: Vec<TrashId> = db.edit_catalog(put)?;
        if !trashed.is_empty() {
            db.sync()?;
        }
        let changed = plan
            .changes
            .into_iter()
            .try_for_each(|change| db.engine.change_stores(change, progress));

        let listed: Vec<String> = db
            .log()
            .stores()
            .into_iter()
            .map(|store| store.location)
            .collect();
        let is_listed = |location: &str| listed.iter().any(|own| own == split_lock(location).0);
        let tidied = db.edit_catalog(|catalog| {
            for (id, Trashed { what, .. }) in catalog.trash.clone() {
                let is_own = trashed.contains(&id);
                let is_void = match &what {
                    Discarded::Store { location, .. } => {
                        is_listed(location) && (is_own || changed.is_ok())
                    }
                    Discarded::Need(_) if is_own => changed.is_err(),
                    Discarded::Need(_) => sets_need && changed.is_ok(),
                    _ => false,
                };
                if is_void {
                    catalog.take_from_trash(id);
                }
            }
            if authority == Authority::Passphrase && changed.is_ok() {
                catalog.change_protection(|protection| {
                    protection
                        .new_stores
                        .retain(|(location, _)| Some(location) != added.as_ref())
                });
            }
            Ok(())
        });
        changed?;
        tidied?;
        db.sync()?;
        Ok(trashed)
    }

    /// Adding a former store wipes its journal. It is known by its label, since a place can be
    /// spelt in many ways.
    fn require_not_trashed(&self, change: &StoreChange) -> Result<()> {
        let store = match change {
            StoreChange::AddCopy(_) if !self.proved_stores().is_empty() => return Ok(()),
            StoreChange::Add { store, .. }
            | StoreChange::AddCopy(store)
            | StoreChange::Replace { store, .. } => store,
            _ => return Ok(()),
        };
        let is_store = |trashed: &Trashed| matches!(trashed.what, Discarded::Store { .. });
        let has_stores = self.db.catalog().trash.values().any(is_store);
        let is_former = || match annal_log::volume_id(&**store) {
            Ok(volume) => Ok(volume == self.db.log().keys().volume()),
            Err(annal_log::Error::NotAVolume { .. }) => Ok(false),
            Err(error) => Err(error),
        };
        if has_stores && is_former()? {
            return Err(declined(
                "that store was removed without the passphrase, and may hold the only safe copy",
                "give the passphrase to add it again",
            ));
        }
        Ok(())
    }

    fn is_new(&self, location: &str) -> bool {
        self.db
            .catalog()
            .protection
            .new_stores
            .iter()
            .any(|(new, _)| new == location)
    }

    /// The members that answer, and are not new.
    fn proved_stores(&self) -> Vec<String> {
        let is_proved = |store: &StoreStatus| {
            store.role == StoreRole::Member && store.answering && !self.is_new(&store.location)
        };
        self.db
            .log()
            .stores()
            .into_iter()
            .filter(is_proved)
            .map(|store| store.location)
            .collect()
    }

    fn plan(&self, change: StoreChange) -> Result<Plan> {
        let log = self.db.log();
        let width = log.width();
        let proved = self.proved_stores();
        let mut trash = Vec::new();
        // A need that there are too few stores for is left for the engine to refuse.
        let mut allow = |wanted: usize, width: usize, most: usize| {
            if wanted <= most || wanted > width {
                return wanted;
            }
            trash.push(Discarded::Need(wanted as u8));
            most
        };
        let most = proved.len().max(log.need());
        let (location, need, replacement) = match change {
            StoreChange::Add { store, need } => {
                let need = need.map(|wanted| allow(wanted, width + 1, most));
                return Ok(Plan {
                    changes: vec![StoreChange::Add { store, need }],
                    trash,
                });
            }
            StoreChange::Need(wanted) => {
                let need = allow(wanted, width, most);
                return Ok(Plan {
                    changes: vec![StoreChange::Need(need)],
                    trash,
                });
            }
            StoreChange::Remove { location, need } => (location, need, None),
            StoreChange::Replace { location, store } => (location, Some(log.need()), Some(store)),
            change => {
                return Ok(Plan {
                    changes: vec![change],
                    trash,
                });
            }
        };

        let old = log.store_at(&location);
        let width_after = width + usize::from(replacement.is_some())
            - usize::from(
                old.as_ref()
                    .is_some_and(|old| old.role == StoreRole::Member),
            );
        // One that is away may be back at any time, so it is guarded too.
        let is_old = old
            .as_ref()
            .is_some_and(|old| old.role == StoreRole::Member && !self.is_new(&old.location));
        let others = proved
            .iter()
            .filter(|own| old.as_ref().is_none_or(|old| old.location != **own))
            .count();
        let wanted = need.unwrap_or(log.need_for(width_after));
        let is_last = is_old && others == 0 && width_after > 0;
        if is_last && (log.need() > 1 || proved.is_empty()) {
            return Err(declined(
                "without it, the volume would depend on stores that were added in the last week",
                "give the passphrase",
            ));
        }
        let allowed = allow(
            wanted,
            width_after,
            if is_old { others.max(1) } else { most },
        );
        if let Some(old) = old.filter(|old| is_last || old.role == StoreRole::Copy) {
            let span = old
                .lock
                .map(|lock| std::time::Duration::from_nanos(lock.span_nanos as u64));
            let location = span.map_or(old.location.clone(), |span| with_lock(&old.location, span));
            trash.push(Discarded::Store {
                location,
                is_copy: old.role == StoreRole::Copy,
            });
        }
        let mut changes = Vec::new();
        match replacement {
            Some(store) if !is_last && allowed == wanted => {
                return Ok(Plan {
                    changes: vec![StoreChange::Replace { location, store }],
                    trash,
                });
            }
            Some(store) => changes.push(StoreChange::Add { store, need: None }),
            None => {}
        }
        changes.push(if is_last && allowed == 1 {
            StoreChange::Detach(location)
        } else {
            StoreChange::Remove {
                location,
                need: Some(allowed),
            }
        });
        Ok(Plan { changes, trash })
    }

    /// For before a change. The stores may be smaller after it, and the budget with them.
    fn distrust(&self, added: Option<&str>) -> Result<()> {
        let db = &self.db;
        let until = db.in_a_week();
        let budget_bytes = db.budget_bytes(&db.catalog());
        let is_known = |location: &&str| {
            db.log()
                .stores()
                .iter()
                .any(|store| store.location == *location)
        };
        let added = added.filter(|location| !is_known(location));
        db.edit_catalog(|catalog| {
            catalog.require_room_in_trash()?;
            catalog.change_protection(|protection| {
                protection.least_budget = budget_bytes.map(|bytes| (bytes, until));
                protection
                    .new_stores
                    .retain(|(location, _)| Some(&location[..]) != added);
                protection
                    .new_stores
                    .extend(added.map(|location| (location.to_owned(), until)));
            });
            Ok(())
        })?;
        db.sync()
    }

    /// Whether the week after such a change is over.
    pub(crate) fn has_proved_stores(&self) -> bool {
        let catalog = self.db.catalog();
        let protection = &catalog.protection;
        let ends = protection
            .new_stores
            .iter()
            .map(|(_, until)| *until)
            .chain(protection.least_budget.map(|(_, until)| until));
        ends.min()
            .is_some_and(|end| annal_reclaim::aging_time(&self.db, &catalog) >= Some(end))
    }

    /// Counts on the stores whose week is over at a time.
    pub(crate) fn trust_stores(&self, now: WallNanos) -> Result<()> {
        self.db.edit_catalog(|catalog| {
            catalog.change_protection(|protection| {
                protection.new_stores.retain(|(_, until)| *until > now);
                protection.least_budget.take_if(|(_, until)| *until <= now);
            });
            Ok(())
        })
    }
}
