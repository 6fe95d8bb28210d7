//! The fields of a message.

use annal_fs::{Errno, Kind, NodeId, Result, Time};

/// Its size, kind and tag.
pub const HEADER_BYTES: usize = 7;
/// The kind of a reply that holds an error number.
pub const ERROR: u8 = 7;
/// Each kind of node, with its bits in a mode.
pub const KINDS: [(Kind, u32); 7] = [
    (Kind::Fifo, 0o010000),
    (Kind::CharacterDevice, 0o020000),
    (Kind::Folder, 0o040000),
    (Kind::BlockDevice, 0o060000),
    (Kind::File, 0o100000),
    (Kind::Symlink, 0o120000),
    (Kind::Socket, 0o140000),
];

pub fn mode_bits(kind: Kind) -> u32 {
    KINDS
        .iter()
        .find(|(own, _)| *own == kind)
        .expect("they are all there")
        .1
}

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, size: usize) -> Result<&'a [u8]> {
        self.0.split_off(..size).ok_or(Errno::PROTO)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("it has that size"))
    }

    pub fn byte(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn short(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn word(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn long(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn text(&mut self) -> Result<&'a [u8]> {
        self.short().and_then(|size| self.take(size.into()))
    }

    pub fn time(&mut self) -> Result<Time> {
        Ok(Time {
            seconds: self.long()? as i64,
            nanos: self.long()?.min(999_999_999) as u32,
        })
    }
}

#[derive(Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    pub fn word(&mut self, word: u32) -> &mut Self {
        self.raw(&word.to_le_bytes())
    }

    pub fn longs(&mut self, longs: &[u64]) -> &mut Self {
        longs
            .iter()
            .fold(self, |out, long| out.raw(&long.to_le_bytes()))
    }

    pub fn text(&mut self, text: &[u8]) -> &mut Self {
        self.raw(&(text.len() as u16).to_le_bytes()).raw(text)
    }

    /// Its version is 0, which asks a client not to cache.
    pub fn qid(&mut self, node: NodeId, kind: Kind) -> &mut Self {
        let kind = match kind {
            Kind::Folder => 0x80,
            Kind::Symlink => 0x02,
            _ => 0,
        };
        self.raw(&[kind]).word(0).longs(&[node.0])
    }

    /// Writes how many bytes `fill` adds, and then those.
    pub fn counted(&mut self, fill: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let start = self.word(0).0.len();
        fill(self)?;
        let count = (self.0.len() - start) as u32;
        self.0[start - 4..start].copy_from_slice(&count.to_le_bytes());
        Ok(())
    }
}
