//! How an object is cut into shards, any `need` of which rebuild it.
//!
//! The first `need` shards are the object itself, in consecutive pieces, so a healthy read is one
//! ranged read that decodes nothing. Checksums sit in a table ahead of the data, and are read only
//! to find which shard is wrong.

use std::ops::Range;
use std::sync::LazyLock;

use annal_seal::{HEADER_BYTES, Header, Kind, VolumeId};
use bytes::Bytes;
use quick_cache::sync::Cache;
use reed_solomon_simd::engine::tables::get_exp_log;
use reed_solomon_simd::engine::utils::xor;
use reed_solomon_simd::engine::{DefaultEngine, Engine};
use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};
use serde::{Deserialize, Serialize};

use crate::{Error, ObjectId, Result};

/// The unit of checksums and of repair.
pub(crate) const BLOCK_BYTES: usize = 64 << 10;
/// The code works on columns of this width, so any range that is aligned to it can be decoded
/// alone.
pub(crate) const COLUMN_BYTES: usize = 64;
pub(crate) type Column = [u8; COLUMN_BYTES];
const TABLE_OFFSET: usize = HEADER_BYTES + 8;

pub(crate) const MAX_STORES: usize = 32;

pub(crate) fn check_shape(stores: usize, need: usize) -> Result<()> {
    let cause = if stores == 0 {
        "a volume cannot do without its last store".into()
    } else if stores > MAX_STORES {
        format!("a volume has at most {MAX_STORES} stores")
    } else if need == 0 || need > stores {
        format!(
            "the volume would have {stores} store(s), not counting copies, so it cannot need {need}"
        )
    } else {
        return Ok(());
    };
    Err(Error::Invalid(cause))
}

/// Where an object is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "(ObjectId, u32, u8, Vec<u16>)")]
pub struct Spread {
    pub id: ObjectId,
    pub bytes: u32,
    pub(crate) need: u8,
    /// Shard `i` belongs in the store that has the number `holders[i]`.
    pub(crate) holders: Vec<u16>,
}

impl TryFrom<(ObjectId, u32, u8, Vec<u16>)> for Spread {
    type Error = Error;

    fn try_from((id, bytes, need, holders): (ObjectId, u32, u8, Vec<u16>)) -> Result<Self> {
        check_shape(holders.len(), need.into())?;
        if !(1..=annal_store::MAX_OBJECT_BYTES).contains(&bytes.into()) {
            return Err(Error::Damaged("an impossible length".into()));
        }
        Ok(Self {
            id,
            bytes,
            need,
            holders,
        })
    }
}

impl Spread {
    /// The length of each shard's data.
    pub(crate) fn shard_bytes(&self) -> usize {
        match self.need {
            0 | 1 => self.bytes as usize,
            need => (self.bytes as usize)
                .div_ceil(need.into())
                .next_multiple_of(COLUMN_BYTES),
        }
    }

    pub(crate) fn blocks(&self) -> usize {
        self.shard_bytes().div_ceil(BLOCK_BYTES)
    }

    pub(crate) fn block_range(&self, block: usize) -> Range<usize> {
        block * BLOCK_BYTES..((block + 1) * BLOCK_BYTES).min(self.shard_bytes())
    }

    pub(crate) fn checksum_offset(&self, block: usize) -> usize {
        TABLE_OFFSET + 4 * block
    }

    pub(crate) fn data_offset(&self) -> usize {
        self.checksum_offset(self.blocks())
    }

    /// The space that it takes in all stores together.
    pub fn stored_bytes(&self) -> u64 {
        self.stored_shard_bytes() * self.holders.len() as u64
    }

    pub(crate) fn stored_shard_bytes(&self) -> u64 {
        (self.data_offset() + self.shard_bytes()) as u64
    }

    pub(crate) fn has_spare(&self) -> bool {
        self.holders.len() > self.need.into()
    }

    /// The same object as a copy holds it.
    pub(crate) fn whole_in(&self, holder: u16) -> Self {
        Self {
            need: 1,
            holders: vec![holder],
            ..*self
        }
    }

    /// Covers the block's place too, so a block that was written to the wrong one fails.
    pub(crate) fn checksum(&self, index: usize, block: usize, data: &[u8]) -> [u8; 4] {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&self.id.random);
        hasher.update(&[index as u8]);
        hasher.update(&(block as u32).to_le_bytes());
        hasher.update(data);
        hasher.finalize().to_le_bytes()
    }

    /// What a shard starts with, up to its checksums.
    pub(crate) fn preamble(&self, volume: VolumeId, index: usize) -> Vec<u8> {
        let mut salt = [0; 24];
        salt[..8].copy_from_slice(&self.id.random);
        let shape = [self.need, self.holders.len() as u8, index as u8, 0];
        [
            Header::new(Kind::Shard, volume, 0, salt).as_bytes(),
            &self.bytes.to_le_bytes(),
            &shape,
        ]
        .concat()
    }

    /// All that a shard holds before its data.
    pub(crate) fn front(&self, volume: VolumeId, index: usize, data: &[u8]) -> Vec<u8> {
        let mut front = self.preamble(volume, index);
        front.extend(
            data.chunks(BLOCK_BYTES)
                .enumerate()
                .flat_map(|(block, data)| self.checksum(index, block, data)),
        );
        front
    }

    /// The data of every shard.
    pub(crate) fn encode(&self, object: &Bytes) -> Vec<Bytes> {
        let need = usize::from(self.need);
        let size = self.shard_bytes();
        if need == 1 {
            return vec![object.clone(); self.holders.len()];
        }
        let piece = |index: usize| {
            let piece = object
                .slice((index * size).min(object.len())..((index + 1) * size).min(object.len()));
            if piece.len() == size {
                piece
            } else {
                [&piece[..], &vec![0; size - piece.len()]].concat().into()
            }
        };
        let mut shards: Vec<Bytes> = (0..need).map(piece).collect();
        let spare = self.holders.len() - need;
        if spare == 0 {
            return shards;
        }
        let mut parity: Vec<Vec<u8>> = (0..spare).map(|_| Vec::with_capacity(size)).collect();
        let mut encode = || {
            // A block at a time, so that the work stays in the processor's cache.
            let mut encoder = ReedSolomonEncoder::new(need, spare, BLOCK_BYTES)?;
            for range in (0..self.blocks()).map(|block| self.block_range(block)) {
                encoder.reset(need, spare, range.len())?;
                for shard in shards.iter() {
                    encoder.add_original_shard(&shard[range.clone()])?;
                }
                for (shard, part) in parity.iter_mut().zip(encoder.encode()?.recovery_iter()) {
                    shard.extend(part);
                }
            }
            Ok::<_, reed_solomon_simd::Error>(())
        };
        encode().expect("the shards have a legal count and size");
        shards.extend(parity.into_iter().map(Bytes::from));
        shards
    }

    /// Rebuilds a range of data shard `wanted`. `parts` is the same range of each of the shards
    /// `from`, and is used up.
    pub(crate) fn decode<'a>(
        &self,
        wanted: usize,
        from: &[usize],
        parts: &'a mut [Column],
    ) -> &'a mut [u8] {
        static ENGINE: LazyLock<DefaultEngine> = LazyLock::new(DefaultEngine::new);
        static FACTORS: LazyLock<Cache<Vec<usize>, Vec<u16>>> = LazyLock::new(|| Cache::new(1024));
        let (sum, others) = parts.split_at_mut(parts.len() / from.len());
        if self.need > 1 {
            let key = [&[self.holders.len(), wanted], from].concat();
            let factors = FACTORS
                .get_or_insert_with(&key, || self.factors(wanted, from))
                .expect("the shards have a legal count");
            ENGINE.mul(sum, factors[0]);
            for (part, factor) in others.chunks_mut(sum.len()).zip(&factors[1..]) {
                ENGINE.mul(part, *factor);
                xor(sum, part);
            }
        }
        sum.as_flattened_mut()
    }

    /// A lost shard is a sum of multiples of the others. The library's decoder has a large cost for
    /// each call, so it is asked once, for the logarithms of the multiples: element `i` of the
    /// input is 1 in shard `from[i]` alone.
    fn factors(
        &self,
        wanted: usize,
        from: &[usize],
    ) -> std::result::Result<Vec<u16>, reed_solomon_simd::Error> {
        let need = usize::from(self.need);
        let field = get_exp_log();
        let high = COLUMN_BYTES / 2;
        let mut decoder = ReedSolomonDecoder::new(need, self.holders.len() - need, COLUMN_BYTES)?;
        for (element, index) in from.iter().enumerate() {
            let mut unit = [0; COLUMN_BYTES];
            [unit[element], unit[high + element]] = field.exp[0].to_le_bytes();
            match index.checked_sub(need) {
                None => decoder.add_original_shard(*index, unit)?,
                Some(parity) => decoder.add_recovery_shard(parity, unit)?,
            }
        }
        let decoded = decoder.decode()?;
        let sum = decoded
            .restored_original(wanted)
            .expect("it was not among the others");
        Ok((0..from.len())
            .map(|element| {
                field.log[usize::from(u16::from_le_bytes([sum[element], sum[high + element]]))]
            })
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Shelf;

    #[test]
    fn any_shards_that_are_enough_rebuild_any_other() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let count = random.usize(2..=32);
            let need = random.usize(1..count);
            let object = Bytes::from_iter((0..random.usize(1..9000)).map(|_| random.u8(..)));
            let id = ObjectId {
                shelf: Shelf::Pack,
                epoch: 1,
                random: [0; 8],
            };
            let spread = Spread {
                id,
                bytes: object.len() as u32,
                need: need as u8,
                holders: (0..count as u16).collect(),
            };
            let shards = spread.encode(&object);
            let wanted = random.usize(..need);
            let from = random.choose_multiple((0..count).filter(|index| *index != wanted), need);
            let padded = |index: &usize| {
                [
                    &shards[*index][..],
                    &vec![0; shards[0].len().next_multiple_of(COLUMN_BYTES) - shards[0].len()],
                ]
                .concat()
            };
            let mut parts: Vec<u8> = from.iter().flat_map(padded).collect();
            assert!(
                spread
                    .decode(wanted, &from, parts.as_chunks_mut().0)
                    .starts_with(&shards[wanted]),
                "{need} of {count}"
            );
        }
    }
}
