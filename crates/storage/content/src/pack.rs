//! The bytes of a pack: a header, the frames of each chunk, and a listing of the chunks.

use std::ops::Range;

use annal_log::codec::{decode, encode};
use annal_seal::{Keyring, Kind, Segment, TAG_BYTES};

use crate::rows::{ChunkName, Coding, PAGE_BYTES, Place};

const LARGE_FRAME_BYTES: usize = 16 << 10;
const LISTED_BYTES: usize = 43;

pub(crate) type Listing = Vec<(ChunkName, Place)>;

/// Where a frame is in its pack, and which part of the coded chunk it holds.
struct Frame {
    offset: usize,
    part: Range<usize>,
}

impl Frame {
    fn sealed_bytes(&self) -> usize {
        self.part.len() + TAG_BYTES
    }
}

impl Place {
    /// The frames that hold some of this part of the coded chunk.
    fn frames(&self, part: Range<usize>) -> impl Iterator<Item = Frame> + Clone {
        let coded_bytes = self.coded_bytes as usize;
        let most_bytes = move |number: usize| match &self.coding {
            Coding::PlainInLargeFrames => LARGE_FRAME_BYTES,
            Coding::Zstd => coded_bytes,
            Coding::Plain => PAGE_BYTES,
            Coding::ZstdPages(lengths) => lengths.get(number).copied().unwrap_or(0).into(),
        };
        let all = (0..).scan(0, move |end, number| {
            let start = *end;
            *end = coded_bytes.min(start + most_bytes(number));
            (start < *end).then_some(Frame {
                offset: self.offset as usize + start + number * TAG_BYTES,
                part: start..*end,
            })
        });
        all.skip_while(move |frame| frame.part.end <= part.start)
            .take_while(move |frame| frame.part.start < part.end)
    }

    /// Where in the pack the frames are that hold this part of the coded chunk.
    pub fn span(&self, part: Range<usize>) -> Range<usize> {
        self.frames(part)
            .map(|frame| frame.offset..frame.offset + frame.sealed_bytes())
            .reduce(|before, frame| before.start..frame.end)
            .unwrap_or_default()
    }

    pub fn whole_span(&self) -> Range<usize> {
        self.span(0..self.coded_bytes as usize)
    }

    /// With its tags, and about what its entry in the listing takes.
    pub fn packed_bytes(&self) -> u64 {
        (self.whole_span().len() + LISTED_BYTES) as u64
    }

    /// Fills the bytes at [`Self::whole_span`].
    pub fn seal(&self, segment: &Segment, coded: &[u8], mut span: &mut [u8]) {
        segment.with_cipher(|cipher| {
            for frame in self.frames(0..coded.len()) {
                let sealed = span.split_off_mut(..frame.sealed_bytes());
                cipher.seal_into(
                    frame.offset as u64,
                    &coded[frame.part],
                    sealed.expect("the span has room"),
                );
            }
        });
    }

    /// Opens the bytes at [`Self::span`] into `out`, which is the part of the coded chunk from
    /// `start`.
    pub fn open(
        &self,
        segment: &Segment,
        mut span: &[u8],
        start: usize,
        mut out: &mut [u8],
    ) -> bool {
        let end = start + out.len();
        let mut whole = Vec::new();
        let opened = segment.with_cipher(|cipher| {
            for frame in self.frames(start..end) {
                let sealed = span.split_off(..frame.sealed_bytes())?;
                let skipped = start.saturating_sub(frame.part.start);
                let into =
                    out.split_off_mut(..end.min(frame.part.end) - frame.part.start - skipped)?;
                if into.len() == frame.part.len() {
                    cipher.open_into(frame.offset as u64, sealed, into).ok()?;
                } else {
                    whole.resize(frame.part.len(), 0);
                    cipher
                        .open_into(frame.offset as u64, sealed, &mut whole)
                        .ok()?;
                    into.copy_from_slice(&whole[skipped..skipped + into.len()]);
                }
            }
            Some(())
        });
        opened.is_some() && out.is_empty()
    }

    /// The coded chunk, from the bytes of its whole pack.
    pub fn open_in(&self, segment: &Segment, pack: &[u8]) -> Option<Vec<u8>> {
        let span = pack.get(self.whole_span())?;
        let mut coded = vec![0; self.coded_bytes as usize];
        self.open(segment, span, 0, &mut coded).then_some(coded)
    }
}

/// What ends a pack. The listing has a key of its own, because a pack that is recovered from the
/// journal ends at an offset that its first writer may have gone on to use.
pub(crate) fn ending(keys: &Keyring, listing: &Listing) -> Vec<u8> {
    let mut sealed = keys.seal_whole(Kind::Listing, &encode(listing));
    sealed.extend((sealed.len() as u32).to_le_bytes());
    sealed
}

pub(crate) fn listing(keys: &Keyring, pack: &[u8]) -> Option<Listing> {
    let (rest, size) = pack.split_last_chunk()?;
    let sealed = &rest[rest.len().checked_sub(u32::from_le_bytes(*size) as usize)?..];
    decode(&keys.open_whole(Kind::Listing, sealed).ok()?).ok()
}
