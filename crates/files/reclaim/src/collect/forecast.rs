//! What a collection would free, under the policy that there is or under another.

use annal_env::WallNanos;
use annal_rows::{Database, Policy, Result, Seq};
use serde::{Deserialize, Serialize};

use super::bill::Bill;
use super::retention::{aging_time, next_kept};
use super::{Collected, retention_pause, stored_bytes};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Forecast {
    pub collected: Collected,
    /// From when every moment would still be kept, unless the budget takes more.
    pub moments_since: Option<WallNanos>,
    /// How many of the thinned moments, and of the saves, would go.
    pub lost_moments: u64,
    pub lost_saves: u64,
    /// What the budget would take beyond that, before redundancy.
    pub over_budget_bytes: u64,
}

/// With a policy, as if that had been set with the passphrase.
pub fn forecast(db: &Database, policy: Option<Policy>) -> Result<Forecast> {
    for watcher in db.all_watchers() {
        watcher.release_idle();
    }
    let _one_at_a_time = db.collecting.lock();
    let before = stored_bytes(db)?;
    let present = db.catalog().clone();
    let mut catalog = policy.map_or_else(|| present.clone(), |policy| present.with_policy(policy));
    catalog.kept = next_kept(db, &catalog, Seq::ZERO)?;
    let now = aging_time(db, &catalog);
    let bill = Bill::draw_up(db, &catalog)?;
    let budget = db.budget_bytes(&catalog).filter(|_| now.is_some());
    let over_budget_bytes = bill
        .covered_bytes()
        .saturating_sub(budget.unwrap_or(u64::MAX));

    let log = db.log();
    let content = &db.engine.content;
    let needed = bill.fixed_bytes + bill.covered_bytes() - over_budget_bytes;
    let in_packs = content.stored_bytes()? + content.open_pack_bytes().0 as u64;
    let freed_bytes = in_packs
        .saturating_sub(needed * log.width() as u64 / log.need() as u64)
        .min(before);

    let spans = catalog.retention().spans;
    let mut lost_saves = 0;
    for row in catalog
        .branches
        .keys()
        .flat_map(|branch| db.tables.kept_saves(*branch))
    {
        let (_, save) = row?;
        lost_saves += u64::from(
            now.is_some_and(|now| now.saturating_sub(save.ended) >= save.reason.span(&spans)),
        );
    }
    let is_kept = |seq: Seq| {
        catalog
            .kept
            .points
            .binary_search_by_key(&seq, |point| point.seq)
            .is_ok()
    };
    Ok(Forecast {
        collected: Collected {
            freed_bytes,
            stored_bytes: before - freed_bytes,
            paused: retention_pause(db),
            unfinished: None,
        },
        moments_since: (catalog.kept.horizon > present.kept.horizon)
            .then_some(catalog.kept.horizon_time),
        lost_moments: present
            .kept
            .points
            .iter()
            .filter(|point| !is_kept(point.seq))
            .count() as u64,
        lost_saves,
        over_budget_bytes,
    })
}
