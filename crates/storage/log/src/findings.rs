//! What reading the shards of an object finds.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::shard::{COLUMN_BYTES, Column};
use crate::{Spread, VolumeId};

/// Something that a store should hold and does not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub location: String,
    pub object: String,
    pub problem: String,
}

/// What reading every shard of an object found.
pub struct Inspection {
    /// The object, if it could be rebuilt whole. Set it if there is an authentic copy elsewhere.
    pub object: Option<Bytes>,
    /// Whether a store that should have a shard could not be asked, so that more might be rebuilt
    /// later.
    pub is_partial: bool,
    pub(crate) spread: Spread,
    pub(crate) shards: Vec<std::result::Result<Vec<u8>, String>>,
}

impl Spread {
    /// The data of a block, if it matches its checksum.
    pub(crate) fn sound_block<'a>(
        &self,
        index: usize,
        shard: &'a [u8],
        block: usize,
    ) -> Option<&'a [u8]> {
        let data = shard
            .get(self.data_offset()..)?
            .get(self.block_range(block))?;
        shard[self.checksum_offset(block)..]
            .starts_with(&self.checksum(index, block, data))
            .then_some(data)
    }

    pub(crate) fn is_sound(&self, volume: VolumeId, index: usize, shard: &[u8]) -> bool {
        shard.len() as u64 == self.stored_shard_bytes()
            && shard.starts_with(&self.preamble(volume, index))
            && (0..self.blocks()).all(|block| self.sound_block(index, shard, block).is_some())
    }

    /// Where too few blocks match their checksums, it takes the data as it is, in case only a
    /// checksum is wrong.
    pub(crate) fn assemble(&self, shards: &[&[u8]]) -> Bytes {
        let need = usize::from(self.need);
        let size = self.shard_bytes();
        let mut object = vec![0; size * need];
        for (block, range) in (0..self.blocks()).map(|block| (block, self.block_range(block))) {
            let sound = shards
                .iter()
                .enumerate()
                .filter_map(|(index, shard)| Some((index, self.sound_block(index, shard, block)?)));
            let (found, data): (Vec<usize>, Vec<&[u8]>) = sound.take(need).unzip();
            for index in 0..need {
                let out = &mut object[index * size..][range.clone()];
                if found.len() == need && !found.contains(&index) {
                    let columns = range.len().div_ceil(COLUMN_BYTES);
                    let mut parts: Vec<Column> = vec![[0; COLUMN_BYTES]; need * columns];
                    for (part, data) in parts.chunks_mut(columns).zip(&data) {
                        part.as_flattened_mut()[..data.len()].copy_from_slice(data);
                    }
                    out.copy_from_slice(&self.decode(index, &found, &mut parts)[..range.len()]);
                } else if let Some(data) = shards[index]
                    .get(self.data_offset()..)
                    .and_then(|data| data.get(range.clone()))
                {
                    out.copy_from_slice(data);
                }
            }
        }
        object.truncate(self.bytes as usize);
        object.into()
    }
}
