//! What each fuzz target does with its input. Anything may fail, and nothing may panic or hang.
//!
//! The targets go through the real volume, server or gateway, since a value that parses may still
//! be one that the code behind the parser never expected. Calling each parser alone was rejected
//! for that reason. The tests of this crate run every target on seeded input.

pub mod gateways;
pub mod given;
pub mod stored;
pub mod wire;

/// Cuts an input into parts, each of which follows a byte with its length.
fn parts(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = input.split_first()?;
        let (part, rest) = rest.split_at(rest.len().min((*length).into()));
        input = rest;
        Some(part)
    })
}
