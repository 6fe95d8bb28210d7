//! The encoding of every stored structure: postcard, with bytes after the last known field ignored.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    encode_onto(value, Vec::new())
}

pub fn encode_onto<T: Serialize + ?Sized>(value: &T, bytes: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("stored types have a known length")
}

/// For a value that may stay in memory for long, and so should take no more than its length.
pub fn encode_exactly<T: Serialize + ?Sized>(value: &T) -> Bytes {
    match postcard::to_slice(value, &mut [0; 256]) {
        Ok(short) => Bytes::copy_from_slice(short),
        Err(_) => encode(value).into_boxed_slice().into(),
    }
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|error| {
        let name = std::any::type_name::<T>()
            .rsplit("::")
            .next()
            .unwrap_or_default();
        Error::Damaged(format!("a stored {name} does not parse ({error})"))
    })
}

/// Tags from here up mark sections that a program which does not know them may skip.
const FIRST_IGNORABLE_TAG: u8 = 0x80;

/// Appends a tagged, length-prefixed section.
pub fn put_section(body: &mut Vec<u8>, tag: u8, bytes: &[u8]) {
    body.push(tag);
    body.extend(
        u32::try_from(bytes.len())
            .expect("a section is under 4 GiB")
            .to_le_bytes(),
    );
    body.extend_from_slice(bytes);
}

/// Splits a body into its sections. `visit` returns whether it knows the tag.
pub fn for_each_section(
    mut body: &[u8],
    mut visit: impl FnMut(u8, &[u8]) -> Result<bool>,
) -> Result<()> {
    while let Some((&tag, rest)) = body.split_first() {
        let section = rest
            .split_first_chunk()
            .and_then(|(size, rest)| rest.split_at_checked(u32::from_le_bytes(*size) as usize));
        let (bytes, rest) =
            section.ok_or_else(|| Error::Damaged("a section of a record is cut short".into()))?;
        if !visit(tag, bytes)? && tag < FIRST_IGNORABLE_TAG {
            return Err(Error::Unsupported(format!("record section {tag}")));
        }
        body = rest;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_sections_are_skipped_or_refused_by_their_tag() {
        let mut body = Vec::new();
        put_section(&mut body, 0x90, b"optional");
        assert_eq!(for_each_section(&body, |_, _| Ok(false)), Ok(()));
        put_section(&mut body, 0x10, b"vital");
        assert_eq!(
            for_each_section(&body, |_, _| Ok(false)),
            Err(Error::Unsupported("record section 16".into()))
        );
        assert!(matches!(
            for_each_section(&body[..body.len() - 1], |_, _| Ok(true)),
            Err(Error::Damaged(_))
        ));
    }
}
