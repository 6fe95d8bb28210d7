//! The text of PDF, Word, Excel and OpenDocument files.
//!
//! Each is read by a child process, which has no key and little memory and time. Calling the parsers
//! in the daemon was rejected: a document is anyone's bytes, and a panic or an endless loop there
//! would end or stall a mount.

mod child;
mod parse;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use parking_lot::{Condvar, Mutex};
use rustix::fs::MemfdFlags;

pub use child::{is_reader, read_standard_input};

pub const MAX_BYTES: u64 = 32 << 20;
const MAX_TEXT_BYTES: usize = 16 << 20;
const READERS_AT_ONCE: usize = 2;
/// The child is this program, under this name.
const READER: &str = "annal-document-reader";
/// Its status for a file that does not parse.
const DAMAGED: u8 = 3;

static READERS: Mutex<usize> = Mutex::new(0);
static READER_ENDED: Condvar = Condvar::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Pdf,
    Word,
    /// Of Excel or OpenDocument.
    Sheets,
    /// A text or a presentation.
    OpenDocument,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is damaged or has a password")]
    Damaged,
    #[error("it has more than 32 MiB, or takes more than 10 s or 512 MiB to read")]
    TooLarge,
    #[error("its reader cannot be started: {0}")]
    Failed(String),
}

impl Format {
    const ALL: [Self; 4] = [Self::Pdf, Self::Word, Self::Sheets, Self::OpenDocument];

    /// What a file of this name is likely to be.
    pub fn of_name(name: &[u8]) -> Option<Self> {
        let dot = name.iter().rposition(|byte| *byte == b'.')?;
        match &name[dot + 1..].to_ascii_lowercase()[..] {
            b"pdf" => Some(Self::Pdf),
            b"docx" | b"docm" => Some(Self::Word),
            b"xlsx" | b"xlsm" | b"xlsb" | b"xls" | b"ods" => Some(Self::Sheets),
            b"odt" | b"odp" => Some(Self::OpenDocument),
            _ => None,
        }
    }

    /// Whether a file that starts so can be one. A pointer of git's LFS has only the name.
    pub fn fits(self, start: &[u8]) -> bool {
        match self {
            Self::Pdf => start.starts_with(b"%PDF"),
            _ => start.starts_with(b"PK\x03\x04") || start.starts_with(b"\xd0\xcf\x11\xe0"),
        }
    }

    fn named(name: &OsStr) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|format| *name == *format!("{format:?}"))
    }
}

/// One of the few turns to read a document. Taken before the bytes are, it bounds their memory too.
pub struct Reader(());

impl Drop for Reader {
    fn drop(&mut self) {
        *READERS.lock() -= 1;
        READER_ENDED.notify_one();
    }
}

impl Reader {
    pub fn await_turn() -> Self {
        let mut readers = READERS.lock();
        READER_ENDED.wait_while(&mut readers, |readers| *readers >= READERS_AT_ONCE);
        *readers += 1;
        Self(())
    }

    /// A line for each paragraph, or for each row of a sheet. The program's `main` must hand over
    /// to [`read_standard_input`] if [`is_reader`] says so.
    pub fn text_of(&self, format: Format, document: &[u8]) -> Result<String, Error> {
        if document.len() as u64 > MAX_BYTES {
            return Err(Error::TooLarge);
        }
        let read = Self::ask_child(format, document);
        match read.map_err(|error| Error::Failed(error.to_string()))? {
            (Some(0), text) if text.len() <= MAX_TEXT_BYTES => {
                Ok(String::from_utf8_lossy(&text).into())
            }
            (Some(status), _) if status == i32::from(DAMAGED) => Err(Error::Damaged),
            _ => Err(Error::TooLarge),
        }
    }

    /// Its status, and what it has printed.
    fn ask_child(format: Format, document: &[u8]) -> std::io::Result<(Option<i32>, Vec<u8>)> {
        let mut input = File::from(rustix::fs::memfd_create("document", MemfdFlags::CLOEXEC)?);
        input.write_all(document)?;
        input.rewind()?;
        let mut child = Command::new("/proc/self/exe")
            .arg0(READER)
            .arg(format!("{format:?}"))
            .env_clear()
            // Otherwise the allocator starts by reserving more than the limit.
            .env("MIMALLOC_ARENA_RESERVE", "32MiB")
            .stdin(input)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let mut text = Vec::new();
        let output = child.stdout.take().expect("it is piped");
        let read = output
            .take(MAX_TEXT_BYTES as u64 + 1)
            .read_to_end(&mut text);
        let status = child.wait()?;
        read.map(|_| (status.code(), text))
    }
}
