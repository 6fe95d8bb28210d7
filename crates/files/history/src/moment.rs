//! The text after `@@`.

use annal_rows::{BranchId, Database, Seq, plain_words};
use jiff::civil::{Date, DateTime, Time};
use jiff::{Span, Timestamp, ZonedDateTime};

pub const MOMENT_FORMS: &str = "a moment is like 2026-07-09, 9jul, yesterday, tuesday, 2026-07-09T14:30, 14:30, 10m, 3d, v3, prev \
     or latest, or the name of a snapshot or branch";

const MAX_STEPS: usize = 32;
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// One item of the comma-separated list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    At(Timestamp),
    /// `=12`: just after that transaction. `=12.3`: the same, on the branch with that number.
    Seq(Seq, Option<BranchId>),
    Version(u64),
    Latest,
    Previous,
    Next,
    All,
    Stat,
    /// A snapshot or a branch, if there is one.
    Name(String),
}

impl Step {
    /// A hint for when it is well spelt, and leads nowhere.
    pub fn why_absent(&self) -> Option<&'static str> {
        match self {
            Self::At(_) => Some(
                "it may not have existed yet at that time; `annal log PATH` shows when it changed",
            ),
            Self::Version(_) | Self::Previous | Self::Next => {
                Some("`annal log PATH` lists the versions that are kept")
            }
            _ => None,
        }
    }
}

pub fn local_time(db: &Database) -> ZonedDateTime {
    let now = Timestamp::from_nanosecond(db.env().wall().into()).unwrap_or_default();
    now.to_zoned_datetime(jiff::tz::TimeZone::system())
}

/// No text gives no steps, which means the folder of versions.
pub fn parse_steps(text: &[u8], now: &ZonedDateTime) -> Option<Vec<Step>> {
    let text = std::str::from_utf8(text).ok()?;
    let steps: Vec<Step> = text
        .split(',')
        .filter(|_| !text.is_empty())
        .take(MAX_STEPS + 1)
        .map(|word| parse_step(word, now))
        .collect();
    (steps.len() <= MAX_STEPS).then_some(steps)
}

fn parse_step(word: &str, now: &ZonedDateTime) -> Step {
    let lower = plain_words(word);
    let number = |digits: &str| {
        digits
            .parse()
            .ok()
            .filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))
    };
    match lower.as_str() {
        "latest" => Step::Latest,
        "prev" => Step::Previous,
        "next" => Step::Next,
        "all" => Step::All,
        "stat" => Step::Stat,
        text => (text.strip_prefix('v').and_then(number).map(Step::Version))
            .or_else(|| match text.strip_prefix('=')?.split_once('.') {
                Some((seq, branch)) => Some(Step::Seq(
                    Seq(number(seq)?),
                    Some(BranchId(number(branch)?.try_into().ok()?)),
                )),
                None => Some(Step::Seq(Seq(number(&text[1..])?), None)),
            })
            .or_else(|| parse_time(text, now).map(Step::At))
            .unwrap_or_else(|| Step::Name(word.to_owned())),
    }
}

/// The last such day before today. It is only for a name that no snapshot or branch has, since those
/// have always been free to be called `monday`.
pub fn parse_weekday(name: &str, now: &ZonedDateTime) -> Option<Date> {
    let name = plain_words(name);
    let days = now.date().series(Span::new().days(-1)).skip(1);
    days.take(7).find(|day| {
        ["%A", "%a"]
            .iter()
            .any(|form| day.strftime(form).to_string().eq_ignore_ascii_case(&name))
    })
}

/// The start of a day, where a step would give its end.
pub fn parse_dawn(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let date = parse_date(&plain_words(text), now.date())?;
    Some(
        DateTime::from(date)
            .to_zoned_datetime(now.time_zone().clone())
            .ok()?
            .timestamp(),
    )
}

/// A time as it is written after the marker, for where there is no volume yet.
pub fn parse_instant(text: &str) -> Option<annal_env::WallNanos> {
    let now = Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::system());
    parse_time(&plain_words(text), &now)?
        .as_nanosecond()
        .try_into()
        .ok()
}

fn parse_time(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let local = |time: DateTime| {
        Some(
            time.to_zoned_datetime(now.time_zone().clone())
                .ok()?
                .timestamp(),
        )
    };
    if text == "now" {
        return Some(now.timestamp());
    }
    if let Some(date) = parse_date(text, now.date()) {
        return local(date.tomorrow().ok()?.into())?
            .checked_sub(jiff::SignedDuration::from_nanos(1))
            .ok();
    }
    if let Some(time) = parse_clock(text) {
        let date = if time <= now.time() {
            now.date()
        } else {
            now.date().yesterday().ok()?
        };
        return local(date.to_datetime(time));
    }
    let dated = |(at, _)| {
        Some(parse_date(&text[..at], now.date())?.to_datetime(parse_clock(&text[at + 1..])?))
    };
    if let Some(time) = text.match_indices([' ', 't', '_']).find_map(dated) {
        return local(time);
    }
    if !text.starts_with(|first: char| first.is_ascii_digit()) {
        return None;
    }
    // `date` and git put a space before the offset.
    let instant = text
        .replace(" +", "+")
        .replace(" -", "-")
        .replace(" utc", "z")
        .parse::<Timestamp>()
        .ok();
    let ago = || {
        text.trim_end_matches(" ago")
            .parse::<Span>()
            .ok()
            .filter(|_| !text.contains(':'))
    };
    instant.or_else(|| Some(now.checked_sub(ago()?).ok()?.timestamp()))
}

fn parse_clock(text: &str) -> Option<Time> {
    let padded = if text.find(':') == Some(1) {
        &format!("0{text}")
    } else {
        text
    };
    let plain = padded.find(':') == Some(2)
        && padded
            .bytes()
            .all(|byte| byte.is_ascii_digit() || b":.".contains(&byte));
    let twelve_hour = || {
        ["%I:%M%p", "%I%p"]
            .iter()
            .find_map(|form| Time::strptime(form, text.replace(' ', "")).ok())
    };
    if plain {
        padded.parse().ok()
    } else {
        twelve_hour()
    }
}

/// Forms in which the day and the month could be swapped are not accepted.
fn parse_date(text: &str, today: Date) -> Option<Date> {
    match text {
        "today" => return Some(today),
        "yesterday" => return today.yesterday().ok(),
        _ => {}
    }
    let runs = text.as_bytes().chunk_by(|a, b| {
        a.is_ascii_digit() == b.is_ascii_digit()
            && a.is_ascii_alphabetic() == b.is_ascii_alphabetic()
    });
    let words: Vec<&str> = runs
        .filter(|run| !matches!(run, [b' ' | b'-']))
        .map(std::str::from_utf8)
        .collect::<std::result::Result<_, _>>()
        .ok()?;
    let month = |word: &str| {
        Some(
            MONTHS
                .iter()
                .position(|month| word.len() >= 3 && month.starts_with(word))? as i8
                + 1,
        )
    };
    let year = |word: &str| word.parse::<i16>().ok().filter(|_| word.len() == 4);
    let day_and_month = |a: &str, b: &str| {
        a.parse::<i8>()
            .ok()
            .zip(month(b))
            .or_else(|| b.parse().ok().zip(month(a)))
    };
    match words[..] {
        [a, b] => {
            let (day, month) = day_and_month(a, b)?;
            // 29 February can be eight years back.
            (0..=8)
                .filter_map(|back| Date::new(today.year() - back, month, day).ok())
                .find(|date| *date <= today)
        }
        [a, b, c] if a.len() == 4 && year(a).is_some() => {
            Date::new(year(a)?, b.parse().ok().or(month(b))?, c.parse().ok()?).ok()
        }
        [a, b, c] => {
            day_and_month(a, b).and_then(|(day, month)| Date::new(year(c)?, month, day).ok())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(text: &str) -> Step {
        let zone = jiff::tz::TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        parse_step(
            text,
            &"2026-07-10T10:00:00Z"
                .parse::<Timestamp>()
                .unwrap()
                .to_zoned_datetime(zone),
        )
    }

    #[test]
    fn times_as_people_type_them() {
        let end_of_ninth = "2026-07-09T21:59:59.999999999Z";
        let afternoon = "2026-07-09T12:30:00Z";
        for (text, expected) in [
            ("2026-07-09", end_of_ninth),
            ("2026-7-9", end_of_ninth),
            ("9jul", end_of_ninth),
            ("Jul 9", end_of_ninth),
            ("9\u{a0}July\u{a0}2026", end_of_ninth),
            ("09-JUL-2026", end_of_ninth),
            (" yesterday", end_of_ninth),
            ("9July2025", "2025-07-09T21:59:59.999999999Z"),
            ("11jul", "2025-07-11T21:59:59.999999999Z"),
            ("10jul", "2026-07-10T21:59:59.999999999Z"),
            ("29feb", "2024-02-29T22:59:59.999999999Z"),
            ("2026-03-29", "2026-03-29T21:59:59.999999999Z"),
            ("2026-07-09T14:30", afternoon),
            ("yesterday 14:30", afternoon),
            ("9jul 2:30 PM", afternoon),
            ("14:30", afternoon),
            ("2026-07-09 14:30:00 +0200", afternoon),
            ("2026-07-09T12:30Z", afternoon),
            ("2026-07-09 12:30:00 UTC", afternoon),
            ("9:15", "2026-07-10T07:15:00Z"),
            ("2026-07-09 14:30:05.25+02:00", "2026-07-09T12:30:05.25Z"),
            ("90s", "2026-07-10T09:58:30Z"),
            ("10m", "2026-07-10T09:50:00Z"),
            ("1h30m", "2026-07-10T08:30:00Z"),
            ("2 hours ago", "2026-07-10T08:00:00Z"),
            ("3d", "2026-07-07T10:00:00Z"),
            ("1w", "2026-07-03T10:00:00Z"),
        ] {
            assert_eq!(step(text), Step::At(expected.parse().unwrap()), "{text}");
        }
    }

    #[test]
    fn anything_else_is_a_name() {
        for text in [
            "release-1",
            "v1.2",
            "v+1",
            "v",
            "2026",
            "31feb",
            "09-07-2026",
            "25:00",
            "s1x",
            "may",
            "é9",
            "9999999999w",
        ] {
            assert_eq!(step(text), Step::Name(text.into()));
        }
        assert_eq!(
            [step("v07"), step("=12")],
            [Step::Version(7), Step::Seq(Seq(12), None)]
        );
    }
}
