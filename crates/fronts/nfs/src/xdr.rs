//! XDR (RFC 4506), and the statuses of NFS. Nothing is allocated for a length that a peer only
//! claims.

use annal_fs::{Errno, Result};

/// These stand for what has no error number of its own.
pub const GARBAGE: Errno = Errno::BADMSG;
pub const NO_SUCH_PROCEDURE: Errno = Errno::NOSYS;
pub const BAD_HANDLE: Errno = Errno::BADFD;
pub const NOT_IN_SYNC: Errno = Errno::CANCELED;
pub const BAD_COOKIE: Errno = Errno::ILSEQ;
pub const TOO_SMALL: Errno = Errno::RANGE;

pub fn status(errno: Errno) -> u32 {
    match errno {
        Errno::PERM => 1,
        Errno::NOENT | Errno::NODATA => 2,
        Errno::NXIO => 6,
        Errno::ACCESS => 13,
        Errno::EXIST => 17,
        Errno::XDEV => 18,
        Errno::NOTDIR => 20,
        Errno::ISDIR => 21,
        Errno::INVAL => 22,
        Errno::FBIG => 27,
        Errno::NOSPC => 28,
        Errno::ROFS => 30,
        Errno::MLINK => 31,
        Errno::NAMETOOLONG => 63,
        Errno::NOTEMPTY => 66,
        Errno::DQUOT => 69,
        Errno::STALE => 70,
        BAD_HANDLE => 10001,
        NOT_IN_SYNC => 10002,
        BAD_COOKIE => 10003,
        Errno::OPNOTSUPP => 10004,
        TOO_SMALL => 10005,
        _ => 5,
    }
}

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn word(&mut self) -> Result<u32> {
        let (word, rest) = self.0.split_first_chunk().ok_or(GARBAGE)?;
        self.0 = rest;
        Ok(u32::from_be_bytes(*word))
    }

    pub fn long(&mut self) -> Result<u64> {
        Ok(u64::from(self.word()?) << 32 | u64::from(self.word()?))
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let size = self.word()? as usize;
        Ok(&self
            .0
            .split_off(..size.next_multiple_of(4))
            .ok_or(GARBAGE)?[..size])
    }

    pub fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        (self.word()? != 0).then(|| read(self)).transpose()
    }
}

#[derive(Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    pub fn word(&mut self, word: impl Into<u32>) -> &mut Self {
        self.0.extend(word.into().to_be_bytes());
        self
    }

    pub fn words(&mut self, words: &[u32]) -> &mut Self {
        words.iter().fold(self, |out, word| out.word(*word))
    }

    pub fn long(&mut self, long: u64) -> &mut Self {
        self.0.extend(long.to_be_bytes());
        self
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.word(bytes.len() as u32).0.extend(bytes);
        self.pad()
    }

    pub fn pad(&mut self) -> &mut Self {
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}
