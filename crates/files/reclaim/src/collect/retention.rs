//! Picking the moments to keep.

use annal_env::WallNanos;
use annal_rows::{Catalog, Database, Kept, Ledger, Moment, Point, Result, Seq, periods_ended};
use jiff::tz::TimeZone;

use super::Collector;

/// The time by which history ages, unless it does not.
pub fn aging_time(db: &Database, catalog: &Catalog) -> Option<WallNanos> {
    let time = catalog.kept.trusted_time(db.env().wall());
    time.filter(|_| catalog.pausing_alarm().is_none())
}

/// The moments after the horizon, each with the time that its age counts from.
pub fn aged_moments(db: &Database, kept: &Kept) -> impl Iterator<Item = Result<(Seq, Moment)>> {
    let mut earliest = kept.horizon_time;
    db.tables.moments(kept.horizon + 1).map(move |row| {
        let (seq, moment) = row?;
        let redated = kept
            .redated
            .iter()
            .find(|(after, until, _)| (*after + 1..=*until).contains(&seq));
        // Ages follow the order of the moments, whatever the clock did.
        let put_right = kept
            .redated
            .iter()
            .filter(|(_, until, _)| seq <= *until)
            .map(|(.., time)| *time);
        earliest = put_right
            .fold(redated.map_or(moment.time, |(.., time)| *time), i64::min)
            .max(earliest);
        Ok((
            seq,
            Moment {
                time: earliest,
                ..moment
            },
        ))
    })
}

/// What the policy keeps as of now, if the budget takes the moments before `cut`.
pub fn next_kept(db: &Database, catalog: &Catalog, cut: Seq) -> Result<Kept> {
    let newest = db.read_ledger(Ledger::close_settled_moment);
    let mut kept = catalog.kept.clone();
    let Some(now) = aging_time(db, catalog) else {
        return Ok(kept);
    };
    let retention = catalog.retention();
    let policy = &retention.spans;
    // The times of what came after a doubt began may yet be corrected.
    let newest = kept.doubt.map_or(newest, |doubt| doubt.after.min(newest));
    // A replica has the only copy of the moments that it has not sent.
    let origin = catalog.replication.origin.as_ref();
    let newest = origin.map_or(newest, |origin| origin.sent.min(newest));
    let past_begins = origin.map_or(Seq::ZERO, |origin| origin.past_begins);
    let edge = now.saturating_sub(policy.all_nanos());
    let unbudgeted_edge = now.saturating_sub(retention.unbudgeted.all_nanos());
    // Most moments are the last of no period.
    let keeps = |point: &Point| {
        point.ends & !Point::TAKEN_EARLY != 0
            && point.seq >= past_begins
            && catalog.keeps_point(point, now)
    };
    let zone = TimeZone::system();
    for row in aged_moments(db, &catalog.kept) {
        let (seq, Moment { time, .. }) = row?;
        let is_early = time > edge && seq > past_begins;
        if seq > newest || (is_early && (seq > cut || time > unbudgeted_edge)) {
            break;
        }
        if seq > kept.horizon {
            let mut ends = periods_ended(kept.horizon_time, time, &zone);
            if is_early {
                ends |= Point::TAKEN_EARLY;
            }
            let point = Point {
                seq: kept.horizon,
                ends,
                lasted_until: time,
            };
            if point.seq > Seq::ZERO && keeps(&point) {
                kept.points.push(point);
            }
            kept.horizon = seq;
            kept.horizon_time = time;
        }
    }
    kept.points.retain(keeps);
    Ok(kept)
}

impl Collector {
    /// From here on the other moments and saves are gone, although their rows are still there.
    pub(super) fn apply_retention(&self) -> Result<()> {
        // The moment before an attack must not go just before that is noticed.
        self.watchman.look()?;
        self.end_expired_branches()?;
        self.advance_horizon(Seq::ZERO)?;
        self.expire_saves()?;
        self.keep_to_budget()
    }

    pub(super) fn advance_horizon(&self, cut: Seq) -> Result<()> {
        let before = self.db.catalog().clone();
        let next = next_kept(&self.db, &before, cut)?;
        if (next.horizon, &next.points) == (before.kept.horizon, &before.kept.points) {
            return Ok(());
        }
        let saves_since = self.mark_saves(&before, &next)?;
        self.watch_clock()?; // It may have jumped just before that read it.
        self.db.edit_catalog(|catalog| {
            if !catalog.ages_like(&before) {
                return Ok(());
            }
            catalog.change_kept(|kept| {
                kept.horizon = next.horizon;
                kept.horizon_time = next.horizon_time;
                kept.points = next.points.clone();
                kept.redated.retain(|(_, until, _)| *until > next.horizon);
            });
            if saves_since > catalog.protection.saves_since {
                catalog.change_protection(|protection| protection.saves_since = saves_since);
            }
            catalog.note_garbage();
            Ok(())
        })
    }
}
