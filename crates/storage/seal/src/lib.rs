//! Keys, key slots and sealed segments.
//!
//! Everything stored is a [`Segment`]: a plain header with a random salt, then frames sealed under
//! a key that only this header yields. One key with random nonces was rejected, since a volume can
//! outlive the 2^32 frames that allows.

mod keyring;
mod locked;
mod segment;
mod slot;

pub use keyring::{Keyring, Secret, VolumeId};
pub use locked::{Locked, keep_out_of_swap};
pub use segment::{Cipher, HEADER_BYTES, Header, Kind, Segment, TAG_BYTES};
pub use slot::{Cost, OpenSlot, Slot, Stretched, Stretching};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it does not pass authentication")]
    Forged,
    #[error("it has format version {0}, which is not known here")]
    Version(u16),
    #[error("it is sealed with the algorithms {0}, which are not known here")]
    Algorithms(u16),
    #[error("it is sealed under key generation {0}, which is not known here")]
    Generation(u32),
}

pub type Result<T> = std::result::Result<T, Error>;
