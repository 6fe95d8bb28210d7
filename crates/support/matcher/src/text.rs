//! Bytes as characters. A byte that is no part of valid UTF-8 is a character of its own.

use regex_syntax::hir::Look;

/// A code point, or [`INVALID`] plus a byte.
pub(crate) type Symbol = u32;
pub(crate) const INVALID: Symbol = char::MAX as Symbol + 1;

/// The first character of some text, and its length.
#[inline]
pub(crate) fn first(text: &[u8]) -> Option<(Symbol, usize)> {
    let byte = *text.first()?;
    Some(if byte.is_ascii() {
        (byte.into(), 1)
    } else {
        first_beyond_ascii(text)
    })
}

fn first_beyond_ascii(text: &[u8]) -> (Symbol, usize) {
    let bytes = text[0].leading_ones() as usize;
    let valid = text
        .get(..bytes)
        .and_then(|bytes| str::from_utf8(bytes).ok()?.chars().next());
    valid.map_or((INVALID + Symbol::from(text[0]), 1), |character| {
        (character.into(), bytes)
    })
}

pub(crate) fn last(text: &[u8]) -> Option<(Symbol, usize)> {
    let ending = |bytes| {
        first(&text[text.len().checked_sub(bytes)?..]).filter(|(_, length)| *length == bytes)
    };
    let single = ending(1)?;
    Some(if single.0 < INVALID {
        single
    } else {
        (2..=4).find_map(ending).unwrap_or(single)
    })
}

pub(crate) fn symbols(mut text: &[u8]) -> impl Iterator<Item = Symbol> {
    std::iter::from_fn(move || {
        first(text)
            .inspect(|(_, bytes)| text = &text[*bytes..])
            .map(|(symbol, _)| symbol)
    })
}

pub(crate) fn bytes_of(symbol: Symbol) -> Vec<u8> {
    char::from_u32(symbol).map_or(vec![symbol as u8], |character| {
        character.to_string().into_bytes()
    })
}

/// Whether an assertion holds at a place in a record.
pub(crate) fn holds(look: Look, record: &[u8], at: usize) -> bool {
    let (before, after) = record.split_at(at);
    let is_word = |found: Option<(Symbol, usize)>| {
        found
            .and_then(|(symbol, _)| char::from_u32(symbol))
            .is_some_and(|character| {
                character.is_ascii_alphanumeric() || regex_syntax::is_word_character(character)
            })
    };
    let left = || is_word(last(before));
    let right = || is_word(first(after));
    match look {
        Look::Start => before.is_empty(),
        Look::End => after.is_empty(),
        Look::StartLF | Look::StartCRLF => matches!(before, [] | [.., b'\n']),
        Look::EndLF | Look::EndCRLF => matches!(after, [] | [b'\n', ..] | [b'\r', b'\n', ..]),
        Look::WordAscii | Look::WordUnicode => left() != right(),
        Look::WordAsciiNegate | Look::WordUnicodeNegate => left() == right(),
        Look::WordStartAscii | Look::WordStartUnicode => !left() && right(),
        Look::WordEndAscii | Look::WordEndUnicode => left() && !right(),
        Look::WordStartHalfAscii | Look::WordStartHalfUnicode => !left(),
        Look::WordEndHalfAscii | Look::WordEndHalfUnicode => !right(),
    }
}

pub(crate) fn newlines(text: &[u8]) -> usize {
    memchr::memchr_iter(b'\n', text).count()
}
