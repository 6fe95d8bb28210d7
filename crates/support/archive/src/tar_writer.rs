//! Writing a tar that GNU tar, bsdtar and busybox read alike.
//!
//! It is pax, with three of GNU's forms where one of those programs would misread pax and report
//! success:
//!
//! - A long name has a header of its own. Names in pax records are converted to the reader's
//!   locale, and busybox skips the records if they take more than 4 KiB.
//! - A large number is also in its field, in base 256. busybox reads no numbers from records.
//! - A sparse file has the type `S`, at which busybox fails. Of the pax form it makes a file with
//!   the wrong name and bytes.

use std::io::{self, Write};
use std::ops::Range;

use annal_fs::{Kind, Member, Xattrs};
use tar::{EntryType, Header};

use crate::header::{self, put_number};
use crate::{BLOCK_BYTES, attributes, padding, pax, sparse};

const NAME_BYTES: usize = 100;
/// The most that [`Sparse::Auto`] writes as zeros for one file.
const ZEROS_PER_FILE: u64 = 32 << 20;
/// The most that it writes for all files, beyond as much again as their data.
const ZEROS_PER_TAR: u64 = 1 << 30;

/// When holes are left out of a tar. Otherwise they are written as zeros, which every program
/// reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Sparse {
    /// When they are large.
    #[default]
    Auto,
    Always,
    Never,
}

pub struct TarWriter<W> {
    output: W,
    sparse: Sparse,
    /// How many more bytes of holes [`Sparse::Auto`] may write as zeros.
    spare_zeros: u64,
    has_begun: bool,
    /// What is missing of the current member's data, and what must follow it.
    unwritten: u64,
    padding: usize,
}

impl<W: Write> TarWriter<W> {
    pub fn new(output: W, sparse: Sparse) -> Self {
        Self {
            output,
            sparse,
            spare_zeros: ZEROS_PER_TAR,
            has_begun: false,
            unwritten: 0,
            padding: 0,
        }
    }

    /// `regions` are the parts of a file that are not holes. Returns the parts that must be given
    /// to [`Self::data`], which may be more. Returns `None`, and writes nothing, for a socket,
    /// which a tar cannot hold.
    pub fn begin(
        &mut self,
        member: &Member,
        xattrs: &Xattrs,
        regions: &[Range<u64>],
    ) -> io::Result<Option<Vec<Range<u64>>>> {
        let mut kind = match member.kind {
            Kind::Socket => return Ok(None),
            _ if member.same_as.is_some() => EntryType::Link,
            Kind::File => EntryType::Regular,
            Kind::Folder => EntryType::Directory,
            Kind::Symlink => EntryType::Symlink,
            Kind::Fifo => EntryType::Fifo,
            Kind::CharacterDevice => EntryType::Char,
            Kind::BlockDevice => EntryType::Block,
        };
        let parts = if kind == EntryType::Regular {
            self.choose_parts(regions, member.size)
        } else {
            Vec::new()
        };
        let size = total(&parts);
        let mut header = Header::new_ustar();
        let mut rest_of_map = Vec::new();
        if kind == EntryType::Regular && size < member.size {
            kind = EntryType::GNUSparse;
            header = Header::new_gnu();
            rest_of_map = sparse::write(&mut header, &parts, member.size);
        }
        header.set_entry_type(kind);

        let mut records = put_numbers(&mut header, member, size);
        // Another name of a file has the attributes of the first.
        if kind != EntryType::Link {
            attributes::write(&mut records, xattrs);
        }
        if !records.is_empty() {
            self.put_extension(EntryType::XHeader, &records)?;
        }

        let relative = |path: &[u8]| path.get(1..).unwrap_or(b".").to_vec();
        let mut path = relative(&member.path);
        if kind == EntryType::Directory {
            path.push(b'/');
        }
        let link = member
            .same_as
            .as_deref()
            .map_or(member.target.clone(), relative);
        self.put_name(
            &mut header.as_old_mut().linkname,
            &link,
            EntryType::GNULongLink,
        )?;
        self.put_name(&mut header.as_old_mut().name, &path, EntryType::GNULongName)?;

        self.put_header(header, size)?;
        self.output.write_all(&rest_of_map)?;
        Ok(Some(parts))
    }

    fn choose_parts(&mut self, regions: &[Range<u64>], file_size: u64) -> Vec<Range<u64>> {
        let aligned = sparse::align(regions, file_size);
        let data = total(&aligned);
        let holes = file_size - data;
        self.spare_zeros = self.spare_zeros.saturating_add(data);
        match self.sparse {
            Sparse::Auto if holes <= ZEROS_PER_FILE.min(self.spare_zeros) => {
                self.spare_zeros -= holes
            }
            Sparse::Auto | Sparse::Always => return aligned,
            Sparse::Never => {}
        }
        std::iter::once(0..file_size).collect()
    }

    fn put_name(
        &mut self,
        field: &mut [u8; NAME_BYTES],
        name: &[u8],
        long_kind: EntryType,
    ) -> io::Result<()> {
        let fitting = name.len().min(NAME_BYTES);
        field[..fitting].copy_from_slice(&name[..fitting]);
        if fitting < name.len() {
            // Some readers look at the short name to tell a folder from a file.
            if field.ends_with(b"/") {
                field[NAME_BYTES - 1] = b'_';
            }
            self.put_extension(long_kind, &[name, b"\0"].concat())?;
        }
        Ok(())
    }

    /// Writes a header that describes the next.
    fn put_extension(&mut self, kind: EntryType, body: &[u8]) -> io::Result<()> {
        self.put_header(extension(kind, body.len()), body.len() as u64)?;
        self.data(body)
    }

    fn put_header(&mut self, mut header: Header, size: u64) -> io::Result<()> {
        assert_eq!(self.unwritten, 0, "the member before is whole");
        header.set_cksum();
        self.output.write_all(&[0; BLOCK_BYTES][..self.padding])?;
        self.has_begun = true;
        self.unwritten = size;
        self.padding = padding(size);
        self.output.write_all(header.as_bytes())
    }

    pub fn data(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.unwritten -= bytes.len() as u64;
        self.output.write_all(bytes)
    }

    pub fn finish(mut self) -> io::Result<()> {
        assert_eq!(self.unwritten, 0, "the last member is whole");
        self.output
            .write_all(&vec![0; self.padding + 2 * BLOCK_BYTES])?;
        self.output.flush()
    }

    /// Ends a tar that lacks members. Most programs take one that stops between two members for
    /// whole, so this stops within one.
    pub fn abandon(mut self) -> io::Result<()> {
        if self.has_begun && self.unwritten == 0 {
            self.put_header(extension(EntryType::GNULongName, BLOCK_BYTES), 0)?;
        }
        self.output.flush()
    }
}

fn total(regions: &[Range<u64>]) -> u64 {
    regions.iter().map(|region| region.end - region.start).sum()
}

fn extension(kind: EntryType, size: usize) -> Header {
    let (mut header, name) = match kind {
        EntryType::XHeader => (Header::new_ustar(), "PaxHeader"),
        _ => (Header::new_gnu(), "././@LongLink"),
    };
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size as u64);
    header
}

/// Returns the records for what a plain ustar header cannot say.
fn put_numbers(header: &mut Header, member: &Member, size: u64) -> Vec<u8> {
    let mut records = Vec::new();
    let is_sparse = header.entry_type() == EntryType::GNUSparse;
    put_number(
        &mut header.as_mut_bytes()[header::DEVICE_MAJOR],
        rustix::fs::major(member.device.into()),
    );
    put_number(
        &mut header.as_mut_bytes()[header::DEVICE_MINOR],
        rustix::fs::minor(member.device.into()),
    );
    let fields = header.as_old_mut();
    put_number(&mut fields.mode, member.mode);
    // For a sparse file, bsdtar would take a record for the size with the holes.
    if !put_number(&mut fields.size, size) && !is_sparse {
        pax::put(&mut records, b"size", size.to_string().as_bytes());
    }
    for (key, field, id) in [
        (b"uid", &mut fields.uid, member.uid),
        (b"gid", &mut fields.gid, member.gid),
    ] {
        if !put_number(field, id) {
            pax::put(&mut records, key, id.to_string().as_bytes());
        }
    }
    if !put_number(&mut fields.mtime, member.modified.seconds) || member.modified.nanos != 0 {
        pax::put(
            &mut records,
            b"mtime",
            pax::show_time(member.modified).as_bytes(),
        );
    }
    records
}
