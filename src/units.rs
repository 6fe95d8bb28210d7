//! Sizes and spans as people type and read them.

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

pub fn parse_span(text: &str) -> Result<std::time::Duration, String> {
    annal_volume::parse_span(text)
        .filter(|span| !span.is_zero())
        .ok_or("write a span like 90s, 10m, 6h, 3d or 1w".into())
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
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
