//! Trees outside a volume: reading and writing a folder or a tar.
//!
//! What GNU tar reads is read. What is written is read alike by GNU tar, bsdtar and busybox.
//!
//! The `tar` crate gives the layout of headers. Its reader and builder were rejected: they fill
//! holes with zeros, know nothing of the pax form of sparse files, and refuse numbers that GNU tar
//! takes.

mod acl;
mod attributes;
mod compression;
mod dump;
mod folder;
mod folder_writer;
mod header;
mod pax;
mod sparse;
mod tar_reader;
mod tar_writer;

use std::io;

pub use folder::{FolderSource, Scope};
pub use folder_writer::{FolderWriter, Position};
pub use tar_reader::TarSource;
pub use tar_writer::{Sparse, TarWriter};

const BLOCK_BYTES: usize = 512;

/// What fills the last block of something this long.
fn padding(bytes: u64) -> usize {
    (bytes.wrapping_neg() % BLOCK_BYTES as u64) as usize
}

fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// Like `read_exact`, with an error that suits a tar.
fn fill(input: &mut dyn io::Read, bytes: &mut [u8]) -> io::Result<()> {
    match input.read_exact(bytes) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(cut_short()),
        result => result,
    }
}

fn cut_short() -> io::Error {
    malformed("it is cut short, or is not a tar")
}

/// A name in a tar as a member's path: without `.` or doubled slashes. A `..` stays, for the
/// importer to refuse.
fn normal(path: &[u8]) -> Vec<u8> {
    let names = path
        .split(|byte| *byte == b'/')
        .filter(|name| !name.is_empty() && *name != b".");
    names.flat_map(|name| [b"/", name].concat()).collect()
}
