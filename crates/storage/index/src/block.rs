//! Rows in a row: the encoding shared by the blocks of a run and the batches in the journal.

use annal_log::{Error, Result};
use bytes::Bytes;

/// Appends a row. `None` records that the key was deleted.
pub(crate) fn put_row(out: &mut Vec<u8>, key: &[u8], value: Option<&[u8]>) {
    put_number(out, key.len());
    put_number(out, value.map_or(0, |value| value.len() + 1));
    out.extend_from_slice(key);
    out.extend_from_slice(value.unwrap_or_default());
}

fn put_number(out: &mut Vec<u8>, mut number: usize) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline]
fn take_number(bytes: &mut &[u8]) -> Option<usize> {
    let mut number = 0;
    for place in 0..5 {
        let byte = *bytes.split_off_first()?;
        number |= usize::from(byte & 0x7f) << (7 * place);
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

/// Takes the first row off `bytes`.
#[inline]
pub(crate) fn take_row<'a>(bytes: &mut &'a [u8]) -> Result<(&'a [u8], Option<&'a [u8]>)> {
    take_whole_row(bytes).ok_or_else(|| Error::Damaged("a row is cut short".into()))
}

#[inline]
fn take_whole_row<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    let key_bytes = take_number(bytes)?;
    let value_bytes = take_number(bytes)?.checked_sub(1);
    let key = bytes.split_off(..key_bytes)?;
    match value_bytes {
        Some(value_bytes) => Some((key, Some(bytes.split_off(..value_bytes)?))),
        None => Some((key, None)),
    }
}

/// Sorted rows, ready for binary search.
pub(crate) struct Block {
    bytes: Bytes,
    starts: Vec<u32>,
}

impl Block {
    pub fn parse(bytes: Bytes) -> Result<Self> {
        let mut rest = &bytes[..];
        let mut starts = Vec::with_capacity(bytes.len() / 48);
        while !rest.is_empty() {
            starts.push((bytes.len() - rest.len()) as u32);
            take_row(&mut rest)?;
        }
        Ok(Self { bytes, starts })
    }

    pub fn weight(&self) -> usize {
        self.bytes.len() + 4 * self.starts.capacity() + 200
    }

    /// The position of the first row whose key is not less than `key`.
    pub fn seek(&self, key: &[u8]) -> usize {
        self.starts.partition_point(|start| self.at(*start).0 < key)
    }

    pub fn row(&self, position: usize) -> Option<(&[u8], Option<&[u8]>)> {
        self.starts.get(position).map(|start| self.at(*start))
    }

    /// A part of this block, without a copy.
    pub fn share(&self, part: &[u8]) -> Bytes {
        self.bytes.slice_ref(part)
    }

    #[inline]
    fn at(&self, start: u32) -> (&[u8], Option<&[u8]>) {
        take_whole_row(&mut &self.bytes[start as usize..]).expect("it was parsed")
    }
}
