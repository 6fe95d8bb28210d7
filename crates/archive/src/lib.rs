//! Trees outside a volume: reading a folder or a tar, and writing a tar.
//!
//! The `tar` crate parses and fills headers. Its reader and builder were rejected: they fill holes with zeros, and know
//! nothing of the pax form of sparse files.

mod folder;
mod pax;
mod tar_reader;
mod tar_writer;

pub use folder::FolderSource;
pub use tar_reader::TarSource;
pub use tar_writer::TarWriter;

const BLOCK_BYTES: usize = 512;

/// What fills the last block of something this long.
fn padding(bytes: u64) -> usize {
    (bytes.wrapping_neg() % BLOCK_BYTES as u64) as usize
}
