//! What each part of the past costs, as the budget sees it.

use std::cmp::Reverse;
use std::collections::HashMap;

use annal_env::WallNanos;
use annal_rows::{Catalog, Database, KeptSave, Policy, Reason, Result, SavedAt, Seq, Swept, WEEK};

use super::Lifetimes;
use super::saves::reason_for;
use crate::tally::Tally;

/// The `all` span is measured in this many parts, each with as many transactions.
const PARTS: u64 = 256;
/// About what a save's inode and mark take in the index, and the mark of each folder above.
const SAVE_BYTES: u64 = 160;
const FOLDER_BYTES: u64 = 32;
const MEMORY_PER_GROUP: usize = 2048;

/// Saves compete only within one of these. They are taken from the last first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pool {
    /// Replaced more than a week ago, so no flood since can have added to it.
    Settled,
    Recent,
    /// Kept only because the budget took its moments.
    Grace,
}

/// Saves that are taken together. Of one name, the greatest goes first: that is what was replaced
/// soonest, and of that the oldest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Group {
    pub pool: Pool,
    pub name: u64,
    /// These two are logarithms.
    lifetime: Reverse<u8>,
    age: u8,
}

/// What several of these keep counts for the first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Charge {
    /// The present, a snapshot, a thinned moment, or whatever else the budget does not cover.
    Fixed,
    Saves(Group),
    /// A save that has no mark yet, in a forecast.
    Unmarked,
    /// The moments of `all`, up to the end of this part.
    Moments(Reverse<u64>),
}

pub struct Bill {
    pub fixed_bytes: u64,
    unmarked_bytes: u64,
    /// What the moments of each part are the last to keep.
    parts: Vec<u64>,
    pub groups: HashMap<Group, u64>,
    /// With too many names to hold, those that agree in these bits count as one.
    name_mask: u64,
    horizon: Seq,
    newest: Seq,
    now: WallNanos,
    spans: Policy,
    unbudgeted: Policy,
}

impl Bill {
    /// `catalog` may be a forecast, with a horizon that has not been reached yet.
    pub fn draw_up(db: &Database, catalog: &Catalog) -> Result<Self> {
        // Content has no size until it is in chunks.
        db.sync()?;
        let retention = catalog.retention();
        let mut bill = Self {
            fixed_bytes: 0,
            unmarked_bytes: 0,
            parts: vec![0; PARTS as usize],
            groups: HashMap::new(),
            name_mask: u64::MAX,
            horizon: catalog.kept.horizon,
            newest: db.close_moment(),
            now: db.env().wall(),
            spans: retention.spans,
            unbudgeted: retention.unbudgeted,
        };
        let mut fixed = catalog.clone();
        let edge = bill.now.saturating_sub(bill.unbudgeted.all_nanos());
        let last_budgeted = db.tables.seq_at(edge, bill.newest)?.unwrap_or(Seq::ZERO);
        fixed.kept.horizon = last_budgeted.max(bill.horizon);
        let marked_until = db.catalog().kept.horizon;

        let most_groups = (db.memory_bytes / MEMORY_PER_GROUP).max(1024);
        let mut tally = Tally::<Charge>::new(db);
        let mut lifetimes = Lifetimes::new(&db.tables, catalog);
        for row in db.tables.sweep(&[]) {
            let row = row?;
            db.pace(false)?;
            let branch = row.key.branch();
            let end = lifetimes.end_of(&row)?;
            let charge = if fixed.sees(branch, row.born, end) {
                Charge::Fixed
            } else if let Some(charge) = bill.charge_for_save(db, &mut lifetimes, &row, end)? {
                charge
            } else if catalog.sees(branch, row.born, end) {
                Charge::Moments(Reverse(bill.part_of(end)))
            } else if end > marked_until && bill.will_be_saved(&row)? {
                Charge::Unmarked
            } else {
                continue;
            };
            if let Some(extent) = row.extent()? {
                tally.add(extent, charge, ())?;
            }
            if charge != Charge::Fixed {
                bill.add(
                    charge,
                    (row.key.len() + row.payload.len()) as u64,
                    most_groups,
                );
            }
        }
        for row in catalog
            .branches
            .keys()
            .flat_map(|branch| db.tables.kept_saves(*branch))
        {
            let (at, save) = row?;
            if let Some(group) = bill.group_of(at, &save).filter(|_| bill.is_kept(&save)) {
                bill.add(
                    Charge::Saves(group),
                    SAVE_BYTES + FOLDER_BYTES * save.folders.len() as u64,
                    most_groups,
                );
            }
        }
        for (charge, (), bytes) in tally.finish() {
            bill.add(charge, bytes, most_groups);
        }
        Ok(bill)
    }

    fn charge_for_save(
        &self,
        db: &Database,
        lifetimes: &mut Lifetimes,
        row: &Swept,
        end: Seq,
    ) -> Result<Option<Charge>> {
        let Some(at) = lifetimes.save_needing(row, end)? else {
            return Ok(None);
        };
        let save = db.tables.kept_save(at)?.filter(|save| self.is_kept(save));
        Ok(save.map(|save| {
            self.group_of(at, &save)
                .map_or(Charge::Fixed, Charge::Saves)
        }))
    }

    fn is_kept(&self, save: &KeptSave) -> bool {
        self.now.saturating_sub(save.ended) < save.reason.span(&self.spans)
    }

    /// A guess, since it takes no look at the name.
    fn will_be_saved(&self, row: &Swept) -> Result<bool> {
        let Some(inode) = row.inode()? else {
            return Ok(false);
        };
        let age = self
            .now
            .saturating_sub(inode.changed.as_nanos() as WallNanos);
        Ok(reason_for(inode.size, &self.spans) == Reason::Saves && age < self.spans.saves_nanos())
    }

    /// `None` if the budget does not cover it.
    pub fn group_of(&self, at: SavedAt, save: &KeptSave) -> Option<Group> {
        let age = self.now.saturating_sub(save.ended);
        let pool = match save.reason {
            Reason::LastGood => return None,
            _ if age < save.reason.span(&self.unbudgeted) => return None,
            Reason::Saves if age > WEEK => Pool::Settled,
            Reason::Saves => Pool::Recent,
            Reason::Grace => Pool::Grace,
        };
        let lifetime_seconds = save.ended.saturating_sub(save.began) / annal_rows::SECOND;
        Some(Group {
            pool,
            name: save.name & self.name_mask,
            lifetime: Reverse(lifetime_seconds.max(1).ilog2() as u8),
            age: self.newest.saturating_sub(at.moment.0).0.max(1).ilog2() as u8,
        })
    }

    fn transactions_per_part(&self) -> u64 {
        self.newest
            .saturating_sub(self.horizon.0)
            .0
            .div_ceil(PARTS)
            .max(1)
    }

    fn part_of(&self, end: Seq) -> u64 {
        (end.saturating_sub(self.horizon.0 + 1).0 / self.transactions_per_part()).min(PARTS - 1)
    }

    fn add(&mut self, charge: Charge, bytes: u64, most_groups: usize) {
        match charge {
            Charge::Fixed => self.fixed_bytes += bytes,
            Charge::Unmarked => self.unmarked_bytes += bytes,
            Charge::Moments(Reverse(part)) => self.parts[part as usize] += bytes,
            Charge::Saves(group) => {
                let name = group.name & self.name_mask;
                *self.groups.entry(Group { name, ..group }).or_default() += bytes;
            }
        }
        while self.groups.len() > most_groups && self.name_mask > 0 {
            self.name_mask = self
                .name_mask
                .min((most_groups as u64).next_power_of_two() * 2 - 1)
                >> 1;
            for (group, bytes) in std::mem::take(&mut self.groups) {
                let name = group.name & self.name_mask;
                *self.groups.entry(Group { name, ..group }).or_default() += bytes;
            }
        }
    }

    pub fn moments_bytes(&self) -> u64 {
        self.parts.iter().sum()
    }

    pub fn bytes_in(&self, pool: Pool) -> u64 {
        self.groups
            .iter()
            .filter(|(group, _)| group.pool == pool)
            .map(|(_, bytes)| bytes)
            .sum()
    }

    /// All that the budget covers.
    pub fn covered_bytes(&self) -> u64 {
        self.moments_bytes() + self.unmarked_bytes + self.groups.values().sum::<u64>()
    }

    /// The earliest horizon that leaves moments of at most this size.
    pub fn horizon_within(&self, bytes: u64) -> Seq {
        let mut left = self.moments_bytes();
        let mut horizon = self.horizon;
        for part in &self.parts {
            if left <= bytes {
                break;
            }
            left -= part;
            horizon = horizon + self.transactions_per_part();
        }
        horizon
    }
}
