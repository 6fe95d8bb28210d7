//! Writing a pax tar, with GNU's forms for holes and extended attributes.

use std::io::{self, Write};
use std::ops::Range;

use annal_fs::{Kind, Member, Xattrs};
use tar::{EntryType, Header};

use crate::{BLOCK_BYTES, padding, pax};

/// The largest numbers that fit a header's short and long fields.
const SHORT_FIELD: u64 = 0o7_777_777;
const LONG_FIELD: u64 = 0o77_777_777_777;
const NAME_BYTES: usize = 100;

pub struct TarWriter<W> {
    output: W,
    /// What must follow the current member's data.
    padding: usize,
}

impl<W: Write> TarWriter<W> {
    pub fn new(output: W) -> Self {
        Self { output, padding: 0 }
    }

    /// Follow it with the bytes of `regions`. Returns false, and writes nothing, for a socket, which a tar cannot hold.
    pub fn begin(&mut self, member: &Member, xattrs: &Xattrs, regions: &[Range<u64>]) -> io::Result<bool> {
        let kind = match member.kind {
            Kind::Socket => return Ok(false),
            _ if member.same_as.is_some() => EntryType::Link,
            Kind::File => EntryType::Regular,
            Kind::Folder => EntryType::Directory,
            Kind::Symlink => EntryType::Symlink,
            Kind::Fifo => EntryType::Fifo,
            Kind::CharacterDevice => EntryType::Char,
            Kind::BlockDevice => EntryType::Block,
        };
        let relative = |path: &[u8]| path.get(1..).unwrap_or(b".").to_vec();
        let mut path =
            [relative(&member.path), if kind == EntryType::Directory { b"/".to_vec() } else { Vec::new() }].concat();
        let link = member.same_as.as_deref().map_or(member.target.clone(), relative);
        let (mut records, mut map) = (Vec::new(), Vec::new());
        let data_bytes: u64 = regions.iter().map(|region| region.end - region.start).sum();
        if kind == EntryType::Regular && data_bytes < member.size {
            for (key, value) in [
                ("major", &b"1"[..]),
                ("minor", b"0"),
                ("name", &path),
                ("realsize", member.size.to_string().as_bytes()),
            ] {
                pax::put(&mut records, format!("GNU.sparse.{key}").as_bytes(), value);
            }
            let lines = regions.iter().map(|region| format!("{}\n{}\n", region.start, region.end - region.start));
            map = format!("{}\n{}{}\n0\n", regions.len() + 1, lines.collect::<String>(), member.size).into_bytes();
            map.resize(map.len().next_multiple_of(BLOCK_BYTES), 0);
            path = b"GNUSparseFile.0/data".to_vec();
        }
        let (mut header, size) = (Header::new_ustar(), map.len() as u64 + data_bytes);
        let mut fitted = |key: &str, number: u64, limit: u64| {
            if number > limit {
                pax::put(&mut records, key.as_bytes(), number.to_string().as_bytes());
            }
            if number > limit { 0 } else { number }
        };
        header.set_size(fitted("size", size, LONG_FIELD));
        header.set_uid(fitted("uid", member.uid.into(), SHORT_FIELD));
        header.set_gid(fitted("gid", member.gid.into(), SHORT_FIELD));
        let seconds = member.modified.seconds.clamp(0, LONG_FIELD as i64);
        if (seconds, 0) != (member.modified.seconds, member.modified.nanos) {
            pax::put(&mut records, b"mtime", pax::show_time(member.modified).as_bytes());
        }
        header.set_mtime(seconds as u64);
        header.set_mode(member.mode.into());
        header.set_entry_type(kind);
        header.set_device_major(rustix::fs::major(member.device.into()))?;
        header.set_device_minor(rustix::fs::minor(member.device.into()))?;
        let old = header.as_old_mut();
        for (key, text, field) in [("path", &path, &mut old.name), ("linkpath", &link, &mut old.linkname)] {
            if text.len() > NAME_BYTES {
                pax::put(&mut records, key.as_bytes(), text);
            }
            field.iter_mut().zip(text).for_each(|(to, from)| *to = *from);
        }
        xattrs
            .iter()
            .for_each(|(name, value)| pax::put(&mut records, &[pax::XATTR, &pax::escape(name)].concat(), value));
        if !records.is_empty() {
            let mut extended = Header::new_ustar();
            extended.set_path("PaxHeader")?;
            extended.set_entry_type(EntryType::XHeader);
            extended.set_mode(0o644);
            extended.set_size(records.len() as u64);
            self.put_header(extended, records.len() as u64)?;
            self.data(&records)?;
        }
        self.put_header(header, size)?;
        self.data(&map).map(|()| true)
    }

    fn put_header(&mut self, mut header: Header, size: u64) -> io::Result<()> {
        header.set_cksum();
        self.output.write_all(&[0; BLOCK_BYTES][..std::mem::replace(&mut self.padding, padding(size))])?;
        self.output.write_all(header.as_bytes())
    }

    pub fn data(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.output.write_all(bytes)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.output.write_all(&vec![0; self.padding + 2 * BLOCK_BYTES])?;
        self.output.flush()
    }
}
