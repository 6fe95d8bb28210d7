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
