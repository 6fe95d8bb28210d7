//! Reading a tar in any format that GNU tar reads.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Read};

use annal_fs::{Found, Kind, Member, MemberSource, Time, Xattrs};
use tar::Header;

use crate::dump::Dump;
use crate::header::{self, bad_number, is_header};
use crate::pax::{self, Records};
use crate::{
    BLOCK_BYTES, acl, attributes, compression, cut_short, fill, malformed, normal, padding, sparse,
};

/// For everything that describes one member, and for what global headers say together.
const MAX_HEADER_BYTES: u64 = 4 << 20;
/// What a global record counts as beyond its bytes, since each member has to look at it.
const RECORD_BYTES: usize = 16 << 10;
/// For the names in one folder of an incremental dump.
const MAX_LISTING_BYTES: u64 = 128 << 20;
const MAX_LEFT_OUT: usize = 20;

type Block = [u8; BLOCK_BYTES];

const ZEROS: Block = [0; BLOCK_BYTES];

pub struct TarSource {
    input: Box<dyn BufRead>,
    /// A block that has been read ahead.
    held: Option<Block>,
    global: Records,
    acls: acl::Parser,
    dump: Dump,
    xattrs: Xattrs,
    /// What is left of the current member's data.
    map: sparse::Map,
    /// The bytes before the next header.
    unread: u64,
    /// Descriptions of the first few kinds of things that the tar has, and its members lack.
    pub left_out: BTreeSet<String>,
}

impl TarSource {
    pub fn new(input: impl Read + 'static) -> io::Result<Self> {
        Ok(Self {
            input: compression::decompress(input)?,
            held: None,
            global: Vec::new(),
            acls: acl::Parser::default(),
            dump: Dump::default(),
            xattrs: Vec::new(),
            map: sparse::Map::default(),
            unread: 0,
            left_out: BTreeSet::new(),
        })
    }

    fn block(&mut self) -> io::Result<Block> {
        if let Some(block) = self.held.take() {
            return Ok(block);
        }
        let unread = std::mem::take(&mut self.unread);
        io::copy(&mut (&mut self.input).take(unread), &mut io::sink())?;
        let mut block = ZEROS;
        fill(&mut self.input, &mut block)?;
        Ok(block)
    }

    /// The whole of a member whose size has been checked.
    fn body(&mut self, size: u64) -> io::Result<Vec<u8>> {
        let mut body = Vec::new();
        if (&mut self.input).take(size).read_to_end(&mut body)? as u64 != size {
            return Err(cut_short());
        }
        self.unread = padding(size) as u64;
        Ok(body)
    }

    /// `None` at the end.
    fn header(&mut self) -> io::Result<Option<Header>> {
        let block = self.block()?;
        if block == ZEROS {
            self.read_to_the_end()?;
            return Ok(None);
        }
        if !is_header(&block) {
            return Err(malformed("a header is damaged, or it is not a tar"));
        }
        Ok(Some(Header::from_byte_slice(&block).clone()))
    }

    /// After the first block of zeros. A compressed stream has its checksum at its very end, and
    /// members may be hidden by a header that was wiped, or by joining tars with `cat`. Taking the
    /// start for the whole would delete them.
    fn read_to_the_end(&mut self) -> io::Result<()> {
        let mut block = Vec::new();
        let mut is_second = true;
        while (&mut self.input)
            .take(BLOCK_BYTES as u64)
            .read_to_end(&mut block)?
            > 0
        {
            block.resize(BLOCK_BYTES, 0);
            if block != ZEROS {
                if is_second || block.first_chunk().is_some_and(is_header) {
                    return Err(malformed(
                        "something follows its end: it is damaged, or is several tars",
                    ));
                }
                self.left_out
                    .insert("what follows the end of the tar".into());
            }
            is_second = false;
            block.clear();
        }
        Ok(())
    }

    /// The next member's header, and the records that apply to it, the weakest first.
    fn headers(&mut self) -> io::Result<Option<(Header, Records)>> {
        let mut long_names = Records::new();
        let mut own = Records::new();
        let mut described = 0u64;
        while let Some(header) = self.header()? {
            let [kind] = header.as_old().linkflag;
            if !b"xXgLKV".contains(&kind) {
                return Ok(Some((
                    header,
                    [long_names, self.global.clone(), own].concat(),
                )));
            }
            let size: u64 = header::number(&header.as_old().size)?;
            described = described
                .saturating_add(size)
                .saturating_add(BLOCK_BYTES as u64);
            let global: usize = self
                .global
                .iter()
                .map(|(key, value)| key.len() + value.len() + RECORD_BYTES)
                .sum();
            if described.saturating_add(global as u64) > MAX_HEADER_BYTES {
                return Err(malformed("a member's headers are larger than 4 MiB"));
            }
            let body = self.body(size)?;
            let parsed =
                || pax::parse(&body).ok_or_else(|| malformed("a pax header does not parse"));
            match kind {
                b'L' => long_names.push((b"path".to_vec(), header::text(&body).to_vec())),
                b'K' => long_names.push((b"linkpath".to_vec(), header::text(&body).to_vec())),
                // Solaris wrote the capital letter.
                b'x' | b'X' => own.extend(parsed()?),
                b'g' => self.add_global(parsed()?)?,
                // A volume's label names no file.
                _ => {}
            }
        }
        if own.is_empty() && long_names.is_empty() {
            Ok(None)
        } else {
            Err(cut_short())
        }
    }

    fn add_global(&mut self, new: Records) -> io::Result<()> {
        if new.len() * RECORD_BYTES > MAX_HEADER_BYTES as usize {
            return Err(malformed("a global header has too many records"));
        }
        self.global
            .retain(|(key, _)| new.iter().all(|(replaced, _)| replaced != key));
        self.global.extend(new);
        Ok(())
    }

    /// Links, folders and devices have no data, but some programs give them a size all the same,
    /// and a few then write that much. Only the next block tells which it is.
    fn pass_claimed_data(&mut self, size: u64) -> io::Result<()> {
        if size > 0 {
            let block = self.block()?;
            if block == ZEROS || is_header(&block) {
                self.held = Some(block);
            } else {
                self.unread = whole_blocks(size)? - BLOCK_BYTES as u64;
            }
        }
        Ok(())
    }

    /// Reads what follows a member's header, up to a file's data.
    fn begin_data(
        &mut self,
        member: &Member,
        header: &Header,
        records: &Records,
    ) -> io::Result<()> {
        let mut stored: u64 = number(records, "size", &header.as_old().size)?;
        if header.as_old().linkflag == *b"D" {
            if stored > MAX_LISTING_BYTES {
                return Err(malformed(
                    "the names in one of its folders take more than 128 MiB",
                ));
            }
            let listing = self.body(stored)?;
            self.dump.enter(&member.path, listing);
        } else if member.kind == Kind::File && member.same_as.is_none() {
            self.map = sparse::Map::read(&mut self.input, header, records, &mut stored)?;
            self.unread = whole_blocks(stored)?;
        } else {
            self.pass_claimed_data(stored)?;
            if let Some(listing) = pax::find(records, "GNU.dumpdir") {
                self.dump.enter(&member.path, listing.to_vec());
            }
        }
        Ok(())
    }
}

fn whole_blocks(bytes: u64) -> io::Result<u64> {
    bytes
        .checked_next_multiple_of(BLOCK_BYTES as u64)
        .ok_or_else(bad_number)
}

/// From a pax record if there is one, and otherwise from the header's field.
fn number<T: TryFrom<i128>>(records: &Records, key: &str, field: &[u8]) -> io::Result<T> {
    let Some(digits) = pax::find(records, key) else {
        return header::number(field);
    };
    let value = pax::number(digits).ok_or_else(bad_number)?;
    T::try_from(value.into()).map_err(|_| bad_number())
}

fn device(header: &Header, records: &Records) -> io::Result<u32> {
    let major = number(
        records,
        "SCHILY.devmajor",
        &header.as_bytes()[header::DEVICE_MAJOR],
    )?;
    let minor = number(
        records,
        "SCHILY.devminor",
        &header.as_bytes()[header::DEVICE_MINOR],
    )?;
    u32::try_from(rustix::fs::makedev(major, minor)).map_err(|_| bad_number())
}

/// All but its size.
fn member(header: &Header, records: &Records) -> io::Result<Member> {
    let fields = header.as_old();
    let [type_flag] = fields.linkflag;
    if type_flag == b'M' || pax::find(records, "GNU.volume.filename").is_some() {
        return Err(malformed("it continues another volume of a tar"));
    }
    let recorded_path = pax::find(records, "GNU.sparse.name").or(pax::find(records, "path"));
    let path = recorded_path.map_or_else(|| header::path(header), <[u8]>::to_vec);
    let link = pax::find(records, "linkpath").unwrap_or(header::text(&fields.linkname));
    let kind = match type_flag {
        b'2' => Kind::Symlink,
        b'3' => Kind::CharacterDevice,
        b'4' => Kind::BlockDevice,
        b'5' | b'D' => Kind::Folder,
        b'6' => Kind::Fifo,
        // The oldest format has no type for folders.
        b'\0' | b'0' | b'7' if path.ends_with(b"/") => Kind::Folder,
        // POSIX has a type that is not known read as a file.
        _ => Kind::File,
    };
    let modified = match pax::find(records, "mtime") {
        Some(text) => pax::parse_time(text).ok_or_else(bad_number)?,
        None => Time {
            seconds: header::number(&fields.mtime)?,
            nanos: 0,
        },
    };
    // Other systems give links a mode, and Linux does not.
    let mode = if kind == Kind::Symlink {
        0o777
    } else {
        (header::number::<u64>(&fields.mode)? & 0o7777) as u16
    };
    let is_device = matches!(kind, Kind::CharacterDevice | Kind::BlockDevice);
    Ok(Member {
        path: normal(&path),
        kind,
        mode,
        uid: number(records, "uid", &fields.uid)?,
        gid: number(records, "gid", &fields.gid)?,
        device: if is_device {
            device(header, records)?
        } else {
            0
        },
        size: 0,
        modified,
        target: if kind == Kind::Symlink {
            link.to_vec()
        } else {
            Vec::new()
        },
        same_as: (type_flag == b'1').then(|| normal(link)),
        unchanged_from: None,
        stamp: 0,
    })
}

impl MemberSource for TarSource {
    fn is_ordered(&self) -> bool {
        false
    }

    fn next(&mut self) -> io::Result<Option<Found>> {
        self.map = sparse::Map::default();
        self.xattrs.clear();
        if let Some(member) = self.dump.next_unchanged() {
            return Ok(Some(Ok(member)));
        }
        let Some((header, records)) = self.headers()? else {
            return Ok(None);
        };
        let mut member = member(&header, &records)?;
        self.begin_data(&member, &header, &records)?;
        member.size = self.map.file_size;
        self.xattrs = attributes::read(&records, member.mode, &mut self.acls, &mut self.left_out)?;
        while self.left_out.len() > MAX_LEFT_OUT {
            self.left_out.pop_last();
        }
        Ok(Some(Ok(member)))
    }

    fn names(&mut self) -> io::Result<&[Vec<u8>]> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn xattrs(&mut self) -> io::Result<Xattrs> {
        Ok(self.xattrs.clone())
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<(u64, usize)>> {
        let Some(region) = self.map.regions.pop_front() else {
            return Ok(None);
        };
        let bytes = (region.end - region.start).min(buffer.len() as u64);
        fill(&mut self.input, &mut buffer[..bytes as usize])?;
        // The map was checked against the member's size.
        self.unread -= bytes;
        if region.start + bytes < region.end {
            self.map
                .regions
                .push_front(region.start + bytes..region.end);
        } else if self.map.is_padded {
            let rest_of_block = self.unread % BLOCK_BYTES as u64;
            fill(
                &mut self.input,
                &mut [0; BLOCK_BYTES][..rest_of_block as usize],
            )?;
            self.unread -= rest_of_block;
        }
        Ok(Some((region.start, bytes as usize)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Sparse, TarWriter};

    fn read_all(bytes: Vec<u8>) -> io::Result<()> {
        let mut source = TarSource::new(io::Cursor::new(bytes))?;
        while source.next()?.is_some() {
            while source.read(&mut [0; 700])?.is_some() {}
        }
        Ok(())
    }

    #[test]
    fn garbled_input_never_panics() {
        let mut file = member(
            &Header::new_ustar(),
            &vec![(b"path".to_vec(), vec![b'n'; 150])],
        )
        .unwrap();
        file.size = 1 << 20;
        let regions: Vec<_> = (0..6)
            .map(|piece| piece * 9000..piece * 9000 + 10)
            .collect();
        let mut whole = Vec::new();
        let mut tar = TarWriter::new(&mut whole, Sparse::Always);
        for part in tar
            .begin(&file, &vec![(b"user.a=".to_vec(), vec![1])], &regions)
            .unwrap()
            .unwrap()
        {
            tar.data(&vec![1; (part.end - part.start) as usize])
                .unwrap();
        }
        tar.finish().unwrap();
        read_all(whole.clone()).unwrap();

        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let mut garbled = whole.clone();
            let block = &mut garbled.as_chunks_mut::<BLOCK_BYTES>().0[rng.usize(..6)];
            let was_header = is_header(block);
            for _ in 0..8 {
                block[rng.usize(..BLOCK_BYTES)] = rng.choice(*b"\0 1777SDg\x80\xff").unwrap();
            }
            if was_header {
                let mut header = Header::from_byte_slice(block).clone();
                header.set_cksum();
                *block = *header.as_bytes();
            }
            let _ = read_all(garbled);
        }
        for start in [
            &b"\x1f\x9d\x90"[..],
            b"\x1f\x9d\x09",
            b"\x5d\0\0\x01\0",
            b"LZIP\x01\x10",
            b"\x89LZO\0\r\n\x1a\n",
        ] {
            for _ in 0..100 {
                let noise = std::iter::repeat_with(|| rng.u8(..) & rng.u8(..)).take(600);
                assert!(read_all(start.iter().copied().chain(noise).collect()).is_err());
            }
        }
    }
}
