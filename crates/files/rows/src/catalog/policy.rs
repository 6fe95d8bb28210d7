//! How long history is kept.

use std::fmt;
use std::str::FromStr;

use annal_env::WallNanos;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::Point;
use crate::{SECOND, WEEK, parse_size, parse_span};

const TIERS: [&str; 6] = ["all", "hourly", "daily", "weekly", "monthly", "yearly"];
const FOREVER: u64 = u64::MAX;
const DAY: u64 = 86_400;
const YEAR: u64 = 366 * DAY;
const LEAST_BUDGET_BYTES: u64 = 1 << 20;
const MOST_IMPORTS: u32 = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// For every moment, and for the last of each hour, day, week, month and year: for how many
    /// seconds it is kept.
    tiers: [u64; 6],
    /// The same, for each version of a small file.
    saves: u64,
    /// It limits what only `all` and `saves` keep.
    budget: Option<Budget>,
    /// How many imports of each path are kept.
    pub last: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Budget {
    Bytes(u64),
    /// In hundredths of a percent of the volume's capacity.
    Share(u16),
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            saves: YEAR,
            budget: Some(Budget::Share(1000)),
            ..Self::of_tiers(Self::DEFAULT_TIERS)
        }
    }
}

impl Policy {
    pub(crate) const DEFAULT_TIERS: [u64; 6] = [2 * DAY, 14 * DAY, 90 * DAY, 0, FOREVER, 0];

    pub(crate) fn of_tiers(tiers: [u64; 6]) -> Self {
        Self {
            tiers,
            saves: 0,
            budget: None,
            last: 0,
        }
    }

    /// For how long every moment is kept.
    pub fn all_nanos(&self) -> WallNanos {
        nanos(self.tiers[0])
    }

    /// For how long each version of a small file is kept, once it has been replaced.
    pub fn saves_nanos(&self) -> WallNanos {
        nanos(self.saves)
    }

    /// For how long something is left of the moments that the budget takes, so that flooding a
    /// volume cannot erase its last week.
    pub fn grace_nanos(&self) -> WallNanos {
        self.all_nanos().min(WEEK)
    }

    pub fn has_budget(&self) -> bool {
        self.budget.is_some()
    }

    pub fn budget_bytes(&self, capacity_bytes: u64) -> Option<u64> {
        Some(match self.budget? {
            Budget::Bytes(bytes) => bytes,
            Budget::Share(share) => capacity_bytes / 10_000 * u64::from(share),
        })
    }

    pub fn keeps(&self, point: &Point, now: WallNanos) -> bool {
        let age = now.saturating_sub(point.lasted_until);
        let ends = |tier: usize| point.ends >> tier & 1 == 1;
        let is_budgeted = point.ends & Point::TAKEN_EARLY != 0 && self.has_budget();
        let span_of_all = if is_budgeted {
            self.grace_nanos()
        } else {
            self.all_nanos()
        };
        age < span_of_all
            || (1..TIERS.len()).any(|tier| ends(tier) && age < nanos(self.tiers[tier]))
    }

    /// Whether it might thin something that `other` keeps.
    pub fn is_shorter_than(&self, other: &Self) -> bool {
        // Under a budget, `all` does not vouch for what the other words keep.
        let all = if self.has_budget() { 0 } else { self.tiers[0] };
        let has_shorter_tier = self
            .tiers
            .iter()
            .zip(other.tiers)
            .any(|(own, other)| all.max(*own) < other);
        let has_smaller_budget = match (self.budget, other.budget) {
            (None, _) => false,
            (Some(Budget::Bytes(own)), Some(Budget::Bytes(other))) => own < other,
            (Some(Budget::Share(own)), Some(Budget::Share(other))) => own < other,
            (Some(_), Some(_)) => true,
            // History that is gone in a minute is not worth a week in the trash.
            (Some(_), None) => other.tiers[0].max(other.saves) > 60,
        };
        has_shorter_tier
            || has_smaller_budget
            || all.max(self.saves) < other.saves
            || self.last < other.last
    }

    /// The same, with its budget as a size.
    pub fn for_capacity(&self, capacity_bytes: u64) -> Self {
        Self {
            budget: self.budget_bytes(capacity_bytes).map(Budget::Bytes),
            ..self.clone()
        }
    }

    /// Lengthens each of its spans to that of `other`.
    pub(crate) fn lengthen(&mut self, other: &Self) {
        for (own, other) in self.tiers.iter_mut().zip(other.tiers) {
            *own = other.max(*own);
        }
        self.saves = self.saves.max(other.saves);
        self.last = self.last.max(other.last);
    }

    /// Takes one word of a policy.
    fn set(&mut self, word: &str, value: &str) -> Option<()> {
        let seconds = || match value {
            "forever" => Some(FOREVER),
            _ => Some(parse_span(value)?.as_secs()),
        };
        match word {
            "saves" => self.saves = seconds()?,
            "budget" => self.budget = Some(Budget::parse(value)?),
            "last" => self.last = value.parse().ok().filter(|count| *count <= MOST_IMPORTS)?,
            _ => self.tiers[TIERS.iter().position(|tier| *tier == word)?] = seconds()?,
        }
        Some(())
    }
}

impl Budget {
    fn parse(text: &str) -> Option<Self> {
        let Some(percent) = text.strip_suffix('%') else {
            let bytes = parse_size(text).ok()?;
            return (bytes >= LEAST_BUDGET_BYTES).then_some(Self::Bytes(bytes));
        };
        let share = (percent.trim().parse::<f64>().ok()? * 100.0).round();
        (1.0..=10_000.0)
            .contains(&share)
            .then_some(Self::Share(share as u16))
    }
}

fn nanos(seconds: u64) -> WallNanos {
    WallNanos::try_from(seconds)
        .unwrap_or(WallNanos::MAX)
        .saturating_mul(SECOND)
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
                "{part:?} is not understood; write a list like {}, with each word at most once: \
                 {} and saves take a span like 90s, 10m, 2h, 3d, 1w, 6mo, 1y or forever, budget \
                 a size from 1MiB or a percentage, and last a count up to {MOST_IMPORTS}",
                Self::default(),
                TIERS.join(", ")
            )
        };
        let text = text.trim().to_lowercase();
        if text == "default" {
            return Ok(Self::default());
        }
        let mut policy = Self::of_tiers([0; 6]);
        let mut words = Vec::new();
        for part in text.split(',') {
            let (word, value) = part.split_once([':', '=']).ok_or_else(|| refusal(part))?;
            let word = word.trim();
            if words.contains(&word) || policy.set(word, value.trim()).is_none() {
                return Err(refusal(part));
            }
            words.push(word);
        }
        Ok(policy)
    }
}

/// A number in the first of `units` that divides it.
fn in_units(number: u64, units: &[(u64, &str)], least: &str) -> String {
    match units
        .iter()
        .find(|(unit, _)| number > 0 && number.is_multiple_of(*unit))
    {
        Some((unit, name)) => format!("{}{name}", number / unit),
        None => format!("{number}{least}"),
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let span = |seconds: u64| match seconds {
            FOREVER => "forever".into(),
            _ => in_units(seconds, &[(DAY, "d"), (3600, "h"), (60, "m")], "s"),
        };
        write!(out, "all:{}", span(self.tiers[0]))?;
        for (name, seconds) in TIERS.iter().zip(self.tiers).skip(1) {
            if seconds > 0 {
                write!(out, ",{name}:{}", span(seconds))?;
            }
        }
        match self.saves {
            0 => {}
            YEAR => write!(out, ",saves:1y")?,
            seconds => write!(out, ",saves:{}", span(seconds))?,
        }
        match self.budget {
            None => {}
            Some(Budget::Share(share)) => write!(out, ",budget:{}%", f64::from(share) / 100.0)?,
            Some(Budget::Bytes(bytes)) => {
                let units = [
                    (1 << 40, "TiB"),
                    (1 << 30, "GiB"),
                    (1 << 20, "MiB"),
                    (1_000_000_000, "GB"),
                    (1_000_000, "MB"),
                ];
                write!(out, ",budget:{}", in_units(bytes, &units, "B"))?;
            }
        }
        if self.last > 0 {
            write!(out, ",last:{}", self.last)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn policies_as_people_type_them() {
        for (text, shown) in [
            (
                "default",
                "all:2d,hourly:14d,daily:90d,monthly:forever,saves:1y,budget:10%",
            ),
            (
                "Budget = 2.5 %, last:3, saves:6 weeks",
                "all:0s,saves:42d,budget:2.5%,last:3",
            ),
            (
                "budget:1.5G,saves:forever",
                "all:0s,saves:forever,budget:1536MiB",
            ),
            ("budget:20 GB", "all:0s,budget:20GB"),
            (" Daily: 2 weeks, ALL=90s", "all:90s,daily:14d"),
            (
                "yearly:forever,weekly:1y",
                "all:0s,weekly:366d,yearly:forever",
            ),
        ] {
            let policy: Policy = text.parse().unwrap();
            assert_eq!(policy.to_string(), shown);
            assert_eq!(shown.parse(), Ok(policy));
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
            "budget:10",
            "budget:0%",
            "budget:101%",
            "budget:nan%",
            "last:-1",
            "last:1001",
            "saves:3",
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
    fn each_word_can_make_a_policy_shorter() {
        let is_shorter = |new: &str, old: &str| {
            new.parse::<Policy>()
                .unwrap()
                .is_shorter_than(&old.parse().unwrap())
        };
        for (short, long) in [
            ("all:1h", "all:2h"),
            ("all:1h", "all:1h,daily:2d"),
            ("all:1h", "all:1h,saves:1d"),
            ("last:2", "last:3"),
            ("all:1y,budget:1G", "all:1y,daily:9d,budget:1G"),
            ("all:1h,budget:9%", "all:1h,budget:10%"),
            ("all:1h,budget:1G", "all:1h,budget:2G"),
            ("all:1h,budget:1T", "all:1h"),
        ] {
            assert!(is_shorter(short, long), "{short}");
            assert!(!is_shorter(long, short), "{long}");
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
