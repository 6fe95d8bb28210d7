//! How long history is kept.

use std::fmt;
use std::str::FromStr;

use annal_env::WallNanos;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::Point;
use crate::parse_span;

const TIERS: [&str; 6] = ["all", "hourly", "daily", "weekly", "monthly", "yearly"];
const FOREVER: u64 = u64::MAX;
const DAY: u64 = 86_400;

/// For every moment, and for the last of each hour, day, week, month and year: for how many seconds
/// it is kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy([u64; 6]);

impl Default for Policy {
    fn default() -> Self {
        Self([2 * DAY, 14 * DAY, 90 * DAY, 0, FOREVER, 0])
    }
}

impl Policy {
    /// For how long every moment is kept.
    pub fn all_nanos(&self) -> WallNanos {
        nanos(self.0[0])
    }

    pub fn keeps(&self, point: &Point, now: WallNanos) -> bool {
        let age = now.saturating_sub(point.lasted_until);
        age < self.all_nanos()
            || (1..TIERS.len()).any(|tier| point.ends >> tier & 1 == 1 && age < nanos(self.0[tier]))
    }

    /// Whether it would thin something that `other` keeps.
    pub fn is_shorter_than(&self, other: &Self) -> bool {
        self.0
            .iter()
            .zip(&other.0)
            .any(|(own, other)| own.max(&self.0[0]) < other)
    }
}

fn nanos(seconds: u64) -> WallNanos {
    WallNanos::try_from(seconds)
        .unwrap_or(WallNanos::MAX)
        .saturating_mul(1_000_000_000)
}

/// A bit for each tier whose period, in local time, ends between two times.
pub fn periods_ended(earlier: WallNanos, later: WallNanos, zone: &TimeZone) -> u8 {
    // Every zone's hours start on a quarter of an hour.
    if earlier.div_euclid(nanos(900)) == later.div_euclid(nanos(900)) {
        return 0;
    }
    let periods = |time: WallNanos| {
        let local = zone.to_datetime(Timestamp::from_nanosecond(time.into()).unwrap_or_default());
        let year = local.year();
        let day = local.day_of_year();
        let week = local.date().iso_week_date();
        [
            (year, day * 24 + i16::from(local.hour())),
            (year, day),
            (week.year(), week.week().into()),
            (year, local.month().into()),
            (year, 0),
        ]
    };
    (1..)
        .zip(periods(earlier).iter().zip(periods(later)))
        .map(|(tier, (a, b))| u8::from(*a != b) << tier)
        .sum()
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refusal = |part: &str| {
            format!(
                "{part:?} is not understood; write a list like {}, with each of {} at most \
                 once, and spans like 90s, 10m, 2h, 3d, 1w, 6mo, 1y or forever",
                Self::default(),
                TIERS.join(", ")
            )
        };
        let text = text.trim().to_lowercase();
        if text == "default" {
            return Ok(Self::default());
        }
        let mut spans = [None; TIERS.len()];
        for part in text.split(',') {
            let (tier, span) = part.split_once([':', '=']).ok_or_else(|| refusal(part))?;
            let tier = TIERS
                .iter()
                .position(|name| *name == tier.trim())
                .filter(|tier| spans[*tier].is_none());
            let seconds = if span.trim() == "forever" {
                Some(FOREVER)
            } else {
                parse_span(span).map(|span| span.as_secs())
            };
            let (tier, seconds) = tier.zip(seconds).ok_or_else(|| refusal(part))?;
            spans[tier] = Some(seconds);
        }
        Ok(Self(spans.map(Option::unwrap_or_default)))
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let span = |seconds: u64| match [(DAY, "d"), (3600, "h"), (60, "m")]
            .iter()
            .find(|(unit, _)| seconds > 0 && seconds.is_multiple_of(*unit))
        {
            _ if seconds == FOREVER => "forever".into(),
            Some((unit, letter)) => format!("{}{letter}", seconds / unit),
            None => format!("{seconds}s"),
        };
        let tiers = TIERS
            .iter()
            .zip(self.0)
            .filter(|(name, seconds)| **name == "all" || *seconds > 0);
        out.write_str(
            &tiers
                .map(|(name, seconds)| format!("{name}:{}", span(seconds)))
                .collect::<Vec<_>>()
                .join(","),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn policies_as_people_type_them() {
        for (text, shown) in [
            ("default", "all:2d,hourly:14d,daily:90d,monthly:forever"),
            (" Daily: 2 weeks, ALL=90s", "all:90s,daily:14d"),
            (
                "yearly:forever,weekly:1y",
                "all:0s,weekly:366d,yearly:forever",
            ),
        ] {
            assert_eq!(text.parse::<Policy>().unwrap().to_string(), shown);
        }
        for text in [
            "",
            "all",
            "all:",
            "all:7",
            "all:-1d",
            "all:1d,all:2d",
            "often:1d",
            "all:1d,",
            "all:1d ago",
        ] {
            assert!(
                text.parse::<Policy>()
                    .unwrap_err()
                    .contains("all:2d,hourly:14d"),
                "{text}"
            );
        }
    }

    #[test]
    fn periods_end_in_local_time() {
        let zone = TimeZone::posix("IST-5:30").unwrap();
        let ended = |a: &str, b: &str| {
            let [a, b] =
                [a, b].map(|text| text.parse::<Timestamp>().unwrap().as_nanosecond() as i64);
            periods_ended(a, b, &zone)
        };
        assert_eq!(ended("2026-07-09T11:55Z", "2026-07-09T12:05Z"), 0);
        assert_eq!(ended("2026-07-09T12:25Z", "2026-07-09T12:35Z"), 0b10);
        assert_eq!(ended("2026-07-31T18:29Z", "2026-07-31T18:31Z"), 0b10110);
    }
}
