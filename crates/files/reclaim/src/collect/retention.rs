//! Picking the moments to keep.

use annal_rows::{Database, Kept, Ledger, Point, Result, Seq, periods_ended};
use jiff::tz::TimeZone;

use super::Collector;

/// What the policy keeps as of now.
pub fn next_kept(db: &Database) -> Result<Kept> {
    let newest = db.read_ledger(Ledger::close_settled_moment);
    let catalog = db.catalog();
    let mut kept = catalog.kept.clone();
    let policy = catalog.settings.policy.clone();
    drop(catalog);
    let Some(now) = kept.trusted_time(db.env().wall()) else {
        return Ok(kept);
    };
    // The times of what came after a doubt began may yet be corrected.
    let newest = kept.doubt.map_or(newest, |doubt| doubt.after.min(newest));
    let edge = now.saturating_sub(policy.all_nanos());
    let zone = TimeZone::system();
    for row in db.tables.moments(kept.horizon + 1) {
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
        let time = put_right
            .fold(redated.map_or(moment.time, |(.., time)| *time), i64::min)
            .max(kept.horizon_time);
        if seq > newest || time > edge {
            break;
        } else if seq > kept.horizon {
            let point = Point {
                seq: kept.horizon,
                ends: periods_ended(kept.horizon_time, time, &zone),
                lasted_until: time,
            };
            if point.seq > Seq::ZERO && policy.keeps(&point, now) {
                kept.points.push(point);
            }
            kept.horizon = seq;
            kept.horizon_time = time;
        }
    }
    kept.points.retain(|point| policy.keeps(point, now));
    Ok(kept)
}

impl Collector {
    /// From here on the other moments are gone, although their rows are still there.
    pub(super) fn apply_retention(&self) -> Result<()> {
        self.end_expired_branches()?;
        let next = next_kept(&self.db)?;
        self.watch_clock()?; // It may have jumped just before that read it.
        let is_news = |kept: &Kept| {
            kept.doubt == next.doubt && (next.horizon, &next.points) != (kept.horizon, &kept.points)
        };
        if !is_news(&self.db.catalog().kept) {
            return Ok(());
        }
        self.db.edit_catalog(|catalog| {
            if !is_news(&catalog.kept) {
                return Ok(());
            }
            catalog.change_kept(|kept| {
                kept.horizon = next.horizon;
                kept.horizon_time = next.horizon_time;
                kept.points = next.points.clone();
                kept.redated.retain(|(_, until, _)| *until > next.horizon);
            });
            catalog.note_garbage();
            Ok(())
        })
    }
}
