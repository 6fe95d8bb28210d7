//! The header that starts everything stored, and the frames that follow it.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use crate::locked::wiping_stack;
use crate::{Error, Result, Secret, VolumeId};

/// A later version must still make headers of version 1 for slots and shards, where they are
/// derived and not parsed.
const FORMAT_VERSION: u16 = 1;
pub const HEADER_BYTES: usize = 56;
pub const TAG_BYTES: usize = 16;
const MAGIC: &[u8; 6] = b"annal\x1a";
/// AES-256-GCM for frames, keyed BLAKE3 for deriving keys.
const ALGORITHMS: u16 = 1;

/// What a segment holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Kind {
    Label = 1,
    Fence = 2,
    Record = 3,
    Pack = 4,
    Listing = 5,
    Run = 6,
    Shard = 7,
    /// In a client's cache only.
    Cached = 8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header(#[serde(with = "serde_bytes")] [u8; HEADER_BYTES]);

impl Header {
    pub fn new(kind: Kind, volume: VolumeId, generation: u32, salt: [u8; 24]) -> Self {
        let fields: [&[u8]; 4] = [
            &Self::prefix(kind),
            &volume.0,
            &generation.to_le_bytes(),
            &salt,
        ];
        Self(
            fields
                .concat()
                .try_into()
                .expect("the fields fill a header"),
        )
    }

    /// The bytes that every header of this kind starts with.
    pub fn prefix(kind: Kind) -> [u8; 12] {
        let fields: [&[u8]; 4] = [
            MAGIC,
            &FORMAT_VERSION.to_le_bytes(),
            &(kind as u16).to_le_bytes(),
            &ALGORITHMS.to_le_bytes(),
        ];
        fields
            .concat()
            .try_into()
            .expect("the fields fill a prefix")
    }

    /// Reads the header at the start of `bytes`. Only opening a frame proves it genuine.
    pub fn parse(bytes: &[u8], kind: Kind) -> Result<Self> {
        let header: &[u8; HEADER_BYTES] = bytes.first_chunk().ok_or(Error::Forged)?;
        let version = u16::from_le_bytes([header[6], header[7]]);
        if header.starts_with(MAGIC) && version != FORMAT_VERSION {
            return Err(Error::Version(version));
        }
        let algorithms = u16::from_le_bytes([header[10], header[11]]);
        if header.starts_with(MAGIC) && algorithms != ALGORITHMS {
            return Err(Error::Algorithms(algorithms));
        }
        if header.starts_with(&Self::prefix(kind)) {
            Ok(Self(*header))
        } else {
            Err(Error::Forged)
        }
    }

    pub fn volume(&self) -> VolumeId {
        VolumeId(self.0[12..28].try_into().expect("16 bytes"))
    }

    pub fn generation(&self) -> u32 {
        u32::from_le_bytes(self.0[28..32].try_into().expect("4 bytes"))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// The key of one segment. A frame's nonce is its offset, so a frame opens only where it was
/// sealed, and no offset may be sealed twice.
pub struct Segment {
    header: Header,
    key: Secret,
}

impl Segment {
    pub(crate) fn new(parent: &Secret, header: Header) -> Self {
        Self {
            header,
            key: Secret::made_by(|| blake3::keyed_hash(parent.bytes(), &header.0).into()),
        }
    }

    /// The library keeps an expanded key in memory that cannot be locked, and wipes it when it is
    /// dropped. So it is expanded anew for each use.
    pub fn with_cipher<T>(&self, work: impl FnOnce(&Cipher) -> T) -> T {
        wiping_stack::<{ 8 << 10 }, _>(|| {
            let key = UnboundKey::new(&AES_256_GCM, self.key.bytes()).expect("a 256-bit key");
            work(&Cipher(LessSafeKey::new(key)))
        })
    }

    pub fn header(&self) -> Header {
        self.header
    }

    /// Appends a frame to `segment`, which holds this segment from its first byte.
    pub fn seal(&self, plain: &[u8], segment: &mut Vec<u8>) {
        let nonce = nonce(segment.len() as u64);
        self.with_cipher(|cipher| {
            cipher
                .0
                .seal_out_of_place_append(nonce, Aad::empty(), plain, &[], segment)
        })
        .expect("a frame of legal size");
    }

    /// Opens the frame that was sealed at `offset` into `plain`, which is [`TAG_BYTES`] shorter.
    pub fn open_into(&self, offset: u64, frame: &[u8], plain: &mut [u8]) -> Result<()> {
        self.with_cipher(|cipher| cipher.open_into(offset, frame, plain))
    }

    pub fn open(&self, offset: u64, frame: &[u8]) -> Result<Vec<u8>> {
        let mut plain = vec![0; frame.len().saturating_sub(TAG_BYTES)];
        self.open_into(offset, frame, &mut plain).map(|()| plain)
    }
}

/// A segment's key, ready for several frames.
pub struct Cipher(LessSafeKey);

impl Cipher {
    /// Fills the frame that goes at `offset`, which is [`TAG_BYTES`] longer than `plain`.
    pub fn seal_into(&self, offset: u64, plain: &[u8], frame: &mut [u8]) {
        let (sealed, tag) = frame.split_at_mut(plain.len());
        self.0
            .seal_out_of_place_scatter(nonce(offset), Aad::empty(), plain, sealed, &[], tag)
            .expect("a frame of legal size");
    }

    /// See [`Segment::open_into`].
    pub fn open_into(&self, offset: u64, frame: &[u8], plain: &mut [u8]) -> Result<()> {
        if frame.len() != plain.len() + TAG_BYTES {
            return Err(Error::Forged);
        }
        let (sealed, tag) = frame.split_at(plain.len());
        self.0
            .open_separate_gather(nonce(offset), Aad::empty(), sealed, tag, plain)
            .map_err(|_| Error::Forged)
    }
}

fn nonce(offset: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[..8].copy_from_slice(&offset.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}
