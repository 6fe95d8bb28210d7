//! The bytes of a pack: a header, the frames of each chunk, and a listing of the chunks.

use std::ops::Range;

use annal_log::codec::{decode, encode};
use annal_seal::{Keyring, Kind, Segment, TAG_BYTES};
use bytes::Bytes;

use crate::rows::{ChunkName, Coding, Place};

/// A plain chunk is sealed in frames of this size, so that a small read opens little more than it
/// asks for.
const FRAME_BYTES: usize = 16 << 10;

const LISTED_BYTES: usize = 43;

pub(crate) type Listing = Vec<(ChunkName, Place)>;

impl Place {
    fn frame_bytes(&self) -> usize {
        match self.coding {
            Coding::Plain => FRAME_BYTES,
            Coding::Zstd => (self.coded_bytes as usize).max(1),
        }
    }

    /// With its tags, and about what its entry in the listing takes.
    pub fn packed_bytes(&self) -> u64 {
        (self.frames(&(0..self.coded_bytes as usize)).len() + LISTED_BYTES) as u64
    }

    pub fn seal(&self, segment: &Segment, coded: &[u8], pack: &mut Vec<u8>) {
        assert_eq!(pack.len(), self.offset as usize);
        for frame in coded.chunks(self.frame_bytes()) {
            segment.seal(frame, pack);
        }
    }

    /// Where in the pack the frames are that hold this part of the coded chunk.
    pub fn frames(&self, part: &Range<usize>) -> Range<usize> {
        let frame = self.frame_bytes();
        let start = self.offset as usize;
        let end = part
            .end
            .next_multiple_of(frame)
            .min(self.coded_bytes as usize);
        start + part.start / frame * (frame + TAG_BYTES)
            ..start + end + end.div_ceil(frame) * TAG_BYTES
    }

    /// Opens the bytes at [`Self::frames`] into `out`, which is the part of the coded chunk from
    /// `start`.
    pub fn open(&self, segment: &Segment, frames: &[u8], start: usize, mut out: &mut [u8]) -> bool {
        let mut offset = self.frames(&(start..start)).start as u64;
        let mut skip = start % self.frame_bytes();
        frames.chunks(self.frame_bytes() + TAG_BYTES).all(|frame| {
            let plain_bytes = frame.len().saturating_sub(TAG_BYTES);
            let wanted = plain_bytes.saturating_sub(skip).min(out.len());
            let into = out.split_off_mut(..wanted).expect("it was limited");
            let opened = if wanted == plain_bytes {
                segment.open_into(offset, frame, into).is_ok()
            } else {
                segment.open(offset, frame).is_ok_and(|plain| {
                    plain
                        .get(skip..skip + wanted)
                        .map(|part| into.copy_from_slice(part))
                        .is_some()
                })
            };
            offset += frame.len() as u64;
            skip = 0;
            opened
        }) && out.is_empty()
    }
}

/// Ends a pack. The listing has a key of its own, because a pack that is recovered from the journal
/// ends at an offset that its first writer may have gone on to use.
pub(crate) fn finish(keys: &Keyring, mut pack: Vec<u8>, listing: &Listing) -> Bytes {
    let sealed = keys.seal_whole(Kind::Listing, &encode(listing));
    pack.extend(&sealed);
    pack.extend((sealed.len() as u32).to_le_bytes());
    pack.into()
}

pub(crate) fn listing(keys: &Keyring, pack: &[u8]) -> Option<Listing> {
    let (rest, size) = pack.split_last_chunk()?;
    let sealed = &rest[rest.len().checked_sub(u32::from_le_bytes(*size) as usize)?..];
    decode(&keys.open_whole(Kind::Listing, sealed).ok()?).ok()
}
