//! Keeping what only `all` and `saves` keep within the budget.
//!
//! Anyone who can write can put a volume over it, so that must not be a way to erase the past.
//! The moments go first, and leave the last of each hour, and every version as a save. Then the
//! names that cost most lose theirs, which is whatever made the flood. Saves that are older than a
//! week have a share that no flood touches.

use annal_env::WallNanos;
use annal_rows::{DAY, Seq};
use std::collections::{BinaryHeap, HashMap, HashSet};

use annal_rows::{NOW, Result};

use super::Collector;
use super::bill::{Bill, Group, Pool};
use super::retention::aging_time;

/// Shared content, and moments that become saves, make each step free less than it seemed to. A
/// volume that is still over after this many goes on at the next collection.
const ROUNDS: usize = 8;
/// After this many, all moments are taken.
const ROUNDS_FOR_MOMENTS: usize = 3;

/// While these stay the same, so does the bill.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Circumstances {
    newest: Seq,
    budget_bytes: u64,
    /// Saves move to another pool as they age.
    day: WallNanos,
}

impl Collector {
    pub(super) fn keep_to_budget(&self) -> Result<()> {
        let db = &*self.db;
        let mut is_over = false;
        for round in 0..ROUNDS {
            let catalog = db.catalog().clone();
            let Some(budget) = db
                .budget_bytes(&catalog)
                .filter(|_| aging_time(db, &catalog).is_some())
            else {
                self.last.lock().room_bytes = None;
                return Ok(());
            };
            let settled_share = budget / 4 * 3;
            // Once over, it leaves room, so that it is not over again at once.
            let goal = budget / 8 * 7;
            let leave_room = |bytes: u64| {
                self.last.lock().room_bytes = Some(budget.saturating_sub(bytes).max(budget - goal))
            };
            let used = db.engine.used_bytes();
            if used <= settled_share {
                leave_room(used);
                return Ok(());
            }
            let circumstances = Circumstances {
                newest: db.close_moment(),
                budget_bytes: budget,
                day: db.env().wall() / DAY,
            };
            // Deleting a snapshot leaves garbage, and can put what it kept on the bill.
            if catalog.kept.unswept == 0 && self.last.lock().within_budget == Some(circumstances) {
                return Ok(());
            }
            let bill = Bill::draw_up(db, &catalog)?;
            let covered = bill.covered_bytes();
            leave_room(covered);
            is_over = covered > if is_over { goal } else { budget };
            let settled = bill.bytes_in(Pool::Settled);
            let saves = settled + bill.bytes_in(Pool::Recent);
            if is_over
                && bill.moments_bytes() > 0
                && bill.moments_bytes() + saves > goal
                && round <= ROUNDS_FOR_MOMENTS
            {
                let cut = match round {
                    ROUNDS_FOR_MOMENTS => NOW,
                    _ => bill.horizon_within(settled_share.saturating_sub(saves)),
                };
                self.advance_horizon(cut)?;
                continue;
            }

            let mut going = HashSet::new();
            let mut freed = pick(
                &bill,
                Pool::Settled,
                settled.saturating_sub(settled_share),
                &mut going,
            );
            for pool in [Pool::Grace, Pool::Recent].into_iter().filter(|_| is_over) {
                freed += pick(
                    &bill,
                    pool,
                    covered.saturating_sub(goal + freed),
                    &mut going,
                );
            }
            if going.is_empty() {
                self.last.lock().within_budget = Some(circumstances);
                return Ok(());
            }
            let goes = |at, save: &_| {
                bill.group_of(at, save)
                    .is_some_and(|group| going.contains(&group))
            };
            let newest = self.drop_saves(&catalog, goes)?;
            if let Some(newest) =
                newest.filter(|_| going.iter().any(|group| group.pool != Pool::Grace))
            {
                db.edit_catalog(|catalog| {
                    catalog.change_protection(|protection| {
                        protection.saves_trimmed_until = protection.saves_trimmed_until.max(newest)
                    });
                    Ok(())
                })?;
            }
        }
        Ok(())
    }
}

/// Takes groups of a pool, each from the name that then costs most, until they add up to `wanted`
/// bytes. Returns what they do add up to.
fn pick(bill: &Bill, pool: Pool, wanted: u64, going: &mut HashSet<Group>) -> u64 {
    let mut names: HashMap<u64, Vec<Group>> = HashMap::new();
    for group in bill
        .groups
        .keys()
        .filter(|group| group.pool == pool && wanted > 0)
    {
        names.entry(group.name).or_default().push(*group);
    }
    let mut costliest = BinaryHeap::new();
    for mut groups in names.into_values() {
        groups.sort();
        let bytes: u64 = groups.iter().map(|group| bill.groups[group]).sum();
        costliest.push((bytes, groups));
    }
    let mut freed = 0;
    while freed < wanted
        && let Some((bytes, mut groups)) = costliest.pop()
    {
        if let Some(group) = groups.pop() {
            going.insert(group);
            freed += bill.groups[&group];
            costliest.push((bytes - bill.groups[&group], groups));
        }
    }
    freed
}
