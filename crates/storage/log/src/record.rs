//! One record of the journal: a segment of two frames, a head of fixed size and a body.
//!
//! Each record has its own key, so it can be copied between objects and stores as it is, and no
//! restart or retry can repeat a nonce.

use annal_seal::{HEADER_BYTES, Header, Keyring, Kind, TAG_BYTES};

use crate::{Error, Result};

pub(crate) type Hash = [u8; 32];

/// An object that has grown past this is not appended to, so that it can be read in one piece.
pub(crate) const OBJECT_BYTES: u64 = 16 << 20;
const HEAD_BYTES: usize = 4 + 6 * 8 + 32 + 4 + 32;
const BODY_OFFSET: usize = HEADER_BYTES + HEAD_BYTES + TAG_BYTES;

/// What a record says about its place in the journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Head {
    pub epoch: u32,
    pub writer: u64,
    /// Counts from 1, through all epochs.
    pub number: u64,
    /// The newest record that holds a checkpoint, which may be this one.
    pub checkpoint: u64,
    /// The first record whose changes that checkpoint lacks. None before it is needed.
    pub base: u64,
    /// The number of the label that was current.
    pub label: u64,
    /// The newest record that changed the volume or its label. Those after it can be lost without
    /// harm.
    pub changed: u64,
    pub previous: Hash,
}

pub(crate) struct Record {
    pub head: Head,
    /// Covers the head, and through it the sealed body and all earlier records.
    pub hash: Hash,
    /// The record as stored. Empty if only its head is whole.
    pub bytes: Vec<u8>,
}

impl Record {
    pub fn seal(keys: &Keyring, head: Head, body: &[u8]) -> Self {
        let segment = keys.begin(Kind::Record);
        let mut bytes = Vec::with_capacity(BODY_OFFSET + body.len() + TAG_BYTES);
        bytes.resize(BODY_OFFSET, 0);
        segment.seal(body, &mut bytes);
        let sealed_body = &bytes[BODY_OFFSET..];
        let mut plain = head.epoch.to_le_bytes().to_vec();
        for field in [
            head.writer,
            head.number,
            head.checkpoint,
            head.base,
            head.label,
            head.changed,
        ] {
            plain.extend(field.to_le_bytes());
        }
        plain.extend(head.previous);
        plain.extend(
            u32::try_from(sealed_body.len())
                .expect("a record is under 4 GiB")
                .to_le_bytes(),
        );
        plain.extend(blake3::hash(sealed_body).as_bytes());
        let mut front = segment.header().as_bytes().to_vec();
        segment.seal(&plain, &mut front);
        bytes[..BODY_OFFSET].copy_from_slice(&front);
        Self {
            head,
            hash: blake3::hash(&plain).into(),
            bytes,
        }
    }

    /// Every record in a journal object whose head is whole. Damage in one does not hide those
    /// after it.
    pub fn scan<'a>(keys: &'a Keyring, mut object: &'a [u8]) -> impl Iterator<Item = Self> + 'a {
        std::iter::from_fn(move || {
            loop {
                object = &object[memchr::memmem::find(object, &Header::prefix(Kind::Record))?..];
                let record = Self::parse(keys, object);
                object = &object[record
                    .as_ref()
                    .map_or(0, |record| record.bytes.len())
                    .max(1)..];
                if record.is_some() {
                    return record;
                }
            }
        })
    }

    fn parse(keys: &Keyring, bytes: &[u8]) -> Option<Self> {
        let segment = keys.reopen(Header::parse(bytes, Kind::Record).ok()?).ok()?;
        let plain = segment
            .open(HEADER_BYTES as u64, bytes.get(HEADER_BYTES..BODY_OFFSET)?)
            .ok()?;
        let mut rest = &plain[..];
        let epoch = u32::from_le_bytes(take(&mut rest));
        let [writer, number, checkpoint, base, label, changed] =
            std::array::from_fn(|_| u64::from_le_bytes(take(&mut rest)));
        let head = Head {
            epoch,
            writer,
            number,
            checkpoint,
            base,
            label,
            changed,
            previous: take(&mut rest),
        };
        let body_bytes = u32::from_le_bytes(take(&mut rest));
        let body_hash: Hash = take(&mut rest);
        let whole = bytes
            .get(..BODY_OFFSET + body_bytes as usize)
            .filter(|all| blake3::hash(&all[BODY_OFFSET..]) == body_hash);
        Some(Self {
            head,
            hash: blake3::hash(&plain).into(),
            bytes: whole.unwrap_or_default().to_vec(),
        })
    }

    pub fn is_whole(&self) -> bool {
        !self.bytes.is_empty()
    }

    pub fn body(&self, keys: &Keyring) -> Result<Vec<u8>> {
        let segment =
            Header::parse(&self.bytes, Kind::Record).and_then(|header| keys.reopen(header));
        let body = segment
            .and_then(|segment| segment.open(BODY_OFFSET as u64, &self.bytes[BODY_OFFSET..]));
        body.map_err(|_| Error::JournalGap(self.head.number))
    }
}

fn take<const N: usize>(rest: &mut &[u8]) -> [u8; N] {
    let (field, tail) = rest.split_first_chunk().expect("a head has a fixed size");
    *rest = tail;
    *field
}

/// The name of a journal object: the epoch that wrote it, and its first record.
pub(crate) fn object_name(epoch: u32, first: u64) -> String {
    format!("journal/{epoch:08x}-{first:016x}")
}

pub(crate) fn parse_object_name(name: &str) -> Option<(u32, u64)> {
    let (epoch, first) = name.strip_prefix("journal/")?.split_once('-')?;
    Some((
        u32::from_str_radix(epoch, 16).ok()?,
        u64::from_str_radix(first, 16).ok()?,
    ))
}
