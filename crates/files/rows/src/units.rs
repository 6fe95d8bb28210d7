//! Sizes and lengths of time, as people type them.

use annal_env::WallNanos;
use jiff::Span;
use jiff::civil::Date;

pub const SECOND: WallNanos = 1_000_000_000;
pub const DAY: WallNanos = 86_400 * SECOND;
/// For how long nothing is lost without a passphrase.
pub const WEEK: WallNanos = 7 * DAY;

/// A length of time, like `90s`, `1h30m` or `2 weeks`. A month or a year is taken at its longest.
pub fn parse_span(text: &str) -> Option<std::time::Duration> {
    let text = plain_words(text);
    let span = text
        .parse::<Span>()
        .ok()
        .filter(|span| !span.is_negative() && !text.contains(':'))?;
    span.to_duration(Date::new(2000, 1, 1).ok()?)
        .ok()?
        .try_into()
        .ok()
}

/// Other spaces come from dates that were copied out of a page.
pub fn plain_words(word: &str) -> String {
    word.trim().to_lowercase().replace(char::is_whitespace, " ")
}

/// `32MiB`, `32M` and `32 m` are binary, as in `dd`; `32MB` is decimal.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let parse = || {
        let text = text.trim().to_lowercase();
        let (number, unit) = text.split_at(
            text.find(|character: char| !character.is_ascii_digit() && character != '.')
                .unwrap_or(text.len()),
        );
        let mut unit = unit.trim_start().chars();
        let (power, rest) = match unit.clone().next().and_then(|first| "kmgtp".find(first)) {
            Some(position) => (position as i32 + 1, unit.next().map(|_| unit.as_str())?),
            None => (0, unit.as_str()),
        };
        let base: f64 = match rest {
            "b" => 1000.0,
            "" => 1024.0,
            "ib" | "i" if power > 0 => 1024.0,
            _ => return None,
        };
        let bytes = number.parse::<f64>().ok()? * base.powi(power);
        (bytes < 2f64.powi(63) && (power > 0 || bytes.fract() == 0.0))
            .then_some(bytes.round() as u64)
    };
    parse().ok_or("write a size like 512MiB, 1.5G or 2TB".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_as_people_type_them() {
        for (text, bytes) in [
            ("32MiB", 32 << 20),
            (" 32\u{a0}m", 32 << 20),
            ("1.5G", 3 << 29),
            ("2TB", 2_000_000_000_000),
            ("7", 7),
            ("7 B", 7),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in [
            "", "MiB", "-1G", "1,5G", "1.5", "1x", "9999999P", "1e3", "5iB",
        ] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
