//! Picking the moments to keep.

use jiff::tz::TimeZone;

use crate::catalog::{Kept, Point, periods_ended};
use crate::{Result, Volume};

impl Volume {
    /// What the policy keeps as of now.
    pub(super) fn next_kept(&self) -> Result<Kept> {
        let newest = self.state.lock().seal();
        let catalog = self.catalog.read();
        let mut kept = catalog.kept.clone();
        let policy = catalog.settings.policy.clone();
        drop(catalog);
        let Some(now) = kept.trusted_time(self.engine.log.env().wall()) else { return Ok(kept) };
        // The times of what came after a doubt began may yet be corrected.
        let newest = kept.doubt.map_or(newest, |doubt| doubt.after);
        let (edge, zone) = (now.saturating_sub(policy.all_nanos()), TimeZone::system());
        for row in self.tables.moments(kept.horizon + 1) {
            let (seq, moment) = row?;
            let redated = kept.redated.iter().find(|(after, until, _)| (after + 1..=*until).contains(&seq));
            // Ages follow the order of the moments, whatever the clock did.
            let put_right = kept.redated.iter().filter(|(_, until, _)| seq <= *until).map(|(.., time)| *time);
            let time = put_right.fold(redated.map_or(moment.time, |(.., time)| *time), i64::min).max(kept.horizon_time);
            if seq > newest || time > edge {
                break;
            } else if seq > kept.horizon {
                let point = Point {
                    seq: kept.horizon,
                    ends: periods_ended(kept.horizon_time, time, &zone),
                    lasted_until: time,
                };
                kept.points.extend((point.seq > 0 && policy.keeps(&point, now)).then_some(point));
                (kept.horizon, kept.horizon_time) = (seq, time);
            }
        }
        kept.points.retain(|point| policy.keeps(point, now));
        Ok(kept)
    }

    /// From here on the other moments are gone, although their rows are still there.
    pub(super) fn apply_retention(&self) -> Result<()> {
        self.end_expired_branches()?;
        let next = self.next_kept()?;
        self.watch_clock()?; // It may have jumped just before that read it.
        let _at_rest = self.state.lock();
        let catalog = self.catalog.read();
        if catalog.kept.doubt != next.doubt
            || (next.horizon, &next.points) == (catalog.kept.horizon, &catalog.kept.points)
        {
            return Ok(());
        }
        drop(catalog);
        self.edit_catalog(|catalog| {
            catalog.change_kept(|kept| {
                (kept.horizon, kept.horizon_time, kept.points) = (next.horizon, next.horizon_time, next.points);
                kept.redated.retain(|(_, until, _)| *until > next.horizon);
            });
            catalog.note_garbage();
            Ok(())
        })
    }
}
