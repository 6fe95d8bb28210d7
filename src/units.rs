//! Sizes and spans as people type and read them.

pub use annal_volume::parse_size;

pub fn parse_span(text: &str) -> Result<std::time::Duration, String> {
    annal_volume::parse_span(text)
        .filter(|span| !span.is_zero())
        .ok_or("write a span like 90s, 10m, 6h, 3d or 1w".into())
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// In bytes a second.
pub fn parse_rate(text: &str) -> Result<std::num::NonZeroU64, String> {
    let text = text.trim();
    let text = text.strip_suffix("/s").unwrap_or(text);
    // restic takes a bare number for KiB, and curl for bytes.
    if text.ends_with(|last: char| last.is_ascii_digit()) {
        return Err("give a unit, as in 500KB or 10Mbit".into());
    }
    let bytes = match ["bits", "bit", "bps"]
        .iter()
        .find_map(|unit| text.strip_suffix(unit))
    {
        Some(bits) => parse_size(&format!("{bits}B"))? / 8,
        None if text.ends_with('b') => {
            return Err("write B for bytes or bit for bits, as in 2MB or 10Mbit".into());
        }
        None => parse_size(text)?,
    };
    std::num::NonZeroU64::new(bytes)
        .filter(|bytes| bytes.get() >= 32_000)
        .ok_or("give at least 32KB".into())
}

/// A percentage, as a part of 1.
pub fn parse_share(text: &str) -> Result<f64, String> {
    let percent = text
        .trim()
        .strip_suffix('%')
        .map(|number| number.trim().replace(',', "."));
    match percent.and_then(|number| number.parse::<f64>().ok()) {
        Some(percent) if percent > 0.0 && percent <= 100.0 => Ok(percent / 100.0),
        _ => Err("give a percentage above 0% and up to 100%, such as 10%".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_read_as_people_write_them() {
        for text in ["2MB", " 2 MB/s", "16Mbit", "16 Mbit/s", "16Mbps", "2000kB"] {
            assert_eq!(parse_rate(text).map(u64::from), Ok(2_000_000), "{text}");
        }
        for text in ["500", "2Mb", "1KB", "0MB", "fast", ""] {
            assert!(parse_rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_share_is_a_percentage() {
        for text in ["12.5%", " 12,5 % "] {
            assert_eq!(parse_share(text), Ok(0.125), "{text}");
        }
        for text in ["10", "0.1", "0%", "101%", "nan%"] {
            assert!(parse_share(text).is_err(), "{text}");
        }
    }
}
