//! Reading a GNU, pax or ustar tar, which may be compressed with gzip or zstd.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;

use annal_fs::{Found, Kind, Member, MemberSource, Time, Xattrs};
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::{BLOCK_BYTES, padding, pax};

/// For everything that describes one member, and for what global headers say together.
const MAX_HEADER_BYTES: u64 = 4 << 20;
/// What a global record counts as beyond its bytes, since each member has to look at it.
const RECORD_BYTES: usize = 16 << 10;
const MAX_REGIONS: usize = 1 << 20;

type Records = Vec<(Vec<u8>, Vec<u8>)>;

pub struct TarSource {
    input: Box<dyn BufRead>,
    global: Records,
    xattrs: Xattrs,
    /// What is left of the current member's data.
    regions: VecDeque<Range<u64>>,
    /// The bytes before the next header.
    unread: u64,
    /// Whether a member had an ACL as text, which names users that may not be known here.
    pub dropped_acls: bool,
}

fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

impl TarSource {
    pub fn new(mut input: impl Read + 'static) -> io::Result<Self> {
        let mut magic = Vec::new();
        (&mut input).take(4).read_to_end(&mut magic)?;
        let input = BufReader::with_capacity(1 << 18, io::Cursor::new(magic.clone()).chain(input));
        let input: Box<dyn BufRead> = match magic[..] {
            [0x1f, 0x8b, ..] => {
                Box::new(BufReader::with_capacity(1 << 18, flate2::bufread::MultiGzDecoder::new(input)))
            }
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
                Box::new(BufReader::with_capacity(1 << 18, zstd::Decoder::with_buffer(input)?))
            }
            [0xfd, b'7', b'z', b'X'] | [b'B', b'Z', b'h', b'1'..=b'9'] => {
                return Err(malformed("only gzip and zstd are known; decompress it, and pipe it in as -"));
            }
            _ => Box::new(input),
        };
        Ok(Self {
            input,
            global: Vec::new(),
            xattrs: Vec::new(),
            regions: VecDeque::new(),
            unread: 0,
            dropped_acls: false,
        })
    }

    fn fill(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        let is_short = |error: &io::Error| error.kind() == io::ErrorKind::UnexpectedEof;
        self.input
            .read_exact(bytes)
            .map_err(|error| if is_short(&error) { malformed("it is cut short, or is not a tar") } else { error })
    }

    /// `None` at the end.
    fn header(&mut self) -> io::Result<Option<Header>> {
        let unread = std::mem::take(&mut self.unread);
        io::copy(&mut (&mut self.input).take(unread), &mut io::sink())?;
        let mut header = Header::new_old();
        self.fill(header.as_mut_bytes())?;
        if header.as_bytes().iter().all(|byte| *byte == 0) {
            // A compressed stream has its checksum at its very end, and a lone zero block is damage.
            loop {
                let rest = self.input.fill_buf()?;
                match rest.len() {
                    0 => return Ok(None),
                    _ if rest.iter().any(|byte| *byte != 0) => return Err(malformed("something follows its end")),
                    bytes => self.input.consume(bytes),
                }
            }
        }
        let mut expected = header.clone();
        expected.set_cksum();
        if header.cksum().ok() != Some(expected.cksum()?) {
            return Err(malformed("a header is damaged, or it is not a tar"));
        }
        Ok(Some(header))
    }

    /// The next member's header, and the records of those before it.
    fn headers(&mut self) -> io::Result<Option<(Header, Records)>> {
        let (mut records, mut described) = (Vec::new(), 0u64);
        while let Some(header) = self.header()? {
            let (kind, size) = (header.entry_type().as_byte(), header.entry_size()?);
            if !b"xgLKV".contains(&kind) {
                return Ok(Some((header, [self.global.clone(), records].concat())));
            }
            described = described.saturating_add(size).saturating_add(BLOCK_BYTES as u64);
            let global: usize = self.global.iter().map(|(key, value)| key.len() + value.len() + RECORD_BYTES).sum();
            if described.saturating_add(global as u64) > MAX_HEADER_BYTES {
                return Err(malformed("a member's headers are larger than 4 MiB"));
            }
            let mut body = vec![0; size as usize];
            self.fill(&mut body)?;
            self.unread = padding(size) as u64;
            let text = || body.split(|byte| *byte == 0).next().unwrap_or_default().to_vec();
            let parsed = || pax::parse(&body).ok_or_else(|| malformed("a pax header does not parse"));
            match kind {
                b'L' => records.push((b"path".to_vec(), text())),
                b'K' => records.push((b"linkpath".to_vec(), text())),
                b'x' => records.extend(parsed()?),
                b'g' => {
                    let new = Some(parsed()?)
                        .filter(|new| new.len() * RECORD_BYTES <= MAX_HEADER_BYTES as usize)
                        .ok_or_else(|| malformed("a global header has too many records"))?;
                    self.global.retain(|(key, _)| new.iter().all(|(replaced, _)| replaced != key));
                    self.global.extend(new);
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// The offsets and lengths of a sparse file's data, if it is one, in any of GNU's four forms.
    fn sparse_map(&mut self, header: &Header, records: &Records) -> io::Result<Option<Vec<u64>>> {
        let bad = || malformed("a sparse file's map does not parse, or is too long");
        let mut map = Vec::new();
        if let Some(gnu) = header.as_gnu().filter(|_| header.entry_type() == EntryType::GNUSparse) {
            let mut add = |parts: &[GnuSparseHeader]| {
                for part in parts.iter().filter(|part| !part.is_empty()) {
                    map.extend([part.offset()?, part.length()?]);
                }
                if map.len() > 2 * MAX_REGIONS { Err(bad()) } else { Ok(()) }
            };
            add(&gnu.sparse)?;
            let mut goes_on = gnu.is_extended();
            while goes_on {
                let mut more = GnuExtSparseHeader::new();
                self.fill(more.as_mut_bytes())?;
                add(more.sparse())?;
                goes_on = more.is_extended();
            }
        } else if records.iter().any(|(key, value)| key == b"GNU.sparse.major" && value == b"1") {
            let (mut used, mut count) = (0, None);
            while count.is_none_or(|count| map.len() as u64 != count) {
                let mut line = Vec::new();
                used += (&mut self.input).take(21).read_until(b'\n', &mut line)? as u64;
                let number = line.strip_suffix(b"\n").and_then(pax::number).ok_or_else(bad)?;
                match count {
                    None => {
                        count = Some(Some(number).filter(|count| *count <= MAX_REGIONS as u64).ok_or_else(bad)? * 2)
                    }
                    Some(_) => map.push(number),
                }
            }
            self.fill(&mut vec![0; padding(used)])?;
            self.unread = self.unread.checked_sub(used + padding(used) as u64).ok_or_else(bad)?;
        } else if records.iter().any(|(key, _)| key == b"GNU.sparse.size") {
            let listed = records.iter().filter(|(key, _)| {
                [&b"GNU.sparse.map"[..], b"GNU.sparse.offset", b"GNU.sparse.numbytes"].contains(&&key[..])
            });
            map = listed
                .flat_map(|(_, value)| value.split(|byte| *byte == b','))
                .map(pax::number)
                .collect::<Option<_>>()
                .ok_or_else(bad)?;
        } else {
            return Ok(None);
        }
        Ok(Some(map))
    }
}

/// Without a leading `/`, and without `.`. A `..` stays, for the importer to refuse.
fn normal(path: &[u8]) -> Vec<u8> {
    let names = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty() && *name != b".");
    names.flat_map(|name| [b"/", name].concat()).collect()
}

impl MemberSource for TarSource {
    fn is_ordered(&self) -> bool {
        false
    }

    fn next(&mut self) -> io::Result<Option<Found>> {
        let Some((header, records)) = self.headers()? else { return Ok(None) };
        let record = |key: &str| {
            records.iter().rfind(|(own, value)| own == key.as_bytes() && !value.is_empty()).map(|(_, value)| &value[..])
        };
        let bad = || malformed("a number in a header does not parse, or is too large");
        let number =
            |key: &str, field: io::Result<u64>| record(key).map_or(field, |digits| pax::number(digits).ok_or_else(bad));
        let path = record("GNU.sparse.name").or(record("path")).map_or(header.path_bytes(), Into::into);
        let link = record("linkpath").map(Into::into).or(header.link_name_bytes()).unwrap_or_default();
        let (type_flag, stored) = (header.entry_type().as_byte(), number("size", header.entry_size())?);
        let kind = match type_flag {
            b'0' | b'7' if path.ends_with(b"/") => Kind::Folder,
            b'0' | b'1' | b'7' | b'S' => Kind::File,
            b'2' => Kind::Symlink,
            b'3' => Kind::CharacterDevice,
            b'4' => Kind::BlockDevice,
            b'5' => Kind::Folder,
            b'6' => Kind::Fifo,
            _ => return Err(malformed("it is incremental, has several volumes, or has a member of an unknown type")),
        };
        self.unread = if type_flag == b'5' { 0 } else { stored.checked_add(padding(stored) as u64).ok_or_else(bad)? };
        let (size, map) = match self.sparse_map(&header, &records)? {
            Some(map) => (number("GNU.sparse.realsize", number("GNU.sparse.size", header.size()))?, map),
            None => (stored, vec![0, stored]),
        };
        let region = |[start, bytes]: &[u64; 2]| Some(*start..start.checked_add(*bytes)?);
        self.regions = map
            .as_chunks()
            .0
            .iter()
            .filter(|[_, bytes]| *bytes > 0)
            .map(region)
            .collect::<Option<_>>()
            .ok_or_else(bad)?;
        let xattr =
            |(key, value): &(Vec<u8>, Vec<u8>)| Some((pax::unescape(key.strip_prefix(pax::XATTR)?), value.clone()));
        self.xattrs =
            records.iter().filter_map(xattr).collect::<std::collections::BTreeMap<_, _>>().into_iter().collect();
        self.dropped_acls |= record("SCHILY.acl.access").is_some()
            && self.xattrs.iter().all(|(name, _)| !name.starts_with(b"system.posix_acl"));
        let id = |key, field| u32::try_from(number(key, field)?).map_err(|_| bad());
        let device = |key, field: io::Result<Option<u32>>| id(key, field.map(|number| number.unwrap_or(0).into()));
        let is_device = matches!(kind, Kind::CharacterDevice | Kind::BlockDevice);
        let seconds = || Ok(Time { seconds: header.mtime()? as i64, nanos: 0 });
        Ok(Some(Ok(Member {
            path: normal(&path),
            kind,
            mode: (header.mode()? & 0o7777) as u16,
            uid: id("uid", header.uid())?,
            gid: id("gid", header.gid())?,
            device: if is_device {
                rustix::fs::makedev(
                    device("SCHILY.devmajor", header.device_major())?,
                    device("SCHILY.devminor", header.device_minor())?,
                ) as u32
            } else {
                0
            },
            size: if kind == Kind::File { size } else { 0 },
            modified: record("mtime").map_or_else(seconds, |text| pax::parse_time(text).ok_or_else(bad))?,
            target: if kind == Kind::Symlink { link.to_vec() } else { Vec::new() },
            same_as: (type_flag == b'1').then(|| normal(&link)),
            stamp: 0,
        })))
    }

    fn names(&mut self) -> io::Result<&[Vec<u8>]> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn xattrs(&mut self) -> io::Result<Xattrs> {
        Ok(self.xattrs.clone())
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<(u64, usize)>> {
        let Some(region) = self.regions.pop_front() else { return Ok(None) };
        let bytes = (region.end - region.start).min(buffer.len() as u64);
        self.unread =
            self.unread.checked_sub(bytes).ok_or_else(|| malformed("a sparse file has less data than its map says"))?;
        self.fill(&mut buffer[..bytes as usize])?;
        if region.start + bytes < region.end {
            self.regions.push_front(region.start + bytes..region.end);
        }
        Ok(Some((region.start, bytes as usize)))
    }
}
