//! The file that is in a folder for as long as an export to it is unfinished, and says how far that
//! has got.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use annal_archive::Position;
use serde::{Deserialize, Serialize};

pub const NAME: &str = ".annal-export-unfinished";
/// It keeps its length, so that it can be written on a full disk.
const BYTES: usize = 512;

#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    /// A hash of the path that was asked for.
    pub source: u64,
    pub moment: String,
    pub position: Position,
}

pub struct Marker {
    file: File,
    path: PathBuf,
}

impl Marker {
    fn open(folder: &Path, is_new: bool) -> io::Result<Self> {
        let path = folder.join(NAME);
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(is_new)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(&path)?;
        if let Err(std::fs::TryLockError::WouldBlock) = file.try_lock() {
            return Err(io::Error::other("another export is writing to it"));
        }
        Ok(Self { file, path })
    }

    pub fn create(folder: &Path, state: &State) -> io::Result<Self> {
        let marker = Self::open(folder, true)?;
        if let Err(error) = marker.write(state) {
            marker.remove()?;
            return Err(error);
        }
        Ok(marker)
    }

    /// One that was never written is removed.
    pub fn find(folder: &Path) -> io::Result<Option<(Self, State)>> {
        let marker = match Self::open(folder, false) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            marker => marker?,
        };
        // Whoever could leave one in a shared folder could have files there replaced.
        let owners = [marker.file.metadata()?.uid(), folder.metadata()?.uid()];
        if owners[0] != annal_api::this_user().uid && owners[0] != owners[1] {
            return Err(io::Error::other(format!(
                "another user has left {NAME} in it"
            )));
        }
        let mut text = Vec::new();
        (&marker.file).take(BYTES as u64).read_to_end(&mut text)?;
        if text.is_empty() {
            marker.remove()?;
            return Ok(None);
        }
        let state = serde_json::from_slice(&text);
        let state = state.map_err(|_| io::Error::other(format!("its {NAME} is damaged")))?;
        Ok(Some((marker, state)))
    }

    fn write(&self, state: &State) -> io::Result<()> {
        let text = format!("{:BYTES$}", serde_json::to_string(state)?);
        self.file.write_all_at(text.as_bytes(), 0)
    }

    /// What it vouches for reaches the disk first.
    pub fn save(&self, state: &State) -> io::Result<()> {
        rustix::fs::syncfs(&self.file)?;
        self.write(state)
    }

    pub fn remove(&self) -> io::Result<()> {
        std::fs::remove_file(&self.path)
    }
}
