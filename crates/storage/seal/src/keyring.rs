//! A volume's keys, one for each generation.

use std::fmt;

use annal_env::Env;
use annal_env::sync::RwLock;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::locked::{self, Locked, wiping_stack};
use crate::{Error, HEADER_BYTES, Header, Kind, Result, Segment};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeId(pub [u8; 16]);

impl fmt::Display for VolumeId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// How much stack BLAKE3 uses for one chunk of input, and for more.
const SHORT_HASH_STACK_BYTES: usize = 3 << 10;
const LONG_HASH_STACK_BYTES: usize = 16 << 10;

/// 256 secret bits, kept out of swap and wiped when dropped.
#[derive(Clone)]
pub struct Secret(Locked);

impl Secret {
    pub fn random(env: &Env) -> Self {
        Self::made_by(|| env.random())
    }

    pub(crate) fn made_by(make: impl FnOnce() -> [u8; 32]) -> Self {
        wiping_stack::<{ 8 << 10 }, _>(|| Self(Locked::from(&make()[..])))
    }

    pub(crate) fn bytes(&self) -> &[u8; 32] {
        self.0.first_chunk().expect("it has 32 bytes")
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }

    /// A name for `bytes` that only a holder of this secret can compute.
    pub fn hash(&self, bytes: &[u8]) -> [u8; 32] {
        let hash = || blake3::keyed_hash(self.bytes(), bytes).into();
        if bytes.len() <= blake3::CHUNK_LEN {
            wiping_stack::<SHORT_HASH_STACK_BYTES, _>(hash)
        } else {
            wiping_stack::<LONG_HASH_STACK_BYTES, _>(hash)
        }
    }

    /// Whether `hash` is that of `bytes`, in a time that does not depend on where they differ.
    pub fn verifies(&self, bytes: &[u8], hash: &[u8; 32]) -> bool {
        blake3::Hash::from(self.hash(bytes)) == *hash
    }

    /// A key for one purpose, from 256 secret bits that also have others.
    pub fn derived_from(material: &[u8; 32], purpose: &str) -> Self {
        Self::made_by(|| blake3::derive_key(purpose, material))
    }

    pub(crate) fn derive(&self, purpose: &str) -> Self {
        Self::derived_from(self.bytes(), purpose)
    }

    /// The key of the segment that has this header.
    pub fn segment(&self, header: Header) -> Segment {
        Segment::new(self, header)
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, to: S) -> std::result::Result<S::Ok, S::Error> {
        self.bytes().serialize(to)
    }
}

impl<'a> Deserialize<'a> for Secret {
    fn deserialize<D: Deserializer<'a>>(from: D) -> std::result::Result<Self, D::Error> {
        let bytes = from.deserialize_tuple(32, locked::Bytes)?;
        if bytes.len() == 32 {
            Ok(Self(bytes))
        } else {
            Err(serde::de::Error::invalid_length(bytes.len(), &"32"))
        }
    }
}

pub struct Keyring {
    volume: VolumeId,
    env: Env,
    /// Oldest first, and never empty.
    generations: RwLock<Vec<Secret>>,
}

impl Keyring {
    pub fn env(&self) -> &Env {
        &self.env
    }

    pub fn new(volume: VolumeId, generations: Vec<Secret>, env: Env) -> Self {
        assert!(!generations.is_empty());
        Self {
            volume,
            env,
            generations: RwLock::new(generations),
        }
    }

    pub fn volume(&self) -> VolumeId {
        self.volume
    }

    /// Takes on a longer list of generations. New segments use its last. Returns false if it is not
    /// this one's sequel.
    pub fn extend(&self, generations: &[Secret]) -> bool {
        let mut known = self.generations.write();
        let (same, new) = generations.split_at(known.len().min(generations.len()));
        let is_sequel = same
            .iter()
            .map(Secret::bytes)
            .eq(known.iter().map(Secret::bytes));
        known.extend(new.iter().filter(|_| is_sequel).cloned());
        is_sequel
    }

    /// A key for naming things. It stays the same through all generations, so that equal things
    /// keep equal names.
    pub fn naming_key(&self, purpose: &str) -> Secret {
        self.generations.read()[0].derive(purpose)
    }

    pub fn is_newest(&self, header: Header) -> bool {
        header.generation() as usize + 1 == self.generations.read().len()
    }

    /// Starts a segment under a key that has never been used.
    pub fn begin(&self, kind: Kind) -> Segment {
        let generations = self.generations.read();
        let newest = generations.len() - 1;
        generations[newest].segment(self.fresh_header(kind, newest as u32))
    }

    pub fn fresh_header(&self, kind: Kind, generation: u32) -> Header {
        Header::new(kind, self.volume, generation, self.env.random())
    }

    /// The key of an existing segment, for opening only.
    pub fn reopen(&self, header: Header) -> Result<Segment> {
        if header.volume() != self.volume {
            return Err(Error::Forged);
        }
        let generations = self.generations.read();
        let key = generations
            .get(header.generation() as usize)
            .ok_or(Error::Generation(header.generation()))?;
        Ok(key.segment(header))
    }

    /// Makes a segment of one frame.
    pub fn seal_whole(&self, kind: Kind, plain: &[u8]) -> Vec<u8> {
        let segment = self.begin(kind);
        let mut bytes = segment.header().as_bytes().to_vec();
        segment.seal(plain, &mut bytes);
        bytes
    }

    pub fn open_whole(&self, kind: Kind, bytes: &[u8]) -> Result<Vec<u8>> {
        self.reopen(Header::parse(bytes, kind)?)?
            .open(HEADER_BYTES as u64, &bytes[HEADER_BYTES..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keyring(volume: u8, key: u8) -> Keyring {
        Keyring::new(
            VolumeId([volume; 16]),
            vec![Secret::made_by(|| [key; 32])],
            Env::system(),
        )
    }

    #[test]
    fn every_flipped_bit_is_refused() {
        let keys = keyring(1, 1);
        let sealed = keys.seal_whole(Kind::Fence, b"words");
        assert_eq!(keys.open_whole(Kind::Fence, &sealed).unwrap(), b"words");
        for bit in 0..sealed.len() * 8 {
            let mut damaged = sealed.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(keys.open_whole(Kind::Fence, &damaged).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn a_frame_is_bound_to_its_volume_kind_segment_and_offset() {
        let keys = keyring(1, 1);
        let sealed = keys.seal_whole(Kind::Run, b"words");
        let header = Header::parse(&sealed, Kind::Run).unwrap();
        let frame = &sealed[HEADER_BYTES..];
        assert!(keyring(2, 1).open_whole(Kind::Run, &sealed).is_err());
        assert!(keys.open_whole(Kind::Pack, &sealed).is_err());
        assert!(
            keys.begin(Kind::Run)
                .open(HEADER_BYTES as u64, frame)
                .is_err()
        );
        assert!(
            keys.reopen(header)
                .unwrap()
                .open(HEADER_BYTES as u64 + 1, frame)
                .is_err()
        );
    }

    #[test]
    fn an_old_key_does_not_open_a_new_generation() {
        let old = keyring(1, 1);
        let new = keyring(1, 1);
        new.extend(&[Secret::made_by(|| [1; 32]), Secret::made_by(|| [2; 32])]);
        assert_eq!(
            old.open_whole(Kind::Run, &new.seal_whole(Kind::Run, b"new")),
            Err(Error::Generation(1))
        );
        assert_eq!(
            new.open_whole(Kind::Run, &old.seal_whole(Kind::Run, b"old"))
                .unwrap(),
            b"old"
        );
    }
}
