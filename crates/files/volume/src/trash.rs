//! Listing what is in the trash, putting it back, and destroying it.

use annal_engine::{Progress, StoreChange};
use annal_env::WallNanos;
use annal_fs::Errno;
use annal_rows::{
    Authority, Database, Discarded, Result, TrashId, Trashed, declined, normal_name, path, unless,
};
use annal_team::AuditResult;
use serde::{Deserialize, Serialize};

use crate::{Volume, Writer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TrashKind {
    Snapshot,
    Branch,
    Policy,
    Quota,
    History,
    Store,
    Need,
    Alarm,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrashInfo {
    pub id: TrashId,
    pub name: String,
    pub kind: TrashKind,
    pub expires: WallNanos,
}

impl std::fmt::Display for TrashKind {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        Serialize::serialize(self, out)
    }
}

fn describe(db: &Database, id: TrashId, Trashed { what, expires }: Trashed) -> Result<TrashInfo> {
    let (kind, name) = match what {
        Discarded::Snapshot(name, _) => (TrashKind::Snapshot, name),
        Discarded::Branch(name, _) => (TrashKind::Branch, name),
        Discarded::Policy(policy) => (TrashKind::Policy, policy.to_string()),
        Discarded::Quota { bytes, .. } => (
            TrashKind::Quota,
            bytes.map_or("none".into(), |bytes| bytes.to_string()),
        ),
        Discarded::HistoryOff(order) => {
            let folder = unless(
                Errno::NOENT,
                db.present_of(order.branch).path_of(order.folder),
            )?;
            let folder = folder.unwrap_or(b"(deleted)".into());
            let name = order.glob.map_or(folder.clone(), |glob| {
                path::join(&path::join(&folder, b"**"), glob.as_bytes())
            });
            (TrashKind::History, path::show(&name).into())
        }
        Discarded::Store { location, .. } => (
            TrashKind::Store,
            annal_store::split_lock(&location).0.into(),
        ),
        Discarded::Need(need) => (TrashKind::Need, need.to_string()),
        Discarded::Alarm(_) => (TrashKind::Alarm, "alarm".into()),
    };
    Ok(TrashInfo {
        id,
        name,
        kind,
        expires,
    })
}

impl Volume {
    /// Oldest first.
    pub fn trash(&self) -> Result<Vec<TrashInfo>> {
        let trash = self.db.catalog().trash.clone();
        trash
            .into_iter()
            .map(|(id, trashed)| describe(&self.db, id, trashed))
            .collect()
    }

    pub fn trashed(&self, id: TrashId) -> Result<Option<TrashInfo>> {
        let trashed = self.db.catalog().trash.get(&id).cloned();
        trashed
            .map(|trashed| describe(&self.db, id, trashed))
            .transpose()
    }

    /// Whether it is a policy that keeps nothing which the present one does not.
    pub fn would_only_shorten(&self, id: TrashId) -> bool {
        let capacity = self.db.engine.capacity();
        let catalog = self.db.catalog();
        let bytes = capacity.under(catalog.settings.quota_bytes);
        let present = catalog.settings.policy.for_capacity(bytes);
        catalog
            .trash
            .get(&id)
            .is_some_and(|trashed| match &trashed.what {
                Discarded::Policy(policy) => {
                    let policy = policy.for_capacity(bytes);
                    policy.is_shorter_than(&present) && !present.is_shorter_than(&policy)
                }
                _ => false,
            })
    }

    /// All that has a name, or with `#12`, that number. Oldest first, and never none.
    pub fn find_in_trash(&self, name: &str) -> Result<Vec<TrashInfo>> {
        let name = normal_name(name);
        let trash = self.trash()?;
        let is_numbered = |info: &TrashInfo| format!("#{}", info.id.0) == name;
        // No name can then hide another's number.
        let has_number = trash.iter().any(is_numbered);
        let is_meant = |info: &TrashInfo| {
            if has_number {
                is_numbered(info)
            } else {
                info.name == name
            }
        };
        let found: Vec<_> = trash.into_iter().filter(is_meant).collect();
        if found.is_empty() {
            return Err(declined(
                format!("nothing in the trash is named {name:?}"),
                "`annal trash list` shows what is there",
            ));
        }
        Ok(found)
    }
}

impl Writer {
    /// Undoes the command that put something there. A snapshot or a branch can get a new name.
    /// Returns what has gone in the trash in its turn.
    pub fn restore_from_trash(
        &self,
        id: TrashId,
        new_name: Option<&str>,
        authority: Authority,
        progress: Progress,
    ) -> Result<Vec<TrashId>> {
        let db = &self.db;
        let trashed = db.catalog().trash.get(&id).cloned();
        let what = trashed
            .ok_or_else(|| {
                declined(
                    "it has just expired",
                    "`annal trash list` shows what is left",
                )
            })?
            .what;
        let mut displaced = Vec::new();
        match what {
            Discarded::Snapshot(name, _) | Discarded::Branch(name, _) => {
                let name = new_name.map_or(Ok(name), |name| annal_tools::checked_name(db, name))?;
                if db.catalog().require_free(&name).is_err() {
                    return Err(declined(
                        format!("the name {name:?} is taken again"),
                        "give it another with --as",
                    ));
                }
                db.edit_catalog(|catalog| catalog.restore_named(id, name))?;
            }
            _ if new_name.is_some() => {
                return Err(declined(
                    "only a snapshot or a branch can be given a name",
                    "leave --as out",
                ));
            }
            // What else is in the trash stays there, whoever asks.
            Discarded::Policy(policy) => {
                displaced.extend(db.set_policy(policy, Authority::Account)?)
            }
            Discarded::Quota { bytes, .. } => {
                displaced.extend(db.set_quota(bytes, Authority::Account)?)
            }
            Discarded::Store { location, is_copy } => {
                let store = db.log().connect(&location)?;
                let change = if is_copy {
                    StoreChange::AddCopy(store)
                } else {
                    StoreChange::Add { store, need: None }
                };
                displaced = self.change_stores(change, authority, progress)?;
            }
            Discarded::Alarm(alarm) => db.edit_catalog(|catalog| {
                catalog.change_protection(|protection| {
                    protection.alarm_cleared = alarm.since;
                    protection.alarm = Some(alarm);
                });
                Ok(())
            })?,
            Discarded::HistoryOff(_) | Discarded::Need(_) => {}
        }
        db.edit_catalog(|catalog| Ok(catalog.take_from_trash(id)))?;
        db.sync()?;
        Ok(displaced)
    }

    /// For a holder of the passphrase. Without `ids`, all of it.
    pub fn empty_trash(&self, ids: Option<&[TrashId]>, progress: Progress) -> Result<()> {
        let all: Vec<TrashId> = self.db.catalog().trash.keys().copied().collect();
        if ids.is_none() {
            self.trust_stores(WallNanos::MAX)?;
        }
        self.destroy(ids.unwrap_or(&all), Authority::Passphrase, progress)
    }

    /// What has been there for its week. Nothing else expires beside an alarm.
    fn expired(&self) -> Vec<TrashId> {
        let catalog = self.db.catalog();
        let Some(now) = catalog.kept.trusted_time(self.db.env().wall()) else {
            return Vec::new();
        };
        let is_paused = catalog.pausing_alarm().is_some();
        let may_go = |what: &Discarded| match what {
            Discarded::Alarm(_) => true,
            Discarded::Need(_) => !is_paused && self.db.engine.has_every_store(),
            _ => !is_paused,
        };
        let expired = catalog
            .trash
            .iter()
            .filter(|(_, trashed)| trashed.expires <= now && may_go(&trashed.what));
        expired.map(|(id, _)| *id).collect()
    }

    pub(crate) fn has_expired_trash(&self) -> bool {
        !self.expired().is_empty() || self.has_proved_stores()
    }

    pub(crate) fn expire_trash(&self) -> Result<()> {
        self.collector.watch_clock()?;
        let now = annal_reclaim::aging_time(&self.db, &self.db.catalog());
        if let Some(now) = now.filter(|_| self.has_proved_stores()) {
            self.trust_stores(now)?;
        }
        let expired = self.expired();
        if expired.is_empty() {
            return Ok(());
        }
        self.team.note_command(
            AuditResult::Ok,
            0,
            ("trash expire", &expired.len().to_string()),
            None,
        );
        self.destroy(&expired, Authority::Account, &mut |_, _| {})
    }

    fn destroy(&self, ids: &[TrashId], authority: Authority, progress: Progress) -> Result<()> {
        let orders = self.db.edit_catalog(|catalog| {
            let mut orders = Vec::new();
            for id in ids {
                match catalog.take_from_trash(*id) {
                    Some(Discarded::Branch(_, branch)) => catalog.delete_branch(branch),
                    what => orders.extend(what),
                }
            }
            Ok(orders)
        })?;
        // An order that a crash loses here only keeps more.
        let mut result = Ok(());
        for order in orders {
            let done = match order {
                Discarded::HistoryOff(order) if self.db.catalog().takes_changes(order.branch) => {
                    annal_tools::switch_history(&self.branches.get(order.branch), &order, true)
                        .map(drop)
                }
                Discarded::Need(need) => self
                    .change_stores(StoreChange::Need(need.into()), authority, progress)
                    .map(drop),
                _ => Ok(()),
            };
            result = result.and(done);
        }
        self.db.sync().and(result)
    }
}
