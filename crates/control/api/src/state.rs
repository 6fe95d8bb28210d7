//! The state directory: what this machine keeps about each volume. All of it can be lost, but for
//! what a client has not sent.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use annal_log::VolumeId;
use annal_store::{Folder, Store};

use crate::{Failure, Result, mounts};

/// A log that has grown past this is set aside at the next mount.
const LOG_BYTES: u64 = 4 << 20;

pub fn root() -> Result<PathBuf> {
    directory("ANNAL_STATE_DIR", "XDG_STATE_HOME", ".local/state")
}

/// By annal's own variable, or else by XDG's, or else below the home folder.
pub fn directory(own: &str, xdg: &str, below_home: &str) -> Result<PathBuf> {
    let variable = |name| {
        std::env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let root = variable(own)
        .or_else(|| {
            Some(
                variable(xdg)
                    .or_else(|| Some(std::env::home_dir()?.join(below_home)))?
                    .join("annal"),
            )
        })
        .ok_or_else(|| Failure::new("there is no home folder", format!("set {own}")))?;
    mounts::resolve(&root).map_err(|error| Failure::at(root, error))
}

pub struct VolumeState(PathBuf);

impl VolumeState {
    /// Makes nothing.
    pub fn of(root: &Path, volume: VolumeId) -> Self {
        Self(root.join(volume.to_string()))
    }

    /// For all the volumes of one server.
    pub fn of_server(root: &Path, key: annal_wire::PublicKey) -> Self {
        Self(root.join(key.to_string()))
    }

    pub fn prepare(&self) -> Result<()> {
        let hinted = |cause: String| {
            Failure::new(
                format!("the state directory {}: {cause}", self.0.display()),
                "set ANNAL_STATE_DIR to a folder that you can write",
            )
        };
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)
            .map_err(|error| hinted(error.to_string()))?;
        self.folder()
            .prepare()
            .map_err(|error| hinted(error.to_string()))
    }

    /// Holds the rollback marker and the copies of the index.
    pub fn folder(&self) -> Folder {
        Folder::new(&self.0)
    }

    pub fn cache_path(&self) -> PathBuf {
        self.0.join("cache")
    }

    pub fn journals_path(&self) -> PathBuf {
        self.0.join("unsent")
    }

    pub fn pins_path(&self) -> PathBuf {
        self.0.join("pins")
    }

    pub fn log_path(&self) -> PathBuf {
        self.0.join("log")
    }

    pub fn open_log(&self) -> Result<File> {
        let path = self.log_path();
        if path.metadata().is_ok_and(|log| log.len() > LOG_BYTES) {
            let _ = std::fs::rename(&path, path.with_extension("old"));
        }
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .map_err(|error| Failure::at(path, error))
    }

    pub fn clear_writer(&self) {
        let _ = std::fs::remove_file(self.0.join("writer"));
    }

    /// The socket of the last daemon that wrote the volume from here. It may be gone.
    pub fn writer(&self) -> Option<String> {
        std::fs::read_to_string(self.0.join("writer")).ok()
    }

    /// Best effort: without it, commands still reach the daemon through its mount.
    pub fn set_writer(&self, socket: &str) {
        let _ = std::fs::write(self.0.join("writer"), socket);
    }
}

/// Makes a folder of the state directory, and those above it, for this user alone.
pub fn make_private(folder: &Path) -> std::io::Result<()> {
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
}
