//! Lengths of time, as people type them.

use jiff::Span;
use jiff::civil::Date;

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
