//! What a command without a passphrase would have destroyed, and what is kept because of it.
//!
//! Such a command takes effect in name at once, and in fact after a week. Refusing it was
//! rejected: every script that tidies up would then have to hold the passphrase.

use annal_env::WallNanos;
use annal_log::codec::encode_exactly;
use serde::{Deserialize, Serialize};

use super::{Alarm, BranchState, Catalog, CatalogEdit, Point, Policy, Snapshot};
use crate::{BranchId, Database, Ino, Result, RowKey, Table, WEEK, declined};

const MAX_TRASHED: usize = 50_000;

/// What a caller has shown, and so how soon what they shorten is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Authority {
    /// At once.
    Passphrase,
    /// They are only the right user, as any script of that user's is. After a week.
    Account,
}

/// It is never reused.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct TrashId(pub u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trashed {
    pub what: Discarded,
    pub expires: WallNanos,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Discarded {
    Snapshot(String, Snapshot),
    Branch(String, BranchId),
    /// It goes on keeping what it would.
    Policy(Policy),
    /// A quota that was lowered, and the budget that followed from it.
    Quota {
        bytes: Option<u64>,
        budget_bytes: u64,
    },
    /// It has not been carried out yet.
    HistoryOff(HistoryOff),
    /// It was left as it was, and opens alone.
    Store {
        location: String,
        is_copy: bool,
    },
    /// How many stores are to be needed, once the new ones can be counted on.
    Need(u8),
    /// It has been cleared, and still pauses thinning.
    Alarm(Alarm),
}

/// An order to turn off the history of a folder, or of those below it that have a name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HistoryOff {
    pub branch: BranchId,
    pub folder: Ino,
    pub glob: Option<String>,
    pub user: u32,
}

/// The policy together with those in the trash.
pub struct Retention {
    /// Each span is the longest that any of them has.
    pub spans: Policy,
    /// The same, for those that have no budget. A budget takes nothing that these spans keep.
    pub unbudgeted: Policy,
}

impl Catalog {
    pub(super) fn policies(&self) -> impl Iterator<Item = &Policy> {
        let trashed = self
            .trash
            .values()
            .filter_map(|trashed| match &trashed.what {
                Discarded::Policy(policy) => Some(policy),
                _ => None,
            });
        trashed.chain([&self.settings.policy])
    }

    pub fn keeps_point(&self, point: &Point, now: WallNanos) -> bool {
        self.policies().any(|policy| policy.keeps(point, now))
    }

    pub fn retention(&self) -> Retention {
        let mut spans = Policy::of_tiers([0; 6]);
        let mut unbudgeted = spans.clone();
        for policy in self.policies() {
            spans.lengthen(policy);
            if !policy.has_budget() {
                unbudgeted.lengthen(policy);
            }
        }
        Retention { spans, unbudgeted }
    }

    /// Whether what was found to have expired under `earlier` still has. An alarm, a doubt about
    /// the clock or a longer policy may have come since.
    pub fn ages_like(&self, earlier: &Self) -> bool {
        self.pausing_alarm().is_none()
            && self.kept.doubt == earlier.kept.doubt
            && self.settings.policy == earlier.settings.policy
    }

    /// What it would be if the trash were emptied.
    pub fn without_trash(&self) -> Self {
        let mut catalog = self.clone();
        catalog.trash.clear();
        catalog.protection.least_budget = None;
        for branch in catalog.branches.values_mut() {
            if branch.state == BranchState::Trashed {
                branch.state = BranchState::Deleted;
            }
        }
        catalog.derive();
        catalog
    }

    /// What it would be if a policy were set with the passphrase.
    pub fn with_policy(&self, policy: Policy) -> Self {
        let mut catalog = self.clone();
        catalog.settings.policy = policy;
        catalog.trash.retain(|_, trashed| !trashed.what.is_limit());
        catalog.protection.least_budget = None;
        catalog.derive();
        catalog
    }

    pub(super) fn has_room_in_trash(&self) -> bool {
        self.trash.len() < MAX_TRASHED
    }

    pub fn require_room_in_trash(&self) -> Result<()> {
        if self.has_room_in_trash() {
            return Ok(());
        }
        Err(declined(
            format!("the trash has {MAX_TRASHED} things in it"),
            "give the passphrase, or run `annal trash empty`",
        ))
    }
}

impl Discarded {
    /// Whether a policy that is set with the passphrase ends it.
    fn is_limit(&self) -> bool {
        matches!(self, Self::Policy(_) | Self::Quota { .. })
    }
}

impl CatalogEdit<'_> {
    /// It replaces the same thing, if that is in the trash already.
    pub fn put_in_trash(&mut self, what: Discarded, expires: WallNanos) -> TrashId {
        self.take_from_trash_if(|other| *other == what);
        self.change_protection(|protection| protection.last_trashed.0 += 1);
        let id = self.protection.last_trashed;
        let trashed = Trashed { what, expires };
        self.batch.put_present(
            &RowKey::new(Table::Trash).number(id.0),
            Some(encode_exactly(&trashed)),
        );
        self.catalog.trash.insert(id, trashed);
        id
    }

    /// The caller destroys it or puts it back.
    pub fn take_from_trash(&mut self, id: TrashId) -> Option<Discarded> {
        let trashed = self.catalog.trash.remove(&id)?;
        self.batch
            .put_present(&RowKey::new(Table::Trash).number(id.0), None);
        self.note_garbage();
        Some(trashed.what)
    }

    /// Returns how many there were.
    pub fn take_from_trash_if(&mut self, is_it: impl Fn(&Discarded) -> bool) -> usize {
        let matching = self
            .trash
            .iter()
            .filter(|(_, trashed)| is_it(&trashed.what));
        let ids: Vec<TrashId> = matching.map(|(id, _)| *id).collect();
        for id in &ids {
            self.take_from_trash(*id);
        }
        ids.len()
    }
}

impl Database {
    /// When what goes in the trash now expires.
    pub fn in_a_week(&self) -> WallNanos {
        self.latest_likely_time().saturating_add(WEEK)
    }

    /// Returns what has gone in the trash, as do the other ways to shorten history.
    pub fn set_policy(&self, policy: Policy, authority: Authority) -> Result<Option<TrashId>> {
        let expires = self.in_a_week();
        let trashed = self.edit_catalog(|catalog| {
            let old = catalog.settings.policy.clone();
            let mut trashed = None;
            if authority == Authority::Passphrase {
                catalog.take_from_trash_if(Discarded::is_limit);
                catalog.change_protection(|protection| protection.least_budget = None);
            } else if policy.is_shorter_than(&old) {
                catalog.require_room_in_trash()?;
                trashed = Some(catalog.put_in_trash(Discarded::Policy(old), expires));
            }
            catalog.change_settings(|settings| settings.policy = policy);
            Ok(trashed)
        })?;
        self.sync()?;
        Ok(trashed)
    }

    pub fn set_quota(&self, bytes: Option<u64>, authority: Authority) -> Result<Option<TrashId>> {
        let expires = self.in_a_week();
        let capacity = self.engine.capacity();
        let trashed = self.edit_catalog(|catalog| {
            let old = catalog.settings.quota_bytes;
            let budget_under = |quota| {
                let policies = catalog.policies();
                policies
                    .filter_map(|policy| policy.budget_bytes(capacity.under(quota)))
                    .max()
            };
            let mut trashed = None;
            if authority == Authority::Account
                && let Some(budget_bytes) = budget_under(old)
                && budget_under(bytes) < Some(budget_bytes)
            {
                catalog.require_room_in_trash()?;
                trashed = Some(catalog.put_in_trash(
                    Discarded::Quota {
                        bytes: old,
                        budget_bytes,
                    },
                    expires,
                ));
            }
            catalog.change_settings(|settings| settings.quota_bytes = bytes);
            Ok(trashed)
        })?;
        self.engine.renew_quota();
        self.sync()?;
        Ok(trashed)
    }

    /// The limit on what only `all` and `saves` keep, before redundancy.
    pub fn budget_bytes(&self, catalog: &Catalog) -> Option<u64> {
        let capacity_bytes = self.engine.capacity().under(catalog.settings.quota_bytes);
        let budgets = catalog
            .policies()
            .filter_map(|policy| policy.budget_bytes(capacity_bytes));
        let mut bytes = budgets.max()?;
        for trashed in catalog.trash.values() {
            if let Discarded::Quota { budget_bytes, .. } = trashed.what {
                bytes = bytes.max(budget_bytes);
            }
        }
        let least = catalog
            .protection
            .least_budget
            .map_or(0, |(bytes, _)| bytes);
        Some(bytes.max(least))
    }
}
